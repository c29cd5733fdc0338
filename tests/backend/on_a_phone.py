"""The real adb and adbd. `test_phone.py` runs this within `tests.support.confined`."""

import json
import os
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import autotune
from autotune.backend.connection import connect, list_devices
from autotune.diagnose.bench import problem_on
from autotune.errors import DeviceError
from autotune.model.failure import Failure
from autotune.report.page import write_page
from autotune.report.terminal import summary
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.spec.space import default_config
from autotune.tuning import winner
from tests.support import confined
from tests.support.faults import FAULTS
from tests.support.phone import Phone, adb, adb_on_path
from tests.support.processes import journal_of, marked_with, wait_until
from tests.support.specs import RIGHT, cli, command, run_json, write_quick_spec

PLAIN = {"params": {"BAD": [0, 1], "ARM_BATCH_SIZE": [0]}, "local": [32]}
KINDS = (
    "one NaN",
    "overrun",
    "changes its input",
    "does not compile",
    "crashes",
    "hangs",
    "too much local memory",
)


@pytest.fixture(scope="session")
def path_with_adb(tmp_path_factory):
    return adb_on_path(tmp_path_factory.mktemp("adb"))


@pytest.fixture(scope="session")
def built_relays(tmp_path_factory):
    return tmp_path_factory.mktemp("native")


@pytest.fixture
def plug(tmp_path, monkeypatch, path_with_adb, standin_env, built_relays):
    """Plugs in a phone whose GPU is the stand-in. Nothing may be left on any at the end."""
    monkeypatch.setenv("PATH", path_with_adb)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "native").symlink_to(built_relays)
    phones = []

    def plug(**env):
        env = standin_env | {"STANDIN_LOG": str(tmp_path / "standin.log")} | env
        phones.append(phone := Phone(tmp_path / f"phone{len(phones)}", 6555 + len(phones), **env))
        adb("connect", phone.start().serial)
        return phone

    yield plug
    try:
        wait_until(lambda: not any(phone.processes() or phone.files() for phone in phones), 10)
    finally:
        adb("disconnect")
        for phone in phones:
            phone.switch_off()


@contextmanager
def posed(spec, remote):
    """A problem on the phone, and its default config."""
    spec = read_spec(spec)
    with connect(remote=remote) as connection:
        planner = Planner(spec, connection.device)
        config = default_config(planner, spec.sizes[0])
        with problem_on(connection, planner, spec.sizes[0], config) as problem:
            yield problem, config


def crossed():
    """Each byte passes this namespace's loopback twice: between a client, the server and adbd."""
    return int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0]) // 2


def test_each_obstacle_has_its_mend(tmp_path, plug, monkeypatch):
    def refusal(remote="adb://"):
        with pytest.raises(DeviceError) as caught:
            list_devices(remote, "python3")
        return str(caught.value)

    assert "USB debugging" in cli("devices", "--remote", "adb://", status=2).stderr
    bare = plug(OCL_ICD_VENDORS=str(tmp_path / "none"))
    assert "has no OpenCL device; use a phone whose maker" in refusal()
    other = plug()
    assert all(word in refusal() for word in ("several phones", bare.remote, other.remote))
    assert "no phone '$(touch x); -d'" in refusal("adb://$(touch x); -d")
    monkeypatch.setenv("ANDROID_SERIAL", other.serial)
    assert list_devices("adb://", "python3")[0][0].device_name == "Mali-G610 r0p0"
    monkeypatch.delenv("ANDROID_SERIAL")

    with monkeypatch.context() as patch:  # Debian's adbd asks nobody, and is not on USB
        patch.setenv("PATH", str(tmp_path))
        assert "install Android's platform tools" in refusal()
        for state, mend in ("unauthorized", "Allow USB"), ("no permissions (a); see [b]", "udev"):
            (tmp_path / "adb").write_text(f"#!/bin/sh\nprintf 'List\\nA1\\t{state}\\n'")
            (tmp_path / "adb").chmod(0o755)
            assert mend in refusal()


