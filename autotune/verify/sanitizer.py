"""Running a config under Oclgrind, which sees races and stray accesses that a result may hide."""

from __future__ import annotations

import math
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from autotune.backend.connection import Connection, connect_to_simulator
from autotune.backend.protocol import Simulate
from autotune.clock import Clock, Expired
from autotune.errors import DeviceError, Interrupted
from autotune.model.failure import Failure, Status
from autotune.model.plan import ARRAYS, OUTPUTS, Plan, Role, Slot, Step
from autotune.model.trial import Config, Size, key_of, show
from autotune.spec.views import to_memory
from autotune.verify import oclgrind
from autotune.verify.oclgrind import Report
from autotune.verify.problem import Problem, pack

AFFORDABLE = 20_000
"""Up to this many elements, every work group is simulated."""
_LEAST_S, _MOST_S, _GLANCE_S = 2.0, 15.0, 1.5
"""What a simulation gets, and what one at the real size gets once a small size is clean."""
_WHOLE_S = 500.0
"""The time of the first and last group times the groups, up to which all of them are tried."""
_WATCHED_BYTES = 4 << 20
"""Looking for races takes 57 bytes for each byte of the buffers."""
_SENT_BYTES = 1 << 28
_MAX_LOG = 1 << 25
_LIMITS = {
    "OCLGRIND_MAX_ERRORS": 20_000,
    "OCLGRIND_MAX_WGSIZE": 1 << 16,
    "OCLGRIND_LOCAL_MEM_SIZE": 1 << 26,
    "OCLGRIND_CONSTANT_MEM_SIZE": (1 << 31) - 1,
    "OCLGRIND_GLOBAL_MEM_SIZE": (1 << 31) - 1,
}
_UNDERSTOOD = re.compile(
    r"-[DUI]|-include|-cl-(std=CL(1|2\.0)|single-prec|denorms|mad|no-signed|unsafe|finite|fast-rel)"
)


class Seen(Enum):
    """How much of a config Oclgrind has seen."""

    NOTHING = auto()
    """It is not installed."""
    PART = auto()
    """It could not build the kernel, or did not finish."""
    ENOUGH = auto()


@dataclass(frozen=True)
class Simulation:
    seen: Seen
    summary: str
    strays: Mapping[Any, str] = field(default_factory=dict)
    """By the key of each small size that it has seen whole, the first access outside a buffer."""


class Part(Enum):
    """Of a launch."""

    ALL = ""
    ENDS = " in the first and last group"
    START = " in the first group"
    """On the start of each buffer, as looking for races in all of it would take too much memory."""


class _Look(NamedTuple):
    problem: Problem
    part: Part
    expired: Expired
    races: bool = True


class _Run(NamedTuple):
    look: _Look
    reports: list[Report]
    trouble: str
    """Why it did not finish."""
    seconds: float


class Sanitizer:
    def __init__(self) -> None:
        self._stack, self._absence = ExitStack(), "it is not installed"
        self._env = {name: str(limit) for name, limit in _LIMITS.items()}
        if driver := oclgrind.driver():  # another driver could crash or hang the worker
            self._env |= {"OCL_ICD_VENDORS": str(driver), "OCL_ICD_FILENAMES": ""}

    @cached_property
    def _connection(self) -> Connection | None:
        try:
            return self._stack.enter_context(connect_to_simulator(self._env))
        except DeviceError as problem:
            self._absence = str(problem) if "OCL_ICD_VENDORS" in self._env else self._absence
            return None

    def is_there(self) -> bool:
        return self._connection is not None

    def examine(
        self, real: Problem, small: Sequence[Problem], config: Config, clock: Clock
    ) -> Simulation:
        """Raises `Failure` for a fault. `small` are problems at which the device is right."""
        if real.planner.spec.is_binary:
            return Simulation(Seen.NOTHING, "not run: Oclgrind needs the source")
        if not self._connection:
            return Simulation(Seen.NOTHING, f"not run: Oclgrind cannot be used: {self._absence}")
        plan, watched = _for_oclgrind(real.plan(config)), Event()
        nbytes = sum(slot.nbytes for slot in plan.arrays)
        patience, glance = clock.allow(_LEAST_S, _MOST_S), clock.allow(0, _GLANCE_S)

        def second_look() -> bool:
            return patience() or (watched.is_set() and glance())

        looks = [_Look(problem, Part.ALL, patience) for problem in small]
        races = nbytes <= _WATCHED_BYTES * (1 if small else 4)
        if nbytes <= _SENT_BYTES:
            looks.append(_Look(real, Part.ENDS, second_look, races))
        # A small size may have too few tiles for a loop to come round to its missing barrier.
        if not races and (not small or "barrier" in real.planner.spec.source):
            looks.append(_Look(real, Part.START, second_look))

        def take(look: _Look) -> _Run:
            run = self._simulate(look, config)
            if look.part is Part.ALL and not run.trouble:
                watched.set()
            return run

        with ThreadPoolExecutor(len(looks) or 1) as pool:
            runs = list(pool.map(take, looks))
        groups = sum(math.prod(s.global_size) / math.prod(s.local_size or ()) for s in plan.steps)
        # With more groups than results, any two of them may meet.
        shared = any(math.prod(s.shape) < groups for s in plan.arrays if s.role in OUTPUTS)
        ends = runs[-1] if races and (shared or not small) else None
        if ends and not ends.trouble and ends.seconds * groups < _WHOLE_S:
            runs.append(take(_Look(real, Part.ALL, clock.allow(_LEAST_S / 4, _LEAST_S))))
        for run in runs:
            _complain(run, real.size)
        return _summary(runs)

    def stray(self, problem: Problem, config: Config, clock: Clock) -> str:
        """For a config that is to be lent, any fault at this size counts."""
        look = _Look(problem, Part.ALL, clock.allow(_LEAST_S / 4, _LEAST_S))
        return _first(look, self._simulate(look, config).reports) if self._connection else ""

    def _simulate(self, look: _Look, config: Config) -> _Run:
        connection, problem = self._connection, look.problem
        spec, plan = problem.planner.spec, _for_oclgrind(problem.plan(config))
        assert connection
        slots = tuple(_crop(slot) if look.part is Part.START else slot for slot in plan.slots)
        given = ((slot, problem.sample.inputs.get(slot.name)) for slot in slots)
        inputs = {s.name: to_memory(s, a)[: s.nbytes] for s, a in given if a is not None}
        item = pack(tuple(slot for slot in slots if slot.name in inputs), inputs, {}, {})
        task = connection.task(oclgrind.plain_source(spec.source), plan._replace(slots=slots))
        began, trouble = time.monotonic(), ""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (log := Path(folder, "log")).touch()
            env = self._env | {"OCLGRIND_LOG": str(log), "OCLGRIND_DATA_RACES": f"{look.races:d}"}
            env["OCLGRIND_QUICK"] = f"{look.part is not Part.ALL:d}"
            try:
                connection.call_once(Simulate(task), env, item, partial(_is_over, look, log))
            except Interrupted:
                trouble = "it was too slow"
            except Failure as failure:
                lines = str(failure).splitlines() or [failure.status]
                trouble = next((line for line in lines if "error" in line), lines[0])
            text = log.read_text(errors="replace")
        if fatal := re.search(r"FATAL ERROR.*\n(.*)", text):
            trouble = fatal[1].strip()
        elif "suppressing further errors" in text:
            trouble = "there were too many reports to read"
        reports = list(oclgrind.faults(text, spec.source))
        if plan.steps[1:] and look.part is not Part.ALL:  # later steps have had half-made data
            reports = [report for report in reports if report.local and not report.stray]
        return _Run(look, reports, trouble, time.monotonic() - began)

    def close(self) -> None:
        self._stack.close()


