"""In each kernel BAD=1 is fast, passes an ordinary trial, and is wrong."""

import numpy as np
import pytest

import autotune
from autotune.db import store
from autotune.verify import oclgrind
from tests.support.faults import FAULTS
from tests.support.specs import ARGS, TEMPLATE, write_quick_spec

pytestmark = pytest.mark.usefixtures("simulator")
Y, X, N = ARGS
SLOW = "volatile int drag = 0; for (int t = 0; t < 60 * !BAD; t++) drag++;"


def elementwise(bad, good, returns, c="float", dtype="float32", extra="", **keys):
    source = f"""kernel void scale(global {c} *y, global const {c} *x, int n{extra}) {{
        int i = get_global_id(0); if (i >= n) return;
        {SLOW} {c} v = x[i]; y[i] = BAD ? {bad} : {good};
    }}"""
    args = [
        Y | {"dtype": dtype},
        X | {"dtype": dtype} | keys.pop("x", {}),
        N,
        *keys.pop("more", []),
    ]
    return {"source": source, "returns": returns, "args": args, "local": [32]} | keys


def integer(*parts, **keys):
    return elementwise(*parts, c="int", dtype="int32", **keys)


DIVISOR = {"extra": ", int d", "takes": "x, d", "more": [{"name": "d", "dtype": "int", "value": 4}]}
SHIFT = ("v >> 2", "v / d", "np.trunc(x / d)")
POLYNOMIAL = ("v * (1 - v * v / 6 * (1 - v * v / 20 * (1 - v * v / 42)))", "sin(v)", "np.sin(x)")
SLOPE = DIVISOR | {"extra": ", float d", "more": [{"name": "d", "dtype": "float", "value": 0.01}]}
STALE = """local float seen[33]; int l = get_local_id(0); seen[l + 1] = 0;
    if (!BAD && !l) seen[0] = 0;
    barrier(CLK_LOCAL_MEM_FENCE); if (i < n) y[i] = triple(x[i]) + 1e-30f * seen[l];"""
COUNTING = {
    "source": """kernel void scale(global int *y, global const uchar *x, int n) {
        int all = 0;
        for (volatile int t = 0; t < 1 + 9 * !BAD; t++)
            for (int i = all = 0; i < n; i++) all += x[i] == 0;
        y[0] = BAD ? all & 0x1ffff : all;
    }""",
    "args": [Y | {"dtype": "int", "shape": [1]}, X | {"dtype": "uchar"}, N],
    "returns": "(x == 0).sum()",
    "sizes": [{"n": 200_000}],
    "global": [1],
    "local": [1],
}
FAR_RACE = {
    "source": """kernel void scale(global int *y, global const float *x, int n) {
        int i = get_global_id(0), at = i / 256 % 50; if (i >= n || i % 256) return;
        if (BAD) y[at] += 1; else { for (volatile int t = 0; t < 3000; t++); atomic_inc(y + at); }
    }""",
    "args": [Y | {"role": "inout", "dtype": "int", "shape": [50], "fill": 0}, X, N],
    "returns": "np.bincount(np.arange(len(x))[::256] // 256 % 50, minlength=50)",
    "sizes": [{"n": 25_600}],
    "local": [256],
}
WRONG = {
    "fmax over its output": (elementwise("fmax(y[i], v)", "v", "x"), "held before"),
    "fmin over its output": (elementwise("fmin(y[i], v)", "v", "x"), "held before"),
    "integer max over its output": (integer("max(y[i], v)", "v", "x"), "held before"),
    "no range reduction": (elementwise(*POLYNOMIAL), "give x a 'range'"),
    "zero": (elementwise("v / fabs(v)", "sign(v)", "np.sign(x)"), "with x with zeros"),
    "squares overflow": (elementwise("sqrt(v * v)", "fabs(v)", "abs(x)"), "all magnitudes"),
    "ties": (elementwise("round(v)", "rint(v)", "np.rint(x)"), "many ties"),
    "negative integers": (integer("v >> 2", "v / 4", "np.trunc(x / 4)"), "either sign"),
    "16 bits": (integer("(short)v", "v", "x"), "whole range"),
    "high bytes": (
        elementwise("(char)v / 2", "v / 2", "x // 2", c="uchar", dtype="uint8"),
        "whole range",
    ),
    "another scalar": (integer(*SHIFT, x={"range": [0, 99]}, **DIVISOR), "give d a 'range'"),
    "the end of a range": (integer("v % 99999999", "v", "x", x={"range": [0, 10**8]}), "ends"),
    "ties in a range": (
        elementwise("round(v)", "rint(v)", "np.rint(x)", x={"range": [0, 255]}),
        "ties",
    ),
    "next to a power of two": (
        integer(
            "ilogb((float)max(v, 1))", "31 - clz(max(v, 1))", "np.frexp(x.clip(1) * 1.0)[1] - 1"
        ),
        "give x a 'range', such as [1, 101]",
    ),
    "a scalar beyond a byte": (integer("v / (char)d", "v / d", SHIFT[2], **DIVISOR), "with d=200"),
    "a slope over one": (
        elementwise("fmax(v, d * v)", "v > 0 ? v : d * v", "np.where(x > 0, x, d * x)", **SLOPE),
        "with d=2.5",
    ),
    "a narrow counter": (COUNTING, "with x of one value at n=200000"),
    "local memory that it has not written": (
        {"source": TEMPLATE % STALE, "local": [32]},
        "local memory held before",
    ),
    "a race between far groups": (FAR_RACE, "data race"),
}


