"""Messages between processes: a JSON header, then raw bytes. Nothing is unpickled or evaluated."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

Header = dict[str, Any]
Message = tuple[Header, list[Any]]
GREETING = b"\nautotune agent ready\n"
MAX_HEADER = 64 << 20
MAX_BLOB = 1 << 36


def send(fd: int, header: Header, blobs: Sequence[Any] = ()) -> None:
    views = [np.frombuffer(blob, np.uint8).data for blob in blobs]
    text = json.dumps([header, [len(view) for view in views]]).encode()
    for view in (memoryview(struct.pack("<I", len(text)) + text), *views):
        while view:
            view = view[os.write(fd, view) :]


def receive(fd: int) -> Message:
    """The next message. A closed or garbled stream raises EOFError."""
    (length,) = struct.unpack("<I", _read(fd, 4, 4))
    try:
        header, sizes = json.loads(_read(fd, length, MAX_HEADER).tobytes())
        return dict(header), [_read(fd, size, MAX_BLOB) for size in sizes]
    except (ValueError, TypeError, RecursionError, MemoryError) as problem:
        raise EOFError("the stream is garbled") from problem


def _read(fd: int, size: int, limit: int) -> Any:
    if size > limit:
        raise EOFError("the stream is garbled")
    data = np.empty(size, np.uint8)
    rest = data.data
    while rest:
        try:
            count = os.readv(fd, [rest])
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError("the stream is closed")
        rest = rest[count:]
    return data
