"""Each source is one idiom of the libraries that users run."""

import numpy as np
import pytest

import autotune
from autotune.errors import SpecError
from autotune.spec.read import read_spec
from autotune.spec.scaffold.write import scaffold
from tests.support.specs import cli

SOURCE = """
#ifndef UNROLL
#define UNROLL 2
#endif
typedef float real;
__kernel void shift(__global real *restrict out, __global const real *in, real by, int height, int width) {
    const int x = get_global_id(0) * STEP, y = get_global_id(1);  // COMMENTED
    #pragma unroll UNROLL
    for (int i = x; i < x + STEP; i++)
        if (x < width && i < width && y < height) out[y * width + i] = in[y * width + i] + by * M_PI_F;
}
"""
TENSORS = """
#include "tensor.h"
#if defined(ELEMENT_TYPE) && defined(VEC_SIZE)
kernel void halve(PLANE(src), PLANE(dst)) {
    uint x = get_global_id(0) * VEC_SIZE;
    for (int i = 0; i < VEC_SIZE; i++)
        ((global ELEMENT_TYPE *)AT(dst))[x + i] = ((global ELEMENT_TYPE *)AT(src))[x + i] / 2;
}
#endif
"""
HEADER = """
#define PLANE(n) global uchar *n##_ptr, uint n##_stride_y, uint n##_offset
#define AT(n) (n##_ptr + n##_offset + get_global_id(1) * n##_stride_y)
"""
TILES = """
#define BM 16
#define BN 32
#define TM 4
#define FORMAT_VERSION 3
kernel void fill(global float *c, ulong offset, int m, int n, int ldc) {
    int lane = get_local_id(0), row = get_group_id(0) * BM + lane % (BM / TM) * TM;
    int column = get_group_id(1) * BN + lane / (BM / TM);
    float sums[TM];
    for (int i = 0; i < TM; i++) sums[i] = row + i + FORMAT_VERSION * column;
    for (int i = 0; i < TM; i++) if (row + i < m && column < n) c[offset + column * ldc + row + i] = sums[i];
}
"""
ROWS = """
kernel void sums(global const void *x, global float *y, int ne00, int ne01, ulong nb01, local float *part) {
    global const float *row = (global const float *)((global const char *)x + get_group_id(0) * nb01);
    part[get_local_id(0)] = 0;
    for (int i = get_local_id(0); i < ne00; i += get_local_size(0)) part[get_local_id(0)] += row[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0)) return;
    for (int i = 1; i < get_local_size(0); i++) part[0] += part[i];
    y[get_group_id(0)] = part[0];
}
"""
IMAGES = """
#define EXTENTS const int dim0, const int dim1,
#define GLUE(a, b) a##b
#define CALL(a, b) GLUE(a, b)
typedef struct { float gain; int width; } Look;
typedef struct { float a, b; } Pair;
kernel void tint(EXTENTS image2d_t src, sampler_t how, write_only image2d_t dst, Look look,
                 global const Pair *pairs) {
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= dim0 || y >= dim1) return;
    float4 texel = CALL(read_image, SUFFIX_TYPE)(src, how, (int2)(x, y));
    write_imagef(dst, (int2)(x, y), texel * look.gain + (pairs ? pairs[x % look.width].a : 0));
}
"""
WRAPPED = """R"(
#ifndef WGS
#define WGS 64
#endif
kernel __attribute__((reqd_work_group_size(WGS, 1, 1))) void twice(const int n, global real *y) {
    for (int w = 0; w < WPT; w += 1) y[w * get_global_size(0) + get_global_id(0)] *= 2;
}
)"
"""
SELECTING = """
#define relu_op(x) fmax(x, 0)
#define OP(name) name##_op
#define APPLY(name) OP(name)
#ifdef EDGE_ZERO
#elif defined EDGE_WRAP
#else
#error no edge is chosen
#endif
#if defined(ACT)
kernel void k(global float *y) { y[get_global_id(0)] = APPLY(ACT)(y[get_global_id(0)]); }
#endif
"""


def init(folder, source, *rest, first=()):
    (folder / "k.cl").write_text(source)
    written = scaffold([*first, folder / "k.cl"], *rest)
    spec = read_spec(written.spec)
    values = {arg.name: [part.text for part in arg.value or arg.shape] for arg in spec.args}
    parts = spec.steps[0].global_size, spec.steps[0].local_size or ()
    return spec, values, [[part.text for part in some] for some in parts], " ".join(written.notes)


def runs(spec, **size):
    (result,) = autotune.tune(spec, size, trials=2)
    return result.best and not result.failures


def test_a_fresh_spec_runs_and_then_takes_its_reference(tmp_path):
    (tmp_path / "my.cl").write_text(SOURCE)
    assert "now params: STEP" in cli("init", "my.cl", cwd=tmp_path).stdout
    spec = read_spec(tmp_path / "my.yaml")
    assert spec.params == {"UNROLL": (2, 1, 4, 8), "STEP": (1, 2, 4, 8)} and not spec.reference
    assert [arg.role for arg in spec.args] == ["out", "in", "scalar", "scalar", "scalar"]
    assert [part.text for part in spec.steps[0].global_size] == ["width / STEP", "height"]
    with pytest.raises(SpecError, match="exists already"):
        scaffold([tmp_path / "my.cl"])
    reference = tmp_path / "my.py"
    reference.write_text(
        reference.read_text().replace("    raise", "    return in_ + by * np.pi\n    raise")
    )
    assert read_spec(tmp_path / "my.yaml").reference
    assert runs(tmp_path / "my.yaml", height=50, width=64)


