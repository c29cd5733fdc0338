"""Choosing among entries: for a launch, and to seed a search."""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

from autotune.db import store
from autotune.db.format import Coverage, Entry, Rejection, Sheet, order_of
from autotune.errors import DatabaseError
from autotune.model.failure import Status
from autotune.model.trial import Config, Size, key_of
from autotune.spec.criteria import agree, changes, criteria_of
from autotune.spec.model import MAX_SIZE, Spec
from autotune.spec.planner import Planner

_MAX_WARM_STARTS = 8


@cache
def warn_once(message: str) -> None:
    logging.getLogger("autotune").warning("%s", message)


def readable(
    roots: Sequence[Path],
    kernel: str,
    hardware: str | None,
    driver: str | None = None,
    cautionary: bool = False,
) -> Iterator[Sheet]:
    """The sheets that can be read. A damaged one must not stop an application.

    `cautionary` keeps to those with rejections or cleared outputs, and parses no other.
    """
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
                if sheet := store.read(root, relative, (b"rejected", b"cleared") * cautionary):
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
    """How far format 1 probed each number. One that is compiled in is never lent further."""
    return tuned + min(tuned, 1 << 16) + 1


def is_for(spec: Spec, entry: Entry) -> bool:
    """Whether an entry is for this version of the source."""
    return entry.source == spec.version or (not entry.checked and entry.source in spec.earlier)


def current(planner: Planner, sheets: Iterable[Sheet]) -> list[Entry]:
    return [entry for sheet in sheets for entry in sheet.entries if is_for(planner.spec, entry)]


def coverage_of(planner: Planner, entry: Entry, lend: Config) -> Coverage:
    if entry.checked:
        return entry.probed
    ends = {n: (0, reach(value)) for n, value in entry.size.items() if isinstance(value, int)}
    if len(ends) > 1 and not planner.broken_rule(entry.size, lend):  # one number at a time
        return Coverage(ends, planner.totals(entry.size, lend))
    return Coverage(ends, (MAX_SIZE,) * len(planner.spec.arrays))


def covers(planner: Planner, probed: Coverage, size: Size, config: Config) -> bool:
    numbers = {name: value for name, value in size.items() if isinstance(value, int)}
    return (
        numbers.keys() == probed.reach.keys()
        and all(low <= numbers[name] <= high for name, (low, high) in probed.reach.items())
        and len(totals := planner.totals(size, config)) == len(probed.totals)
        and all(map(operator.le, totals, probed.totals))
    )


class Records:
    """What some sheets of one device say of one spec. The first entries are the most trusted."""

    def __init__(self, planner: Planner, sheets: Iterable[Sheet]) -> None:
        self._planner, sheets = planner, list(sheets)
        self.entries = current(planner, sheets)
        if len({key_of(entry.checked) for entry in self.entries}) > 1:
            self.entries.sort(key=lambda entry: not self.vouches_for(entry))
        self.rejected = [r for s in sheets for r in s.rejected if r.source == planner.spec.version]

    @cached_property
    def criteria(self) -> dict[str, str]:
        return criteria_of(self._planner.spec)

    def vouches_for(self, entry: Entry) -> bool:
        """Whether it was checked against today's reference, inputs and tolerance."""
        return agree(entry.checked, self.criteria)

    def failures(self, config: Config, since: str = "") -> list[Rejection]:
        """Where a config is known to fail today's checks."""
        return [
            rejection
            for rejection in self.rejected
            if self._planner.admit(rejection.config) == config
            and rejection.date >= since
            and not changes(rejection.checked, self.criteria)
        ]

    def fails(self, config: Config, size: Size, since: str = "") -> bool:
        return any(rejection.size == size for rejection in self.failures(config, since))

    def probed(self, entry: Entry, lend: Config) -> Coverage:
        """How far an entry's `lend` may go unchecked. A failure within that voids it."""
        planner, probed = self._planner, coverage_of(self._planner, entry, lend)
        for name in planner.spec.compiled_sizes & probed.reach.keys():
            low, high = probed.reach[name]
            ends = low, min(high, reach(int(entry.size[name])))
            probed = probed._replace(reach={**probed.reach, name: ends})
        failed = (
            r.size for r in self.failures(lend, entry.date) if r.size.keys() == entry.size.keys()
        )
        return Coverage() if any(covers(planner, probed, size, lend) for size in failed) else probed

    def _valid(self, entry: Entry, stored: Config | None, size: Size) -> Config | None:
        config = None if stored is None else self._planner.admit(stored)
        if config is None or self._planner.broken_rule(size, config):
            return None
        return None if self.fails(config, size, entry.date) else config

    def stored_at(self, size: Size) -> Iterator[Config]:
        """The valid winners of this size, whatever is known against them."""
        configs = (self._planner.admit(e.config) for e in self.entries if e.size == size)
        return (c for c in configs if c is not None and not self._planner.broken_rule(size, c))

    def exact(self, size: Size) -> Iterator[tuple[Entry, Config]]:
        for entry in self.entries:
            if (
                entry.size == size
                and (config := self._valid(entry, entry.config, size)) is not None
            ):
                yield entry, config

    def lent(self, size: Size, field: str = "lend") -> Iterator[tuple[Entry, Config]]:
        """The configs that other sizes offer, the nearest first."""
        compiled = self._planner.spec.compiled_sizes
        for entry in sorted(self.entries, key=lambda e: (distance(size, e.size), order_of(e.size))):
            if distance(size, entry.size) == math.inf:
                return
            near = all(int(size[name]) <= reach(int(entry.size[name])) for name in compiled)
            if near and (config := self._valid(entry, getattr(entry, field), size)) is not None:
                yield entry, config


def own_records(planner: Planner, roots: Sequence[Path]) -> Records:
    device = planner.device
    return Records(planner, readable(roots, planner.spec.name, device.hardware, device.driver))


def other_drivers(planner: Planner, roots: Sequence[Path]) -> Records:
    """Of the same hardware, the latest first."""
    device = planner.device
    sheets = readable(roots, planner.spec.name, device.hardware)
    records = Records(planner, (sheet for sheet in sheets if sheet.device.driver != device.driver))
    records.entries.sort(key=lambda entry: entry.date, reverse=True)
    return records


def is_doubted(planner: Planner, sheets: Iterable[Sheet], default: Config) -> bool:
    """Whether a default config's family has failed on this device, or been wrong on any."""
    own = Path(planner.device.hardware, planner.device.driver)
    return any(
        rejection.source == planner.spec.version
        and planner.family(rejection.config) == planner.family(default)
        and (rejection.status == Status.WRONG or sheet.path.parent == own)
        for sheet in sheets
        for rejection in sheet.rejected
    )


def cleared(spec: Spec, sheets: Iterable[Sheet]) -> tuple[str, ...]:
    """The outputs that the kernel has been seen to expect zeros in."""
    names = {n for s in sheets for entry in s.entries if is_for(spec, entry) for n in entry.cleared}
    return tuple(arg.name for arg in spec.args if arg.name in names and arg.role == "out")


def warm_starts(planner: Planner, size: Size, roots: Sequence[Path]) -> list[list[Config]]:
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
    return [row[-1] for row in sorted(ranked, key=lambda row: row[:-1])[:_MAX_WARM_STARTS]]
