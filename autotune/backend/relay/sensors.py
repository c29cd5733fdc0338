"""How hot a phone is and what it draws, from whatever its shell may read."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Sequence

from autotune.backend.bench.meters import BATTERY
from autotune.model.thermal import Reading

CLOCKS = (
    "grep -sH . /sys/class/kgsl/kgsl-3d0/gpuclk /sys/class/devfreq/*/cur_freq "
    "/sys/kernel/gpu/gpu_clock"
)
_COOLERS = "/sys/class/thermal/cooling_device*"
PROBES = {
    "linux": f"{CLOCKS} {_COOLERS}/type {_COOLERS}/cur_state",
    "battery": "dumpsys battery",
    "status": "dumpsys thermalservice",
}
PATIENCE_S = 14
"""More than the 10 s that dumpsys gives a service, and less than a link may be silent."""
_GPU = r"[^\s:]{0,99}(?:gpu|mali|kgsl)"


def script(folder: str, probes: Collection[str]) -> str:
    """Runs them side by side. Each writes to a file, so one that hangs holds no stream open.

    `timeout` would leave the relay's process group, and so outlive the command.
    """
    asked = "".join(f"ask {name} {PROBES[name]} & " for name in probes)
    files = "".join(f" {name}.probe" for name in probes)
    return (
        f"exec 2>/dev/null; cd {shlex.quote(folder)} || exit; "
        f"ask() {{ name=$1; shift; sleep {PATIENCE_S} & timer=$!; "
        '{ "$@" >$name.probe; kill $timer; } >/dev/null & '
        "wait $timer && { kill $!; echo hung=$name; }; }; "
        f"{asked}wait; cat /dev/null{files}"
    )


def reading_script(patterns: Sequence[str], android: bool) -> str:
    """Many phones hide their battery's files from the shell, and tell the same through a service."""
    words = ("*".join(map(shlex.quote, pattern.split("*"))) for pattern in patterns)
    script = f"grep -sH -m1 . -- {' '.join(words)}"
    if android and any(pattern.endswith("/current_now") for pattern in patterns):
        asked = "dumpsys battery; echo current: $(cmd battery get -f current_now)"
        script += f"; [ -r {BATTERY}/current_now ] || {{ {asked}; }} 2>/dev/null"
    return script


def files_in(text: str) -> dict[str, str]:
    """What `reading_script` printed, with the service's answers as the files would have them."""
    found = dict(re.findall(r"(?m)^(/.*):(.{1,99})$", text))
    told = dict(re.findall(r"(?m)^ {0,8}(status|voltage|current): (-?\d{1,12})\s*$", text))
    if len(told) == 3:
        found[f"{BATTERY}/type"] = "Battery"
        found[f"{BATTERY}/status"] = "Discharging" if told["status"] == "3" else "Charging"
        found[f"{BATTERY}/voltage_now"] = f"{told['voltage']}000"
        found[f"{BATTERY}/current_now"] = told["current"]
    return found


def hung(text: str) -> list[str]:
    return [name for name in PROBES if f"hung={name}" in text.splitlines()]


def clock_mhz(text: str) -> float | None:
    found = re.search(rf"(?m)^/sys/{_GPU}\S{{0,99}}(?:clk|freq|clock):(\d{{1,12}})$", text)
    if not (found and (number := int(found[1]))):
        return None
    return number / (1e6 if number > 1e7 else 1e3 if number > 1e4 else 1)  # Hz, kHz or MHz


def parse(text: str) -> Reading:
    status = re.search(r"(?m)^Thermal Status: ([0-6])\s*$", text)
    battery = re.search(r"(?m)^ {0,8}temperature: (\d{1,3})\s*$", text)
    coolers = re.findall(rf"(?m)^/sys/class/thermal/(cooling_device\d+)/type:{_GPU}", text)
    active = re.findall(r"(?m)^/sys/class/thermal/(cooling_device\d+)/cur_state:[1-9]", text)
    return Reading(
        int(status[1]) if status else None,
        int(battery[1]) / 10 if battery else None,
        clock_mhz(text),
        not set(coolers).isdisjoint(active),
    )