def test_a_kernel_behind_macros_with_byte_pointers(tmp_path):
    (headers := tmp_path / "my headers").mkdir()
    (headers / "tensor.h").write_text(HEADER)
    spec, values, launch, notes = init(tmp_path, TENSORS, None, ["ELEMENT_TYPE=short"], [headers])
    assert [(a.role, a.dtype) for a in spec.arrays] == [("in", "int16"), ("out", "int16")]
    assert (values["dst_stride_y"], values["dst_offset"]) == (["2 * nx"], ["0"])
    assert launch == [["nx / VEC_SIZE", "ny"], []] and "VEC_SIZE" in notes
    assert runs(spec, nx=64, ny=8)


def test_plain_defines_that_are_tiles(tmp_path):
    spec, values, launch, _ = init(tmp_path, TILES)
    assert {name: some[0] for name, some in spec.params.items()} == {"BM": 16, "BN": 32, "TM": 4}
    assert launch[1] == ["BM * BN / TM", "1"] and values["ldc"] == ["m"]
    assert runs(spec, m=64, n=64)


def test_a_group_for_each_row(tmp_path):
    spec, values, launch, _ = init(tmp_path, ROWS)
    assert launch == [["ne01 * GROUP"], ["GROUP"]] and not spec.build_params
    assert (values["nb01"], values["part"]) == (["4 * ne00"], ["GROUP"])


def test_images_samplers_and_structs(tmp_path):
    spec, values, launch, notes = init(tmp_path, IMAGES)
    assert not spec.params and "SUFFIX_TYPE=f" in notes and spec.steps[0].pad
    assert [arg.image or arg.role for arg in spec.args[2:]] == [
        "2d",
        "sampler",
        "2d",
        "scalar",
        "in",
    ]
    assert values["look"] == ["1.5", "dim0"] and launch[0] == ["dim0", "dim1"]
    assert spec.args[-1].struct == np.dtype([("a", "f4"), ("b", "f4")])
    assert "may be NULL" in spec.path.read_text()


def test_several_files_in_raw_strings(tmp_path):
    (first := tmp_path / "common.cl").write_text('R"(\ntypedef float real;\n)"\n')
    spec, _, launch, _ = init(tmp_path, WRAPPED, first=[first])
    assert launch == [["n / WPT"], ["WGS"]] and spec.params["WGS"][0] == 64


def test_the_kernel_must_be_clear(tmp_path):
    two = (
        "kernel void a() {}\n#ifdef B\nkernel void b(global int *y) {}\n#endif\nkernel void c() {}"
    )
    with pytest.raises(SpecError, match="--kernel; use one of: a, c, b"):
        init(tmp_path, two)
    assert init(tmp_path, two, "b")[0].options == ("-DB=1",)


def test_macros_that_select_code(tmp_path):
    spec, _, _, notes = init(tmp_path, SELECTING)
    assert set(spec.options) == {"-DACT=relu", "-DEDGE_ZERO=1"} and "not compile" not in notes


@pytest.mark.parametrize("declare", ["#define T {}4", "typedef {}4 T;"])
def test_a_branch_that_declares_the_type_is_opened(tmp_path, declare):
    wide, single = declare.format("double"), declare.format("float")
    source = f"#ifdef WIDE\n{wide}\n#elif SINGLE\n{single}\n#elif OTHER\n{wide}\n#endif\n"
    spec, _, _, notes = init(
        tmp_path, source + "kernel void k(global T *y) { y[get_global_id(0)] *= 2; }"
    )
    assert spec.options == ("-DSINGLE=1",) and not spec.params and "not compile" not in notes
    assert spec.args[0].dtype == "float32x4"


def test_a_default_with_a_suffix_keeps_its_type(tmp_path):
    source = """#ifndef TILE\n#define TILE 4u\n#endif
    kernel void k(global float *y, uint n) {
        uint i = get_global_id(0) * TILE;
        for (uint j = 0; j < min(TILE, n - i); j++) y[i + j] = 1;
    }"""
    spec, _, launch, _ = init(tmp_path, source)
    assert spec.params == {"TILE_VALUE": (4, 1, 2, 8)} and "TILE_VALUE" in spec.build_params
    assert spec.options == ("-DTILE=(TILE_VALUE+0u)",) and launch[0] == ["n / TILE_VALUE"]


@pytest.mark.parametrize(
    ("integers", "body", "expected"),
    [
        (
            "int ni, int nj, int nk, int ldb",
            "if (i < ni && j < nj) for (int k = 0; k < nk; k++) "
            "c[i * nj + j] += a[i * nk + k] * b[k * ldb + j];",
            {"a": ["ni", "nk"], "b": ["nk", "nj"], "c": ["ni", "nj"], "nk": ["nk"], "ldb": ["nj"]},
        ),
        (
            "int p, int q",
            "int to = i + q * j; c[to] = a[i * p + j] + b[j];",
            {"a": ["q", "p"], "b": ["p"], "c": ["p", "q"]},
        ),
        (
            "int dim, int vecWidth",
            "int row = get_group_id(0) * (get_local_size(0) / vecWidth) + get_local_id(0) / vecWidth; "
            "if (row < dim) c[row] = 1;",
            {"c": ["dim"], "dim": ["dim"], "vecWidth": ["1"]},
        ),
    ],
)
def test_bounds_and_strides_give_the_shapes(tmp_path, integers, body, expected):
    head = f"kernel void k(global float *a, global float *b, global float *c, {integers})"
    source = f"{head} {{ int j = get_global_id(0), i = get_global_id(1); {body} }}"
    values = init(tmp_path, source)[1]
    assert {name: values[name] for name in expected} == expected
