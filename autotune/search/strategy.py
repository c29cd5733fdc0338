"""What a strategy is, and the two that need no model."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from autotune.search import Stop
from autotune.search.history import History
from autotune.spec.rows import Rows


class Want(Enum):
    """What the evaluator has room for: a new build, a config of a finished build, or either."""

    NEW = auto()
    BUILT = auto()
    ANY = auto()


class Strategy:
    history: History

    def pick(self, want: Want) -> Rows | None:
        """An open config, or None if there is none worth that room now."""
        raise NotImplementedError

    def settled(self) -> bool:
        """Whether more trials are unlikely to pay."""
        return False

    def ending(self) -> Stop:
        """Why there was nothing to pick."""
        return Stop.SAMPLE_TRIED if self.history.space.allows else Stop.ALL_TRIED

    def close(self) -> None:
        """The search is over."""


class Exhaustive(Strategy):
    """Every config, build by build, with the next builds started ahead."""

    def __init__(self, history: History, rng: np.random.Generator, ahead: int) -> None:
        self.history, self._ahead = history, ahead
        rows = history.listed(np.arange(len(history.space.rows)))
        builds = history.builds(rows)
        rows = rows[np.argsort(builds, kind="stable")]
        builds, counts = np.unique(builds, return_counts=True)
        # Shuffled, so that a run cut short is a fair sample and machines start far apart.
        held = np.isin(builds, np.array(list(history.built), np.uint64))
        order, ends = rng.permutation(len(builds)), counts.cumsum()
        order = order[np.argsort(~held[order], kind="stable")]
        self._waiting: Iterator[Rows] = (rows[ends[at] - counts[at] : ends[at]] for at in order)
        self._started: dict[int, Iterator[Rows]] = {}

    def pick(self, want: Want) -> Rows | None:
        building = self._started if want is Want.NEW else self.history.building
        for build in [build for build in self._started if build not in building]:
            if (row := next(self._started[build], None)) is not None:
                return row
            del self._started[build]
        # Builds far ahead of their launches would only fill the evaluator's memory.
        may_start = want is not Want.BUILT and len(self._started) < self._ahead
        for rows in self._waiting if may_start else ():
            self._started[build := self.history.build(rows[0])] = filter(self.history.is_open, rows)
            if (row := next(self._started[build], None)) is not None:
                return row
        return None


class Random(Strategy):
    """Uniform over the valid configs, whatever they cost."""

    def __init__(self, history: History, rng: np.random.Generator) -> None:
        self.history = history
        order = rng.permutation(len(history.space.rows))
        self._rows = filter(history.is_open, map(history.listed, order))

    def pick(self, want: Want) -> Rows | None:
        return None if want is Want.BUILT else next(self._rows, None)
