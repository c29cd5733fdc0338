"""Finding the specs of a database's kernels. A database holds no paths, so we look around it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from autotune import paths
from autotune.errors import SpecError
from autotune.spec.model import Spec
from autotune.spec.read import read_spec


def _notes(root: Path, kernel: str) -> Path:
    return paths.user_cache() / "specs" / hashlib.sha256(bytes(root)).hexdigest()[:16] / kernel


def remember_spec(root: Path, spec: Spec) -> None:
    """Note, outside the database, which file this user has tuned into it."""
    if spec.path:
        with suppress(OSError):
            (folder := _notes(root, spec.name)).mkdir(parents=True, exist_ok=True)
            (folder / hashlib.sha256(bytes(spec.path)).hexdigest()[:16]).write_bytes(
                bytes(spec.path)
            )


def specs_for(
    root: Path, kernels: Collection[str], named: Sequence[str], *, neighbours: bool, bundled: bool
) -> dict[str, list[Spec]]:
    """The named specs, or else for each kernel those that this user has tuned here.

    `neighbours` adds files beside the database; they may be a stranger's, so their reference must
    not be run. `bundled` falls back on a bundled kernel of the same name.
    """
    found: dict[str, list[Spec]] = {}
    for spec in map(read_spec, named):
        found.setdefault(spec.name, []).append(spec)
    for kernel in () if named else kernels:
        places = [Path(os.fsdecode(note.read_bytes())) for note in _notes(root, kernel).glob("*")]
        if neighbours:
            places += [*root.parent.glob(f"{kernel}.y*ml"), *root.parent.glob(f"*/{kernel}.y*ml")]
        places = places or [paths.BUNDLE / "configs" / f"{kernel}.yaml"] * bundled
        for place in dict.fromkeys(place.resolve() for place in places):
            with suppress(SpecError):
                found[kernel] = [*found.get(kernel, []), read_spec(place)]
    return found
