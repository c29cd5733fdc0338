"""Finding a spec's entries: for a launch, and to seed a search."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import islice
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
from autotune.spec.model import BATCH_MODIFIER, ENERGY, Spec
from autotune.spec.planner import Planner

_MAX_WARM_STARTS, _MAX_SIBLINGS = 8, 3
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


def distance(spec: Spec, size: Size, ends: Mapping[str, tuple[object, object]]) -> str:
    """An expression: the product of each number's ratio to its nearer end, or 1 between them.

    It is infinite for other types than this size's.
    """
    form = "((max({0}, {2}) + 1) / ({2} + 1)) * (({1} + 1) / (min({0}, {1}) + 1))"
    ratios = (form.format(name, *ends[name]) for name in spec.size_names)
    types = " and ".join(f"{name} == {spec.typed(size)[name]!r}" for name in spec.types)
    return f"{' * '.join(ratios) or 1} if {types or 1} else 1e999"


class Distances:
    """`distance` at one size to many entries, in one evaluation."""

    def __init__(self, spec: Spec, entries: Sequence[Entry]) -> None:
        self._spec, names = spec, {name: (f"_0{name}", f"_1{name}") for name in spec.size_names}
        fit = [is_size_of(spec, entry.size) for entry in entries]
        self._kinds = np.array(
            [self._kind(e.size) * f for e, f in zip(entries, fit, strict=True)], str
        )
        ends = [entry.ends if fits else {} for entry, fits in zip(entries, fit, strict=True)]
        self._scope = spec.typed({}) | {
            own: np.array([each.get(name, (0, 0))[at] for each in ends], float)
            for name, both in names.items()
            for at, own in enumerate(both)
        }
        self._gaps = Expr(distance(spec, {}, names), [*self._scope, *names], spec.where, True)

    def _kind(self, size: Size) -> str:
        return f"{[size.get(name) for name in self._spec.types]}"

    def __call__(self, size: Size) -> list[float]:
        gaps = self._gaps(self._scope | {name: float(size[name]) for name in self._spec.size_names})
        return list(np.where(self._kinds == self._kind(size), gaps, math.inf).tolist())


def is_for(spec: Spec, entry: Entry) -> bool:
    """Whether an entry is for this version of the source."""
    return entry.source == spec.version or (not entry.checked and entry.source in spec.earlier)


def current(planner: Planner, sheets: Iterable[Sheet]) -> list[Entry]:
    """Where nothing is tuned for energy, the fastest config stands in: it is seldom far off."""
    spec = planner.spec
    found = [entry for sheet in sheets for entry in sheet.entries if is_for(spec, entry)]
    if not (own := [entry for entry in found if entry.joules]):
        return found
    own *= spec.objective == ENERGY
    taken = {key_of(entry.size) for entry in own}
    return own + [e for e in found if not e.joules and (e.range or key_of(e.size) not in taken)]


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
    others = (sheet for sheet in sheets if sheet.device.driver != planner.device.driver)
    return _latest_first(current(planner, others))


def siblings(planner: Planner, roots: Sequence[Path]) -> list[list[Entry]]:
    """The entries of each of the few other kinds of hardware that are most like this one."""
    from difflib import SequenceMatcher

    device, name, found = planner.device, planner.spec.name, list[str]()
    runtimes = set[str]()
    for root in roots:
        with _ignoring_damage():
            for hardware, driver, _ in (path.parts for path in store.files(root, name)):
                found += [hardware] * (hardware != device.hardware)
                runtimes |= {hardware} if _words(driver)[:1] == _words(device.driver)[:1] else set()

    def remoteness(hardware: str) -> tuple[object, ...]:
        """Folders' names are enough, so that only the chosen files are read."""
        names = hardware, device.hardware
        likeness = SequenceMatcher(None, _words(hardware), _words(device.hardware)).ratio()
        numbers = zip(*(map(int, re.findall(r"\d{1,9}", each)) for each in names), strict=False)
        gaps = [abs(math.log((a + 1) / (b + 1))) for a, b in numbers]
        return -likeness - (hardware in runtimes), gaps, hardware

    order = sorted({*found}, key=remoteness)
    each = (current(planner, readable(roots, name, hardware)) for hardware in order)
    return [_latest_first(entries) for entries in islice(filter(None, each), _MAX_SIBLINGS)]


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.removesuffix("cu"))


def _latest_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.date, reverse=True)


def warm_starts(planner: Planner, size: Size, roots: Sequence[Path]) -> list[list[Config]]:
    """Leaders of this kernel at any size and on any device, the nearest first."""
    spec, device = planner.spec, planner.device
    found = [(s.device, e) for s in readable(roots, spec.name, None) for e in current(planner, [s])]

    def remoteness(other: Device, gap: float) -> tuple[float, ...]:
        foreign = other.hardware != device.hardware, other.device_vendor != device.device_vendor
        return *foreign, gap, other.driver != device.driver

    gaps = Distances(spec, [entry for _, entry in found])(size)
    order = sorted(range(len(found)), key=lambda at: remoteness(found[at][0], gaps[at]))
    found = [found[at] for at in order]
    return [[entry.config, *entry.runners_up] for _, entry in found[:_MAX_WARM_STARTS]]
