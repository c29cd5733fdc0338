"""How hot a phone is, and was during a job."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from autotune.errors import DeviceError, SpecError

STATUSES = "none", "light", "moderate", "severe", "critical", "emergency", "shutdown"
"""Android's degrees of throttling."""
ACCEPTED = "AUTOTUNE_THERMAL_STATUS"
_HOT_BATTERY_C = 43.0


def accepted_status() -> int:
    """The highest that the user takes for cool."""
    text = os.environ.get(ACCEPTED, "").strip() or "0"
    for number, name in enumerate(STATUSES):
        if text.lower() in (name, str(number)):
            return number
    raise SpecError(f"{ACCEPTED}: {text!r} is no status; use 0 to 6, or {', '.join(STATUSES)}")


class Reading(NamedTuple):
    """None is what the phone does not tell."""

    status: int | None = None
    battery_c: float | None = None
    clock_mhz: float | None = None
    capped: bool = False
    """Whether Linux holds the GPU's clock down to cool it."""

    @property
    def throttled(self) -> bool:
        accepted = accepted_status()
        if self.status is not None and self.status > accepted:
            return True
        hot = self.status is None and (self.battery_c or 0) >= _HOT_BATTERY_C
        return (self.capped or hot) and not accepted

    def too_hot(self, remote: str | None) -> DeviceError:
        return DeviceError(
            f"{remote} is too hot to compare configs on ({self}). Let it cool and run this again; "
            "finished trials are kept. To accept this much throttling, set "
            f"{ACCEPTED}={STATUSES[self.status or 1]}"
        )

    def __str__(self) -> str:
        parts = (
            self.status is not None and f"thermal status {STATUSES[self.status]}",
            self.capped and "the GPU's clock is capped",
            self.battery_c and f"battery {self.battery_c:.1f} C",
            self.clock_mhz and f"GPU at {self.clock_mhz:.0f} MHz",
        )
        return ", ".join(part for part in parts if part) or "it does not tell"


class Heat(NamedTuple):
    """Of a job."""

    worst: Reading
    throttled_s: float
    clock_mhz: tuple[float, ...]
    """The lowest and the highest, if it tells."""
    readings: tuple[tuple[float, Reading], ...]
    """Each change, by the seconds into the job."""

    @classmethod
    def of(cls, readings: Sequence[tuple[float, Reading]], seconds: float) -> Heat:
        all_ = [reading for _, reading in readings]
        worst = max(all_, key=lambda r: (r.throttled, r.status or 0, r.battery_c or 0))
        spans = pairwise([*readings, (seconds, worst)])
        throttled = sum(end - start for (start, reading), (end, _) in spans if reading.throttled)
        clocks = sorted(reading.clock_mhz for reading in all_ if reading.clock_mhz)
        worst = worst._replace(clock_mhz=None)
        return cls(worst, throttled, (*clocks[:1], *clocks[-1:]), tuple(readings))

    def __str__(self) -> str:
        if self.worst == Reading() and not self.clock_mhz:
            return "the device does not tell"
        state = "never throttled"
        if self.worst.throttled:
            state = f"throttled for {self.throttled_s:.0f} s, never in the final"
        clocks = " to ".join(f"{mhz:.0f}" for mhz in dict.fromkeys(self.clock_mhz))
        worst = f"; at worst {self.worst}" * (self.worst != Reading())
        return state + worst + f"; GPU at {clocks} MHz" * bool(clocks)

    def as_json(self) -> dict[str, object]:
        readings = [
            {"seconds": round(at, 1), "throttled": reading.throttled} | reading._asdict()
            for at, reading in self.readings
        ]
        totals = {"throttled": self.worst.throttled, "throttled_s": self.throttled_s}
        return totals | {"summary": str(self), "readings": readings}
