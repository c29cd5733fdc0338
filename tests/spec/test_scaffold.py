import pytest

import autotune
from autotune.spec.read import read_spec
from autotune.spec.scaffold import tunable_macros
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


def test_init_writes_a_spec_that_tunes_once_the_reference_is_filled_in(tmp_path):
    (tmp_path / "my.cl").write_text(SOURCE)
    cli("init", "my.cl", cwd=tmp_path)
    spec = read_spec(tmp_path / "my.yaml")
    assert spec.params == {"UNROLL": (2, 1, 4, 8), "STEP": (1, 2, 4, 8)}
    assert [arg.role for arg in spec.args] == ["out", "in", "scalar", "scalar", "scalar"]
    assert [part.text for part in spec.steps[0].global_size] == ["width / STEP", "height"]
    assert "fill in the reference" in cli("run", "my.yaml", cwd=tmp_path, status=2).stderr
    assert "exists already" in cli("init", "my.cl", cwd=tmp_path, status=2).stderr
    reference = tmp_path / "my.py"
    reference.write_text(
        reference.read_text().rpartition("raise")[0] + "return others['in'] + by * np.pi"
    )
    assert not autotune.tune(tmp_path / "my.yaml", {"height": 50}, trials=3)[0].failures


@pytest.mark.parametrize(
    ("code", "macros"),
    [
        (
            (
                "kernel void k(global TYPE *a, uint n) { local float t[block_size_x]; "
                "a[0] = n * t[1]; }"
            ),
            ["TYPE", "block_size_x"],
        ),
        (
            (
                "#define SQ(v) ((v) * (v))\nenum { A, B };\nvoid f(float4 p) { float a, b; "
                "b = a = SQ(p.x) * A * GAIN; }"
            ),
            ["GAIN"],
        ),
        (
            (
                "#if FAST\n#pragma OPENCL EXTENSION cl_khr_fp16 : "
                "enable\n#endif\nvoid f() { barrier(CLK_LOCAL_MEM_FENCE); }"
            ),
            ["FAST"],
        ),
    ],
)
def test_undefined_macros_are_told_from_everything_else(code, macros):
    assert list(tunable_macros(code)) == macros
