"""Time the bundled kernels beside their peers, and print a Markdown table.

    python benchmarks/kernels.py --db DIR --tune 20 [--device TEXT] [PATTERN...]

Everything is timed the same way: by the host's clock, over runs started back to back, with the
data already on the device. So a very short kernel's figure includes the cost of launching it.
"""

import argparse
import math
import re
import statistics
import sys
import time
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array
from peers import LIBRARIES, Runner

import autotune
from autotune.backend.connection import connect
from autotune.backend.opencl import pocl
from autotune.backend.opencl.discover import all_devices, described
from autotune.model.plan import INPUTS, OUTPUTS
from autotune.spec.planner import Planner

# Peers that are rates: the time that a row's bytes or arithmetic would take at that rate.
COPY = "copy bandwidth"
CUBLAS_RATE = "cuBLAS's rate"
ROUND = "round shape"  # the throughput of the row that this one is like
FLOAT32 = "float32"  # likewise


class Row(NamedTuple):
    kernel: str
    size: dict[str, Any]
    targets: dict[str, float | None]
    """For each peer, the least ratio of its time to ours."""
    like: "Row | None" = None

    @property
    def title(self) -> str:
        return f"{self.kernel} {','.join(f'{name}={v}' for name, v in self.size.items())}"

    def ragged(self, *extents: int) -> "Row":
        """The same with other values for the last of its large numbers."""
        names = [name for name, value in self.size.items() if isinstance(value, int) and value > 16]
        changes = dict(zip(names[-len(extents) :], extents, strict=True))
        return Row(self.kernel, self.size | changes, {ROUND: 0.8}, self)

    def halved(self) -> "Row":
        return Row(self.kernel, self.size | {"T": "float16"}, {FLOAT32: None}, self)


def conv3d(side, k, targets):
    return Row("conv3d", {"depth": side, "height": side, "width": side, "k": k}, targets)


def conv2d(side, k, targets):
    return Row("conv2d", {"height": side, "width": side, "k": k}, targets)


def gemm(side, targets):
    return Row("gemm", dict.fromkeys("mnk", side), targets)


def layer(channels, side, target):
    size = {"batch": 2, "in_channels": channels, "out_channels": channels}
    size |= dict.fromkeys(("depth", "height", "width"), side)
    return Row("conv3d_layer", size, {"cuDNN": target})


def memory_bound(side, targets):
    n = side * side
    return [
        add := Row("vecadd", {"n": n, "T": "float32"}, targets),
        add.ragged(n - 12345),
        Row("vecadd", {"n": n, "T": "int32"}, targets),
        transpose := Row("transpose", {"rows": side, "columns": side}, targets),
        transpose.ragged(side - 1, side - 189),
        total := Row("reduce", {"n": 2 * n}, targets),
        total.ragged(2 * n - 12345),
    ]


def pipelines(side, targets):
    return [
        blur := Row("blur", {"height": side, "width": side, "k": 7}, targets),
        blur.ragged(side - 1, side - 189),
        Row("blur", {"height": side, "width": side, "k": 15}, targets),
        scan := Row("scan", {"n": side * side, "T": "float32"}, targets),
        scan.ragged(side * side - 12345),
    ]


def gpu_rows():
    return [
        three := conv3d(512, 3, {COPY: 0.85, "CuPy": 6}),
        three.ragged(301, 257, 499),
        three.halved(),
        five := conv3d(512, 5, {CUBLAS_RATE: 0.8, "CuPy": 10}),
        five.ragged(301, 257, 499),
        conv3d(512, 7, {CUBLAS_RATE: 0.8, "CuPy": None}),
        layer(4, 128, 2),
        sixteen := layer(16, 64, 2),
        sixteen.ragged(61, 67, 63),
        layer(64, 32, 0.8),
        gemm(400, {"CLBlast": None, "cuBLAS": None}),
        gemm(1000, {"CLBlast": None, "cuBLAS": None}),
        small := gemm(1024, {"CLBlast": 2, "cuBLAS": None}),
        small.ragged(1001, 1003, 999),
        large := gemm(4096, {"CLBlast": None, "cuBLAS": 0.85}),
        large.halved(),
        *(
            Row("gemm", dict(zip("mnk", skinny, strict=True)), {"cuBLAS": 0.8})
            for skinny in ((1, 4096, 4096), (32, 4096, 4096), (128, 128, 16384))
        ),
        *(images := [conv2d(8192, k, {"CuPy": 2, "cuDNN": 2}) for k in (3, 7, 11, 15)]),
        images[1].ragged(8001, 8195),
        *memory_bound(8192, {COPY: 0.9}),
        *pipelines(8192, {COPY: 0.7}),
    ]


def cpu_rows():
    return [
        three := conv3d(256, 3, {"scipy": 10}),
        three.ragged(301, 257, 499),
        three.halved(),
        conv3d(256, 5, {"scipy": 10}),
        *(images := [conv2d(2048, k, {"scipy": 10}) for k in (3, 7, 15)]),
        images[1].ragged(2001, 2051),
        product := gemm(1024, {"CLBlast": 3, "numpy": None}),
        product.ragged(1001, 1003, 999),
        *memory_bound(4096, {"numpy": 1}),
        *pipelines(4096, {COPY: None}),
    ]


