"""A worker: the one kind of process that calls the driver. It answers one request at a time."""

from __future__ import annotations

import time
from collections import OrderedDict
from functools import cached_property, partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from autotune.errors import DeviceError
from autotune.launch import ARRAYS, Launch
from autotune.opencl import ceilings, pacing, pocl, vendor
from autotune.opencl.arrays import Data, Plain
from autotune.opencl.compare import Tolerance
from autotune.opencl.discover import all_devices, describe
from autotune.opencl.failure import Failure, explain
from autotune.opencl.program import Program, Resources, check_limits
from autotune.opencl.scan import Scanner
from autotune.opencl.stopwatch import Stopwatch, event_ms, stamps_of
from autotune.opencl.workbench import Job, Workbench, finish
from autotune.worker import wire
from autotune.worker.deadline import Deadline
from autotune.worker.wire import Header, Message

_MAX_BUILDS = 512
_POCL_SMALL_GRID = 65535
_CACHE_MATTERS_MS = 20.0


class Build(NamedTuple):
    program: Program
    kernel: cl.Kernel
    resources: Resources
    compile_ms: float
    warm: set[object]
    """The local sizes that it has been launched with."""


def serve(fd: int, store: dict[str, Message], deadline: Deadline) -> None:
    server: Server | None = None
    while True:
        request, blobs = wire.receive(fd)
        if request["op"] == "put":
            store[request["key"]] = request, blobs
            continue
        if request["pool"] == "run":
            pocl.pin_threads()
        for key in request["dropped"]:
            store.pop(key, None)
        try:
            if request["op"] == "devices":
                reply: Message = {"devices": [describe(d)._asdict() for d in all_devices()]}, []
            else:
                if server is None or server.opened != (request["device"], request["hints"]):
                    server = Server(request["device"], request["hints"], store, deadline)
                reply = server.answer(request)
        except (Failure, cl.Error, DeviceError, MemoryError) as problem:
            reply = _failure(problem), []
        wire.send(fd, *reply)


def _failure(problem: BaseException) -> Header:
    if isinstance(problem, cl.Error):
        # After an error that nobody foresaw, the context may be poisoned.
        problem = Failure("runtime", f"{problem.routine}: {explain(problem.code)}", fatal=True)
    elif not isinstance(problem, Failure):
        problem = Failure("runtime", str(problem) or "out of memory", fatal=True)
    failure = {"status": problem.status, "message": str(problem), "facts": problem.facts}
    return {"failure": failure, "fatal": problem.fatal}


