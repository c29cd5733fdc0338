"""What a strategy is, and the two that need no model."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Literal, Protocol

import numpy as np

from autotune.search.ledger import Ledger
from autotune.spec.space import Rows

Want = Literal["new", "built", "any"]
"""What the evaluator has room for: a new build, a config of a finished build, or either."""


class Strategy(Protocol):
    def pick(self, want: Want) -> Rows | None:
        """An open config, or None if there is none worth that room now."""

    def settled(self) -> bool:
        """Whether more trials are unlikely to pay."""


class Exhaustive:
    """Every config, build by build, with the next builds started ahead."""

    def __init__(self, ledger: Ledger, rng: np.random.Generator, ahead: int) -> None:
        self._ledger, self._ahead = ledger, ahead
        builds, self._positions = ledger.by_build
        starts = np.flatnonzero(np.r_[True, builds[1:] != builds[:-1]])
        self._bounds = np.r_[starts, len(builds)]
        # Shuffled, so that a run cut short is a fair sample and machines start far apart.
        held = np.isin(builds[starts], np.array(list(ledger.built), np.uint64))
        order = rng.permutation(len(starts))
        self._waiting = iter(order[np.argsort(~held[order], kind="stable")])
        self._started: dict[int, deque[Rows]] = {}

    def pick(self, want: Want) -> Rows | None:
        if want != "new":
            building = self._ledger.building
            for build in [build for build in self._started if build not in building]:
                if (row := self._next_of(build)) is not None:
                    return row
        # Builds far ahead of their launches would only fill the evaluator's memory.
        while want != "built" and len(self._started) < self._ahead:
            if (index := next(self._waiting, None)) is None:
                break
            rows = self._ledger.listed(self._positions[slice(*self._bounds[index : index + 2])])
            build = self._ledger.build(rows[0])
            self._started[build] = deque(rows)
            if (row := self._next_of(build)) is not None:
                return row
        return None

    def _next_of(self, build: int) -> Rows | None:
        queue, found = self._started[build], None
        while queue and found is None:
            row = queue.popleft()
            found = row if self._ledger.is_open(row) else None
        if not queue:
            del self._started[build]
        return found

    def settled(self) -> bool:
        return False


class Random:
    """Uniform over the valid configs, whatever they cost."""

    def __init__(self, ledger: Ledger, rng: np.random.Generator) -> None:
        self._rows = self._shuffled(ledger, rng)

    @staticmethod
    def _shuffled(ledger: Ledger, rng: np.random.Generator) -> Iterator[Rows]:
        order = rng.permutation(len(ledger.space.rows))
        for start in range(0, len(order), 256):
            rows = ledger.listed(order[start : start + 256])
            yield from filter(ledger.is_open, rows)

    def pick(self, want: Want) -> Rows | None:
        return None if want == "built" else next(self._rows, None)

    def settled(self) -> bool:
        return False
