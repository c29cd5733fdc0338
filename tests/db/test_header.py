import random
import subprocess
from pathlib import Path

import pytest

import autotune
from autotune import paths
from autotune.db import merge
from autotune.spec.read import read_spec
from tests.support import drivers
from tests.support.specs import ARGS, cli, entry, sheet, write_spec

pytestmark = pytest.mark.skipif(not drivers.CAN_COMPILE, reason=drivers.MISSING)
STRICT = ("-Wall", "-Wextra", "-Werror")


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
        entry(size, config(32), version, lend=config(rng.choice([None, 2, 3, 1 << 20])))
        for size in sizes
    ]
    stored += [
        entry({"n": 500}, config(4), "stale"),
        entry({"n": 600}, config(4) | {"WORD": '"evil'}, version),
    ]
    merge.save(db, sheet(*stored, device=other_driver), None)
    merge.save(
        db,
        sheet(entry({"n": 700}, config(7), version), device=device._replace(compute_units=999)),
        None,
    )
    cli("db", "export", spec, "--format", "c", "-o", tmp_path / "tuned.h")
    host = Path(__file__).with_name("host.c")
    subprocess.run(
        [
            "cc",
            "-std=c99",
            *STRICT,
            "-I",
            tmp_path,
            host,
            "-o",
            tmp_path / "host",
            "-lOpenCL",
            "-lm",
        ],
        check=True,
    )

    asked = [
        (n, "float32") for n in (384, 96, 1536, 500, 600, 700, 199, *rng.sample(range(1, 9000), 60))
    ]
    asked += [(768, "int32"), (770, "int32"), (96, "int32")]
    words = [str(word) for pair in asked for word in pair]
    lines = subprocess.check_output(
        [tmp_path / "host", other_driver.driver_version, *words], text=True
    ).splitlines()
    assert lines.pop(1) == "6"

    def in_python(n, dtype):
        if n % 100 == 99:
            return "none"
        tuned = autotune.lookup(spec, other_driver, {"n": n, "T": dtype})
        return f"{tuned.match}|{' '.join(tuned.options)}|{tuned.global_size[0]}|{(tuned.local_size or [0])[0]}"

    assert lines == [in_python(*pair) for pair in asked]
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
