"""What a search knows: which configs are taken, what came of them, and what that rules out."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Container, Mapping

import numpy as np
from numpy.typing import NDArray

from autotune.model.trial import Config, Trial, Value
from autotune.spec.rows import Rows
from autotune.spec.space import Space

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def among(keys: Keys, known: Container[int]) -> Mask:
    """Which keys are in a set or dict. The cost does not grow with the set."""
    return np.fromiter(map(known.__contains__, keys.tolist()), bool, len(keys))


class History:
    """Configs are rows of the space. A row's key is a 64-bit hash, the same on every machine."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._salt = np.random.PCG64(0).random_raw(len(space.names)) | np.uint64(1)
        self.build_columns = np.array([name in space.build_names for name in space.names], bool)
        self._build_salt = self._salt * self.build_columns
        self._extents = [
            (column, np.array([v if isinstance(v, int | float) else 0 for v in values], float))
            for column, (name, values) in enumerate(zip(space.names, space.values, strict=True))
            if name in space.local_names
        ]
        keys = self.keys(space.rows)
        self._order = np.argsort(keys).astype(np.int32)
        self._sorted_keys = keys[self._order]

        self.taken: set[int] = set()
        self.pending: dict[int, Rows] = {}
        """Configs that run now, here or on another machine."""
        self.running: dict[int, int] = {}
        """The build of each config that runs here."""
        self.orphans: list[Rows] = []
        """Configs whose workers left or died, to be taken up first."""
        self.count = 0
        self._rows, self._times = np.zeros((64, len(space.names)), np.uint16), np.zeros(64)
        self.rows, self.times = self._rows[:0], self._times[:0]
        """The finished trials in the order that they came. A failure's time is infinite."""
        self.best = math.inf
        self.built: dict[int, Rows] = {}
        """The builds that the evaluator holds, each with one of its configs."""
        self.group_limits: dict[int, int] = {}
        """The largest work group of a build; -1 rules out the whole build."""
        self.build_ms: deque[float] = deque(maxlen=32)
        self.launch_ms: deque[float] = deque(maxlen=32)

    @property
    def building(self) -> set[int]:
        return {build for build in self.running.values() if build not in self.built}

    def launch_share(self) -> float:
        """What a config of a finished build costs, as a share of one that needs a build."""
        if not self.build_ms or not self.launch_ms:
            return 1.0
        launch_ms = max(statistics.median(self.launch_ms), 0.1)
        return launch_ms / (launch_ms + statistics.median(self.build_ms))

    def keys(self, rows: Rows) -> Keys:
        return np.asarray(np.einsum("ij,j", rows, self._salt))  # `@` would widen all rows at once

    def builds(self, rows: Rows) -> Keys:
        return np.asarray(np.einsum("ij,j", rows, self._build_salt))

    def key(self, row: Rows) -> int:
        return int(row @ self._salt)

    def build(self, row: Rows) -> int:
        return int(row @ self._build_salt)

    def row(self, config: Mapping[str, Value]) -> Rows | None:
        indices = self.space.row(config)
        return None if indices is None else np.array(indices, np.uint16)

    def listed(self, positions: NDArray[np.int64]) -> Rows:
        """Rows of the space by position, in an order that does not depend on how they came."""
        return self.space.rows[self._order[positions]]

    def groups(self, rows: Rows) -> NDArray[np.float64]:
        """The size of each row's work group: 0 for NULL, 1 where the space does not say."""
        sizes = np.ones(len(rows))
        for column, extents in self._extents:
            sizes *= extents[rows[:, column]]
        return sizes

    def valid(self, rows: Rows) -> Mask:
        if self.space.allows is not None and len(rows):
            return self.space.allows(rows)
        return self.find(rows) >= 0

    def find(self, rows: Rows) -> NDArray[np.int32]:
        """Each row's index in the space, or -1."""
        keys = self.keys(rows)
        found = np.searchsorted(self._sorted_keys, keys) % len(self._sorted_keys)
        return np.where(self._sorted_keys[found] == keys, self._order[found], -1)

    def open(self, rows: Rows) -> Mask:
        """Which of these valid rows are neither taken nor ruled out."""
        free = ~among(self.keys(rows), self.taken)
        if self.group_limits:
            limits = [self.group_limits.get(key, math.inf) for key in self.builds(rows).tolist()]
            free &= self.groups(rows) <= np.array(limits)
        return free

    def is_open(self, row: Rows) -> bool:
        if self.group_limits and self.build(row) in self.group_limits:
            return bool(self.open(row[None])[0])
        return self.key(row) not in self.taken

    def take(self, row: Rows, mine: bool = True) -> None:
        key = self.key(row)
        self.taken.add(key)
        self.pending[key] = row
        if mine:
            self.running[key] = self.build(row)

    def release(self, row: Rows) -> None:
        """Open a config again that was taken but did not finish."""
        key = self.key(row)
        self.running.pop(key, None)
        if self.pending.pop(key, None) is not None:
            self.taken.discard(key)

    def abandon(self, row: Rows) -> None:
        """The machine that took this config is gone."""
        if self.key(row) not in self.running:
            self.release(row)
            self.orphans.append(row)

    def orphan(self) -> Rows | None:
        while self.orphans:
            if self.is_open(row := self.orphans.pop()) and self.valid(row[None])[0]:
                return row
        return None

    def hold(self, config: Config) -> None:
        """Note that the evaluator holds this config's build, whatever its local size."""
        filler = self.space.config(self.space.rows[0])
        filler.update({name: config.get(name) for name in self.space.build_names})
        if (row := self.row(filler)) is not None:
            self.built.setdefault(self.build(row), row)

    def record(self, trial: Trial) -> None:
        if (row := self.row(trial.config)) is None:
            return
        key, build = self.key(row), self.build(row)
        self.taken.add(key)
        self.pending.pop(key, None)
        time_ms = math.inf if trial.time_ms is None else trial.time_ms
        if self.count == len(self._times):
            self._rows, self._times = np.tile(self._rows, (2, 1)), np.tile(self._times, 2)
        self._rows[self.count], self._times[self.count] = row, time_ms
        self.count += 1
        self.rows, self.times = self._rows[: self.count], self._times[: self.count]
        self.best = min(self.best, time_ms)
        if trial.build_failed:
            self.group_limits[build] = -1
        elif trial.max_group is not None and self._extents:
            self.group_limits[build] = min(trial.max_group, self.group_limits.get(build, 1 << 62))
        if self.running.pop(key, None) is not None and not trial.build_failed:
            self.built.setdefault(build, row)
        if trial.compile_ms > 0:
            self.build_ms.append(trial.compile_ms)
        if trial.time_ms is not None:
            self.launch_ms.append(trial.bench_ms)
