import random
import subprocess
from pathlib import Path

import pytest

import autotune
from autotune import paths
from autotune.backend.connection import connect
from autotune.db import merge
from autotune.db.format import Coverage, Rejection
from autotune.errors import SpecError
from autotune.runtime.choice import Chooser
from autotune.spec.read import read_spec
from tests.backend.test_drivers import SPACED
from tests.spec.test_expr import WORDS, random_expression
from tests.support import drivers
from tests.support.specs import ARGS, RIGHT, checked_entry, cli, entry, sheet, write_spec

pytestmark = pytest.mark.skipif(not drivers.CAN_COMPILE, reason=drivers.MISSING)
STRICT = ("-Wall", "-Wextra", "-Werror")
TYPED = {"types": {"T": ["float32", "int32"]}}


def in_c(spec, device, asked):
    """What host.c prints for each pair of a size and a type."""
    folder, host = spec.parent, Path(__file__).with_name("host.c")
    cli("db", "export", spec, "--format", "c", "-o", folder / "tuned.h")
    build = ["cc", "-std=c99", *STRICT, "-I", folder, host, "-o", folder / "host"]
    subprocess.run([*build, "-lOpenCL", "-lm"], check=True)
    words = [str(word) for pair in asked for word in pair]
    output = subprocess.check_output([folder / "host", device.driver_version, *words], text=True)
    return output.splitlines()


def in_python(spec, device, n, dtype):
    try:
        tuned = autotune.lookup(spec, device, {"n": n, "T": dtype})
    except SpecError:
        return "none"
    sizes = tuned.global_size[0], (tuned.local_size or [0])[0]
    batching = tuned.launch.batch_size or 0, tuned.launch.batch_modifier or 0
    return "|".join(map(str, (tuned.match, " ".join(tuned.launch.options), *sizes, *batching)))


def agreed(spec, device, *sizes):
    """The fields of each launch, on which C and Python must agree."""
    asked = [(n, "float32") for n in sizes]
    lines = in_c(spec, device, [(1, "float32"), *asked])[1:]
    assert lines == [in_python(spec, device, *pair) for pair in asked]
    return [line.split("|") for line in lines]


def store(db, spec, device, configs):
    entries = (checked_entry(spec, {"n": n}, config) for n, config in configs.items())
    merge.save(db, sheet(*entries, device=device), None)


def compiled(folder, text):
    check = ["cc", "-xc", "-fsyntax-only", "-DCL_TARGET_OPENCL_VERSION=120", *STRICT, "-I", folder]
    return subprocess.run([*check, "-"], input=text, text=True, capture_output=True)


@pytest.mark.parametrize("pad", [True, False])
def test_a_c_program_chooses_as_python_does(tmp_path, db, device, other_driver, pad):
    spec = write_spec(
        tmp_path,
        'if (i < n) y[i] = triple(x[i]); // "??/" \\ é */',
        pad=pad,
        params={"BAD": [0, 1], "WORD": ["a", "b c"], "FLAG": ["", "-w"]},
        types={"T": ["float32", "int32"]},
        args=[ARGS[0] | {"dtype": "T"}, *ARGS[1:]],
        defines={"N": "n" if pad else 0, "PART": "n / 8", "KIND": "'odd' if n & 1 else WORD"},
        constraints=[
            "n % 100 != 99",
            "WORD in ['a'] or 2 < n // 3 % 7 <= min(5, max_work_group_size)",
        ],
    )
    version, rng = read_spec(spec).version, random.Random(1)

    def config(local):
        return {
            "BAD": rng.randrange(2),
            "WORD": rng.choice(["a", "b c"]),
            "FLAG": rng.choice(["", "-w"]),
            "LOCAL_X": local,
        }

    sizes = [{"n": 96}, {"n": 384}, {"n": 1536}, {"n": 4096}, {"n": 768, "T": "int32"}]
    stored = [
        checked_entry(spec, size, config(32), lend=config(rng.choice([None, 2, 3, 1 << 20])))
        for size in sizes
    ]
    stored += [
        entry({"n": 500}, config(4), "stale"),
        entry({"n": 600}, config(4) | {"WORD": '"evil'}, version),
    ]
    merge.save(db, sheet(*stored, device=other_driver), None)
    another = device._replace(compute_units=999)
    merge.save(
        db,
        # Python would borrow it at its own size, which a header cannot.
        sheet(entry({"n": 701}, config(7), version, lend=None), device=another),
        None,
    )
    asked = [
        (n, "float32") for n in (384, 96, 1536, 500, 600, 700, 199, *rng.sample(range(1, 9000), 60))
    ]
    asked += [(768, "int32"), (770, "int32"), (96, "int32")]
    lines = in_c(spec, other_driver, asked)
    assert lines.pop(1) == "6"
    assert lines == [in_python(spec, other_driver, *pair) for pair in asked]
    assert {"exact", "size", "none"} <= {line.partition("|")[0] for line in lines}


