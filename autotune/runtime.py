"""`lookup` and `load`: the tuned parameters, and the tuned kernel. No Optuna, no click."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from autotune.choice import Choice, Chooser
from autotune.db import store
from autotune.errors import DeviceError
from autotune.launch import Launch
from autotune.opencl.device import Device
from autotune.spec.plan import Planner
from autotune.spec.read import SpecLike, read_spec
from autotune.trial import Config, Size

if TYPE_CHECKING:
    import pyopencl as cl

    from autotune.kernel import Kernel
    from autotune.worker.rig import Rig


class Tuned(NamedTuple):
    """All that it takes to launch a kernel yourself."""

    config: Config
    options: list[str]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    match: str
    """exact, size (borrowed from another size), driver (from another driver) or default."""
    size: Size
    source: str
    """With its headers in place."""
    launch: Launch
    """The rest: each argument's shape or value, and Arm's batch settings."""
    scalars: tuple[str, ...] = ()
    """The scalars that the config is right for with other values than the spec's."""
    cleared: tuple[str, ...] = ()
    """The outputs that must be filled with zeros before each launch."""

    def __repr__(self) -> str:
        return f"Tuned({', '.join(f'{k}={v!r}' for k, v in self.as_json().items())})"

    def as_json(self) -> dict[str, Any]:
        cleared = {"cleared": self.cleared} if self.cleared else {}
        return dict(zip(self._fields[:5], self, strict=False)) | cleared


def choices(
    planner: Planner,
    size: Size,
    roots: Sequence[Path],
    strict: bool,
    rig: Rig | None = None,
    default_only: bool = False,
) -> Iterator[Tuned]:
    for choice in Chooser(planner, size, roots, rig).choices(strict, default_only):
        yield tuned_as(planner, size, choice)


def tuned_as(planner: Planner, size: Size, choice: Choice) -> Tuned:
    spec, launch = planner.spec, planner.launch(size, choice.config)
    options = [*launch.options, *map(_include, spec.include_dirs)]
    sizes = launch.global_size, launch.local_size
    return Tuned(
        choice.config, options, *sizes, choice.match, size, spec.source, launch, *choice[2:]
    )


def _include(folder: Path) -> str:
    """PoCL finds no header in a quoted folder, so one that needs quotes is named by a link."""
    import hashlib
    import os
    import re
    import tempfile
    from contextlib import suppress

    from autotune.paths import user_cache

    awkward = re.compile(r"""[\s"'\\]""").search
    if not awkward(str(folder)):
        return f"-I{folder}"
    for home in (user_cache() / "include", Path(tempfile.gettempdir(), f"autotune-{os.getuid()}")):
        link = home.absolute() / hashlib.sha256(bytes(folder)).hexdigest()[:16]
        if awkward(str(link)):
            continue
        with suppress(OSError):
            home.mkdir(0o700, parents=True, exist_ok=True)
            if home.lstat().st_uid == os.getuid():  # another user's link could lead anywhere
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
) -> Tuned:
    """The best known config for a size on a device.

    `device` is a pyopencl device, queue or context; or an index, part of a name or None, as for
    `--device`, which starts a worker to find it. `strict` raises unless the match is exact.
    """
    read = read_spec(spec)
    size = read.size(size or {})
    return next(
        choices(Planner(read, _device(device)), size, store.locate(db, read.folder), strict)
    )


def _device(device: Any) -> Device:
    if isinstance(device, Device):
        return device
    if device is None or isinstance(device, str | int):
        from autotune.opencl.discover import make_ready
        from autotune.worker.rig import open_rig

        with open_rig(device) as rig:
            return make_ready(rig.device)
    from autotune.opencl.discover import described

    return described(device)


def load(
    spec: SpecLike,
    queue: cl.CommandQueue,
    db: store.PathLike | None = None,
    *,
    strict: bool = False,
) -> Kernel:
    """A callable that runs the kernel on `queue` with the best known config for each size."""
    from autotune.kernel import Kernel

    read = read_spec(spec)
    return Kernel(read, queue, store.locate(db, read.folder), strict)


def context(device: Any = None, spec: SpecLike | None = None) -> cl.Context:
    """A context like the tuner's: on the same default device, and with the spec's Qualcomm hints.

    `device` is as for `lookup`.
    """
    from autotune.opencl import vendor
    from autotune.opencl.discover import all_devices, described

    wanted, handles = _device(device), all_devices()
    same = sorted((h for h in handles if described(h) == wanted), key=lambda h: h != device)
    if not same:
        raise DeviceError(f"this process does not see the device {wanted.device_name}")
    return vendor.context(same[0], read_spec(spec).hints if spec else {})
