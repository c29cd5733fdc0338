"""Which configs may run at a size, the most fitting first. None is known to fail."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.db import find, store
from autotune.db.format import Entry
from autotune.errors import NotTunedError
from autotune.model.trial import Config, Race, Size, key_of, show
from autotune.runtime.offers import Match, Offer, Offers, Trust
from autotune.spec.model import TIME
from autotune.spec.planner import Planner

if TYPE_CHECKING:
    from autotune.backend.connection import Connection
    from autotune.verify.recheck import UncheckedError, Verdict

_MAX_CHECKS = 3
"""Of each kind of config, for one size: each takes a second or so."""


class Chooser:
    """Whatever the database cannot vouch for is checked in a worker, on `connection` if any.

    `offers` may be those of an earlier size, which have much worked out already.
    """

    def __init__(
        self,
        planner: Planner,
        size: Size,
        roots: Sequence[Path],
        connection: Connection | None = None,
        offers: Offers | None = None,
    ) -> None:
        planner.check_size(size)
        self._planner, self._size, self._roots, self._connection = planner, size, roots, connection
        self._offers = offers or Offers(planner, roots)
        self._seen_wrong = any(r.size == size for r in self._offers.own.rejected)
        self._fault = ""
        """Why the last config that was checked is not offered."""
        self._obstacle: UncheckedError | None = None

    def choices(
        self, strict: bool = False, values: Mapping[str, Any] | None = None
    ) -> Iterator[Offer]:
        """`values` has scalars that a call overrides, or None for one that no check can cover.

        Raises `NotTunedError` if there is none.
        """
        values, own = values or {}, self._offers.own.entries
        aimed = (entry for entry in own if entry.objective == self._planner.spec.objective)
        offers = self._exact(aimed) if strict else self._all(own)
        if None in values.values():
            offers = iter(()) if strict else self._defaults()
        known = {name: value for name, value in values.items() if value is not None}
        offers = (offer for offer in offers if self._takes(offer, known))
        if (first := next(offers, None)) is None:
            raise self._refusal(strict, values)
        for offer in itertools.chain([first], offers):
            yield offer._replace(scalars=tuple(dict.fromkeys([*offer.scalars, *values])))

    def _refusal(self, strict: bool, values: Mapping[str, Any]) -> NotTunedError:
        spec, device, size = self._planner.spec, self._planner.device, show(self._size)
        why = "is not tuned" if strict else "has no config that is known to be right"
        fault = self._fault.partition("\n")[0] or "the default is known to fail" * (not strict)
        # A run at a size that cannot be checked would end as the check did.
        mend = self.how_to_tune(at_this_size=not self._obstacle)
        for name, value in values.items():
            why += f" with {'another ' + name if value is None else f'{name}={value}'}"
            first = "have the reference take" if value is None else "mend the kernel for that"
            mend = f"{first} '{name}', and {mend}"
        place = f"{size} for {device.hardware} with driver {device.driver}"
        return NotTunedError(f"{spec.where}: {why} at {place}{f' ({fault})' * bool(fault)}; {mend}")

    def how_to_tune(self, at_this_size: bool = True) -> str:
        spec, size = self._planner.spec, show(self._size) * at_this_size
        if not spec.path:
            return "pass it to autotune.tune, with this size, device and database"
        words = ["--size", size] * bool(size) + ["--device", self._planner.device.driver]
        words += ["--db", str(self._roots[0])] * (self._roots != store.locate(None, spec.folder))
        words += ["--objective", spec.objective] * (spec.objective != TIME)
        return f"run: autotune run {shlex.join([spec.where, *words])}"

    def _all(self, own: list[Entry]) -> Iterator[Offer]:
        yield from self._exact(own)
        yield from self._lent(own)
        yield from self._exact(others := self._offers.other_drivers)
        yield from self._lent(others)
        yield from self._borrowed()
        yield from self._defaults()
        winners = self._offers.nearest(self._size, own, "config")
        for offer in itertools.islice(winners, _MAX_CHECKS):
            yield from self._checked(offer._replace(trust=Trust.SUSPECT), sanitize=True)

    def _exact(self, entries: Iterable[Entry]) -> Iterator[Offer]:
        here = (entry for entry in entries if entry.size == self._size)
        for offer in self._offers.at(self._size, self._offers.exact(here)):
            yield from self._checked(offer)

    def _lent(self, entries: list[Entry]) -> Iterator[Offer]:
        """First those that were probed this far, then those that pass a check at this size."""
        beyond: dict[object, Offer] = {}
        renewals = 0
        for offer in self._offers.nearest(self._size, entries):
            if offer.entry and offer.trust != Trust.SURE:
                if (renewals := renewals + 1) > _MAX_CHECKS or key_of(offer.config) in beyond:
                    continue
                verdict = self._ask(offer, offer.entry.size, lend=True)
                if not (renewed := _borne_out(offer, verdict)):
                    continue
                bounds = self._offers.bounds(offer, verdict.probed) if verdict else offer.bounds
                offer = renewed[0]._replace(bounds=bounds)
            if self._within(offer, offer.bounds):
                yield offer
            else:
                beyond.setdefault(key_of(offer.config), offer._replace(trust=Trust.SUSPECT))
        for offer in itertools.islice(beyond.values(), _MAX_CHECKS):
            yield from self._checked(offer)

    def _within(self, offer: Offer, bounds: str) -> bool:
        return bool(self._planner.expr(bounds)(self._planner.scope(self._size, offer.config)))

    def _borrowed(self) -> Iterator[Offer]:
        """The fastest of other devices' configs, if it is right here and beats the default.

        How far its own device has probed it stands in for sizes too large to check quickly here.
        """
        offers, size = self._offers, self._size
        rivals = [offer for offer in offers.foreign(size) if size not in offers.failures(offer)]
        if not rivals:
            return
        race = Race(
            tuple(offer.config for offer in rivals),
            tuple(self._within(offer, offer.bounds) for offer in rivals),
            exact=any(offer.entry and offer.entry.size == size for offer in rivals),
        )
        default = offers.default(self._default())._replace(match=Match.DEVICE)
        cleared = tuple(dict.fromkeys(n for offer in (default, *rivals) for n in offer.cleared))
        verdict = self._ask(default._replace(cleared=cleared, trust=Trust.SUSPECT), size, race=race)
        if not verdict:
            offers.siblings = []  # or each new size would fail as slowly
        if not verdict or verdict.winner is None:
            return
        offer, sound = rivals[verdict.winner], race.sound[verdict.winner]
        (offer,) = _borne_out(offer._replace(cleared=cleared), verdict)
        if verdict.size == size:
            yield offer
        elif offer.entry and offer.entry.size != size:
            yield from self._probed_here(offer, offer.entry.size, sound)
        else:
            yield from self._checked(offer)

    def _probed_here(self, offer: Offer, size: Size, sound: bool) -> Iterator[Offer]:
        """A borrowed config that would need a check at every size is not worth that."""
        probes = self._ask(offer, size, lend=True)
        for renewed in _borne_out(offer, probes):
            if probes and (bounds := self._offers.bounds(offer, probes.probed)) != "0":
                covered = sound or self._within(offer, bounds)
                yield from [renewed] if covered else self._checked(renewed)

    def _default(self) -> Config:
        from autotune.spec.space import default_config  # a tuned size has no need of it

        return default_config(self._planner, self._size)

    def _defaults(self) -> Iterator[Offer]:
        """The baseline, then other local sizes for a built kernel that cannot take its own."""
        planner, size, checks = self._planner, self._size, 0
        valid = (config for config in planner.defaults() if not planner.broken_rule(size, config))
        for config in itertools.chain([self._default()], valid):
            offer = self._offers.default(config)
            if self._seen_wrong:
                offer = offer._replace(trust=max(offer.trust, Trust.UNCHECKED))
            if offer.trust == Trust.SURE or (checks := checks + 1) <= _MAX_CHECKS:
                yield from self._checked(offer)

    def _checked(self, offer: Offer, sanitize: bool = False) -> Iterator[Offer]:
        if offer.trust == Trust.SURE:
            yield offer
        elif self._size not in self._offers.failures(offer):
            yield from _borne_out(offer, self._ask(offer, self._size, sanitize))

    def _takes(self, offer: Offer, values: Mapping[str, Any]) -> bool:
        if values.keys() <= {*offer.scalars}:
            return True
        verdict = self._ask(offer, self._size, values=values)
        return bool(verdict and not verdict.fault)

    def is_heeded(self, name: str) -> bool:
        """Whether the reference is known to take a scalar. The default config takes every one."""
        if not self._planner.spec.reference:
            return True
        verdict = self._ask(self._offers.default(self._default()), self._size, heeded=True)
        return bool(verdict and name in verdict.scalars)

    def _ask(self, offer: Offer, size: Size, sanitize: bool = False, **aim: Any) -> Verdict | None:
        from autotune.verify.recheck import Question, UncheckedError, recheck, topic

        planner, config = self._planner, offer.config
        patient = offer.trust == Trust.SUSPECT or "values" in aim
        if planner.broken_rule(size, config) or (self._obstacle and self._obstacle.hangs):
            return None
        if offer.match == Match.DEVICE and "reference" not in self._offers.own.criteria:
            # The program came without it. The default is what would run otherwise.
            planner = Planner(planner.spec._replace(reference=None), planner.device)
        sanitize = sanitize or not (offer.entry and offer.entry.checked)
        question = Question(size, config, offer.cleared, sanitize, patient=patient, **aim)
        # These come up again at each new size, and to find a kept verdict takes longer than the call.
        key = repr(topic(planner, question)) if question.race or question.lend else None
        try:
            verdict = self._offers.verdicts.get(key) or recheck(planner, question, self._connection)
        except UncheckedError as problem:
            self._fault, self._obstacle = f"it cannot be checked: {problem}", problem
            find.warn_once(f"{planner.spec.name}: cannot check {show(config)} here: {problem}")
            return None
        self._offers.verdicts |= {key: verdict} if key else {}
        if verdict.fault:
            self._fault = verdict.fault
            self._seen_wrong |= "values" not in aim
        return verdict


def _borne_out(offer: Offer, verdict: Verdict | None) -> list[Offer]:
    """The offer if it was right, or if no check could be made and nothing speaks against it."""
    if not verdict:
        return [offer] * (offer.trust != Trust.SUSPECT)
    scalars = tuple(name for name in offer.scalars if name in verdict.scalars)
    return [] if verdict.fault else [offer._replace(scalars=scalars)]
