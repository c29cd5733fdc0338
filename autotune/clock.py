"""The time that a job has left, which Ctrl-C cuts short."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from threading import Event

Expired = Callable[[], bool]
_AFTER_CTRL_C_S = 2.0


class Clock:
    def __init__(self, seconds: float | None = None, ctrl_c: Event | None = None) -> None:
        self._end, self._ctrl_c = time.monotonic() + (seconds or math.inf), ctrl_c or Event()
        self.interrupted: Expired = self._ctrl_c.is_set

    def part(self, seconds: float = math.inf) -> Clock:
        """A clock of its own for a stage that starts now, which the same Ctrl-C cuts short."""
        return Clock(max(seconds, 1e-9), self._ctrl_c)

    def left(self) -> float:
        if self.interrupted():
            self._end = min(self._end, time.monotonic() + _AFTER_CTRL_C_S)
        return self._end - time.monotonic()

    def allow(self, least: float, most: float = math.inf) -> Expired:
        """For a step that starts now: it ends with the job, but gets `least` to `most` seconds."""
        began = time.monotonic()

        def expired() -> bool:
            spent = time.monotonic() - began
            return spent > most or (self.left() <= 0 and spent >= least)

        return expired