def tune(tmp_path, **keys):
    keys = {"params": {"BAD": [0, 1]}} | keys
    (result,) = autotune.tune(write_quick_spec(tmp_path, **keys), strategy="exhaustive")
    return result


@pytest.mark.parametrize("name", WRONG)
def test_it_never_wins(tmp_path, name):
    keys, message = WRONG[name]
    result = tune(tmp_path, **keys)
    assert result.best.config == result.lend == {"BAD": 0}
    assert message in result.trials[1].message


@pytest.mark.parametrize("narrowed", [{"range": [-1, 1]}, {"file": "x.npy"}, {}])
def test_wider_data_never_goes_against_the_spec(tmp_path, narrowed):
    np.save(tmp_path / "x.npy", np.linspace(-1, 1, 20011))
    python = "def inputs(n, rng):\n    return {'x': rng.uniform(-1, 1, n)}"
    keys = {} if narrowed else {"inputs": "scale.py:inputs", "python": python}
    assert tune(tmp_path, **elementwise(*POLYNOMIAL, x=narrowed, **keys)).best.config["BAD"] == 1


@pytest.mark.parametrize("widen", [True, False])
def test_example_arrays_are_widened_unless_told_not_to(widen):
    x, source = np.linspace(-1, 1, 20011, dtype="f"), elementwise(*POLYNOMIAL)["source"]
    keys = {"params": {"BAD": [0, 1]}, "local": [32], "pad": True, "widen": widen}
    (result,) = autotune.tune(
        source, args=[x, x, x.size], reference=lambda x: np.sin(x), global_size="n", **keys
    )
    assert result.best.config["BAD"] == (not widen)
    assert ("pass widen=False" in result.trials[1].message) == widen


def test_example_integers_are_widened_too():
    x, source = np.arange(20011, dtype="i"), integer("v >> 2", "v / 4", "")["source"]
    keys = {"params": {"BAD": [0, 1]}, "local": [32], "pad": True, "global_size": "n"}
    (result,) = autotune.tune(
        source, args=[x, x, x.size], reference=lambda x: np.trunc(x / 4), **keys
    )
    assert result.best.config["BAD"] == 0 and "either sign" in result.trials[1].message


def test_wider_data_counts_only_where_the_baseline_is_right(tmp_path):
    result = tune(tmp_path, **elementwise(POLYNOMIAL[0], POLYNOMIAL[0], "np.sin(x)"))
    assert result.best.config["BAD"] == 1
    assert "the baseline is wrong with x up to 10" in result.notes[0]


def test_a_scalar_that_the_default_gets_wrong_is_not_vouched_for(tmp_path, db):
    keys = elementwise("0", "fabs(d) * v", "d * x", params={"BAD": [0]}, **SLOPE)
    assert "the baseline is wrong with d=-0.01" in tune(tmp_path, **keys).notes[0]
    assert store.read_all(db)[0].entries[0].scalars == ()


def test_a_range_of_one_integer_is_pointed_out(tmp_path):
    assert (
        "x is 0 all over" in tune(tmp_path, **integer("0", "v", "x", x={"range": [0, 1]})).notes[0]
    )


def test_a_scalar_s_range_is_kept_to(tmp_path, queue):
    more = [DIVISOR["more"][0] | {"range": [4, 5]}]
    result = tune(tmp_path, **integer(*SHIFT, x={"range": [0, 99]}, **DIVISOR | {"more": more}))
    assert result.best.config["BAD"] == 1
    kernel, x = autotune.load(tmp_path / "scale.yaml", queue), np.full(20011, 12, "i")
    assert (kernel(x=x, d=4) == 3).all()
    with pytest.raises(autotune.AutotuneError, match="outside its range"):
        kernel(x=x, d=3)