def milliseconds(runner: Runner) -> float:
    """The median over batches of about 20 ms, after a run that builds and warms up."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            runner.start()
        runner.wait()
        return (time.perf_counter() - start) * 1e3 / count

    batch(1)
    once = batch(1)
    count = math.ceil(20 / once)
    return statistics.median(batch(count) for _ in range(3 if once > 200 else 7))


def random(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    values = np.random.default_rng(shape).random(shape, np.float32)
    values -= 0.5
    return (values * 200 if dtype == "int32" else values).astype(dtype, copy=False)


class Bench:
    def __init__(self, queue: cl.CommandQueue, db: str | None) -> None:
        self.queue, self.db = queue, db
        self._rates: dict[str, float] = {}

    @cached_property
    def copy_gbs(self) -> float:
        source = cl.array.to_device(self.queue, random((1 << 27,), "float32"))
        target = cl.array.empty_like(source)
        copy = Runner(
            lambda: cl.enqueue_copy(self.queue, target.data, source.data), self.queue.finish
        )
        return 2 * source.nbytes / milliseconds(copy) / 1e6

    @cached_property
    def cublas_gflops(self) -> float:
        matrices = [random((4096, 4096), "float32")] * 2
        return 2 * 4096**3 / milliseconds(LIBRARIES["cuBLAS"]("gemm", matrices, self.queue)) / 1e6

    def lines(self, row: Row) -> list[list[str]]:
        """The table's cells for one row: a line for each peer."""
        kernel = autotune.load(row.kernel, self.queue, db=self.db)
        tuned = kernel.lookup(row.size)
        slots = tuned.launch.slots
        inputs = {
            slot.name: random(slot.shape, slot.dtype) for slot in slots if slot.role in INPUTS
        }
        arrays = {name: cl.array.to_device(self.queue, array) for name, array in inputs.items()}
        (output,) = (slot for slot in slots if slot.role in OUTPUTS)
        out = cl.array.empty(self.queue, output.shape, output.dtype)
        arguments = arrays | {output.name: out}
        ours = milliseconds(Runner(lambda: kernel(**arguments), self.queue.finish))
        planner = Planner(kernel.spec, described(self.queue))
        gbs, gflops = planner.rates(tuned.size, tuned.config, ours)
        self._rates[row.title] = gflops or gbs
        result = kernel(**arrays) if kernel.spec.finish else out.get()

        def peer_ms(peer: str) -> float:
            if peer == COPY:
                return ours * gbs / self.copy_gbs
            if peer == CUBLAS_RATE:
                return ours * gflops / self.cublas_gflops
            if row.like:
                return ours * self._rates[row.title] / self._rates[row.like.title]
            runner = LIBRARIES[peer](row.kernel, list(inputs.values()), self.queue)
            if not agree(runner.read(runner.start()), result):
                raise ValueError("its result is not ours")
            return milliseconds(runner)

        config = " ".join(f"{name}={value}" for name, value in tuned.config.items())
        rate = f"{gbs:,.0f} GB/s"
        if gflops and gflops > gbs:
            rate += f", {gflops:,.0f} GFLOP/s"
        first = [row.title, config + f" ({tuned.match})" * (tuned.match != "exact"), f"{ours:.4g}"]
        lines = []
        for peer, target in row.targets.items():
            try:
                theirs = peer_ms(peer)
            except Exception as error:  # a peer may be missing, or fail in any way
                cells = [f"not run: {brief(error)}", "", ""]
            else:
                verdict = target and f"{target}: {'met' if theirs / ours >= target else 'missed'}"
                cells = [f"{theirs:.4g}", f"{theirs / ours:.2f}", verdict or ""]
            lines.append([*([""] * 4 if lines else [*first, rate]), peer, *cells])
        return lines


def agree(theirs: np.ndarray, ours: np.ndarray) -> bool:
    theirs, ours = np.ravel(theirs)[::101], np.ravel(ours)[::101]
    return bool(np.abs(theirs - ours).max() <= 1e-3 * np.abs(ours).max())


def brief(error: Exception) -> str:
    return f"{type(error).__name__} {error}".splitlines()[0][:100].replace("|", "/")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "patterns", nargs="*", help="only rows whose title has one of these regexes"
    )
    parser.add_argument("--device", help="an index or part of a name")
    parser.add_argument("--db", help="the tuning database")
    parser.add_argument(
        "--tune",
        nargs="?",
        const=0.0,
        type=float,
        metavar="SECONDS",
        help="first tune each row, for the default time or for this long",
    )
    options = parser.parse_args()
    pocl.pin_threads()

    with connect(options.device) as connection:
        device = connection.device
    pocl.prepare(device)
    handle = next(each for each in all_devices() if described(each).identity == device.identity)
    rows = cpu_rows() if device.kind == "cpu" else gpu_rows()
    chosen = [row for row in rows if re.search("|".join(options.patterns), row.title)]
    rows = [row for row in rows if any(row in (each, each.like) for each in chosen)]

    # All tuning comes first, so that no peer's threads or memory are in its way.
    for row in rows if options.tune is not None else ():
        try:
            (result,) = autotune.tune(
                row.kernel,
                [row.size],
                device=options.device,
                db=options.db,
                time=options.tune or None,
            )
            note = f"{len(result.trials)} trials in {result.seconds:.0f} s, {result.best}"
        except Exception as error:
            note = f"not tuned: {brief(error)}"
        print(f"{row.title}: {note}", file=sys.stderr, flush=True)

    bench = Bench(cl.CommandQueue(cl.Context([handle])), options.db)
    print(
        f"{device.device_name}, driver {device.driver_version}. Ratio: the peer's time over ours."
    )
    print("\n| kernel and size | config | ms | rate | peer | peer's ms | ratio | target |")
    print("|---|---|--:|---|---|--:|--:|---|")
    for row in rows:
        try:
            lines = bench.lines(row)
        except Exception as error:
            lines = [[row.title, f"failed: {brief(error)}", *[""] * 6]]
        for cells in lines:
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