class Server:
    """One open device. Each method named `op_*` is a request that it answers."""

    def __init__(
        self, index: int, hints: dict[str, str], store: dict[str, Message], deadline: Deadline
    ) -> None:
        self.opened = index, hints
        self._store, self._deadline = store, deadline
        handle = all_devices()[index]
        self.device = describe(handle)
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        # Held, as Intel's runtime disowns a context that only a queue refers to.
        self._context = vendor.context(handle, hints)
        self.queue = cl.CommandQueue(self._context, handle, profiling)
        self.stopwatch = Stopwatch(self.device, partial(self._arm, "launch"))
        self._builds: OrderedDict[str, Build] = OrderedDict()
        self._benches: dict[str, Workbench] = {}
        self._request: Header = {}
        self._drift = 1.0
        self._timed_last: Job | None = None

    @cached_property
    def _scanner(self) -> Scanner:
        return Scanner(self.queue, self.device)

    def answer(self, request: Header) -> Message:
        self._request = request
        self._timed_last = None  # or it would keep a dropped problem's buffers on the device
        self._benches = {key: bench for key, bench in self._benches.items() if key in self._store}
        reply = getattr(self, f"op_{request['op']}")(**request["arguments"])
        return reply if isinstance(reply, tuple) else (reply, [])

    def _arm(self, phase: str, extra: float = 0.0) -> None:
        seconds = self._request["deadlines"]["build" if phase == "jit" else phase]
        self._deadline.arm(phase, seconds + extra)

    def _build(self, key: str, source: str, options: tuple[str, ...]) -> Build:
        if key not in self._builds:
            self._arm("build")
            start = time.perf_counter()
            text, name = (self._store[source][0][field] for field in ("text", "kernel"))
            facts, binary = self._store.get(key, ({}, [b""]))
            program = Program(self.queue, self.device, text, options, bytes(binary[0]))
            resources = program.resources(name)
            if known := facts.get("resources"):  # a binary's build leaves no log to read these from
                resources = resources._replace(
                    **{f: known[f] for f in ("registers", "spill_bytes")}
                )
            self._builds[key] = Build(
                program, program.kernel(name), resources, (time.perf_counter() - start) * 1e3, set()
            )
            if len(self._builds) > _MAX_BUILDS:
                self._builds.popitem(last=False)
            self._arm("open")
        self._builds.move_to_end(key)
        return self._builds[key]

    def _unpack(self, task: list[Any]) -> tuple[Build, Launch]:
        key, source, launch = task[0], task[1], Launch.from_json(task[2])
        return self._build(key, source, launch.options), launch

    def _bench(self, key: str) -> Workbench:
        if key not in self._benches:
            header, blobs = self._store[key]
            data = {}
            for name, (dtype, shape, initial, expected, tolerance, poison) in header[
                "arrays"
            ].items():
                before, after = (
                    None if at is None else blobs[at].view(dtype).reshape(shape)
                    for at in (initial, expected)
                )
                data[name] = Data(before, after, Tolerance(*tolerance), poison)
            self._benches[key] = Workbench(
                self.queue, self.device, data, header["mode"], self._scanner
            )
        return self._benches[key]

    def _first_wait(self, build: Build, launch: Launch, event: cl.Event) -> None:
        """Wait for a launch that may have to compile first, under the right deadline for each."""
        self.queue.flush()
        if self.device.is_pocl:
            while event.command_execution_status > cl.command_execution_status.RUNNING:
                time.sleep(0.001)
        self._arm("launch", 0.0 if build.warm or self.device.is_pocl else 1.0)
        finish(event)
        self._arm("open")
        build.warm.add(launch.local_size)

    def _job(self, problem: str, task: list[Any]) -> Job:
        """A config that has been checked before, warmed up."""
        build, launch = self._unpack(task)
        job = self._bench(problem).job(build.kernel, launch)
        if launch.local_size not in build.warm:
            job.restore()
            self._warm(build, job)
        return job

    def _warm(self, build: Build, job: Job) -> None:
        job.bind()
        self._arm("jit")
        self._first_wait(build, job.launch, job.enqueue())

    def op_open(self) -> Header:
        return {}

    def op_probe(self) -> Header:
        self._arm("build")
        ceilings.probe(self.queue, self.device)
        return {}

    def op_ceilings(self, full: bool) -> Header:
        self._arm("build")
        return {"facts": ceilings.measure(self.queue, self.device, self.stopwatch, full)}

    def op_build(self, task: list[Any], share: bool = False) -> Message:
        """Build. With `share`, leave the result where the worker that launches will find it."""
        build, launch = self._unpack(task)
        reply = {
            "resources": build.resources._asdict(),
            "compile_ms": build.compile_ms,
        }
        if share and not self.device.is_pocl:
            del self._builds[task[0]]
            return reply | {"keep": task[0]}, [build.program.binary()]
        start = time.perf_counter()
        if share and launch.local_size:
            check_limits(launch, build.resources, self.device)
            self._precompile(build, launch, launch.local_size)
        return reply | {"jit_ms": (time.perf_counter() - start) * 1e3}, []

    def _precompile(self, build: Build, launch: Launch, local: tuple[int, ...]) -> None:
        """PoCL compiles for each local size at its first launch: fill its disk cache with a small
        one.
        """
        items = tuple(
            group if count < _POCL_SMALL_GRID else -(-_POCL_SMALL_GRID // group) * group
            for count, group in zip(launch.global_size, local, strict=True)
        )
        arrays = [Plain(self.queue, slot, None) for slot in launch.slots if slot.role in ARRAYS]
        self._warm(build, Job(self.queue, build.kernel, launch._replace(global_size=items), arrays))

    def op_trial(
        self,
        problem: str,
        task: list[Any],
        timed: bool = True,
        anchor: list[Any] | None = None,
        anchor_ms: float = 0.0,
        best_ms: float = 0.0,
        outputs: bool = False,
        poison: int | None = None,
    ) -> Message:
        """Check one config and time it. With `outputs` they are sent back for the host to judge."""
        build, launch = self._unpack(task)
        check_limits(launch, build.resources, self.device)
        bench = self._bench(problem)
        job = bench.job(build.kernel, launch)
        start = time.perf_counter()
        # PoCL compiles outside the event's time; other drivers may do so inside a first launch.
        warm = self.stopwatch.honest and (self.device.is_pocl or launch.local_size in build.warm)
        self._arm("jit")
        event = bench.check(job, partial(self._first_wait, build, launch), not outputs, poison)
        blobs = list(job.outputs().values()) if outputs else []
        reply = {"compile_ms": build.compile_ms, "spill_bytes": build.resources.spill_bytes}
        if timed:
            first = event_ms(event) if warm else 0.0
            if first < max(pacing.HOPELESS * best_ms, 1.0):
                first = self.stopwatch.sample(job).kernel
            if (batch := self.stopwatch.batch_for(first)) > 1:
                first = self.stopwatch.sample(job, batch).kernel
            sample = partial(self._sample, job, batch)
            if anchor:
                beside = partial(
                    self._sample, self._job(problem, anchor), self.stopwatch.batch_for(anchor_ms)
                )
                first, self._drift = pacing.measure(
                    first, sample, beside, anchor_ms, best_ms, self._drift
                )
            else:
                first, self._drift = pacing.alone(first, sample), 1.0
            reply |= {"time_ms": first, "drift": self._drift}
        return reply | {"bench_ms": (time.perf_counter() - start) * 1e3}, blobs

    def op_simulate(self, inputs: str, task: list[Any]) -> Header:
        """One launch on bare buffers, for a simulator that watches it."""
        build, launch = self._unpack(task)
        header, blobs = self._store[inputs]
        data = {name: Data(blob) for name, blob in zip(header["names"], blobs, strict=True)}
        slots = [slot for slot in launch.slots if slot.role in ARRAYS]
        arrays = [Plain(self.queue, slot, data.get(slot.name)) for slot in slots]
        self._warm(build, Job(self.queue, build.kernel, launch, arrays))
        return {}

    def _sample(self, job: Job, batch: int) -> float:
        time_ms = self.stopwatch.sample(job, batch).kernel
        # A CPU's first launch after another config pays for what that one left in each core's cache.
        after_another, self._timed_last = self._timed_last is not job, job
        if after_another and self.device.kind == "cpu" and time_ms < _CACHE_MATTERS_MS:
            return self.stopwatch.sample(job, batch).kernel
        return time_ms

    def op_rounds(self, problem: str, tasks: list[list[Any]], rounds: int, seed: int) -> Header:
        """Time checked configs in turn, in a new order each round."""
        jobs = [self._job(problem, task) for task in tasks]
        batches = [1] * len(jobs)
        times: list[list[float]] = [[] for _ in jobs]
        rng = np.random.default_rng(seed)
        for _ in range(rounds):
            for at in rng.permutation(len(jobs)):
                time_ms = self._sample(jobs[at], batches[at])
                if not times[at] and (batch := self.stopwatch.batch_for(time_ms)) > 1:
                    batches[at], time_ms = batch, self._sample(jobs[at], batch)
                times[at].append(time_ms)
        return {"times": times}

    def op_overhead(self, problem: str, task: list[Any], count: int) -> Header:
        """The kernel and wall times of single launches."""
        job = self._job(problem, task)
        batched = self._sample(job, self.stopwatch.batch_for(self._sample(job, 1)))
        trips = [self.stopwatch.round_trip(job) for _ in range(count)]
        honest = self.stopwatch.honest
        return {
            "overhead_ms": max(
                0.0, median(t.wall - (t.kernel if honest else batched) for t in trips)
            ),
            "timer": "events" if honest else "host clock",
        }

    def op_trace(self, problem: str, task: list[Any], count: int) -> Header:
        """The host's and the driver's time stamps of launches queued one after another."""
        job = self._job(problem, task)
        self._sample(job, 1)
        stamps = []
        for _ in range(count):
            job.restore()
            self._arm("launch")
            queued = time.perf_counter_ns()
            finish(event := job.enqueue())
            done = time.perf_counter_ns()
            stamps.append(
                [queued, done, *stamps_of(event)] if self.stopwatch.honest else [queued, done]
            )
        return {"stamps": stamps}