def test_a_scalar_that_the_reference_ignores_gets_the_default_config(tmp_path, queue):
    keys = integer("v >> 2", "v / d", "x // 4", x={"range": [0, 99]}, **DIVISOR | {"takes": "x"})
    assert tune(tmp_path, **keys).best.config["BAD"] == 1
    kernel, x = autotune.load(tmp_path / "scale.yaml", queue), np.full(20011, 12, "i")
    assert [(kernel(x=x, d=d)[0], kernel.match) for d in (4, 3, 4)] == [
        (3, "exact"),
        (4, "default"),
        (3, "exact"),
    ]


@pytest.mark.parametrize(
    ("fields", "dtype", "bad"),
    [
        ("float w; int tag;", "[('w', 'f4'), ('tag', 'i4')]", "0"),
        ("float w; float tag;", "[('w', 'f4'), ('tag', 'f4')]", "i / 2"),
        ("float w; uchar tag;", "np.dtype([('w', 'f4'), ('tag', 'u1')], align=True)", "i"),
    ],
)
def test_structs_are_compared_field_by_field(tmp_path, fields, dtype, bad):
    source = f"""typedef struct {{ {fields} }} Record;
    kernel void scale(global Record *y, global const float *x, int n) {{
        int i = get_global_id(0);
        if (i < n) {{ y[i].w = 1e9f * x[i]; y[i].tag = BAD ? {bad} : i + 1; }}
    }}"""
    python = f"""def records(x):
    r = np.zeros(len(x), {dtype})
    r['w'], r['tag'] = np.float32(1e9) * x, np.arange(1, len(x) + 1)
    return r"""
    keys = {"args": [Y | {"shape": ["n", 2]}, X, N], "local": [32], "params": {"BAD": [1, 0]}}
    result = tune(tmp_path, source=source, python=python, returns="records(x)", **keys)
    assert result.best.config["BAD"] == 0 and "y.tag[" in result.trials[0].message


RACE = FAULTS["race"][0]
HIDING_PLACES = {
    "a file": {"args": [Y, X | {"file": "x.npy"}, N], "sizes": [{"n": 100_000}]},
    "a large constant buffer": {
        "source": (TEMPLATE % RACE).replace("int n)", "int n, constant float *table)"),
        "args": [*ARGS, {"name": "table", "role": "in", "dtype": "float", "shape": [30_000]}],
    },
    "no size to shrink": {
        "args": [Y | {"shape": [1 << 22]}, X | {"shape": [1 << 22]}, N | {"value": 1 << 22}],
        "global": [1 << 22],
        "sizes": None,
    },
    "a driver's option": {"options": ["-cl-kernel-arg-info"]},
}


@pytest.mark.parametrize("name", HIDING_PLACES)
def test_oclgrind_always_runs(tmp_path, name):
    np.save(tmp_path / "x.npy", np.ones(100_000))
    result = tune(tmp_path, **{"body": RACE, "local": [32]} | HIDING_PLACES[name])
    assert result.best.config["BAD"] == 0 and "data race" in result.trials[1].message


def test_oclgrind_runs_for_a_mali(tmp_path, standin):
    params = {"BAD": [0, 1], "ARM_BATCH_MODIFIER": [1]}
    result = tune(tmp_path, body=RACE, local=[32], params=params)
    assert result.best.config["BAD"] == 0 and "data race" in result.trials[1].message


def test_a_stray_read_at_the_real_size_alone_is_found(tmp_path):
    body = "volatile float next = x[min(i, n - 1) + (BAD && n > 99999)]; if (i < n) y[i] = triple(x[i]);"
    result = tune(tmp_path, body=body, local=[32], sizes=[{"n": 100_000}])
    assert result.best.config["BAD"] == 0 and "n=100000: Invalid read" in result.trials[1].message


def test_without_oclgrind_a_family_that_fails_with_some_local_size_loses(tmp_path, monkeypatch):
    monkeypatch.setattr(oclgrind, "driver", lambda: tmp_path / "none.icd")
    body = "if (i < n) y[i] = triple(x[i]) + (BAD && get_local_size(0) == 64);"
    result = tune(tmp_path, body=body, params={"BAD": [0, 1], "LOCAL_X": [16, 32, 64]})
    assert result.best.config["BAD"] == 0 and result.sanitizer.startswith("not run")