@pytest.mark.parametrize("language", ["c", "c++"])
def test_the_bundled_kernels_export_and_compile(tmp_path, language):
    cli(
        "db",
        "export",
        *paths.bundled_specs(),
        "--format",
        "c",
        "--db",
        paths.BUNDLE / "tuning_db",
        "-o",
        tmp_path / "tuned.h",
    )
    check = [
        "cc",
        "-x",
        language,
        "-fsyntax-only",
        "-DCL_TARGET_OPENCL_VERSION=120",
        *STRICT,
        "-I",
        tmp_path,
        "-",
    ]
    done = subprocess.run(check, input='#include "tuned.h"', text=True, capture_output=True)
    assert not done.returncode, done.stderr


def test_c_chooses_within_and_around_ranges_as_python_does(tmp_path, db, other_driver):
    spec, rng = write_spec(tmp_path, params={"BAD": [0, 1]}, **TYPED), random.Random(3)
    stored = [checked_entry(spec, {"n": n}, {"BAD": 0, "LOCAL_X": 1}) for n in (40, 700, 3100)]
    for local in range(2, 10):
        waves = f"{rng.random():.4g} * cdiv(n / 4, {local * 8}) * (n % {local} != 0)"
        cost = f"{rng.random() * 9:.4g} + {waves} + {rng.random() / 99:.4g} * min(n, 1024)"
        ends = rng.choice([(100, 1000), (500, 3000)])
        config = {"BAD": 1, "LOCAL_X": local}
        stored.append(checked_entry(spec, {"n": 600}, config, range={"n": ends}, cost=cost))
    merge.save(db, sheet(*stored, device=other_driver), None)
    launches = agreed(spec, other_driver, 600, 700, 3001, 3099, *rng.sample(range(1, 4000), 150))
    assert len({launch[3] for launch in launches}) > 4


def test_random_expressions_mean_the_same_in_c(tmp_path, db, other_driver):
    rng = random.Random(2)
    defines = {f"D{at}": random_expression(rng) for at in range(80)}
    defines |= {"NULL": "(LOCAL_X or 5) + (not LOCAL_X) + (not LOCAL_X % 2)", "HUGE": "n * 2**70"}
    defines |= {"WORD": "W or 'b c'"}
    params = {"BAD": [0], "W": list(WORDS)}
    spec = write_spec(tmp_path, params=params, defines=defines, **TYPED)
    words = dict(zip((2, 6, 35, 100), WORDS, strict=True))
    store(db, spec, other_driver, {n: {"BAD": 0, "W": w, "LOCAL_X": 2} for n, w in words.items()})
    assert [fields[0] for fields in agreed(spec, other_driver, *words)] == ["exact"] * 4


@pytest.mark.parametrize(
    ("dtype", "value", "last"),
    [("int32", "n", 2**31 - 1), ("uint8", "200 - n", 200), ("int64", "n * 2**40", 2**23 - 1)],
)
def test_a_size_that_overflows_a_scalar_is_refused(tmp_path, other_driver, dtype, value, last):
    mask = {"name": "mask", "dtype": "uint64", "value": 2**64 - 1}
    args = [*ARGS[:2], {"name": "n", "dtype": dtype, "value": value}, mask]
    fits, beyond = agreed(write_spec(tmp_path, args=args, **TYPED), other_driver, last, last + 1)
    assert (fits[0], beyond[0]) == ("default", "none")


def test_what_overflows_a_double_a_size_t_or_the_options_is_refused(tmp_path, other_driver):
    wide = {"name": "wide", "role": "in", "dtype": "float32", "shape": ["n % 4096 + 1", "n"]}
    defines = {f"LONG{at}": f"'{'x' * 1500}' if n == 7 else 0" for at in range(3)}
    spec = write_spec(tmp_path, args=[*ARGS[:2], wide], defines=defines, **TYPED)
    sizes = (1, 2**50, 2**53 + 1, 2**53 - 1, 7)
    lines = in_c(spec, other_driver, [(n, "float32") for n in sizes])
    assert [line == "none" for line in lines] == [False, False, True, True, True]


