"""Finding a phone through the system's `adb`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from autotune.errors import DeviceError, SpecError

SCHEME = "adb://"
_PATIENCE_S, _MAX_LISTED, _ANDROID_7 = 30, 50, 24
_MENDS = {
    "unauthorized": "has not authorised this computer; unlock it and accept 'Allow USB debugging?'",
    "no permissions": "may not be opened by this user; install the udev rules (on Debian: apt "
    "install android-sdk-platform-tools-common), join the group plugdev, and plug it in again",
    "offline": "is offline; plug it in again, or run: adb reconnect offline",
}


def program() -> str:
    sdks = {name: os.environ.get(name) for name in ("ANDROID_HOME", "ANDROID_SDK_ROOT")}
    folders = {name: Path(sdk, "platform-tools") for name, sdk in sdks.items() if sdk}
    for folder in (None, *folders.values()):
        if found := shutil.which("adb", path=folder):
            return found
    looked = "".join(f", nor in {folder} (from {name})" for name, folder in folders.items())
    otherwise = f"correct {' or '.join(folders)}" if folders else "set ANDROID_HOME"
    raise DeviceError(
        f"--remote: there is no adb on PATH{looked}; install Android's platform tools (apt install "
        f"adb, or brew install android-platform-tools), or {otherwise}"
    )


def _run(*words: str) -> str:
    command, mend = [program(), *words], "run `adb kill-server`, and try again"
    try:
        done = subprocess.run(command, input=b"", capture_output=True, timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        raise DeviceError(f"`adb {' '.join(words)}` does not answer; {mend}") from None
    if done.returncode and words[0] == "devices":
        said = done.stderr[-500:].decode(errors="replace").strip()
        raise DeviceError(f"`adb devices` failed: {said}\n{mend}")
    return done.stdout.decode(errors="replace")


def _states() -> dict[str, str]:
    rows = (line.partition("\t") for line in _run("devices").splitlines())
    return {serial[:200]: state.strip()[:200] for serial, tab, state in rows if tab}


def ready(serial: str) -> str:
    """The serial number of the phone that is meant, if it can be used. Empty means the only one."""
    named, serial = serial, serial or os.environ.get("ANDROID_SERIAL", "")
    if not serial.isprintable():
        raise SpecError(f"--remote: {serial!r} is no serial number; see `adb devices`")
    states = _states()
    # adb forgets a phone on the network when its server ends, and is slow to try an offline one.
    networked, said = re.fullmatch(r"[\w\[][\w.:\]-]*:\d+", serial), ""
    if networked and states.get(serial, "offline") == "offline":
        if serial in states:
            _run("disconnect", serial)
        said = _run("connect", serial).strip()[:200]
        states = _states()
    rows = [f"\n  --remote {SCHEME}{name}  ({state})" for name, state in states.items()]
    listed = "".join(rows[:_MAX_LISTED])
    if not serial and len(states) > 1:
        raise DeviceError(f"adb sees several phones; name one, or repeat --remote:{listed}")
    if (serial := serial or next(iter(states), "")) not in states:
        mend = "plug it in with a data cable, and turn on USB debugging in its Developer options"
        which, others = f" '{serial}'" * bool(serial), f"; or use:{listed}" * bool(listed)
        if networked:
            which += f" ({said})" * bool(said)
            mend = "check the address and the port under Wireless debugging, and `adb pair` it once"
        if serial and not named:
            which, mend = f"{which}, which ANDROID_SERIAL names", f"unset that, or {mend}"
        raise DeviceError(f"adb sees no phone{which}; {mend}{others}")
    if (state := states[serial]) != "device":
        otherwise = f"is in the state '{state}'; start Android on it, and unlock it"
        mend = _MENDS.get(re.split(r" [(\[]|;", state)[0], otherwise)
        raise DeviceError(f"the phone {serial} {mend}")
    return serial


def mend_for_shell(serial: str) -> str:
    """For a phone that is listed, but gives no shell."""
    level = _run("-s", serial, "shell", "getprop ro.build.version.sdk").strip()
    if re.fullmatch(r"[0-9]{1,3}", level) and int(level) < _ANDROID_7:
        return "It needs Android 7 or later"
    return f"`adb -s {serial} shell` must work; connect the phone again, and unlock it"


def shell(serial: str) -> tuple[str, ...]:
    """Takes a command line. -T, from Android 7 on, keeps bytes as they are and errors apart."""
    return program(), "-s", serial, "shell", "-T"
