"""Kernels as people write them tune unchanged, and then run through `load`."""

import numpy as np
import pytest

import autotune
from autotune.backend.opencl.discover import all_devices, described
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.verify.inputs import make_inputs, scalars_of
from tests.support.specs import ARGS, write_quick_spec, write_spec

Y, X, N = ARGS
HEAD = "kernel void scale(global float *y, global const float *x, int n)"
PLAIN = "{ int i = get_global_id(0); if (i < n) y[i] = 3 * x[i]; }"
IDIOMS = {
    "local pointer and partial sums": {
        "source": """kernel void scale(global float *y, global const float *x, int n, local float *part) {
            int i = get_global_id(0), l = get_local_id(0);
            part[l] = i < n ? x[i] : 0;
            barrier(CLK_LOCAL_MEM_FENCE);
            if (l) return;
            for (int j = 1; j < get_local_size(0); j++) part[0] += part[j];
            y[get_group_id(0)] = part[0];
        }""",
        "args": [
            Y | {"shape": ["cdiv(n, LOCAL_X)"]},
            X,
            N,
            {"name": "part", "role": "local", "dtype": "float", "shape": ["LOCAL_X"]},
        ],
        "returns": "x.sum()",
        "python": "def finish(y):\n    return y.sum()",
        "finish": "scale.py:finish",
    },
    "several outputs": {
        "source": """kernel void scale(global float *y, global const float *x, int n, global uchar *sign) {
            int i = get_global_id(0); if (i < n) { y[i] = 3 * x[i]; sign[i] = x[i] < 0; } }""",
        "args": [*ARGS, {"name": "sign", "role": "out", "dtype": "uchar", "shape": ["n"]}],
        "returns": "{'y': 3 * x, 'sign': x < 0}",
    },
    "include": {
        "source": (
            f'#include "factor.h"\n#include <factor.h>\n{HEAD} {PLAIN.replace("3", "factor")}'
        ),
        "options": ["-I include"],
    },
    "vector arguments": {
        "source": """kernel void scale(global float3 *y, global const float4 *x, int n, float2 ab) {
            int i = get_global_id(0); if (i < n) y[i] = ab.x * x[i].xyz + ab.y; }""",
        "args": [
            Y | {"dtype": "float3"},
            X | {"dtype": "float4"},
            N,
            {"name": "ab", "dtype": "float2", "value": [3, 1]},
        ],
        "takes": "x, ab",
        "returns": "ab[0] * x[:, :3] + ab[1]",
    },
    "half and double": {
        "source": """#pragma OPENCL EXTENSION cl_khr_fp64 : enable
        kernel void scale(global double *y, global const half *x, int n) {
            int i = get_global_id(0); if (i < n) y[i] = vload_half(i, x) / 3.0; }""",
        "args": [Y | {"dtype": "double"}, X | {"dtype": "half"}, N],
        "returns": "x.astype(float) / 3",
        "sizes": [{"n": 140001}],
    },
    "images and a sampler": {
        "source": """kernel void scale(write_only image2d_t y, read_only image2d_t x, sampler_t near, int n) {
            int2 at = (int2)(get_global_id(0), get_global_id(1));
            if (at.x < n && at.y < 5) write_imagef(y, at, read_imagef(x, near, at + (int2)(1, 0))); }""",
        "args": [
            *(arg | {"image": True, "dtype": "float4", "shape": [5, "n"]} for arg in (Y, X)),
            {"name": "near", "sampler": {"addressing": "clamp_to_edge"}},
            N,
        ],
        "returns": "np.concatenate([x[:, 1:], x[:, -1:]], axis=1)",
        "global": ["n", 5],
    },
    "required size": {
        "source": (
            "#define SEVEN (3 + 4)\n__attribute__((reqd_work_group_size(SEVEN * 3, 1, "
            f"1))) {HEAD} {PLAIN}"
        ),
        "params": None,
        "local size": (21,),
    },
    "required size through a macro": {
        "source": "#define GROUP(x) __attribute__((reqd_work_group_size(x, 1, 1)))\n"
        f"constant int unused = 0; GROUP(35) {HEAD} {PLAIN}",
        "params": None,
        "local size": (35,),
    },
    "required size from a param": {
        "source": f"__attribute__((reqd_work_group_size(WG, 1, 1))) {HEAD} {PLAIN}",
        "params": {"WG": [24]},
        "local size": (24,),
    },
    "own macro for the local size": {
        "source": HEAD
        + PLAIN.replace("get_global_id(0)", "get_group_id(0) * BLOCK_SIZE + get_local_id(0)"),
        "params": {"BLOCK_SIZE": [8, 96]},
        "local": ["BLOCK_SIZE"],
    },
    "words and flags": {
        "source": HEAD
        + "{ INDEX i = get_global_id(0); if (i < n) y[i] = STEP(2.0f, x[i], x[i]); }",
        "params": {
            "STEP": ["fma", "mad"],
            "INDEX": ["unsigned int"],
            "MATH": ["", "-cl-mad-enable"],
            "LOCAL_X": [8],
        },
        "constraints": ["STEP == 'fma' or MATH != ''"],
    },
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(tmp_path, queue, name):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/factor.h").write_text("#pragma once\nconstant float factor = 3;\n")
    keys = {"sizes": [{"n": 1001}], "params": {"LOCAL_X": [8, 24]}} | IDIOMS[name]
    local_size = keys.pop("local size", None)
    spec = read_spec(write_quick_spec(tmp_path, **keys))
    (result,) = autotune.tune(spec, trials=5)
    assert result.best and not result.failures, result.trials
    assert result.lend is not None

    size, planner = {"n": 177}, Planner(spec, result.device)
    tuned = autotune.lookup(spec, queue, size)
    assert tuned.match == "size" and local_size in (None, tuned.local_size)
    slots = tuned.launch.slots
    inputs = make_inputs(
        spec, slots, planner.scope(size, tuned.config), np.random.default_rng(3), {}
    )
    got = autotune.load(spec, queue)(**inputs)
    wanted = spec.reference(inputs | scalars_of(spec, slots), size)
    for output, want in (wanted if isinstance(wanted, dict) else {"y": wanted}).items():
        array = got[output] if isinstance(got, dict) else got
        np.testing.assert_allclose(
            array[:, :3] if "vector" in name else array, want, rtol=1e-4, atol=1e-5
        )


def test_non_uniform_groups_are_tried_only_where_they_exist(tmp_path, device):
    spec = read_spec(write_spec(tmp_path, nonuniform=True, pad=False))
    size, config = {"n": 100}, {"BAD": 0, "LOCAL_X": 32}
    assert "divide" in Planner(spec, device._replace(nonuniform="")).broken_rule(size, config)
    planner = Planner(spec, device._replace(nonuniform="-cl-std=CL2.0"))
    launch = planner.plan(size, config)
    assert not planner.broken_rule(size, config)
    assert (*launch.steps[0][2:4], launch.options[-1]) == (
        (100,),
        (32,),
        "-cl-std=CL2.0",
    )


def test_non_uniform_groups_run(tmp_path):
    able = [device for device in map(described, all_devices()) if device.nonuniform]
    if not able:
        pytest.skip("no device here has non-uniform work groups")
    spec = write_spec(tmp_path, "y[i] = triple(x[i]);", nonuniform=True, pad=False)
    (result,) = autotune.tune(spec, device=able[0], strategy="exhaustive")
    assert any(trial.config["LOCAL_X"] == 32 for trial in result.trials) and not result.failures


def test_source_text_and_arrays_are_enough(queue, simulator):
    source = """kernel void axpy(global float *y, global const float *x, float a, int n) {
        for (int i = get_global_id(0) * STEP, end = min(n, i + STEP); i < end; i++) y[i] += a * x[i]; }"""
    x, y = np.random.default_rng(0).random((2, 5000), np.float32)
    keys = {
        "args": [y, x, 2.5, 5000],
        "reference": lambda y, x, a: y + a * x,
        "global_size": "n / STEP",
    }
    keys |= {"params": {"STEP": [1, 4]}, "pad": True}
    (result,) = autotune.tune(source, trials=4, **keys)
    assert result.size == {"n": 5000} and not result.failures
    assert result.sanitizer.startswith("clean")
    kernel, before = autotune.load(autotune.from_source(source, **keys), queue), y.copy()
    kernel(y=y, x=x, a=2)
    assert kernel.match == "exact"
    np.testing.assert_allclose(y, before + 2 * x, rtol=1e-6)
    with pytest.raises(autotune.AutotuneError, match="astype"):
        autotune.from_source(source, **keys | {"args": [y, x.astype(float), 2.5, 5000]})
