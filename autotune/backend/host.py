"""The machine that a worker's device is in."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from glob import glob
from typing import Protocol

from autotune.backend.bench.ceilings import real_clock_mhz
from autotune.backend.bench.meters import Meter
from autotune.backend.deadline import Deadline, Phase
from autotune.backend.driver import Driver
from autotune.backend.opencl import nvml, pocl
from autotune.backend.opencl.discover import all_devices, described
from autotune.backend.opencl.pyopencl_driver import open_driver
from autotune.backend.wire import Header
from autotune.model.device import Device


class Host(Protocol):
    def begin(self, header: Header) -> None:
        """Before each request."""

    def arm(self, phase: Phase, seconds: float) -> None: ...
    def devices(self) -> list[Device]: ...
    def open(self, index: int, hints: dict[str, str]) -> Driver: ...
    def clock_mhz(self, device: Device) -> float | None: ...
    def files(self, patterns: Sequence[str]) -> dict[str, str]: ...
    def meter(self, index: int) -> Meter | None:
        """The vendor's own."""


class OwnHost:
    """The one that the worker runs on."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline

    def begin(self, header: Header) -> None:
        for name, text in header["env"].items():
            os.environ.update({name: text}) if text else os.environ.pop(name, None)
        if header["times"]:
            pocl.pin_threads()

    def arm(self, phase: Phase, seconds: float) -> None:
        self._deadline.arm(phase, seconds)

    def devices(self) -> list[Device]:
        return list(map(described, all_devices()))

    def open(self, index: int, hints: dict[str, str]) -> Driver:
        return open_driver(all_devices()[index], hints)

    def clock_mhz(self, device: Device) -> float | None:
        return real_clock_mhz(device)

    def files(self, patterns: Sequence[str]) -> dict[str, str]:
        found = {}
        for path in (path for pattern in patterns for path in glob(pattern) or [pattern]):
            with suppress(OSError, ValueError), open(path) as file:
                found[path] = file.readline(99)
        return found

    def meter(self, index: int) -> Meter | None:
        return nvml.meter_of(all_devices()[index])
