"""What lies where in a capture's folder, and recording a program into it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from autotune.capture import layer
from autotune.errors import AutotuneError

MAX_SIZES = 256
"""Of one build of a kernel, in one process."""
_RESERVE = 16 << 20


class Places:
    """The specs and their data are at the top. The rest is ours."""

    def __init__(self, folder: Path) -> None:
        self.top = folder.resolve()
        self._own = self.top / ".capture"
        self.raw, self.sources = self._own / "raw", self._own / "sources"
        self.verdicts, self.table = self._own / "verdicts.json", self.top / "local-sizes.txt"

    def original(self, name: str) -> Path:
        """A spec as it was captured, whatever a user has made of it since."""
        return self._own / f"{name}.spec"

    @property
    def caches(self) -> dict[str, str]:
        return layer.own_caches(self._own)

    @contextmanager
    def reserving(self) -> Iterator[None]:
        """Holds some of the disk while the program runs, so that the specs can then be written."""
        with (file := self.raw / "reserve").open("wb") as held, suppress(OSError):
            os.posix_fallocate(held.fileno(), 0, min(_RESERVE, shutil.disk_usage(file).free // 4))
        yield
        file.unlink(missing_ok=True)

    @contextmanager
    def recording(self, max_bytes: int, refuse_binaries: bool) -> Iterator[dict[str, str]]:
        """Gives the variables under which the layer records into `raw`, which is then removed."""
        (self._own / "opencv").mkdir(parents=True, exist_ok=True)  # OpenCV warns if it must make it
        limits = f"{max_bytes} {MAX_SIZES} {refuse_binaries:d}"
        lock = FileLock(self._own / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise AutotuneError(f"{self.top}: another capture is writing to it; wait") from None
        try:
            shutil.rmtree(self.raw, ignore_errors=True)
            self.raw.mkdir()
            yield {"AUTOTUNE_RECORD": str(self.raw), "AUTOTUNE_RECORD_LIMITS": limits} | self.caches
        finally:
            shutil.rmtree(self.raw, ignore_errors=True)
            lock.release()
