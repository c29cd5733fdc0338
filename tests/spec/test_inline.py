import numpy as np
import pyopencl as cl
import pytest

import autotune
from autotune.errors import SpecError

X = np.linspace(1, 2, 64, dtype="f4")
BODY = np.dtype([("mass", "f4"), ("count", "i4")])
KINDS = """
typedef struct { float mass; int count; } Body;
typedef struct { char on; float2 shift; } Look;
kernel void k(global float *y, global const Body *bodies, Look look, global const float *bias,
              global const float2 *waves, float2 turn, global const uchar *mask,
              global const float *matrix, const global float *in, int n) {
    int i = get_global_id(0) - 8;
    float sum = bodies[i].mass * bodies[i].count + look.on * look.shift.y + (bias ? 100 : 0);
    y[i] = sum + waves[i].y * turn.y + mask[i] + matrix[n + i] + in[i];
}
"""
STEPS = """
kernel void square(global float *y, global const float *x) { int i = get_global_id(0); y[i] = x[i] * x[i]; }
kernel void flip(global float *y, global const float *x, int n) {
    int i = get_global_id(0); y[i] = x[n - 1 - i]; }
"""
TWICE = "kernel void k(global float *y, global const float *x) { int i = get_global_id(0); y[i] = 2 * x[i]; }"


def tunes(spec):
    (result,) = autotune.tune(spec, trials=2)
    return result.best and not result.failures


def test_every_kind_of_argument():
    bodies = np.array([(1.5, at) for at in range(64)], BODY)
    matrix = np.asfortranarray(np.stack([X, 3 * X, 5 * X], axis=1))
    rest = [None, (X * 1j).astype("c8"), 2j, X > 1.5, matrix, np.repeat(X, 2)[64:], np.int64(64)]

    def reference(bodies, look, bias, waves, turn, mask, matrix, in_):
        assert bias is None
        total = bodies["mass"] * bodies["count"] + look["on"] * look["shift"][1]
        return total + waves.imag * turn.imag + mask + matrix[:, 1] + in_

    def made(look):
        args = [np.empty_like(X), bodies, look, *rest]
        return autotune.from_source(KINDS, args, reference, 64, global_offset=8, widen=False)

    spec = made({"on": 1, "shift": [0, np.float32(4)]})
    record = np.array((1, (0, 4)), [("on", "i1"), ("shift", "f4", 2)])[()]
    assert made(record).args[2].members == spec.args[2].members and tunes(spec)


def test_one_array_twice_and_no_reference():
    spec = autotune.from_source(TWICE, [X, X], lambda x: 2 * x, 64)
    assert [(arg.role, arg.same_as) for arg in spec.args] == [("alias", "x"), ("inout", "")]
    assert tunes(spec)
    whole = np.ones(512, "f4")
    spec = autotune.from_source(TWICE, [whole[256:], whole], global_size=256)
    assert spec.args[0].offset.text == "256" and not spec.reference and tunes(spec)


def test_steps():
    steps = [
        {"kernel": "square", "args": ["between", "x"], "global": ["n"]},
        {"kernel": "flip", "args": ["y", "between", "n"], "global": [64]},
    ]
    args = {"x": X, "between": np.empty_like(X), "y": np.empty_like(X), "n": 64}
    spec = autotune.from_source(STEPS, args, lambda x: x[::-1] ** 2, steps=steps)
    assert [arg.role for arg in spec.args] == ["in", "scratch", "out", "scalar"] and tunes(spec)
    kernel = autotune.load(spec, cl.CommandQueue(autotune.context()))
    assert np.allclose(kernel(x=X), X[::-1] ** 2)


def test_images():
    source = (
        "kernel void k(write_only image3d_t to, image1d_buffer_t from) "
        "{ write_imagef(to, (int4)0, read_imagef(from, 0)); }"
    )
    spec = autotune.from_source(source, [np.ones((2, 3, 5), "f4"), np.ones((7, 4), "u1")], None, 1)
    found = [(arg.role, arg.image, arg.dtype, arg.normalized) for arg in spec.args]
    assert found == [("out", "3d", "float32", False), ("in", "buffer", "uint8x4", True)]


@pytest.mark.parametrize(
    ("source", "x", "keys", "message"),
    [
        (TWICE, X.astype("f8"), {}, r"args \(x\): is float64.*astype\(np.float32\)"),
        (TWICE.replace("const float", "const int"), np.arange(64), {}, r"args \(x\): is int64"),
        (TWICE, X, {"offset": [8]}, "did you mean 'global_offset'"),
        (TWICE, "text", {}, r"args \(x\): give an array of numbers"),
    ],
)
def test_mistakes(source, x, keys, message):
    with pytest.raises(SpecError, match=message):
        autotune.from_source(source, [np.empty_like(X), x], global_size=64, **keys)
