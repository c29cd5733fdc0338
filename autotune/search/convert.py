"""Our spaces and trials in Optuna's terms, and its distributions as a space."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.model.failure import Status
from autotune.model.trial import Trial, Value
from autotune.spec.space import Space

Distributions = dict[str, BaseDistribution]
OUTCOME = "outcome"
"""The user attribute that holds a trial's status, message and costs."""
_MAX_STEPS, _POINTS = 4096, 257
_MAX_ROWS = 20_000
_VERBOSITY = threading.Lock()


def quiet_study(**keywords: Any) -> optuna.Study:
    """`create_study` without its log line, leaving the host program's verbosity as it was."""
    with _VERBOSITY:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            return optuna.create_study(**keywords)
        finally:
            optuna.logging.set_verbosity(verbosity)


def distributions(space: Space | None, trials: Sequence[Trial] = ()) -> Distributions:
    """Each param's values, and any others that these trials have, as a baseline may."""
    choices = dict(zip(space.names, map(dict.fromkeys, space.values), strict=True)) if space else {}
    for trial in trials:
        for name, value in trial.config.items():
            choices.setdefault(name, {})[value] = None
    return {name: CategoricalDistribution(tuple(values)) for name, values in choices.items()}


class Constant(CategoricalDistribution):
    """For a study in memory, whose `ask` would compare, and `tell` copy, each of its values."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __deepcopy__(self, memo: object) -> Constant:
        return self


def space_of(known: Distributions, rng: np.random.Generator) -> Space:
    """Every combination of the distributions' values, or a sample of them."""
    names, values = tuple(known), tuple(map(_values, known.values()))
    shape = [len(some) for some in values]
    if math.prod(shape) <= _MAX_ROWS:
        return Space(names, values, np.indices(shape, np.uint16).reshape(len(shape), -1).T, names)
    rows = rng.integers(shape, size=(_MAX_ROWS, len(shape)), dtype=np.uint16)
    return Space(names, values, rows, names, allows=_anything)


def _anything(rows: Any) -> Any:
    return np.ones(len(rows), bool)


def _values(distribution: Any) -> tuple[Value, ...]:
    """A continuous range, or one of very many steps, is cut into a few hundred points."""
    if isinstance(distribution, CategoricalDistribution):
        return tuple(dict.fromkeys(distribution.choices))
    low, high, step = float(distribution.low), float(distribution.high), distribution.step
    points = (np.geomspace if distribution.log else np.linspace)(low, high, _POINTS)
    if step:
        count = round((high - low) / step) + 1
        steps = np.arange(count) if count <= _MAX_STEPS else ((points - low) / step).round()
        points = low + step * steps
    return tuple(map(distribution.to_external_repr, np.unique(points.clip(low, high)).tolist()))


def outcome(trial: Trial) -> dict[str, Any]:
    return {name: value for name, value in vars(trial).items() if name != "config"}


def finished(trial: Trial, known: Distributions) -> FrozenTrial:
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if trial.status == Status.CORRECT else TrialState.FAIL,
        value=trial.time_ms if trial.status == Status.CORRECT else None,
        params=dict(trial.config),
        distributions={name: known[name] for name in trial.config},
        user_attrs={OUTCOME: outcome(trial)},
    )
