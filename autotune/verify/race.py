"""Trying other devices' configs on this one: which is right, and faster than the default."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from autotune.backend import protocol
from autotune.backend.connection import Pool
from autotune.errors import SpecError
from autotune.model.failure import Failure
from autotune.model.trial import Config, Race, Size, key_of
from autotune.spec.planner import Planner
from autotune.verify.child import Unusual
from autotune.verify.examiner import Examiner
from autotune.verify.final import compare, rank
from autotune.verify.lending import WrongAt
from autotune.verify.problem import Problem, make_problem
from autotune.verify.sample import Data
from autotune.verify.sanitizer import Sanitizer
from autotune.verify.setup import Setup
from autotune.verify.sizes import Sizes

_ELEMENTS, _WORK = 1 << 23, 1 << 26
"""The most in an array, and for each compute unit: enough to fill a device, and quick to check."""
_BUDGET_MS = 100.0


class Won(NamedTuple):
    place: int
    scalars: tuple[str, ...]
    size: Size | None
    """The size that was asked about, if the checks hold for it."""


def modest_work(planner: Planner) -> float:
    return _WORK * max(planner.device.compute_units, 1)


def magnitude(planner: Planner, size: Size, config: Config) -> object:
    """Sizes that share it share a race: they are within 16 times of work, and in the same types."""
    work = min(planner.work(size, config), modest_work(planner))
    compiled = planner.spec.compiled_sizes | {*planner.spec.types}
    return int(math.log(work, 16)), key_of({name: size.get(name) for name in compiled})


def hold_race(setup: Setup, size: Size, default: Config, race: Race) -> Won | WrongAt | None:
    """With no winner, None if the default is right, or else how it fails."""
    connection, rivals = setup.connection, list({key_of(c): c for c in race.rivals}.values())
    if not connection.device.is_cpu:  # a context takes a while
        connection.submit(protocol.Open(), pool=Pool.FRESH)
    with ExitStack() as stack:
        problem = stack.enter_context(closing(_modest_problem(setup, size, default, rivals)))
        baseline, wrong = [default], None
        try:
            problem.check(default)
        except Failure as failure:
            baseline, wrong = [], WrongAt(problem.size, failure)
        field = [config for config in rivals if config != default and problem.is_right(config)]
        while field:
            config = _fastest(problem, field, baseline)
            if config is None:
                break
            sound = race.sound[place := race.rivals.index(config)]
            sanitizer = None if sound else stack.enter_context(closing(Sanitizer()))
            with closing(Examiner(problem, sanitizer)) as examiner, suppress(Failure):
                scalars = examiner.examine(config, default).scalars
                return Won(place, scalars, size if sound or problem.size == size else None)
            field.remove(config)
    return wrong


def _modest_problem(setup: Setup, size: Size, default: Config, rivals: Sequence[Config]) -> Problem:
    planner, sizes = setup.planner, Sizes(setup.planner, size, rivals[0])
    most = modest_work(planner)

    def is_modest(other: Size) -> bool:
        return sizes.elements(other) <= _ELEMENTS and planner.work(other, rivals[0]) <= most

    smaller, configs = sizes.reduced(is_modest), (default, *rivals)
    build = (planner.options(size, c) == planner.options(smaller, c) for c in configs)
    if smaller != size and not any(planner.broken_rule(smaller, c) for c in configs) and all(build):
        with suppress(SpecError):  # its data may be for one size alone
            return make_problem(setup, smaller, default, Data(0, Unusual.SIZE))
    return make_problem(setup, size, default, Data(0))


def _fastest(problem: Problem, field: Sequence[Config], baseline: list[Config]) -> Config | None:
    """If it beats the baseline, where there is one."""
    rounds = problem.rounds
    with suppress(Failure):
        best = rank(rounds, field, _BUDGET_MS)[0]
        if all(compare(rounds, best, other, _BUDGET_MS).ratio.is_gain for other in baseline):
            return best
    return None
