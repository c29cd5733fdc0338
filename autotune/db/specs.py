"""Finding the specs of a database's kernels. A database holds no paths, so we look around it."""

import glob
import hashlib
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autotune import paths
from autotune.db.store import keep_in_cache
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
        keep_in_cache(_notes(root, spec.name) / digest(str(spec.path)), bytes(spec.path))


class Namesakes(NamedTuple):
    """The specs whose entries share one file of a database."""

    specs: list[Spec]
    broken: list[str]
    """Why some files of that name cannot be read."""

    def add(self, place: Path) -> None:
        if os.path.isfile(place) and place.resolve() not in (spec.path for spec in self.specs):
            try:
                self.specs.append(read_spec(place))
            except SpecError as problem:
                self.broken.append(str(problem))

    def add_tuned(self, root: Path, kernel: str) -> None:
        for note in sorted(_notes(root, kernel).glob("[!.]*")):
            self.add(Path(os.fsdecode(note.read_bytes())))


def known(root: Path, kernels: Collection[str], named: Sequence[str]) -> dict[str, Namesakes]:
    """The named specs, or else for each kernel those that this user has tuned here."""
    found = {kernel: Namesakes([], []) for kernel in (() if named else sorted(kernels))}
    for kernel, group in found.items():
        group.add_tuned(root, kernel)
    for spec in map(read_spec, named):
        found.setdefault(spec.name, Namesakes([], [])).specs.append(spec)
    return found


def add_neighbours(root: Path, found: dict[str, Namesakes]) -> None:
    """Those near the database or each other. They may be a stranger's: never run their reference."""
    own = [spec.path for group in found.values() for spec in group.specs if spec.path]
    nearby = [p for path in own for p in path.parent.parent.glob(f"*/{glob.escape(path.name)}")]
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


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 20)
    return b""


def _files_below(top: Path) -> Iterator[Path]:
    for folder, below, files in itertools.islice(os.walk(top), _MAX_FOLDERS):
        foreign = ("tuning_db", "node_modules", "site-packages")
        below[:] = sorted(name for name in below if name[0] != "." and name not in foreign)
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(_SUFFIXES))
