"""Looking after a database: list, compare, check and prune."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from autotune import paths
from autotune.db import find, specs, store
from autotune.db.format import Entry, Rejection, Sheet
from autotune.db.merge import read_source, save
from autotune.errors import DatabaseError
from autotune.model.device import Device
from autotune.spec.criteria import changes, criteria_of
from autotune.spec.model import LOCALS, Spec
from autotune.spec.planner import BATCHING
from autotune.spec.read import name_of
from autotune.spec.source import words_in


class Row(NamedTuple):
    sheet: Sheet
    entry: Entry

    def __str__(self) -> str:
        return f"{self.sheet.path} {self.entry.title}"


def stored(roots: Sequence[Path], kernels: Sequence[str], device: str | None) -> list[Sheet]:
    """The sheets of these kernels (or specs), for the devices and drivers whose keys hold `device`."""
    names = {*kernels, *(name_of(Path(kernel).stem) for kernel in kernels)}
    return [
        sheet
        for root in roots
        for sheet in store.read_all(root)
        if (not names or sheet.kernel in names)
        and (device or "").lower()
        in f"{sheet.path.parent} {sheet.device.device_name} {sheet.device.driver_version}".lower()
    ]


def rows_of(sheets: Iterable[Sheet]) -> list[Row]:
    return [Row(sheet, entry) for sheet in sheets for entry in sheet.entries]


def existing(db: store.PathLike | None, named: Sequence[str] = ()) -> list[Path]:
    """The databases that a `db` command works on. With no spec, the search starts where we are."""
    bundled = paths.bundled_specs()
    files = [path.resolve() for spec in named if (path := bundled.get(spec, Path(spec))).is_file()]
    roots = store.locate(db, files[0].parent if files else Path.cwd())
    if db and not roots[0].is_dir():
        raise DatabaseError(f"{db}: there is no such database")
    return roots[:1] if db else roots


def _staleness(entry: Entry, namesakes: Sequence[Spec]) -> str | None:
    """Why none of its kernel's specs can use an entry."""
    planners = [find.planner_for(s, Device(), [entry]) for s in namesakes if find.is_for(s, entry)]
    if not planners:
        return "is for another version of the source"
    if all(planner.admit(entry.config) is None for planner in planners):
        return "has a value that the spec does not allow"
    return None


def _outdated(entry: Entry, namesakes: Sequence[Spec]) -> str | None:
    """Why an entry must be checked again before it is served."""
    found = [changes(entry.checked, criteria_of(s)) for s in namesakes if find.is_for(s, entry)]
    parts = " and ".join(found[0]) if found and all(found) else ""
    return parts and f"was checked before a change of its {parts.replace('reads', 'helper files')}"


def check(root: Path, named: Sequence[str]) -> tuple[list[str], int]:
    """The lines of a report; and 2 for a damaged file, 1 for a stale entry, or else 0."""
    sheets, damaged = list[Sheet](), list[str]()
    for relative in store.files(root):
        try:
            sheets += filter(None, [store.read(root, relative)])
        except DatabaseError as problem:
            damaged.append(str(problem))
    specs.add_neighbours(root, found := specs.known(root, {s.kernel for s in sheets}, named))
    specs.add_bundled(found)
    rows, stale, unknown = rows_of(sheets), list[str](), dict[str, None]()
    for row in (row for row in rows if row.sheet.kernel in found):
        namesakes, broken = found[row.sheet.kernel]
        if not (why := _staleness(row.entry, namesakes) or _outdated(row.entry, namesakes)):
            continue
        if _owners(root, row.entry, namesakes) if broken else namesakes:
            stale.append(f"{row}: is stale: it {why}")
        else:
            cause = broken[0] if broken else "name its spec"
            unknown[f"{row.sheet.kernel}: not checked for staleness; {cause}"] = None
    total = f"{len(rows)} entries; {len(damaged)} damaged files, {len(stale)} stale entries"
    return [*damaged, *stale, *unknown, total], 2 if damaged else 1 if stale else 0


def _owners(root: Path, record: Entry | Rejection, namesakes: Sequence[Spec]) -> list[Spec]:
    return [spec for spec in namesakes if specs.place_of(root, spec) == record.spec]


def _deadness(record: Entry | Rejection, sheet: Sheet, namesakes: Sequence[Spec]) -> str | None:
    """Why nothing can use a record any more."""
    if isinstance(record, Rejection):
        return None if any(spec.version == record.source for spec in namesakes) else "is stale"
    # A reference may be wrong for a while, so only a later entry for today's takes its place.
    alike = (e for e in sheet.entries if e.key[:3] == record.key[:3] and e.title == record.title)
    later = (entry for entry in alike if entry.date >= record.date)
    replaced = any(e.checked and e != record and not _outdated(e, namesakes) for e in later)
    why = _outdated(record, namesakes) if record.checked else "has a successor"
    return _staleness(record, namesakes) or (why if replaced else None)


