"""The Optuna sampler that draws only valid, untried configs, and TPE held to the same rule."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.errors import AutotuneError
from autotune.search.ledger import Ledger
from autotune.search.strategy import Random, Strategy, Want
from autotune.spec.space import Rows, Space
from autotune.trial import Trial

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


def distributions(space: Space) -> dict[str, BaseDistribution]:
    return dict(zip(space.names, map(CategoricalDistribution, space.values), strict=True))


class SpaceSampler(optuna.samplers.BaseSampler):
    """Draws whole configs from a strategy. It works under `study.optimize` too."""

    def __init__(self, ledger: Ledger, strategy: Strategy) -> None:
        self._ledger, self._strategy = ledger, strategy
        self.distributions = distributions(ledger.space)
        self._planned: Rows | None = None

    def plan(self, row: Rows) -> None:
        """Fix the next draw. Optuna cannot take an `ask` back, so a pick that may fail or lose to
        another machine is made first."""
        self._planned = row

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        row, self._planned = self._planned, None
        if row is None:
            if (row := self._strategy.pick("any")) is None:
                raise AutotuneError("every valid config has been tried; ask for fewer trials")
            self._ledger.take(row)
        return self._ledger.space.config(row.tolist())

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise AutotuneError(f"'{param_name}' is not a param of the space; add it to the spec")

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        # A search records its trials itself, with their costs; `optimize` gives only a value.
        row = self._ledger.row(trial.params)
        if row is not None and self._ledger.key(row) in self._ledger.pending:
            time_ms = values[0] if values and state == TrialState.COMPLETE else None
            outcome = Trial(trial.params, "runtime" if time_ms is None else "correct", time_ms)
            self._ledger.record(outcome)


class Tpe:
    """Optuna's TPE, each of its draws moved to the nearest open config."""

    def __init__(self, ledger: Ledger, rng: np.random.Generator) -> None:
        self._ledger, self._rng, self._random = ledger, rng, Random(ledger, rng)
        self._distributions = distributions(ledger.space)
        sampler = optuna.samplers.TPESampler(seed=int(rng.integers(1 << 31)))
        # Its own study holds the configs that ran, where the draws themselves may be invalid.
        self._study = quiet_study(sampler=sampler)
        self._told = 0

    def pick(self, want: Want) -> Rows | None:
        if want == "built":
            return None
        ledger, study = self._ledger, self._study
        for row, time_ms in zip(ledger.rows[self._told :], ledger.times[self._told :], strict=True):
            known = optuna.trial.create_trial(
                params=ledger.space.config(row), distributions=self._distributions, value=time_ms
            )
            study.add_trial(known)
        self._told = ledger.count
        draw = study.ask(self._distributions)
        wish = np.array([ledger.space.row(draw.params)], np.uint16)
        study.tell(draw, state=TrialState.FAIL)
        if ledger.valid(wish)[0] and ledger.is_open(wish[0]):
            return np.array(wish[0])
        rows = ledger.listed(self._rng.integers(len(ledger.space.rows), size=4096))
        if not len(rows := rows[ledger.open(rows)]):
            return self._random.pick(want)
        return np.array(rows[(rows != wish).sum(axis=1).argmin()])

    def settled(self) -> bool:
        return False
