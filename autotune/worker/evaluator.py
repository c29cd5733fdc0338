"""Configs to trials on real devices: builds in a pool, checks and timing in one worker each."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

from autotune.clock import Expired
from autotune.opencl.failure import Failure
from autotune.trial import Config, Status, Trial
from autotune.worker.rig import Rig, Task
from autotune.worker.wire import Message

_DEPTH = 16
_NEW_ANCHOR = 1.5
"""A config this much faster than the anchor takes its place, so that anchors stay cheap."""
_PRECOMPILE_S = 0.25
_FAILURES = ("correctness", "compile", "runtime", "timeout", "constraints")


class Subject(Protocol):
    """What is being tuned."""

    def task(self, rig: Rig, config: Config) -> Task: ...
    def start(
        self, rig: Rig, task: Task, pool: str = "run", **keywords: Any
    ) -> Future[Message]: ...
    def judge(self, config: Config, reply: Message) -> None: ...
    def may_excuse(self, failure: Failure) -> bool: ...


@dataclass
class _Order:
    config: Config
    task: Task
    compile_ms: float = 0.0
    bench_ms: float = 0.0
    since: float = 0.0
    repeated: bool = False


def failed_trial(config: Config, failure: Failure) -> Trial:
    limit = failure.facts.get("max_group")
    return Trial(
        config,
        cast(Status, failure.status if failure.status in _FAILURES else "runtime"),
        message=str(failure),
        build_failed=bool(failure.facts.get("build_failed")),
        max_group=limit if isinstance(limit, int) else None,
    )


class _Lane:
    """The configs on their way through one device: waiting, building, ready, running, done."""

    def __init__(self, rig: Rig, owner: DeviceEvaluator) -> None:
        self.rig, self._owner = rig, owner
        self.waiting: list[_Order] = []
        self.building: dict[object, tuple[Future[Message], list[_Order]]] = {}
        self.ready: deque[_Order] = deque()
        self.running: deque[tuple[Future[Message], _Order]] = deque()
        self.done: list[Trial] = []
        self._broken: dict[str, Failure] = {}
        self._last_end = 0.0

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.building) + len(self.ready) + len(self.running)

    def futures(self) -> list[Future[Message]]:
        return [future for future, _ in self.building.values()] + [
            future for future, _ in self.running
        ][:1]

    def advance(self) -> None:
        for key in [key for key, (future, _) in self.building.items() if future.done()]:
            self._built(*self.building.pop(key))
        while self.running and self.running[0][0].done():
            self._ran(*self.running.popleft())
        # On a CPU, building and timing would share the cores, so they take turns.
        cpu = self.rig.is_cpu
        if self.waiting and not (cpu and (self.ready or self.running)):
            self._build()
        room = (not self.building) - len(self.running) if cpu else _DEPTH - len(self.running)
        if orders := [self.ready.popleft() for _ in range(min(room, len(self.ready)))]:
            self._owner.on_launch([order.config for order in orders])
            for order in orders:
                order.since = time.perf_counter()
                self.running.append((self._owner.start(self.rig, order.task), order))

    def _build(self) -> None:
        orders, self.waiting = self.waiting, []
        rig = self.rig
        each_local = rig.device.is_pocl  # it compiles again for each local size, by launching
        alone = len(orders) == 1 and not self.load and (rig.is_cpu or not rig.built)
        if each_local and not alone:
            self._owner.on_launch([order.config for order in orders])
        for order in orders:
            build = order.task.build
            key = (build, order.task.launch.local_size) if each_local else build
            if build in self._broken:
                self._finish(order, failed_trial(order.config, self._broken[build]))
            elif alone or (build in rig.built and not each_local):
                self.ready.append(order)
            elif key in self.building:
                self.building[key][1].append(order)
            else:
                order.since = time.perf_counter()
                deadlines = rig.deadlines._replace(launch=_PRECOMPILE_S)
                future = rig.request(
                    "build", "build", deadlines=deadlines, task=order.task, share=True
                )
                self.building[key] = future, [order]

    def _built(self, future: Future[Message], orders: list[_Order]) -> None:
        first = orders[0]
        try:
            reply = future.result()[0]
            first.compile_ms = reply["compile_ms"] * (first.task.build not in self.rig.built)
            first.bench_ms = reply.get("jit_ms", 0.0)
        except Failure as failure:
            first.compile_ms = (time.perf_counter() - first.since) * 1e3
            # A builder's launch has no real data, so its failing says nothing about the config.
            if failure.facts.get("build_failed"):
                for order in orders:
                    self._fail(order, failure)
                return
        self.rig.built.add(first.task.build)
        self.ready += orders

    def _ran(self, future: Future[Message], order: _Order) -> None:
        began, self._last_end = max(order.since, self._last_end), time.perf_counter()
        try:
            reply = future.result()[0]
            self._owner.subject.judge(order.config, future.result())
        except Failure as failure:
            order.bench_ms += (self._last_end - began) * 1e3
            self._fail(order, failure)
            return
        if order.task.build not in self.rig.built:
            order.compile_ms += reply["compile_ms"]
            self.rig.built.add(order.task.build)
        order.bench_ms += reply["bench_ms"]
        facts = {name: reply[name] for name in ("drift", "spill_bytes")}
        self._finish(order, Trial(order.config, "correct", float(reply["time_ms"]), **facts))

    def _fail(self, order: _Order, failure: Failure) -> None:
        # One timeout may be a busy machine's, and a mismatch may be only rounding.
        unlucky = failure.status == "timeout" and not order.repeated
        if unlucky or self._owner.subject.may_excuse(failure):
            order.repeated |= unlucky
            self.ready.appendleft(order)
            return
        if failure.facts.get("build_failed"):
            self._broken[order.task.build] = failure
        else:
            self.rig.built.add(order.task.build)
        self._finish(order, failed_trial(order.config, failure))

    def _finish(self, order: _Order, trial: Trial) -> None:
        trial = replace(trial, compile_ms=order.compile_ms, bench_ms=order.bench_ms)
        self._owner.learn(trial)
        self._owner.on_trial(trial)
        self.done.append(trial)


class DeviceEvaluator:
    """The `Evaluator` for identical devices. An anchor puts all their times on one scale."""

    def __init__(
        self,
        rigs: Sequence[Rig],
        subject: Subject,
        on_launch: Callable[[list[Config]], None],
        on_trial: Callable[[Trial], None],
        stop: Expired,
    ) -> None:
        self._stop = stop
        self.subject, self.on_launch, self.on_trial = subject, on_launch, on_trial
        self._lanes = [_Lane(rig, self) for rig in rigs]
        self._began = time.perf_counter()
        self._anchor: tuple[Task, float] | None = None
        self.best_ms: float | None = None

    @property
    def builders(self) -> int:
        # A CPU's batch waits for its slowest build, so it gets two for each core.
        return sum(lane.rig.builders * (1 + lane.rig.is_cpu) for lane in self._lanes)

    @property
    def depth(self) -> int:
        return sum(_DEPTH * (not lane.rig.is_cpu) for lane in self._lanes)

    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def learn(self, trial: Trial) -> None:
        """Take note of a trial, which may be from an earlier run."""
        if trial.time_ms:
            self.best_ms = min(self.best_ms or trial.time_ms, trial.time_ms)
            if not self._anchor or trial.time_ms * _NEW_ANCHOR < self._anchor[1]:
                self._anchor = self.subject.task(self._lanes[0].rig, trial.config), trial.time_ms

    def start(self, rig: Rig, task: Task) -> Future[Message]:
        if not self._anchor:
            return self.subject.start(rig, task)
        anchor, anchor_ms = self._anchor
        return self.subject.start(
            rig, task, anchor=anchor, anchor_ms=anchor_ms, best_ms=self.best_ms
        )

    def submit(self, configs: Sequence[Config]) -> None:
        for config in configs:
            tasks = [(lane, self.subject.task(lane.rig, config)) for lane in self._lanes]
            lane, task = min(tasks, key=lambda pair: _cost(*pair))
            lane.waiting.append(_Order(config, task))
        for lane in self._lanes:
            lane.advance()

    def collect(self) -> list[Trial]:
        while True:
            done: list[Trial] = []
            for lane in self._lanes:
                lane.advance()
                # A CPU's trials are held back to the end of their batch, to keep the search still.
                if not (lane.rig.is_cpu and lane.load):
                    done, lane.done = done + lane.done, []
            futures = [future for lane in self._lanes for future in lane.futures()]
            if done or not futures:
                return done
            self._lanes[0].rig.wait(futures, self._stop)

    def abandon(self) -> None:
        """Drop whatever is in flight."""
        for lane in self._lanes:
            if lane.building:
                lane.rig.link.stop("build", idle=False)
            if lane.running:
                lane.rig.link.stop("run", idle=False)
        self._lanes = [_Lane(lane.rig, self) for lane in self._lanes]


def _cost(lane: _Lane, task: Task) -> tuple[bool, int]:
    """A GPU that has the build, or is making it, is the cheapest; else the least busy device."""
    known = (
        task.build in lane.rig.built
        or task.build in lane.building
        or any(o.task.build == task.build for o in lane.waiting)
    )
    return lane.rig.is_cpu or not known, lane.load
