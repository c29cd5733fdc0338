"""How much sooner eight replayed devices on one shared study reach 5% of the optimum than one.

    python benchmarks/workers.py RECORDING... [--storage URL] [--workers 8] [--seeds 10]

Each worker is a real search with its own connection to the database, all with the same seed. A
device takes as long as the recording says, or a second a config where it does not say. Time is
simulated: the worker whose device finishes first goes next, and is also charged the real time
that it spends on picking and on the database.
"""

from __future__ import annotations

import argparse
import heapq
import math
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from autotune.model.trial import Trial, key_of
from autotune.search.recording import Recording, read_recording
from autotune.search.replay import Replayer
from autotune.search.study import Budget, Search

TRIALS = 400


class Turns:
    """Lets one thread run at a time, in the order of their simulated clocks."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, threading.Event]] = []

    def book(self, at: float) -> threading.Event:
        turn = threading.Event()
        heapq.heappush(self._waiting, (at, id(turn), turn))
        return turn

    def pass_on(self) -> None:
        if self._waiting:
            heapq.heappop(self._waiting)[2].set()


class Device(Replayer):
    def __init__(self, recording: Recording, turns: Turns) -> None:
        super().__init__(recording)
        self._turns, self._now, self._resumed = turns, 0.0, 0.0

    def resume(self, turn: threading.Event) -> None:
        turn.wait()
        self._resumed = time.perf_counter()

    def collect(self) -> list[Trial]:
        [trial] = super().collect()
        self._now += time.perf_counter() - self._resumed
        self._now += (trial.compile_ms + trial.bench_ms) / 1000 or 1.0
        turn = self._turns.book(self._now)
        self._turns.pass_on()
        self.resume(turn)
        return [trial]

    def elapsed(self) -> float:
        return self._now


def race(recording: Recording, workers: int, seed: int, storage: str | None) -> tuple[float, float]:
    """Seconds until the first config within 5% of the optimum, and the share of repeats."""
    turns, name = Turns(), f"workers-{uuid.uuid4().hex}"
    devices = [Device(recording, turns) for _ in range(workers)]
    budget = Budget("auto", TRIALS, seed=seed)
    searches = [Search(recording.space, d, budget, storage=storage, name=name) for d in devices]
    tried: list[Trial] = []
    ends: list[float] = []
    goal_ms = 1.05 * np.nanmin(recording.measures[:, 0])

    def work(device: Device, search: Search, turn: threading.Event) -> None:
        device.resume(turn)
        try:
            for trial in search.run():
                tried.append(trial)
                if ends or (trial.time_ms or math.inf) <= goal_ms or len(tried) >= 2 * TRIALS:
                    break
            ends.append(device.elapsed())
        finally:
            turns.pass_on()

    with ThreadPoolExecutor(workers) as pool:
        done = pool.map(work, devices, searches, [turns.book(0.0) for _ in devices])
        turns.pass_on()
        list(done)
    return ends[0], 1 - len({key_of(trial.config) for trial in tried}) / len(tried)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recordings", type=Path, nargs="+")
    parser.add_argument("--storage", help="a database URL; by default a temporary SQLite file")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    print(f"{'median seconds':36}{'one':>8}{options.workers:8}{'sooner':>8}{'repeats':>9}")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        storage = options.storage or f"sqlite:///{folder}/study.db"
        for path in options.recordings:
            recording, seeds = read_recording(path), range(options.seeds)
            one = median(race(recording, 1, seed, None)[0] for seed in seeds)
            races = [race(recording, options.workers, seed, storage) for seed in seeds]
            many, repeats = median(s for s, _ in races), max(share for _, share in races)
            ratios.append(one / many)
            print(
                f"{path.name:36}{one:8.1f}{many:8.1f}{one / many:7.1f}x{repeats:9.1%}", flush=True
            )
    print(f"geometric mean: {geometric_mean(ratios):.1f}x sooner")


if __name__ == "__main__":
    main()
