import pytest
from clang import cindex

from autotune.backend.connection import connect
from autotune.backend.features import lacking
from autotune.backend.logs import shortened
from autotune.errors import SpecError
from autotune.model.device import Device
from autotune.spec.frontend import parse
from autotune.spec.frontend.facts import NoClangError, Question
from autotune.spec.planner import Planner
from autotune.spec.read import make_spec
from autotune.spec.space import default_config
from autotune.tuning.lint import lint

START = "typedef struct { float w; int tag; } R; typedef struct { int tag; float w; } S;\n"
OUT = {"name": "y", "role": "out", "dtype": "float32", "shape": [8]}


def array(dtype, length=8, **keys):
    return {"role": "in", "dtype": dtype, "shape": [length]} | keys


RIGHT = [
    ("global const void *x", array("float64")),
    ("global const uchar *x", array("float32")),
    ("global const float4 *x", array("float32")),
    ("global const float2 *x", array("complex64")),
    ("global const char *x", array("bool")),
    ("global const ushort *x", array("bfloat16")),
    ("global const half *x", array("uint16")),
    ("global const uint *x", array("int32")),
    ("global const R *x", array("float32")),
    ("global const R *x", array("R")),
    ("global const float *x", {"value": None}),
    ("global const float *x", {"same_as": "y"}),
    ("local double *x", array("uint8", role="local")),
    ("R x", {"bytes": "0000803f 02000000"}),
    ("float3 x", {"dtype": "float3", "value": 1}),
    ("sampler_t x", {"sampler": True}),
]
WRONG = [
    ("global const float *x", array("float64"), r"args \(x\): dtype is float64.*write float32"),
    ("global const int *x", array("int64"), r"'int \*x'"),
    ("global const float *x", array("int32"), "dtype is int32"),
    ("global const S *x", array("R"), "write S"),
    ("global const R *x", array("float32", 7), "write R"),
    ("global const float *x", {"dtype": "uint64", "value": 0}, "value: null"),
    ("R x", {"bytes": "0000803f"}, "4 bytes"),
    ("local float *x", array("float32"), "role: local"),
    ("image2d_t x", array("float32"), "image: true"),
    ("image1d_buffer_t x", array("float32", image="1d"), "image: buffer"),
    ("sampler_t x", {"dtype": "int32", "value": 1}, "sampler: true"),
]


@pytest.fixture(scope="module")
def check():
    with connect() as connection:

        def run(source, arg, **keys):
            data = keys or {"kernel": "k", "global": [8]}
            data["args"] = [OUT, {"name": "x", **arg}]
            planner = Planner(
                make_spec(data, "k", "k.yaml", None, START + source), connection.device
            )
            lint(connection, planner, {}, default_config(planner, {}))

        yield run


def kernel(declared, name="k"):
    body = "global const void *p = x; y[0] = *(global const char *)p;" * ("const" in declared)
    return f"kernel void {name}(global float *y, {declared}) {{ {body} }}\n"


def test_what_fits_and_what_does_not(check):
    for declared, arg in RIGHT:
        check(kernel(declared), arg)
    for declared, arg, message in WRONG:
        with pytest.raises(SpecError, match=message):
            check(kernel(declared), arg)
    check("kernel void k(global float *y, global uint *x) { *y = as_float(*x); }", array("float32"))


def test_every_step_is_checked(check):
    steps = [{"kernel": name, "args": ["y", "x"], "global": [8]} for name in "ab"]
    with pytest.raises(SpecError, match=r"steps \(b\): args \(x\).*'float x'"):
        check(
            kernel("int x", "a") + kernel("float x", "b"),
            {"dtype": "int32", "value": 1},
            steps=steps,
        )


def test_the_device_settles_what_its_compiler_may_read_otherwise(check):
    either = "#ifdef %s\n#define T int\n#else\n#define T float\n#endif\n" + kernel("T x")
    check(either % "POCL_DEVICE_ADDRESS_BITS", {"dtype": "int32", "value": 1})
    with pytest.raises(SpecError, match="'float x'"):
        check(either % "__SOME_GPU__", {"dtype": "int32", "value": 1})


def test_what_a_device_lacks_is_named(check):
    device = Device(device_version="OpenCL 1.2", extensions="cl_khr_fp64")
    log = "error: declaring variable of type 'half' is not allowed\nerror: no 'sub_group_all'"
    said = lacking(device, "", [], log)
    assert "fp16" in said and "subgroups" in said and "--device" in said
    assert "OpenCL C 2.0" in lacking(device, "", [], "error: no 'work_group_reduce_add'")
    assert "images" in lacking(device, "image2d_t x", [], "error")
    assert not lacking(device, "", [], "error: 'double' and more")


def test_an_image_must_suit_the_calls_on_it(check):
    floats, whole = "*y = read_imagef(x, 0).x;", "*y = read_imageui(x, 0).x;"

    def run(body, dtype, access="", **keys):
        source = f"kernel void k(global float *y, {access} image1d_t x) {{ {body} }}"
        check(source, array(dtype, image="1d", **keys))

    run(floats, "uint8")
    run(whole, "int32")
    run(f"if (*y) {floats} else {whole}", "uint32")
    run(f"\n#ifdef __SOME_GPU__\n{whole}\n#else\n{floats}\n#endif\n", "uint32")
    with pytest.raises(SpecError, match=r"args \(x\): dtype is int32.*read_imagef"):
        run(floats, "int32")
    with pytest.raises(SpecError, match=r"read_imageui.*normalized: false"):
        run(whole, "uint8", normalized=True)
    with pytest.raises(SpecError, match=r"float32.*write_imagei"):
        run("write_imagei(x, 0, (int4)1);", "float32", "write_only", role="out")


def test_without_libclang_only_the_lint_is_lost(check, monkeypatch):
    def unloadable():
        raise cindex.LibclangError("no such file")

    monkeypatch.setattr(cindex.Index, "create", unloadable)
    parse._index.cache_clear()
    check(kernel("float x"), {"dtype": "int32", "value": 1})
    with pytest.raises(NoClangError, match="needs libclang"):
        parse.parse(Question(""))


def test_a_log_has_each_error_once():
    lines = [f"error: /my cache/tempfile_a1.cl:{at}:2: no type 'T'" for at in range(1, 51)]
    assert shortened("\n".join(lines)) == "error: source:1:2: no type 'T'\n(49 more left out)"
