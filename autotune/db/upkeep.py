"""Looking after a database without a device: list, compare, check and prune."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autotune import paths
from autotune.db import store
from autotune.db.format import Entry, Sheet, order_of
from autotune.db.merge import read_source
from autotune.db.specs import specs_for
from autotune.errors import DatabaseError
from autotune.spec.model import Spec
from autotune.spec.plan import Planner
from autotune.trial import show


class Row(NamedTuple):
    sheet: Sheet
    entry: Entry

    def __str__(self) -> str:
        return f"{self.sheet.path} {show(self.entry.size)}"


def rows_of(
    sheets: Iterable[Sheet], kernels: Sequence[str] = (), device: str | None = None
) -> list[Row]:
    """The entries of those kernels (or specs), for the devices and drivers whose keys hold
    `device`.
    """
    names = {*kernels, *(Path(kernel).stem for kernel in kernels)}
    return [
        Row(sheet, entry)
        for sheet in sheets
        if (not names or sheet.kernel in names)
        and (device or "").lower()
        in f"{sheet.path.parent} {sheet.device.device_name} {sheet.device.driver_version}".lower()
        for entry in sheet.entries
    ]


def existing(db: store.PathLike | None, specs: Sequence[str] = ()) -> list[Path]:
    """The databases that a `db` command works on. With no spec, the search starts where we are."""
    bundled = paths.bundled_specs()
    files = [path.resolve() for spec in specs if (path := bundled.get(spec, Path(spec))).is_file()]
    roots = store.locate(db, files[0].parent if files else Path.cwd())
    if db and not roots[0].is_dir():
        raise DatabaseError(f"{db}: there is no such database")
    return roots[:1] if db else roots


def staleness(row: Row, specs: Sequence[Spec]) -> str | None:
    """Why none of its kernel's specs can use an entry."""
    planners = [
        Planner(spec, row.sheet.device._replace(batch_modifier=True))
        for spec in specs
        if spec.version == row.entry.source
    ]
    if not planners:
        return "is for another version of the source"
    if all(planner.admit(row.entry.config) is None for planner in planners):
        return "has a value that the spec does not allow"
    return None


def _stale(
    root: Path, sheets: list[Sheet], named: Sequence[str], bundled: bool
) -> tuple[list[tuple[Row, str]], set[str]]:
    """The stale entries, and the kernels whose spec was not found."""
    kernels = {sheet.kernel for sheet in sheets}
    specs = specs_for(root, kernels, named, neighbours=True, bundled=bundled)
    rows = [row for row in rows_of(sheets) if row.sheet.kernel in specs]
    stale = [(row, why) for row in rows if (why := staleness(row, specs[row.sheet.kernel]))]
    return stale, set() if named else kernels - specs.keys()


class Findings(NamedTuple):
    entries: int
    damaged: list[str]
    stale: list[str]
    without_spec: list[str]


def check(root: Path, named: Sequence[str]) -> Findings:
    sheets, damaged = list[Sheet](), list[str]()
    for relative in store.files(root):
        try:
            sheets += filter(None, [store.read(root, relative)])
        except DatabaseError as problem:
            damaged.append(str(problem))
    stale, unknown = _stale(root, sheets, named, bundled=True)
    return Findings(
        len(rows_of(sheets)),
        damaged,
        [f"{row}: is stale: it {why}" for row, why in stale],
        sorted(unknown),
    )


def prune(
    root: Path, named: Sequence[str], driver: str | None, days: float | None, dry_run: bool
) -> list[tuple[Row, str]]:
    """Remove the entries that match `driver` and `days`; with neither, the stale ones."""
    sheets = store.read_all(root)
    if driver or days:
        cutoff = f"{datetime.now(UTC) - timedelta(days):%Y-%m-%dT%H:%M:%SZ}" if days else "~"
        doomed = [
            (row, "was selected")
            for row in rows_of(sheets, named, driver)
            if row.entry.date < cutoff
        ]
    else:
        # A user's kernel may share a bundled one's name, so that is no proof of staleness.
        doomed = _stale(root, sheets, named, bundled=False)[0]
    by_file: dict[Path, list[Row]] = {}
    for row, _ in doomed:
        by_file.setdefault(row.sheet.path, []).append(row)
    for rows in () if dry_run else by_file.values():
        store.update(root, rows[0].sheet, partial(without, [row.entry for row in rows]))
    return doomed


def without(entries: Sequence[Entry], sheet: Sheet) -> Sheet:
    gone = {entry.key: entry for entry in entries}
    return sheet.with_entries(entry for entry in sheet.entries if gone.get(entry.key) != entry)


def side(text: str, roots: Sequence[Path]) -> list[Row]:
    """One side of a diff: a path, or part of a driver's name in the databases."""
    if Path(text).exists():
        return rows_of(read_source(Path(text)))
    if rows := rows_of((sheet for root in roots for sheet in store.read_all(root)), device=text):
        return rows
    raise DatabaseError(
        f"{text}: is neither a database nor a driver in one; see `autotune db list`"
    )


def differences(a: list[Row], b: list[Row]) -> Iterator[tuple[Row | None, Row | None]]:
    """Entries are paired by device and driver; or without them, if each side has only one."""
    across = all(len({row.sheet.path.parent for row in rows}) == 1 for rows in (a, b))

    def keyed(rows: list[Row]) -> Mapping[tuple[object, ...], Row]:
        return {
            (sheet.kernel if across else str(sheet.path), order_of(e.size), e.source, e.types): Row(
                sheet, e
            )
            for sheet, e in rows
        }

    left, right = keyed(a), keyed(b)
    for key in sorted(left.keys() | right.keys()):
        old, new = left.get(key), right.get(key)
        if not (old and new and old.entry == new.entry and old.sheet.path == new.sheet.path):
            yield old, new
