"""Finding a phone through the system's `adb`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from autotune.errors import DeviceError, SpecError

SCHEME = "adb://"
_PATIENCE_S, _MAX_LISTED = 30, 50
_MENDS = {
    "unauthorized": "has not authorised this computer; unlock it and accept 'Allow USB debugging?'",
    "no permissions": "may not be opened by this user; install the udev rules (on Debian: apt "
    "install android-sdk-platform-tools-common), join the group plugdev, and plug it in again",
    "offline": "is offline; plug it in again, or run: adb reconnect offline",
}


def program() -> str:
    sdks = filter(None, map(os.environ.get, ("ANDROID_HOME", "ANDROID_SDK_ROOT")))
    for folder in (None, *(Path(sdk, "platform-tools") for sdk in sdks)):
        if found := shutil.which("adb", path=folder):
            return found
    raise DeviceError(
        "--remote: there is no adb on PATH; install Android's platform tools (apt install adb, or "
        "brew install android-platform-tools), or set ANDROID_HOME"
    )


def _run(*words: str) -> str:
    command, mend = [program(), *words], "run `adb kill-server`, and try again"
    try:
        done = subprocess.run(command, input=b"", capture_output=True, timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        raise DeviceError(f"`adb {words[0]}` does not answer; {mend}") from None
    if done.returncode and words[0] == "devices":
        said = done.stderr[-500:].decode(errors="replace").strip()
        raise DeviceError(f"`adb devices` failed: {said}\n{mend}")
    return done.stdout.decode(errors="replace")


def _states() -> dict[str, str]:
    rows = (line.partition("\t") for line in _run("devices").splitlines())
    return {serial[:200]: state.strip()[:200] for serial, tab, state in rows if tab}


def ready(serial: str) -> str:
    """The serial number of the phone that is meant, if it can be used. Empty means the only one."""
    serial = serial or os.environ.get("ANDROID_SERIAL", "")
    if not serial.isprintable():
        raise SpecError(f"--remote: {serial!r} is no serial number; see `adb devices`")
    states = _states()
    # adb forgets a phone on the network when its server ends, and is slow to try an offline one.
    if re.fullmatch(r"[\w\[][\w.:\]-]*:\d+", serial) and states.get(serial, "offline") == "offline":
        if serial in states:
            _run("disconnect", serial)
        _run("connect", serial)
        states = _states()
    rows = [f"\n  --remote {SCHEME}{name}  ({state})" for name, state in states.items()]
    listed = "".join(rows[:_MAX_LISTED])
    if not serial and len(states) > 1:
        raise DeviceError(f"adb sees several phones; name one, or repeat --remote:{listed}")
    if (serial := serial or next(iter(states), "")) not in states:
        mend = "plug it in with a data cable, and turn on USB debugging in its Developer options"
        which, others = f" '{serial}'" * bool(serial), f"; or use:{listed}" * bool(listed)
        raise DeviceError(f"adb sees no phone{which}; {mend}{others}")
    if (state := states[serial]) != "device":
        otherwise = f"is in the state '{state}'; start Android on it, and unlock it"
        mend = _MENDS.get(re.split(r" [(\[]|;", state)[0], otherwise)
        raise DeviceError(f"the phone {serial} {mend}")
    return serial


def shell(serial: str) -> tuple[str, ...]:
    """Takes a command line. -T, from Android 7 on, keeps bytes as they are and errors apart."""
    return program(), "-s", serial, "shell", "-T"
