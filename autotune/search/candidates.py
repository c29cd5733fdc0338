"""The few hundred configs that the model is asked about, however large the space."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autotune.model.trial import Config
from autotune.search import constants as c
from autotune.search.history import History
from autotune.spec.rows import Rows


class Candidates:
    def __init__(self, history: History, rng: np.random.Generator) -> None:
        self._history, self._rng = history, rng
        counts = np.array([len(values) for values in history.space.values], np.int64)
        self._columns = np.repeat(np.arange(len(counts)), counts)
        self._values = np.arange(counts.sum()) - (counts.cumsum() - counts)[self._columns]

    def draw(self, leaders: Rows, promising: Rows) -> Rows:
        """Open configs: near the fastest so far, near the last draw's best, and anywhere."""
        history = self._history
        if len(history.space.rows) <= c.ALL_CANDIDATES_BELOW and history.space.allows is None:
            rows = history.listed(np.arange(len(history.space.rows)))
            return rows[history.open(rows)]
        anywhere = history.listed(self._rng.integers(len(history.space.rows), size=c.DRAWS))
        made = [promising, self._neighbours(np.r_[leaders[: c.CENTRES], promising[: c.CENTRES]])]
        if len(leaders):
            first, second = self._rng.integers(len(self._columns), size=(2, c.DRAWS))
            made.append(self._moved(self._moved(leaders[:1].repeat(c.DRAWS, 0), first), second))
        if history.built and not history.build_columns.all():
            held = np.array(list(history.built.values()))
            good = np.r_[leaders, promising[: c.PARENTS], held[-c.PARENTS :]]
            builds, launches = (good, good, held, anywhere), (anywhere, good, good, good)
            made += map(self._crossed, builds, launches, c.CROSSES)
        rows = np.concatenate(made)
        rows = np.r_[rows[history.valid(rows)], anywhere]
        rows = rows[np.unique(history.keys(rows), return_index=True)[1]]
        return np.asarray(rows[history.open(rows)])

    def _neighbours(self, rows: Rows) -> Rows:
        """Each row with one param changed, in every way or in a sample of the ways."""
        moves = self._rng.permutation(len(self._columns))[: c.MOVES]
        return self._moved(rows.repeat(len(moves), axis=0), np.tile(moves, len(rows)))

    def _moved(self, rows: Rows, moves: NDArray[np.int64]) -> Rows:
        rows[np.arange(len(rows)), self._columns[moves]] = self._values[moves]
        return rows

    def _crossed(self, builds: Rows, launches: Rows, count: int) -> Rows:
        """The builds of some rows with the local sizes of others. Only this reaches NULL."""
        a, b = (rows[self._rng.integers(len(rows), size=count)] for rows in (builds, launches))
        return np.where(self._history.build_columns, a, b)


def fit_warm_starts(history: History, warm_starts: Sequence[Sequence[Config]]) -> list[Rows]:
    """Valid rows for each of the most relevant entries, its winner first."""
    space = history.space
    fitted = []
    for winner, *runners_up in [entry for entry in warm_starts if entry][: c.WARM_ENTRIES]:
        row = history.row(winner)
        if row is None or not history.valid(row[None])[0]:
            winner = space.nearest(winner)
        # `nearest` reads the whole space, so runners-up only borrow the params that they lack.
        found = [space.row(winner | config) for config in ({}, *runners_up)]
        rows = np.array([row for row in found if row is not None], np.uint16)
        fitted.append(rows[history.valid(rows)])
    return fitted