def test_each_fault_costs_one_check_and_arrays_cross_once(tmp_path, plug):
    phone, n = plug(STANDIN_EXIT="1"), 1 << 19
    bodies = [RIGHT, *(FAULTS[kind][0] for kind in KINDS)]
    body = "".join(f"\n#if KIND == {at}\n{text}\n#endif\n" for at, text in enumerate(bodies))
    params = {
        "KIND": list(range(len(bodies))),
        "BAD": [1],
        "FAULT": [0, 1, 2, 3],
        "ARM_BATCH_SIZE": [4],
    }
    spec = write_quick_spec(tmp_path, body, params=params, local=[32], sizes=[{"n": n}])
    cases = [({"KIND": at}, *FAULTS[kind][1:3]) for at, kind in enumerate(KINDS, 1)]
    cases += [({"FAULT": 1}, "compile", "died in the build: Abort")]
    cases += [({"FAULT": 2}, "timeout", "the build took longer than 1 s")]
    cases += [({"FAULT": 3}, "runtime", "event's status is CL_OUT_OF_RESOURCES")]
    with posed(spec, phone.remote) as (problem, config):
        start = crossed()
        problem.check(config)
        assert 2 * 4 * n < (before := crossed()) - start < 2.2 * 4 * n
        for change, status, message in cases:
            limits = {"launch": 1.0} | ({"build": 1.0} if change == {"FAULT": 2} else {})
            with pytest.raises(Failure) as caught:
                problem.check(config | change, again=False, **limits)
            assert caught.value.status == status and message in str(caught.value)
            problem.check(config)
        # What was damaged has come back to be described. No new worker got the arrays again.
        assert crossed() - before < 2.5 * 4 * n
        wait_until(lambda: len(phone.processes()) == 5, 10)  # the shell, its relay and a worker's
    assert "batch 4" in (tmp_path / "standin.log").read_text()


def test_a_hot_phone_is_waited_for_and_reported(tmp_path, plug, monkeypatch, caplog):
    phone, spec = plug(STANDIN_TIMER="42"), write_quick_spec(tmp_path, **PLAIN)
    phone.heat(3)
    trials_while_hot = []

    def cool():
        wait_until(lambda: "is hot" in caplog.text and "launching" in journal_of(tmp_path))
        time.sleep(1)
        trials_while_hot.append(journal_of(tmp_path).count("time_ms"))
        phone.heat(0)

    threading.Thread(target=cool, daemon=True).start()
    (result,) = autotune.tune(spec, {"n": 100_000}, remote="adb://")
    assert trials_while_hot == [0]
    assert (result.best.config["BAD"], result.timer) == (1, "host clock")
    assert result.heat.throttled_s > 1 and "severe, battery 31.2 C" in summary(result)
    write_page(None, tmp_path / "report.html", lambda device: None)
    assert '<img alt="Heat"' in (tmp_path / "report.html").read_text()

    monkeypatch.setattr(winner, "COOLING_S", 0.0)
    with posed(spec, "adb://") as (problem, config):
        problem.check(config)
        connection = problem.setup.connection
        call, rounds = connection.call, winner.timer_for(problem)
        assert len(rounds([config], 3)[0]) == 3
        monkeypatch.setattr(connection, "call", lambda *what: (phone.heat(1), call(*what))[1])
        with pytest.raises(DeviceError, match="too hot"):  # it became so during the samples
            rounds([config], 3)
        monkeypatch.setenv("AUTOTUNE_THERMAL_STATUS", "light")
        assert len(rounds([config], 3)[0]) == 3


def test_the_time_limit_ends_the_pause_that_a_slow_dumpsys_asks_for(tmp_path, plug):
    phone, spec = plug(), write_quick_spec(tmp_path, **PLAIN)
    phone.heat(3)
    (phone.folder / "dumpsys").write_text(f'#!/bin/sh\nsleep 1; cat {phone.folder}/"$1"')
    with pytest.raises(DeviceError, match=r"too hot.*STATUS=severe"):
        autotune.tune(spec, remote="adb://", time=1.5)
    assert "time_ms" not in journal_of(tmp_path)


