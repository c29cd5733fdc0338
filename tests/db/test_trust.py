"""Entries know what they were checked against, and none is lost to a slip."""

import shutil
import signal

import numpy as np
import pytest

import autotune
from autotune.db import merge, store
from autotune.spec.criteria import changes, criteria_of
from autotune.spec.read import read_spec
from tests.support.specs import (
    ARGS,
    RIGHT,
    checked_entry,
    cli,
    entry,
    sheet,
    write_quick_spec,
    write_spec,
)

Y, X, N = ARGS
FAST = {"BAD": 1, "LOCAL_X": 32}
BY_HELPER = {"python": "from helper import FACTOR", "returns": "FACTOR * x"}
BY_CONFIG = "if (i < n) y[i] = triple(x[i]) * (BAD ? 1 : 2);"
ONE = {"params": {"BAD": [0, 1]}, "local": [32]}


def configs(db):
    return [stored.config for found in store.read_all(db) for stored in found.entries]


@pytest.mark.parametrize(
    ("keys", "part"),
    [
        ({"returns": "x * 3"}, "reference"),
        ({"args": [Y, X | {"range": [0, 9]}, N]}, "inputs"),
        ({"tolerance": {"rtol": 1e-6}}, "tolerance"),
        ({"params": {"BAD": [0, 1, 2]}, "sizes": [{"n": 5}]}, None),
    ],
)
def test_what_counts_as_a_change(tmp_path, keys, part):
    before = criteria_of(read_spec(write_quick_spec(tmp_path)))
    assert changes(before, criteria_of(read_spec(write_quick_spec(tmp_path, **keys)))) == [
        part
    ] * bool(part)


@pytest.mark.parametrize(
    ("file", "python"),
    [
        ("helper.py", "from helper import FACTOR"),
        (
            "lib/helper.py",
            "import sys\nsys.path.append(__file__[:-8] + 'lib')\nfrom helper import *",
        ),
        ("factor.txt", "exec(open(__file__[:-8] + 'factor.txt').read())"),
    ],
)
def test_what_a_reference_imports_or_reads_is_watched(tmp_path, device, file, python):
    (tmp_path / "lib").mkdir()
    (tmp_path / file).write_text("FACTOR = 3")
    spec = write_quick_spec(tmp_path, BY_CONFIG, python=python, returns="FACTOR * x", **ONE)
    assert autotune.tune(spec)[0].best.config == autotune.lookup(spec, device).config == {"BAD": 1}
    (tmp_path / file).write_text("FACTOR = 6")
    assert "stale" in cli("db", "check", spec, status=1).stdout
    assert autotune.lookup(spec, device).config == {"BAD": 0}
    assert autotune.tune(spec)[0].best.config == {"BAD": 0}


def test_a_merge_cannot_bring_back_what_a_run_found_wrong(tmp_path, db, device):
    autotune.tune(spec := write_quick_spec(tmp_path, BY_CONFIG, **ONE))
    shutil.copytree(db, tmp_path / "older")
    autotune.tune(write_quick_spec(tmp_path, BY_CONFIG, returns="6 * x", **ONE))
    merge.merge([tmp_path / "older"], db)
    merge.merge([db], tmp_path / "older")
    assert configs(db) == configs(tmp_path / "older") == [{"BAD": 0}]
    assert autotune.lookup(spec, device, strict=True).config == {"BAD": 0}


def test_a_wrong_reference_hides_an_entry_and_deletes_none(tmp_path, db, device):
    autotune.tune(spec := write_quick_spec(tmp_path, **ONE))
    write_quick_spec(tmp_path, returns="4 * x", **ONE)
    cli("run", spec, status=1)
    cli("db", "verify", spec, status=1)
    with pytest.raises(autotune.NotTunedError):
        autotune.lookup(spec, device)
    write_quick_spec(tmp_path, returns="x.nonsense", **ONE)
    cli("db", "verify", spec, status=2)
    assert "removed 0" in cli("db", "prune").stdout
    write_quick_spec(tmp_path, **ONE)
    assert autotune.lookup(spec, device, strict=True).config == {"BAD": 1}


