"""Timing launches by their events, or by the host's clock where the events lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import ref

import numpy as np

from autotune.backend.bench.runner import Runner, finish
from autotune.backend.driver import Driver, DriverError, Handle
from autotune.model.device import Kind

Launches = list[list[Handle]]
MAX_BATCH, _MAX_SPANS = 256, 9
_CALIBRATION_MS = 10.0
_HOST_BATCH_MS, _LONG_MS = 2.0, 1000.0
_CACHE_MATTERS_MS = 20.0


class Side(NamedTuple):
    """A config to sample, the launches in a sample, and about what one takes."""

    runner: Runner
    batch: int
    time_ms: float


class _Begun(NamedTuple):
    """Launches that a relay may not have been sent yet, and its clock around them."""

    events: Launches
    start: Callable[[], int]
    end: Callable[[], int]


class Stopwatch:
    """`arm` is called before each wait, to start that wait's deadline."""

    def __init__(self, driver: Driver, arm: Callable[[], None]) -> None:
        self._driver, self._arm = driver, arm
        self._last: Callable[[], object] = lambda: None
        self._tick_ms = driver.device.timer_resolution_ns / 1e6
        self.honest: bool | None = None
        """Whether event times agree with the host's clock; None until the first sample."""
        self.agreement = math.nan
        """The span of a batch by its events, over its span by the host's clock."""

    def batch_for(self, kernel_ms: float) -> int:
        """How many launches make a sample that the clock in use can resolve."""
        wanted = max(50 * self._tick_ms, 0.05) if self.honest else _HOST_BATCH_MS
        return min(MAX_BATCH, math.ceil(wanted / max(kernel_ms, 1e-4)))

    def span_ms(self, events: list[Handle]) -> float:
        """From the start of the first of these launches to the end of the last, by the device."""
        first = self._driver.stamps(events[0])
        return ((self._driver.stamps(events[-1]) if events[1:] else first)[3] - first[2]) / 1e6

    def long_span_ms(self, events: list[Handle], waited_ms: float) -> float:
        """Of a launch so long that it needs no second one, if the host's clock agrees; or else 0."""
        with suppress(DriverError):
            if waited_ms > _LONG_MS and 0.7 < (span := self.span_ms(events)) / waited_ms <= 1:
                return span
        return 0.0

    def stage_shares(self, runner: Runner) -> list[float]:
        """The part of a pipeline's time that each of the spec's steps takes."""
        if not (self.honest and runner.spans):
            runner.spans[:] = [self._step_by_step(runner) for _ in range(3)]
        *spans, whole = np.median(runner.spans, axis=0)
        shares = np.bincount([step.stage for step in runner.plan.steps], spans) / whole
        return list(map(float, shares))

    def _step_by_step(self, runner: Runner) -> list[float]:
        self._arm()
        runner.restore()
        self._driver.finish()
        steps = runner.plan.steps
        begun = [self._waited(self._driver.now(), [[runner.launch(step)]]) for step in steps]
        spans = [self._end(each)[1] for each in begun]
        return [*spans, sum(spans)]

    def steady_ms(self, runner: Runner, count: int) -> float:
        """A CPU's first launch after another config pays for what that left in each core's cache."""
        time_ms = self.sample(runner, count)
        return self.sample(runner, count) if self._was_cold(runner, time_ms) else time_ms

    def _was_cold(self, runner: Runner, time_ms: float) -> bool:
        after_another, self._last = self._last() is not runner, ref(runner)
        cpu = self._driver.device.kind == Kind.CPU
        return after_another and cpu and time_ms < _CACHE_MATTERS_MS

    def series(self, sides: Sequence[Side]) -> list[float]:
        """`steady_ms` of each in turn, for one round trip to a relay."""
        begun = []
        for runner, count, time_ms in sides:
            if self._was_cold(runner, time_ms):
                self._begin(runner, count)
            begun.append(self._begin(runner, count))
        return [self.sample(*side[:2], each) for side, each in zip(sides, begun, strict=True)]

    def sample(self, runner: Runner, count: int = 1, begun: _Begun | None = None) -> float:
        """Milliseconds per launch."""
        if self.honest is None:
            self.honest, events = self._calibrate(runner)
            if self.honest and len(events) == count == 1:
                return self.span_ms(events[0])
        events, wall = self._end(begun or self._begin(runner, count))
        if self.honest:
            times = list(map(self.span_ms, events))
            self.honest = min(times) >= 0 and sum(times) <= 1.1 * wall + count * self._tick_ms
            if self.honest and not sum(times) and count < MAX_BATCH:
                return self.sample(runner, MAX_BATCH)  # shorter than one tick
            self.honest = self.honest and sum(times) > 0
            if len(events[-1]) > 1 and len(runner.spans) < _MAX_SPANS:
                runner.spans.append([*(self.span_ms([event]) for event in events[-1]), times[-1]])
        if runner.in_place and not self.honest:
            start = self._driver.now()
            for _ in range(count):
                runner.restore()
            self._driver.finish()
            wall = max(wall - (self._driver.now()() - start()) / 1e6, wall / 20)
        return (sum(times) if self.honest else wall) / count

    def round_trip(self, runner: Runner) -> tuple[float, float]:
        """One launch on an idle queue: its time by the host's clock, and by its events if honest."""
        events, wall = self._end(self._begin(runner, 1, idle=True))
        return wall, self.span_ms(events[0]) if self.honest else 0.0

    def _begin(self, runner: Runner, count: int, idle: bool = False) -> _Begun:
        """With `idle`, the time starts on an idle queue, and each launch is flushed at once."""
        self._arm()
        if idle:
            runner.restore()
            self._driver.finish()
        events, start = [], self._driver.now()
        for _ in range(count):
            if count > 1 or not idle:
                runner.restore()
            events.append(runner.enqueue())
            if idle:  # or a driver may start none until the last is queued
                self._driver.flush()
        return self._waited(start, events)

    def _waited(self, start: Callable[[], int], events: Launches) -> _Begun:
        with suppress(DriverError):  # `_end` meets it again, and finds its cause
            self._driver.wait(events[-1][-1])
        return _Begun(events, start, self._driver.now())

    def _end(self, begun: _Begun) -> tuple[Launches, float]:
        finish(self._driver, begun.events[-1][-1])
        return begun.events, max(begun.end() - begun.start(), 1) / 1e6

    def _calibrate(self, runner: Runner) -> tuple[bool, Launches]:
        """Over a batch long enough to dwarf the cost of waiting, the two clocks must agree."""
        count = 1
        for _ in range(8):
            events, wall = self._end(self._begin(runner, count, idle=True))
            if wall < _CALIBRATION_MS and count < MAX_BATCH:
                count = min(MAX_BATCH, math.ceil(1.5 * count * _CALIBRATION_MS / wall))
                continue
            try:
                first, last = map(self._driver.stamps, (events[0][0], events[-1][-1]))
                self.agreement = (last[3] - first[2]) / 1e6 / wall
                busy = sum(map(self.span_ms, events)) / wall
            except DriverError:
                break
            # A busy host makes the wall time too long, never too short, so one good try is enough.
            if 0.7 < self.agreement < 1.1 and busy > 1e-3:
                return True, events
            if self.agreement < 0.1 and wall > 500:
                break
        return False, events