@pytest.mark.parametrize(
    "names", [("a/k", "b/k"), ("模糊", "锐化"), ("edge-x", "edge_x"), ("launch",)]
)
def test_kernels_of_one_c_name_are_refused(tmp_path, names):
    specs = []
    for at, path in enumerate(tmp_path / name for name in names):
        path.parent.mkdir(exist_ok=True)
        specs.append(write_spec(path.parent, f"{RIGHT} // {at}", name=path.name))
    assert "is taken by" in cli("db", "export", *specs, "--format", "c", status=2).stderr


def test_names_near_each_other_and_near_the_prelude_s_all_work(tmp_path):
    names = ("blur", "Blur", "blur_source", "blur_try", "max", "device", "choose")
    specs = [write_spec(tmp_path, name=name) for name in names]
    cli("db", "export", *specs, specs[0], "--format", "c", "-o", tmp_path / "tuned.h")
    calls = " + ".join(f"autotune_{name}(0, 1, 0)" for name in names)
    done = compiled(tmp_path, f'#include "tuned.h"\nint main(void) {{ return {calls}; }}')
    assert not done.returncode, done.stderr


def test_two_headers_share_a_kernel_only_if_it_is_the_same(tmp_path):
    for header, body in (("one", RIGHT), ("same", RIGHT), ("other", "y[i] = 0;")):
        specs = write_spec(tmp_path, body), write_spec(tmp_path, name=header)
        cli("db", "export", *specs, "--format", "c", "-o", tmp_path / f"{header}.h")
    assert not compiled(tmp_path, '#include "one.h"\n#include "same.h"').returncode
    assert "redefinition" in compiled(tmp_path, '#include "one.h"\n#include "other.h"').stderr


@pytest.mark.parametrize(
    ("language", "keys", "items"),
    [
        ("2.0", {}, 100),
        ("2.0", {"options": ["-cl-std=CL2.0"]}, 100),
        ("1.2", {}, 128),
        ("2.0", {"options": ["-cl-std=CL1.2"]}, 128),
        ("2.0", {"options": ["-cl-uniform-work-group-size"]}, 128),
        ("2.0", {"params": {"STD": ["-cl-std=CL1.2", ""]}}, 128),
    ],
)
def test_non_uniform_groups_need_opencl_c_2(tmp_path, standin, monkeypatch, language, keys, items):
    monkeypatch.setenv("STANDIN_API", "2.0")
    monkeypatch.setenv("STANDIN_C", language)
    spec = write_spec(tmp_path, nonuniform=True, local=[32], **TYPED, **keys)
    with connect() as connection:
        assert agreed(spec, connection.device, 100)[0][2] == str(items)


@pytest.mark.parametrize(("bits", "first"), [(6, ["8", "0"]), (4, ["0", "0"])])
def test_arm_s_settings_are_given_as_measured(tmp_path, db, standin, monkeypatch, bits, first):
    monkeypatch.setenv("STANDIN_ARM", str(bits))
    spec = write_spec(tmp_path, params={"BAD": [0]}, local=[32], **TYPED)
    configs = {64: {"BAD": 0, "ARM_BATCH_SIZE": 8}, 96: {"BAD": 0, "ARM_BATCH_MODIFIER": -2}}
    with connect() as connection:
        store(db, spec, connection.device, configs)
        assert [row[4:] for row in agreed(spec, connection.device, *configs)] == [
            first,
            ["0", "-2"],
        ]


