"""Finding an energy meter among a Linux machine's files, and measuring a config with it."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from autotune.backend.bench.runner import Runner, finish
from autotune.model.device import Device
from autotune.model.failure import Failure, Status

Files = Callable[[Sequence[str]], Mapping[str, str]]
"""The text of each readable file that one of these patterns matches."""

BATTERY = "/sys/class/power_supply/battery"
_RAPL, _HWMON, _SUPPLY = "/sys/class/powercap/*", "/sys/class/hwmon/*", "/sys/class/power_supply/*"
_HWMON_FILES = "energy1_input", "power1_input", "power1_average"
_PLACES = (
    *(f"{_RAPL}/{name}" for name in ("name", "energy_uj")),
    *(f"{_HWMON}/{name}" for name in ("name", *_HWMON_FILES)),
    *(
        f"{_SUPPLY}/{name}"
        for name in ("type", "status", "power_now", "current_now", "voltage_now")
    ),
)
_GPU_CHIPS = {"amdgpu": "AMD|Advanced Micro", "i915": "Intel", "xe": "Intel", "nouveau": "NVIDIA"}
_BOARD_CHIPS = r"ina\d+|pac19\d+|macsmc.*|power_meter|scmi_sensors"
_QUICK_S, _GAUGE_S = 0.5, 3.0
"""A run spans several of NVML's steps of 0.1 s; a battery's gauge takes about a second for one."""
_SETTLING, _PATIENCE = 0.15, 6
_BATCH_MS, _MAX_BATCH, _READINGS = 5.0, 2000, 30
"""The meter is read after each batch. Few or long ones would blur the moments of a counter's steps."""
NEEDED = (
    "an NVIDIA GPU needs NVML (install the 'nvml' extra); a CPU needs a readable "
    "/sys/class/powercap/*/energy_uj, often root's alone; a board or an AMD GPU needs a power sensor "
    "in /sys/class/hwmon; a phone must run on its battery, with adb over Wi-Fi. "
    "AUTOTUNE_METER may name a file that counts microjoules or gives microwatts"
)


class Meter(NamedTuple):
    name: str
    read: Callable[[], float]
    counts: bool
    """Whether it reads joules so far, or else watts."""
    run_s: float = _QUICK_S


def _of_files(name: str, paths: Sequence[str], files: Files, run_s: float = _QUICK_S) -> Meter:
    """The sum of files in millionths of a joule or a watt. A current is taken times its voltage."""
    volts = {path: re.sub("current_now$", "voltage_now", path) for path in paths}

    def read() -> float:
        texts = files([*{*paths, *volts.values()}])
        try:
            scales = (
                1 if volts[path] == path else float(texts[volts[path]]) / 1e6 for path in paths
            )
            return sum(abs(float(texts[p])) * s for p, s in zip(paths, scales, strict=True)) / 1e6
        except (KeyError, ValueError):
            raise Failure(Status.REFUSED, f"the meter {paths[0]} gives no number") from None

    return Meter(name, read, "energy" in paths[0].rpartition("/")[2], run_s)


def _meters(device: Device, files: Files) -> Iterator[Meter]:
    """The nearest to the device first. A processor's or a board's is none for a separate card."""
    found = files(_PLACES)

    def sensors(label: str, pattern: str, *names: str) -> list[str]:
        labelled = (path for path in sorted(found) if path.endswith(f"/{label}"))
        folders = [
            p.removesuffix(label) for p in labelled if re.fullmatch(pattern, found[p].strip())
        ]
        each = ([f + name for f in folders if f + name in found] for name in names)
        return next(filter(None, each), [])

    chips = (c for c, maker in _GPU_CHIPS.items() if re.search(maker, device.device_vendor))
    for chip in () if device.is_cpu else chips:
        if paths := sensors("name", chip, *_HWMON_FILES):
            yield _of_files(f"hwmon {chip}", paths, files)
    if not (device.is_cpu or device.shared_memory):
        return
    # The same packages may be listed again, by way of memory-mapped registers.
    if paths := [p for p in sensors("name", r"package-.*", "energy_uj") if "mmio" not in p]:
        yield _of_files("powercap", paths, files)
    if paths := sensors("name", _BOARD_CHIPS, *_HWMON_FILES):
        yield _of_files("hwmon", paths, files)
    paths = sensors("status", "Discharging", "power_now", "current_now")
    paths = [p for p in paths if found.get(f"{p.rpartition('/')[0]}/type", "").strip() == "Battery"]
    if paths:
        yield _of_files("the battery", paths[:1], files, _GAUGE_S)


def find_meter(device: Device, files: Files, own: Meter | None, named: str) -> Meter:
    """`own` is the vendor's, and `named` a file that the user has chosen."""
    meter = _of_files(named, [named], files) if named else own or next(_meters(device, files), None)
    if not meter:
        raise Failure(Status.REFUSED, f"no energy meter was found: {NEEDED}")
    meter.read()
    return meter


def joules(runner: Runner, time_ms: float, meter: Meter, arm: Callable[[], None]) -> float:
    """Of one launch among many in a row, whatever the device draws when idle included."""
    driver = runner.driver

    def now() -> float:
        return driver.now()() / 1e9

    began = now()
    meter.read()
    batch_ms = max(_BATCH_MS, 2e3 * (now() - began))
    batch = min(math.ceil(batch_ms / max(time_ms, 1e-3)), _MAX_BATCH)

    def enqueue() -> object:
        for _ in range(batch):
            runner.restore()
            event = runner.enqueue()[-1]
        driver.flush()
        return event

    began, running, readings = now(), enqueue(), list[tuple[float, float]]()
    ends: list[float] = []
    while True:
        arm()
        following = enqueue()  # so that the device is busy while the meter is read
        finish(driver, running)
        running, spent = following, now() - began
        if spent > _SETTLING * meter.run_s:
            ends.append(spent)
            readings.append((spent, meter.read()))
        watts = _watts(readings, meter.counts) if ends[1:] else 0
        if spent > meter.run_s * (1 if watts and ends[_READINGS:] else _PATIENCE) and ends[2:]:
            break
    finish(driver, running)
    if not watts:
        raise Failure(Status.REFUSED, f"the meter ({meter.name}) shows no energy being used")
    return watts * (ends[-1] - ends[0]) / (len(ends) - 1) / batch


def _watts(readings: Sequence[tuple[float, float]], counts: bool) -> float:
    """A counter moves in steps, so it is read from its first step to its last. It may wrap round."""
    if not counts:
        return fmean(value for _, value in readings)
    steps = [new for old, new in itertools.pairwise(readings) if new[1] != old[1]]
    pairs = itertools.pairwise(steps)
    spans = [(b[0] - a[0], b[1] - a[1]) for a, b in pairs if b[1] > a[1]]
    return sum(used for _, used in spans) / sum(time for time, _ in spans) if spans else 0.0
