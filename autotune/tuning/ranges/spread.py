"""The sizes that stand for a range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from random import Random

import numpy as np

from autotune.errors import SpecError
from autotune.model.trial import Size, key_of, show
from autotune.spec.model import Range
from autotune.spec.planner import Planner
from autotune.spec.space import default_config
from autotune.verify.race import modest_work
from autotune.verify.sizes import Sizes

_MAX_PARTS, _MAX_CORNERS, _DRAWS, _WINDOW = 8, 16, 20, 128
_MIDDLE_ELEMENTS = 1 << 24
_EVENLY = 1, 0, 0.5
"""For each kind of draw, the share of numbers that are spread evenly and not by their logarithms."""
_TELLING, _OF_TINY = 1 / 512, 0.25
"""With less than this share of a modest launch's work, most configs take as long as an empty launch.

Only so many of those sizes are kept.
"""


class Spread:
    """Each size that it gives is within the range, and valid for one of the default configs."""

    def __init__(self, planner: Planner, span: Range) -> None:
        self._planner, self.span, self._ends = planner, span, span.ends
        self._defaults = list(planner.defaults())
        valid = (config for config in self._defaults if not planner.broken_rule(span.high, config))
        self._sizes = Sizes(planner, span.high, next(valid, self._defaults[-1]))

    def parts(self) -> list[Range]:
        """Each of the few values of a number that is compiled in is a kernel of its own."""
        low, high = self.span
        choices: list[list[Size]] = []
        for name, (first, last) in self._ends.items():
            if name in self._planner.spec.compiled_sizes and last - first < 8 * _MAX_PARTS:
                values = self._sizes.valid(high, name, first, last - first + 1)
                if 0 < len(values) * math.prod(map(len, choices)) <= _MAX_PARTS:
                    choices.append([{name: value} for value in values])
        fixed = (
            dict(kv for one in each for kv in one.items()) for each in itertools.product(*choices)
        )
        return [Range(low | values, high | values) for values in fixed]

    def middle(self) -> Size:
        """A typical size: a large one, as small ones say little of speed, unless it would be slow."""
        size, most = None, modest_work(self._planner)
        for share in np.arange(0.8, 0, -0.05):
            size = self._valid({n: _rounded(_at(share, e)) for n, e in self._ends.items()}) or size
            quick = size and self._work(size) <= 8 * most
            if size and quick and elements(self._planner, size) <= min(most / 32, _MIDDLE_ELEMENTS):
                break
        if (size := size or next(iter(self.scattered(1, 0)), None)) is None:
            raise SpecError(
                f"{self._planner.spec.where}: no size was found in {show(self.span.typed)} that "
                "meets the constraints; widen the range, or list the sizes"
            )
        return size

    def corners(self) -> list[Size]:
        """The largest first."""
        picks = itertools.product(*((high, low) for low, high in self._ends.values()))
        wishes = (dict(zip(self._ends, pick, strict=True)) for pick in picks)
        return _distinct(map(self._valid, wishes), _MAX_CORNERS)

    def scattered(self, count: int, seed: int) -> list[Size]:
        """Any first few of them cover the range evenly. Half of the numbers are round, half ragged."""
        rng, names = Random(seed), list(self._ends)
        # Multiples of the powers of this root of x^(d + 1) = x + 1 leave the smallest gaps.
        root = max(np.roots([1, *[0] * max(len(names) - 1, 0), -1, -1]).real)
        steps = root ** -np.arange(1.0, len(names) + 1)
        starts = [[rng.random() for _ in names] for _ in _EVENLY]

        def draw(number: int) -> Size | None:
            turn, kind = divmod(number, len(_EVENLY))
            evenly = (rng.random() < _EVENLY[kind] for _ in names)
            shares, ends = (starts[kind] + turn * steps) % 1, self._ends.values()
            exact = map(_at, shares, ends, evenly)
            values = (_rounded(value) if rng.random() < 0.5 else value for value in exact)
            size = self._valid(dict(zip(names, values, strict=True)))
            return size if size and (self.is_telling(size) or rng.random() < _OF_TINY) else None

        return _distinct(map(draw, range(_DRAWS * max(count // 4, 10))), count)

    def is_telling(self, size: Size) -> bool:
        """Whether a launch does enough for configs to differ, as far as the range allows."""
        return self._work(size) >= self._least_work

    @cached_property
    def _least_work(self) -> float:
        most = max(map(self._work, self.corners()), default=0)
        return min(_TELLING * modest_work(self._planner), most / 64)

    def _work(self, size: Size) -> float:
        with suppress(SpecError):  # a scalar overflows
            return work_at(self._planner, size)
        return math.inf

    def _valid(self, wish: Mapping[str, int]) -> Size | None:
        """A valid size near one: with each number moved alone, or else with all rounder."""
        size = self.span.high | {name: self._clamped(name, v) for name, v in wish.items()}
        if self._allows(size):
            return size
        moved = dict(size)
        for name, (low, high) in self._ends.items():
            first = max(low, (value := int(size[name])) - _WINDOW)
            near = self._sizes.valid(moved, name, first, min(2 * _WINDOW, high - first + 1))
            moved[name] = min(near, key=lambda other: abs(other - value), default=value)
        steps = (1 << bits for bits in range(1, 13))
        rounder = (size | {n: self._multiple(n, int(size[n]), s) for n in wish} for s in steps)
        return next(filter(self._allows, itertools.chain([moved], rounder)), None)

    def _multiple(self, name: str, value: int, step: int) -> int:
        below = value // step * step
        return self._clamped(name, below if below >= max(self._ends[name][0], 1) else below + step)

    def _clamped(self, name: str, value: int) -> int:
        return min(max(value, self._ends[name][0]), self._ends[name][1])

    def _allows(self, size: Size) -> bool:
        broken = self._planner.broken_rule
        return not (broken(size, {}) or all(broken(size, config) for config in self._defaults))


def _at(share: float, ends: tuple[int, int], evenly: bool = False) -> int:
    low, high = max(ends[0], 1), ends[1] + 1
    return int(low + share * (high - low) if evenly else low * (high / low) ** share)


def _rounded(value: int) -> int:
    """To its first three bits or so."""
    step = 1 << max(value.bit_length() - 3, 2 * (value > 4))
    return round(value / step) * step


def _distinct(sizes: Iterator[Size | None], count: int) -> list[Size]:
    found: dict[object, Size] = {}
    for size in filter(None, sizes):
        found.setdefault(key_of(size), size)
        if len(found) == count:
            break
    return list(found.values())


def work_at(planner: Planner, size: Size) -> float:
    """Of the default config. Raises `SpecError` if a scalar overflows."""
    return planner.work(size, default_config(planner, size))


def elements(planner: Planner, size: Size) -> float:
    """Of the largest array."""
    return Sizes(planner, size, default_config(planner, size)).elements(size)


def gap(one: Size, other: Size) -> float:
    """In octaves."""
    pairs = ((value, other[name]) for name, value in one.items() if isinstance(value, int))
    return math.hypot(*(math.log2((a + 1) / (int(b) + 1)) for a, b in pairs))


def farthest(sizes: Sequence[Size], taken: Sequence[Size]) -> Size:
    return max(sizes, key=lambda size: min(gap(size, other) for other in taken))
