"""A worker: the one kind of process that calls the driver. It answers one request at a time."""

from __future__ import annotations

import time
import traceback
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial, singledispatchmethod
from statistics import median
from typing import Any

import numpy as np

from autotune.backend import protocol as p
from autotune.backend import wire
from autotune.backend.bench import ceilings, meters, pacing
from autotune.backend.bench.arrays import Data, Plain
from autotune.backend.bench.program import Program
from autotune.backend.bench.runner import Runner, finish
from autotune.backend.bench.scan import Scanner
from autotune.backend.bench.stopwatch import Side, Stopwatch
from autotune.backend.bench.turns import Turns
from autotune.backend.bench.workbench import Workbench
from autotune.backend.deadline import Deadline, Phase
from autotune.backend.driver import Driver, DriverError, Handle
from autotune.backend.host import Host, OwnHost
from autotune.backend.relay.host import RelayHost
from autotune.backend.relay.keeper import Place
from autotune.backend.relay.session import LinkLost, RelayDied
from autotune.backend.wire import Header, Message, Op
from autotune.errors import DeviceError
from autotune.model.failure import Failure, Status
from autotune.model.plan import OUTPUTS, Plan, Step

_MAX_BUILDS = 512
_RUNNING = 1
"""CL_RUNNING. The statuses before it are higher."""


def serve(requests: int, replies: int, store: dict[str, Message], deadline: Deadline) -> None:
    @lru_cache(1)
    def server(index: int, **hints: str) -> Server:
        assert host
        return Server(host, host.open(index, hints), store)

    host: Host | None = None
    while True:
        header, blobs = wire.receive(requests)
        if header["op"] == Op.PUT:
            store[header["key"]] = header, blobs
            continue
        try:
            for key in header["dropped"]:
                store.pop(key, None)
            if place := not host and header["place"]:
                host = RelayHost(p.decoder(Place)(place), store, deadline)
            (host := host or OwnHost(deadline)).begin(header)
            request = p.decoder(p.REQUESTS[header["op"]])(header["request"])
            if isinstance(request, p.ListDevices):
                wire.send(replies, {"reply": host.devices()})
            else:
                opened = server(header["device"], **header["hints"])
                wire.send(replies, *opened.answer(request, header))
        except Failure as failure:
            wire.send(replies, {"failure": vars(failure)})
        except (DriverError, DeviceError, MemoryError) as problem:
            # After an error that nobody foresaw, the context may be poisoned.
            crash = Failure(Status.CRASH, str(problem) or "out of memory", fatal=True)
            wire.send(replies, {"failure": vars(crash)})
        except RelayDied as death:
            wire.send(replies, {"died": death.end, "late": death.late})
        except LinkLost:
            wire.send(replies, {"lost": True})
        except Exception:
            wire.send(replies, {"bug": traceback.format_exc()})


