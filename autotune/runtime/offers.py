"""What the databases offer one device, as plain data. `Chooser` tries it, and a C header prints it."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum, auto
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from autotune.db import find
from autotune.db.format import Coverage, Entry, Sheet, order_of
from autotune.errors import SpecError
from autotune.model.failure import Status, Word
from autotune.model.plan import Role
from autotune.model.trial import Config, Size
from autotune.spec.criteria import changes
from autotune.spec.expr import Expr
from autotune.spec.planner import Planner
from autotune.spec.recipe import nbytes

_NOWHERE, _LAST = "1e999", "1e299"
_BY_COST = 1e-6
"""The most that its cost takes off a range entry's rank, as a share: enough to order those that are as near."""


class Match(Word):
    EXACT = "exact"
    SIZE = "size"
    """Lent by another size, or chosen within a range."""
    DRIVER = "driver"
    """From another driver."""
    DEVICE = "device"
    """From other hardware."""
    DEFAULT = "default"


class Trust(IntEnum):
    """Python checks all but the first. A header, which can check nothing, holds the first two."""

    SURE = auto()
    UNCHECKED = auto()
    OUTDATED = auto()
    """It was checked against something else. It is still served if no check can be made."""
    SUSPECT = auto()


class Offer(NamedTuple):
    config: Config
    match: Match
    scalars: tuple[str, ...]
    """The scalars that may have other values than the spec's."""
    cleared: tuple[str, ...]
    trust: Trust = Trust.SURE
    entry: Entry | None = None
    rank: str = _LAST
    """An expression. The least is tried first, and an infinite one never."""
    bounds: str = "1"
    """An expression that is false at the sizes where the config needs a check of its own."""


