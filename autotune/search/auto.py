"""The default strategy: the config with the most expected gain for its cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped, unused-ignore]

from autotune.search.candidates import Candidates
from autotune.search.features import Features
from autotune.search.hints import fit_hints
from autotune.search.ledger import Keys, Ledger, Mask, among
from autotune.search.model import Forecast, Model, scores
from autotune.search.stopping import Patience
from autotune.search.strategy import Random, Want
from autotune.spec.space import Rows
from autotune.trial import Config

_REMEMBERED = 192
"""The most trials in the model, whose cost is cubic in them."""
_RUNNING = 48
_LAUNCHES_PER_BUILD = 24
_COST_WEIGHT = 0.5
"""Below 1, because a new build also opens its other local sizes."""

_thread_pools = cache(ThreadpoolController)


@dataclass
class _Round:
    """One forecast, and the picks that are made from it."""

    rows: Rows
    builds: Keys
    forecast: Forecast
    left: Mask
    count: int
    best: float
    last: int | None = None


class Auto:
    def __init__(
        self,
        ledger: Ledger,
        rng: np.random.Generator,
        hints: Sequence[Sequence[Config]] = (),
        builders: int = 1,
        trials: int | None = None,
    ) -> None:
        self._ledger, self._rng = ledger, rng
        fitted = fit_hints(ledger, hints)
        self._winners = [rows[0] for rows in fitted]
        self._hinted = np.concatenate([ledger.rows[:0], *fitted])
        self._features = Features(ledger, fitted)
        self._model = Model(self._features)
        self._candidates = Candidates(ledger, rng)
        self._random = Random(ledger, rng)
        self._patience = Patience(ledger, bounded=trials is not None)
        self._round: _Round | None = None
        self._promising = ledger.rows[:0]
        self._fitted = 0
        self._picks = self._launches = 0
        # Cheap trials must not use up a trial limit before the first builds arrive.
        self._pace = min(_LAUNCHES_PER_BUILD, (trials or math.inf) / (4 * builders))

    def settled(self) -> bool:
        return self._patience.spent()

    def pick(self, want: Want) -> Rows | None:
        ledger = self._ledger
        if want == "built" and (
            not ledger.built
            or ledger.build_columns.all()
            or (ledger.building and self._launches >= self._pace * len(ledger.built))
        ):
            return None
        row = self._winner(want)
        if row is None:
            # BLAS threads are slower on matrices this small, and spin while a CPU is being timed.
            with _thread_pools().limit(limits=1, user_api="blas"):
                row = self._best(want)
        if row is None and want == "any":
            row = self._random.pick(want)
        self._picks += row is not None
        self._launches += row is not None and want == "built"
        return row

    def _winner(self, want: Want) -> Rows | None:
        ledger = self._ledger
        self._winners = list(filter(ledger.is_open, self._winners))
        fitting = (r for r in self._winners if want != "built" or ledger.build(r) in ledger.built)
        return next(fitting, None)

    def _best(self, want: Want) -> Rows | None:
        ledger, now = self._ledger, self._current()
        if now.last is not None:
            now.forecast.assume(now.last)
            now.last = None
        gains, allowed = now.forecast.gains(), now.left.copy()
        if not ledger.build_columns.all():
            held = among(now.builds, ledger.built)
            paid = held | among(now.builds, ledger.building)
            if want == "any":
                gains -= paid * (_COST_WEIGHT * math.log(ledger.launch_share()))
            else:
                allowed &= held if want == "built" else ~paid
        if ledger.count < 2 and not len(self._hinted):
            gains += self._rng.gumbel(size=len(gains)) / 3  # the belief alone is only a guess
        if len(self._hinted) and self._picks % 3 == 0:
            # A runner-up elsewhere is often a lone peak, which no smooth model would find.
            hinted = allowed & np.isin(ledger.keys(now.rows), ledger.keys(self._hinted))
            allowed = hinted if hinted.any() else allowed
        for index in np.flatnonzero(allowed)[np.argsort(-gains[allowed])]:
            now.left[index] = False
            if ledger.is_open(now.rows[index]):
                now.last = index
                return np.array(now.rows[index])
        return None

    def _current(self) -> _Round:
        """A busy evaluator is fed from one forecast until there is enough news for another."""
        ledger, now = self._ledger, self._round
        enough = min(ledger.count // 32, len(ledger.running), 12)
        if now is None or ledger.count - now.count > enough or ledger.best < now.best:
            now = self._round = self._forecast()
        return now

    def _forecast(self) -> _Round:
        ledger = self._ledger
        ranked = np.argsort(ledger.times, kind="stable")
        kept = self._remembered(ranked)
        running = list(ledger.pending.values())[-_RUNNING:]
        known = self._features(np.vstack([ledger.rows[kept], *running]))
        observed = scores(ledger.times[kept])
        # The weights move less with each trial, and a step costs more.
        due = (ledger.count - self._fitted) * (3 if len(kept) < 40 else 1)
        due //= 1 if len(kept) < 100 else 4 if ledger.count < 400 else 32
        if due and len(kept) > 1:
            self._fitted = ledger.count
            for _ in range(min(due, 12)):
                self._model.fit(known[: len(kept)], observed)
        rows = self._candidates.draw(ledger.rows[ranked[:16]], np.r_[self._promising, self._hinted])
        forecast = Forecast(self._model, known, observed, self._features(rows))
        self._promising = rows[np.argsort(-forecast.gains())[1:60]]
        left = np.ones(len(rows), bool)
        return _Round(rows, ledger.builds(rows), forecast, left, ledger.count, ledger.best)

    def _remembered(self, ranked: NDArray[np.int64]) -> NDArray[np.int64]:
        """The fastest trials, the latest, the best of many builds, and a sample of the rest."""
        if len(ranked) <= _REMEMBERED:
            return ranked
        priority = self._rng.random(len(ranked))
        firsts = np.unique(self._ledger.builds(self._ledger.rows[ranked]), return_index=True)[1]
        priority[ranked[firsts]] += 0.5
        priority[ranked[: _REMEMBERED // 4]] = priority[-_REMEMBERED // 6 :] = 2
        return np.argsort(-priority, kind="stable")[:_REMEMBERED]
