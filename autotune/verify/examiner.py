"""The checks beyond a trial's, which a config must pass before it is stored or served."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from autotune.backend.bench.compare import other_poisons
from autotune.backend.connection import Pool
from autotune.backend.protocol import Open
from autotune.errors import SpecError
from autotune.model.failure import Failure, Status
from autotune.model.plan import Role
from autotune.model.trial import Config, Size, Trial, key_of
from autotune.verify import wide
from autotune.verify.child import Unusual
from autotune.verify.functions import TooSlowError
from autotune.verify.lending import Prober
from autotune.verify.problem import Problem, make_problem
from autotune.verify.sample import Data
from autotune.verify.sanitizer import AFFORDABLE, Sanitizer, Seen, Simulation, group_of
from autotune.verify.sizes import Sizes
from autotune.verify.stress import Stress, check_leftovers

_WIDE_ELEMENTS = 1 << 16
_WIDE_REFERENCE_S = 0.05
"""Wider data is tried at a size where the reference takes about this long, if the spec has one."""
_LEAST_S, _PROBING_S = 3.0, (1.5, 15.0)
_SIMULABLE = 1 << 20


@dataclass(frozen=True)
class Findings:
    """Of a config in which no fault was found."""

    simulation: Simulation
    scalars: tuple[str, ...]
    """The scalars with whose other values it was right."""
    complete: bool
    """False if the time was up before all wider data had been tried."""


class Examiner:
    """`fresh` gives the same problem with other inputs. `climbs` is for its `Prober`."""

    def __init__(
        self,
        problem: Problem,
        sanitizer: Sanitizer | None,
        fresh: Callable[[], Problem] | None = None,
        climbs: bool = True,
    ) -> None:
        self.problem, self._sanitizer, self._fresh = problem, sanitizer, fresh
        self._setup, self._climbs = problem.setup, climbs
        self._findings: dict[object, Findings] = {}
        self._smaller: dict[object, Problem | None] = {}
        self.stress = Stress()
        self.meanwhile: Callable[[Config], None] = lambda _: None
        """Work on a config that has only Oclgrind left to pass."""

    @cached_property
    def prober(self) -> Prober:
        expired = self._setup.clock.allow(*_PROBING_S)
        return Prober(self._setup, self.problem.size, expired, self.stress, self._climbs)

    def examine(self, config: Config, baseline: Config) -> Findings:
        """Raises `Failure`. Wider data counts only where `baseline` is right on it."""
        if (key := key_of(config)) not in self._findings:
            check_leftovers(self.problem, config)
            with ThreadPoolExecutor(1) as pool, self._fresh_worker():
                small = self._for_the_sanitizer(config) if self._sanitizer else []
                if self.stress.telling:  # faults are about: spare the simulator
                    self._check_wider_data(config, baseline, self.stress.telling.__contains__)
                simulation = pool.submit(self._simulate, small, config)
                self._check_afresh(config)
                complete = self._check_wider_data(config, baseline)
                self.meanwhile(config)
                self._findings[key] = Findings(simulation.result(), (), complete)
        safe = self.stress.heeded - self.stress.too_wide.keys() - self.problem.sample.inputs.keys()
        return replace(self._findings[key], scalars=tuple(sorted(safe)))

    @contextmanager
    def _fresh_worker(self) -> Iterator[None]:
        connection = self._setup.connection
        try:
            yield
        except Failure:
            # The next config is due, and a GPU's context takes a while.
            if not connection.device.is_cpu:
                connection.restart(Pool.FRESH)
                connection.submit(Open(), pool=Pool.FRESH)
            raise
        connection.restart(Pool.FRESH)

    def _check_afresh(self, config: Config) -> None:
        """In a worker that has launched nothing else, built from source, compared with numpy."""
        if not self._fresh:
            return
        try:
            problem = self._fresh()
        except TooSlowError:
            problem = self.problem
        try:
            problem.check(config, Pool.FRESH)
        except Failure as failure:
            raise Failure(failure.status, f"on new inputs in a fresh worker: {failure}") from None

    def _right_at(self, sizes: Iterable[Size], config: Config) -> Problem | None:
        """The problem at the first of these sizes at which the device gives the right result."""
        for size in sizes:
            if size == self.problem.size:
                return self.problem
            if (key := key_of(size)) not in self._smaller:
                self._smaller[key] = None
                with suppress(SpecError):
                    data, limit = Data(2, Unusual.SIZE, resize=True), self.problem.patience()
                    self._smaller[key] = make_problem(self._setup, size, config, data, limit)
            if problem := self._smaller[key]:
                with suppress(Failure):
                    problem.check(config, again=False)
                    return problem
        return None

    def _for_the_sanitizer(self, config: Config) -> list[Problem]:
        sizes = Sizes(self._setup.planner, self.problem.size, config)
        wishes = sizes.tuned, sizes.miniature(), sizes.speck(), sizes.halved(AFFORDABLE)
        affordable = [size for size in wishes if sizes.elements(size) <= AFFORDABLE]
        dear = [size for size in wishes[1:] if AFFORDABLE < sizes.elements(size) <= _SIMULABLE]
        dear = sorted((size for size in dear if size != sizes.tuned), key=sizes.elements)
        order = sorted([*affordable, *dear], key=lambda size: not sizes.runs_every_step(size))
        found = self._right_at(order, config)
        steps = found.plan(config).steps if found else ()
        lone = any(not step.local_size and max(group_of(step)) == 1 for step in steps)
        return list(filter(None, [self._right_at([sizes.speck()] * lone, config), found]))

    def _simulate(self, small: list[Problem], config: Config) -> Simulation:
        if not self._sanitizer:
            return Simulation(Seen.PART, "not run")
        return self._sanitizer.examine(self.problem, small, config, self._setup.clock)

    def check_for_lending(self, config: Config, findings: Findings) -> None:
        """Raises `Failure` for a fault that the sanitizer finds at a ragged size."""
        sizes = Sizes(self._setup.planner, self.problem.size, config)
        fault = findings.simulation.strays.get(key_of(speck := sizes.speck()))
        if fault is None and self._sanitizer and sizes.elements(speck) <= _SIMULABLE:
            problem = self._right_at([speck], config)
            fault = self._sanitizer.stray(problem, config, self._setup.clock) if problem else ""
        if fault:
            raise Failure(Status.WRONG, fault, family=True)

    def _check_wider_data(
        self, config: Config, baseline: Config, wanted: Callable[[str], bool] = lambda _: True
    ) -> bool:
        """Whether there was time for all."""
        planner, real = self._setup.planner, self.problem
        sizes, usual = Sizes(planner, real.size, config), real
        share = _WIDE_REFERENCE_S / max(real.seconds - 0.2, 1e-9)
        smaller = sizes.halved(min(_WIDE_ELEMENTS, share * sizes.elements(real.size)))
        if any(wide.variants(real)) and not planner.broken_rule(smaller, baseline):
            found = self._right_at([smaller], baseline) and self._right_at([smaller], config)
            usual = found or real
        expired = self._setup.clock.allow(_LEAST_S, math.inf)
        for problem, variants in (usual, wide.variants(usual)), (real, wide.flat(real)):
            some = (variant for variant in variants if wanted(variant.label))
            if not self.stress.run(problem, some, config, baseline, expired, Pool.FRESH):
                return False
        return True

    def notes(self) -> Iterator[str]:
        """What users should know of their data."""
        yield from dict.fromkeys(self.stress.too_wide.values())
        expected = self.problem.sample.expected
        outputs = () if self._setup.planner.spec.reference else expected.values.values()
        if outputs and all(want.size > 99 and want.min() == want.max() for want in outputs):
            yield "the default config's output is one value all over, which checks little; mend the args"
        for name, skipped in expected.untouched.items():
            yield f"the default config leaves {skipped.mean():.1%} of {name} unwritten"
        for arg in self._setup.planner.spec.args:
            data = self.problem.sample.inputs.get(arg.name)
            if (
                arg.range
                and arg.struct is None
                and data is not None
                and data.size > 99
                and not np.ptp(data)
            ):
                yield f"{arg.name} is {data.min()} all over, as a 'range' leaves out its upper end"

    def unwritten_zeros(self, config: Config, trials: Iterable[Trial]) -> tuple[str, ...]:
        """The outputs in which a wrong config writes all but the zeros, if that is its only fault."""
        if not any(trial.config == config and trial.status == Status.WRONG for trial in trials):
            return ()
        try:
            self.problem.check(config, poison=0)
            zeroed, poisoned = (self.problem.outputs(config, poison=at) for at in (0, 1))
        except Failure:
            return ()
        names = []
        for slot in (s for s in self.problem.sample.slots if s.role == Role.OUT and not s.image):
            bits = f"u{np.dtype(slot.dtype).itemsize}"
            before, after = zeroed[slot.name].view(bits), poisoned[slot.name].view(bits)
            untouched = after[before != after].view(np.uint8) == other_poisons(slot.dtype)[1]
            if before[before != after].any() or not untouched.all():
                return ()
            names += [slot.name] * bool(untouched.size)
        return tuple(names)

    def close(self) -> None:
        self._setup.connection.restart(Pool.FRESH)
        for problem in filter(None, self._smaller.values()):
            problem.close()
