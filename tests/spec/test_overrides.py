import pyopencl as cl
import pytest
import yaml

import autotune
from autotune.backend.origins import in_users_terms
from autotune.errors import SpecError
from autotune.spec.frontend.facts import Question
from autotune.spec.frontend.parse import parse
from autotune.spec.read import read_spec

KERNEL = (
    "\nkernel __attribute__((reqd_work_group_size(W, 1, 1))) void k(global int *y) { y[0] = W; }\n"
)


def write(folder, text, **keys):
    (folder / "k.cl").write_text(text)
    args = [{"name": "y", "role": "out", "dtype": "int32", "shape": [1]}]
    keys = {"source": "k.cl", "kernel": "k", "global": [8], "local": [1], "args": args} | keys
    (path := folder / "k.yaml").write_text(yaml.safe_dump(keys))
    return path


@pytest.mark.parametrize(
    ("start", "off", "on"),
    [
        ("#define W 3", 8, 8),
        ("/* a */ # define W \\\n 3 /* b\n */", 8, 8),
        ("#define W 3\n#undef W\n#define W 5", 8, 8),
        ("#ifdef __GPU__\n#define W 3\n#else\n#define W 5\n#endif", 8, 8),
        ("#if ON\n#define W 3\n#else\n#define W 5\n#endif", 8, 8),
        ("#if !ON\n#undef W\n#define W 1\n#endif", 1, 8),
        ("#define W 3\n#define OFF (!ON)\n#if OFF\n#undef W\n#define W 1\n#endif", 1, 8),
        ("#ifndef W\n#define W 3\n#endif", 8, 8),
        ("#if W > 4\n#undef W\n#define W 4\n#endif", 4, 4),
    ],
)
def test_a_param_beats_a_define_unless_that_pins_it(tmp_path, start, off, on):
    spec = read_spec(write(tmp_path, start + KERNEL, params={"W": [2, 8], "ON": [0, 1]}))
    assert spec.source.count("\n") == (start + KERNEL).count("\n") + 1
    for switch, wanted in enumerate((off, on)):
        facts = parse(Question(spec.source, f"-DW=8 -DON={switch}"))
        assert not facts.errors and facts.kernels["k"].required_size == (wanted, 1, 1)


def test_defines_and_types_override_too_and_lookup_gives_that_source(tmp_path):
    source = "#define T char\n#define N 1\nkernel void k(global int *y) { y[0] = sizeof(T) * N; }"
    path = write(tmp_path, source, types={"T": ["int64"]}, defines={"N": 5})
    queue = cl.CommandQueue(autotune.context())
    assert "#define" not in autotune.lookup(path, queue).source
    assert autotune.load(path, queue)().tolist() == [40]
    with pytest.raises(SpecError, match="takes arguments"):
        read_spec(write(tmp_path, "#define W(x) x" + KERNEL, params={"W": [1]}))


def test_errors_name_the_users_file_and_line(tmp_path):
    (folder := tmp_path / "lib").mkdir()
    (folder / "common.cl").write_text('\n#include "more.h"\nconstant int b = in_common;\n')
    (folder / "more.h").write_text("\n\n\nconstant int a = in_header;\n")
    body = "\nkernel void k(global int *y) { y[0] = in_kernel; }"
    queue = cl.CommandQueue(autotune.context())
    for source, places in (
        ("k.cl", ["k.cl:2:"]),
        (["lib/common.cl", "k.cl"], ["more.h:4:", "common.cl:3:", "k.cl:2:"]),
    ):
        with pytest.raises(autotune.AutotuneError) as caught:
            autotune.load(write(tmp_path, body, source=source), queue)()
        assert all(place in str(caught.value) for place in places)
    whole = read_spec(tmp_path / "k.yaml").source
    lines = [at for at, line in enumerate(whole.split("\n"), 1) if "in_" in line]
    log = "\n".join(f"<kernel>:{line}:18: error" for line in lines)  # as NVIDIA's compiler counts
    assert in_users_terms(log, whole).split("\n") == [f"{place}18: error" for place in places]
    with pytest.raises(SpecError, match=r"cannot read .*absent.cl"):
        read_spec(write(tmp_path, body, source=["absent.cl", "k.cl"]))
