"""One database file: the entries of one kernel on one device and driver."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from autotune.errors import DatabaseError
from autotune.model.device import IDENTITY, Device
from autotune.model.trial import Config, Size, key_of, show
from autotune.spec import yamlio
from autotune.spec.model import ENERGY, TIME

FORMAT = 2
_DATE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")
"""One spelling, in UTC, so that dates sort as text."""
MAX_COST = 2000
_ARITHMETIC = re.compile(r"[\w .,()+*/%<>=!&|^~-]*")
Key = tuple[object, ...]
_Check = Callable[[Any], object]


class Coverage(NamedTuple):
    """The sizes within which a config has been probed. An empty one covers none."""

    reach: Mapping[str, tuple[int, int]] = {}
    """The least and the greatest value of each number."""
    totals: tuple[int, ...] = ()
    """The most bytes in each array."""


class Entry(NamedTuple):
    """The best config for one size and version of a kernel."""

    size: Size
    types: str
    source: str
    """The hash of the source, headers, options and launch rules."""
    config: Config
    time_ms: float
    spread: float
    """The interquartile range of the samples, as a share of the time."""
    baseline: Config
    baseline_ms: float
    speedup: float
    interval: tuple[float, float]
    lend: Config | None
    """The best config that is right at other sizes too."""
    runners_up: tuple[Config, ...]
    date: str
    autotune: str
    checked: Mapping[str, str] = {}
    """Hashes of what it was checked against. Empty in format 1, or if the checks were cut short."""
    probed: Coverage = Coverage()
    """Of `lend`."""
    scalars: tuple[str, ...] = ()
    """The scalars with whose other values `config` and `lend` were right."""
    cleared: tuple[str, ...] = ()
    """The outputs that must hold zeros before a launch."""
    spec: str = ""
    """A hash of the spec's place, which tells specs of one file name apart."""
    range: Mapping[str, tuple[int, int]] = {}
    """If it is one of a few entries for a range of sizes: the ends of the numbers that vary."""
    cost: str = ""
    """In a range, an expression for the milliseconds of `lend`. The least is chosen."""
    joules: tuple[float, ...] = ()
    """If it was tuned for energy: of one launch, and of the baseline's."""
    saving: tuple[float, ...] = ()
    """The interval of the baseline's joules over its own."""

    @property
    def objective(self) -> str:
        return ENERGY if self.joules else TIME

    @property
    def key(self) -> Key:
        own = self.source, self.types, order_of(self.size), key_of(self.checked)
        return *own, key_of(self.range), self.cost, self.objective

    @property
    def ends(self) -> dict[str, tuple[int, int]]:
        """Of each number, in the sizes that it was tuned for."""
        return {n: self.range.get(n, (v, v)) for n, v in self.size.items() if isinstance(v, int)}

    @property
    def title(self) -> str:
        ends = {name: f"{low}..{high}" for name, (low, high) in self.range.items()}
        return (
            show(self.size) + f" for {show(ends)}" * bool(ends) + " by energy" * bool(self.joules)
        )


class Rejection(NamedTuple):
    """A config that the runtime might choose, and a size at which it failed."""

    size: Size
    source: str
    config: Config
    status: str
    date: str
    checked: Mapping[str, str]
    spec: str

    @property
    def key(self) -> Key:
        return self.source, order_of(self.size), repr(key_of(self.config)), key_of(self.checked)


def now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def order_of(size: Size) -> tuple[tuple[str, bool, int | str], ...]:
    return tuple((name, isinstance(v, str), v) for name, v in sorted(size.items()))


class Sheet(NamedTuple):
    """The contents of a file."""

    kernel: str
    device: Device
    entries: tuple[Entry, ...] = ()
    rejected: tuple[Rejection, ...] = ()

    @property
    def path(self) -> Path:
        """Its place in a database."""
        return Path(self.device.hardware, self.device.driver, f"{self.kernel}.yaml")

    def with_entries(self, entries: Iterable[Entry]) -> Sheet:
        """In a stable order. Of entries with one key, the last stays."""
        by_key = {entry.key: entry for entry in entries}
        return self._replace(entries=tuple(by_key[key] for key in sorted(by_key)))


def _is_text(value: Any) -> bool:
    return type(value) is str and len(value) <= 1000 and value.isprintable()


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 64


def _is_value(value: Any) -> bool:
    is_finite = type(value) is int or (type(value) is float and math.isfinite(value))
    return is_finite or value is None or _is_text(value)


def _list_of(check: _Check, length: int | None = None) -> _Check:
    return lambda v: type(v) is list and length in (None, len(v)) and all(map(check, v))


def _mapping_of(check: _Check) -> _Check:
    return lambda v: type(v) is dict and all(n.isidentifier() and check(x) for n, x in v.items())


def _is_identity(value: Any) -> bool:
    kinds = dict.fromkeys(IDENTITY, str) | {"compute_units": int}
    return type(value) is dict and all(type(v) is kinds.get(name) for name, v in value.items())