def test_defines_with_spaces_build_on_rusticl(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSTICL_ENABLE", "llvmpipe")
    if not Path("/etc/OpenCL/vendors/rusticl.icd").exists():
        pytest.skip("needs the package mesa-opencl-icd")
    spec = write_spec(tmp_path, **SPACED, **TYPED)
    with connect("rusticl") as connection:
        lines = in_c(spec, connection.device, [(96, "float32")])
        assert lines == [in_python(spec, connection.device, 96, "float32"), "6"]


def random_case(rng, folder, device):
    """A spec of two sizes and two types, and a sheet whose entries and rejections are for it."""
    rank = rng.choice([1, 2])
    local = rng.choice([None, None, ["V", 2][:rank]])
    spec = write_spec(
        folder,
        name=f"k{rng.getrandbits(32)}",
        sizes=[{"n": 8, "m": 8}],
        params={"V": [1, 2, 4], "WORD": ["a", "b c"]},
        pad=rng.random() < 0.7,
        local=local,
        defines=rng.choice([{}, {"M": "m"}, {"HALF": "n / 2", "KIND": "WORD if m & 1 else 3"}]),
        constraints=rng.sample(["n % V == 0", "V < m or V == 1", "n % 16 != 15"], rng.randrange(3)),
        args=[
            ARGS[0] | {"dtype": "T", "shape": ["n", "m"]},
            ARGS[1] | {"dtype": "float3", "shape": [rng.choice(["n", "n / 3", "m + 1"])]},
            {"name": "tile", "role": "local", "dtype": "T", "shape": ["V * m"]},
            {"name": "n", "dtype": rng.choice(["int32", "uint8"]), "value": "n * 4"},
        ],
        types={"T": ["float32", "double2"]},
        **{"global": rng.sample(["n / V", "cdiv(m, 2)", "n * m"], rank)},
    )

    def config():
        groups = [None] * 2 if rng.random() < 0.3 else rng.choices([1, 2, 3, 8, 1 << 20], k=2)
        names = [] if local else ["LOCAL_X", "LOCAL_Y"][:rank]
        params = {"V": rng.choice([1, 2, 4]), "WORD": rng.choice(["a", "b c"])}
        return params | dict(zip(names, groups, strict=False))

    entries = []
    for size in (random_size(rng) for _ in range(rng.randrange(8))):
        reach = {name: (rng.choice([0, 0, 8]), rng.choice([24, 99])) for name in "nm"}
        probed = Coverage(reach, (rng.choice([4000, 1 << 20]), 1 << 20))
        lend, cleared = rng.choice([None, config(), config()]), ("y",) * (rng.random() < 0.1)
        entries.append(
            checked_entry(spec, size, config(), lend=lend, probed=probed, cleared=cleared)
        )
    rejected = tuple(
        Rejection(size, one.source, wrong, "correctness", one.date, one.checked, "")
        for one in entries[: rng.randrange(3)]
        for size in [rng.choice([one.size, random_size(rng)])]
        for wrong in [rng.choice([one.config, one.lend or config()])]
    )
    return spec, sheet(*entries, device=device, kernel=spec.stem)._replace(rejected=rejected)


def random_size(rng):
    numbers = {name: rng.choice([4, 8, 16, 48, rng.randrange(80)]) for name in "nm"}
    return numbers | ({"T": "float64x2"} if rng.random() < 0.2 else {})


PRINT = r"""
static void print(int status, const autotune_launch *l) {
    if (status) puts("none");
    else printf("%s|%s|%zu|%zu|%zu|%zu|%zu|%zu|%zu|%d\n", l->match, l->options, l->global_size[0],
                l->global_size[1], l->local_size[0], l->local_size[1], l->arg_bytes[0],
                l->arg_bytes[1], l->arg_bytes[2], l->arg_cleared[0]);
}
"""


def test_c_and_python_agree_on_random_specs_databases_and_sizes(
    tmp_path, db, other_driver, monkeypatch
):
    monkeypatch.setattr(Chooser, "_ask", lambda *_, **__: None)  # a header can check nothing
    rng, specs, calls, expected = random.Random(3), [], [], []
    for _ in range(16):
        spec, stored = random_case(rng, tmp_path, other_driver)
        merge.save(db, stored)
        specs.append(read := read_spec(spec))
        sizes = [r.size for r in (*stored.entries, *stored.rejected)]
        for size in sizes + [random_size(rng) for _ in range(15)]:
            dtype = f'"{size["T"]}"' if "T" in size else "NULL"
            calls.append(
                f"print(autotune_{read.name}(d, {size['n']}, {size['m']}, {dtype}, &l), &l);"
            )
            try:
                tuned = autotune.lookup(read, other_driver, size)
            except autotune.AutotuneError:
                expected.append("none")
                continue
            items, group = ((*(part or ()), 0, 0)[:2] for part in tuned.launch.steps[0][2:4])
            nbytes = [slot.nbytes for slot in tuned.launch.slots[:3]]
            fields = (
                tuned.match,
                " ".join(tuned.options),
                *items,
                *group,
                *nbytes,
                len(tuned.cleared),
            )
            expected.append("|".join(map(str, fields)))
    cli("db", "export", *(spec.path for spec in specs), "--format", "c", "-o", tmp_path / "tuned.h")
    find = Path(__file__).with_name("host.c").read_text().partition("static float")[0]
    start = f'cl_device_id d = find("{other_driver.driver_version}"); autotune_launch l;'
    (tmp_path / "all.c").write_text(f"{find}{PRINT}int main(void) {{ {start} {''.join(calls)} }}")
    subprocess.run(["cc", *STRICT, "all.c", "-lOpenCL", "-lm"], cwd=tmp_path, check=True)
    lines = subprocess.check_output(tmp_path / "a.out", text=True).splitlines()
    assert list(zip(calls, lines, strict=True)) == list(zip(calls, expected, strict=True))
    assert {line.partition("|")[0] for line in lines} == {"exact", "size", "default", "none"}
