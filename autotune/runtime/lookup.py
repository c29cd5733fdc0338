"""`lookup`: the tuned parameters, for those who launch a kernel themselves."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from autotune.db import store
from autotune.model.device import Device
from autotune.model.plan import Plan, Role, Step
from autotune.model.trial import Config, Size
from autotune.paths import user_cache
from autotune.runtime.choice import Chooser
from autotune.runtime.offers import Match, Offer
from autotune.spec.criteria import digest
from autotune.spec.model import TIME
from autotune.spec.planner import Planner
from autotune.spec.read import SpecLike, read_spec


class Tuned(NamedTuple):
    """All that it takes to launch a kernel yourself. A pipeline's sizes are those of its first step."""

    config: Config
    options: list[str]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    match: Match
    size: Size
    source: str
    """With its headers in place."""
    launch: Plan
    """The rest: each argument's shape or value, and Arm's batch settings."""
    scalars: tuple[str, ...] = ()
    """The scalars that the config is right for with other values than the spec's."""
    cleared: tuple[str, ...] = ()
    """The outputs and the scratch that must be filled with zeros before the first step."""

    def __repr__(self) -> str:
        return f"Tuned({', '.join(f'{k}={v!r}' for k, v in self.as_json().items())})"

    @property
    def steps(self) -> tuple[Step, ...]:
        """Each launch, in order. `launch.args_of(step)` has its arguments."""
        return self.launch.steps

    def only(self, step: Step) -> "Tuned":
        plan = self.launch._replace(steps=(step,))
        return self._replace(global_size=step.global_size, local_size=step.local_size, launch=plan)

    def as_json(self) -> dict[str, Any]:
        data: dict[str, Any] = dict(zip(self._fields[:5], self, strict=False))
        if len(self.steps) != 1:
            data["steps"] = [
                dict(zip(Step._fields[:5], step, strict=False))
                | {"values": {s.name: s.value for s in step.own if s.role == Role.SCALAR}}
                for step in self.steps
            ]
        elif offset := self.steps[0].global_offset:
            data["global_offset"] = offset
        return data | ({"cleared": self.cleared} if self.cleared else {})


def tuned_as(planner: Planner, size: Size, offer: Offer) -> Tuned:
    spec, plan = planner.spec, planner.plan(size, offer.config)
    options = [*plan.options, *map(_include, spec.include_dirs)]
    cleared = (*offer.cleared, *(s.name for s in plan.arrays if s.value == 0))
    items, group = plan.steps[0][2:4] if plan.steps else ((), None)
    launch = spec.source, plan, offer.scalars, cleared
    return Tuned(offer.config, options, items, group, offer.match, size, *launch)


def _include(folder: Path) -> str:
    """PoCL finds no header in a quoted folder, so one that needs quotes is named by a link."""
    import tempfile

    awkward = re.compile(r"""[\s"'\\]""").search
    if not awkward(str(folder)):
        return f"-I{folder}"
    user = getattr(os, "getuid", int)()  # Windows has 0 for each
    for home in (user_cache() / "include", Path(tempfile.gettempdir(), f"autotune-{user}")):
        link = home.absolute() / digest(str(folder))
        if awkward(str(link)):
            continue
        with suppress(OSError):
            home.mkdir(0o700, parents=True, exist_ok=True)
            if home.lstat().st_uid == user:  # another user's link could lead anywhere
                with suppress(FileExistsError):
                    link.symlink_to(folder)
                return f"-I{link}"
    return f'-I"{folder}"'


def lookup(
    spec: SpecLike,
    device: Any = None,
    size: Mapping[str, Any] | None = None,
    *,
    db: store.PathLike | None = None,
    strict: bool = False,
    objective: str = TIME,
) -> Tuned:
    """The best known config for a size on a device.

    `device` is a pyopencl device, queue or context; or an index, part of a name or None, as for
    `--device`, which starts a worker to find it. `strict` raises unless the match is exact.
    """
    read = read_spec(spec).aiming_at(objective)
    size = read.size(size or {})
    planner, roots = Planner(read, device_of(device)), store.locate(db, read.folder)
    return tuned_as(planner, size, next(Chooser(planner, size, roots).choices(strict)))


def device_of(device: Any) -> Device:
    """The device as plain data, made ready for this process to build on."""
    if isinstance(device, Device):
        return device
    if device is None or isinstance(device, str | int):
        from autotune.backend.connection import connect

        with connect(device) as connection:
            found = connection.device
    else:
        from autotune.backend.opencl.discover import described

        found = described(device)
    if found.profile.needs_cpu_name:
        from autotune.backend.opencl import pocl

        pocl.prepare(found)
    return found
