"""Time a bundled kernel through `load` at sizes, or on a device, that its database lacks.

    python benchmarks/untuned.py gemm m=1..4096,n=1..4096,k=1..4096 --db DIR --tune-each 12
    python benchmarks/untuned.py gemm m=4096,n=4096,k=4096 --db DIR --borrow

Half of the shapes are drawn evenly and half by their logarithms. Each is timed as in kernels.py, beside
its own tuned config, or with --against beside another database. --borrow gives the database's entries
to a device of another name, so that `load` has to check and time them.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from pathlib import Path
from random import Random

import pyopencl as cl
import pyopencl.array
from peers import Runner

import autotune
from autotune.backend.opencl import pocl
from autotune.backend.opencl.discover import described
from autotune.db import merge, store
from autotune.model.plan import INPUTS, OUTPUTS
from autotune.model.trial import show
from autotune.spec.planner import Planner
from autotune.spec.space import default_config
from kernels import milliseconds


def shapes(planner, span, count):
    rng = Random(7)
    while count:
        draw = rng.uniform if count % 2 else lambda a, b: a * (b / a) ** rng.random()
        size = span.high | {n: int(draw(max(a, 1), b + 1)) for n, (a, b) in span.ends.items()}
        if not planner.broken_rule(size, {}):
            count -= 1
            yield size


def arrays(planner, size, queue):
    slots = planner.plan(size, default_config(planner, size)).slots
    # The shape of what a host step finishes follows the config, so the call makes it.
    roles = INPUTS if planner.spec.finish else (*INPUTS, *OUTPUTS)
    return {s.name: cl.array.zeros(queue, s.shape, s.dtype) for s in slots if s.role in roles}


def timed(kernel, arguments):
    """The milliseconds until its first call is enqueued, and those of a later one."""
    start = time.perf_counter()
    kernel(**arguments)
    first = (time.perf_counter() - start) * 1e3
    return first, milliseconds(Runner(lambda: kernel(**arguments), kernel.queue.finish))


def borrow(options, planner, size, queue, scratch):
    for sheet in store.read_all(Path(options.db), planner.device.hardware):
        device = sheet.device._replace(device_name=f"{sheet.device.device_name} sibling")
        merge.save(scratch / "sibling", sheet._replace(device=device))
    os.environ["AUTOTUNE_CACHE"] = str(scratch / "cache")
    arguments = arrays(planner, size, queue)
    for name, db in ("borrowed", scratch / "sibling"), ("own", options.db), ("none", scratch):
        first, later = timed(kernel := autotune.load(options.kernel, queue, db), arguments)
        print(f"{name}: {later:.4g} ms, first call {first / 1e3:.2f} s, match {kernel.match}")


def sizes(options, planner, span, queue, scratch):
    ours = autotune.load(options.kernel, queue, options.db)
    theirs = autotune.load(options.kernel, queue, options.against or scratch)
    ratios, firsts, builds = [], [], set()
    for size in shapes(planner, span, options.count):
        if options.tune_each:
            os.environ["AUTOTUNE_DB"] = os.pathsep.join([str(scratch), options.db])
            autotune.tune(options.kernel, size, device=queue, time=options.tune_each)
        arguments = arrays(planner, size, queue)
        (first, own), (_, other) = timed(ours, arguments), timed(theirs, arguments)
        firsts += [first] * ((build := tuple(ours.tuned.options)) in builds)
        builds.add(build)
        ratios.append(own / other)
        print(f"{show(size)}: {own:.4g} ms, {own / other:.2f}x; {show(ours.config)}", flush=True)
    mean = math.exp(statistics.fmean(map(math.log, ratios)))
    print(f"geometric mean {mean:.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x")
    if firsts:
        print(f"a new size whose config is built: {statistics.median(firsts):.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kernel")
    parser.add_argument("size", help="a range; with --borrow, one size")
    parser.add_argument("--db", required=True)
    parser.add_argument("--device")
    parser.add_argument("--count", type=int, default=30)
    how = parser.add_mutually_exclusive_group(required=True)
    how.add_argument("--tune-each", type=float, metavar="SECONDS")
    how.add_argument("--against", metavar="DIR")
    how.add_argument("--borrow", action="store_true")
    options = parser.parse_args()
    pocl.pin_threads()
    queue = cl.CommandQueue(autotune.context(options.device))
    planner = Planner(autotune.load(options.kernel, queue).spec, described(queue))
    (span,) = planner.spec.ranges_from([dict(p.split("=") for p in options.size.split(","))])
    with tempfile.TemporaryDirectory() as scratch:
        if options.borrow:
            borrow(options, planner, span.high, queue, Path(scratch))
        else:
            sizes(options, planner, span, queue, Path(scratch))


if __name__ == "__main__":
    main()
