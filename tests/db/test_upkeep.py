import csv
import io
import json

import autotune
from autotune import paths
from autotune.db import merge, store
from autotune.spec.read import read_spec
from tests.support.specs import cli, entry, run_json, sheet, write_spec

CONFIG = {"BAD": 0, "LOCAL_X": 32}


def test_check_finds_and_prune_removes_stale_entries(tmp_path, db):
    version = read_spec(write_spec(tmp_path)).version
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
    spec = write_spec(tmp_path)
    stored = entry({"n": 20011}, CONFIG, read_spec(spec).version, time_ms=1e3, interval=(1.0, 1.0))
    merge.save(db, sheet(stored, device=device), None)
    (verdict,) = run_json("db", "verify", spec, "--device", other_driver.driver)["results"]
    assert verdict["status"] == "carried"
    assert autotune.lookup(spec, other_driver).match == "exact"
    (pair,) = run_json("db", "diff", device.driver, other_driver.driver)["differences"]
    assert pair["a"]["config"] == pair["b"]["config"]


def test_verify_fails_on_a_wrong_result_or_a_regression(tmp_path, db, device):
    spec = write_spec(tmp_path, "if (i < n - BAD) y[i] = triple(x[i]);")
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
