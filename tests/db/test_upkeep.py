import csv
import io
import json

import pytest

import autotune
from autotune import paths
from autotune.db import merge, store
from autotune.spec.read import read_spec
from tests.support.specs import checked_entry, cli, entry, run_json, sheet, write_quick_spec

CONFIG = {"BAD": 0, "LOCAL_X": 32}


def test_check_finds_and_prune_removes_stale_entries(tmp_path, db):
    version = read_spec(write_quick_spec(tmp_path)).version
    good = entry({"n": 1}, CONFIG, version)
    path = merge.save(
        db,
        sheet(good, entry({"n": 2}, CONFIG), entry({"n": 3}, CONFIG | {"BAD": 9}, version)),
        None,
    )
    report = cli("db", "check", status=1).stdout
    assert (
        "n=2: is stale: it is for another version" in report
        and "n=3: is stale: it has a value" in report
    )
    assert "would remove 2" in cli("db", "prune", "--dry-run").stdout
    cli("db", "prune")
    assert store.read_all(db) == [sheet(good)]
    assert "535.10" in cli("db", "list").stdout and "BAD=0" in cli("db", "show", "scale").stdout
    path.with_name("other.yaml").write_text("{")
    assert "other.yaml" in cli("db", "check", status=2).stdout


def test_prune_spares_a_kernel_that_only_shares_a_bundled_name(db):
    merge.save(db, sheet(entry({"n": 1}, CONFIG), kernel="gemm"), None)
    assert "removed 0" in cli("db", "prune").stdout
    assert "removed 1" in cli("db", "prune", "--driver", "535").stdout


def test_the_shipped_entries_match_the_shipped_kernels():
    assert (
        "0 damaged files, 0 stale" in cli("db", "check", "--db", paths.BUNDLE / "tuning_db").stdout
    )


def test_json_and_csv(db):
    merge.save(db, sheet(entry({"n": 1}, CONFIG, autotune="=1+1")), None)
    (found,) = json.loads(cli("db", "export").stdout)["entries"]
    assert (found["config"], found["device"]["driver_version"]) == (CONFIG, "535.10")
    (row,) = csv.DictReader(io.StringIO(cli("db", "export", "--format", "csv").stdout))
    assert (row["config"], row["autotune"]) == ("BAD=0,LOCAL_X=32", "'=1+1")


def test_verify_carries_entries_to_a_second_pocl(tmp_path, db, device, other_driver):
    spec = write_quick_spec(tmp_path)
    stored = entry({"n": 20011}, CONFIG, read_spec(spec).version, time_ms=1e3, interval=(1.0, 1.0))
    merge.save(db, sheet(stored, device=device), None)
    (verdict,) = run_json("db", "verify", spec, "--device", other_driver.driver)["results"]
    assert verdict["status"] == "carried"
    assert autotune.lookup(spec, other_driver).match == "exact"
    (pair,) = run_json("db", "diff", device.driver, other_driver.driver)["differences"]
    assert pair["a"]["config"] == pair["b"]["config"]


def test_verify_fails_on_a_wrong_result_or_a_regression(tmp_path, db, device):
    spec = write_quick_spec(tmp_path, "if (i < n - BAD) y[i] = triple(x[i]);")
    plain = entry({"n": 20000}, CONFIG, read_spec(spec).version, time_ms=1e3, interval=(1.0, 1.0))
    stored = (
        plain,
        plain._replace(size={"n": 20001}, config=CONFIG | {"BAD": 1}),
        plain._replace(size={"n": 20002}, time_ms=1e-4),
        plain._replace(size={"n": 20003}, interval=(5.0, 6.0)),
    )
    merge.save(db, sheet(*stored, device=device), None)
    assert [r["status"] for r in run_json("db", "verify", spec, status=1)["results"]] == [
        "ok",
        "wrong",
        "regression",
        "regression",
    ]
    assert autotune.lookup(spec, device, {"n": 20001}).config["BAD"] == 0


@pytest.fixture
def project(tmp_path):
    """Specs of other tests must not be its neighbours."""
    (folder := tmp_path / "project").mkdir()
    return folder


@pytest.mark.parametrize(
    ("right", "typo", "cause"),
    [
        ("-Iinc", "-Iicn", "the header z.h is not found"),
        ("LOCAL_X", "LOCALX", "has LOCALX"),
        ("BAD", "BDA", "has BAD"),
        ("- 0\n  - 1", "- 0 x", "a comma"),
        ("kernel: scale", "kernel: scael", "scael"),
        ("global:\n- n", "global:\n- n / 2", "y["),
    ],
)
def test_prune_deletes_nothing_for_a_typo(project, db, right, typo, cause):
    (project / "inc").mkdir()
    (project / "inc/z.h").write_text("#define Z 0")
    spec = write_quick_spec(
        project, '\n#include "z.h"\nif (i < n) y[i] = triple(x[i]);', options=["-Iinc"]
    )
    merge.save(db, sheet(checked_entry(spec, {"n": 9}, CONFIG)))
    spec.write_text(spec.read_text().replace(right, typo))
    report = cli("db", "prune", spec).stdout
    assert "removed 0" in report and cause in report


def test_prune_runs_a_changed_spec_only_if_it_is_the_user_s(project, db):
    merge.save(db, sheet(checked_entry(spec := write_quick_spec(project), {"n": 9}, CONFIG)))
    write_quick_spec(project, "if (i < n) y[i] = 3 * x[i];", python="open(__file__ + '.ran', 'w')")
    assert "removed 0" in cli("db", "prune").stdout and not (project / "scale.py.ran").exists()
    assert "removed 1" in cli("db", "prune", spec).stdout


def test_verify_fails_when_no_entry_is_for_the_spec(tmp_path, db, device):
    merge.save(
        db, sheet(checked_entry(write_quick_spec(tmp_path), {"n": 9}, CONFIG), device=device)
    )
    done = cli("db", "verify", write_quick_spec(tmp_path, kernel="scael"), status=1)
    assert "no entry is for this version" in done.stderr


@pytest.mark.parametrize("words", [("--device", "exmaple", "--format", "c"), ("scael",)])
def test_an_export_of_nothing_leaves_the_old_file(tmp_path, db, words):
    merge.save(db, sheet(checked_entry(write_quick_spec(tmp_path), {"n": 9}, CONFIG)))
    (old := tmp_path / "old").write_text("old")
    assert "there is no entry for" in cli("db", "export", *words, "-o", old, status=2).stderr
    assert old.read_text() == "old"
