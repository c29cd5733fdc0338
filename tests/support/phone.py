"""The real adb, and the real adbd in a phone's place. Both start only within `confined`."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support import confined
from tests.support.processes import marked_with, wait_until

ROOT = Path(os.environ.get("AUTOTUNE_TEST_ADB") or Path(sys.prefix, "adb"))
"""Where .ci/adb has unpacked Debian's packages."""
TOOLS = ROOT / "usr/lib/android-sdk/platform-tools"
MISSING = "needs adb and adbd, which .ci/adb unpacks"


def confining(*command):
    return [sys.executable, "-m", "tests.support.confined", *map(str, command)]


def _script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def _tool(name):
    assert confined.is_confined(), "adb and adbd start only within tests.support.confined"
    libraries = ":".join(map(str, [*ROOT.glob("usr/lib/*-gnu*"), *ROOT.glob("usr/lib/*/android")]))
    return ["env", f"LD_LIBRARY_PATH={libraries}", str(TOOLS / name)]


def adb_on_path(folder):
    """Returns a PATH with an `adb` whose keys and log stay in the folder."""
    folder.mkdir(exist_ok=True)
    home = shlex.quote(str(folder))
    _script(folder / "adb", f'HOME={home} TMPDIR={home} exec {shlex.join(_tool("adb"))} "$@"')
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def adb(*words):
    assert confined.is_confined()
    return subprocess.run(["adb", *words], input=b"", capture_output=True, timeout=60)


class Phone:
    """`env` is the environment of its shell. Its `dumpsys` tells what `heat` was last given."""

    def __init__(self, folder, port=6555, **env):
        self.folder, self.port, self.daemon = folder, port, None
        self.serial = f"127.0.0.1:{port}"
        self.remote = f"adb://{self.serial}"
        self.env = env | {"ON_PHONE": f"{folder}/.", "PATH": f"{folder}:/usr/bin:/bin"}
        folder.mkdir()
        (folder / "battery").write_text("Current Battery Service state:\n  temperature: 312\n")
        _script(folder / "dumpsys", f'cat {shlex.quote(str(folder))}/"$1"')
        self.heat(0)

    def heat(self, status):
        (draft := self.folder / "draft").write_text(
            f"IsStatusOverride: false\nThermal Status: {status}\n"
        )
        draft.replace(self.folder / "thermalservice")

    def _listening(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    def start(self):
        env = os.environ | self.env | {"ADBD_PORT": str(self.port)}
        quiet = subprocess.DEVNULL
        self.daemon = subprocess.Popen(_tool("adbd"), 0, None, quiet, quiet, quiet, env=env)
        wait_until(self._listening)
        return self

    def unplug(self):
        self.daemon.kill()
        self.daemon.wait()

    def switch_off(self):
        """No process gets to clear up."""
        for number in signal.SIGSTOP, signal.SIGKILL:
            for pid in marked_with(self.env["ON_PHONE"]):
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        self.daemon.wait()

    def processes(self):
        """All but adbd."""
        return [pid for pid in marked_with(self.env["ON_PHONE"]) if pid != self.daemon.pid]

    def files(self):
        namespace = re.sub(r"\D", "", os.readlink("/proc/self/ns/pid"))
        bases = Path("/data/local/tmp"), Path(os.environ.get("TMPDIR", "/tmp")), Path("/tmp")
        return {path for base in bases for path in base.glob(f"autotune-relay{namespace}.*")}
