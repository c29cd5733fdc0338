"""A worker's deadline, in memory that it shares with the agent.

Setting it wakes nobody, so a CPU device that is being timed keeps all of its cores.
"""

from __future__ import annotations

import mmap
import time
from enum import Enum


class Phase(Enum):
    """What a worker is at, and which of its deadlines applies."""

    OPEN = "opening the device or moving data", "open"
    BUILD = "the build", "build"
    JIT = "the first launch, which may compile", "build"
    LAUNCH = "the launch", "launch"

    def __init__(self, words: str, limit: str) -> None:
        self.words, self.limit = words, limit


_PHASES = list(Phase)
SIZE = 24


class Deadline:
    def __init__(self, file: int = -1) -> None:
        """Without a file of `SIZE` bytes, only a fork can share it."""
        self._shared = memoryview(mmap.mmap(file, SIZE)).cast("d")

    def arm(self, phase: Phase, seconds: float, slack: float = 0.0) -> None:
        self._shared[0] = time.monotonic() + seconds + slack
        self._shared[1], self._shared[2] = seconds, _PHASES.index(phase)

    @property
    def phase(self) -> Phase:
        return _PHASES[int(self._shared[2])]

    def missed(self) -> str | None:
        return None if time.monotonic() <= self._shared[0] else self.overrun

    @property
    def overrun(self) -> str:
        return f"{self.phase.words} took longer than {self._shared[1]:.3g} s"
