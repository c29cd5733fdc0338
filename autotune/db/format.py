"""One database file: the entries of one kernel on one device and driver."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from autotune import yamlio
from autotune.errors import DatabaseError
from autotune.opencl.device import IDENTITY, Device
from autotune.trial import Config, Size, key_of

FORMAT = 1
_DATE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")
"""One spelling, in UTC, so that dates sort as text."""
Key = tuple[object, ...]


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

    @property
    def key(self) -> Key:
        return self.source, self.types, order_of(self.size)


def order_of(size: Size) -> tuple[tuple[str, bool, int | str], ...]:
    return tuple((name, isinstance(v, str), v) for name, v in sorted(size.items()))


class Sheet(NamedTuple):
    """The contents of a file."""

    kernel: str
    device: Device
    entries: tuple[Entry, ...] = ()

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


def _is_config(value: Any) -> bool:
    return type(value) is dict and all(
        name.isidentifier()
        and (type(v) is int or v is None or _is_text(v) or (type(v) is float and math.isfinite(v)))
        for name, v in value.items()
    )


def _is_size(value: Any) -> bool:
    return _is_config(value) and all(
        type(v) is str or (type(v) is int and v >= 0) for v in value.values()
    )


_CHECKS = dict.fromkeys(("types", "source", "autotune"), _is_text) | {
    **dict.fromkeys(("time_ms", "spread", "baseline_ms", "speedup"), _is_number),
    **dict.fromkeys(("config", "baseline"), _is_config),
    "size": _is_size,
    "date": lambda v: type(v) is str and _DATE.fullmatch(v),
    "interval": lambda v: type(v) is list and len(v) == 2 and all(map(_is_number, v)),
    "lend": lambda v: v is None or _is_config(v),
    "runners_up": lambda v: type(v) is list and all(map(_is_config, v)),
}


def _entry(data: Any, where: str) -> Entry:
    if type(data) is not dict:
        raise DatabaseError(f"{where} is not an entry")
    if odd := data.keys() ^ _CHECKS.keys():
        raise DatabaseError(f"{where} has a missing or unknown field, {min(odd)!r}")
    for name, check in _CHECKS.items():
        if not check(data[name]):
            raise DatabaseError(f"{where} has a bad value for '{name}'")
    config = data["config"]
    return Entry(**data)._replace(
        baseline=config | data["baseline"],
        interval=tuple(data["interval"]),
        lend=None if data["lend"] is None else config | data["lend"],
        runners_up=tuple(config | changes for changes in data["runners_up"]),
    )


def read_sheet(path: Path) -> Sheet:
    data = yamlio.read(path, DatabaseError)
    damaged = f"{path}: is damaged (restore it or delete it):"
    if type(data) is not dict or type(data.get("format")) is not int:
        raise DatabaseError(f"{damaged} it has no format version")
    if data["format"] > FORMAT:
        raise DatabaseError(f"{path}: has the newer format {data['format']}; upgrade autotune")
    if data["format"] != FORMAT or data.keys() != {"format", "kernel", "device", "entries"}:
        raise DatabaseError(f"{damaged} it must hold format 1, kernel, device and entries")
    kernel, device, entries = data["kernel"], data["device"], data["entries"]
    if type(kernel) is not str or not re.fullmatch(r"[\w-][\w.-]{0,200}", kernel):
        raise DatabaseError(f"{damaged} 'kernel' is not a plain name")
    if type(device) is not dict or not all(
        name in IDENTITY and type(value) is (int if name == "compute_units" else str)
        for name, value in device.items()
    ):
        raise DatabaseError(
            f"{damaged} 'device' must hold identity strings, quoted if like numbers"
        )
    if type(entries) is not list:
        raise DatabaseError(f"{damaged} 'entries' is not a list")
    read = tuple(_entry(item, f"{damaged} entry {at + 1}") for at, item in enumerate(entries))
    if len({(entry.source, entry.types, key_of(entry.size)) for entry in read}) < len(read):
        raise DatabaseError(f"{damaged} two entries have the same size, types and source")
    return Sheet(kernel, Device(**device), read)


def _changes(config: Config, base: Config) -> Config:
    return {
        name: value for name, value in config.items() if name not in base or base[name] != value
    }


def _stored(entry: Entry) -> Mapping[str, Any]:
    """Other configs are stored as their differences from the best one."""
    return entry._asdict() | {
        "baseline": _changes(entry.baseline, entry.config),
        "interval": list(entry.interval),
        "lend": None if entry.lend is None else _changes(entry.lend, entry.config),
        "runners_up": [_changes(config, entry.config) for config in entry.runners_up],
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
        return str(
            yaml.dump(data, Dumper=Dumper, default_flow_style=flow, sort_keys=False, width=1 << 20)
        )

    Dumper.add_representer(str, text)
    head = {"format": FORMAT, "kernel": sheet.kernel, "device": sheet.device.identity}
    return part(head, False) + part({"entries": [_stored(entry) for entry in sheet.entries]}, None)
