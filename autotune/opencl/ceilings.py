"""What a device can really do, measured with small kernels of our own."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from autotune.errors import DeviceError
from autotune.opencl.device import Device
from autotune.opencl.program import Program
from autotune.opencl.stopwatch import Stopwatch

_PROBE = "kernel void probe(global int *a) { a[get_global_id(0)] = get_global_id(0); }"
_SOURCE = """
kernel void copy(global V *to, global const V *from) {
    to[get_global_id(0)] = from[get_global_id(0)];
}

// Twelve independent chains hide the latency of a multiply-add on CPUs and GPUs alike.
#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define START(i) W x##i = from[(get_global_id(0) + i) % 64];
#define STEP(i) x##i = x##i * a + b;
#define ADD(i) + x##i
kernel void arithmetic(global W *to, global const W *from, int rounds) {
    W a = from[64], b = from[65];
    EACH(START)
    for (int i = 0; i < rounds; i++) { EACH(STEP) EACH(STEP) EACH(STEP) EACH(STEP) }
    to[get_global_id(0)] = EACH(ADD);
}
"""
_FLOPS_PER_ROUND = 12 * 4 * 2
_STEADINESS_S = 2.0
CLOCK_FILES = ("class/kgsl/kgsl-3d0/gpuclk", "class/devfreq/*/cur_freq")


class _Task:
    in_place = False

    def __init__(
        self, queue: cl.CommandQueue, kernel: cl.Kernel, items: int, group: int | None, *values: Any
    ) -> None:
        self.queue, self._kernel, self._values = queue, kernel, values
        self._sizes = (items,), (group,) if group else None

    def bind(self) -> None:
        for index, value in enumerate(self._values):
            self._kernel.set_arg(index, value)

    def restore(self) -> None:
        """Nothing is changed in place."""

    def enqueue(self) -> cl.Event:
        return cl.enqueue_nd_range_kernel(self.queue, self._kernel, *self._sizes)


def _probe_task(queue: cl.CommandQueue, device: Device, salt: str = "") -> tuple[_Task, cl.Buffer]:
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 16)
    name = f"probe{salt}"
    kernel = Program(queue, device, _PROBE.replace("probe", name), []).kernel(name)
    task = _Task(queue, kernel, 4, None, buffer)
    task.bind()
    task.enqueue().wait()
    return task, buffer


def probe(queue: cl.CommandQueue, device: Device) -> None:
    """Raise unless the runtime can build and run the simplest kernel."""
    cl.enqueue_copy(queue, got := np.zeros(4, np.int32), _probe_task(queue, device)[1])
    if got.tolist() != [0, 1, 2, 3]:
        raise DeviceError("a trivial kernel gave a wrong result")


def real_clock_mhz(device: Device, sysfs: Path = Path("/sys")) -> float | None:
    """The GPU's clock by the operating system, where it tells."""
    for path in (path for pattern in CLOCK_FILES for path in sorted(sysfs.glob(pattern))):
        # devfreq also lists memory controllers and the like.
        if device.kind == "gpu" and any(
            word in path.parent.name for word in ("gpu", "mali", "kgsl")
        ):
            with suppress(OSError, ValueError):
                return int(path.read_text()) / 1e6
    return None


def measure(
    queue: cl.CommandQueue, device: Device, stopwatch: Stopwatch, full: bool
) -> dict[str, Any]:
    """Bandwidth and arithmetic rate; with `full`, also launch and build costs and steadiness."""

    def best_ms(task: _Task) -> float:
        batch = stopwatch.batch_for(stopwatch.sample(task).kernel)
        return min(stopwatch.sample(task, batch).kernel for _ in range(5))

    cpu, slow = device.kind == "cpu", device.kind == "simulator"
    lanes = max(device.preferred_vector_width, queue.device.native_vector_width_float, 1)
    options = [f"-DV=float{16 if cpu else 4}", f"-DW=float{lanes if lanes > 1 else ''}"]
    program = Program(queue, device, _SOURCE, options)
    room = min(
        device.max_alloc_size,
        device.global_mem_size // 16,
        1 << (16 if slow else 28 if cpu else 29),
    )
    nbytes = 1 << (room.bit_length() - 1)
    to, source = (cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes) for _ in range(2))
    cl.enqueue_fill_buffer(queue, source, np.array([0.3, 0.7, 0.9, 0.5], np.float32), 0, nbytes)
    group = program.group("copy", 256)
    copying = _Task(queue, program.kernel("copy"), nbytes // (64 if cpu else 16), group, to, source)
    facts: dict[str, Any] = {"bandwidth_gbs": 2 * nbytes / best_ms(copying) / 1e6}

    group = program.group("arithmetic", 1 if cpu else 128)
    items = min(device.compute_units * (64 if cpu else 64 * 128), nbytes // (4 * lanes))
    kernel, rounds = program.kernel("arithmetic"), 1
    while True:
        task = _Task(queue, kernel, items, group, to, source, np.int32(rounds))
        if (time_ms := best_ms(task)) > 4 or rounds > 1 << 24:
            break
        rounds *= 4
    facts["gflops"] = items * lanes * rounds * _FLOPS_PER_ROUND / time_ms / 1e6
    if not full:
        return facts

    times, clocks, start = [], [], perf_counter()
    while perf_counter() - start < _STEADINESS_S:
        times.append(median(stopwatch.sample(task).kernel for _ in range(3)))
        clocks.append(real_clock_mhz(device))
    start = perf_counter()
    tiny, _ = _probe_task(queue, device, os.urandom(8).hex())  # a new name defeats each cache
    return facts | {
        "build_ms": (perf_counter() - start) * 1e3,
        "launch_us": median(stopwatch.round_trip(tiny).wall for _ in range(50)) * 1e3,
        "timer_honest": stopwatch.honest,
        "timer_agreement": stopwatch.agreement if stopwatch.agreement >= 0 else None,
        "slowdown": float(np.quantile(times, 0.95) / np.quantile(times, 0.05)),
        "real_clock_mhz": sorted(set(filter(None, clocks))),
    }
