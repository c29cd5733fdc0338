"""Other sizes for a config: ragged ones before it is lent, small ones for a sanitizer."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from autotune.db.find import reach
from autotune.launch import ARRAYS
from autotune.spec.expr import truth
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, key_of

_SMALL = 16
"""A number up to this is more likely a filter's width or a count of channels than an extent."""
_MAX_ELEMENTS = 1 << 23
"""Going a little past a size that is already this large takes seconds and shows little."""
_REACH = 1 << 15
_RAGGED = {1: (4099,), 2: (131, 67), 3: (37, 29, 67)}


def _numbers(size: Size) -> dict[str, int]:
    return {name: value for name, value in size.items() if isinstance(value, int)}


def nearest_valid(planner: Planner, size: Size, config: Config, wishes: Mapping[str, int]) -> Size:
    """Move each wished number, from a valid size, to the first value from its wish up that is
    valid.
    """
    size = dict(size)
    for name, wish in wishes.items():
        values = np.arange(wish, wish + _REACH, dtype=float)
        scope = planner.scope(size, config) | {name: values}
        valid = np.ones(_REACH, bool)
        for _, rule in planner.rules:
            if name in rule.names:
                valid &= truth(rule(scope))
        if valid.any():
            size[name] = wish + int(valid.argmax())
    return size


def _spread(names: list[str], values: tuple[int, ...]) -> dict[str, int]:
    return {name: values[at % len(values)] for at, name in enumerate(names)}


def probe_sizes(planner: Planner, size: Size, config: Config) -> list[Size]:
    """Ragged, tiny and overlong sizes at which the spec allows this config."""
    numbers = _numbers(size)
    extents = [name for name, value in numbers.items() if value > _SMALL]
    others = {name: value for name, value in numbers.items() if value <= _SMALL}
    ragged = _spread(extents, _RAGGED.get(len(extents), (13, 11, 19)))
    tiny = _spread(extents, (3, 5, 7))
    wishes = [
        ragged | others,
        {name: value + 1 for name, value in ragged.items()} | {n: v + 1 for n, v in others.items()},
        tiny | others,
        dict.fromkeys(numbers, 1),
        # Each number well past its tuned value, for a kernel with a fixed-size array or counter.
        *(tiny | {name: reach(value)} for name, value in numbers.items()),
    ]
    sizes = [nearest_valid(planner, size, config, wish) for wish in wishes]
    sizes[1:] = [probe for probe in sizes[1:] if elements(planner, probe, config) <= _MAX_ELEMENTS]
    return list({key_of(probe): probe for probe in sizes if probe != size}.values())


def elements(planner: Planner, size: Size, config: Config) -> int:
    slots = planner.launch(size, config).slots
    return max(math.prod(slot.shape) for slot in slots if slot.role in ARRAYS)


def miniature(planner: Planner, size: Size, config: Config) -> Size:
    """A size of two work groups or so, with the same remainders, so that the same paths run."""
    scope, group = planner.scope(size, config), planner.launch(size, config).local_size
    numbers, wishes = _numbers(size), {}
    for name, value in numbers.items():
        period = 1
        for axis, items in enumerate(planner.spec.global_size):
            step = 3 << 20  # long and round, so that the expression's own rounding drops out
            slope = (items(scope | {name: float(value + step)}) - items(scope)) / step
            if 0 < slope <= 1:
                period = math.lcm(period, round((group[axis] if group else 4) / slope))
        period = math.lcm(period, 64 if len(numbers) == 1 else _SMALL if period == 1 else 4)
        if value > 2 * period:
            wishes[name] = period + (value % period or period)
    return nearest_valid(planner, size, config, wishes)


def speck(planner: Planner, size: Size, config: Config) -> Size:
    """A ragged size that a simulator can afford. Not prime, so that it splits into groups."""
    extents = [name for name, value in _numbers(size).items() if value > _SMALL]
    values = {1: (1035,), 2: (21, 35), 3: (5, 9, 35)}.get(len(extents), (3, 5, 9))
    return nearest_valid(planner, size, config, _spread(extents, values))