def _slip(
    spec: Spec, record: Entry | Rejection, entries: Sequence[Entry], run: Callable[[], str] | None
) -> str:
    """What suggests that a spec has left a record behind by mistake. A later entry clears it."""
    for name, value in record.config.items():
        values = () if name in spec.flags else spec.params.get(name, ())
        if value not in values and any(str(value) in str(v).split() for v in values):
            return f"params.{name}: a comma seems to be missing"
    if any(entry.date >= record.date and not _staleness(entry, [spec]) for entry in entries):
        return ""
    if spec.missing_headers:
        return f"the header {spec.missing_headers[0]} is not found"
    used = words_in(spec.source)
    for name in sorted((record.config.keys() ^ spec.params.keys()) - {*LOCALS, *BATCHING}):
        if (name in spec.params) != (name in used):
            return f"only one of the source and the params has {name}"
    return run() if run else "it is run only if you name it"


def prune(
    root: Path,
    named: Sequence[str],
    driver: str | None,
    days: float | None,
    dry_run: bool,
    fault_of: Callable[[Spec], str],
) -> tuple[list[str], list[str]]:
    """Remove the entries that match `driver` and `days`; with neither, the stale ones.

    `fault_of` runs a spec's default config. Returns what is removed, and why stale entries stay.
    """
    sheets, by_choice = stored([root], named, driver), bool(driver or days)
    # A user's kernel may share a bundled one's name, so that is no proof of staleness.
    given = [name for name in named if not by_choice or Path(name).is_file()]
    found = specs.known(root, {sheet.kernel for sheet in sheets}, given)
    runs = {s.path: cache(partial(fault_of, s)) for group in found.values() for s in group.specs}
    specs.add_neighbours(root, found)
    cutoff = f"{datetime.now(UTC) - timedelta(days):%Y-%m-%dT%H:%M:%SZ}" if days else "~"
    files = {Path(name).resolve() for name in named} | {paths.bundled_specs().get(n) for n in named}
    gone, spared = list[str](), dict[str, None]()

    def judge(sheet: Sheet, record: Entry | Rejection) -> str | None:
        group = found.get(sheet.kernel, specs.Namesakes([], []))
        asked = [spec for spec in group.specs if not named or spec.path in files]
        if by_choice:
            anothers = asked and _owners(root, record, [s for s in group.specs if s not in asked])
            return "was selected" if record.date < cutoff and not anothers else None
        # Only the spec that a record came from can show that it is dead.
        owners = _owners(root, record, asked) if record.spec else [] if group.broken else asked
        why = _deadness(record, sheet, group.specs) if owners else None
        entries = [entry for s in sheets if s.kernel == sheet.kernel for entry in s.entries]
        for spec in owners if why else ():
            if slip := _slip(spec, record, entries, runs.get(spec.path)).partition("\n")[0]:
                spared[f"{spec.where}: its stale entries stay until it is tuned: {slip}"] = None
                return None
        return why

    for sheet in sheets:
        doomed = [(entry, why) for entry in sheet.entries if (why := judge(sheet, entry))]
        gone += (f"{Row(sheet, entry)}: {why}" for entry, why in doomed)
        old = tuple(e for e, _ in doomed), tuple(r for r in sheet.rejected if judge(sheet, r))
        if any(old) and not dry_run:
            save(root, Sheet(sheet.kernel, sheet.device), Sheet(sheet.kernel, sheet.device, *old))
    return gone, list(spared)


def side(text: str, roots: Sequence[Path]) -> list[Row]:
    """One side of a diff: a path, or part of a driver's name in the databases."""
    if Path(text).exists():
        return rows_of(read_source(Path(text)))
    if rows := rows_of(stored(roots, (), text)):
        return rows
    raise DatabaseError(f"{text}: is no database, nor a driver in one; see `autotune db list`")


def differences(a: list[Row], b: list[Row]) -> Iterator[tuple[Row | None, Row | None]]:
    """Entries are paired by device and driver; or without them, if each side has only one."""
    across = all(len({row.sheet.path.parent for row in rows}) == 1 for rows in (a, b))

    def keyed(rows: list[Row]) -> dict[tuple[object, ...], Row]:
        rows = sorted(rows, key=lambda row: row.entry.date)
        places = (row.sheet.kernel if across else row.sheet.path for row in rows)
        pairs = zip(places, rows, strict=True)
        return {(place, *r.entry.key[:3], *r.entry.key[4:]): r for place, r in pairs}

    left, right = keyed(a), keyed(b)
    for key in sorted(left.keys() | right.keys()):
        old, new = left.get(key), right.get(key)
        if not (old and new and old.entry == new.entry and old.sheet.path == new.sheet.path):
            yield old, new
