"""Which few configs serve a range, judged by a table of times: a row for each size.

An infinite time is of a config that is not valid at that size, or was too slow to be timed there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.model.trial import Config, Size
from autotune.spec.expr import Expr
from autotune.spec.model import Range
from autotune.spec.planner import Planner
from autotune.tuning.ranges.cost import Doubles, fit_cost

_UNSERVED = 8.0
"""How many times the best a size is taken to cost where none of the chosen has a time."""
_WORST, _LEAST_GAIN = 0.1, 0.004
"""What the worst size counts beside the mean, and the least that another config must gain."""
_CONTENDER, _SLOW, _FITS = 1.5, 8.0, 3


class Rule(NamedTuple):
    costs: dict[int, str]
    """By column."""
    shares: dict[int, float]
    """Of the sizes at which each is chosen."""
    mean: float
    worst: float
    """The chosen config's time over the best of all columns."""


def _regrets(times: Doubles, chosen: Doubles) -> Doubles:
    return np.asarray(np.log(np.minimum(chosen / times.min(axis=1), _UNSERVED)))


def _loss(times: Doubles, chosen: Doubles) -> float:
    regrets = _regrets(times, chosen)
    return float(regrets.mean() + _WORST * regrets.max())


def most_useful(times: Doubles, taken: Sequence[int], free: Sequence[int]) -> int | None:
    """The column that adds the most to those taken, unless that is next to nothing."""
    times = times[np.isfinite(times).any(axis=1)]
    if not (len(times) and free):
        return None
    have = times[:, list(taken)].min(axis=1, initial=np.inf)
    losses = {at: _loss(times, np.minimum(have, times[:, at])) for at in free}
    best = min(losses, key=losses.__getitem__)
    useful = losses[best] < _loss(times, have) - _LEAST_GAIN
    return best if useful or (not taken and np.isfinite(times[:, best]).any()) else None


def fit_rule(
    planner: Planner,
    span: Range,
    sizes: Sequence[Size],
    configs: Sequence[Config],
    times: Doubles,
    members: Sequence[int],
) -> Rule:
    """It leaves out each member that it would do better without."""
    rows = np.flatnonzero(np.isfinite(times[:, list(members)]).any(axis=1)).tolist()
    sizes, times = [sizes[at] for at in rows], times[rows]
    scope = {name: np.array([size[name] for size in sizes], float) for name in span.ends}
    costs, forecasts, best = dict[int, str](), np.full(times.shape, np.inf), times.min(axis=1)
    for at in members:
        known = np.flatnonzero(np.isfinite(times[:, at]))
        own, where = times[known, at], [sizes[row] for row in known]
        weights = np.minimum(1, np.sqrt(_CONTENDER * best[known] / own))
        for _ in range(_FITS):
            costs[at] = fit_cost(planner, span, configs[at], where, own, weights)
            forecast = Expr(costs[at], scope, planner.spec.where)(scope) * np.ones(len(sizes))
            # A forecast far too low has a small relative error, and yet gets a slow config chosen.
            lures = (forecast[known] < _SLOW / 2 * best[known]) & (own > _SLOW * best[known])
            if not lures.any():
                break
            weights[lures] = np.maximum(2 * weights[lures], 2)
        valid = [not planner.broken_rule(size, configs[at]) for size in sizes]
        forecasts[:, at] = np.where(valid, forecast, np.inf)

    def picks(some: Sequence[int]) -> NDArray[np.intp]:
        return np.asarray(np.take(some, forecasts[:, list(some)].argmin(axis=1)))

    def served(some: Sequence[int]) -> Doubles:
        return times[np.arange(len(times)), picks(some)]

    kept = list(members)
    for at in reversed(members):
        rest = [other for other in kept if other != at]
        if rest and _loss(times, served(rest)) <= _loss(times, served(kept)):
            kept = rest
    timed = np.isfinite(served(kept))
    regrets = _regrets(times, served(kept))[timed] if timed.any() else np.zeros(1)
    shares = {at: float((picks(kept) == at).mean()) for at in kept}
    return Rule({at: costs[at] for at in kept}, shares, *np.exp([regrets.mean(), regrets.max()]))
