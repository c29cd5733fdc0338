"""Drivers that lie, crash and have extensions, played by the stand-in."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import autotune
from autotune.backend.connection import connect
from autotune.db import merge
from autotune.diagnose.bench import problem_on
from autotune.model.failure import Failure
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.spec.space import default_config
from tests.support.specs import checked_entry, cli, run_json, sheet, write_quick_spec

FIXED = {"BAD": [1], "ARM_BATCH_MODIFIER": [0]}
SPACED = {
    "body": "INDEX at = i; if (at < n) y[at] = SUM(ONE, TWO) * x[at];",
    "params": {"BAD": [1], "INDEX": ["unsigned int", "signed  long int"], "LOCAL_X": [32]},
    "defines": {"ONE": "'(2 / 2)'"},
    "options": ["-D 'SUM(a, b)=(a + b)'", '-DTWO="1 + 1"'],
}


def call_in_a_program(spec, context="cl.Context([device])"):
    code = f"""import autotune, numpy as np, pyopencl as cl
device = next(d for p in cl.get_platforms() for d in p.get_devices() if d.type == 4)
kernel = autotune.load({str(spec)!r}, cl.CommandQueue({context}))
assert (kernel(x=np.ones(20011, 'f')) == 3).all() and kernel.match == 'exact'"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_driver_faults_cost_one_trial_each(tmp_path, standin, monkeypatch):
    monkeypatch.setenv("STANDIN_EXIT", "1")
    spec = write_quick_spec(tmp_path, params=FIXED | {"FAULT": [0, 1, 3, 4]}, local=[32])
    (result,) = autotune.tune(spec, strategy="exhaustive")
    trials = {trial.config["FAULT"]: trial for trial in result.trials}
    assert {fault: t.status for fault, t in trials.items()} == {
        0: "correct",
        1: "compile",
        3: "runtime",
        4: "constraints",
    }
    assert "event's status is CL_OUT_OF_RESOURCES" in trials[3].message
    assert result.best.config["FAULT"] == 0


def test_a_hang_in_a_build_ends_at_its_deadline(tmp_path, standin):
    spec = read_spec(write_quick_spec(tmp_path, params=FIXED | {"FAULT": [0, 2]}))
    with connect() as connection:
        planner = Planner(spec, connection.device)
        config = default_config(planner, spec.sizes[0])
        with problem_on(connection, planner, spec.sizes[0], config) as problem:
            with pytest.raises(Failure, match="the build took longer") as caught:
                problem.check(config | {"FAULT": 2}, build=0.5)
            assert caught.value.status == "timeout"
            problem.check(config)


def test_local_sizes_share_a_build_and_sizes_share_it_too(tmp_path, standin):
    spec = write_quick_spec(
        tmp_path, params=FIXED | {"A": [1, 2, 3], "LOCAL_X": [16, 32]}, returns="3 * x + 1"
    )
    results = autotune.tune(spec, [{"n": 500}, {"n": 900}], trials=7, strategy="exhaustive")
    assert [len(result.trials) for result in results] == [7, 7]
    assert Counter(line.split()[-1] for line in standin("build")) == {
        "-DA=1": 1,
        "-DA=2": 1,
        "-DA=3": 1,
    }


@pytest.mark.parametrize("factor", [1 / 42, 42, 0, None])
def test_a_lying_timer_gives_way_to_the_host_clock(tmp_path, standin, monkeypatch, factor):
    monkeypatch.setenv("STANDIN_UNTIMED" if factor is None else "STANDIN_TIMER", str(factor))
    (result,) = autotune.tune(
        write_quick_spec(tmp_path, params=FIXED | {"BAD": [0, 1]}, local=[32]), {"n": 100_000}
    )
    assert (result.timer, result.best.config["BAD"]) == ("host clock", 1)


