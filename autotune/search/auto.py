"""The default strategy: the config with the most expected gain for its cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped, unused-ignore]

from autotune.model.trial import Config
from autotune.search import constants as c
from autotune.search.candidates import Candidates, fit_warm_starts
from autotune.search.features import Features
from autotune.search.history import History, among
from autotune.search.model import Doubles, Forecast, Model, scores
from autotune.search.stopping import Patience
from autotune.search.strategy import Random, Strategy, Want
from autotune.spec.rows import Rows

_thread_pools = cache(ThreadpoolController)


class Auto(Strategy):
    def __init__(
        self,
        history: History,
        rng: np.random.Generator,
        warm_starts: Sequence[Sequence[Config]] = (),
        builders: int = 1,
        trials: int | None = None,
        score: Callable[[Doubles], Doubles] = scores,
    ) -> None:
        self.history, self._rng, self._score = history, rng, score
        fitted = fit_warm_starts(history, warm_starts)
        self._winners = [rows[0] for rows in fitted]
        self._warm = np.concatenate([history.rows[:0], *fitted])
        self._features = Features(history, fitted)
        self._model = Model(self._features)
        self._candidates = Candidates(history, rng)
        self._random: Random | None = None
        self._patience = Patience(history, bounded=trials is not None)
        self._forecast_at = -math.inf, math.inf
        """The count of trials and the best time when the forecast was made."""
        self._promising, self._unassumed = history.rows[:0], list[int]()
        self._fitted = self._picks = self._launches = 0
        # Cheap trials must not use up a trial limit before the first builds arrive.
        per_build = (trials or math.inf) / builders / c.LEAST_BUILD_ROUNDS
        self._pace = min(c.LAUNCHES_PER_BUILD, per_build)

    def settled(self) -> bool:
        return self._patience.spent()

    def pick(self, want: Want) -> Rows | None:
        history = self.history
        if want is Want.BUILT and (
            not history.built
            or history.build_columns.all()
            or (history.building and self._launches >= self._pace * len(history.built))
        ):
            return None
        row = self._winner(want)
        if row is None:
            # BLAS threads are slower on matrices this small, and spin while a CPU is being timed.
            with _thread_pools().limit(limits=1, user_api="blas"):
                row = self._best(want)
        if row is None and want is Want.ANY:
            self._random = self._random or Random(history, self._rng)
            row = self._random.pick(want)
        self._picks += row is not None
        self._launches += row is not None and want is Want.BUILT
        return row

    def _winner(self, want: Want) -> Rows | None:
        history = self.history
        self._winners = list(filter(history.is_open, self._winners))
        built = (row for row in self._winners if history.build(row) in history.built)
        return next(built if want is Want.BUILT else iter(self._winners), None)

    def _best(self, want: Want) -> Rows | None:
        history, (count, best) = self.history, self._forecast_at
        # A busy evaluator is fed from one forecast until there is enough news for another.
        enough = min(history.count // c.NEWS_SHARE, len(history.running), c.MAX_NEWS)
        if history.count - count > enough or history.best < best:
            self._renew_forecast()
        elif self._unassumed:  # put off until now, as most forecasts serve one pick
            self._forecast.assume(self._unassumed.pop())
        gains, allowed = self._forecast.gains(), self._left.copy()
        if not history.build_columns.all():
            held = among(self._builds, history.built)
            paid = held | among(self._builds, history.building)
            if want is Want.ANY:
                gains -= paid * (c.COST_WEIGHT * math.log(history.launch_share()))
            else:
                allowed &= held if want is Want.BUILT else ~paid
        if history.count < 2 and not len(self._warm):
            gains += self._rng.gumbel(size=len(gains)) * c.FIRST_PICKS_NOISE
        if len(self._warm) and self._picks % c.RUNNER_UP_EVERY == 0:
            # A runner-up elsewhere is often a lone peak, which no smooth model would find.
            warm = allowed & np.isin(history.keys(self._rows), history.keys(self._warm))
            allowed = warm if warm.any() else allowed
        for index in np.flatnonzero(allowed)[np.argsort(-gains[allowed])]:
            self._left[index] = False
            if history.is_open(self._rows[index]):
                self._unassumed.append(index)
                return np.array(self._rows[index])
        return None

    def _renew_forecast(self) -> None:
        history = self.history
        ranked = np.argsort(history.times, kind="stable")
        kept = self._remembered(ranked)
        running = list(history.pending.values())[-c.REMEMBERED_RUNNING :]
        known = self._features(np.vstack([history.rows[kept], *running]))
        observed = self._score(history.times[kept])
        # The weights move less with each trial, and a step costs more.
        rate = c.STEPS_PER_TRIAL[max(at for at in c.STEPS_PER_TRIAL if at <= history.count)]
        due = int((history.count - self._fitted) * rate)
        if due and len(kept) > 1:
            self._fitted = history.count
            for _ in range(min(due, c.MAX_STEPS)):
                self._model.fit(known[: len(kept)], observed)
        leaders = history.rows[ranked[: c.LEADERS]]
        self._rows = rows = self._candidates.draw(leaders, np.r_[self._promising, self._warm])
        self._forecast = Forecast(self._model, known, observed, self._features(rows))
        self._promising = rows[np.argsort(-self._forecast.gains())[1 : c.PROMISING]]
        self._builds, self._left = history.builds(rows), np.ones(len(rows), bool)
        self._forecast_at, self._unassumed = (history.count, history.best), list[int]()

    def _remembered(self, ranked: NDArray[np.int64]) -> NDArray[np.int64]:
        """The fastest trials, the latest, the best of many builds, and a sample of the rest."""
        if len(ranked) <= c.REMEMBERED:
            return ranked
        priority = self._rng.random(len(ranked))
        firsts = np.unique(self.history.builds(self.history.rows[ranked]), return_index=True)[1]
        priority[ranked[firsts]] += c.BUILD_PRIORITY
        priority[ranked[: c.FASTEST]] = priority[-c.LATEST :] = 2
        return np.argsort(-priority, kind="stable")[: c.REMEMBERED]
