"""Kernels that look wrong to a careless check."""

import numpy as np
import pyopencl.array as cl_array
import pytest

import autotune
from tests.support.specs import ARGS, write_quick_spec

pytestmark = pytest.mark.usefixtures("simulator")
Y, X, N = ARGS
START = "int i = get_global_id(0);"
SUM = {"args": [Y | {"role": "inout", "shape": [1], "fill": 0}, X, N], "returns": "x.sum()"}
ADD = """void add_%(space)s(volatile %(space)s float *p, float v) {
    uint old;
    do old = as_uint(*p);
    while (atomic_cmpxchg((volatile %(space)s uint *)p, old, as_uint(as_float(old) + v)) != old);
}
"""
ATOMICS = ADD % {"space": "global"} + ADD % {"space": "local"}


def kernel(body, y="float", x="float", before=""):
    return (
        f"{before}kernel void scale(global {y} *y, global const {x} *x, int n) {{ {START} {body} }}"
    )


IN_TWO_STEPS = """local float part; if (!get_local_id(0)) part = 0;
    %s
    if (i < n) add_local(&part, x[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!get_local_id(0)) add_global(y, part);"""
RIGHT = {
    "global float add": SUM | {"source": kernel("if (i < n) add_global(y, x[i]);", before=ATOMICS)},
    "local float add": SUM
    | {"source": kernel(IN_TWO_STEPS % "barrier(CLK_LOCAL_MEM_FENCE);", before=ATOMICS)},
    "whole tiles": {
        "source": kernel("for (i *= 256; i < 256 * get_global_id(0) + 256; i++) y[i] = 3 * x[i];"),
        "global": ["n / 256"],
        "sizes": [{"n": 1 << 17}],
        "pad": False,
    },
    "near a pole": {
        "source": kernel("if (i < n) y[i] = 1 / fma(3.0f, x[i], x[n - 1 - i]);"),
        "returns": "1 / (3 * x + x[::-1])",
        "sizes": [{"n": 300_000}],
    },
    "a tie, from integers": {
        "source": kernel(
            "if (i < n) y[i] = 0.299f * x[3 * i] + 0.587f * x[3 * i + 1] + 0.114f * x[3 * i + 2];",
            "uchar",
            "uchar",
        ),
        "args": [Y | {"dtype": "uchar"}, X | {"dtype": "uchar", "shape": ["n", 3]}, N],
        "returns": "(x @ [0.299, 0.587, 0.114]).astype('B')",
    },
    "a tie, from floats": {
        "source": kernel("if (i < n) y[i] = x[i] * 9999.9f + 0.3f;", "int"),
        "args": [Y | {"dtype": "int"}, X, N],
        "returns": "(x.astype(float) * 9999.9 + 0.3).astype('i')",
    },
    "a masked border": {
        "source": kernel("if (i && i < n) y[i] = x[i - 1];"),
        "returns": "np.ma.masked_array(np.roll(x, 1), np.arange(len(x)) == 0)",
    },
}


@pytest.mark.parametrize("name", RIGHT)
def test_it_tunes(tmp_path, name):
    keys = {"params": {"LOCAL_X": [32]}, "sizes": [{"n": 4096}]} | RIGHT[name]
    (result,) = autotune.tune(write_quick_spec(tmp_path, **keys))
    assert result.best and not result.failures, result.trials
    assert result.sanitizer.startswith("clean")


OTHER_ORDER = {
    "a phase": ("cos(fma(6.3f, v, w))", "cos(6.3f * v + w)", "np.cos(6.3 * x + x[::-1])"),
    "a product": ("0.125f * (v * w)", "0.125f * v * w", "0.125 * x * x[::-1]"),
}


@pytest.mark.parametrize("name", OTHER_ORDER)
def test_another_order_of_operations_survives_wider_data(tmp_path, name):
    other, plain, returns = OTHER_ORDER[name]
    body = f"""if (i >= n) return; float v = x[i], w = x[n - 1 - i];
        for (volatile int t = 0; t < 1 + 9 * !BAD; t++) y[i] = BAD ? {other} : {plain};"""
    source = kernel(body, before="#pragma OPENCL FP_CONTRACT OFF\n")
    (result,) = autotune.tune(write_quick_spec(tmp_path, source=source, returns=returns))
    assert result.best.config["BAD"] == result.lend["BAD"] == 1 and not result.failures


def test_a_race_beside_a_float_add_is_still_one(tmp_path):
    source = kernel(IN_TWO_STEPS % "", before=ATOMICS)
    (result,) = autotune.tune(
        write_quick_spec(tmp_path, source=source, params={}, local=[32], **SUM)
    )
    assert not result.best and "data race at local memory" in result.trials[0].message


@pytest.mark.parametrize("wrong", ["(x[i] - 1) / 7", "(x[i] - 0.5f) / 7"])
def test_rounding_is_no_excuse_where_the_baseline_is_exact(tmp_path, wrong):
    source = kernel(f"if (i < n) y[i] = BAD ? {wrong} : x[i] / 7;", "int", "int")
    args = [Y | {"dtype": "int"}, X | {"dtype": "int"}, N]
    (result,) = autotune.tune(
        write_quick_spec(tmp_path, source=source, args=args, returns="x // 7")
    )
    assert {t.status for t in result.trials if t.config["BAD"]} == {"correctness"}


def test_a_kernel_that_skips_its_zeros_gets_a_cleared_output(tmp_path, queue):
    spec = write_quick_spec(
        tmp_path, "if (i < n && x[i] > 0) y[i] = triple(x[i]);", returns="3 * x.clip(0)"
    )
    (result,) = autotune.tune(spec)
    assert result.best.config["BAD"] == 1 and "zeros of y unwritten" in result.notes[-1]
    for n in (20011, 200):
        x, y = np.resize(np.float32([1, -1]), n), np.full(n, 7, "f")
        autotune.load(spec, queue)(x=x, y=(on_device := cl_array.to_device(queue, y)))
        assert (on_device.get() == 3 * x.clip(0)).all()
    assert autotune.lookup(spec, queue).cleared == ("y",)
