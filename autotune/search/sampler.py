"""Our Optuna sampler."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import RandomSampler
from optuna.search_space import IntersectionSearchSpace, intersection_search_space
from optuna.trial import FrozenTrial, TrialState

from autotune.errors import SpecError
from autotune.model.failure import Status
from autotune.model.trial import Trial
from autotune.search.auto import Auto
from autotune.search.convert import OUTCOME, Distributions, space_of
from autotune.search.history import History
from autotune.search.model import loss_scores
from autotune.search.strategy import Strategy, Want
from autotune.spec.rows import Rows
from autotune.spec.space import Space

_LOCK = threading.RLock()
"""For `n_jobs`. A lock in the sampler would keep it from being pickled."""


class Sampler(RandomSampler):
    """A Gaussian process over the params that all complete trials share; others are random.

    It repeats none of their configs while one is untried, and avoids failed and pruned ones.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._generator = np.random.default_rng(seed if seed is None else seed % 2**64)
        super().__init__(int(self._generator.integers(1 << 31)))
        self._study_name: str | None = None
        self._pinned = False
        self.reserved: list[Rows] = []

    def pin(self, strategy: Strategy, known: Distributions) -> None:
        """Draw by this strategy from its space, which knows the constraints and the builds."""
        self._strategy, self._known, self._pinned = strategy, known, True

    def reserve(self, want: Want) -> bool:
        """Choose the config of a coming `ask`, if any is worth that room. Optuna cannot take an
        `ask` back, so a search looks ahead, and claims the config in a shared study first."""
        history = self._strategy.history
        if (row := history.orphan()) is not None or (row := self._strategy.pick(want)) is not None:
            history.take(row)
            self.reserved.append(row)
        return row is not None

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        if self._pinned:
            return self._known
        if len(study.directions) > 1:
            raise SpecError("directions: this sampler serves one objective; give the study one")
        with _LOCK:
            if study.study_name != self._study_name:
                self._study_name, self._known = study.study_name, {}
                self._common = IntersectionSearchSpace()
            common = self._common.calculate(study)
            common = common or intersection_search_space(
                study.get_trials(False), include_pruned=True
            )
            return {name: d for name, d in common.items() if _plain(d)}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: Distributions
    ) -> dict[str, Any]:
        with _LOCK:
            if search_space and not self._pinned:
                self._catch_up(study, search_space)
            if self.reserved or (search_space and self.reserve(Want.ANY)):
                return self._strategy.history.space.config(self.reserved.pop(0).tolist())
        return {}

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if self._pinned:  # reading the whole study for each draw would cost more with every trial
            time_ms = values[0] if values and state == TrialState.COMPLETE else None
            facts = {"status": Status.CRASH} | trial.user_attrs.get(OUTCOME, {})
            self._strategy.history.record(Trial(trial.params, **facts | {"time_ms": time_ms}))

    def _catch_up(self, study: Study, search_space: Distributions) -> None:
        """Trials also come from `add_trial`, from other processes and from before a resume."""
        if search_space != self._known:
            history = History(space_of(search_space, self._generator))
            self._strategy = Auto(history, self._generator, score=loss_scores)
            self._known = search_space
            self._learnt: set[int] = set()
        history = self._strategy.history
        for trial in [t for t in study.get_trials(deepcopy=False) if t.number not in self._learnt]:
            config = _snapped(trial, search_space, history.space)
            if trial.state.is_finished():
                self._learnt.add(trial.number)
                history.record(Trial(config, Status.CORRECT, _loss(study, trial)))
            elif (row := history.row(config)) is not None:
                history.take(row, mine=False)


def _plain(distribution: BaseDistribution) -> bool:
    choices = getattr(distribution, "choices", ())
    return not distribution.single() and all(isinstance(choice, Hashable) for choice in choices)


def _snapped(trial: FrozenTrial, known: Distributions, space: Space) -> dict[str, Any]:
    """A trial's params, with each number moved to the nearest of the space's."""
    config = {n: v for n, v in trial.params.items() if trial.distributions[n] == known.get(n)}
    for name, values in zip(space.names, space.values, strict=True):
        if name in config and not isinstance(known[name], CategoricalDistribution):
            config[name] = values[np.abs(np.array(values, float) - config[name]).argmin()]
    return config


def _loss(study: Study, trial: FrozenTrial) -> float | None:
    if trial.state != TrialState.COMPLETE or max(trial.constraints.values(), default=0) > 0:
        return None
    return float(trial.values[0]) * (-1 if study.direction.name == "MAXIMIZE" else 1)
