"""The bundled kernels and their references, against scipy, at tiny and ragged shapes."""

from functools import cache
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from scipy import ndimage

import autotune
from autotune.backend.bench.program import Program, allocate, bind, check_limits
from autotune.backend.opencl.discover import all_devices, described
from autotune.backend.opencl.pyopencl_driver import PyOpenCL
from autotune.model.device import Device
from autotune.model.plan import INPUTS
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.spec.space import default_config, make_space
from tests.kernels.memory import over_host, skewed

MALI = Device(kind="gpu", max_work_group_size=256, local_mem_size=32768)


def correlate(array, weights):
    return ndimage.correlate(array, weights, mode="constant")


def layer(volume, weights):
    return [[sum(map(correlate, item, filters)) for filters in weights] for item in volume]


ORACLES = {
    "blur": lambda image, weights: correlate(image, np.outer(weights, weights)),
    "conv2d": correlate,
    "conv3d": correlate,
    "conv3d_layer": layer,
    "gemm": lambda a, b: np.einsum("mk,kn", a, b),
    "reduce": np.sum,
    "scan": np.cumsum,
    "transpose": np.transpose,
    "vecadd": np.add,
}


def sizes(names, *rows):
    return [dict(zip(names.split(), row, strict=False)) for row in rows]


# The first of each is ragged, and the second is a multiple of every vector width.
SIZES = {
    "blur": sizes("height width k", (21, 51, 3), (9, 32, 7), (1, 1, 5)),
    "conv2d": sizes("height width k", (43, 101, 3), (9, 32, 7), (3, 5, 15), (1, 1, 1)),
    "conv3d": sizes(
        "depth height width k T",
        (5, 7, 51, 3),
        (9, 5, 32, 5),
        (3, 4, 19, 3, "float16"),
        (4, 3, 16, 3, "float16"),
        (2, 3, 5, 9),
        (1, 1, 1, 1),
    ),
    "conv3d_layer": sizes(
        "batch in_channels out_channels depth height width",
        (2, 5, 3, 2, 3, 19),
        (1, 2, 9, 3, 5, 16),
        (1, 1, 1, 1, 1, 1),
    ),
    "gemm": sizes(
        "m n k T",
        (37, 71, 19),
        (33, 64, 148),
        (7, 70, 9, "float16"),
        (20, 48, 16, "float16"),
        (1, 1, 1),
    ),
    "reduce": sizes("n", (5003,), (4096,), (1,)),
    "scan": sizes("n T", (5003,), (2048, "int32"), (1,)),
    "transpose": sizes("rows columns", (37, 141), (144, 48), (1, 1)),
    "vecadd": sizes("n T", (1001, "int32"), (256,), (1,)),
}

# Code paths that a random config would seldom reach. The rest of each config is random.
CPU_PATHS = {
    "blur": [{"VW": 16, "COLUMNS": 16}],
    "scan": [{"BLOCK": 1024, "of_blocks_LOCAL_X": 1}],
    "conv2d": [{"VW": 16, "UNROLL": 0}, {"VW": 8, "UNROLL": 1, "LOCAL_X": 2, "LOCAL_Y": 2}],
    "conv3d": [{"VW": 16, "UNROLL": 1}],
    "conv3d_layer": [{"VW": 16}],
    "gemm": [{"VW": 16}],
    "reduce": [{"VW": 16, "ITEMS": 4, "LOCAL_X": 3}],
    "transpose": [{"VW": 8}],
    "vecadd": [{"VW": 16, "STREAM": 0}, {"VW": 8, "STREAM": 1}, {"VW": 16, "STREAM": 1}],
}
GPU_PATHS = {
    "blur": [{"VW": 4, "COLUMNS": 4}],
    "scan": [{"BLOCK": 1024, "of_blocks_LOCAL_X": 32}],
    "conv2d": [{"VW": 4, "UNROLL": 0}, {"VW": 2, "WY": 4, "UNROLL": 1, "LOCAL_X": 4, "LOCAL_Y": 2}],
    "conv3d": [{"VW": 4, "UNROLL": 1, "TILE": 0}, {"TILE": 1, "LOCAL_X": 6, "LOCAL_Y": 2}],
    "conv3d_layer": [{"VW": 4, "STAGE": 4, "GROUP": 64}],
    "gemm": [{"TILE_K": 8, "SPLIT": 1}, {"TILE_K": 16, "SPLIT": 1}, {"SPLIT": 8, "WM": 8}],
    "reduce": [{"VW": 4, "ITEMS": 4, "LOCAL_X": 96}],
    "transpose": [{"VW": 1, "TILE": 1}, {"VW": 4, "TILE": 1}],
    "vecadd": [{"VW": 4}],
}

