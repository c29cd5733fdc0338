"""Merging databases.

Times from two machines cannot be compared, but speed-ups can: each was measured against the same
baseline, interleaved, on one machine. So the entry whose speed-up has the higher lower bound wins.
That is a total order, which makes merging commutative, associative and idempotent.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from autotune.db import store
from autotune.db.format import Entry, Key, Sheet, dump_sheet, read_sheet
from autotune.errors import DatabaseError
from autotune.trial import show


@dataclass(frozen=True)
class Conflict:
    file: Path
    kept: Entry
    dropped: Entry

    def __str__(self) -> str:
        kept, dropped = (
            f"{show(entry.config)} (at least {entry.interval[0]:.3g}x, {entry.date})"
            for entry in (self.kept, self.dropped)
        )
        return f"conflict in {self.file} at {show(self.kept.size)}: kept {kept}, dropped {dropped}"


def merit(entry: Entry) -> tuple[float, str, str]:
    return entry.interval[0], entry.date, json.dumps(entry)


def merge_sheets(
    ours: Sheet, theirs: Sheet, conflicts: list[Conflict], base: Sequence[Entry] = ()
) -> Sheet:
    """With `base`, a common ancestor's entries, what only one side changed or removed stays so."""
    old = {entry.key: entry for entry in base}
    sides: list[dict[Key, Entry]] = [{e.key: e for e in sheet.entries} for sheet in (ours, theirs)]
    merged = []
    for key in sorted(sides[0].keys() | sides[1].keys()):
        changed = [side.get(key) for side in sides if side.get(key) != old.get(key)] or [old[key]]
        present = sorted(filter(None, changed), key=merit)
        merged += present[-1:]
        if present and present[0] != present[-1]:
            conflicts.append(Conflict(ours.path, present[-1], present[0]))
    # Identity strings that differ only in spaces share a key.
    return min(ours, theirs, key=lambda sheet: sheet.device).with_entries(merged)


def merge(sources: Sequence[Path], into: Path) -> tuple[int, list[Conflict]]:
    """Returns how many entries were read, and the conflicts. A damaged file stops it before any
    change.
    """
    sheets = [sheet for source in sources for sheet in read_source(source)]
    for sheet in sheets:
        store.read(into, sheet.path)
    conflicts: list[Conflict] = []
    for sheet in sheets:
        store.update(into, sheet, partial(merge_sheets, theirs=sheet, conflicts=conflicts))
    return sum(len(sheet.entries) for sheet in sheets), conflicts


def read_source(source: Path) -> list[Sheet]:
    """A database, a folder within one, or one file."""
    if source.is_file():
        return [read_sheet(source)]
    if not source.is_dir():
        raise DatabaseError(f"{source}: there is no such database")
    if sheets := store.read_all(source):
        return sheets
    if store.files(source / "tuning_db"):
        return read_source(source / "tuning_db")
    found = sorted([*source.glob("[!.]*.yaml"), *source.glob("[!.]*/[!.]*.yaml")])
    parts = (
        path.parts
        for path in map(source.resolve().joinpath, (p.relative_to(source) for p in found))
    )
    return [sheet for p in parts if (sheet := store.read(Path(*p[:-3]), Path(*p[-3:])))]


def merge_for_git(base: Path, ours: Path, theirs: Path) -> list[Conflict]:
    """Git's three-way merge of one file, into `ours`. `base` is empty if both added it."""
    ancestors = read_sheet(base).entries if base.stat().st_size else ()
    conflicts: list[Conflict] = []
    merged = merge_sheets(read_sheet(ours), read_sheet(theirs), conflicts, ancestors)
    store.write_atomically(ours, dump_sheet(merged))
    return conflicts


def save(root: Path, sheet: Sheet, replaces: Entry | None) -> Path:
    """Store a sheet's new entry. It met `replaces` in a final; any other rival is merged with it."""
    base = [replaces] if replaces else []
    return store.update(root, sheet, lambda ours: merge_sheets(ours, sheet, [], base))
