"""How often the tuner is fooled.

    python -m benchmarks.trust [--device TEXT] [--runs N] [faults] [idle] [clock] [hog]

faults  each of the tests' faulty kernels, whose wrong config is the fastest
idle    a define that does nothing: how often is a gain claimed?
clock   the stand-in driver halves its clock at random: how often is the winner within 5% of the best?
hog     the same, with a process that takes a core, coming and going at random
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import autotune
from autotune.backend.connection import connect
from autotune.diagnose.bench import problem_on
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.spec.space import default_config
from autotune.tuning.winner import timer_for
from tests.support import drivers
from tests.support.faults import FAULTS
from tests.support.specs import RIGHT, TEMPLATE, write_spec

# On a GPU an endless loop may outlive its process, so this one ends after some seconds.
LONG = (
    "for (int j = 0; BAD && !i && j < 30000000 && ((volatile global float *)x)[0] < 2; j++);"
    + RIGHT
)
LADDER = [150, 100, 107, 107, 110, 110, 115, 115, 120, 130, 140, 180, 200, 250]


def tune(spec, device, seed, **options):
    with tempfile.TemporaryDirectory() as db:
        return autotune.tune(spec, device=device, db=db, seed=seed, **options)[0]


def faults(folder, options):
    for name, (body, _, _, keys) in FAULTS.items():
        body = LONG if name == "hangs" and options.kind == "gpu" else body
        keys |= {"params": {"BAD": [0, 1]}, "local": [64], "sizes": [{"n": 1_000_003}]}
        result = tune(write_spec(folder, body, **keys), options.device, 0)
        caught = [
            f"{t.status}: {t.message.splitlines()[0][:90]}" for t in result.trials if t.message
        ]
        print(
            f"{name}: {'FOOLED' if result.best.config['BAD'] else 'right'}; {caught or result.sanitizer}",
            flush=True,
        )


def idle(folder, options):
    spec = write_spec(folder, params={"BAD": [0], "IDLE": list(range(8))}, local=[64])
    claims = sum(tune(spec, options.device, seed).speedup != 1.0 for seed in range(options.runs))
    print(f"idle: a gain was claimed in {claims} of {options.runs} runs", flush=True)


def ladder(folder, device):
    """A spec whose configs do 0%, 7%, 10%... more work than the best, and their times when all is quiet."""
    source = (TEMPLATE % RIGHT).replace("60 * !BAD", "STEP / 1000")
    params = {
        "STEP": [1000 * work + at for at, work in enumerate(LADDER)],
        "ARM_BATCH_MODIFIER": [0],
    }
    spec = read_spec(
        write_spec(folder, source=source, params=params, local=[64], sizes=[{"n": 50_000}])
    )
    with connect(device) as connection:
        planner = Planner(spec, connection.device)
        configs = [
            default_config(planner, spec.sizes[0]) | {"STEP": step} for step in params["STEP"]
        ]
        with problem_on(connection, planner, spec.sizes[0], configs[0]) as problem:
            times = map(statistics.median, timer_for(problem)(configs, 50))
            return spec, dict(zip(params["STEP"], times, strict=True))


def count_good(name, spec, quiet, device, runs, prepare=lambda seed: None):
    good = 0
    for seed in range(runs):
        prepare(seed)
        good += quiet[tune(spec, device, seed).best.config["STEP"]] <= 1.05 * min(quiet.values())
    near = sum(ms <= 1.05 * min(quiet.values()) for ms in quiet.values())
    print(
        f"{name}: within 5% in {good} of {runs} runs ({near} of {len(quiet)} configs are)",
        flush=True,
    )


def clock(folder, options):
    before = dict(os.environ)
    os.environ.update(drivers.build_standin(folder))
    count_good(
        "clock",
        *ladder(folder, None),
        None,
        options.runs,
        lambda seed: os.environ.update(STANDIN_HALVE=str(seed)),
    )
    os.environ.clear()
    os.environ.update(before)


def come_and_go():
    rng = random.Random(0)
    while True:
        end = time.monotonic() + rng.uniform(0.2, 2)
        while time.monotonic() < end:
            pass
        time.sleep(rng.uniform(0.2, 2))


def hog(folder, options):
    spec, quiet = ladder(folder, options.device)
    process = multiprocessing.get_context("spawn").Process(target=come_and_go, daemon=True)
    process.start()
    count_good("hog", spec, quiet, options.device, options.runs)
    process.kill()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["faults", "idle", "clock", "hog"])
    parser.add_argument("--device")
    parser.add_argument("--runs", type=int, default=40)
    options = parser.parse_args()
    with connect(options.device) as connection:
        options.kind = connection.device.kind
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["AUTOTUNE_CACHE"] = folder
            {"faults": faults, "idle": idle, "clock": clock, "hog": hog}[part](
                Path(folder), options
            )


if __name__ == "__main__":
    main()
