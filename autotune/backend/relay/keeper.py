"""The agent's hold on the other machine: a folder with the relay and the arrays, and a pulse.

One shell there makes the folder, runs a relay, and removes the folder when that ends: because the
stream closed, or because it heard no pulse. Every other relay then ends too.
"""

from __future__ import annotations

import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

from autotune.backend import wire
from autotune.backend.install import advice
from autotune.backend.protocol import Machine
from autotune.backend.relay import adb, sensors
from autotune.backend.relay.build import TARGETS, Target, relay_for
from autotune.backend.relay.session import LinkLost, Session, hang_up
from autotune.errors import DeviceError
from autotune.model.thermal import Reading

_IDLE_S, _SILENCE_S, _START_S = 40, 20.0, 60.0
_SHUNNED_S = 120.0
"""For so long, a probe that hung counts as one that does not tell."""
_END = b"\nautotune facts end\n"
_ANDROID_DRIVERS = [
    f"{folder}/{{lib}}/{name}"
    for name in ("libOpenCL.so", "egl/libGLES_mali.so", "libPVROCL.so", "libOpenCL-pixel.so")
    for folder in ("/vendor", "/system/vendor", "/system")
]
_LINUX_DRIVERS = "libOpenCL.so.1", "libOpenCL.so", "libmali.so.1", "libmali.so", "libMali.so"
_FILES = {target.loader for target in TARGETS}
_FILES |= {path.format(lib=lib) for path in _ANDROID_DRIVERS for lib in ("lib", "lib64")}
# A folder whose shell is gone was left by a reboot; its name says in which container to look.
# It is one line, as some login shells need.
_SCRIPT = f"""trap '' HUP PIPE
for base in /data/local/tmp "$TMPDIR" /tmp; do [ -d "$base" ] && [ -w "$base" ] && break; done
base="$base/autotune-relay$(readlink /proc/self/ns/pid | tr -dc 0-9)"
for old in "$base".*.*; do pid=${{old%.*}}
grep -qs autotune-relay "/proc/${{pid##*.}}/cmdline" || {{ [ -O "$old" ] && rm -rf "$old"; }}; done
folder=$(mktemp -d "$base.$$.XXXXXX") || {{ echo; echo {_END.decode().strip()}; exit; }}
trap 'rm -rf "$folder"' EXIT; trap exit TERM
echo; echo "folder=$folder"; echo "machine=$(uname -m)"
echo "cores=$(nproc 2>/dev/null || grep -c ^processor /proc/cpuinfo)"
echo "boot=$(cat /proc/sys/kernel/random/boot_id)"
grep ^MemTotal /proc/meminfo; grep -s ^ID /etc/os-release
for file in {" ".join(sorted(_FILES))}; do [ -e $file ] && echo has=$file; done
echo; echo {_END.decode().strip()}
read size && dd bs=1 count=$size of="$folder/relay" 2>"$folder/log" || {{ cat "$folder/log" >&2; exit; }}
chmod 700 "$folder/relay" && "$folder/relay" """.replace("\n", "; ")


class Place(NamedTuple):
    """All that a worker needs to start a relay of its own."""

    shell: tuple[str, ...]
    folder: str
    target: Target
    drivers: tuple[str, ...]
    """The libraries to try, in order."""


