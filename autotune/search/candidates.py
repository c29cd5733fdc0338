"""The few hundred configs that the model is asked about, however large the space."""

from __future__ import annotations

import numpy as np

from autotune.search.ledger import Ledger
from autotune.spec.space import Rows

_ALL_BELOW = 700
_MOVES = 128


class Candidates:
    def __init__(self, ledger: Ledger, rng: np.random.Generator) -> None:
        self._ledger, self._rng = ledger, rng
        counts = np.array([len(values) for values in ledger.space.values], np.int64)
        self._columns = np.repeat(np.arange(len(counts)), counts)
        self._values = np.arange(counts.sum()) - (counts.cumsum() - counts)[self._columns]

    def draw(self, leaders: Rows, promising: Rows) -> Rows:
        """Open configs: near the fastest so far, near the last draw's best, and anywhere."""
        ledger = self._ledger
        if len(ledger.space.rows) <= _ALL_BELOW and ledger.space.allows is None:
            rows = ledger.listed(np.arange(len(ledger.space.rows)))
            return rows[ledger.open(rows)]
        anywhere = ledger.listed(self._rng.integers(len(ledger.space.rows), size=250))
        made = [promising, self._neighbours(np.r_[leaders[:3], promising[:3]])]
        if len(leaders):
            made.append(self._moved(self._moved(leaders[:1].repeat(250, axis=0))))
        if ledger.built and not ledger.build_columns.all():
            held = np.array(list(ledger.built.values()))
            good = np.r_[leaders, promising[:8], held[-8:]]
            made += [
                self._crossed(good, anywhere, 80),
                self._crossed(good, good, 120),
                self._crossed(held, good, 80),
                self._crossed(anywhere, good, 120),
            ]
        rows = np.concatenate(made)
        rows = np.r_[rows[ledger.valid(rows)], anywhere]
        rows = rows[np.unique(ledger.keys(rows), return_index=True)[1]]
        return np.asarray(rows[ledger.open(rows)])

    def _neighbours(self, rows: Rows) -> Rows:
        """Each row with one param changed, in every way or in a sample of the ways."""
        moves = self._rng.permutation(len(self._columns))[:_MOVES]
        changed = rows[:, None].repeat(len(moves), axis=1)
        changed[:, np.arange(len(moves)), self._columns[moves]] = self._values[moves]
        return changed.reshape(len(rows) * len(moves), rows.shape[1])

    def _moved(self, rows: Rows) -> Rows:
        moves = self._rng.integers(len(self._columns), size=len(rows))
        rows[np.arange(len(rows)), self._columns[moves]] = self._values[moves]
        return rows

    def _crossed(self, builds: Rows, launches: Rows, count: int) -> Rows:
        """The builds of some rows with the local sizes of others. Only this reaches NULL."""
        a, b = (rows[self._rng.integers(len(rows), size=count)] for rows in (builds, launches))
        return np.where(self._ledger.build_columns, a, b)
