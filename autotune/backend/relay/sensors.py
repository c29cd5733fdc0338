"""How hot a phone is, from whatever its shell may read."""

from __future__ import annotations

import re

from autotune.model.thermal import Reading

CLOCKS = (
    "grep -sH . /sys/class/kgsl/kgsl-3d0/gpuclk /sys/class/devfreq/*/cur_freq "
    "/sys/kernel/gpu/gpu_clock"
)
ALL = (
    f"{CLOCKS} /sys/class/thermal/cooling_device*/type /sys/class/thermal/cooling_device*/cur_state;"
    " { dumpsys battery; dumpsys thermalservice; } 2>/dev/null"
)
_GPU = r"[^\s:]{0,99}(?:gpu|mali|kgsl)"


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
