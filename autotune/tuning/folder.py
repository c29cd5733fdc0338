"""A folder of specs, and what a capture says of them: their device, and where the time went."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autotune.db.store import write_atomically
from autotune.errors import SpecError
from autotune.model.device import Device
from autotune.model.trial import Size

MANIFEST, _FORMAT = "capture.json", 1


@dataclass
class Site:
    """One size of a captured spec: the program's launches that it stands for."""

    size: Size
    shape: str
    """The layer's hash of the kernel's name, the device and every size."""
    local: list[int]
    """The program's own; empty for NULL."""
    pinned: dict[str, str]
    """By its place, the layer's hash of each integer argument that was the same in every launch."""
    count: int
    seconds: float


@dataclass
class Captured:
    """One spec."""

    kernel: str
    program: str
    """The layer's hash of the build."""
    device: dict[str, Any]
    held: str
    """Why `apply` may never change its launches, if so."""
    sites: list[Site] = field(default_factory=list)

    @property
    def on(self) -> Device:
        return Device(**self.device)


def read_manifest(folder: Path) -> dict[str, Captured]:
    """By the spec's name. Empty for a folder that is no capture. A user may have deleted specs."""
    if not os.path.isfile(path := folder / MANIFEST):
        return {}
    try:
        if (data := json.loads(path.read_bytes()))["format"] != _FORMAT:
            raise ValueError("it has another format")
        return {
            name: Captured(**keys | {"sites": [Site(**site) for site in keys["sites"]]})
            for name, keys in data["specs"].items()
            if (folder / f"{name}.yaml").exists()
        }
    except (ValueError, TypeError, KeyError, AttributeError) as problem:
        why = f"cannot be read ({problem}); capture the program again into a new folder"
        raise SpecError(f"{path}: {why}") from None


def write_manifest(folder: Path, specs: Mapping[str, Captured]) -> None:
    data = {"format": _FORMAT, "specs": {name: asdict(spec) for name, spec in specs.items()}}
    write_atomically(folder / MANIFEST, json.dumps(data, indent=1))


def specs_in(folder: str | os.PathLike[str]) -> list[Path]:
    def specs(paths: Iterable[Path]) -> Iterable[Path]:
        for path in (path for path in paths if path.name[0] != "." and path.is_file()):
            t1 = path.suffix == ".json" and b"KernelSpecification" in path.read_bytes()
            yield from [path] * (t1 or path.suffix in (".yaml", ".yml"))

    if not (found := sorted(specs(Path(folder).iterdir()))):
        mend = f"to fill it, run: autotune capture -o {folder} -- PROGRAM"
        raise SpecError(f"{folder}: has no spec (*.yaml); {mend}")
    return found
