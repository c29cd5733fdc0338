"""A made-up kernel and simulated devices for the search's tests."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from autotune.model.trial import Config, Trial, Value, key_of
from autotune.spec.space import Space

BUILD = {"TILE": (1, 2, 3, 4, 6, 8), "VW": (1, 2, 4, 8), "MODE": ("plain", "shared", "image")}
LOCAL = {"LOCAL_X": (None, 2, 4, 8, 16, 24, 32, 64, 96, 128), "LOCAL_Y": (None, 1, 2, 4, 8, 16)}


def allowed(config: Config) -> bool:
    x, y = config["LOCAL_X"], config["LOCAL_Y"]
    fits = x is y is None or (None not in (x, y) and x * y <= 512)
    return fits and config["TILE"] * config["VW"] <= 32


def grid(
    build: dict[str, tuple[Value, ...]],
    local: dict[str, tuple[Value, ...]] | None = None,
    keep: Callable[[Config], bool] = lambda config: True,
) -> Space:
    params = build | (local or {})
    rows = np.array(list(itertools.product(*(range(len(v)) for v in params.values()))), np.uint16)
    space = Space(tuple(params), tuple(params.values()), rows, tuple(build), tuple(local or ()))
    return replace(space, rows=rows[[keep(space.config(row)) for row in rows]])


BEST = {"TILE": 3, "VW": 2, "MODE": "shared", "LOCAL_X": 32, "LOCAL_Y": 2}
SPACE = grid(BUILD, LOCAL, allowed)
SMALL = grid({"TILE": (1, 3), "VW": (1, 2), "MODE": BUILD["MODE"][:2]}, LOCAL, allowed)


def measure(config: Config) -> Trial:
    """A bowl whose bottom, 1 ms, is neither at the largest tile nor at a power of two."""
    x, y = config["LOCAL_X"] or 8, config["LOCAL_Y"] or 8
    gaps = (config["TILE"] / 3, config["VW"] / 2, x * y / 64, (x / 32) ** 0.7)
    time_ms = 1 + sum(math.log2(gap) ** 2 for gap in gaps) / 3
    return Trial(config, "correct", time_ms * (1 if config["MODE"] == "shared" else 1.4))


def distinct(trials: Sequence[Trial]) -> int:
    return len({key_of(trial.config) for trial in trials})


class Device:
    """A pool of builders before one queue of launches, on a simulated clock."""

    def __init__(
        self,
        space: Space,
        run: Callable[[Config], Trial] = measure,
        builders: int = 1,
        depth: int = 0,
        build_s: float = 1.0,
        launch_s: float = 0.003,
    ) -> None:
        self.builders, self.depth = builders, depth
        self._space, self._run, self._build_s, self._launch_s = space, run, build_s, launch_s
        self.submitted: list[Config] = []
        self.builds: dict[tuple[Value, ...], float] = {}
        self.most_in_flight = 0
        self._now = 0.0
        self._pool = [0.0] * builders
        self._queue: list[tuple[float, int, Trial]] = []

    def submit(self, configs: Sequence[Config]) -> None:
        for config in configs:
            build = tuple(config[name] for name in self._space.build_names)
            trial = replace(self._run(config), bench_ms=1000 * self._launch_s)
            if build not in self.builds:
                self.builds[build] = max(self._now, self._pool[0]) + self._build_s
                heapq.heapreplace(self._pool, self.builds[build])
                trial = replace(trial, compile_ms=1000 * self._build_s)
            ready = max(self._now, self.builds[build])
            heapq.heappush(self._queue, (ready, len(self.submitted), trial))
            self.submitted.append(config)
        self.most_in_flight = max(self.most_in_flight, len(self._queue))

    def collect(self) -> list[Trial]:
        done = []
        for _ in range(1 if self.depth else len(self._queue)):
            ready, _, trial = heapq.heappop(self._queue)
            self._now = max(self._now, ready) + self._launch_s
            done.append(trial)
        return done

    def elapsed(self) -> float:
        return self._now