def start(
    shell: Sequence[str], line: str, errors: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    return subprocess.Popen([*shell, line], 0, None, pipe, pipe, errors)


def file_name(key: str) -> str:
    """The start of the names of an item's arrays."""
    return re.sub(r"\W", "-", key) + "."


class Keeper:
    """`ssh` is the command that reaches a board, and empty for a phone."""

    def __init__(self, remote: str, ssh: Sequence[str]) -> None:
        serial = "" if ssh else adb.ready(remote.removeprefix(adb.SCHEME))
        shell = tuple(ssh) or adb.shell(serial)
        self._has_shell, self._shunned = False, dict[str, float]()
        with tempfile.TemporaryFile() as errors:
            self._process = start(shell, f"exec sh -c {shlex.quote(_SCRIPT)}", errors)
            try:
                self._install(remote, shell)
            except LinkLost:
                self.close()
                if self._has_shell:
                    mend = "It needs room in a temporary folder where programs may run"
                elif ssh:
                    mend = f"`ssh {remote}` must work, with a key that needs no prompt"
                else:
                    mend = adb.mend_for_shell(serial)
                said = wire.last_words(errors)
                raise DeviceError(f"{remote}: cannot start the relay: {said}\n{mend}") from None
            except BaseException:
                self.close()
                raise

    def _install(self, remote: str, shell: tuple[str, ...]) -> None:
        assert self._process.stdin and self._process.stdout
        with self._within(_START_S):
            facts = wire.skip_to(self._process.stdout, _END).decode(errors="replace")
        self._has_shell = bool(facts)

        def fact(pattern: str) -> str:
            return str(["", *re.findall(f"(?m)^{pattern}$", facts)][-1])

        if not (folder := fact(r"folder=(/[^\0\n]{0,999}/autotune-relay\d*\.\d+\.\w+)")):
            raise LinkLost
        files = _FILES.intersection(re.findall(r"(?m)^has=(.*)$", facts))
        target, drivers = choose(remote, fact(r"machine=(\w{1,20})"), files)
        self.place = Place(shell, folder, target, drivers)
        self.machine = Machine(
            int(fact(r"cores=([1-9]\d{0,3})") or 1),
            int(fact(r"MemTotal: *([1-9]\d{0,11}) kB") or 1 << 21) << 10,
            fact(r"boot=([\w-]{1,64})"),
            advice(systems=re.findall(r"\w+", " ".join(re.findall(r"(?m)^ID\w*=(.*)", facts)))),
            relayed=True,
        )
        program = relay_for(target).read_bytes()
        with self._within(_START_S):
            with suppress(OSError):  # it has ended, which the session will find
                sized = b"%d\n" % len(program) + program
                wire.write(self._process.stdin.fileno(), memoryview(sized))
            self._session = Session(self._process, target, idle_s=_IDLE_S)

    @contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        """A link that falls silent is cut, which ends the read that waits on it."""
        timer = threading.Timer(seconds, self._process.kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def pulse(self, dropped: Sequence[str], sense: bool) -> Reading | None:
        """Remove the arrays of these items, and with `sense` read the sensors."""
        folder = shlex.quote(self.place.folder)
        with self._within(_SILENCE_S):
            if dropped:
                self._session.shell(
                    " ".join(["rm -f", *(f"{folder}/{file_name(k)}*" for k in dropped)])
                )
            if sense:
                now = time.monotonic()
                probes = [name for name in sensors.PROBES if self._shunned.get(name, 0) <= now]
                text = self._session.shell(sensors.script(self.place.folder, probes))
                self._shunned |= dict.fromkeys(sensors.hung(text), now + _SHUNNED_S)
                return sensors.parse(text)
            self._session.send()
        return None

    def close(self) -> None:
        with suppress(OSError):
            hang_up(self._process)


def choose(remote: str, machine: str, files: set[str]) -> tuple[Target, tuple[str, ...]]:
    """What to build for, and where its driver may be. Some 64-bit phones have only a 32-bit one."""

    def present(target: Target) -> list[str]:
        paths = (path.format(lib="lib" + "64" * (target.word == 8)) for path in _ANDROID_DRIVERS)
        return [path for path in paths if path in files]

    if not (fitting := [t for t in TARGETS if machine in t.machines and t.loader in files]):
        raise DeviceError(
            f"{remote}: there is no relay for this system ({machine or 'unknown'}), only for Android "
            "and glibc Linux on arm64, armv7 and x86-64; a board can use Python with pyopencl instead"
        )
    target = max(fitting, key=lambda target: (target.android, bool(present(target))))
    return target, ("libOpenCL.so", *present(target)) if target.android else _LINUX_DRIVERS
