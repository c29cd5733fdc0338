"""Finding the specs of a database's kernels. A database holds no paths, so we look around it."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autotune import paths
from autotune.errors import SpecError
from autotune.spec.criteria import digest
from autotune.spec.model import Spec
from autotune.spec.read import name_of, read_spec

_MAX_FOLDERS = 20_000
_SUFFIXES = (".yaml", ".yml", ".json")


def place_of(root: Path, spec: Spec) -> str:
    """A hash of where a spec is: within the project that it shares with the database, if any."""
    if not spec.path:
        return ""
    if spec.path.parent == paths.BUNDLE / "configs":
        return digest(f"configs/{spec.path.name}")
    checkout = next((top for top in root.parents if (top / ".git").exists()), root.parent)
    for top in (root.parent, checkout):
        if spec.path.is_relative_to(top):
            return digest(spec.path.relative_to(top).as_posix())
    return digest(spec.path.as_posix())


def _notes(root: Path, kernel: str) -> Path:
    return paths.user_cache() / "specs" / hashlib.sha256(bytes(root)).hexdigest()[:16] / kernel


def remember_spec(root: Path, spec: Spec) -> None:
    """Note, outside the database, which file this user has tuned into it."""
    if spec.path:
        with suppress(OSError):
            (folder := _notes(root, spec.name)).mkdir(parents=True, exist_ok=True)
            (folder / digest(str(spec.path))).write_bytes(bytes(spec.path))


@dataclass
class Namesakes:
    """The specs whose entries share one file of a database."""

    specs: list[Spec] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    """Why some files of that name cannot be read."""

    def add(self, place: Path) -> None:
        if os.path.isfile(place) and place.resolve() not in (spec.path for spec in self.specs):
            try:
                self.specs.append(read_spec(place))
            except SpecError as problem:
                self.broken += [str(problem)] * (str(problem) not in self.broken)

    def add_tuned(self, root: Path, kernel: str) -> None:
        for note in sorted(_notes(root, kernel).glob("*")):
            self.add(Path(os.fsdecode(note.read_bytes())))


def known(root: Path, kernels: Collection[str], named: Sequence[str]) -> dict[str, Namesakes]:
    """The named specs, or else for each kernel those that this user has tuned here."""
    found = {kernel: Namesakes() for kernel in (() if named else sorted(kernels))}
    for kernel, group in found.items():
        group.add_tuned(root, kernel)
    for spec in map(read_spec, named):
        found.setdefault(spec.name, Namesakes()).specs.append(spec)
    return found


def add_neighbours(root: Path, found: dict[str, Namesakes]) -> None:
    """Those near the database or each other. They may be a stranger's: never run their reference."""
    nearby = [p for each in found.values() for s in each.specs if s.path for p in _siblings(s.path)]
    for place in (*_files_below(root.parent), *nearby):
        group = None if place.is_relative_to(root) else found.get(name_of(place.stem))
        if group and (place.suffix != ".json" or b"KernelSpecification" in _start_of(place)):
            group.add(place)
    for kernel, group in found.items():
        group.add_tuned(root, kernel)


def add_bundled(found: dict[str, Namesakes]) -> None:
    """For the kernels that have no other spec."""
    for kernel, group in found.items():
        if not (group.specs or group.broken):
            group.add(paths.BUNDLE / "configs" / f"{kernel}.yaml")


def _siblings(spec: Path) -> Iterator[Path]:
    with suppress(OSError):
        yield from (folder / spec.name for folder in spec.parent.parent.iterdir())


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 20)
    return b""


def _files_below(top: Path) -> Iterator[Path]:
    for folder, below, files in itertools.islice(os.walk(top), _MAX_FOLDERS):
        foreign = ("tuning_db", "node_modules", "site-packages")
        below[:] = sorted(name for name in below if name[0] != "." and name not in foreign)
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(_SUFFIXES))
