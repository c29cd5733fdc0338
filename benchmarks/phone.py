"""What a trial costs over adb, beyond what it costs in a local worker on the same driver.

    python benchmarks/phone.py [--device gpu] [--repeats 5] [--local-sizes 64]

The real adb talks to the real adbd over loopback, confined as in the tests; `.ci/adb .venv/adb`
unpacks them. Each search is the same: one build, and local sizes that its worker has not seen, each
checked and timed. Local and relayed searches take turns, and the first pair fills the driver's cache.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

sys.path.insert(0, ROOT := str(Path(__file__).resolve().parents[1]))

from autotune.backend.connection import Pool, connect
from autotune.diagnose.bench import problem_on
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.tuning.evaluator import DeviceEvaluator
from autotune.verify.problem import Problem
from tests.support import confined, phone
from tests.support.specs import write_spec

SIZES = 20_011, 1 << 20, 1 << 24


def ignore(_: object) -> None:
    pass


def search(problem: Problem) -> tuple[float, float]:
    """Milliseconds for each trial, and for the best launch."""
    connection, sizes = problem.setup.connection, problem.planner.spec.params["LOCAL_X"]
    configs = [{"BAD": 1, "LOCAL_X": size} for size in sizes]
    connection.restart(Pool.RUN)
    evaluator = DeviceEvaluator([connection], problem, ignore, ignore, lambda: False)
    for batch in configs[:1], configs[1:4], configs[4:]:  # the first two start the workers
        began, trials = time.perf_counter(), []
        evaluator.submit(batch)
        while len(trials) < len(batch):
            trials += evaluator.collect()
        assert all(trial.time_ms for trial in trials), trials
    return (time.perf_counter() - began) * 1e3 / len(trials), evaluator.best_ms or 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--local-sizes", type=int, default=64)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    options = parser.parse_args()
    if not confined.is_confined():
        os.environ["PYTHONPATH"] = os.pathsep.join([ROOT, os.environ.get("PYTHONPATH", ROOT)])
        os.execv(sys.executable, phone.confining(sys.executable, *sys.argv))
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        os.environ["PATH"] = phone.adb_on_path(folder / "adb")
        remote = phone.Phone(folder / "phone").start().remote
        there = stack.enter_context(connect(options.device, remote))
        here = stack.enter_context(connect(device := there.device))
        sizes = [4 * (at + 1) for at in range(options.local_sizes)][::-1]
        spec = read_spec(write_spec(folder, params={"BAD": [1], "LOCAL_X": sizes}))
        planner, first = Planner(spec, device), {"BAD": 1, "LOCAL_X": sizes[0]}
        print(f"{device.device_name}, {device.driver}: median ms")
        print(f"{'floats':>10}{'launch':>9}{'local':>9}{'adb':>9}{'more':>9}")
        for n in options.sizes:
            with (
                problem_on(here, planner, {"n": n}, first) as ours,
                problem_on(there, planner, {"n": n}, first) as theirs,
            ):
                pairs = [(search(ours), search(theirs)) for _ in range(1 + options.repeats)][1:]
            local, relayed = (median(pair[side][0] for pair in pairs) for side in (0, 1))
            figures = f"{local:9.2f}{relayed:9.2f}{relayed - local:9.2f}"
            print(f"{n:10}{pairs[0][0][1]:9.3f}{figures}", flush=True)


if __name__ == "__main__":
    main()
