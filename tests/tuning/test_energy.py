import itertools
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest

import autotune
from autotune.backend import protocol as p
from autotune.backend.bench import meters
from autotune.backend.relay import sensors
from autotune.clock import Clock
from autotune.db import store
from autotune.model.device import Device
from autotune.model.failure import Failure
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.tuning.explore import Settings
from autotune.tuning.job import Job, run_stages
from tests.support.connection import FakeConnection
from tests.support.specs import cli, run_json, write_quick_spec
from tests.tuning.test_stages import CLEAN

CPU, MALI, RADEON = Device(kind="cpu"), Device(shared_memory=True), Device(device_vendor="AMD")
RAPL = {
    f"/sys/class/powercap/{folder}/{name}": text
    for folder, label in (
        ("rapl:0", "package-0"),
        ("rapl:0:0", "core"),
        ("rapl-mmio:0", "package-0"),
    )
    for name, text in (("name", label), ("energy_uj", "3000000"))
}
AMDGPU = {"/sys/class/hwmon/h1/name": "amdgpu\n", "/sys/class/hwmon/h1/power1_average": "90000000"}
PHONE = "  status: 3\n  voltage: 4000\n  temperature: 300\ncurrent: -500000\n"


def meter(device, files):
    def matching(patterns):
        return {path: files[path] for path in files if any(fnmatch(path, p) for p in patterns)}

    found = meters.find_meter(device, matching, None, "")
    return found.name, found.read(), found.counts


def test_a_device_gets_the_meter_that_is_its_own():
    assert meter(CPU, RAPL | AMDGPU) == meter(MALI, RAPL) == ("powercap", 3.0, True)
    assert meter(RADEON, RAPL | AMDGPU) == ("hwmon amdgpu", 90.0, False)
    assert meter(MALI, sensors.files_in(PHONE)) == ("the battery", 2.0, False)
    for device, files in (RADEON, RAPL), (MALI, sensors.files_in(PHONE.replace("3\n", "2\n"))):
        with pytest.raises(Failure, match="no energy meter"):
            meter(device, files)


@pytest.mark.parametrize("wraps_at", [1e9, 25.0])
def test_a_counter_that_moves_in_steps_gives_the_joules_of_a_launch(wraps_at):
    """Each launch takes 3 ms at 100 W, and the counter moves every 0.1 s."""
    clock, launches = SimpleNamespace(s=0.0), itertools.count(1)

    def wait(event):
        clock.s = max(clock.s, 0.003 * event)

    driver = SimpleNamespace(flush=int, wait=wait, status=lambda _: 0)
    driver.now = lambda: lambda: clock.s * 1e9
    runner = SimpleNamespace(driver=driver, restore=int, enqueue=lambda: [next(launches)])
    stepping = meters.Meter("", lambda: clock.s // 0.1 * 10 % wraps_at, True)
    assert meters.joules(runner, 3.0, stepping, int) == pytest.approx(0.3, rel=0.03)


class Metered(FakeConnection):
    def __init__(self, watts):
        super().__init__()
        self.watts = watts

    def reply(self, request, times):
        if isinstance(request, p.Sustain):
            return tuple((ms * self.watts[ms],) * request.count for ms in times)
        return (
            p.Metered("a meter", 0)
            if isinstance(request, p.OpenMeter)
            else super().reply(request, times)
        )


@pytest.mark.parametrize(("watts", "thriftiest"), [(5, 12), (8.3, 10)], ids=["a gain", "a tie"])
def test_the_winners_by_time_and_by_energy_live_side_by_side(tmp_path, db, watts, thriftiest):
    path = write_quick_spec(tmp_path, params={"MS": [40, 12, 10]}, local=[32])
    connection, size = Metered({40: 10, 12: watts, 10: 10}), {"n": 640}

    def found(objective, **options):
        return autotune.lookup(path, connection.device, size, objective=objective, **options).config

    def tune(objective):
        planner = Planner(read_spec(path).aiming_at(objective), connection.device)
        return run_stages(Job(planner, size, [connection], [db], Settings(), CLEAN, Clock(), print))

    assert tune("time").energy is None
    assert found("energy") == {"MS": 10}
    with pytest.raises(autotune.NotTunedError, match="--objective energy"):
        found("energy", strict=True)
    result = tune("energy")
    assert result.best.time_ms == thriftiest
    assert result.energy.saving == pytest.approx(400 / min(12 * watts, 100), rel=0.01)
    tune("time")
    assert (found("time"), found("energy", strict=True)) == ({"MS": 10}, {"MS": thriftiest})
    assert len(store.read_all(db)[0].entries) == 2
    header = cli("db", "export", path, "--format", "c").stdout
    assert "int autotune_scale(" in header and "int autotune_scale_energy(" in header


def test_a_run_with_a_real_driver_and_a_meter_of_constant_power(tmp_path, monkeypatch):
    spec, power = write_quick_spec(tmp_path, local=[32], params={"BAD": [0, 1]}), tmp_path / "power"
    monkeypatch.setenv("AUTOTUNE_METER", str(power))
    assert "gives no number" in cli("run", spec, "--objective", "energy", status=2).stderr
    power.write_text("2000000\n")
    (result,) = run_json("run", spec, "--objective", "energy")["results"]
    assert result["best"]["config"] == {"BAD": 1} and result["energy"]["saving"] > 1
    assert result["energy"]["joules"] < result["energy"]["baseline_joules"]