CASES = [
    pytest.param(name, size, id=f"{name}-{'x'.join(map(str, size.values()))}")
    for name, listed in SIZES.items()
    for size in listed
]


def open_queue(kind):
    for device in all_devices():
        if described(device).kind == kind:
            return cl.CommandQueue(cl.Context([device]))
    pytest.skip(f"no OpenCL {kind} here")


cpu_queue = cache(lambda: open_queue("cpu"))


def problem(name, size):
    """The spec, the full size, seeded inputs, and the oracle's answer."""
    spec, rng = read_spec(name), np.random.default_rng(0)
    planner, size = Planner(spec, MALI), spec.size(size)
    slots = planner.plan(size, default_config(planner, size)).slots
    inputs = {
        slot.name: rng.uniform(-4, 4, slot.shape).astype(slot.dtype)
        for slot in slots
        if slot.role in INPUTS
    }
    want = np.asarray(ORACLES[name](*(array.astype(float) for array in inputs.values())))
    return spec, size, slots, inputs, want


def assert_close(got, want, note=""):
    error = 1e-3 if np.asarray(got).dtype == np.float16 else 1e-5
    np.testing.assert_allclose(got, want, atol=error * np.abs(want).max(), err_msg=str(note))


def sampled(planner, size, paths):
    """One random valid config, and one near each path."""
    space = make_space(planner, size)
    rng = np.random.default_rng(sum(value for value in size.values() if isinstance(value, int)))
    for path in [{}, *paths]:
        rows = space.rows
        for name, value in path.items():
            column = space.names.index(name)
            matching = rows[rows[:, column] == _index(space.values[column], value)]
            rows = matching if len(matching) else rows
        yield space.config(rng.choice(rows))


def _index(values, value):
    return values.index(value) if value in values else -1


def run(queue, planner, size, config, inputs, skew=16):
    """Launch by hand, on host memory that is no more aligned than malloc's."""
    spec, plan, driver = planner.spec, planner.plan(size, config), PyOpenCL(queue)
    program = Program(driver, spec.source, plan.options)
    (output,) = (slot for slot in plan.slots if slot.role == "out")
    got = np.full(output.shape, 12345, output.dtype)
    buffers = {
        name: over_host(queue, skewed(array, skew)).data
        for name, array in (inputs | {output.name: got}).items()
    }
    buffers |= {slot.name: allocate(driver, slot) for slot in plan.slots if slot.role == "scratch"}
    for step in plan.steps:
        check_limits(plan, step, program.resources(step.kernel), planner.device)
        bind(driver, kernel := program.kernel(step.kernel), plan, step, buffers)
        driver.launch(kernel, step.global_size, step.local_size)
    driver.read(buffers[output.name], got)
    return spec.finish({output.name: got}, {}) if spec.finish else got


def test_every_bundled_kernel_is_covered():
    specs = (Path(__file__).parents[2] / "configs").glob("*.yaml")
    assert {path.stem for path in specs} == set(SIZES)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *CASES,
        # Several of the blocks that these references work in.
        ("conv2d", {"height": 131, "width": 515, "k": 5}),
        ("conv3d", {"depth": 17, "height": 35, "width": 6, "k": 5}),
    ],
)
def test_reference(name, size):
    spec, size, _, inputs, want = problem(name, size)
    given = {key: a.astype("f") if a.dtype == "float16" else a for key, a in inputs.items()}
    assert_close(spec.reference(given, size), want)


@pytest.mark.parametrize(("name", "size"), CASES)
def test_untuned_kernel_takes_its_size_from_the_arrays(name, size, tmp_path):
    _, _, _, inputs, want = problem(name, size)
    assert_close(autotune.load(name, cpu_queue(), db=tmp_path)(**inputs), want)


@pytest.mark.parametrize(("name", "size"), CASES)
def test_configs_on_a_cpu(name, size):
    spec, size, _, inputs, want = problem(name, size)
    planner = Planner(spec, described(cpu_queue()))
    for config in sampled(planner, size, CPU_PATHS[name]):
        for skew in (0, 16):
            assert_close(run(cpu_queue(), planner, size, config, inputs, skew), want, config)


@pytest.mark.parametrize(("name", "size"), CASES)
def test_configs_of_a_mali_are_clean_on_oclgrind(name, size, monkeypatch, capfd):
    monkeypatch.setenv("OCLGRIND_DATA_RACES", "1")  # read when a context is made
    queue = open_queue("simulator")
    spec, size, _, inputs, want = problem(name, size)
    planner = Planner(spec, MALI)
    for config in [default_config(planner, size), *sampled(planner, size, GPU_PATHS[name])]:
        assert_close(run(queue, planner, size, config, inputs), want, config)
        assert capfd.readouterr().err == "", config