class Server:
    """Answers requests for one open device."""

    def __init__(self, host: Host, driver: Driver, store: dict[str, Message]) -> None:
        self._host, self._driver, self._store = host, driver, store
        self._profile = driver.device.profile
        self._stopwatch = Stopwatch(driver, partial(self._arm, Phase.LAUNCH))
        self._builds: OrderedDict[str, Program] = OrderedDict()
        self._benches: dict[str, Workbench] = {}
        self._header: Header = {}
        self._blobs: list[Any] = []
        self._drift = 1.0
        self._bare: list[Plain] = []
        """A builder's arrays, kept behind a relay, where making each costs a round trip."""

    @cached_property
    def _scanner(self) -> Scanner:
        return Scanner(self._driver)

    def answer(self, request: p.Request[Any], header: Header) -> Message:
        self._header, self._blobs = header, []
        self._benches = {key: bench for key, bench in self._benches.items() if key in self._store}
        reply = {"reply": self._answer(request)}
        if isinstance(request, p.Build) and self._blobs:
            reply["keep"] = request.task.build
        return reply, self._blobs

    def _arm(self, phase: Phase, extra: float = 0.0) -> None:
        self._host.arm(phase, self._header["deadlines"][phase.limit] + extra)

    def _build(self, task: p.Task) -> Program:
        if task.build not in self._builds:
            self._arm(Phase.BUILD)
            start, source = time.perf_counter(), self._store[task.source][0]["value"]
            shared, binary = self._store.get(task.build, ({}, [b""]))
            program = Program(self._driver, source, task.plan.options, bytes(binary[0]))
            known = p.decoder(p.Built)(shared["reply"]).resources if shared else ()
            program.known |= zip(task.plan.kernels, known, strict=False)
            program.compile_ms = (time.perf_counter() - start) * 1e3
            self._builds[task.build] = program
            if len(self._builds) > _MAX_BUILDS:
                self._builds.popitem(last=False)
            self._arm(Phase.OPEN)
        self._builds.move_to_end(task.build)
        return self._builds[task.build]

    def _data(self) -> tuple[dict[str, Data], bool]:
        """The arrays of the request's problem, and whether to compare them on the device."""
        header, blobs = self._store[self._header["data"]]
        arrays, data = p.decoder(p.Arrays)(header["value"]), {}
        for held in arrays.held:
            before, after = (
                None if at is None else blobs[at].view(held.dtype).reshape(held.shape)
                for at in (held.initial, held.expected)
            )
            data[held.name] = Data(before, after, held.tolerance, held.poison, arrays.private)
        return data, arrays.resident

    def _bench(self) -> Workbench:
        if (key := self._header["data"]) not in self._benches:
            data, resident = self._data()
            self._benches[key] = Workbench(self._driver, data, self._scanner if resident else None)
        return self._benches[key]

    def _first_launch(
        self, runner: Runner, then: Callable[[], None] = lambda: None
    ) -> list[Handle]:
        """It may have to compile first, so each part gets the right deadline. `then` follows its end."""
        self._arm(Phase.JIT)
        events, warm = runner.enqueue(), runner.program.warm
        self._driver.flush()
        for event in events if self._profile.compiles_each_group else ():
            self._arm(Phase.JIT)
            pause = 0.0 if self._driver.latency_ms else 0.001  # the way there and back is one
            while self._driver.status(event) > _RUNNING:
                time.sleep(pause)
                pause = 0.001
            self._arm(Phase.LAUNCH)
            if event is not events[-1]:
                finish(self._driver, event)
        self._arm(Phase.LAUNCH, 0.0 if warm or self._profile.compiles_each_group else 1.0)
        if self._driver.latency_ms and events:  # a relay gets what follows in the same batch
            self._driver.wait(events[-1])
            self._arm(Phase.OPEN)
            try:
                then()
            except (Failure, DriverError):
                finish(self._driver, events[-1])  # the launch's own fault comes first
                raise
            finish(self._driver, events[-1])
        else:
            for event in events[-1:]:
                finish(self._driver, event)
            self._arm(Phase.OPEN)
            then()
        warm.add(runner.plan.local_sizes)
        return events

    def _warmed(self, task: p.Task) -> Runner:
        """A config that has been checked before."""
        runner = self._bench().runner(self._build(task), task.plan)
        if task.plan.local_sizes not in runner.program.warm:
            runner.restore()
            self._first_launch(runner)
        return runner

    @singledispatchmethod
    def _answer(self, request: p.Request[Any]) -> Any:
        raise NotImplementedError(request)

    @_answer.register
    def _open(self, request: p.Open) -> None:
        if request.prove:
            self._arm(Phase.BUILD)
            ceilings.prove(self._driver)

    @_answer.register
    def _ceilings(self, request: p.MeasureCeilings) -> ceilings.Ceilings:
        self._arm(Phase.BUILD)
        return ceilings.measure(self._driver, self._stopwatch, request.full, self._host.clock_mhz)

    @_answer.register
    def _make(self, request: p.Build) -> p.Built:
        build, plan = self._build(request.task), request.task.plan
        resources = tuple(map(build.resources, plan.kernels))
        start = time.perf_counter()
        if request.share and not self._profile.compiles_each_group:
            self._blobs = [self._driver.binary(self._builds.pop(request.task.build).handle)]
        elif request.share and all(plan.local_sizes):  # a small launch fills the driver's cache
            build.check_limits(plan)
            steps = {(step.kernel, step.local_size): self._shrunk(step) for step in plan.steps}
            self._launch_bare(build, plan._replace(steps=(*steps.values(),)), {})
        return p.Built(resources, build.compile_ms, (time.perf_counter() - start) * 1e3)

    def _shrunk(self, step: Step) -> Step:
        """With the fewest work items that get the same code."""
        least = self._profile.small_grid
        pairs = zip(step.global_size, step.local_size or (), strict=True)
        items = (group if count < least else -(-least // group) * group for count, group in pairs)
        return step._replace(global_size=tuple(items))

    @_answer.register
    def _check(self, request: p.Check) -> p.Checked:
        build, plan, bench = self._build(request.task), request.task.plan, self._bench()
        build.check_limits(plan)
        if request.timed and not plan.steps:
            raise Failure(Status.REFUSED, "no step runs, so there is nothing to time")
        runner, start = bench.runner(build, plan), time.perf_counter()
        # Most drivers may compile inside the time of a first launch.
        outside = self._profile.compiles_each_group and not plan.steps[1:]
        warm = outside or plan.local_sizes in build.warm
        bench.reset(runner, request.poison)
        began = time.perf_counter()
        events = self._first_launch(runner, partial(bench.inspect, runner, not request.outputs))
        waited_ms = (time.perf_counter() - began) * 1e3
        if request.outputs:
            self._blobs = [array.read() for array in runner.arrays if array.slot.role in OUTPUTS]
        time_ms: float | None = None
        shares = list[float]()
        if request.timed:
            watch = self._stopwatch
            cold = watch.span_ms(events) if watch.honest else 0.0
            time_ms = watch.long_span_ms(events, waited_ms) if warm and not request.anchor else 0.0
            time_ms = time_ms or self._time(runner, cold * warm, cold, request.anchor)
            shares = self._stopwatch.stage_shares(runner) if plan.steps[1:] else []
        spills = [build.resources(kernel).spill_bytes for kernel in plan.kernels]
        spilled = None if None in spills else sum(filter(None, spills))
        spent = (time.perf_counter() - start) * 1e3
        return p.Checked(build.compile_ms, spent, spilled, time_ms, self._drift, tuple(shares))

    def _time(self, runner: Runner, first: float, cold: float, anchor: p.Anchor | None) -> float:
        """`cold` is the checked launch's time by its events. `first` is that too, if it was warm."""
        watch, best_ms = self._stopwatch, anchor.best_ms if anchor else 0
        turns, own, rival = Turns(watch, self._driver.latency_ms), Side(runner, 1, first), None
        if first < max(pacing.HOPELESS * best_ms, 1.0):
            if self._driver.latency_ms and anchor and 0 < cold < pacing.HOPELESS * best_ms:
                own, rival = Side(runner, watch.batch_for(cold), cold), self._rival(anchor)
                first = turns.take(own, rival, surely=True)
            else:
                first = watch.sample(runner)
        if (batch := watch.batch_for(first)) > own.batch * (2 if rival else 1):
            own, turns = own._replace(batch=batch), Turns(watch, self._driver.latency_ms)
            first = watch.sample(runner, batch)
        own = own._replace(time_ms=first)
        if not anchor:
            self._drift = 1.0
            return pacing.alone(first, partial(turns.take, own))
        rival = rival or self._rival(anchor)
        sample, beside = partial(turns.take, own, rival, True), partial(turns.take, rival, own)
        time_ms, self._drift = pacing.measure(first, sample, beside, *anchor[1:], self._drift)
        return time_ms

    def _rival(self, anchor: p.Anchor) -> Side:
        runner = self._warmed(anchor.task)
        return Side(runner, self._stopwatch.batch_for(anchor.time_ms), anchor.time_ms)

    @_answer.register
    def _simulate(self, request: p.Simulate) -> None:
        self._launch_bare(self._build(request.task), request.task.plan, self._data()[0])

    def _launch_bare(self, build: Program, plan: Plan, data: dict[str, Data]) -> None:
        arrays = self._bare
        if data or [array.slot for array in arrays] != plan.arrays:
            self._bare = []
            arrays = [Plain(self._driver, slot, data.get(slot.name)) for slot in plan.arrays]
        if self._driver.latency_ms and not data:
            self._bare = arrays
        self._first_launch(Runner(build, plan, arrays))

    @_answer.register
    def _rounds(self, request: p.Rounds) -> list[list[float]]:
        runners, watch = list(map(self._warmed, request.rivals)), self._stopwatch
        batches, times = [1] * len(runners), [list[float]() for _ in runners]
        rng = np.random.default_rng(request.seed)
        for _ in range(request.count):
            for at in rng.permutation(len(runners)):
                time_ms = watch.steady_ms(runners[at], batches[at])
                if not times[at] and (batch := watch.batch_for(time_ms)) > 1:
                    batches[at], time_ms = batch, watch.steady_ms(runners[at], batch)
                times[at].append(time_ms)
        return times

    def _meter(self, named: str) -> meters.Meter:
        own = self._host.meter(self._header["device"])
        return meters.find_meter(self._driver.device, self._host.files, own, named)

    @_answer.register
    def _open_meter(self, request: p.OpenMeter) -> p.Metered:
        meter = self._meter(request.named)
        return p.Metered(meter.name, meter.run_s)

    @_answer.register
    def _sustain(self, request: p.Sustain) -> list[list[float]]:
        runners, meter = list(map(self._warmed, request.rivals)), self._meter(request.meter)
        times = [self._stopwatch.sample(runner) for runner in runners]
        used, arm = [list[float]() for _ in runners], partial(self._arm, Phase.LAUNCH, 1.0)
        for turn in range(request.count):
            # There and back, so that a device's warming up favours none.
            for at in range(len(runners))[:: -1 if turn % 2 else 1]:
                used[at].append(meters.joules(runners[at], times[at], meter, arm))
        return used

    @_answer.register
    def _overhead(self, request: p.MeasureOverhead) -> p.Overhead:
        runner, watch = self._warmed(request.task), self._stopwatch
        batched = watch.steady_ms(runner, watch.batch_for(watch.steady_ms(runner, 1)))
        trips = [watch.round_trip(runner) for _ in range(request.count)]
        extra = median(wall - (kernel if watch.honest else batched) for wall, kernel in trips)
        return p.Overhead(max(0.0, extra), bool(watch.honest))

    @_answer.register
    def _trace(self, request: p.Trace) -> list[list[int]]:
        runner, stamps = self._warmed(request.task), []
        self._stopwatch.steady_ms(runner, 1)
        for _ in range(request.count):
            runner.restore()
            for step in runner.plan.steps:
                self._arm(Phase.LAUNCH)
                queued, event = self._driver.now(), runner.launch(step)
                with suppress(DriverError):  # `finish` finds its cause
                    self._driver.wait(event)
                ended = self._driver.now()
                finish(self._driver, event)
                stamps.append([queued(), ended()])
                stamps[-1] += self._driver.stamps(event) if self._stopwatch.honest else ()
        return stamps
