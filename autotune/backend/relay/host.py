"""The other machine, as one worker sees it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from functools import cached_property

from autotune.backend.deadline import Deadline, Phase
from autotune.backend.driver import Driver
from autotune.backend.relay import sensors
from autotune.backend.relay.devices import Described, find_devices
from autotune.backend.relay.driver import Relayed
from autotune.backend.relay.keeper import Place, start
from autotune.backend.relay.memory import Stash
from autotune.backend.relay.session import Session
from autotune.backend.wire import Header, Message
from autotune.errors import DeviceError
from autotune.model.device import Device


class RelayHost:
    def __init__(self, place: Place, store: Mapping[str, Message], deadline: Deadline) -> None:
        process = start(place.shell, f"exec {shlex.quote(f'{place.folder}/relay')}")
        self._place, self._session = place, Session(process, place.target, deadline)
        self._stash = Stash(self._session, place.folder, store)

    def begin(self, header: Header) -> None:
        self.arm(Phase.OPEN, header["deadlines"]["open"])
        self._stash.prune()
        if header["times"] and "_found" not in vars(self):  # see `pocl.pin_threads`
            self._session.call("setenv", "POCL_AFFINITY", "1", 0)

    def arm(self, phase: Phase, seconds: float) -> None:
        self._session.arm(phase, seconds)

    @cached_property
    def _found(self) -> list[Described]:
        return find_devices(self._session, self._place.drivers)

    def devices(self) -> list[Device]:
        return [device.describe() for device in self._found]

    def open(self, index: int, hints: dict[str, str]) -> Driver:
        if index >= len(self._found):
            raise DeviceError("the driver no longer lists the device")
        return Relayed(self._found[index], hints, self._stash, self._place.folder)

    def clock_mhz(self, device: Device) -> float | None:
        return None if device.is_cpu else sensors.clock_mhz(self._session.shell(sensors.CLOCKS))

    def files(self, patterns: Sequence[str]) -> dict[str, str]:
        script = sensors.reading_script(patterns, self._place.target.android)
        return sensors.files_in(self._session.shell(script))

    def meter(self, index: int) -> None:
        return None