def test_the_broken_timer_of_rusticl(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSTICL_ENABLE", "llvmpipe")
    if not any(d["platform_name"] == "rusticl" for d in run_json("devices")["devices"]):
        pytest.skip("needs the package mesa-opencl-icd")
    (result,) = autotune.tune(write_quick_spec(tmp_path), device="rusticl", trials=2)
    assert result.best.time_ms > 1e-4  # its events say 1 ns


@pytest.mark.parametrize(
    ("bits", "call", "name", "values"),
    [
        (4, "modifier", "ARM_BATCH_MODIFIER", {-2, -1, 0, 1, 2}),
        (6, "batch", "ARM_BATCH_SIZE", {0, 1, 2, 4, 8, 16}),
    ],
)
def test_one_of_arm_s_settings_is_searched_and_applied_by_the_runtime(
    tmp_path, standin, monkeypatch, bits, call, name, values
):
    monkeypatch.setenv("STANDIN_ARM", str(bits))
    spec = write_quick_spec(tmp_path, params={"BAD": [1]}, local=[32])
    (result,) = autotune.tune(spec, strategy="exhaustive")
    calls = standin(("batch", "modifier"))
    assert set(calls) == {f"{call} {value}" for value in values}
    assert not any("ARM" in line for line in standin("build"))
    call_in_a_program(spec)
    assert standin(("batch", "modifier"))[len(calls) :] == [f"{call} {result.best.config[name]}"]


def test_a_stored_modifier_runs_where_the_batch_size_is_searched(tmp_path, db, standin):
    spec = write_quick_spec(tmp_path, params={"BAD": [1]}, local=[32])
    stored = checked_entry(spec, {"n": 20011}, {"BAD": 1, "ARM_BATCH_MODIFIER": 2})
    with connect() as connection:
        merge.save(db, sheet(stored, device=connection.device), None)
    call_in_a_program(spec)
    assert standin(("batch", "modifier")) == ["batch 0", "modifier 2"]
    cli("run", spec, "--strategy", "exhaustive")
    assert set(standin("modifier")[1:]) == {"modifier 2"}  # it competes in a new search


def test_register_allocation_is_only_for_a_build_from_source(tmp_path, standin):
    flags = ["-fregister-allocation=32", "-fregister-allocation=64"]
    spec = write_quick_spec(tmp_path, params=FIXED | {"REGISTERS": flags}, local=[32])
    (result,) = autotune.tune(spec, strategy="exhaustive")
    assert not result.failures and standin("load")
    assert not any("register" in line for line in standin("load"))


@pytest.mark.parametrize("limit", [48, 1])
def test_our_own_kernels_keep_to_their_group_limit(tmp_path, standin, monkeypatch, limit):
    monkeypatch.setenv("STANDIN_GROUP", str(limit))
    assert run_json("doctor")["gflops"] > 0
    # Arrays this large are compared by a kernel.
    spec = write_quick_spec(tmp_path, params=FIXED, sizes=[{"n": 300_000}])
    (result,) = run_json("bench", spec)["results"]
    assert result["bandwidth_share"] > 0
    assert max(int(line.split()[1]) for line in standin("launch")) <= limit


@pytest.mark.parametrize("name", ["rusticl", "oclgrind", "default", "other"])
def test_spaces_in_defines_and_folders(tmp_path, monkeypatch, device, other_driver, name):
    monkeypatch.setenv("RUSTICL_ENABLE", "llvmpipe")
    driver = {"default": device.driver, "other": other_driver.driver}.get(name, name)
    found = [d["index"] for d in run_json("devices")["devices"] if d["driver"].startswith(driver)]
    if not found:
        pytest.skip(f"needs {name}")
    (folder := tmp_path / "my kernels").mkdir()
    (folder / "empty.h").write_text("\n")
    spec = write_quick_spec(folder, **SPACED | {"body": '\n#include "empty.h"\n' + SPACED["body"]})
    (result,) = autotune.tune(spec, {"n": 256}, device=found[0], strategy="exhaustive")
    assert not result.failures
    code = f"""import autotune, numpy as np, pyopencl as cl
from autotune.backend.opencl.discover import all_devices
tuned = autotune.lookup({str(spec)!r}, {found[0]}, {{'n': 256}})
context = cl.Context([all_devices()[{found[0]}]])
for source in tuned.source, open({str(folder / "scale.cl")!r}).read():
    cl.Program(context, source).build(tuned.options)
kernel = autotune.load({str(spec)!r}, cl.CommandQueue(autotune.context({found[0]})))
print(set(kernel(x=np.ones(256, 'f')).tolist()), kernel.match)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{3.0} exact\n"


@pytest.mark.parametrize("kind", ["adreno", "mali"])
def test_qualcomm_s_hints_go_only_to_its_devices(tmp_path, standin, monkeypatch, kind):
    monkeypatch.setenv("STANDIN_AS", kind)
    hints = {"performance": "low", "priority": "high"}
    spec = write_quick_spec(tmp_path, hints=hints, params=FIXED)
    (result,) = autotune.tune(spec, trials=1)
    wanted = ["hint 40c2 40c5", "hint 40c9 40ca"] * (kind == "adreno")
    assert sorted(set(tuner := standin("hint"))) == wanted
    assert ("ARM_BATCH_MODIFIER" in result.best.config) == (kind == "mali")
    call_in_a_program(spec, f"autotune.context(device, {str(spec)!r})")
    assert standin("hint")[len(tuner) :] == wanted


def test_doctor_on_a_mali(tmp_path, standin):
    assert "clock of 5 MHz is implausible" in cli("doctor").stdout
    spec = write_quick_spec(tmp_path, params=FIXED | {"FAULT": [4]})
    facts = run_json("doctor", spec, "--config", "LOCAL_X=256", status=1)
    assert facts["max_group"] == 8 and "allows 8 work items" in facts["failure"]


def test_a_missing_linker_is_explained(tmp_path, device, monkeypatch):
    if not device.profile.needs_linker:
        pytest.skip("only PyPI's PoCL needs a linker on PATH")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    assert "binutils" in cli("run", "conv3d", status=2).stderr


def test_choosing_a_device(device, simulator):
    found = run_json("devices")["devices"]
    (default,) = [d for d in found if d["default"]]
    assert default["kind"] != "simulator" and default["driver"] == device.driver
    for wanted in (default["index"], device.device_name[-6:].swapcase(), "oclgrind"):
        with connect(wanted) as connection:
            assert (connection.device == device) == (wanted != "oclgrind")
    assert device.device_name in cli("run", "conv3d", "--device", "no such", status=2).stderr


def test_different_devices_get_their_own_entries(tmp_path, device, other_driver, db):
    results = autotune.tune(write_quick_spec(tmp_path), device=[device, other_driver], trials=2)
    assert [result.file.parent.name for result in results] == [device.driver, other_driver.driver]
    assert len(list(db.glob("*/*/scale.yaml"))) == 2
