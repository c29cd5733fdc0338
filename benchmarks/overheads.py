"""What autotune itself costs: imports, lookups, calls, spaces, help, and a trial over ssh.

python -m benchmarks.overheads
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array

import autotune
from autotune.backend.connection import connect
from autotune.db import merge
from autotune.db.format import Coverage
from autotune.diagnose.bench import problem_on
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.spec.space import default_config
from tests.support.specs import checked_entry, sheet, write_spec
from tests.support.sshd import SSHD, Board

LOOKUP = """
import sys, time, json, pyopencl as cl
device = [d for p in cl.get_platforms() for d in p.get_devices()][int(sys.argv[1])]
start = time.perf_counter()
from autotune import lookup
imported = time.perf_counter()
assert lookup("conv3d", device, {"depth": int(sys.argv[3])}, db=sys.argv[2]).match != "default"
print(json.dumps([imported - start, time.perf_counter() - imported]))
"""
SPACE = """
import sys, time, json, resource
from autotune.model.device import Device
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.spec.space import make_space
start = time.perf_counter()
spec = read_spec(sys.argv[1])
rows = len(make_space(Planner(spec, Device()), spec.sizes[0]).rows)
seconds = time.perf_counter() - start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([rows, seconds, int(peak) / 1024]))
"""


def in_process(code, *words, runs=9):
    outputs = [
        subprocess.check_output([sys.executable, "-c", code, *map(str, words)]) for _ in range(runs)
    ]
    return np.median([json.loads(output) for output in outputs], axis=0)


def seconds_of(action, runs):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def lookups(folder, index, device):
    spec = read_spec("conv3d")
    plain = default_config(Planner(spec, device), spec.sizes[0])
    best = plain | {
        "VW": 4,
        "WY": 2,
        "WZ": 8,
        "UNROLL": 1,
        "LOCAL_X": 16,
        "LOCAL_Y": 4,
        "LOCAL_Z": 1,
    }
    others = tuple(best | {"WZ": wz, "LOCAL_X": 32} for wz in (2, 4, 16, 32))
    # An entry that does not vouch for the size would be checked on the device at its first lookup.
    probed = Coverage(dict.fromkeys(spec.size_names, (0, 10000)), (1 << 40,) * len(spec.arrays))
    stored = checked_entry("conv3d", {}, best, baseline=plain, runners_up=others, probed=probed)
    for count in (1, 100, 1000):
        db = folder / f"db{count}"
        entries = [stored._replace(size=spec.size({"depth": 8 + 2 * n})) for n in range(count)]
        for number in range(100):
            owner = device._replace(device_name=f"GPU {number}") if number else device
            merge.save(db, sheet(*entries, device=owner, kernel="conv3d"), None)
        for what, depth in (("exact", 8), ("nearest size", 9)):
            imports, first = in_process(LOOKUP, index, db, depth) * 1e3
            print(
                f"{100 * count} entries over 100 devices, {what}: "
                f"import {imports:.1f} ms, first lookup {first:.1f} ms"
            )


def calls(folder, device):
    queue = cl.CommandQueue(autotune.context(device))
    kernel = autotune.load("conv3d", queue, db=folder)
    volume, weights, out = (cl.array.to_device(queue, np.ones((3, 3, 3), "f")) for _ in range(3))
    kernel(volume=volume, weights=weights, out=out)
    tuned = kernel.tuned
    bare = cl.Kernel(cl.Program(queue.context, tuned.source).build(tuned.options), "conv3d")
    rest = cl.LocalMemory(16), *[np.int32(3)] * 3
    bare.set_scalar_arg_dtypes([None] * 4 + [np.int32] * 3)
    launches = {
        "a bare pyopencl launch": lambda: bare(
            queue, tuned.global_size, None, volume.data, weights.data, out.data, *rest
        ),
        "a repeated call": lambda: kernel(volume=volume, weights=weights, out=out),
    }
    times = {name: [] for name in launches}
    for _ in range(30):
        for name, launch in launches.items():
            times[name].append(seconds_of(launch, 100))
            queue.finish()
    print(
        "; ".join(f"{name} {statistics.median(each) * 1e6:.1f} us" for name, each in times.items())
    )


def spaces(folder):
    for count in (5, 12):
        params = {f"P{at}": list(range(1, 11)) for at in range(count)}
        spec = write_spec(
            folder, params=params, constraints=["P0 * P1 <= P2 * P3 + P4", "P0 + P4 != 7"]
        )
        rows, seconds, megabytes = in_process(SPACE, spec, runs=3)
        print(
            f"10^{count} params by the local sizes: {rows:,.0f} rows in {seconds:.2f} s, "
            f"{megabytes:.0f} MB"
        )


def over_ssh(folder):
    board = Board(folder / "board")
    os.environ["PATH"] = board.path
    board.start()
    spec = read_spec(write_spec(folder, sizes=[{"n": 64}]))
    try:
        for remote in (None, "board"):
            with connect(None, remote, board.python) as connection:
                planner = Planner(spec, connection.device)
                config = default_config(planner, spec.sizes[0])
                with problem_on(connection, planner, spec.sizes[0], config) as problem:
                    seconds = seconds_of(partial(problem.check, config), 300)
            print(
                "a trial's round trip "
                f"{'over loopback ssh' if remote else 'on this machine'}: {seconds * 1e3:.2f} ms"
            )
    finally:
        board.kill()


def main():
    with connect() as connection:
        index, device = connection.index, connection.device
    print(f"{device.device_name}, driver {device.driver_version}")
    helping = [sys.executable, "-m", "autotune", "run", "--help"]
    print(f"--help: {seconds_of(lambda: subprocess.check_output(helping), 15) * 1e3:.0f} ms")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lookups(folder, index, device)
        calls(folder, device)
        spaces(folder)
        if SSHD:
            over_ssh(folder)


if __name__ == "__main__":
    main()
