"""Capture, run and apply on real programs, and what the layer adds to a launch.

    python benchmarks/capture.py --platform NVIDIA opencv clblast pyopencl launches

OpenCV needs `opencv-python-headless`, and the C programs `libclblast-dev` (or `--built`).
With CUDA installed, OpenCV may need OPENCV_OPENCL_RUNTIME=libOpenCL.so.1 to find the GPU.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from autotune.capture.places import Places
from autotune.tuning.folder import read_manifest

PROGRAMS = Path(__file__).parent / "programs"
AUTOTUNE = sys.executable, "-m", "autotune"
SIDES = {"opencv": 2160, "clblast": 2048, "pyopencl": 4096}


def run(*command, **env):
    words, env = [*map(str, command)], os.environ | env
    done = subprocess.run(words, capture_output=True, text=True, env=env)
    if done.returncode:
        print(f"{' '.join(words)} ended with {done.returncode}:\n{done.stderr[-1500:]}")
    return done


def built(name, options):
    if options.built:
        return options.built / name
    libraries = ["-lclblast"] * ("clblast" in name) + ["-lOpenCL"]
    run("cc", "-O1", PROGRAMS / f"{name}.c", "-o", options.work / name, *libraries)
    return options.work / name


def kernel_times(command, file):
    """By kernel and global size, the time of all its launches in microseconds."""
    run(*AUTOTUNE, "trace", "-o", file, "--", *command)
    times, groups = defaultdict(float), defaultdict(set)
    for event in json.loads(file.read_text())["traceEvents"]:
        if event["ph"] == "X":
            key = event["name"], *event["args"]["global_size"]
            times[key] += event["dur"]
            groups[key].add(str(event["args"]["local_size"]))
    return times, groups


def program(name, options):
    folder, side = options.work / f"{name}-capture", SIDES[name] // options.shrink
    own = [sys.executable, PROGRAMS / f"with_{name}.py"]
    command = [*([built("with_clblast", options)] if name == "clblast" else own), side]
    plain = run(*command).stdout  # fills the program's own cache first
    captured = run(*AUTOTUNE, "capture", "-o", folder, "--check", "--", *command)
    print(f"\n{name}\n{captured.stderr[max(captured.stderr.find('share '), 0) :]}")
    began = time.monotonic()
    limit = ["--time", options.time] if options.time else []
    free = [folder / f"{n}.yaml" for n, each in read_manifest(folder).items() if not each.held]
    if specs := free if options.changeable else [folder]:
        run(*AUTOTUNE, "run", *specs, *limit)
    tuned = run(*AUTOTUNE, "apply", folder).stdout
    print(*re.findall(r"(?m)^.*(?: -> |`apply` changes|in a replay).*", tuned), sep="\n")
    print(f"tuned in {time.monotonic() - began:.0f} s")
    applied = [*AUTOTUNE, "apply", folder, "--", *command]
    print("identical output:", captured.stdout == plain == run(*applied).stdout != "")
    file = options.work / f"{name}.json"
    turns = [[kernel_times(c, file) for c in (command, applied)] for _ in range(options.repeats)]
    (before, own), (_, groups) = turns[0]
    medians = [{k: statistics.median(t[at][0][k] for t in turns) for k in before} for at in (0, 1)]
    for key in (key for key in before if own[key] != groups[key]):
        old, new = (each[key] for each in medians)
        print(f"  in the program, {key}: {old:.0f} us -> {new:.0f} us, {old / new:.2f}x")
    old, new = (sum(each.values()) for each in medians)
    print(f"all kernels in the program: {old:.0f} us -> {new:.0f} us, {old / new:.2f}x")


def launches(options):
    """With a row that gives the launch the local size that it has, so that only the layer counts."""
    command, folder = built("launches", options), options.work / "launches-capture"
    run(*AUTOTUNE, "capture", "-o", folder, "--", command)
    exports = run(*AUTOTUNE, "apply", folder, "--env").stdout
    env = dict(re.findall(r"export (\w+)='?([^'\n]*)", exports))
    (captured,), places = read_manifest(folder).values(), Places(folder)
    places.table.write_text(f"{captured.program} {captured.sites[0].shape} 0 0 64 1 1\n")
    assert "local size" in run(command, **env, AUTOTUNE_APPLY_VERBOSE="1").stderr
    pairs = [[float(run(command, **e).stdout) for e in ({}, env)] for _ in range(options.repeats)]
    plain, layered = map(statistics.median, zip(*pairs, strict=True))
    print(f"\na launch with 8 arguments: {plain:.2f} us, and {layered:.2f} us under apply; {pairs}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", choices=[*SIDES, "launches"])
    parser.add_argument("--platform", default="Portable", help="part of its name")
    parser.add_argument("--shrink", type=int, default=1, help="divides each side")
    parser.add_argument("--time", help="for each `autotune run`")
    parser.add_argument("--changeable", action="store_true", help="tune only what apply may change")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--built", type=Path, help="a folder with the compiled C programs")
    options = parser.parse_args()
    name = options.platform
    with tempfile.TemporaryDirectory() as folder:
        options.work = Path(folder)
        os.environ |= {"PLATFORM": name, "OPENCV_OPENCL_DEVICE": f"{name}::"}
        os.environ |= {"AUTOTUNE_DB": f"{folder}/db", "AUTOTUNE_CACHE": f"{folder}/cache"}
        os.environ.setdefault("PYOPENCL_CTX", name)
        for name in options.programs:
            launches(options) if name == "launches" else program(name, options)


if __name__ == "__main__":
    main()
