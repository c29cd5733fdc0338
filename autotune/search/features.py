"""Configs as numbers for the model, and beliefs about them, from values and never from names."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.model.trial import Value
from autotune.search import constants as c
from autotune.search.history import History
from autotune.spec.rows import Rows

Floats = NDArray[np.float32]
_GROUP_OCTAVES = np.array(c.GROUP_OCTAVES, np.float32)


@dataclass(frozen=True)
class Points:
    place: Floats
    """Coordinates: configs that lie near each other take similar times."""
    effects: Floats
    """Terms that add to a score wherever they occur."""
    belief: Floats
    """The score expected before any trial."""

    def __getitem__(self, which: slice | NDArray[np.int64]) -> Points:
        return Points(self.place[which], self.effects[which], self.belief[which])


@dataclass(frozen=True)
class _Trait:
    """Columns with a row for each value of a param, and their prior weight in either role."""

    columns: NDArray[np.floating]
    place: float
    effect: float
    belief: float = 0.0


def matern(squared: NDArray[np.floating]) -> NDArray[np.floating]:
    """The Matérn 5/2 correlation at these squared distances."""
    r = np.sqrt(5 * squared)
    return np.asarray((1 + r + squared * (5 / 3)) * np.exp(-r))


def squared_distances(a: NDArray[np.floating], b: NDArray[np.floating]) -> NDArray[np.floating]:
    squared = a @ (-2 * b.T)
    squared += (a * a).sum(axis=1)[:, None]
    squared += (b * b).sum(axis=1)
    return np.asarray(np.maximum(squared, 0, out=squared))


def _logs(values: Sequence[Value]) -> NDArray[np.float64] | None:
    """Octaves, with NULL in the middle; None for words."""
    numbers = [value for value in values if value is not None]
    if not numbers or not all(isinstance(v, int | float) and abs(v) < 1e300 for v in numbers):
        return None
    table = np.array(values, float)
    lowest, steps = np.nanmin(table), np.diff(table)
    if len(steps) >= c.MAX_LEVELS and min(lowest, steps[0]) < 1 and np.ptp(steps) < steps[0] / 99:
        return np.linspace(*c.LINEAR_OCTAVES, len(table))  # a fine, even range holds no sizes
    logs = np.log2(table if lowest > 0 else table - lowest + 1)
    return np.asarray(np.nan_to_num(logs, nan=np.nanmedian(logs)))


def _traits(values: Sequence[Value], local: bool) -> list[_Trait]:
    count, logs = len(values), _logs(values)
    if count <= 2:
        return [_Trait(np.arange(count)[:, None] * 1.0, *c.SWITCH)] * (count - 1)
    levels = np.eye(min(count, c.MAX_LEVELS))[np.arange(count) % c.MAX_LEVELS]
    if logs is None or not np.ptp(logs):
        return [_Trait(levels, *c.WORD)]
    null = np.array([value is None for value in values])
    scaled = ((logs - logs.min()) / np.ptp(logs))[:, None]
    # A short range is mostly a tile, a vector width or an unrolling: more tends to be faster.
    short = not local and (count <= c.SHORT_VALUES or np.ptp(logs) <= c.SHORT_OCTAVES)
    traits = [
        _Trait(scaled, *c.MAGNITUDE, c.SHORT_BELIEF * short),
        _Trait(4 * (scaled - 0.5) ** 2, *c.CURVATURE),
        _Trait(levels, *c.LEVEL),
    ]
    # Hardware comes in powers of two, and the larger the value the more that matters.
    power = (logs == logs.round()) | null
    if power.any() and not power.all():
        belief = c.LARGE_POWER_BELIEF if logs.max() > c.LARGE_OCTAVES else c.POWER_BELIEF
        traits.append(_Trait(power[:, None] * 1.0, *c.POWER_OF_TWO, belief))
    if null.any():
        traits.append(_Trait(null[:, None] * 1.0, *c.NULL))
    return traits


class Features:
    """Encodes rows. Columns come in groups; the model learns one weight for each group."""

    def __init__(self, history: History, warm_starts: Sequence[Rows]) -> None:
        space, self._history = history.space, history
        self._tables: list[Points] = []
        places: list[tuple[float, int]] = []
        effects: list[tuple[float, int]] = []
        for name, values in zip(space.names, space.values, strict=True):
            traits = _traits(values, name in space.local_names)
            self._tables.append(_table(traits, len(values)))
            places += [(t.place, t.columns.shape[1]) for t in traits if t.place]
            effects += [(t.effect, t.columns.shape[1]) for t in traits]

        # Kernels live by products and ratios of params, such as a tile's area or a group's size.
        logs = {
            column: found.astype(np.float32)
            for column, values in enumerate(space.values)
            if (found := _logs(values)) is not None and np.ptp(found) and 0 not in values
        }
        widest = sorted(logs, key=lambda column: -np.ptp(logs[column]))[: c.MAX_PAIRED]
        self._logs = {column: logs[column] for column in widest}
        unit = np.eye(len(widest))
        pairs = [a + sign * b for a, b in itertools.combinations(unit, 2) for sign in (1, -1)]
        effects += [(c.PAIRS_EFFECT / max(len(unit), 1), 1)] * len(pairs)
        local = np.array([space.names[column] in space.local_names for column in widest], float)
        totals = [np.ones(len(unit)), *([local, 1 - local] if local.any() else [])]
        places += [(c.TOTAL_PLACE, 1)] * len(totals)
        self._mixes = np.array([*totals, *pairs], np.float32).T
        self._totals = len(totals)
        sample = history.listed(np.arange(0, len(space.rows), len(space.rows) // 1000 + 1))
        mixed = self._mixed(sample)
        self._centre, self._spread = mixed.mean(axis=0), mixed.std(axis=0).clip(min=c.LEAST_SPREAD)
        self._grouped = bool(local.any())
        effects += [(c.GROUP_EFFECT, len(c.GROUP_OCTAVES))] * self._grouped

        effects += [(c.WARM_EFFECT, 1)] * len(warm_starts)
        self.place_priors, self.place_groups = _groups(places)
        self.effect_priors, self.effect_groups = _groups(effects)
        self._reach = np.sqrt(c.WARM_SHARPNESS * self.place_priors[self.place_groups], dtype="f4")
        self._warm: list[Floats] = []
        self._warm = [self(rows).place * self._reach for rows in warm_starts]

    def _mixed(self, rows: Rows) -> Floats:
        logs = np.empty((len(self._logs), len(rows)), np.float32)
        for index, (column, table) in enumerate(self._logs.items()):
            logs[index] = table[rows[:, column]]
        return logs.T @ self._mixes

    def __call__(self, rows: Rows) -> Points:
        parts = [table[rows[:, i].astype(np.int64)] for i, table in enumerate(self._tables)]
        mixed = (self._mixed(rows) - self._centre) / self._spread
        place = np.hstack([*(part.place for part in parts), mixed[:, : self._totals]])
        effects = [part.effects for part in parts]
        effects.append(np.exp(-0.5 * mixed[:, self._totals :] ** 2) - c.PAIR_MEAN)
        belief = np.zeros(len(rows), np.float32) + sum(part.belief for part in parts)
        if self._grouped:
            # Drivers choose about 128 work items for NULL, and few kernels want far from that.
            sizes = self._history.groups(rows)[:, None]
            octaves = np.log2(np.where(sizes > 0, sizes, 2**c.BEST_GROUP_OCTAVE), dtype=np.float32)
            effects.append(np.exp(-c.GROUP_SHARPNESS * (octaves - _GROUP_OCTAVES) ** 2))
            belief += effects[-1][:, c.GROUP_OCTAVES.index(c.BEST_GROUP_OCTAVE)]
        for warm in self._warm:
            likeness = matern(squared_distances(place * self._reach, warm)).mean(axis=1)
            effects.append(likeness[:, None] - c.WARM_MEAN)
            belief += likeness * (c.WARM_BELIEF / len(self._warm))
        belief /= 1 + (self._history.count / c.FADE) ** 2
        return Points(place, np.hstack(effects), belief)


def _table(traits: Sequence[_Trait], count: int) -> Points:
    def joined(some: Sequence[_Trait]) -> Floats:
        columns = np.hstack([np.zeros((count, 0)), *(trait.columns for trait in some)])
        return np.asarray(columns - columns.mean(axis=0), np.float32)

    belief = sum((t.belief * t.columns[:, 0] for t in traits), np.zeros(count))
    return Points(joined([t for t in traits if t.place]), joined(traits), belief.astype(np.float32))


def _groups(groups: Sequence[tuple[float, int]]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Each group's prior weight, and the group of each column."""
    widths = np.array([width for _, width in groups], np.int64)
    return np.array([prior for prior, _ in groups]), np.repeat(np.arange(len(groups)), widths)
