"""Merging databases.

Times from two machines cannot be compared, but speed-ups can: each was measured against the same
baseline, interleaved, on one machine. So the entry whose speed-up has the higher lower bound wins.
That is a total order, which makes merging commutative, associative and idempotent. Entries that
were checked against different references are no rivals: a merge cannot tell which one is today's.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from autotune.db import store
from autotune.db.format import Entry, Key, Rejection, Sheet, dump_sheet, read_sheet
from autotune.errors import DatabaseError
from autotune.model.trial import show

Record = TypeVar("Record", Entry, Rejection)


class Conflict(NamedTuple):
    file: Path
    kept: Entry
    dropped: Entry

    def __str__(self) -> str:
        kept, dropped = (
            f"{show(entry.config)} (at least {merit(entry)[0]:.3g}x, {entry.date})"
            for entry in (self.kept, self.dropped)
        )
        return f"conflict in {self.file} at {self.kept.title}: kept {kept}, dropped {dropped}"


def merit(entry: Entry) -> tuple[float, str, str]:
    return (entry.saving or entry.interval)[0], entry.date, json.dumps(entry)


def _rivals(
    ours: Sequence[Record],
    theirs: Sequence[Record],
    base: Sequence[Record],
    rank: Callable[[Record], Any],
) -> Iterator[list[Record]]:
    """For each key, the best last. What only one side changed or removed since `base` stays so."""
    old = {record.key: record for record in base}
    sides: list[dict[Key, Record]] = [{r.key: r for r in side} for side in (ours, theirs)]
    for key in sorted(sides[0].keys() | sides[1].keys()):
        changed = [side.get(key) for side in sides if side.get(key) != old.get(key)] or [old[key]]
        if present := sorted((record for record in changed if record), key=rank):
            yield present


def merge_sheets(
    ours: Sheet, theirs: Sheet, conflicts: list[Conflict], base: Sheet | None = None
) -> Sheet:
    """`base` is a common ancestor."""
    base = base or Sheet(ours.kernel, ours.device)
    rivals = _rivals(ours.rejected, theirs.rejected, base.rejected, lambda r: (r.date, r.status))
    rejected = tuple(present[-1] for present in rivals)
    everything = [*ours.entries, *theirs.entries]
    entries = []
    for present in _rivals(ours.entries, theirs.entries, base.entries, merit):
        standing = [entry for entry in present if not _overturned(entry, rejected, everything)]
        entries += standing[-1:]
        if present[0] != present[-1] and standing:
            dropped = present[0] if standing[-1] == present[-1] else present[-1]
            conflicts.append(Conflict(ours.path, standing[-1], dropped))
    # Identity strings that differ only in spaces share a key.
    sheet = min(ours, theirs, key=lambda sheet: sheet.device)
    return sheet._replace(rejected=rejected).with_entries(entries)


def _overturned(entry: Entry, rejected: Sequence[Rejection], others: Sequence[Entry]) -> bool:
    """Whether a later run found it wrong, and found another config right."""
    return any(
        (later.size, later.source, later.checked) == (entry.size, entry.source, rejection.checked)
        and later.config != entry.config
        and later.date >= rejection.date
        for rejection in rejected
        if rejection[:3] == (entry.size, entry.source, entry.config)
        and rejection.date >= entry.date
        for later in others
    )


def merge(sources: Sequence[Path], into: Path) -> tuple[int, list[Conflict]]:
    """Returns the number of entries read, and the conflicts. With a damaged file, nothing changes."""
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
    if sheets := store.read_all(source) or store.read_all(source / "tuning_db"):
        return sheets
    folder = source.resolve()
    found = sorted([*folder.glob("[!.]*.yaml"), *folder.glob("[!.]*/[!.]*.yaml")])
    return [sheet for p in found if (sheet := store.read(Path(*p.parts[:-3]), Path(*p.parts[-3:])))]


def merge_for_git(base: Path, ours: Path, theirs: Path) -> list[Conflict]:
    """Git's three-way merge of one file, into `ours`. `base` is empty if both added it."""
    ancestor = read_sheet(base) if base.stat().st_size else None
    conflicts: list[Conflict] = []
    merged = merge_sheets(read_sheet(ours), read_sheet(theirs), conflicts, ancestor)
    store.write_atomically(ours, dump_sheet(merged))
    return conflicts


def save(root: Path, sheet: Sheet, replaces: Sheet | None = None) -> Path:
    """Store what a run found. It has tried what it `replaces`; any other rival is merged with it."""
    return store.update(root, sheet, lambda ours: merge_sheets(ours, sheet, [], replaces))
