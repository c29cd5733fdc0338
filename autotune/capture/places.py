"""What lies where in a capture's folder, and recording a program into it."""

from __future__ import annotations

import os
import shutil
import time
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
        file = self.raw / "reserve"
        with suppress(OSError), file.open("wb") as held:
            os.posix_fallocate(held.fileno(), 0, min(_RESERVE, shutil.disk_usage(file).free // 4))
        try:
            yield
        finally:
            with suppress(OSError):
                file.unlink()

    def recordings(self) -> list[Path]:
        """Those that are not yet specs, the oldest first. A full disk or a kill may have left some."""
        return [*sorted(self._own.glob("waiting-*")), *filter(Path.exists, [self.raw])]

    @contextmanager
    def recording(self, max_bytes: int, refuse_binaries: bool) -> Iterator[dict[str, str]]:
        """Gives the variables under which the layer records into `raw`."""
        (self._own / "opencv").mkdir(parents=True, exist_ok=True)  # OpenCV warns if it must make it
        limits = f"{max_bytes} {MAX_SIZES} {refuse_binaries:d}"
        lock = FileLock(self._own / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise AutotuneError(f"{self.top}: another capture is writing to it; wait") from None
        try:
            if any(self.raw.glob("*.log")):
                self.raw.rename(self._own / f"waiting-{time.time_ns()}")
            self.raw.mkdir(exist_ok=True)
            yield {"AUTOTUNE_RECORD": str(self.raw), "AUTOTUNE_RECORD_LIMITS": limits} | self.caches
        finally:
            with suppress(OSError):
                self.raw.rmdir()
            lock.release()
