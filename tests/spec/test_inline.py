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


USES = {
    "unused": ("y[i] = x[i];", True),
    "bound": ("if (i >= @) return; y[i] = x[i];", True),
    "last": ("int end = @ - 1; y[i] = x[min(i + 1, end)];", True),
    "loop": ("for (int j = 0; j < @; j++) y[i] += x[j];", True),
    "across": ("int at = get_global_id(1) * (size_t)@; y[at + i] = 1;", True),
    "moved": ("global float *p = y + mad24(i, @, 0); *p = 1;", True),
    "helped": ("y[place(i, @)] = 1;", True),
    "hidden": ("\n#if A\nif (i < @)\n#endif\ny[i] = 1;", True),
    "numRows": ("y[i] = x[i] / @;", True),
    "levels": ("y[i] = floor(x[i] * @);", False),
    "shift": ("y[i] = x[(i + @) & 63];", False),
    "limit": ("float v = x[i]; y[i] = v < @ ? v : 0;", False),
    "ramp": ("*(y + i) = *x + i * @;", False),
    "stored": ("vstore2((float2)(i * @), i, y);", False),
    "rounds": ("for (int r = 0; r < @; r++) y[i] += x[i];", False),
    "flag": ("if (@ > 0) y[i] = 1;", False),
    "passed": ("y[place(i, 1)] = scaled(i, @);", False),
    "other": ("\n#if A\ny[i] = @;\n#endif\ny[0] = 1;", False),
}


def test_an_integer_that_equals_a_length_is_a_size_only_by_its_use():
    source = "int place(int r, int by) { return r * by; }\nint scaled(int r, int by) { return r * by; }\n"
    for name, (body, _) in USES.items():
        source += f"kernel void k_{name}(global float *y, global const float *x, int {name}) "
        source += f"{{ int i = get_global_id(0); {body.replace('@', name)} }}\n"
    for name, (_, sure) in USES.items():
        spec = autotune.from_source(source, [X.copy(), X, 64], None, 64, kernel=f"k_{name}")
        assert [*spec.size_names] == [name] * sure, name


def test_a_number_that_is_no_size_keeps_its_value():
    source = TWICE.replace("*x)", "*x, int n, int by)").replace("2 *", "by *")

    def made(**keys):
        return autotune.from_source(source, [X.copy(), X, 64, 64], None, 64, **keys)

    def texts(spec):
        return [(arg.shape or arg.value)[0].text for arg in spec.args]

    assert texts(made()) == ["64"] * 4
    assert texts(made(size_args=["n"])) == ["n", "n", "n", "64"]
    with pytest.raises(SpecError, match="size_args: 'm' is no integer argument"):
        made(size_args=["m"])


def test_a_small_global_size_that_cannot_follow_fixes_the_shapes():
    source = TWICE.replace("*x)", "*x, int n)")
    for grid, names in ((16, []), ("n / 4", ["n"]), (1, ["n"])):
        assert [*autotune.from_source(source, [X.copy(), X, 64], None, grid).size_names] == names


def test_texels_and_rows_of_three():
    source = (
        "float4 get(image2d_t from) { return read_imagef(from, (int2)0); }\n"
        "kernel void k(global float3 *y, image2d_t a, image2d_t b) "
        "{ *y = get(a).xyz + read_imageui(b, (int2)0).x; }"
    )

    def made(lanes, *dtypes):
        images = [np.ones((2, 2), dtype) for dtype in dtypes]
        return autotune.from_source(source, [np.ones((2, lanes), "f4"), *images], None, 1)

    assert [arg.normalized for arg in made(4, "u1", "u1").args[1:]] == [True, False]
    for given, message in [
        ((4, "i4", "u4"), r"\(a\): is int32.*read_imagef"),
        ((4, "f4", "f4"), r"\(b\): is float32.*read_imageui"),
        ((3, "f4", "u4"), r"\(y\): .*float3 takes the room of 4 floats"),
    ]:
        with pytest.raises(SpecError, match=message):
            made(*given)
