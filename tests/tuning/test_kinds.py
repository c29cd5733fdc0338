"""Each kind of argument, from the spec through tuning to a call."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import autotune
from autotune.backend.connection import connect
from autotune.errors import CallError, SpecError
from autotune.model.failure import Failure
from autotune.spec import dtypes
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.verify.problem import make_problem
from autotune.verify.sample import Data
from autotune.verify.setup import open_setup
from tests.support.specs import write_spec

RNG = np.random.default_rng(0)


def array(name, role, dtype="float32", shape=("n",), **keys):
    return {"name": name, "role": role, "dtype": dtype, "shape": list(shape), **keys}


def scalar(name, value, dtype="int32"):
    return {"name": name, "dtype": dtype, "value": value}


def tuned(folder, wrong=(), **keys):
    """With BAD=1 or more the kernel has a fault, which must be seen in the output that is named."""
    keys = {
        "params": {"BAD": [*range(len(wrong) + 1)], "LOCAL_X": [8]},
        "sizes": [{"n": 100}],
    } | keys
    spec = write_spec(folder, **keys)
    (result,) = autotune.tune(spec, strategy="exhaustive")
    assert result.best and result.best.config["BAD"] == 0 and result.lend, result
    for trial in result.trials:
        if bad := trial.config["BAD"]:
            assert trial.status == "correctness" and wrong[bad - 1] in trial.message, trial
    return spec, result


TYPES = """
kernel void scale(global float2 *z, global uchar *positive, global ushort *halved, global float *sums,
                  global const float2 *w, global const uchar *chosen, global const ushort *coarse,
                  global const float *matrix, float2 turn, ushort gain, int n) {
    int i = get_global_id(0);
    if (i >= n) return;
    z[i] = (float2)(w[i].x * turn.x - w[i].y * turn.y, w[i].x * turn.y + w[i].y * turn.x * (BAD != 1));
    positive[i] = chosen[i] && (w[i].x > 0 || BAD == 2);
    float product = as_float((uint)coarse[i] << 16) * as_float((uint)gain << 16);
    halved[i] = (as_uint(BAD == 3 ? 1.1f * product : product) + 0x8000) >> 16;
    for (int c = 0; c < 3; c++) sums[c * n + i] = matrix[c * n + i] + c;
}"""


def typed(w, chosen, coarse, matrix, turn, gain):
    sums = matrix + np.arange(3, dtype="f")
    return {"z": w * turn, "positive": chosen & (w.real > 0), "halved": coarse * gain, "sums": sums}


def test_complex_bool_bfloat16_and_column_major(tmp_path, queue):
    columns = {"shape": ["n", 3], "order": "F"}
    args = [
        array("z", "out", "complex64"),
        array("positive", "out", "bool"),
        array("halved", "out", "bfloat16"),
        array("sums", "out", **columns),
        array("w", "in", "complex64"),
        array("chosen", "in", "bool"),
        array("coarse", "in", "bfloat16"),
        array("matrix", "in", **columns),
        scalar("turn", [0.6, 0.8], "complex64"),
        scalar("gain", 0.5, "bfloat16"),
        scalar("n", "n"),
    ]
    takes = "w, chosen, coarse, matrix, turn, gain"
    python = "from tests.tuning.test_kinds import typed"
    keys = {"source": TYPES, "args": args, "takes": takes, "returns": f"typed({takes})"}
    spec, _ = tuned(tmp_path, ["z[", "positive[", "halved["], python=python, **keys)

    bits = dtypes.to_bfloat16(RNG.normal(size=37))
    given = {"w": RNG.normal(size=74).view("D").astype("F"), "chosen": RNG.random(37) < 0.5}
    given |= {"coarse": dtypes.from_bfloat16(bits), "matrix": RNG.random((37, 3), "f")}
    kernel, scalars = autotune.load(spec, queue), {"turn": 1j, "gain": 2}
    on_device = given | {"coarse": bits, "matrix": np.asfortranarray(given["matrix"])}
    on_device = {name: cla.to_device(queue, value) for name, value in on_device.items()}
    fetched = {name: value.get() for name, value in kernel(**on_device, **scalars).items()}
    fetched["halved"] = dtypes.from_bfloat16(fetched["halved"])
    for got in kernel(**given, **scalars), fetched:
        for name, want in typed(**given, **scalars).items():
            np.testing.assert_array_equal(got[name], want, name, strict=True)
    assert kernel.match == "size"
    with pytest.raises(CallError, match="matrix is not column-major"):
        kernel(**on_device | {"matrix": cla.to_device(queue, given["matrix"])})
    with pytest.raises(
        CallError, match=r"w has shape .* must have shape \(37,\) and dtype complex64"
    ):
        kernel(**given | {"w": given["w"].astype("D")})


STRUCTS = """
typedef struct { char tag; float3 place; struct { short low, high; } span; } Point;
typedef struct { float gain; int2 offset; char flip; long n; } Params;
kernel void scale(global Point *y, global const Point *x, Params p) {
    int i = get_global_id(0);
    if (i >= p.n) return;
    y[i].tag = x[i].tag + (BAD == 1);
    y[i].place = x[i].place * (p.flip ? -p.gain : p.gain);
    y[i].span.low = x[i].span.low + p.offset.x;
    y[i].span.high = x[i].span.high + (BAD == 2 ? p.offset.x : p.offset.y);
}"""


def moved(x, p):
    y = x.copy()
    y["place"] *= -p.gain if p["flip"] else p.gain
    y["span"]["low"] += np.int16(p.offset[0])
    y["span"]["high"] += np.int16(p.offset[1])
    return y


def test_structs_by_value_and_in_arrays(tmp_path, queue):
    params = scalar("p", {"gain": 2.0, "offset": [1, 2], "n": "n", "flip": False}, "Params")
    keys = {"args": [array("y", "out", "Point"), array("x", "in", "Point"), params]}
    keys |= {"takes": "x, p", "returns": "moved(x, p)", "source": STRUCTS}
    python = "from tests.tuning.test_kinds import moved"
    spec, _ = tuned(tmp_path, ["y.tag[", "y.span.high["], python=python, **keys)

    kernel, layouts = autotune.load(spec, queue), [arg.struct for arg in read_spec(spec).args]
    x, p = np.zeros(11, layouts[1]), np.rec.array(np.zeros(1, layouts[2]))[0]
    x["place"], x["span"]["high"] = RNG.random((11, 3)), np.arange(11)
    p.gain, p.offset, p.n = 2, (1, 2), 11
    assert (kernel(x=x) == moved(x, p)).all() and kernel.tuned.scalars == ("p",)
    p.gain, p.flip = 0.5, True
    assert (kernel(x=x, p={"gain": 0.5, "flip": True}) == moved(x, p)).all()
    assert (kernel(x=cla.to_device(queue, x), p=p).get() == moved(x, p)).all()
    kinds = [("span", [("high", "i2"), ("low", "i2")]), ("place", "f4", 3), ("tag", "i1")]
    packed, out = np.zeros(11, kinds), np.zeros(11, kinds)
    packed["place"], packed["span"]["high"] = x["place"], x["span"]["high"]
    kernel(x=packed, y=out, p=p)
    assert (out == moved(packed, p)).all()
    with pytest.raises(CallError, match=r"p\.n follows from the spec, and must be 11"):
        kernel(x=x, p={"n": 5})
    with pytest.raises(CallError, match="no field 'gian'; did you mean 'gain'"):
        kernel(x=x, p={"gian": 5})
    with pytest.raises(CallError, match="but the kernel's Point is"):
        kernel(x=np.zeros(11, [("tag", "i1"), ("place", "f4", 3)]))


PLACES = """
kernel void scale(global float *y, global const float *again, global const float *x, int skip,
                  global const float *table, global const float *upper, global const float *bias,
                  int chunk, int n) {
    for (int j = 0; j < chunk; j++) {
        int i = (get_global_id(0) - 5) * chunk + j;
        if (i >= n) return;
        y[i + 3] = again[i + 3] + x[skip + i] + table[1] * upper[1] + (bias ? bias[i] : 0);
        if (BAD && i == 0) y[2] = 0;
    }
}"""


def test_null_aliases_offsets_and_a_param_that_is_no_macro(tmp_path, queue):
    args = [
        array("y", "inout", offset=3),
        {"name": "again", "same_as": "y"},
        array("x", "in", offset=7),
        scalar("skip", 7),
        array("table", "in", shape=[512]),
        {"name": "upper", "same_as": "table", "offset": 256},
        {"name": "bias", "value": None},
        scalar("chunk", "chunk"),
        scalar("n", "n"),
    ]
    keys = {"takes": "y, x, table, bias", "returns": "y + x + table[1] * table[257] + (bias or 0)"}
    keys |= {"params": {"BAD": [0, 1], "chunk": [1, 3], "LOCAL_X": [8]}, "args": args}
    keys |= {"global": ["n / chunk"], "global_offset": [5], "source": PLACES}
    spec, result = tuned(tmp_path, ["out of bounds: y[-1]"], **keys)
    assert {t.config["chunk"] for t in result.trials if t.time_ms} == {1, 3}
    looked_up = autotune.lookup(spec, queue)
    assert looked_up.options == ["-DBAD=0"] and looked_up.as_json()["global_offset"] == (5,)

    kernel, host = autotune.load(spec, queue), RNG.random(2000, "f")
    table = host[:512].copy()
    want = host[:40] + host[500:540] + table[1] * table[257]
    y = host[:40].copy()
    with pytest.raises(CallError, match="'again' is the buffer of 'y'"):
        kernel(y=y, again=y.copy(), x=y, table=table)
    kernel(y=y, again=y, x=host[500:540], table=table, bias=None)
    np.testing.assert_allclose(y, want, rtol=1e-6)
    # Views at the spec's own offset, at one where a sub-buffer can start, and at any other.
    for start in (3, 259, 0, 100):
        before = np.roll(host, start)
        whole, tables = cla.to_device(queue, before), cla.to_device(queue, np.roll(host, 256))
        x = whole[start + 500 : start + 540]
        kernel(y=whole[start : start + 40], x=x, table=tables[256:768])
        before[start : start + 40] = want
        np.testing.assert_allclose(whole.get(), before, rtol=1e-6)


def test_names_that_python_reserves(tmp_path, queue):
    source = """kernel void scale(global float *y, global float *in, float self, float wait_for) {
        y[get_global_id(0)] = self * in[get_global_id(0)] + wait_for; }"""
    args = [
        array("y", "out"),
        array("in", "in"),
        scalar("self", 1, "float"),
        scalar("wait_for", 0, "float"),
    ]
    kernel = autotune.load(write_spec(tmp_path, source=source, args=args, pad=False), queue)
    assert kernel(in_=np.ones(2, "f"), self=2, wait_for_=3).tolist() == [5, 5]


def test_bare_buffers(tmp_path, queue):
    kernel, x = autotune.load(write_spec(tmp_path), queue), RNG.random(64, "f")
    source, target = cla.to_device(queue, x), cla.zeros(queue, 64, "f")
    np.testing.assert_array_equal(kernel(x=source.data).get(), 3 * x)
    kernel(x=source.data, y=target.data, n=10).wait()
    np.testing.assert_array_equal(target.get(), 3 * x * (np.arange(64) < 10))
    with pytest.raises(CallError, match="has 256 bytes; at n=65 it must have 260"):
        kernel(x=source.data, n=65)
    with pytest.raises(CallError, match="pass the sizes by name"):
        kernel(y=cla.zeros(queue, 10, "f").data, x=source.data)


IMAGES = """
kernel void scale(write_only image2d_t y, read_only image1d_t line, read_only image1d_buffer_t flat,
                  read_only image1d_array_t lines, read_only image2d_t bytes,
                  read_only image2d_array_t planes, read_only image3d_t cube, int n) {
    int i = get_global_id(0);
    if (i >= n) return;
    float4 sum = read_imagef(line, i) + read_imagef(flat, i) + read_imagef(lines, (int2)(i, 1))
        + read_imagef(bytes, (int2)(i, 1)) + read_imagef(planes, (int4)(i, 1, 2, 0))
        + convert_float4(read_imagei(cube, (int4)(i, 1, 2 - BAD, 0)) % 2 != 0);
    write_imagef(y, (int2)(i, 0), sum / 4);
}"""


def pixels(line, flat, lines, bytes, planes, cube):
    return (line + flat + lines[1] + bytes[1] / 255 + planes[2, 1] - cube[2, 1] % 2)[None] / 4


def test_every_kind_of_image(tmp_path, queue):
    shapes = {"line": ["n"], "flat": ["n"], "lines": [2, "n"], "bytes": [2, "n"]}
    shapes |= {"planes": [3, 2, "n"], "cube": [3, 2, "n"]}
    types = dict.fromkeys(shapes, "float4") | {"bytes": "uchar4", "cube": "short4"}
    args = [array(name, "in", types[name], shape, image=True) for name, shape in shapes.items()]
    args = [array("y", "out", "uchar4", [1, "n"], image="2d"), *args, scalar("n", "n")]
    keys = {"takes": ", ".join(shapes), "returns": f"pixels({', '.join(shapes)})", "args": args}
    python = "from tests.tuning.test_kinds import pixels"
    spec, _ = tuned(tmp_path, ["y["], source=IMAGES, python=python, **keys)
    kinds = [(arg.image, arg.normalized) for arg in read_spec(spec).arrays]
    assert [kind for kind, _ in kinds] == ["2d", "1d", "buffer", "1d_array", "2d", "2d_array", "3d"]
    assert [normalized for _, normalized in kinds] == [1, 0, 0, 0, 1, 0, 0]

    given = {name: RNG.random((*shape[:-1], 9, 4), "f") for name, shape in shapes.items()}
    given |= {n: (given[n] * 200).astype(t) for n, t in (("bytes", "u1"), ("cube", "i2"))}
    want, kernel = np.clip(pixels(**given), 0, 1) * 255, autotune.load(spec, queue)
    assert np.abs(kernel(**given) - want).max() <= 1
    own = cl.image_from_array(queue.context, given["bytes"], 4, norm_int=True)
    assert np.abs(kernel(**given | {"bytes": own}) - want).max() <= 1
    with pytest.raises(CallError, match="bytes must be an image of the kind '2d' with normalised"):
        kernel(**given | {"bytes": cl.image_from_array(queue.context, given["bytes"], 4)})


PADDED = """
kernel void scale(global float *y, global const float *x, float gain, int n) {
    int i = get_global_id(0);
    if (i < n) y[2 * i] = gain * x[i] + (BAD == 1);
    if (i == 5 && BAD == 2) y[1] = 0;
}"""


def test_without_a_reference_the_default_config_stands_in(tmp_path, queue):
    args = [array("y", "out", shape=["n", 2]), array("x", "in"), scalar("gain", 3, "float32")]
    keys = {"source": PADDED, "args": [*args, scalar("n", "n")], "reference": None}
    spec, result = tuned(tmp_path, ["y[0, 0]", "that the default config leaves"], **keys)
    assert any("no reference" in note for note in result.notes)
    assert "the default config leaves 50.0% of y unwritten" in result.notes
    x, kernel = RNG.random(9, "f"), autotune.load(spec, queue)
    assert (kernel(x=x, gain=2)[:, 0] == 2 * x).all() and kernel.match == "size"
    y = np.full((9, 2), 7, "f")
    kernel(x=x, y=y)
    assert (y == np.column_stack([3 * x, np.full(9, 7)])).all()
    with pytest.raises(SpecError, match="writes nothing to y"):
        autotune.tune(write_spec(tmp_path, **keys | {"args": [*args, scalar("n", 0)]}))


def test_the_default_config_stands_in_with_its_own_scalars(tmp_path):
    source = """typedef struct { float gain; int per; } Job;
    kernel void scale(global float *y, global const float *x, Job job, int count) {
        int i = get_global_id(0);
        for (int j = 0; j < job.per && i < count; j++) y[i * job.per + j] = job.gain * x[i * job.per + j];
    }"""
    args = [array("y", "out"), array("x", "in"), scalar("job", {"gain": 3, "per": "PER"}, "Job")]
    keys = {"args": [*args, scalar("count", "n // PER")], "reference": None, "global": ["n / PER"]}
    spec = read_spec(write_spec(tmp_path, source=source, params={"PER": [1, 4]}, **keys))
    with connect() as connection, open_setup(connection, Planner(spec, connection.device)) as setup:
        four = {"PER": 4, "LOCAL_X": 1}
        make_problem(setup, {"n": 8}, four, Data(0)).check(four | {"PER": 1})
        with pytest.raises(Failure, match=r"y\[8\] is nan"):
            make_problem(setup, {"n": 9}, four, Data(0)).check(four)


@pytest.mark.parametrize(
    ("arg", "message"),
    [
        ({"name": "a", "same_as": "z"}, r"\(a\).same_as: is no buffer"),
        ({"name": "a", "same_as": "x", "shape": [1]}, "an alias takes no 'shape'"),
        ({"name": "a", "bytes": 12}, "in hexadecimal and in quotes"),
        (array("a", "in", image="3d"), "this image has 3 axes"),
        (array("a", "in", "double", image=True), "channels of up to 32 bits"),
        (array("a", "in", image=True, normalized=True), "integers of 8 or 16 bits"),
        (array("a", "in", image=True, channels="bgra"), "bgra has 4"),
        (scalar(False, 1), "reads this name as false; put it in quotes"),
        (array("a", "in", order="z"), "order: 'z' is unknown"),
        (array("a", "scratch", fill=1), "filled with 0"),
        (scalar("a", [1, 2, 3], "complex64"), "give 2 value"),
    ],
)
def test_a_slip_is_named(tmp_path, arg, message):
    with pytest.raises(SpecError, match=message):
        read_spec(write_spec(tmp_path, args=[array("y", "out"), array("x", "in"), arg]))


def test_bfloat16_rounds_to_the_nearest_and_ties_to_even():
    bits = np.arange(0x7F80, dtype="u2")
    values = dtypes.from_bfloat16(bits)
    assert (dtypes.to_bfloat16(values) == bits).all()
    halfway = (values[:-1].astype(float) + values[1:]) / 2
    assert (dtypes.to_bfloat16(halfway) == bits[:-1] + bits[:-1] % 2).all()
    assert np.isnan(dtypes.from_bfloat16(dtypes.to_bfloat16([np.nan]))).all()
