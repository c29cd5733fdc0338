import json
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
import yaml

from autotune.backend.opencl import pocl
from autotune.backend.opencl.discover import described
from autotune.errors import SpecError
from autotune.spec.frontend.facts import Question, dtype_of, from_json
from autotune.spec.frontend.parse import parse
from autotune.spec.read import read_spec

TYPES = """
typedef struct { char c; float3 v; int a[2][3]; union { int i; float f; }; } Inner;
struct __attribute__((packed)) Tight { char c; int i; };
typedef struct { Inner in[2]; float3 rows[2]; half h __attribute__((aligned(64))); } Outer;
#define REAL double2
"""
IDIOMS = """
#define GLUE(a, b) a##b
#define CAT(a, b) GLUE(a, b)
#define TENSOR(n) global uchar *n##_ptr, uint n##_stride
#define EXTENT const int w, const int h,
typedef struct { global uchar *ptr; int stride; } Image;
Image image(global uchar *ptr, int stride) { Image made = {.ptr = ptr, .stride = stride}; return made; }
global uchar *at(const Image *img, int y) { return img->ptr + y * img->stride; }
int lane(void) { return get_local_id(0) * SCALE; }
kernel void CAT(copy_, T)(EXTENT TENSOR(src), TENSOR(dst), global float4 *both, global int *idle) {
    Image a = image(src_ptr, src_stride), b = image(dst_ptr, dst_stride);
    vstore4(vload4(0, (global T *)at(&a, get_global_id(1))), 0, (global T *)at(&b, 0));
    both[0].x += M_PI_F;
}
#if FAST
#define STEP OTHER
#else
#define STEP 1
#endif
kernel __attribute__((reqd_work_group_size(2 * 8, 1, 1)))
void paint(write_only image2d_t to, image1d_buffer_t from, sampler_t s, constant half *k) {
    write_imagef(to, (int2)(STEP), read_imagef(from, 0));
}
kernel void count(global int *n, global int rows[]) { global int *p = rows; *p++ = lane(); atomic_inc(n); }
"""


def test_signatures_and_uses():
    facts = parse(Question(IDIOMS, "-D T=float -DSCALE=2 -cl-nv-verbose"))
    assert not facts.errors and from_json(json.loads(json.dumps(facts, default=sorted))) == facts
    copy, paint, count = facts.kernels.values()
    assert [p.name for p in copy.parameters][:4] == ["w", "h", "src_ptr", "src_stride"]

    def uses(kernel):
        return ["r" * p.reads + "w" * p.writes for p in kernel.parameters if p.space or p.image]

    assert (copy.name, copy.rank, uses(copy)) == ("copy_float", 2, ["r", "w", "rw", ""])
    assert (uses(paint), uses(count)) == (["w", "r", ""], ["rw", "w"])
    assert [p.image or p.kind for p in paint.parameters] == ["2d", "buffer", "sampler", "pointer"]
    assert paint.required_size == (16, 1, 1) and paint.parameters[3][3:6] == (
        "float16",
        "constant",
        True,
    )
    assert [k.sees_group for k in (copy, paint, count)] == [False, True, True]
    names = {"T", "SCALE", "FAST", "OTHER"}
    assert [k.macros & names for k in (copy, paint, count)] == [{"T"}, {"FAST", "OTHER"}, {"SCALE"}]


def test_what_is_unknown():
    source = (
        "kernel void k(global T *y) { y[0] = N; }\nkernel void v(global int *y) { *y = qcom_x(y); }"
    )
    facts = parse(Question(source))
    assert facts.undefined == {"T": "type", "N": "value", "qcom_x": "function"}
    assert (
        facts.errors[0].startswith("source:1:") and facts.kernels["k"].parameters[0].layout is None
    )
    facts = parse(Question(source, "-DT=int -DN=1"))
    assert not facts.errors and [k.sees_group for k in facts.kernels.values()] == [False, True]
    hidden = "kernel void k(global int *y) {\n#ifdef __GPU__\nbarrier(1);\n#endif\n}"
    assert parse(Question(hidden)).kernels["k"].sees_group


def flagged(before, bodies, field):
    """The bodies for whose kernel the field is true."""
    kernels = (f"kernel void k{at}(global int *y) {{ {body} }}" for at, body in enumerate(bodies))
    facts = parse(Question("\n".join([before, *kernels]), "-cl-std=CL2.0"))
    assert not facts.errors and len(facts.kernels) == len(bodies)
    return [b for b, k in zip(bodies, facts.kernels.values(), strict=True) if getattr(k, field)]


def test_every_atomic_may_show_the_order():
    before = "#define NEXT(p) ({ atomic_inc(p); })\nvoid bump(global int *p) { atom_add(p, 1); }"
    ordered = [
        "atomic_sub(y, 2); atomic_max(y, 7);",
        "atomic_dec(y); y[1] = y[0];",
        "y[NEXT(y)] = 1;",
        "bump(y);",
        "y[1] = __sync_fetch_and_or(y, 1);",
        "y[1] = __atomic_exchange_n(y, 1, 0);",
        "y[1] = __opencl_atomic_fetch_add((global atomic_int *)y, 1, 0, 2);",
        "y[1] = atomic_fetch_add((global atomic_int *)y, 1);",
        "\n#ifdef __GPU__\natomic_inc(y);\n#endif\n",
        'printf("x");',
    ]
    free = ["int atom_count = 2; y[get_global_id(0)] = atom_count;"]
    assert flagged(before, ordered + free, "shows_order") == ordered


