import pyopencl as cl
import pytest

from autotune.backend.opencl import pocl
from autotune.spec.macros import definition, expand
from autotune.spec.options import flag_words
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from tests.support.specs import write_spec

QUOTE = "#define Q(a) #a\n#define QQ(a) Q(a)\n"
PASTE = QUOTE + "#define C(a, b) a ## b\n#define CC(a, b) C(a, b)\n"
HEADERS = {
    "spec/src/a.h": 1,
    "spec/src/b.h": 2,
    "spec/src/v1.h": 3,
    "spec/src/v20.h": 4,
    "spec/src/vfloat.h": 5,
    "spec/one/f.h": 6,
    "spec/two/f.h": 7,
    "cwd/here/g.h": 8,
}
# Each: the includes, the spec's keys, the header for each value of P, and autotune 0.1.0's hash.
CASES = {
    "beside": ('#include "a.h"', {}, [1], "9258a58d299aa978"),
    "folder": ("#include <f.h>", {"options": ["-I one", "-D X=1"]}, [6], "f1df8a8038b5fef2"),
    "absent": (
        '#if 0\n#include <no.h>\n#include NO\n#endif\n#include "a.h"',
        {},
        [1],
        "6229a9219c70fa22",
    ),
    "macro": ('#define H \\\n "b.h"\n#include H', {}, [2], "a086e59d3e7b6687"),
    "redefined": (
        '#define H "a.h"\n#undef H\n#define H "b.h"\n#include H',
        {},
        [2],
        "54457e57869f5eea",
    ),
    "branches": (
        '#if P\n#define H "a.h"\n#else\n#define H <b.h>\n#endif\n#include H',
        {"params": {"P": [1, 0]}},
        [1, 2],
        "c302720764607145",
    ),
    "option": (QUOTE + "#include QQ(DIR/f.h)", {"options": ["-DDIR=two"]}, [7], "38480d4dcb862fca"),
    "quoted": ("#include H", {"options": ['-DH=\\"b.h\\"']}, [2], "f5310f6b76c92816"),
    "words": (
        QUOTE + "#include QQ(P)",
        {"params": {"P": ["b.h", "one/f.h"]}},
        [2, 6],
        "a8f84118a556b361",
    ),
    "numbers": (
        PASTE + "#include QQ(CC(v, P).h)",
        {"params": {"P": [20, 1]}},
        [4, 3],
        "16a51bbe0354d640",
    ),
    "type": (
        PASTE + "#include QQ(CC(v, T).h)",
        {"types": {"T": ["float32"]}},
        [5],
        "8d8515c2bba55495",
    ),
    "define": (
        QUOTE + "#include QQ(H)",
        {"params": {"P": [0, 1]}, "defines": {"H": "'a.h' if P else 'b.h'"}},
        [2, 1],
        "4ea51eb5369f1725",
    ),
    "default": (
        QUOTE + "#ifndef H\n#define H a.h\n#endif\n#include QQ(H)",
        {"params": {"P": ["", "-DH=b.h"]}},
        [1, 2],
        "989efa37949d0450",
    ),
    "flags": ('#include "f.h"', {"params": {"P": ["-Ione", "-I two"]}}, [6, 7], "b5ed101114520381"),
    "forced": ("", {"options": ["-include two/f.h"]}, [7], "bb2fa1866bf1aef7"),
    "spec's folder": ('#include "one/f.h"', {}, [6], "be7c1830263175fd"),
    "current folder": ('#include "here/g.h"', {}, [8], "5bc378ba1cb1f28d"),
    "folder from here": ('#include "g.h"', {"options": ["-Ihere"]}, [8], "a07bcb9ddc21725e"),
}


def write_case(root, case):
    includes, keys, *_ = CASES[case]
    for name, number in HEADERS.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"#define NAME from_{number}\n")
    (root / "spec/src/k.cl").write_text(includes + "\nkernel void NAME() {}\n")
    path = write_spec(root / "spec", **{"params": {"P": [0]}} | keys)
    path.write_text(path.read_text().replace("scale.cl", "src/k.cl"))
    return path


@pytest.mark.parametrize("case", CASES)
def test_the_source_holds_each_header_and_the_version_follows_it(
    tmp_path, monkeypatch, queue, device, case
):
    path, (*_, numbers, released) = write_case(tmp_path, case), CASES[case]
    monkeypatch.chdir(tmp_path / "cwd")
    pocl.prepare(device)
    spec = read_spec(path)
    unchanged = case in ("beside", "folder", "absent")
    assert ((spec.version, *spec.earlier) if unchanged else spec.earlier) == (released,)

    assert spec.missing_headers == (("no.h", "NO") if case == "absent" else ())

    versions = [spec.version]
    for name, number in HEADERS.items():
        if number in numbers:
            (tmp_path / name).write_text("#error the build must need no file\n")
            versions.append(read_spec(path).version)
    assert len(set(versions)) == 1 + len(numbers)

    for value, number in zip(spec.params["P"], numbers, strict=True):
        options = Planner(spec, device).options(spec.sizes[0], {"P": value})
        program = cl.Program(queue.context, spec.source).build(list(options), cache_dir=False)
        assert program.kernel_names == f"from_{number}"


def test_a_flag_s_forced_header_is_in_the_source_and_not_in_the_build_s_options(tmp_path):
    (tmp_path / "f.h").write_text("int forced;")
    spec = read_spec(write_spec(tmp_path, params={"P": ["", "-w -include f.h"]}))
    ((name, test),) = spec.defines.items()
    assert spec.source.startswith(f'#line 1 "scale.cl"\n#if {name}\n#line 1 "f.h"\nint forced;')
    assert [test({"P": value}) for value in spec.params["P"]] == [0, 1]
    assert flag_words("-w -include f.h") == ["-w"]


@pytest.mark.parametrize(
    ("case", "name"),
    [("folder", "f.h"), ("forced", "two/f.h"), ("flags", "f.h"), ("words", "one/f.h")],
)
def test_a_header_that_some_build_cannot_find_is_named(tmp_path, case, name):
    path = write_case(tmp_path, case)
    (tmp_path / ("spec/two/f.h" if case == "forced" else "spec/one/f.h")).unlink()
    assert read_spec(path).missing_headers == (name,)


def test_the_order_of_a_param_s_headers_leaves_the_version(tmp_path):
    path = write_case(tmp_path, "words")
    before = read_spec(path)
    path.write_text(path.read_text().replace("- b.h\n  - one/f.h", "- one/f.h\n  - b.h"))
    after = read_spec(path)
    assert after.params != before.params and after.version == before.version


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("Q(N)", '"N"'),
        ("QQ( dir/N/x-y.h )", '"dir/3/x-y.h"'),
        ("C(v, N)", "vN"),
        ("QQ(CC(v, N).h)", '"v3.h"'),
        ("C(, N)", "3"),
        ("ALIAS(N)", '"3"'),
        ("SELF", "SELF + 1"),
        ("B0", ""),
    ],
)
def test_macros_expand_as_in_c(text, expanded):
    lines = [*PASTE.replace("#define", "").splitlines(), "N 3", "ALIAS QQ", "SELF SELF + 1"]
    lines += [f"B{level} B{level + 1} B{level + 1}" for level in range(40)]
    known = {name: macro for line in lines for name, macro in definition(line).items()}
    assert expand(text, known.get) == expanded
