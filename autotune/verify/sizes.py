"""Other sizes for a config: smaller ones to examine it at, and those to try before it is lent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from random import Random

import numpy as np

from autotune.errors import SpecError
from autotune.model.trial import Config, Size
from autotune.spec.expr import Expr, truth
from autotune.spec.planner import Planner

_SMALL = 16
"""A number up to this is more likely a filter's width or a count of channels than an extent."""
_SEARCHED = 1 << 15
_RAGGED = ((4099, 1031, 1543), (131, 67, 101), (37, 29, 67), (13, 11, 19), (5, 7, 3))
_RAGGED_ELEMENTS = 1 << 17
_REMAINDERS = {1: 128, 2: 64, 3: 32}
"""How many values of each number are tried in a row, at least, by the launch's dimensions."""
_MAX_REMAINDERS = 512
_PAST_A_GROUP, _CORNERS = 12, 256
_ALIGNMENTS = (0, 2, 4, 8, 16, 32, 64, 128, 255)
_MAX_BUILDS = 8
_IMAGE_LIMITS = {
    "1d": (8192,),
    "buffer": (65536,),
    "1d_array": (256, 8192),
    "2d": (8192, 8192),
    "2d_array": (256, 8192, 8192),
    "3d": (2048, 2048, 2048),
}
_TOTALS = [(1 << bits) * 17 // 16 for bits in range(12, 25, 2)]
"""Past the end of a 16-bit index, and of a 24-bit or a float one."""
_LENGTHS = [(1 << bits) * 17 // 16 + 3 for bits in (8, 12, 14, 16)]


class Sizes:
    """The sizes around a tuned one at which the spec allows one config."""

    def __init__(self, planner: Planner, tuned: Size, config: Config) -> None:
        self._planner, self.tuned, self._config = planner, tuned, config
        self.numbers = {name: value for name, value in tuned.items() if isinstance(value, int)}
        self._extents = [name for name, value in self.numbers.items() if value > _SMALL]

    @cached_property
    def _image_rules(self) -> list[Expr]:
        """No image is made larger than the tuned one, and than every device with images allows."""
        scope, rules = self._planner.scope(self.tuned, self._config), []
        for arg in (arg for arg in self._planner.spec.args if arg.image):
            for part, limit in zip(arg.shape, _IMAGE_LIMITS[arg.image], strict=True):
                rules.append(self._planner.expr(f"({part.python}) <= {max(limit, part(scope))}"))
        return rules

    def valid(self, size: Size, name: str, start: int, count: int = _SEARCHED) -> list[int]:
        """Which of the values of one number, from `start` up, the spec allows."""
        values = np.arange(start, start + count, dtype=float)
        scope = self._planner.scope(size, self._config) | {name: values}
        allowed = np.ones(count, bool)
        for rule in (*(rule for _, rule in self._planner.rules), *self._image_rules):
            if name in rule.names:
                allowed &= truth(rule(scope))
        return [start + at for at in np.flatnonzero(allowed)[:_MAX_REMAINDERS].tolist()]

    def near(self, wishes: Mapping[str, int], size: Size | None = None) -> Size:
        """Move each number, from a valid size, to the first valid value from its wish up."""
        size = dict(size or self.tuned)
        for name, wish in wishes.items():
            found = self.valid(size, name, wish, 64) or self.valid(size, name, wish)
            size[name] = found[0] if found else size[name]
        return size

    def allows(self, size: Size) -> bool:
        scope = self._planner.scope(size, self._config)
        fits = all(rule(scope) for rule in self._image_rules)
        return fits and not self._planner.broken_rule(size, self._config)

    def elements(self, size: Size) -> float:
        """Of the largest array."""
        with suppress(SpecError):  # a scalar overflows
            return max(
                math.prod(slot.shape) for slot in self._planner.plan(size, self._config).arrays
            )
        return math.inf

    def periods(self, name: str) -> tuple[int, int]:
        """How far a number goes in one work item, and in one work group."""
        planner, item, group = self._planner, 1, 1
        scope = planner.scope(self.tuned, self._config)
        step = 3 << 20  # long and round, so that the expression's own rounding drops out
        for stage, launch in zip(planner.spec.steps, planner.recipe.steps, strict=True):
            first = scope | {loop.counter: 0.0 for loop in stage.loops}
            spans = []
            for items, local in zip(stage.global_size, launch.local_size, strict=True):
                slope = (items(first | {name: first[name] + step}) - items(first)) / step
                if 0 < slope <= 1:
                    width = np.nan_to_num(planner.expr(local)(first), nan=4)
                    spans.append((round(1 / slope), round(width / slope)))
            # A later step's work item may stand for a whole group of an earlier one.
            if spans and (item == 1 or spans[0][0] < group):
                item = math.lcm(item, *(span[0] for span in spans))
                group = max(group, math.lcm(*(span[1] for span in spans)))
        return item, group

    def miniature(self) -> Size:
        """Two work groups or so, with the tuned size's remainders, so that the same paths run."""
        wishes = {}
        for name, value in self.numbers.items():
            period = self.periods(name)[1]
            period = math.lcm(period, 64 if len(self.numbers) == 1 else 4 if period > 1 else _SMALL)
            if value > 2 * period:
                wishes[name] = period + (value % period or period)
        return self.near(wishes)

    def speck(self) -> Size:
        """A ragged size that a simulator can afford. Not prime, so that it splits into groups."""
        return self._first_within(((1035, 35), (21, 35), (5, 9, 35), (9, 5, 3)), 20_000)

    def ragged(self) -> Size:
        return self._first_within(_RAGGED, _RAGGED_ELEMENTS)

    def _first_within(self, choices: tuple[tuple[int, ...], ...], elements: int) -> Size:
        for values in choices[min(max(len(self._extents) - 1, 0), len(choices) - 1) :]:
            size = self.near({n: values[at % len(values)] for at, n in enumerate(self._extents)})
            if self.elements(size) <= elements:
                break
        return size

    def runs_every_step(self, size: Size) -> bool:
        """Of those that run at the tuned size."""
        if not any(stage.when or stage.loops for stage in self._planner.spec.steps):
            return True
        plans = (self._planner.plan(each, self._config) for each in (size, self.tuned))
        with suppress(SpecError):
            there, here = ({step.stage for step in plan.steps} for plan in plans)
            return there >= here
        return False

    def halved(self, elements: float) -> Size:
        """The tuned size, with fewer work items first: the length of each one's loops matters."""
        spread = {n for s in self._planner.spec.steps for part in s.global_size for n in part.names}
        size, compiled = self.tuned, self._planner.spec.compiled_sizes
        for names in (spread - compiled, self.numbers.keys() - compiled, self.numbers.keys()):
            left = [name for name in self.numbers if name in names]
            while left and self.elements(size) > elements:
                value = int(size[name := max(left, key=lambda name: size[name])])
                smaller = self.near({name: value // 2}, size) if value > _SMALL else size
                if int(smaller[name]) >= value or not self.runs_every_step(smaller):
                    left.remove(name)
                else:
                    size = smaller
        return size

    def reduced(self, is_modest: Callable[[Size], bool]) -> Size:
        """The tuned size, halved until it is modest, in ways that keep its remainders and its build."""
        size, planner = self.tuned, self._planner
        build, left = planner.options(size, self._config), list(self.numbers)
        while left and not is_modest(size):
            value = int(size[name := max(left, key=lambda name: size[name])])
            step = 1 << max(value.bit_length() - 2, 6)
            smaller = size | {name: value - max(value // 2 // step, 1) * step}
            fits = value >= 2 * step and self.allows(smaller) and self.runs_every_step(smaller)
            if fits and planner.options(smaller, self._config) == build:
                size = smaller
            else:
                left.remove(name)
        return size

    def is_compiled(self, name: str) -> bool:
        """Whether nearly each value of a number is a build of its own."""
        planner = self._planner
        if name in planner.spec.compiled_sizes:
            return True
        if not any(name in define.names for define in planner.spec.defines.values()):
            return False
        sizes = (self.tuned | {name: value} for value in self.valid(self.tuned, name, 1)[:256:3])
        return len({planner.options(size, self._config) for size in sizes}) > _MAX_BUILDS

    def remainders(self, name: str, around: Size, free: list[str]) -> Iterator[Size]:
        """Every value of one number up to a work group's share, and some past that.

        The other `free` numbers are small and vary, so that their remainders meet in many ways.
        """
        item, group = self.periods(name)
        least = _REMAINDERS[max(len(stage.global_size) for stage in self._planner.spec.steps)]
        count = min(max(least, 2 * item, min(group, _CORNERS)), _MAX_REMAINDERS)
        values = self.valid(around, name, 1)
        values = [value for value in values if value <= count] or values[:1]
        rng = Random(name)
        past = [group - 1, group, group + 1, 2 * group, 3 * group + 1]
        past += [rng.randrange(group, 2 * group) for _ in range(_PAST_A_GROUP)]
        smallest = {other: self.valid(around, other, 1)[:8] for other in free if other != name}
        for value in dict.fromkeys([*values, *(v for v in past if v > count)]):
            rng = Random(f"{name}{value}")
            size = around | {other: rng.choice(some) for other, some in smallest.items() if some}
            if not self.allows(size := size | {name: value}):
                size = self.near({name: value}, around)
            if value <= count or self.elements(size) <= _RAGGED_ELEMENTS:
                yield size

    def corners(self, around: Size, free: list[str]) -> Iterator[Size]:
        """The ways in which a last work group is cut in several dimensions: all, or a sample."""
        groups = {name: group for name in free if (group := self.periods(name)[1]) > 1}
        count = math.prod(groups.values()) * (len(groups) > 1)
        for at in Random(0).sample(range(count), count if count <= _CORNERS else _CORNERS // 4):
            cuts = np.unravel_index(at, [*groups.values()])
            wishes = {name: 1 + int(cut) for name, cut in zip(groups, cuts, strict=True)}
            if count <= _CORNERS:  # they are small, so whole groups go before the cut one
                wishes = {name: wish + groups[name] for name, wish in wishes.items()}
            size = self.near(dict.fromkeys(free, 3) | wishes, around)
            if self.elements(size) <= _RAGGED_ELEMENTS:
                yield size

    def alignments(self, name: str, around: Size) -> Iterator[Size]:
        """One number as a multiple of each power of two, which a fast path may ask for."""
        whole = min(int(around[name]), max(self.numbers[name] + 255, 1024)) // 256 * 256
        return (self.near({name: whole + rest}, around) for rest in _ALIGNMENTS if whole)

    def neighbours(self, name: str, around: Size) -> list[int]:
        """The few valid values next to the tuned one, for a number that is compiled in."""
        tuned = self.numbers[name]
        below = [v for v in self.valid(around, name, max(1, tuned - 64), 64) if v < tuned]
        above = self.valid(around, name, tuned + 1, min(tuned + 1, 64))
        return [*below[-2:], *above[:2]]

    def longer(self, name: str, free: list[str]) -> Iterator[Size]:
        """One number ever larger, and the others small."""
        small = self.near({other: 3 for other in free if other != name}, self.ragged())
        for length in sorted({*_LENGTHS, 2 * self.numbers[name] + 3}):
            if length <= _LENGTHS[-1] or len(free) > 1:
                yield self.near({name: length}, small)

    def larger(self, free: list[str]) -> Iterator[Size]:
        """The tuned size in ever larger, ragged versions."""
        names = [name for name in free if name in self._extents] or free
        tuned = self.elements(self.tuned)
        doubled = self.elements(self.near({name: 2 * self.numbers[name] for name in names}))
        degree = max(1.0, math.log2(min(doubled / tuned, 2.0 ** (3 * len(names)))))
        for total in _TOTALS if names else ():
            if total > tuned:
                factor = (total / tuned) ** (1 / degree)
                yield self.near({name: int(factor * self.numbers[name]) + 1 | 1 for name in names})
