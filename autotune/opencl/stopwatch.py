"""Timing launches by their events, or by the host's clock where the events lie."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple, Protocol

import pyopencl as cl

from autotune.opencl.device import Device
from autotune.opencl.workbench import finish

MAX_BATCH = 256
_CALIBRATION_MS = 10.0
_HOST_BATCH_MS = 2.0


class Launchable(Protocol):
    queue: cl.CommandQueue

    @property
    def in_place(self) -> object: ...
    def bind(self) -> None: ...
    def restore(self) -> None: ...
    def enqueue(self) -> cl.Event: ...


class Sample(NamedTuple):
    """Milliseconds per launch."""

    kernel: float
    wall: float
    """From the host's side, with the driver's overhead."""


def event_ms(event: cl.Event) -> float:
    return float(event.profile.end - event.profile.start) / 1e6


def stamps_of(event: cl.Event) -> list[int]:
    """When it was queued, submitted, started and ended, in nanoseconds of the device's clock."""
    return [event.profile.queued, event.profile.submit, event.profile.start, event.profile.end]


class Stopwatch:
    """`arm` is called before each wait, to start that wait's deadline."""

    def __init__(self, device: Device, arm: Callable[[], None]) -> None:
        self._arm = arm
        self._tick_ms = device.timer_resolution_ns / 1e6
        self.honest: bool | None = None
        """Whether event times agree with the host's clock; None until the first sample."""
        self.agreement = math.nan
        """The span of a batch by its events, over its span by the host's clock."""

    def batch_for(self, kernel_ms: float) -> int:
        """How many launches make a sample that the clock in use can resolve."""
        wanted = max(50 * self._tick_ms, 0.05) if self.honest else _HOST_BATCH_MS
        return min(MAX_BATCH, math.ceil(wanted / max(kernel_ms, 1e-4)))

    def sample(self, job: Launchable, count: int = 1) -> Sample:
        if self.honest is None:
            self.honest, events, wall = self._calibrate(job)
            if self.honest and len(events) == count == 1:
                return Sample(event_ms(events[0]), wall)
        events, wall = self._run(job, count)
        if self.honest:
            times = [event_ms(event) for event in events]
            self.honest = min(times) >= 0 and sum(times) <= 1.1 * wall + count * self._tick_ms
            if self.honest and not sum(times) and count < MAX_BATCH:
                return self.sample(job, MAX_BATCH)  # shorter than one tick
            self.honest = self.honest and sum(times) > 0
        if job.in_place and not self.honest:
            start = perf_counter()
            for _ in range(count):
                job.restore()
            job.queue.finish()
            wall = max(wall - (perf_counter() - start) * 1e3, wall / 20)
        return Sample((sum(times) if self.honest else wall) / count, wall / count)

    def round_trip(self, job: Launchable) -> Sample:
        """One launch on an idle queue, whose wall time is that of the launch alone."""
        job.restore()
        job.queue.finish()
        events, wall = self._run(job, 1, restore=False)
        return Sample(event_ms(events[0]) if self.honest else wall, wall)

    def _run(
        self, job: Launchable, count: int, restore: bool = True, flush: bool = False
    ) -> tuple[list[cl.Event], float]:
        job.bind()
        self._arm()
        events, start = [], perf_counter()
        for _ in range(count):
            if restore:
                job.restore()
            events.append(job.enqueue())
            if flush:
                job.queue.flush()
        finish(events[-1])
        return events, (perf_counter() - start) * 1e3

    def _calibrate(self, job: Launchable) -> tuple[bool, list[cl.Event], float]:
        """Over a batch long enough to dwarf the cost of waiting, the two clocks must agree."""
        count = 1
        for _ in range(8):
            job.restore()
            job.queue.finish()
            # Flushed one by one, or a driver may start none until the last is queued.
            events, wall = self._run(job, count, restore=count > 1, flush=True)
            if wall < _CALIBRATION_MS and count < MAX_BATCH:
                count = min(MAX_BATCH, math.ceil(1.5 * count * _CALIBRATION_MS / wall))
                continue
            try:
                self.agreement = (events[-1].profile.end - events[0].profile.start) / 1e6 / wall
                busy = sum(map(event_ms, events)) / wall
            except cl.Error:
                break
            # A busy host makes the wall time too long, never too short, so one good try is enough.
            if 0.7 < self.agreement < 1.1 and busy > 1e-3:
                return True, events, wall
            if self.agreement < 0.1 and wall > 500:
                break
        return False, events, wall
