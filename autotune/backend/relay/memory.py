"""Arrays on the other machine, arranged so that as few bytes as can be cross the link."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from autotune.backend.driver import Bytes
from autotune.backend.relay.keeper import file_name
from autotune.backend.relay.session import Answer, Argument, Out, Session
from autotune.backend.wire import Message
from autotune.errors import DeviceError

SMALL = 4096
"""So many bytes travel with a call."""
_CHUNK = 4 << 20


class Owned:
    """An address on the other machine. `release` is called on it there once it is dropped here."""

    def __init__(self, session: Session, address: int, release: str) -> None:
        self.session, self.address, self._release = session, address, release

    def __del__(self) -> None:
        session, address, release = self.session, self.address, self._release
        session.dropped.append(lambda: session.call(release, address))


def allocate(session: Session, nbytes: int) -> Owned:
    if nbytes >> 8 * session.target.word or not (at := session.call("calloc", nbytes or 1, 1).word):
        raise DeviceError(f"the device's machine has no room for {nbytes:,} more bytes")
    return Owned(session, at, "free")


def upload(session: Session, data: Bytes) -> Owned:
    flat = np.frombuffer(data, np.uint8)
    block = allocate(session, flat.size)
    if flat.size and flat.min() == flat.max():
        session.call("memset", block.address, int(flat[0]), flat.size)
        return block
    for at in range(0, flat.size, _CHUNK):
        session.extend()
        chunk = flat[at : at + _CHUNK].tobytes()
        session.call("memcpy", block.address + at, chunk, len(chunk))
        session.send()
    return block


def download(session: Session, address: int, into: Bytes) -> None:
    for at in range(0, into.size, _CHUNK):
        session.extend()
        size = min(_CHUNK, into.size - at)
        into[at : at + size] = session.call("memcpy", Out(size), address + at, size).data(size)


@dataclass
class Mirror:
    """The same bytes, here and there."""

    here: Any
    there: Owned


class Stash:
    """The arrays of the agent's items. Each is kept in a file there, for the next relay to find."""

    def __init__(self, session: Session, folder: str, store: Mapping[str, Message]) -> None:
        self._session, self._folder, self._store = session, folder, store
        self._mirrors: dict[tuple[str, int], Mirror] = {}

    def prune(self) -> None:
        self._mirrors = {key: kept for key, kept in self._mirrors.items() if key[0] in self._store}

    def mirror(self, flat: Any) -> Mirror | None:
        """None for bytes that are no item's."""
        span = flat.ctypes.data, flat.size
        for key, (_, blobs) in self._store.items():
            for at, blob in enumerate(blobs):
                if blob.size == flat.size and (blob.ctypes.data, blob.size) == span:
                    if (key, at) not in self._mirrors:
                        path = f"{self._folder}/{file_name(key)}{at}"
                        self._mirrors[key, at] = Mirror(blob, self._fetch(path, blob))
                    return self._mirrors[key, at]
        return None

    def _fetch(self, path: str, blob: Any) -> Owned:
        session = self._session
        if file := session.call("fopen", path, "rb").word:
            block = allocate(session, blob.size)
            got = session.call("fread", block.address, 1, blob.size, file)
            session.call("fclose", file)
            if got.word == blob.size:
                return block
        block = upload(session, blob)
        self.save(path, block, blob.size)
        return block

    def save(self, path: str, block: Owned, nbytes: int) -> None:
        """Whole or not at all. With a full disk, an array only has to cross again."""
        session, draft = self._session, f"{path}.{os.getpid()}"
        if file := session.call("fopen", draft, "wb").word:
            put, closed = (
                session.call("fwrite", block.address, 1, nbytes, file),
                session.call("fclose", file),
            )
            whole = put.word == nbytes and not closed.status
            session.call("rename", draft, path) if whole else session.call("remove", draft)
            session.send()


class Window:
    """Some bytes of a buffer, or an image, that are read again and again.

    They are compared there with what they last held, and cross only if they are new.
    """

    def __init__(
        self,
        session: Session,
        nbytes: int,
        read: Callable[[Argument], Answer],
        known: Mirror | None,
    ) -> None:
        self._session, self.nbytes, self._read = session, nbytes, read
        self.known = known
        self._block = allocate(session, nbytes) if nbytes > SMALL else None
        self._answers: list[Answer] = []

    def ask(self) -> None:
        if not self._block:
            self._answers = [self._read(Out(self.nbytes))]
            return
        call, at, nbytes = self._session.call, self._block.address, self.nbytes
        self._read(at)
        self._answers = [call("memcpy", Out(1), at, 1), call("memcmp", at, at + 1, nbytes - 1)]
        if self.known:
            self._answers.append(call("memcmp", at, self.known.there.address, nbytes))

    def take(self, into: Any) -> None:
        first, *differences = self._answers
        if not self._block:
            into[:] = first.data(self.nbytes)
        elif not differences[0].status:  # a guard zone, or poison
            into[:] = first.data(1)[0]
        elif self.known and not differences[1].status:
            into[:] = self.known.here
        else:
            download(self._session, self._block.address, into)
            self.known = Mirror(into.copy(), self._block)
            self._block = allocate(self._session, self.nbytes)
