"""A worker's deadline, in memory that it shares with the agent.

Setting it wakes nobody, so a CPU device that is being timed keeps all of its cores.
"""

from __future__ import annotations

import mmap
import time

PHASES = {
    "open": "opening the device or moving data",
    "build": "the build",
    "jit": "the first launch, which may compile",
    "launch": "the launch",
}


class Deadline:
    def __init__(self) -> None:
        self._shared = memoryview(mmap.mmap(-1, 24)).cast("d")

    def arm(self, phase: str, seconds: float) -> None:
        self._shared[0] = time.monotonic() + seconds
        self._shared[1], self._shared[2] = seconds, list(PHASES).index(phase)

    @property
    def phase(self) -> str:
        return list(PHASES)[int(self._shared[2])]

    def missed(self) -> str | None:
        if time.monotonic() <= self._shared[0]:
            return None
        return f"{PHASES[self.phase]} took longer than {self._shared[1]:.3g} s"