def test_what_the_linker_supplies_may_tell_the_group():
    before = """
    size_t elsewhere(uint); size_t labelled(uint) __asm__("other"); extern constant int lane;
    inline size_t labelled(uint axis) { return 0; }
    int twin(int a) __attribute__((overloadable)) { return a; }
    int twin(float) __attribute__((overloadable));
    int inner(void) { int hidden(void); return hidden(); }
    int later(int); int later(int a) { return abs(a); } constant int own = 1;
    int a$b(void) { return get_local_id(0); } int über(void) { return a$b(); } int c$d(void);
    """
    calls = "elsewhere(0)", "labelled(0)", "lane", "twin(1.0f)", "inner()", "über()", "c$d()"
    seeing = [
        *(f"*y = {call};" for call in calls),
        '__asm__("");',
        "extern constant int n; *y = n;",
    ]
    blind = ["y[get_global_id(0)] = later(own);"]
    assert flagged(before, seeing + blind, "sees_group") == seeing
    assert flagged(f"#pragma redefine_extname later other\n{before}", blind, "sees_group")


def test_layouts():
    rows = parse(Question("kernel void k(global const uchar (*const x)[6]) {}")).kernels["k"]
    assert rows.parameters[0][2:6] == ("uchar[6]", "uint8", "global", True)
    types = parse(Question(TYPES, types=("Tight", "REAL", "nothing"))).types
    inner, outer, tight = (dtype_of(types[name]) for name in ("Inner", "Outer", "Tight"))
    assert [inner.fields[name][1] for name in "cvaif"] == [0, 16, 32, 56, 56]
    assert (inner["v"].shape, inner["a"].shape, inner.itemsize) == ((3,), (2, 3), 64)
    assert (outer["rows"].shape, outer.fields["h"][1], outer.itemsize) == ((2, 4), 192, 256)
    assert tight.itemsize == 5 and dtype_of(types["REAL"]) == np.dtype(("f8", (2,)))
    assert "nothing" not in types


def test_a_spec_takes_types_from_its_source(tmp_path):
    (tmp_path / "k.cl").write_text(
        TYPES + "typedef struct { float taps[N]; } Taps;\nkernel void k(global Inner *y) {}"
    )

    def spec(dtype, values):
        args = [{"name": "y", "role": "out", "dtype": dtype, "shape": [8]}]
        keys = {
            "source": "k.cl",
            "kernel": "k",
            "global": [8],
            "args": args,
            "params": {"N": values},
        }
        (path := tmp_path / "k.yaml").write_text(yaml.safe_dump(keys))
        return path

    assert read_spec(spec("REAL", [2, 3])).args[0].dtype == "float64x2"
    assert read_spec(spec("Taps", [3])).args[0].struct.itemsize == 12
    with pytest.raises(SpecError, match=r"args \(y\).dtype: the layout of Taps changes with N"):
        read_spec(spec("Taps", [2, 3]))
    with pytest.raises(SpecError, match="the source has no type 'taps'; did you mean 'Taps'"):
        read_spec(spec("taps", [2]))
    script = (
        "import sys; from autotune.spec.read import read_spec\n"
        "print(read_spec(sys.argv[1]).args[0].struct.itemsize, 'clang' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, spec("Inner", [2, 3])], capture_output=True
    )
    assert done.stdout.split() == [b"64", b"False"], done.stderr


def test_random_structs_lie_as_a_real_compiler_lays_them(queue):
    rng, kinds = np.random.default_rng(0), ["char", "short3", "float3", "double", "int2", "uchar16"]
    source, asked = "", []
    for at in range(20):
        names = [f"f{field}" for field in range(rng.integers(1, 5))]
        body = " ".join(f"{rng.choice(kinds)} {n}{rng.choice(['', '[3]'])};" for n in names)
        tag = rng.choice(["struct", "struct", "union", "struct __attribute__((packed))"])
        source += f"typedef {tag} {{ {body} }} S{at};\n"
        asked += [f"sizeof(S{at})", *(f"__builtin_offsetof(S{at}, {name})" for name in names)]
        kinds.append(f"S{at}")
    stores = " ".join(f"y[{at}] = {question};" for at, question in enumerate(asked))
    pocl.prepare(described(queue))
    program = cl.Program(queue.context, f"{source}kernel void k(global long *y) {{ {stores} }}")
    theirs = cl.array.empty(queue, len(asked), np.int64)
    program.build().k(queue, (1,), None, theirs.data)
    layouts = [
        dtype_of(layout) for n, layout in parse(Question(source)).types.items() if " " not in n
    ]
    ours = [n for s in layouts for n in (s.itemsize, *(s.fields[name][1] for name in s.names))]
    assert ours == theirs.get().tolist()
