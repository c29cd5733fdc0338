"""Looking after a database without a device: list, compare, check and prune."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autotune import paths
from autotune.db import find, specs, store
from autotune.db.format import Entry, Rejection, Sheet, order_of
from autotune.db.merge import read_source, save
from autotune.errors import DatabaseError
from autotune.model.plan import BATCH_SIZE
from autotune.model.trial import show
from autotune.spec.criteria import changes, criteria_of
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.spec.read import name_of


class Row(NamedTuple):
    sheet: Sheet
    entry: Entry

    def __str__(self) -> str:
        return f"{self.sheet.path} {show(self.entry.size)}"


def selected(sheets: Iterable[Sheet], kernels: Sequence[str], device: str | None) -> list[Sheet]:
    """Those of these kernels (or specs), for the devices and drivers whose keys hold `device`."""
    names = {*kernels, *(name_of(Path(kernel).stem) for kernel in kernels)}
    return [
        sheet
        for sheet in sheets
        if (not names or sheet.kernel in names)
        and (device or "").lower()
        in f"{sheet.path.parent} {sheet.device.device_name} {sheet.device.driver_version}".lower()
    ]


def rows_of(
    sheets: Iterable[Sheet], kernels: Sequence[str] = (), device: str | None = None
) -> list[Row]:
    return [Row(sheet, e) for sheet in selected(sheets, kernels, device) for e in sheet.entries]


def existing(db: store.PathLike | None, named: Sequence[str] = ()) -> list[Path]:
    """The databases that a `db` command works on. With no spec, the search starts where we are."""
    bundled = paths.bundled_specs()
    files = [path.resolve() for spec in named if (path := bundled.get(spec, Path(spec))).is_file()]
    roots = store.locate(db, files[0].parent if files else Path.cwd())
    if db and not roots[0].is_dir():
        raise DatabaseError(f"{db}: there is no such database")
    return roots[:1] if db else roots


def staleness(row: Row, namesakes: Sequence[Spec]) -> str | None:
    """Why none of its kernel's specs can use an entry."""
    device = row.sheet.device._replace(
        batch_modifier=True, batch_size=BATCH_SIZE in row.entry.config
    )
    fitting = [spec for spec in namesakes if find.is_for(spec, row.entry)]
    if not fitting:
        return "is for another version of the source"
    if all(Planner(spec, device).admit(row.entry.config) is None for spec in fitting):
        return "has a value that the spec does not allow"
    return None


def outdated(entry: Entry, namesakes: Sequence[Spec]) -> str | None:
    """Why an entry must be checked again before it is served."""
    found = [changes(entry.checked, criteria_of(s)) for s in namesakes if find.is_for(s, entry)]
    words = {"reads": "files that the reference reads"}
    parts = (words.get(part, part) for part in (found[0] if found and all(found) else ()))
    return ((text := " and ".join(parts)) and f"was checked before a change of its {text}") or None


def _specs_of(root: Path, sheets: list[Sheet], named: Sequence[str]) -> dict[str, specs.Namesakes]:
    found = specs.known(root, {sheet.kernel for sheet in sheets}, named)
    specs.add_neighbours(root, found)
    return found


class Findings(NamedTuple):
    entries: int
    damaged: list[str]
    stale: list[str]
    unchecked: list[str]


def check(root: Path, named: Sequence[str]) -> Findings:
    sheets, damaged = list[Sheet](), list[str]()
    for relative in store.files(root):
        try:
            sheets += filter(None, [store.read(root, relative)])
        except DatabaseError as problem:
            damaged.append(str(problem))
    specs.add_bundled(found := _specs_of(root, sheets, named))
    stale, unknown = list[str](), dict[str, None]()
    for row in (row for row in rows_of(sheets) if row.sheet.kernel in found):
        group = found[row.sheet.kernel]
        why = staleness(row, group.specs) or outdated(row.entry, group.specs)
        if why and (not group.specs or (group.broken and not _owned(root, row.entry, group.specs))):
            unknown[
                f"{row.sheet.kernel}: not checked for staleness; {[*group.broken, 'name its spec'][0]}"
            ] = None
        elif why:
            stale.append(f"{row}: is stale: it {why}")
    return Findings(len(rows_of(sheets)), damaged, stale, list(unknown))


def _owned(root: Path, record: Entry | Rejection, namesakes: Sequence[Spec]) -> bool:
    return any(specs.place_of(root, spec) == record.spec for spec in namesakes)


def _is_dead(
    root: Path,
    sheet: Sheet,
    group: specs.Namesakes,
    asked: Sequence[Spec],
    record: Entry | Rejection,
) -> str | None:
    """Why nothing can use a record any more. Only the spec that it came from can show that."""
    if not (_owned(root, record, asked) if record.spec else asked and not group.broken):
        return None
    if isinstance(record, Rejection):
        return None if any(spec.version == record.source for spec in group.specs) else "is stale"
    if why := staleness(Row(sheet, record), group.specs):
        return why
    # A reference may be wrong for a while, so only a later entry for today's takes its place.
    later = (e for e in sheet.entries if e.key[:3] == record.key[:3] and e.date >= record.date)
    if any(e.checked and e != record and not outdated(e, group.specs) for e in later):
        return outdated(record, group.specs) or "has a successor" * (not record.checked) or None
    return None


def prune(
    root: Path, named: Sequence[str], driver: str | None, days: float | None, dry_run: bool
) -> list[tuple[Row, str]]:
    """Remove the entries that match `driver` and `days`; with neither, the stale ones."""
    sheets = selected(store.read_all(root), named, driver)
    # A user's kernel may share a bundled one's name, so that is no proof of staleness.
    found = _specs_of(root, sheets, [n for n in named if not (driver or days) or Path(n).is_file()])
    cutoff = f"{datetime.now(UTC) - timedelta(days):%Y-%m-%dT%H:%M:%SZ}" if days else "~"
    files = {Path(name).resolve() for name in named} | {paths.bundled_specs().get(n) for n in named}

    def selects(group: specs.Namesakes, asked: list[Spec], record: Entry | Rejection) -> str | None:
        anothers = _owned(root, record, [spec for spec in group.specs if spec not in asked])
        return "was selected" if record.date < cutoff and not (asked and anothers) else None

    gone = []
    for sheet in sheets:
        group = found.get(sheet.kernel, specs.Namesakes())
        asked = [spec for spec in group.specs if not named or spec.path in files]
        judge: Callable[[Entry | Rejection], str | None] = (
            partial(selects, group, asked)
            if driver or days
            else partial(_is_dead, root, sheet, group, asked)
        )
        doomed = [(Row(sheet, entry), why) for entry in sheet.entries if (why := judge(entry))]
        gone += doomed
        old = sheet._replace(
            entries=tuple(row.entry for row, _ in doomed),
            rejected=tuple(filter(judge, sheet.rejected)),
        )
        if (old.entries or old.rejected) and not dry_run:
            save(root, Sheet(sheet.kernel, sheet.device), old)
    return gone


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
            for sheet, e in sorted(rows, key=lambda row: row.entry.date)
        }

    left, right = keyed(a), keyed(b)
    for key in sorted(left.keys() | right.keys()):
        old, new = left.get(key), right.get(key)
        if not (old and new and old.entry == new.entry and old.sheet.path == new.sheet.path):
            yield old, new
