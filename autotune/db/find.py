"""Finding a spec's entries: for a launch, and to seed a search."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from autotune import paths
from autotune.db import store
from autotune.db.format import Entry, Sheet
from autotune.errors import DatabaseError
from autotune.model.device import Device
from autotune.model.plan import BATCH_SIZE
from autotune.model.trial import Config, Size, key_of
from autotune.spec.criteria import agree, criteria_of, digest
from autotune.spec.expr import Expr
from autotune.spec.model import BATCH_MODIFIER, Spec
from autotune.spec.planner import Planner

_MAX_WARM_STARTS = 8
_AMPLE = 1 << 30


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
    words = (b"rejected", b"cleared") * cautionary
    for root in roots:
        with _ignoring_damage():
            one = hardware and driver and [Path(hardware, driver, f"{kernel}.yaml")]
            for relative in one or store.files(root, kernel, hardware):
                with _ignoring_damage():
                    yield from filter(None, [store.read(root, relative, words)])


@contextmanager
def _ignoring_damage() -> Iterator[None]:
    try:
        yield
    except DatabaseError as problem:
        warn_once(f"ignoring {problem}")


def seen_failing(spec: Spec, create: bool = False) -> list[Path]:
    """The database, in the cache, of what has failed today's checks outside of a run. One at most."""
    folder = paths.user_cache() / ".rejected" / spec.version  # hidden from a search for specs
    return [folder / digest(criteria_of(spec))] if create or os.path.isdir(folder) else []


def planner_for(spec: Spec, device: Device, entries: Iterable[Entry]) -> Planner:
    """A sheet does not say what its device takes: its configs show that, and were within limits."""
    names = {name for entry in entries for name in entry.config}
    device = device._replace(batch_size=BATCH_SIZE in names, batch_modifier=BATCH_MODIFIER in names)
    device = device._replace(max_work_group_size=_AMPLE, max_work_item_sizes=(_AMPLE,) * 3)
    return Planner(spec, device._replace(local_mem_size=_AMPLE))


def is_size_of(spec: Spec, size: Size) -> bool:
    """Whether a stored size has the spec's names and types."""
    numbers = {name for name, value in size.items() if isinstance(value, int)}
    words = (size[name] in spec.types.get(name, ()) for name in size.keys() - numbers)
    return numbers == {*spec.size_names} and all(words)


def distance(spec: Spec, size: Size) -> str:
    """An expression: the product of each number's ratio to this size's; infinite for other types."""
    ratios = (f"((max({n}, {size[n]}) + 1) / (min({n}, {size[n]}) + 1))" for n in spec.size_names)
    types = " and ".join(f"{name} == {spec.typed(size)[name]!r}" for name in spec.types)
    return f"{' * '.join(ratios) or 1} if {types or 1} else 1e999"


def distances(spec: Spec, size: Size, others: Sequence[Size]) -> list[float]:
    """`distance` at one size to many others, in one evaluation."""
    names, here = {name: f"_{name}" for name in spec.size_names}, spec.typed(size)
    alike = (all(other.get(t, spec.types[t][0]) == here[t] for t in spec.types) for other in others)
    fit = [same and is_size_of(spec, other) for same, other in zip(alike, others, strict=True)]
    rows = [other if fits else size for other, fits in zip(others, fit, strict=True)]
    scope = here | {own: np.array([row[n] for row in rows], float) for n, own in names.items()}
    gaps = Expr(distance(spec, size | names), scope, spec.where, derived=True)(scope)
    return list(np.where(fit, gaps, math.inf))


def is_for(spec: Spec, entry: Entry) -> bool:
    """Whether an entry is for this version of the source."""
    return entry.source == spec.version or (not entry.checked and entry.source in spec.earlier)


def current(planner: Planner, sheets: Iterable[Sheet]) -> list[Entry]:
    return [entry for sheet in sheets for entry in sheet.entries if is_for(planner.spec, entry)]


class Records:
    """What some sheets of one device say of one spec. The first entries are the most trusted."""

    def __init__(self, planner: Planner, sheets: Iterable[Sheet]) -> None:
        self._planner, sheets = planner, list(sheets)
        self.entries = current(planner, sheets)
        self.rejected = [r for s in sheets for r in s.rejected if r.source == planner.spec.version]
        if len({key_of(entry.checked) for entry in self.entries}) > 1:
            self.entries.sort(key=lambda entry: not self.vouches_for(entry))

    @cached_property
    def criteria(self) -> dict[str, str]:
        checked = [e.checked for e in self.entries] + [r.checked for r in self.rejected]
        return criteria_of(self._planner.spec, any("reads" in parts for parts in checked))

    def vouches_for(self, entry: Entry) -> bool:
        """Whether it was checked against today's reference, inputs and tolerance."""
        return agree(entry.checked, self.criteria)

    def stored_at(self, size: Size) -> Iterator[Config]:
        """The valid winners of this size, whatever is known against them."""
        configs = (self._planner.valid(size, e.config) for e in self.entries if e.size == size)
        return (config for config in configs if config is not None)


def own_records(planner: Planner, roots: Sequence[Path]) -> Records:
    device = planner.device
    return Records(planner, readable(roots, planner.spec.name, device.hardware, device.driver))


def other_drivers(planner: Planner, roots: Sequence[Path]) -> list[Entry]:
    """Of the same hardware, the latest first."""
    sheets = readable(roots, planner.spec.name, planner.device.hardware)
    entries = current(planner, (s for s in sheets if s.device.driver != planner.device.driver))
    return sorted(entries, key=lambda entry: entry.date, reverse=True)


def warm_starts(planner: Planner, size: Size, roots: Sequence[Path]) -> list[list[Config]]:
    """Leaders of this kernel at any size and on any device, the nearest first."""
    spec, device = planner.spec, planner.device
    found = [(s.device, e) for s in readable(roots, spec.name, None) for e in current(planner, [s])]

    def remoteness(other: Device, gap: float) -> tuple[float, ...]:
        foreign = other.hardware != device.hardware, other.device_vendor != device.device_vendor
        return *foreign, gap, other.driver != device.driver

    gaps = distances(spec, size, [entry.size for _, entry in found])
    order = sorted(range(len(found)), key=lambda at: remoteness(found[at][0], gaps[at]))
    found = [found[at] for at in order]
    return [[entry.config, *entry.runners_up] for _, entry in found[:_MAX_WARM_STARTS]]