def test_a_twin_takes_over_from_a_lost_link_until_that_is_back(tmp_path, plug, caplog, monkeypatch):
    monkeypatch.setattr("autotune.verify.examiner._PROBING_S", (0.0, 0.0))
    monkeypatch.setattr("autotune.tuning.job._FINAL_S", 0.2)
    one, two = plug(), plug()
    spec = write_quick_spec(tmp_path, **PLAIN)

    def progress(title, step, trials, best, left):
        if step == "searching" and len(trials) == 1:
            one.unplug()
        if step == "trying other sizes":  # the other has held the final, and is lost in its turn
            one.start()
            wait_until(lambda: "is back" in caplog.text)
            two.unplug()

    remotes = [one.remote, two.remote]
    (result,) = autotune.tune(spec, remote=remotes, strategy="exhaustive", progress=progress)
    assert result.best and len(result.trials) == 2 and not result.failures
    assert caplog.text.count("up to 10 minutes") == 2


def test_two_phones_and_every_command(tmp_path, plug):
    one, two = (
        plug(STANDIN_AS="adreno"),
        plug(STANDIN_AS="adreno", STANDIN_LOG=str(tmp_path / "two")),
    )
    params = {"BAD": [0, 1], "UNUSED": [1, 2]}
    spec = write_quick_spec(tmp_path, hints={"priority": "low"}, params=params, local=[32])
    words = "--remote", one.remote
    (result,) = run_json("run", spec, *words, "--remote", two.remote, "--strategy=exhaustive")[
        "results"
    ]
    assert result["best"]["config"]["BAD"] == 1 and result["timer"] == "events"
    assert result["device"]["hardware"].startswith("adreno-750") and not result["heat"]["throttled"]
    assert "launch" in (tmp_path / "two").read_text()
    assert "hint 40c9 40cc" in (tmp_path / "standin.log").read_text()
    facts = run_json("doctor", spec, *words)
    assert facts["match"] == "exact" and facts["heat"]["battery_c"] == 31.2
    done = subprocess.run(command("db", "verify", "--json", *words), capture_output=True)
    assert json.loads(done.stdout)["results"][0]["time_ms"] > 0
    cli("trace", spec, "--launches", 2, "-o", tmp_path / "trace.json", *words)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" and event["dur"] > 0 for event in events) == 4


def test_a_lost_link_is_waited_out_and_a_reboot_blames_what_ran(tmp_path, plug):
    phone, log = plug(), tmp_path / "standin.log"
    waits = f"while (BAD && ((volatile global float *)x)[0] < 2) {{}} {RIGHT}"
    params = {"BAD": [0, 1, 2], "ARM_BATCH_SIZE": [0]}
    spec = write_quick_spec(tmp_path, waits, params=params, local=[32])

    def once_it_hangs(problem, config, *blows):
        def strike():
            for blow in blows:
                wait_until(lambda: "launch" in log.read_text())
                hung = phone.processes()
                log.write_text("")
                blow()
                wait_until(lambda hung=hung: not set(hung) & set(phone.processes()))

        log.write_text("")
        threading.Thread(target=strike, daemon=True).start()
        with pytest.raises(Failure) as caught:
            problem.check(config, again=False, launch=600)
        return str(caught.value)

    def pull_the_cable():
        phone.unplug()
        wait_until(lambda: not phone.processes() and not phone.files())
        phone.start()

    def kill_the_server():
        for pid in marked_with("CONFINED"):
            with suppress(OSError):  # it has ended meanwhile
                if b"fork-server" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, 9)

    def reboot():
        phone.switch_off()
        (tmp_path / "boot").write_text("another\n")
        confined.mount(tmp_path / "boot", "/proc/sys/kernel/random/boot_id", flags=0x1000)
        phone.start()

    with posed(spec, "adb://") as (problem, config):
        problem.check(config)
        hangs = config | {"BAD": 1}
        assert "dropped twice" in once_it_hangs(problem, hangs, pull_the_cable, kill_the_server)
        problem.check(config)
        assert "rebooted" in once_it_hangs(problem, hangs, reboot)
        problem.check(config)
        assert len(phone.files()) == 1


def test_the_link_takes_a_hang_with_it_when_the_command_is_killed(tmp_path, plug):
    phone, log = plug(), tmp_path / "standin.log"
    keys = PLAIN | {"params": {"BAD": [1], "ARM_BATCH_SIZE": [0]}}
    spec = write_quick_spec(tmp_path, FAULTS["hangs"][0], **keys)
    words = command("run", spec, "--timeout", 600, "--remote", "adb://")
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: log.exists() and "launch 32" in log.read_text())
        assert phone.processes() and phone.files()
        process.kill()