def test_a_program_needs_no_reference(tmp_path, db, device):
    merge.save(
        db, sheet(checked_entry(spec := write_spec(tmp_path), {"n": 9}, FAST), device=device)
    )
    (tmp_path / "scale.py").unlink()
    assert [autotune.lookup(spec, device, {"n": n}).match for n in (9, 99)] == ["exact", "size"]


@pytest.mark.parametrize(
    ("body", "match"),
    [
        (RIGHT, "exact"),
        (RIGHT.replace("y[i] = ", "y[i] = BAD ? fmax(y[i], 3 * x[i]) : "), "default"),
    ],
)
def test_a_format_1_entry_is_checked_once(tmp_path, db, device, body, match):
    spec = write_quick_spec(tmp_path, body)
    path = merge.save(db, sheet(entry({"n": 999}, FAST, read_spec(spec).version), device=device))
    assert path.read_text().startswith("format: 1\n")
    assert autotune.lookup(spec, device, {"n": 999}).match == match


def test_entries_of_the_released_bundled_kernels_still_match(db, device):
    config = {"VW": 4, "ITEMS": 2, "STREAM": 0, "LOCAL_X": 16}
    stored = entry({"n": 4096}, config, "e8b9a4ee4f9d2410", time_ms=1e3, interval=(0.1, 9.0))
    merge.save(db, sheet(stored, device=device, kernel="vecadd"))
    assert autotune.lookup("vecadd", device, {"n": 4096}).config == config
    cli("db", "verify", "vecadd")
    (renewed,) = store.read_all(db)[0].entries
    assert (
        renewed.source == read_spec("vecadd").version and renewed.checked and renewed.probed.reach
    )


def test_ctrl_c_spares_an_entry_that_was_not_measured(tmp_path, db, device):
    merge.save(
        db,
        sheet(checked_entry(spec := write_quick_spec(tmp_path), {"n": 20011}, FAST), device=device),
    )

    def press(title, step, trials, best_ms, left):
        if step == "searching":
            signal.raise_signal(signal.SIGINT)

    (result,) = autotune.tune(spec, progress=press)
    assert len(result.trials) == 1 and configs(db) == [FAST]


@pytest.mark.parametrize("released", [False, True])
def test_prune_spares_a_namesake(tmp_path, db, released):
    specs = []
    for name, factor in (("blur", "3"), ("sharpen", "3.0f")):
        (folder := tmp_path / "ops" / name).mkdir(parents=True)
        specs.append(spec := write_quick_spec(folder, f"if (i < n) y[i] = {factor} * x[i];"))
        if released:
            merge.save(db, sheet(entry({"n": 9}, FAST, read_spec(spec).version)))
        else:
            autotune.tune(spec, trials=1)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    for words in ((), (specs[0],)):
        assert "removed 0" in cli("db", "prune", *words).stdout
    specs[1].write_text(specs[1].read_text() + "tolerence: 1\n")
    assert "removed 0" in cli("db", "prune").stdout and "tolerence" in cli("db", "check").stdout
    write_quick_spec(specs[1].parent)
    assert "removed 1" in cli("db", "prune", specs[1]).stdout and len(configs(db)) == 1


def test_a_failed_export_leaves_the_old_file(tmp_path, db):
    import resource

    merge.save(db, sheet(entry({"n": 1}, FAST)))
    (old := tmp_path / "out.json").write_text("old")

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))

    cli("db", "export", "-o", old, status=2, preexec_fn=small_disk)
    assert old.read_text() == "old"


def test_a_changed_function_in_memory_is_noticed(queue):
    source = """kernel void k(global float *y, global const float *x) {
        y[get_global_id(0)] = 2 * x[get_global_id(0)]; }"""

    def keys(factor):
        return {
            "args": [np.ones(64, "f")] * 2,
            "reference": lambda x: factor * x,
            "global_size": 64,
        }

    autotune.tune(source, trials=1, **keys(2))
    assert autotune.lookup(autotune.from_source(source, **keys(2)), queue).match == "exact"
    with pytest.raises(autotune.NotTunedError):
        autotune.lookup(autotune.from_source(source, **keys(3)), queue)
