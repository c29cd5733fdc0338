"""Messages between processes: a JSON header, then raw bytes. Nothing is unpickled or evaluated."""

from __future__ import annotations

import io
import json
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum, auto
from typing import IO, Any

import numpy as np

Header = dict[str, Any]
Message = tuple[Header, list[Any]]
GREETING = b"\nautotune agent ready\n"
MAX_HEADER = 64 << 20
MAX_BLOB = 1 << 36
_MAX_BANNER = 1 << 16


class Op(StrEnum):
    """What a message to the agent asks for, unless it is a request for a worker."""

    PUT = auto()
    DROP = auto()
    STOP = auto()
    SENSE = auto()
    NEWS = auto()
    """From the agent's own watch on a phone, for the command."""
    QUIT = auto()


def take_stdio() -> tuple[int, int]:
    """Standard input and output, kept from a driver and from a kernel's printf."""
    streams = os.dup(0), os.dup(1)
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    return streams


def widen(pipe: int) -> int:
    """Arrays cross a pipe several times faster if it holds more."""
    with suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
    return pipe


def skip_to(stream: IO[bytes], greeting: bytes) -> bytes:
    """A login script may print first. Gives all up to the greeting's end, or nothing if none comes."""
    heard = bytearray()
    while not heard.endswith(greeting):
        if not (byte := stream.read(1)) or len(heard) > _MAX_BANNER:
            return b""
        heard += byte
    return bytes(heard)


def last_words(errors: IO[bytes]) -> str:
    """Of a process that wrote its errors to this file."""
    errors.seek(0)
    lines = errors.read(_MAX_BANNER).decode(errors="replace").strip().splitlines()
    return lines[-1][:1000] if lines else "it ended without a word"


def send(fd: int, header: Header, blobs: Sequence[Any] = ()) -> None:
    views = [np.frombuffer(blob, np.uint8).data for blob in blobs]
    text = json.dumps([header, [len(view) for view in views]]).encode()
    for view in (memoryview(struct.pack("<I", len(text)) + text), *views):
        write(fd, view)


def write(fd: int, view: memoryview) -> None:
    while view:
        view = view[os.write(fd, view) :]


def receive(fd: int) -> Message:
    """The next message. A closed or garbled stream raises EOFError."""
    stream = io.FileIO(fd, closefd=False)
    try:
        (length,) = struct.unpack("<I", _read(stream, 4, 4))
        header, sizes = json.loads(_read(stream, length, MAX_HEADER).tobytes())
        return dict(header), [_read(stream, size, MAX_BLOB) for size in sizes]
    except (OSError, ValueError, TypeError, RecursionError, MemoryError) as problem:
        raise EOFError("the stream is garbled") from problem


def _read(stream: io.FileIO, size: int, limit: int) -> Any:
    if size > limit:
        raise EOFError("the stream is garbled")
    data = np.empty(size, np.uint8)
    rest = data.data
    while rest:
        if not (count := stream.readinto(rest)):
            raise EOFError("the stream is closed")
        rest = rest[count:]
    return data
