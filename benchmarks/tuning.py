"""Tuning speed beside Kernel Tuner: the same kernel and space, each config checked, caches cold.

    python -m benchmarks.tuning [--device TEXT] [rate] [race] [builds]

rate    configs per second of an exhaustive search; the peer gets a random subset
race    seconds until a config within 5% of the optimum has been tried, by rate's times
builds  our rate when every config needs its own build

Each figure is for a whole process, from its start.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

import autotune
from autotune import paths
from autotune.backend.connection import connect
from autotune.diagnose.bench import problem_on
from autotune.model.trial import show
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.tuning.winner import timer_for

SPACES = {
    "gpu": {
        "VW": [1, 2, 4],
        "WY": [1, 2, 4],
        "WZ": [1, 4, 8, 16, 32],
        "LOCAL_X": [32, 2, 4, 6, 8, 12, 16, 24, 48, 64, 96, 128, 192, 256],
        "LOCAL_Y": [4, 1, 2, 3, 6, 8, 12, 16, 24, 32],
    },
    "cpu": {
        "VW": [1, 4, 8, 16],
        "WY": [1, 2, 4],
        "WZ": [1, 4, 16],
        "LOCAL_X": [16, 4, 64],
        "LOCAL_Y": [4, 1, 16],
    },
}


def write_spec(path, params):
    """conv3d with a part of its space. Kernel Tuner has no NULL local size or __local argument."""
    spec = yaml.safe_load(paths.bundled_specs()["conv3d"].read_text())
    for key in ("source", "reference"):
        spec[key] = str(paths.BUNDLE / "configs" / spec[key])
    spec["params"] |= {"WX": [1], "TILE": [0]} | params
    spec["constraints"].append("LOCAL_X > 0")
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    return path


def cold(module, *words, limit=None):
    """The seconds and the output of a process whose caches are all empty."""
    # A run that leaves at its goal has workers that may still be writing to the caches.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        names = (
            "CUDA_CACHE_PATH",
            "POCL_CACHE_DIR",
            "XDG_CACHE_HOME",
            "AUTOTUNE_CACHE",
            "AUTOTUNE_DB",
        )
        env = os.environ | {name: f"{folder}/{name}" for name in names}
        start = time.perf_counter()
        try:
            command = [sys.executable, "-m", module, *map(str, words)]
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            return limit, ""
        if done.returncode:
            sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
        return time.perf_counter() - start, done.stdout


def exhaust(spec, index):
    seconds, output = cold(
        "autotune", "run", spec, "--device", index, "--strategy", "exhaustive", "--json"
    )
    (result,) = json.loads(output)["results"]
    trials = [trial for trial in result["trials"] if trial["status"] != "constraints"]
    builds = sum(trial["compile_ms"] > 0 for trial in trials)
    print(
        f"autotune: {len(trials)} configs, about {builds} builds, in {seconds:.1f} s = "
        f"{len(trials) / seconds:.2f} a second; failures {result['failures']}",
        flush=True,
    )
    return len(trials) / seconds, trials


def near_optimum(spec, index, trials):
    """The configs within 5% of the best, after the leaders are timed again side by side."""
    leaders = sorted((t for t in trials if t["time_ms"]), key=lambda trial: trial["time_ms"])
    configs = [t["config"] for t in leaders if t["time_ms"] < 1.3 * leaders[0]["time_ms"]]
    read = read_spec(spec)
    with (
        connect(index) as connection,
        problem_on(
            connection, Planner(read, connection.device), read.sizes[0], configs[0]
        ) as problem,
    ):
        times = list(map(statistics.median, timer_for(problem)(configs, 15)))
    good = [config for config, ms in zip(configs, times, strict=True) if ms <= 1.05 * min(times)]
    print(
        f"{len(good)} configs are within 5% of {min(times):.4g} ms, {show(configs[times.index(min(times))])}"
    )
    return good


def race(spec, index, goal, options):
    def median_of(name, words, together):
        def once(seed):
            seconds, output = cold(*words, "--goal", goal, "--seed", seed, limit=options.limit)
            return seconds if "reached" in output else options.limit

        with ThreadPoolExecutor(together) as pool:
            times = list(pool.map(once, range(options.seeds)))
        print(
            f"{name}: median {statistics.median(times):.1f} s of {[round(t, 1) for t in times]}",
            flush=True,
        )
        return statistics.median(times)

    ours = median_of("autotune", ("benchmarks.tuning", "--device", index, "--spec", spec), 1)
    peer = ("benchmarks.peer_tuner", spec, index, "--strategy")
    theirs = min(median_of(name, (*peer, name), options.together) for name in options.strategies)
    print(f"time to within 5%: {theirs / ours:.1f}x sooner (a miss counts as {options.limit} s)")


def run_to_goal(options):
    """One of our runs in a race. It leaves as soon as it has tried a good config."""
    good, seen = json.loads(options.goal.read_text()), 0

    def watch(title, step, trials, best_ms, left):
        nonlocal seen
        if any(trial.config in good for trial in trials[seen:]):
            print("reached", flush=True)
            os._exit(0)
        seen = len(trials)

    autotune.tune(options.spec, device=options.device, seed=options.seed, progress=watch)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["rate", "race", "builds"])
    parser.add_argument("--device")
    parser.add_argument(
        "--subset", type=int, default=60, help="how many configs the peer's rate is from"
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--limit", type=float, default=120, help="seconds for one run in the race")
    parser.add_argument(
        "--together", type=int, default=1, help="how many of the peer's runs race at once"
    )
    parser.add_argument("--strategies", nargs="+", default=["adaptive_tabu_greywolf"])
    for hidden, kind in (("--spec", Path), ("--goal", Path), ("--seed", int)):
        parser.add_argument(hidden, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.goal:
        return run_to_goal(options)

    with connect(options.device) as connection:
        index, device = connection.index, connection.device
    print(f"{device.device_name}, driver {device.driver_version}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder, params = Path(name), SPACES[device.kind]
        spec = write_spec(folder / "part.yaml", params)
        if {"rate", "race"} & set(options.parts):
            ours, trials = exhaust(spec, index)
        if "rate" in options.parts:
            seconds, output = cold("benchmarks.peer_tuner", spec, index, "--count", options.subset)
            theirs = int(output.split()[-1]) / seconds
            print(
                f"Kernel Tuner: {output.split()[-1]} configs in {seconds:.1f} s = {theirs:.2f} a second"
            )
            print(f"configs per second: {ours / theirs:.1f}x", flush=True)
        if "race" in options.parts:
            (goal := folder / "goal.json").write_text(json.dumps(near_optimum(spec, index, trials)))
            race(spec, index, goal, options)
        if "builds" in options.parts:
            print("with one local size, so that each config is a build:")
            one = {"WX": [1, 2], "WZ": [1, 2, 4, 8, 16, 32, 64], "LOCAL_X": [32], "LOCAL_Y": [4]}
            exhaust(write_spec(folder / "builds.yaml", one), index)


if __name__ == "__main__":
    main()