def _is_over(look: _Look, log: Path) -> bool:
    return look.expired() or log.stat().st_size > _MAX_LOG


def _complain(run: _Run, tuned: Size) -> None:
    look, reports = run.look, run.reports
    if look.part is Part.START:
        reports = [report for report in reports if report.in_first_group]
        lost = any(report.stray for report in reports)  # then it has worked on other data
        reports = [report for report in reports if not report.stray and (report.local or not lost)]
    elif look.problem.size != tuned:  # it may be meant for whole tiles, as the tuned size has
        reports = [report for report in reports if not report.stray]
    if reports:
        raise Failure(Status.WRONG, _first(look, reports), family=True)


def _first(look: _Look, reports: Sequence[Report]) -> str:
    return "".join(f"Oclgrind{_at(look.problem.size)}: {r.what}{r.line}" for r in reports[:1])


def _at(size: Size) -> str:
    return f" at {show(size)}" * bool(size)


def _summary(runs: Sequence[_Run]) -> Simulation:
    done = [run.look for run in runs if not run.trouble]
    if not any(look.races for look in done):
        trouble = next((run.trouble for run in runs if run.trouble), "it has no small size")
        return Simulation(Seen.PART, f"not finished: under Oclgrind, {trouble}")
    places = {
        _at(k.problem.size): k.part for part in reversed(Part) for k in done if k.part is part
    }
    words = (part.value + place for place, part in reversed(places.items()))
    whole = (run for run in runs if run.look.part is Part.ALL and not run.trouble)
    strays = {key_of(run.look.problem.size): _first(run.look, run.reports) for run in whole}
    return Simulation(Seen.ENOUGH, f"clean under Oclgrind{', and'.join(words)}", strays)


def group_of(step: Step) -> tuple[int, ...]:
    """Left to choose, Oclgrind takes groups of one work item, which have no races to find."""
    limits = (64,) if len(step.global_size) == 1 else (16, 4, 2)
    return step.local_size or tuple(
        max(group for group in range(1, limit + 1) if items % group == 0)
        for items, limit in zip(step.global_size, limits, strict=False)
    )


def _for_oclgrind(plan: Plan) -> Plan:
    """Without the settings and options that belong to the real device's driver."""
    steps = tuple(step._replace(local_size=group_of(step)) for step in plan.steps)
    options = [option.replace("=CL3.0", "=CL2.0") for option in plan.options]
    options = [re.sub(r'^"(-D\w+=)(.*)"$', r'\1"\2"', option) for option in options]
    if any(np.mod(step.global_size, group_of(step)).any() for step in steps):
        options.append("-cl-std=CL2.0")
    return Plan(tuple(filter(_UNDERSTOOD.match, options)), plan.slots, steps)


def _crop(slot: Slot) -> Slot:
    if slot.role not in (*ARRAYS, Role.SCRATCH) or slot.image or slot.nbytes <= _WATCHED_BYTES // 2:
        return slot
    return slot._replace(shape=(_WATCHED_BYTES // 2 // np.dtype(slot.dtype).itemsize,))
