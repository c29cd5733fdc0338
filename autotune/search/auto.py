"""The default strategy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.search.ledger import Ledger, among
from autotune.search.strategy import Random, Want
from autotune.spec.space import Rows
from autotune.trial import Config


class Auto:
    """Hints first, then random configs, then changes of one param in the best configs."""

    def __init__(
        self, ledger: Ledger, rng: np.random.Generator, hints: Sequence[Sequence[Config]]
    ) -> None:
        self._ledger, self._rng, self._random = ledger, rng, Random(ledger, rng)
        self._hints = [ledger.row(ledger.space.nearest(entry[0])) for entry in hints if entry]

    def pick(self, want: Want) -> Rows | None:
        ledger, rng = self._ledger, self._rng
        while self._hints and want != "built":
            if (row := self._hints.pop(0)) is not None and ledger.open(row[None])[0]:
                return row
        if len(ledger.times) >= 8:
            parents = np.argsort(ledger.times)[rng.geometric(0.4, 64).clip(max=8) - 1]
            rows = np.array(ledger.rows)[parents]
            columns = rng.integers(rows.shape[1], size=64)
            counts = np.array([len(values) for values in ledger.space.values])
            rows[np.arange(64), columns] = rng.integers(counts[columns])
            keep = ledger.valid(rows) & ledger.open(rows)
            if want != "any":
                keep &= among(ledger.builds(rows), ledger.built) == (want == "built")
            if keep.any():
                return np.array(rows[keep][0])
        return self._random.pick(want)

    def settled(self) -> bool:
        times = self._ledger.times
        return len(times) > 200 and len(times) > 200 + 2 * np.argmin(times).item()
