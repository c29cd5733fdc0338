"""When more trials are unlikely to pay."""

from __future__ import annotations

import numpy as np

from autotune.search import constants as c
from autotune.search.history import History


class Patience:
    """Counts the effort since the last real gain."""

    def __init__(self, history: History, bounded: bool) -> None:
        self._history = history
        self._factor = 2 if bounded else 1  # whoever names a number of trials is ready to wait
        self._seen = 0
        self._builds: set[int] = set()
        self._mark = np.inf
        self._effort = self._effort_at_gain = 0.0

    def spent(self) -> bool:
        history = self._history
        for index in range(self._seen, history.count):
            build = history.build(history.rows[index])
            share = history.launch_share() if build in self._builds else 1
            self._effort += max(share, c.LEAST_EFFORT)
            self._builds.add(build)
            if history.times[index] * c.GAIN < self._mark:
                self._mark, self._effort_at_gain = history.times[index], self._effort
        self._seen = history.count
        if not np.isfinite(self._mark):
            return False
        # Where much of what is tried is as fast as the best, the kernel has met the device's limit.
        flat = (history.times[-c.PLATEAU_PATIENCE :] < c.PLATEAU * history.best).mean()
        patience = self._factor * (c.PLATEAU_PATIENCE if flat > c.PLATEAU_SHARE else c.PATIENCE)
        return self._effort - self._effort_at_gain >= max(patience, self._effort_at_gain / 2)
