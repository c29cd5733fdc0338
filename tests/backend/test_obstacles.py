"""What may stand between a run and its device, with no phone: a script stands in for adb."""

import os
import signal
import subprocess
import tempfile
import threading

import pytest

from autotune import native
from autotune.backend import launchers
from autotune.backend.connection import Connection, LinkDown, Pool
from autotune.backend.link import Link
from autotune.backend.protocol import Item, ListDevices
from autotune.backend.relay import keeper, sensors
from autotune.clock import Clock
from autotune.errors import DeviceError, SpecError
from autotune.model.device import Device
from autotune.model.thermal import ACCEPTED, Reading
from autotune.report.terminal import summary
from autotune.tuning.result import Result
from tests.support.processes import wait_until


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_lost_link_blocks_no_call_and_is_given_up_at_ctrl_c_or_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.backend.link._ANSWER_S", 0.2)
    local, cable = launchers.to(None), tmp_path / "cable"
    board = script(tmp_path / "board", f'[ -e {cable} ] && exec "$@"')
    cable.touch()
    link = Link(local._replace(command=(board, *local.command), remote="board"))
    with Connection(link) as connection:
        assert link.sense().result(60) == Reading()
        (ctrl_c := threading.Event()).set()
        connection.begin({}, clock=Clock(None, ctrl_c))
        link._process.send_signal(signal.SIGSTOP)  # at first, a pulled cable is only silence
        with pytest.raises(LinkDown):
            connection.call(ListDevices())
        cable.unlink()
        link._process.kill()
        wait_until(lambda: connection.lost_at)
        for clock, why in (Clock(None, ctrl_c), "Ctrl-C"), (Clock(1e-3), "the time limit"):
            connection.begin({}, clock=clock)
            with pytest.raises(LinkDown, match=f"board: gave no answer by {why}"):
                connection.call(ListDevices())
            connection.cancel(Pool.RUN)
            connection.release(Item("unused", ""))


def test_a_probe_that_hangs_does_not_tell_and_hides_no_other(tmp_path, monkeypatch):
    script(tmp_path / "dumpsys", '[ $1 = battery ] && exec sleep 99; echo "Thermal Status: 3"')
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sensors, "PATIENCE_S", 1)
    line = sensors.script(str(tmp_path), ["battery", "status"])
    with subprocess.Popen(line, shell=True, stdout=subprocess.PIPE, process_group=0) as shell:
        text = shell.stdout.read().decode()
        os.killpg(shell.pid, 9)  # as the relay does when it ends
    assert sensors.hung(text) == ["battery"] and sensors.parse(text) == Reading(3)


def test_a_damaged_cache_is_mended_and_an_unwritable_one_is_done_without(tmp_path, monkeypatch):
    made = []

    def build():
        return native.cached("a", [], "", lambda file: made.append(file.write_text("whole")))

    assert build() == build() and len(made) == 1
    for damaged in ("", "who"):
        build().write_text(damaged)
        assert build().read_text() == "whole"
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOTUNE_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = build()
    assert path == build() and len(made) == 4 and not path.parents[1].stat().st_mode & 0o77
    path.parents[1].chmod(0o777)
    assert build().parents[1] != path.parents[1]


def test_the_accepted_status_is_a_name_or_a_number(monkeypatch):
    for text in ("Moderate", "2"):
        monkeypatch.setenv(ACCEPTED, text)
        assert Reading(3).throttled and not Reading(2).throttled
    for text in ("warm", "7", "-1"):
        monkeypatch.setenv(ACCEPTED, text)
        with pytest.raises(SpecError, match=f"{ACCEPTED}.*light, moderate"):
            launchers.to("board")
    assert "before any config was tried" in summary(Result("k", Device(), {}, []))


def test_each_message_names_its_own_cause(tmp_path, monkeypatch):
    def refusal(remote="adb://A1"):
        with pytest.raises(DeviceError) as caught:
            keeper.Keeper(remote, ())
        return str(caught.value)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ANDROID_HOME", str(tmp_path / "sdk"))
    monkeypatch.delenv("ANDROID_SDK_ROOT", raising=False)
    assert f"{tmp_path}/sdk/platform-tools (from ANDROID_HOME)" in refusal()
    for level, mend in (23, "Android 7 or later"), (34, "`adb -s A1 shell` must work"):
        answers = f"devices) printf 'A1\\tdevice\\n';; *getprop*.sdk) echo {level};;"
        answers += " connect*) echo refused;; *) echo closed >&2;;"
        script(tmp_path / "adb", f'case "$*" in {answers} esac')
        assert "closed\n" in (said := refusal()) and mend in said
    assert "(refused); check the address" in refusal("adb://phone:5555")
    monkeypatch.setenv("ANDROID_SERIAL", "old")
    assert "'old', which ANDROID_SERIAL names; unset" in refusal("adb://")
    with pytest.raises(SpecError, match="--remote-python"):
        launchers.to("adb://", "/x")
