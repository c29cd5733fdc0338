"""The checks beyond a trial's: a fresh worker, a sanitizer, and other sizes."""

from __future__ import annotations

import re

from autotune.errors import DeviceError, SpecError
from autotune.job import sizes
from autotune.job.problem import Problem
from autotune.launch import Launch
from autotune.opencl.failure import Failure
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, key_of, show
from autotune.worker.link import Link
from autotune.worker.rig import Deadlines, Rig, connect, list_devices

_AFFORDABLE, _SIMULABLE = 20_000, 1 << 20
_SIMULATING = Deadlines(launch=15.0, build=30.0)
_FAULT = re.compile(r"(?m)^(.*(?:data race|Invalid (?:read|write)|divergence).*)$")
_LINE = re.compile(r"At line (\d+)")


def check_afresh(rig: Rig, problem: Problem, config: Config) -> None:
    """In a worker that has launched nothing else, built from source, compared with numpy."""
    try:
        problem.check(rig, config, "fresh")
    finally:
        rig.link.stop("fresh", idle=True)


class Prober:
    """Tries configs at other sizes than the tuned one."""

    def __init__(self, rig: Rig, planner: Planner, size: Size) -> None:
        self._rig, self._planner, self._size = rig, planner, size
        self._problems: dict[object, Problem | None] = {}

    def _problem(self, size: Size, config: Config) -> Problem | None:
        if key_of(size) not in self._problems:
            try:
                problem = Problem(self._rig, self._planner, size, config, 1, "host")
            except SpecError:  # the reference or the inputs are for the tuned size only
                problem = None
            self._problems[key_of(size)] = problem
        return self._problems[key_of(size)]

    def passes(self, config: Config) -> bool:
        rig, planner = self._rig, self._planner
        problems = [
            self._problem(size, config) for size in sizes.probe_sizes(planner, self._size, config)
        ]
        usable = [problem for problem in problems if problem]
        if not usable or not problems[0]:
            return False
        # The first probe alone stops most failing configs. A GPU's builders can afford all at once.
        for batch in (usable[:1], usable[1:]) if rig.is_cpu else (usable,):
            futures = [p.start(rig, p.task(rig, config), "build", timed=False) for p in batch]
            wrong = False
            for problem, future in zip(batch, futures, strict=True):
                try:
                    problem.judge(config, rig.result(future))
                except Failure as failure:
                    # A refused launch gives no wrong result: the runtime moves on to another config.
                    wrong |= failure.status != "constraints" or problem is usable[0]
            if wrong:
                return False
        return True

    def close(self) -> None:
        for problem in filter(None, self._problems.values()):
            self._rig.link.drop(problem.item.key)


class Sanitizer:
    """Oclgrind on this machine, which sees races and stray accesses that a result may hide."""

    def __init__(self) -> None:
        self._link: Link | None = None
        self._rig: Rig | None = None

    def _simulator(self) -> Rig | None:
        if not self._link:
            self._link = connect()
            try:
                devices = list_devices(self._link)
            except DeviceError:
                return None
            found = (
                Rig(self._link, at, d) for at, d in enumerate(devices) if d.kind == "simulator"
            )
            self._rig = next(found, None)
        return self._rig

    def examine(self, planner: Planner, size: Size, config: Config) -> str:
        """Raises `Failure` for a fault. Else says whether the simulation ran."""
        if not self._simulator():
            return "not run: install the 'sanitize' extra"
        like = sizes.miniature(planner, size, config)
        if sizes.elements(planner, like, config) <= _AFFORDABLE:
            if not (launch := planner.launch(like, config)).local_size and max(_group(launch)) == 1:
                self.run(planner, sizes.speck(planner, size, config), config, races_only=True)
            return self.run(planner, like, config)
        try:
            return self.run(planner, sizes.speck(planner, size, config), config)
        except Failure as failure:
            # A config may be meant for round sizes only: one like the tuned size has the last word.
            if (verdict := self.run(planner, like, config)).startswith("not"):
                raise failure from None
            return verdict

    def run(self, planner: Planner, size: Size, config: Config, races_only: bool = False) -> str:
        if not (rig := self._simulator()):
            return "not run"
        if sizes.elements(planner, size, config) > _SIMULABLE:
            return "not run: the spec has no small size"
        try:
            problem = Problem(rig, planner, size, config, 2, "bare")
        except SpecError:
            return "not run: the inputs or the reference do not work at a small size"
        env = {
            "OCLGRIND_DATA_RACES": "1",
            "OCLGRIND_MAX_ERRORS": "4",
            "OCLGRIND_MAX_WGSIZE": "65536",
            "OCLGRIND_LOCAL_MEM_SIZE": str(1 << 26),
        }
        wrong, verdict = False, f"clean under Oclgrind at {show(size)}"
        try:
            task = problem.task(rig, config)
            task = task._replace(launch=task.launch._replace(local_size=_group(task.launch)))
            launch = problem.start(
                rig, task, "sanitize", timed=False, env=env, deadlines=_SIMULATING
            )
            output = rig.result(launch)[0]["output"]
        except Failure as failure:
            # Its arithmetic is not the device's, so only its reports count, not its results.
            output, wrong = failure.output, failure.status == "correctness"
            if not wrong:
                verdict = f"not run: under Oclgrind, {str(failure).splitlines()[0]}"
        finally:
            rig.link.drop(problem.item.key)
            rig.link.stop("sanitize", idle=True)  # after its limit of errors, it is silent for good
        if fault := _FAULT.search(output):
            # It is right at the tuned size, so a stray access with a wrong result is this size's.
            if (wrong or races_only) and "Invalid" in fault[1]:
                return f"not run: the config does not work at {show(size)}"
            line = _LINE.search(output, fault.end())
            what = re.sub(
                r" (at \w+ memory )?address \w+", lambda m: f" {m[1] or ''}", fault[1]
            ).strip()
            place = f", line {line[1]}" if line else ""
            raise Failure("correctness", f"Oclgrind at {show(size)}: {what}{place}")
        return verdict

    def close(self) -> None:
        if self._link:
            self._link.close()


def _group(launch: Launch) -> tuple[int, ...]:
    """Left to choose, Oclgrind takes groups of one work item, which have no races to find."""
    limits = (64,) if len(launch.global_size) == 1 else (16, 4, 2)
    return launch.local_size or tuple(
        max(group for group in range(1, limit + 1) if items % group == 0)
        for items, limit in zip(launch.global_size, limits, strict=False)
    )
