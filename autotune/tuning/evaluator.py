"""Configs to trials on real devices: builds in a pool, checks and timing in one worker each."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from autotune.backend.connection import Connection, Pool
from autotune.backend.protocol import Anchor, Build, Built, Checked, Task
from autotune.clock import Expired
from autotune.model.failure import Failure, Status
from autotune.model.trial import Config, Trial
from autotune.verify.problem import Problem

_DEPTH = 16
_NEW_ANCHOR = 1.5
"""A config this much faster than the anchor takes its place, so that anchors stay cheap."""
_PRECOMPILE_S = 0.25


@dataclass
class _Order:
    config: Config
    task: Task
    compile_ms: float = 0.0
    bench_ms: float = 0.0
    since: float = 0.0
    repeated: bool = False
    suspected: bool = False
    """Whether a link was lost while it ran."""


class _Lane:
    """The configs on their way through one device: waiting, building, ready, running, done."""

    def __init__(self, connection: Connection, owner: DeviceEvaluator) -> None:
        self.connection, self._owner = connection, owner
        self.waiting: list[_Order] = []
        self.building: dict[object, tuple[Future[Built], list[_Order]]] = {}
        self.ready: deque[_Order] = deque()
        self.running: deque[tuple[Future[Checked], _Order]] = deque()
        self.done: list[Trial] = []
        self._broken: dict[str, Failure] = {}
        self._last_end = 0.0

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.building) + len(self.ready) + len(self.running)

    def futures(self) -> list[Future[Any]]:
        building: list[Future[Any]] = [future for future, _ in self.building.values()]
        return building + [future for future, _ in islice(self.running, 1)]

    def cancel(self) -> list[_Order]:
        """Gives back all that is not done."""
        if self.building:
            self.connection.cancel(Pool.BUILD)
        if self.running:
            self.connection.cancel(Pool.RUN)
        orders = [*(order for _, order in self.running), *self.ready]
        orders += [order for _, own in self.building.values() for order in own] + self.waiting
        self.waiting, self.building, self.ready, self.running = [], {}, deque(), deque()
        return orders

    def wind_down(self) -> None:
        """Start nothing more, and let the builders finish unwatched: a new one takes seconds."""

        def note(task: Task, future: Future[Built]) -> None:
            if not (future.cancelled() or future.exception()):
                self.connection.note_built(task)

        for future, orders in self.building.values():
            future.add_done_callback(partial(note, orders[0].task))
        self.waiting, self.building, self.ready = [], {}, deque()

    def give_up(self) -> list[_Order]:
        """Its link is lost. A config that takes down one device after another must not go round."""
        if self.running:
            if (first := self.running[0][1]).suspected:
                self.running.popleft()
                message = "the link dropped twice while this ran"
                self._finish(first, Trial(first.config, Status.CRASH, message=message))
            first.suspected = True
        return self.cancel()

    def advance(self) -> None:
        for key in [key for key, (future, _) in self.building.items() if future.done()]:
            self._built(*self.building.pop(key))
        while self.running and self.running[0][0].done():
            self._ran(*self.running.popleft())
        # On a CPU, building and timing would share the cores, so they take turns.
        cpu = self.connection.device.is_cpu
        if self.waiting and not (cpu and (self.ready or self.running)):
            self._build()
        room = (not self.building) - len(self.running) if cpu else _DEPTH - len(self.running)
        room *= cpu or room >= _DEPTH // 2  # each batch waits for the journal to reach the disk
        if orders := [self.ready.popleft() for _ in range(min(room, len(self.ready)))]:
            self._owner.on_launch([order.config for order in orders])
            for order in orders:
                order.since = time.perf_counter()
                self.running.append((self._owner.start(self.connection, order.task), order))

    def _build(self) -> None:
        orders, self.waiting = self.waiting, []
        connection = self.connection
        each_local = connection.device.profile.compiles_each_group
        idle = not self.load and (connection.device.is_cpu or not connection.builds)
        alone = idle and len(orders) == 1
        if each_local and not alone:
            self._owner.on_launch([order.config for order in orders])
        for order in orders:
            build = order.task.build
            key = (build, order.task.plan.local_sizes) if each_local else build
            if build in self._broken:
                self._finish(order, Trial.failed(order.config, self._broken[build]))
            elif alone or (build in connection.builds and not each_local):
                self.ready.append(order)
            elif key in self.building:
                self.building[key][1].append(order)
            else:
                order.since = time.perf_counter()
                request = Build(order.task, share=True)
                future = connection.submit(request, None, Pool.BUILD, launch=_PRECOMPILE_S)
                self.building[key] = future, [order]

    def _built(self, future: Future[Built], orders: list[_Order]) -> None:
        first = orders[0]
        try:
            reply = future.result()
            first.compile_ms = reply.compile_ms * (first.task.build not in self.connection.builds)
            first.bench_ms = reply.jit_ms
        except Failure as failure:
            first.compile_ms = (time.perf_counter() - first.since) * 1e3
            # A builder's launch has no real data, so its failing says nothing about the config.
            if failure.build_failed:
                for order in orders:
                    self._fail(order, failure)
                return
        self.connection.note_built(first.task)
        self.ready += orders

    def _ran(self, future: Future[Checked], order: _Order) -> None:
        began, self._last_end = max(order.since, self._last_end), time.perf_counter()
        try:
            reply = future.result()
            self._owner.problem.judge(order.config, reply)
        except Failure as failure:
            order.bench_ms += (self._last_end - began) * 1e3
            self._fail(order, failure)
            return
        if order.task.build not in self.connection.builds:
            order.compile_ms += reply.compile_ms
            self.connection.note_built(order.task)
        order.bench_ms += reply.bench_ms
        trial = Trial(
            order.config, Status.CORRECT, reply.time_ms, drift=reply.drift, shares=reply.shares
        )
        self._finish(order, replace(trial, spill_bytes=reply.spill_bytes))

    def _fail(self, order: _Order, failure: Failure) -> None:
        # One timeout may be a busy machine's, and a mismatch may be only rounding.
        unlucky = failure.status == Status.TIMEOUT and not order.repeated
        if unlucky or self._owner.problem.may_excuse(failure):
            order.repeated |= unlucky
            self.ready.appendleft(order)
            return
        if failure.build_failed:
            self._broken[order.task.build] = failure
        else:
            self.connection.note_built(order.task)
        self._finish(order, Trial.failed(order.config, failure))

    def _finish(self, order: _Order, trial: Trial) -> None:
        trial = replace(trial, compile_ms=order.compile_ms, bench_ms=order.bench_ms)
        self._owner.learn(trial)
        self._owner.on_trial(trial)
        self.done.append(trial)


class DeviceEvaluator:
    """The `Evaluator` for identical devices. An anchor puts all their times on one scale."""

    def __init__(
        self,
        connections: Sequence[Connection],
        problem: Problem,
        on_launch: Callable[[list[Config]], None],
        on_trial: Callable[[Trial], None],
        stop: Expired,
    ) -> None:
        self._stop = stop
        self.problem, self.on_launch, self.on_trial = problem, on_launch, on_trial
        self._lanes = [_Lane(connection, self) for connection in connections]
        self._began = time.perf_counter()
        self._anchor: tuple[Task, float] | None = None
        self.best_ms: float | None = None

    @property
    def builders(self) -> int:
        # A CPU's batch waits for its slowest build, so it gets two for each core.
        return sum(
            lane.connection.builders * (1 + lane.connection.device.is_cpu) for lane in self._lanes
        )

    @property
    def depth(self) -> int:
        return sum(_DEPTH * (not lane.connection.device.is_cpu) for lane in self._lanes)

    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def learn(self, trial: Trial) -> None:
        """Take note of a trial, which may be from an earlier run."""
        if trial.time_ms:
            self.best_ms = min(self.best_ms or trial.time_ms, trial.time_ms)
            if not self._anchor or trial.time_ms * _NEW_ANCHOR < self._anchor[1]:
                self._anchor = self.problem.task(trial.config), trial.time_ms

    def start(self, connection: Connection, task: Task) -> Future[Checked]:
        anchor = self._anchor and Anchor(*self._anchor, self.best_ms or 0.0)
        request = replace(self.problem.request(task), timed=True, anchor=anchor)
        return connection.submit(request, self.problem.item)

    def submit(self, configs: Sequence[Config]) -> None:
        for config in configs:
            task = self.problem.task(config)
            for lane in self._lanes[1:]:  # each connection keeps the sources of its own tasks
                lane.connection.task(self.problem.planner.spec.source, task.plan)
            self._assign(_Order(config, task))
        self._advance()

    def _assign(self, order: _Order) -> None:
        min(self._lanes, key=lambda lane: _cost(lane, order.task)).waiting.append(order)

    def _stranded(self) -> list[_Lane]:
        """Those that have work and no link, if another has one."""
        lost = [lane for lane in self._lanes if lane.connection.lost_at]
        return [lane for lane in lost if lane.load and len(lost) < len(self._lanes)]

    def _advance(self) -> None:
        for lane in self._stranded():
            for order in lane.give_up():
                self._assign(order)
        for lane in self._lanes:
            lane.advance()

    def refuse_heat(self) -> None:
        """Raises if a trial waits for a phone to cool."""
        for connection in (lane.connection for lane in self._lanes if lane.running):
            if connection.reading.throttled:
                raise connection.reading.too_hot(connection.remote)

    def collect(self) -> list[Trial]:
        while True:
            done: list[Trial] = []
            self._advance()
            for lane in self._lanes:
                # A CPU's trials are held back to the end of their batch, to keep the search still.
                if not (lane.connection.device.is_cpu and lane.load):
                    done, lane.done = done + lane.done, []
            futures = [future for lane in self._lanes for future in lane.futures()]
            if done or not futures:
                return done
            waiter = min((lane.connection for lane in self._lanes), key=lambda c: bool(c.lost_at))
            waiter.wait(futures, self._stop, lambda: bool(self._stranded()))

    def wind_down(self) -> None:
        """Wait only for the launches in flight."""
        for lane in self._lanes:
            lane.wind_down()
        while self.collect():
            pass

    def abandon(self) -> None:
        """Drop whatever is in flight."""
        for lane in self._lanes:
            lane.cancel()
        self._lanes = [_Lane(lane.connection, self) for lane in self._lanes]


def _cost(lane: _Lane, task: Task) -> tuple[float, bool, bool, int]:
    """A GPU that has the build, or is making it, is the cheapest; else the least busy device.

    A hot one comes after those, and last one without a link, the more so the longer it is lost.
    """
    known = any(task.build in builds for builds in (lane.connection.builds, lane.building))
    known = known or any(order.task.build == task.build for order in lane.waiting)
    lost, hot = -(lane.connection.lost_at or math.inf), lane.connection.reading.throttled
    return lost, hot, lane.connection.device.is_cpu or not known, lane.load
