"""Evaluations until a config within 5% of the optimum is found, cold and warm, and a pick's cost.

    python benchmarks/evaluations.py FOLDER [--seeds 10] [--all]

FOLDER holds recordings named <kernel>__<device>.csv.gz, and kernel_tuner_baseline.csv with Kernel
Tuner's median evaluations: a row for each space, its set, and a column for each strategy. Each
figure is a median over seeds, a miss counting as 401, and a set's is the geometric mean of those.
A warm start is given the five best configs of each other device's recording of the kernel.
"""

from __future__ import annotations

import argparse
import csv
import random
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from autotune.model.trial import Config
from autotune.search.recording import Recording, read_recording
from autotune.search.replay import Replayer
from autotune.search.study import Budget, Search
from autotune.spec.space import Space

TRIALS = 400


def goal_ms(recording: Recording) -> float:
    """The slowest time within 5% of the optimum."""
    return 1.05 * float(np.nanmin(recording.measures[:, 0]))


def fastest(recording: Recording, count: int) -> list[Config]:
    order = np.argsort(recording.measures[:, 0], kind="stable")[:count]
    return [recording.space.config(row) for row in recording.space.rows[order]]


def evaluations(
    recording: Recording, seed: int, warm_starts: Sequence[Sequence[Config]] = ()
) -> int:
    # No device is known to be the most relevant, so each seed meets them in another order.
    warm_starts = random.Random(seed).sample(warm_starts, len(warm_starts))
    search = Search(
        recording.space,
        Replayer(recording),
        Budget("auto", TRIALS, seed=seed),
        warm_starts=warm_starts,
    )
    goal = goal_ms(recording)
    hits = (count for count, t in enumerate(search.run(), 1) if t.time_ms and t.time_ms <= goal)
    return next(hits, TRIALS + 1)


def pick_ms() -> list[float]:
    """The time from one trial to the next, around the 200th, in a space of a million configs."""
    shape = (4,) * 10
    rows = np.indices(shape, np.uint16).reshape(len(shape), -1).T
    rng = np.random.default_rng(0)
    times = np.exp(rng.normal(size=(10, 4))[np.arange(10), rows].sum(axis=1) / 4)
    names = tuple(f"P{index}" for index in range(10))
    measures = np.column_stack([times, np.zeros((len(rows), 2))])
    recording = Recording(Space(names, ((1, 2, 4, 8),) * 10, rows, names), measures)
    search = Search(recording.space, Replayer(recording), Budget("auto", 220))
    stamps = [time.perf_counter() for _ in search.run()]
    return list(np.diff(stamps)[-40:] * 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--all", action="store_true", help="also the spaces with no baseline")
    options = parser.parse_args()
    with (options.folder / "kernel_tuner_baseline.csv").open() as file:
        peer = {row.pop("space"): row for row in csv.DictReader(file)}
    sets = {name: row.pop("set") for name, row in peer.items()}
    paths = sorted(options.folder.glob("*__*.csv.gz"))
    recordings = {path.name.removesuffix(".csv.gz"): read_recording(path) for path in paths}

    ours: dict[str, dict[str, float]] = {"cold": {}, "warm": {}}
    print(f"{'space':28}{'cold':>8}{'misses':>8}{'warm':>8}{'misses':>8}")
    for name in recordings if options.all else peer:
        warm_starts = [
            fastest(recording, 5)
            for other, recording in recordings.items()
            if other != name and other.split("__")[0] == name.split("__")[0]
        ]
        line = f"{name:28}"
        for start, given in {"cold": [], "warm": warm_starts}.items():
            counts = [evaluations(recordings[name], seed, given) for seed in range(options.seeds)]
            ours[start][name] = median(counts)
            line += f"{median(counts):8.1f}{sum(count > TRIALS for count in counts):8}"
        print(line + ("" if warm_starts else "  (no other device, so warm is cold)"), flush=True)

    for group in dict.fromkeys(sets.values()):
        names = [name for name in peer if sets[name] == group]
        theirs, strategy = min(
            (geometric_mean(float(peer[name][strategy]) for name in names), strategy)
            for strategy in peer[names[0]]
        )
        print(f"{group}: Kernel Tuner's {strategy} {theirs:.1f}")
        for start, medians in ours.items():
            mean = geometric_mean(medians[name] for name in names)
            print(f"  {start} {mean:.1f}, {theirs / mean:.1f}x fewer")
    costs = pick_ms()
    print(
        f"a pick at 200 trials, a million configs: {np.mean(costs):.1f} ms, worst {max(costs):.1f}"
    )


if __name__ == "__main__":
    main()
