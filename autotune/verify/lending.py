"""Trying a config at other sizes than the tuned one, to learn how far it may be lent."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from operator import call

from autotune.backend.connection import Pool
from autotune.backend.protocol import Checked
from autotune.clock import Expired
from autotune.db.format import Coverage
from autotune.errors import Interrupted, SpecError
from autotune.model.failure import Failure, Status
from autotune.model.trial import Config, Size, key_of, show
from autotune.spec.space import default_config
from autotune.verify import wide
from autotune.verify.child import Unusual
from autotune.verify.problem import Problem, make_problem
from autotune.verify.sample import Data
from autotune.verify.setup import Setup
from autotune.verify.sizes import Sizes
from autotune.verify.stress import Stress, check_leftovers

_BATCH = 32
_STEP_S = 1.5
"""A larger size is tried only if it is expected to take no longer."""
_QUICK_S, _QUICK_ELEMENTS = 0.06, 70_000
"""Of a long size that is tried with wider data too."""
_MAX_ELEMENTS = 1 << 25


@dataclass
class WrongAt(Exception):
    size: Size
    failure: Failure

    def __str__(self) -> str:
        place = f" at {show(self.size)}"
        return f"fails{place}: {str(self.failure).replace(f'{place},', ',', 1)}"


@dataclass
class _Passed:
    """The sizes at which one config has been right."""

    sizes: list[Size] = field(default_factory=list)
    complete: bool = True
    """Whether every remainder was among them."""


class Prober:
    """Once `expired`, it tries no more, and claims only what it has seen.

    Unless it `climbs`, it tries no size that is large in all of its numbers.
    """

    def __init__(
        self,
        setup: Setup,
        size: Size,
        expired: Expired,
        stress: Stress | None = None,
        climbs: bool = True,
    ) -> None:
        self._setup, self._size, self.expired = setup, size, expired
        self._stress, self._cancel = stress or Stress(), partial(setup.connection.cancel, Pool.RUN)
        self._climbs = climbs
        self._problems: dict[object, Problem | None] = {}
        self._covered: dict[object, Coverage | WrongAt] = {}
        self.obstacle = ""
        """Why the first size that could not be tried could not."""
        self.wrong_default: WrongAt | None = None
        """Where the default config has been seen to fail."""

    def coverage(self, config: Config) -> Coverage | None:
        """None if the spec's data is for the tuned size alone. Raises `WrongAt`."""
        if isinstance(known := self._covered.get(key := key_of(config)), WrongAt):
            raise known
        if known:
            return known
        sizes, passed = Sizes(self._setup.planner, self._size, config), _Passed([self._size])
        compiled = [name for name in sizes.numbers if sizes.is_compiled(name)]
        free = [name for name in sizes.numbers if name not in compiled]
        around = sizes.ragged() | {name: self._size[name] for name in compiled}
        around = around if sizes.allows(around) else sizes.ragged()
        try:
            if not sizes.numbers or not self._problem(around, config):
                return None
            self._try_all(config, [around], passed, refusals_count=True)
            strands: list[Callable[[], object]] = []
            strands.append(partial(self._remainders, sizes, config, around, free, passed))
            near = (around | {n: value} for n in compiled for value in sizes.neighbours(n, around))
            for some in sizes.corners(around, free), near:
                strands.append(partial(self._try_all, config, some, passed))
            strands += [partial(self._along, sizes, config, around, n, free, passed) for n in free]
            strands += [partial(self._climb, config, sizes.larger(free), passed)] * self._climbs
            self._run(strands)
            if passed.complete:
                self._covered[key] = known = self._summary(config, passed, compiled)
        except Interrupted:
            self._cancel()
        except WrongAt as wrong:
            self._cancel()
            if config == default_config(self._setup.planner, self._size):
                self.wrong_default = wrong
            self._covered[key] = wrong
            raise
        return known or Coverage()

    def _run(self, strands: Sequence[Callable[[], object]]) -> None:
        """Side by side where the cores are free. The first fault in their order is raised."""
        together = not self._setup.planner.device.is_cpu and (os.cpu_count() or 1) > len(strands)
        with ThreadPoolExecutor(len(strands)) as pool:
            list((pool.map if together else map)(call, strands))

    def _along(
        self,
        sizes: Sizes,
        config: Config,
        around: Size,
        name: str,
        free: list[str],
        passed: _Passed,
    ) -> None:
        if passed.complete:
            long = self._climb(config, sizes.longer(name, free), passed) or around
            self._try_all(config, sizes.alignments(name, long), passed)
            self._try_wider(config, long)

    def try_default(self, default: Config) -> bool:
        """The default runs wherever nothing is lent, so it is tried too. Says if it was, fully."""
        sizes, passed = Sizes(self._setup.planner, self._size, default), _Passed()
        free = [name for name in sizes.numbers if not sizes.is_compiled(name)]
        around = sizes.near({name: int(sizes.ragged()[name]) for name in free})
        try:
            if free and self._problem(around, default):
                self._try_all(default, [around], passed)
                self._remainders(sizes, default, around, free, passed)
        except WrongAt as wrong:
            self.wrong_default = wrong
        except Interrupted:
            self._cancel()
            return False
        return passed.complete

    def _problem(self, size: Size, config: Config, keep: bool = True) -> Problem | None:
        if (key := key_of(size)) in self._problems:
            return self._problems[key]
        allowed, problem = self._setup.clock.allow(0.5, 4 * _STEP_S), None
        try:
            problem = make_problem(self._setup, size, config, Data(1, Unusual.SIZE), allowed)
        except SpecError as error:  # the reference or the inputs are not for this size
            self.obstacle = self.obstacle or f"at {show(size)}, {error}"
        if not problem and allowed() and keep:
            raise Interrupted
        if keep:
            self._problems[key] = problem
        return problem

    def _remainders(
        self, sizes: Sizes, config: Config, around: Size, free: list[str], passed: _Passed
    ) -> None:
        def usable(name: str) -> Iterator[Size]:
            for size in sizes.remainders(name, around, free):
                if not self._problem(size, config):  # perhaps an index of the data is beyond it
                    shift = -(-int(around[name]) // 128) * 128
                    size = sizes.near({name: int(size[name]) + shift}, around)
                yield size

        for name in free:
            self._try_all(config, usable(name), passed)

    def _try_wider(self, config: Config, size: Size) -> None:
        """A tail, or a second round of a loop, may have a fault that only other data shows."""
        if not (problem := self._problem(size, config)):
            return
        default = default_config(self._setup.planner, size)
        try:
            check_leftovers(problem, config)
            variants = wide.variants(problem, few=True)
            if not self._stress.run(problem, variants, config, default, self.expired):
                raise Interrupted
        except Failure as failure:
            raise WrongAt(size, failure) from None
        finally:
            problem.close()

    def _try_all(
        self, config: Config, sizes: Iterable[Size], passed: _Passed, refusals_count: bool = False
    ) -> None:
        # PoCL compiles for each local size, and NULL is another at each size. So lone work items
        # stand in for NULL, and the config itself has the last word on a failure.
        lone = {n: 1 if v is None and not refusals_count else v for n, v in config.items()}
        batch: list[tuple[Problem, Future[Checked]]] = []
        for size in sizes:
            if self.expired():
                raise Interrupted
            if problem := self._problem(size, config):
                batch.append((problem, self._start(problem, lone)))
            else:
                passed.complete = False
            if len(batch) == _BATCH:
                self._collect(config, lone, batch, passed, refusals_count)
        self._collect(config, lone, batch, passed, refusals_count)

    def _start(self, problem: Problem, config: Config) -> Future[Checked]:
        connection, task = self._setup.connection, problem.task(config)
        if connection.device.is_cpu or task.build in connection.builds:
            return problem.start(config)
        # A GPU's builders work side by side. The launching worker builds it for later sizes.
        connection.note_built(task)
        return problem.start(config, Pool.BUILD)

    def _collect(
        self,
        config: Config,
        launched: Config,
        batch: list[tuple[Problem, Future[Checked]]],
        passed: _Passed,
        refusals_count: bool,
    ) -> None:
        try:
            for problem, future in batch:
                try:
                    problem.judge(launched, self._setup.connection.result(future, self.expired))
                except Failure:
                    self._confirm(problem, config, refusals_count)
                passed.sizes.append(problem.size)
        finally:
            while batch:
                batch.pop()[0].close()

    def _confirm(self, problem: Problem, config: Config, refusals_count: bool) -> None:
        try:
            problem.check(config, expired=self.expired)
        except Failure as failure:
            # A refused launch gives no wrong result: the runtime moves on to another config.
            if failure.status != Status.REFUSED or refusals_count:
                raise WrongAt(problem.size, failure) from None

    def _climb(self, config: Config, sizes: Iterable[Size], passed: _Passed) -> Size | None:
        """Up these sizes for as long as the next one is affordable. Returns the last quick one."""
        measure = Sizes(self._setup.planner, self._size, config).elements
        steps: list[tuple[float, float]] = []
        quick = None
        for size in sizes:
            elements = measure(size)
            if size in passed.sizes:
                continue
            if self.expired() or elements > _MAX_ELEMENTS or _forecast(steps, elements) > _STEP_S:
                break
            if (seconds := self._step(config, size)) is None:
                break
            steps.append((elements, seconds))
            passed.sizes.append(size)
            if elements <= _QUICK_ELEMENTS and (seconds < _QUICK_S or len(steps) < 3):
                quick = size
        return quick

    def _step(self, config: Config, size: Size) -> float | None:
        """The seconds that it took, or None if this is the end of the way."""
        if not (problem := self._problem(size, config, keep=False)):
            return None
        began = time.monotonic()
        try:
            problem.check(config, again=False, expired=self.expired, launch=3 * _STEP_S)
            return problem.seconds + time.monotonic() - began
        except Interrupted:
            self._cancel()
        except Failure as failure:
            if failure.status in (Status.WRONG, Status.CRASH):
                self._blame(problem, config, failure)
        finally:
            problem.close()
        return None

    def _blame(self, problem: Problem, config: Config, failure: Failure) -> None:
        """Where the default fails too, the kernel itself has a limit, and no config is to blame."""
        try:
            default = default_config(self._setup.planner, problem.size)
            problem.check(default, expired=self.expired, launch=3 * _STEP_S)
        except Failure as also:
            if also.status in (Status.WRONG, Status.CRASH):
                self.wrong_default = self.wrong_default or WrongAt(problem.size, also)
        except (Interrupted, SpecError):
            self._cancel()
        else:
            if config != default and failure.status == Status.WRONG:
                raise WrongAt(problem.size, failure)

    def _summary(self, config: Config, passed: _Passed, compiled: Sequence[str]) -> Coverage:
        reach = {}
        for name, tuned in self._size.items():
            if isinstance(tuned, int):
                values = [int(size[name]) for size in passed.sizes]
                reach[name] = min(values) if name in compiled else 0, max(values)
        totals = (self._setup.planner.totals(size, config) for size in passed.sizes)
        return Coverage(reach, tuple(map(max, zip(*totals, strict=True))))


def _forecast(steps: Sequence[tuple[float, float]], elements: float) -> float:
    """The seconds of the next step, if the cost goes on growing as it has."""
    if not steps:
        return 0.0
    (last, seconds), power = steps[-1], 1.0
    if len(steps) > 1 and last > steps[-2][0] and seconds > 0.05:
        power = math.log(seconds / steps[-2][1]) / math.log(last / steps[-2][0])
    return float(seconds * max(elements / last, 1.0) ** min(max(power, 1.0), 2.0))
