"""Running a captured launch again, as the program built it, and comparing byte for byte."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from autotune.backend.connection import Connection, connect
from autotune.backend.protocol import Check, Rounds, Task
from autotune.capture.data import file_of
from autotune.capture.places import Places
from autotune.errors import AutotuneError, DeviceError
from autotune.model.failure import Failure, Status
from autotune.model.measurement import Ratio
from autotune.model.plan import INPUTS, OUTPUTS
from autotune.model.trial import Config, Size
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.spec.read import make_spec
from autotune.spec.space import default_config
from autotune.tuning.folder import Captured, Site
from autotune.verify.final import compare
from autotune.verify.problem import pack

_BUDGET_MS = 500.0
_seeds = itertools.count()


def original(places: Places, name: str) -> Spec:
    stored, file = json.loads(places.original(name).read_bytes()), places.top / f"{name}.yaml"
    return make_spec(stored["keys"], name, str(file), file, stored["text"])


class Devices(ExitStack):
    """Connects to each when it is first needed."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[str, Connection | DeviceError] = {}

    def of(self, captured: Captured) -> Connection:
        if (key := captured.on.fingerprint) not in self._open:
            try:
                self._open[key] = self.enter_context(connect(captured.on))
            except DeviceError:
                self._open[key] = DeviceError("the driver that it was captured on is not here")
        if isinstance(found := self._open[key], DeviceError):
            raise found
        return found


class Replay:
    def __init__(self, connection: Connection, spec: Spec, size: Size, folder: Path) -> None:
        self._connection, self._size, self._folder = connection, size, folder
        self._planner = Planner(spec, connection.device)
        self.own = default_config(self._planner, size)
        """The program's config."""
        plan = self._planner.plan(size, self.own)
        slots, self.items = plan.slots, plan.steps[0].global_size
        inputs = {
            s.name: np.load(file_of(folder, s.name, False)) for s in slots if s.role in INPUTS
        }
        self.item = pack(slots, inputs, {}, {})

    def _task(self, config: Config) -> Task:
        if rule := self._planner.broken_rule(self._size, config):
            raise Failure(Status.REFUSED, f"it breaks {rule}")
        plan = self._planner.plan(self._size, config)
        return self._connection.task(self._planner.spec.source, plan)

    def check(self, config: Config) -> None:
        """Raises `Failure` unless every output is equal to the program's."""
        reply = self._connection.call(Check(task := self._task(config), outputs=True), self.item)
        outputs = (slot for slot in task.plan.slots if slot.role in OUTPUTS)
        for slot, got in zip(outputs, reply.blobs, strict=True):
            if not np.array_equal(got, np.load(file_of(self._folder, slot.name, True)).view("u1")):
                raise Failure(Status.WRONG, f"{slot.name} is not equal to the program's")

    def gain(self, config: Config) -> Ratio:
        def rounds(configs: Sequence[Config], count: int) -> list[list[float]]:
            request = Rounds(tuple(map(self._task, configs)), count, next(_seeds))
            return list(map(list, self._connection.call(request, self.item)))

        return compare(rounds, config, self.own, _BUDGET_MS).ratio


@contextmanager
def replaying(
    places: Places, name: str, captured: Captured, site: Site, devices: Devices
) -> Iterator[Replay]:
    connection, folder = devices.of(captured), places.top / name / str(captured.sites.index(site))
    replay = Replay(connection, original(places, name), site.size, folder)
    try:
        yield replay
    finally:
        connection.release(replay.item)


def differences(places: Places, manifest: Mapping[str, Captured]) -> dict[tuple[str, str], str]:
    """By spec and shape, why a launch does not replay with equal outputs; empty if it does."""
    found = {}
    with Devices() as devices:
        for name, captured in manifest.items():
            for site in captured.sites:
                try:
                    with replaying(places, name, captured, site, devices) as replay:
                        replay.check(replay.own)
                    found[name, site.shape] = ""
                except (Failure, AutotuneError) as problem:
                    found[name, site.shape] = str(problem)
    return found