class Offers:
    """Of equal ranks, the one that comes first is tried first."""

    def __init__(self, planner: Planner, roots: Sequence[Path]) -> None:
        self._planner, self._spec, self._roots = planner, planner.spec, roots
        own = Sheet(self._spec.name, planner.device).path
        self._files = [str(root / own) for root in (*roots, *find.seen_failing(self._spec, True))]
        self._stamps = self._stamp()
        self.own = find.own_records(planner, self._roots)
        self._owned = {*map(id, self.own.entries)}
        self._loans: dict[tuple[int, str], list[Offer]] = {}
        self.verdicts: dict[object, Any] = {}
        """For `Chooser`, which lasts for one size only."""
        self._distances: dict[int, find.Distances] = {}

    def _stamp(self) -> list[object]:
        stats = (os.stat(path) for path in self._files if os.access(path, os.F_OK))
        return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]

    def is_current(self) -> bool:
        """Whether nothing has been stored about this device since it was made."""
        with suppress(OSError):
            return self._stamps == self._stamp()
        return False

    @cached_property
    def other_drivers(self) -> list[Entry]:
        return find.other_drivers(self._planner, self._roots)

    @cached_property
    def siblings(self) -> list[list[Entry]]:
        return find.siblings(self._planner, self._roots)

    @cached_property
    def _warnings(self) -> list[Sheet]:
        """The sheets, of any device, that have something to say against a config."""
        roots = list(dict.fromkeys([*self._roots, *find.seen_failing(self._spec)]))
        return list(find.readable(roots, self._spec.name, None, cautionary=True))

    def exact(self, entries: Iterable[Entry]) -> Iterator[Offer]:
        plain = (entry for entry in entries if not entry.range)
        for entry, offer in self._stored(plain, "config", Match.EXACT):
            if entry.size not in self.failures(offer):
                yield offer._replace(rank=f"0 if {self._is(entry.size)} else {_NOWHERE}")

    def lent(self, entries: Iterable[Entry], field: str = "lend") -> Iterator[Offer]:
        for entry in sorted(entries, key=lambda entry: (order_of(entry.size), entry.cost)):
            if (key := (id(entry), field)) not in self._loans:
                pairs = self._stored([entry], field, Match.SIZE)
                # The offer holds its entry, so the id stays that entry's.
                if loans := [loan for pair in pairs for loan in self._loan(*pair)]:
                    self._loans[key] = loans
            yield from self._loans.get(key, ())

    def _loan(self, entry: Entry, offer: Offer) -> Iterator[Offer]:
        spec, ends = self._spec, entry.ends
        rank = find.distance(spec, entry.size, ends)
        if entry.cost:
            try:
                cost = Expr(entry.cost, spec.size_names, f"a cost of {spec.name} {entry.title}")
            except SpecError as problem:
                find.warn_once(f"ignoring {problem}")
                return
            rank = f"({rank}) * (1 - {_BY_COST} / (1 + abs({cost.python})))"
        for name in sorted(spec.compiled_sizes):
            rank = f"({rank}) if {name} <= {_reach(ends[name][1])} else {_NOWHERE}"
        probed = entry.probed if entry.checked else self._probed_in_format_1(entry, offer)
        offer = offer._replace(rank=rank)
        yield offer._replace(bounds=self.bounds(offer, probed))

    def nearest(self, size: Size, entries: Sequence[Entry], field: str = "lend") -> Iterator[Offer]:
        """What `at` makes of `lent`, without working out the offers that are never asked for.

        `entries` is one of this object's own lists.
        """
        if not entries:
            return
        if id(entries) not in self._distances:
            self._distances[id(entries)] = find.Distances(self._spec, entries)
        gaps, ties = self._distances[id(entries)](size), list[int]()
        for at in sorted(range(len(gaps)), key=gaps.__getitem__):
            if gaps[at] == math.inf:
                break
            if ties and gaps[at] * (1 - 2 * _BY_COST) > gaps[ties[-1]]:
                yield from self.at(size, self.lent((entries[n] for n in sorted(ties)), field))
                ties = []
            ties.append(at)
        yield from self.at(size, self.lent((entries[n] for n in sorted(ties)), field))

    def foreign(self, size: Size) -> Iterator[Offer]:
        """What each similar device would run. Only one that may be trusted there keeps its bounds."""
        for entries in self.siblings:
            exact = self.at(size, self.exact(entry for entry in entries if entry.size == size))
            for offer in islice(chain(exact, self.nearest(size, entries)), 1):
                assert offer.entry
                sound = self.own.vouches_for(offer.entry) and not self._is_doubted(offer.config)
                yield offer._replace(match=Match.DEVICE, bounds=offer.bounds if sound else "0")

    def default(self, config: Config) -> Offer:
        entries = self.own.entries
        zeroed = {n for e in find.current(self._planner, self._warnings) for n in e.cleared}
        cleared = tuple(a.name for a in self._spec.args if a.name in zeroed and a.role == Role.OUT)
        # Format 1 does not say whether the default was among the configs that failed elsewhere.
        unclear = any(not entry.checked and entry.lend is None for entry in entries)
        trust = Trust.UNCHECKED if unclear else Trust.SURE
        trust = Trust.SUSPECT if self._is_doubted(config) else trust
        return Offer(config, Match.DEFAULT, self._scalars(entries), cleared, trust)

    def failures(self, offer: Offer) -> list[Size]:
        """Where it is known to fail today's checks. A later entry counts only if it was checked."""
        since = offer.entry.date if offer.entry and offer.entry.checked else ""
        return [
            rejection.size
            for rejection in self.own.rejected
            if self._planner.admit(rejection.config) == offer.config
            and rejection.date >= since
            and not changes(rejection.checked, self.own.criteria)
        ]

    def _failures_of_kin(self, offer: Offer) -> Iterator[Size]:
        """Where its code was wrong with another local size; or, if it is foreign, on any device.

        A default's local size may be all that is wrong with it, which says nothing of another.
        """
        planner, entry = self._planner, offer.entry
        known = self.own.rejected
        if offer.match in (Match.DRIVER, Match.DEVICE):
            known = [
                r for s in self._warnings for r in s.rejected if r.source == self._spec.version
            ]
        for rejection in known:
            config = planner.admit(rejection.config) or rejection.config
            kin = planner.family(config) == planner.family(offer.config)
            current = not changes(rejection.checked, self.own.criteria)
            wrong = rejection.status == Status.WRONG and current
            if kin and wrong and entry and rejection.size != entry.size:
                if config == offer.config:  # `failures` knows whether an own one still holds
                    yield from [rejection.size] * (offer.match != Match.SIZE)
                elif config not in planner.defaults():
                    yield rejection.size

    def bounds(self, offer: Offer, probed: Coverage) -> str:
        """What was probed, less the sizes where anything failed. A failure of its code within voids all."""
        planner, spec = self._planner, self._spec
        if probed.reach.keys() != {*spec.size_names} or len(probed.totals) != len(spec.buffers):
            return "0"
        tests = [f"{low} <= {name} <= {high}" for name, (low, high) in probed.reach.items()]
        for arg, most in zip(spec.buffers, probed.totals, strict=True):
            tests.append(f"{nbytes(spec, arg)} <= {most}")
        within = planner.expr(" and ".join(tests))
        sizes = [r.size for r in self.own.rejected if find.is_size_of(spec, r.size)]
        doubtful = (*self.failures(offer), *self._failures_of_kin(offer))
        failed = (planner.scope(s, offer.config) for s in doubtful if find.is_size_of(spec, s))
        if any(within(scope) and planner.expr(offer.rank)(scope) < math.inf for scope in failed):
            return "0"
        holes = {f"not ({self._is(size)})" for size in sizes}
        return " and ".join([*tests, *sorted(holes)])

    def at(self, size: Size, offers: Iterable[Offer]) -> Iterator[Offer]:
        """Those that are valid at a size, in order."""
        planner, scope = self._planner, self._planner.scope(size, {})
        ranked = [(planner.expr(offer.rank)(scope), offer) for offer in offers]
        for rank, offer in sorted(ranked, key=lambda pair: pair[0]):
            if rank < math.inf and not planner.broken_rule(size, offer.config):
                yield offer

    def _is(self, size: Size) -> str:
        return " and ".join(f"{n} == {v!r}" for n, v in self._spec.typed(size).items()) or "1"

    def _stored(
        self, entries: Iterable[Entry], field: str, match: Match
    ) -> Iterator[tuple[Entry, Offer]]:
        for entry in entries:
            stored = getattr(entry, field)
            config = None if stored is None else self._planner.admit(stored)
            if config is not None and find.is_size_of(self._spec, entry.size):
                offer = Offer(config, match, self._scalars([entry]), entry.cleared, entry=entry)
                if id(entry) in self._owned:
                    yield entry, offer._replace(trust=self._trust(entry, config))
                else:
                    yield entry, offer._replace(match=Match.DRIVER, trust=Trust.SUSPECT)

    def _trust(self, entry: Entry, config: Config) -> Trust:
        if self.own.vouches_for(entry):
            return Trust.SURE
        if entry.checked:
            return Trust.OUTDATED if changes(entry.checked, self.own.criteria) else Trust.UNCHECKED
        # Runs with today's checks may have found it wrong, if none has it among its leaders.
        family, checked = self._planner.family, (e for e in self.own.entries if e.checked)
        leaders = {family(c) for e in checked for c in (e.config, e.lend, *e.runners_up) if c}
        passed_over = leaders and family(config) not in leaders
        return Trust.SUSPECT if passed_over or self._is_doubted(config) else Trust.UNCHECKED

    def _is_doubted(self, config: Config) -> bool:
        """Whether its family has failed on this device, or been wrong on any."""
        planner = self._planner
        return any(
            rejection.source == self._spec.version
            and planner.family(rejection.config) == planner.family(config)
            and (rejection.status == Status.WRONG or sheet.device.driver == planner.device.driver)
            for sheet in self._warnings
            for rejection in sheet.rejected
        )

    def _scalars(self, entries: Sequence[Entry]) -> tuple[str, ...]:
        free = (arg.name for arg in self._spec.args if arg.may_be_overridden)
        return tuple(n for n in free if all(n in e.scalars for e in entries if e.checked))

    def _probed_in_format_1(self, entry: Entry, offer: Offer) -> Coverage:
        ends = {n: (0, _reach(value)) for n, value in entry.size.items() if isinstance(value, int)}
        if len(ends) > 1 and not self._planner.broken_rule(entry.size, offer.config):
            return Coverage(ends, self._planner.totals(entry.size, offer.config))  # one at a time
        return Coverage(ends, (1 << 63,) * len(self._spec.buffers))


def _reach(tuned: int) -> int:
    """How far format 1 probed each number. One that is compiled in is never lent further."""
    return tuned + min(tuned, 1 << 16) + 1