_is_config = _mapping_of(_is_value)
_CHECKS: dict[str, _Check] = {
    **dict.fromkeys(("types", "source", "autotune", "spec", "status"), _is_text),
    **dict.fromkeys(("time_ms", "spread", "baseline_ms", "speedup"), _is_number),
    **dict.fromkeys(("config", "baseline"), _is_config),
    **dict.fromkeys(("scalars", "cleared"), _list_of(_is_text)),
    **dict.fromkeys(("entries", "rejected"), lambda v: type(v) is list),
    "format": lambda v: v >= 1,
    "kernel": lambda v: type(v) is str and re.fullmatch(r"[\w-][\w.-]{0,200}", v),
    "device": _is_identity,
    "size": _mapping_of(lambda v: _is_count(v) or _is_text(v)),
    "date": lambda v: type(v) is str and _DATE.fullmatch(v),
    **dict.fromkeys(("interval", "joules", "saving"), _list_of(_is_number, 2)),
    "lend": lambda v: v is None or _is_config(v),
    "runners_up": _list_of(_is_config),
    "checked": _mapping_of(_is_text),
    **dict.fromkeys(("reach", "range"), _mapping_of(_list_of(_is_count, 2))),
    "cost": lambda v: type(v) is str and len(v) <= MAX_COST and _ARITHMETIC.fullmatch(v),
    "totals": _list_of(_is_count),
}
_HINTS = {"kernel": ": not a plain name", "device": ": identity strings, quoted if like numbers"}
_ADDED = {*Entry._field_defaults, *Coverage._fields} - {"probed"}
"""The fields that format 1 lacks. Each is left out where it is empty."""


def _fields(data: Any, where: str, needed: set[str], optional: set[str]) -> dict[str, Any]:
    if type(data) is not dict:
        raise DatabaseError(f"{where} is not 'key: value' pairs")
    if odd := (data.keys() - optional) ^ needed:
        raise DatabaseError(f"{where} has a missing or unknown field, {min(odd)!r}")
    for name, value in data.items():
        if not _CHECKS[name](value):
            raise DatabaseError(f"{where} has a bad value for '{name}'{_HINTS.get(name, '')}")
    return {name: tuple(value) if type(value) is list else value for name, value in data.items()}


def _entry(data: Any, where: str) -> Entry:
    fields = _fields(data, where, {*Entry._fields} - Entry._field_defaults.keys(), _ADDED)
    for key in ("reach", "range"):
        fields[key] = {name: tuple(ends) for name, ends in fields.get(key, {}).items()}
    if bool(fields["range"]) != bool(fields.get("cost")):
        raise DatabaseError(f"{where} has only one of 'range' and 'cost'")
    probed, config = Coverage(fields.pop("reach"), fields.pop("totals", ())), fields["config"]
    return Entry(**fields, probed=probed)._replace(
        baseline=config | fields["baseline"],
        lend=None if fields["lend"] is None else config | fields["lend"],
        runners_up=tuple(config | changes for changes in fields["runners_up"]),
    )


def read_sheet(path: Path) -> Sheet:
    data = yamlio.read(path, DatabaseError)
    damaged = f"{path}: is damaged (restore it or delete it):"
    if type(data) is not dict or type(data.get("format")) is not int:
        raise DatabaseError(f"{damaged} it has no format version")
    if data["format"] > FORMAT:
        raise DatabaseError(f"{path}: has the newer format {data['format']}; upgrade autotune")
    data = _fields(data, f"{damaged} it", {"format", "kernel", "device", "entries"}, {"rejected"})
    entries, rejections = data["entries"], data.get("rejected", ())
    read = tuple(_entry(item, f"{damaged} entry {at + 1}") for at, item in enumerate(entries))
    if len({entry.key for entry in read}) < len(read):
        raise DatabaseError(f"{damaged} two entries have the same size, types and source")
    rejected = tuple(
        Rejection(**_fields(item, f"{damaged} rejection {at + 1}", {*Rejection._fields}, set()))
        for at, item in enumerate(rejections)
    )
    return Sheet(data["kernel"], Device(**data["device"]), read, rejected)


def fields_of(entry: Entry) -> dict[str, Any]:
    fields = entry._asdict() | entry.probed._asdict()
    return {name: value for name, value in fields.items() if name != "probed"}


def _stored(entry: Entry) -> Mapping[str, Any]:
    """Other configs are stored as their differences from the best one."""

    def changes(config: Config) -> Config:
        return dict(item for item in config.items() if item not in entry.config.items())

    fields = {name: v for name, v in fields_of(entry).items() if v or name not in _ADDED}
    return fields | {
        "baseline": changes(entry.baseline),
        "lend": entry.lend and changes(entry.lend),
        "runners_up": list(map(changes, entry.runners_up)),
    }


def dump_sheet(sheet: Sheet) -> str:
    class Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
        def ignore_aliases(self, data: object) -> bool:
            return True

    def text(dumper: Any, value: str) -> Any:
        # Quoted wherever our reader would not give the same text back, as with a hash like 12e45.
        style = None if yamlio.scalar(value) == value else "'"
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style)

    def part(data: object, flow: bool | None) -> str:
        return str(yaml.dump(data, None, Dumper, default_flow_style=flow, **layout))

    Dumper.add_representer(str, text)
    layout: dict[str, Any] = {"sort_keys": False, "width": 1 << 20}
    entries = [_stored(entry) for entry in sheet.entries]
    rejected = [rejection._asdict() for rejection in sheet.rejected]
    # A file that needs nothing newer stays readable for a team's older installations.
    version = FORMAT if rejected or any(entry.keys() & _ADDED for entry in entries) else 1
    head = {"format": version, "kernel": sheet.kernel, "device": sheet.device.identity}
    body = {"entries": entries} | ({"rejected": rejected} if rejected else {})
    return part(head, False) + part(body, None)
