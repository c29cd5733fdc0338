"""What a device can really do, measured with small kernels of our own."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

from autotune.backend.bench.arrays import Plain
from autotune.backend.bench.program import Program
from autotune.backend.bench.runner import Runner
from autotune.backend.bench.stopwatch import Stopwatch
from autotune.backend.driver import Driver
from autotune.errors import DeviceError
from autotune.model.device import Device, Kind
from autotune.model.plan import Plan, Role, Slot, Step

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
_CLOCK_FILES = ("class/kgsl/kgsl-3d0/gpuclk", "class/devfreq/*/cur_freq")


class Ceilings(NamedTuple):
    """Those after the first two are measured only on request."""

    bandwidth_gbs: float
    gflops: float
    build_ms: float = 0.0
    launch_us: float = 0.0
    timer_honest: bool = True
    timer_agreement: float | None = None
    slowdown: float = 1.0
    real_clock_mhz: tuple[float, ...] = ()


def _runner(
    program: Program, name: str, items: int, group: int, arrays: list[Plain], *scalars: Slot
) -> Runner:
    slots = (*(array.slot for array in arrays), *scalars)
    local = (program.group(name, group),) if group else None
    step = Step(name, tuple(slot.name for slot in slots), (items,), local)
    return Runner(program, Plan((), slots, (step,)), arrays)


def prove(driver: Driver, salt: str = "") -> Runner:
    """Raise unless the runtime can build and run the simplest kernel."""
    name, array = f"probe{salt}", Plain(driver, Slot("a", Role.OUT, "int32", (4,)))
    runner = _runner(Program(driver, _PROBE.replace("probe", name), []), name, 4, 0, [array])
    runner.enqueue()
    if array.read().tolist() != [0, 1, 2, 3]:
        raise DeviceError("a trivial kernel gave a wrong result")
    return runner


def real_clock_mhz(device: Device, sysfs: Path = Path("/sys")) -> float | None:
    """The GPU's clock by the operating system, where it tells."""
    for path in (path for pattern in _CLOCK_FILES for path in sorted(sysfs.glob(pattern))):
        # devfreq also lists memory controllers and the like.
        if device.kind == Kind.GPU and re.search("gpu|mali|kgsl", path.parent.name):
            with suppress(OSError, ValueError):
                return int(path.read_text()) / 1e6
    return None


def measure(
    driver: Driver, stopwatch: Stopwatch, full: bool, clock_mhz: Callable[[Device], float | None]
) -> Ceilings:
    """Bandwidth and arithmetic rate; with `full`, also launch and build costs and steadiness."""

    def best_ms(runner: Runner) -> float:
        batch = stopwatch.batch_for(stopwatch.sample(runner))
        return min(stopwatch.sample(runner, batch) for _ in range(5))

    device = driver.device
    cpu, slow = device.kind == Kind.CPU, device.kind == Kind.SIMULATOR
    lanes = max(device.preferred_vector_width, device.native_vector_width, 1)
    options = [f"-DV=float{16 if cpu else 4}", f"-DW=float{lanes if lanes > 1 else ''}"]
    program, enough = Program(driver, _SOURCE, options), 1 << (16 if slow else 28 if cpu else 29)
    room = min(device.max_alloc_size, device.global_mem_size // 16, enough)
    nbytes = 1 << (room.bit_length() - 1)
    arrays = [Plain(driver, Slot(name, Role.OUT, "uint8", (nbytes,))) for name in ("to", "from")]
    driver.fill(arrays[1].memory, np.array([0.3, 0.7, 0.9, 0.5], np.float32), 0, nbytes)
    copying = _runner(program, "copy", nbytes // (64 if cpu else 16), 256, arrays)
    bandwidth = 2 * nbytes / best_ms(copying) / 1e6

    items = min(device.compute_units * (64 if cpu else 64 * 128), nbytes // (4 * lanes))
    for rounds in (4**power for power in range(14)):
        count = Slot("n", Role.SCALAR, "int32", (), rounds)
        busy = _runner(program, "arithmetic", items, 1 if cpu else 128, arrays, count)
        if (time_ms := best_ms(busy)) > 4:
            break
    rates = bandwidth, items * lanes * rounds * _FLOPS_PER_ROUND / time_ms / 1e6
    if not full:
        return Ceilings(*rates)

    times, clocks, start = [], [], perf_counter()
    while perf_counter() - start < _STEADINESS_S:
        times.append(median(stopwatch.sample(busy) for _ in range(3)))
        clocks.append(clock_mhz(device))
    start = perf_counter()
    tiny = prove(driver, os.urandom(8).hex())  # a new name defeats each cache
    return Ceilings(
        *rates,
        build_ms=(perf_counter() - start) * 1e3,
        launch_us=median(stopwatch.round_trip(tiny)[0] for _ in range(50)) * 1e3,
        timer_honest=bool(stopwatch.honest),
        timer_agreement=stopwatch.agreement if stopwatch.agreement >= 0 else None,
        slowdown=float(np.quantile(times, 0.95) / np.quantile(times, 0.05)),
        real_clock_mhz=tuple(sorted(set(filter(None, clocks)))),
    )
