"""When more trials are unlikely to pay."""

from __future__ import annotations

import numpy as np

from autotune.search.ledger import Ledger

_GAIN = 1.02
"""A smaller step than this may be noise, and does not count as progress."""
_PATIENCE = 150
_PATIENCE_ON_A_PLATEAU = 60
_CHEAP = 8
"""How many further local sizes of a build count as one trial, at most."""


class Patience:
    """Counts the effort since the last real gain."""

    def __init__(self, ledger: Ledger, bounded: bool) -> None:
        self._ledger = ledger
        self._factor = 2 if bounded else 1  # whoever names a number of trials is ready to wait
        self._seen = 0
        self._builds: set[int] = set()
        self._mark = np.inf
        self._effort = self._effort_at_gain = 0.0

    def spent(self) -> bool:
        ledger = self._ledger
        for index in range(self._seen, ledger.count):
            build = ledger.build(ledger.rows[index])
            self._effort += max(ledger.launch_share(), 1 / _CHEAP) if build in self._builds else 1
            self._builds.add(build)
            if ledger.times[index] * _GAIN < self._mark:
                self._mark, self._effort_at_gain = ledger.times[index], self._effort
        self._seen = ledger.count
        if not np.isfinite(self._mark):
            return False
        # Where much of what is tried is as fast as the best, the kernel has met the device's limit.
        flat = (ledger.times[-_PATIENCE_ON_A_PLATEAU:] < 1.05 * ledger.best).mean() > 0.4
        patience = self._factor * (_PATIENCE_ON_A_PLATEAU if flat else _PATIENCE)
        return self._effort - self._effort_at_gain >= max(patience, self._effort_at_gain / 2)
