"""Choosing among entries: for a launch, and to seed a search."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from autotune.db import store
from autotune.db.format import Entry, Sheet, order_of
from autotune.errors import DatabaseError
from autotune.spec.plan import Planner
from autotune.trial import Config, Size

_MAX_HINTS = 8


class Candidate(NamedTuple):
    config: Config
    match: str
    """exact, size, driver or default."""
    entry: Entry | None = None


@cache
def warn_once(message: str) -> None:
    logging.getLogger("autotune").warning("%s", message)


def readable(
    roots: Sequence[Path], kernel: str, hardware: str | None, driver: str | None = None
) -> Iterator[Sheet]:
    """The sheets that can be read. A damaged one must not stop an application."""
    for root in roots:
        try:
            found = (
                [Path(hardware, driver, f"{kernel}.yaml")]
                if hardware and driver
                else store.files(root, kernel, hardware)
            )
        except DatabaseError as problem:
            warn_once(f"ignoring {problem}")
            continue
        for relative in found:
            try:
                if sheet := store.read(root, relative):
                    yield sheet
            except DatabaseError as problem:
                warn_once(f"ignoring {problem}")


def distance(a: Size, b: Size) -> float:
    """The product of the ratios of each number; infinite if names or types differ."""
    if a.keys() != b.keys():
        return math.inf
    product = 1.0
    for name, x in sorted(a.items()):
        if isinstance(x, int) and isinstance(y := b[name], int):
            product *= (max(x, y) + 1.0) / (min(x, y) + 1.0)
        elif x != b[name]:
            return math.inf
    return product


def reach(tuned: int) -> int:
    """The largest value of a number at which a config is tried before it is lent."""
    return tuned + min(tuned, 1 << 16) + 1


def _lends_to(planner: Planner, entry: Entry, size: Size) -> bool:
    return distance(size, entry.size) < math.inf and all(
        int(size[name]) <= reach(int(entry.size[name])) for name in planner.spec.compiled_sizes
    )


def current(planner: Planner, sheets: Iterable[Sheet]) -> list[Entry]:
    """The entries for this version of the source."""
    return [
        entry for sheet in sheets for entry in sheet.entries if entry.source == planner.spec.version
    ]


def own_entries(planner: Planner, roots: Sequence[Path]) -> list[Entry]:
    device = planner.device
    return current(planner, readable(roots, planner.spec.name, device.hardware, device.driver))


def _usable(planner: Planner, size: Size, entries: list[Entry]) -> Iterator[Candidate]:
    """The best config of each entry for this size, then what the others lend, nearest first."""
    exact = ((entry.config, "exact", entry) for entry in entries if entry.size == size)
    yield from _valid(planner, size, exact)
    others = sorted(entries, key=lambda entry: (distance(size, entry.size), order_of(entry.size)))
    lent = (
        (e.lend, "size", e) for e in others if e.lend is not None and _lends_to(planner, e, size)
    )
    yield from _valid(planner, size, lent)


def _valid(
    planner: Planner, size: Size, offers: Iterable[tuple[Config, str, Entry]]
) -> Iterator[Candidate]:
    for stored, match, entry in offers:
        config = planner.admit(stored)
        if config is not None and not planner.broken_rule(size, config):
            yield Candidate(config, match, entry)


def candidates(planner: Planner, size: Size, roots: Sequence[Path]) -> Iterator[Candidate]:
    """Valid configs, the most fitting first. Those of another driver have yet to be checked."""
    yield from _usable(planner, size, own_entries(planner, roots))
    sheets = readable(roots, planner.spec.name, planner.device.hardware)
    others = current(planner, (s for s in sheets if s.device.driver != planner.device.driver))
    for candidate in _usable(planner, size, sorted(others, key=lambda e: e.date, reverse=True)):
        yield candidate._replace(match="driver")
    yield Candidate(planner.default(size), "default")
    # For a built kernel that cannot take that local size.
    yield from (
        Candidate(c, "default") for c in planner.defaults() if not planner.broken_rule(size, c)
    )


def hints(planner: Planner, size: Size, roots: Sequence[Path]) -> list[list[Config]]:
    """Leaders of this kernel at any size and on any device, the nearest first."""
    spec, device = planner.spec, planner.device
    ranked = [
        (
            sheet.device.hardware != device.hardware,
            sheet.device.device_vendor != device.device_vendor,
            distance(size, entry.size),
            sheet.device.driver != device.driver,
            [entry.config, *entry.runners_up],
        )
        for sheet in readable(roots, spec.name, None)
        for entry in current(planner, [sheet])
    ]
    return [row[-1] for row in sorted(ranked, key=lambda row: row[:-1])[:_MAX_HINTS]]
