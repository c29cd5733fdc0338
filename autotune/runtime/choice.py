"""Which configs may run at a size, the most fitting first. None is known to fail."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from autotune.db import find
from autotune.db.format import Entry, Sheet
from autotune.errors import NotTunedError
from autotune.model.failure import Word
from autotune.model.trial import Config, Size, key_of, show
from autotune.spec.planner import Planner
from autotune.spec.space import default_config

if TYPE_CHECKING:
    from autotune.backend.connection import Connection
    from autotune.verify.recheck import Verdict

_MAX_CHECKS = 3
"""Of each kind of config, for one size: each takes a second or so."""


class Match(Word):
    EXACT = "exact"
    SIZE = "size"
    """Lent by another size."""
    DRIVER = "driver"
    """From another driver."""
    DEFAULT = "default"


class Choice(NamedTuple):
    config: Config
    match: Match
    scalars: tuple[str, ...]
    """The scalars that may have other values than the spec's."""
    cleared: tuple[str, ...]


class Chooser:
    """Whatever the database cannot vouch for is checked in a worker, on `connection` if there is one."""

    def __init__(
        self,
        planner: Planner,
        size: Size,
        roots: Sequence[Path],
        connection: Connection | None = None,
    ) -> None:
        planner.check_size(size)
        self._planner, self._size, self._roots, self._connection = planner, size, roots, connection
        self._own = find.own_records(planner, roots)
        self._fault = ""
        """Why the last config that was checked is not offered."""
        self._seen_wrong = False

    def choices(self, strict: bool = False, default_only: bool = False) -> Iterator[Choice]:
        """Raises `NotTunedError` if there is none."""
        offers = self._defaults() if default_only else self._exact() if strict else self._all()
        if (first := next(offers, None)) is None:
            spec, device, size = self._planner.spec, self._planner.device, show(self._size)
            why = "is not tuned" if strict else "has no config that is right"
            fault = self._fault.partition("\n")[0] or "the default is known to fail" * (not strict)
            raise NotTunedError(
                f"{spec.where}: {why} at {size} for {device.hardware} with driver {device.driver}"
                + f" ({fault})" * bool(fault)
                + f"; run: autotune run {shlex.quote(spec.where)}"
                + f" --size {size}" * bool(size)
            )
        yield first
        yield from offers

    def _all(self) -> Iterator[Choice]:
        yield from self._exact()
        yield from self._lent(self._own, Match.SIZE)
        others = find.other_drivers(self._planner, self._roots)
        for entry, config in others.exact(self._size):
            yield from self._checked(config, Match.DRIVER, entry)
        yield from self._lent(others, Match.DRIVER)
        yield from self._defaults()
        for entry, config in itertools.islice(self._own.lent(self._size, "config"), _MAX_CHECKS):
            yield from self._checked(config, Match.SIZE, entry, sanitize=True)

    def _exact(self) -> Iterator[Choice]:
        for entry, config in self._own.exact(self._size):
            stored = Choice(config, Match.EXACT, self._scalars(entry), entry.cleared)
            if self._own.vouches_for(entry):
                yield stored
            else:
                yield from self._checked(config, Match.EXACT, entry, otherwise=stored)

    def _lent(self, records: find.Records, match: Match) -> Iterator[Choice]:
        """First those that were probed this far, then those that pass a check at this size."""
        beyond: dict[object, tuple[Entry, Config]] = {}
        renewals, failed_here = 0, any(r.size == self._size for r in self._own.rejected)
        for entry, config in records.lent(self._size):
            probed, scalars = records.probed(entry, config), self._scalars(entry)
            if match == Match.DRIVER or not records.vouches_for(entry):
                if (renewals := renewals + 1) > _MAX_CHECKS or key_of(config) in beyond:
                    continue
                verdict = self._ask(entry.size, config, entry, lend=True)
                if verdict.fault if verdict else match == "driver":
                    continue
                probed, scalars = (
                    (verdict.probed, verdict.scalars) if verdict else (probed, scalars)
                )
            if not failed_here and find.covers(self._planner, probed, self._size, config):
                yield Choice(config, match, scalars, entry.cleared)
            else:
                beyond.setdefault(key_of(config), (entry, config))
        for entry, config in itertools.islice(beyond.values(), _MAX_CHECKS):
            yield from self._checked(config, match, entry)

    def _defaults(self) -> Iterator[Choice]:
        """The baseline, then other local sizes for a built kernel that cannot take its own."""
        planner, size, checks = self._planner, self._size, 0
        valid = (config for config in planner.defaults() if not planner.broken_rule(size, config))
        # Format 1 does not say whether the default was among the configs that failed elsewhere.
        unclear = any(not entry.checked and entry.lend is None for entry in self._own.entries)
        cleared = find.cleared(planner.spec, self._warnings)
        for config in itertools.chain([default_config(planner, size)], valid):
            choice = Choice(config, Match.DEFAULT, self._scalars(None), cleared)
            doubted = find.is_doubted(planner, self._warnings, config) or self._seen_wrong
            if not (doubted or unclear):
                yield choice
            elif (checks := checks + 1) <= _MAX_CHECKS:
                otherwise = None if doubted else choice
                for _ in self._checked(config, Match.DEFAULT, None, True, otherwise):
                    yield choice

    @cached_property
    def _warnings(self) -> list[Sheet]:
        """The sheets, of any device, that have something to say about the default."""
        return list(find.readable(self._roots, self._planner.spec.name, None, cautionary=True))

    def _scalars(self, entry: Entry | None) -> tuple[str, ...]:
        if entry and entry.checked:
            return entry.scalars
        return tuple(arg.name for arg in self._planner.spec.args if arg.may_be_overridden)

    def _checked(
        self,
        config: Config,
        match: Match,
        entry: Entry | None,
        sanitize: bool = False,
        otherwise: Choice | None = None,
    ) -> Iterator[Choice]:
        """The config if it is right at this size, or `otherwise` if that cannot be found out."""
        if self._own.fails(config, self._size, entry.date if entry else ""):
            return
        verdict = self._ask(self._size, config, entry, sanitize=sanitize)
        if verdict and not verdict.fault:
            yield Choice(config, match, verdict.scalars, entry.cleared if entry else ())
        elif otherwise and not verdict:
            yield otherwise

    def _ask(
        self,
        size: Size,
        config: Config,
        entry: Entry | None,
        sanitize: bool = False,
        lend: bool = False,
    ) -> Verdict | None:
        from autotune.verify.recheck import Question, UncheckedError, recheck

        planner = self._planner
        cleared = entry.cleared if entry else find.cleared(planner.spec, self._warnings)
        question = Question(size, config, sanitize or not (entry and entry.checked), lend)
        try:
            if planner.broken_rule(size, config):
                return None
            verdict = recheck(planner.clearing(cleared), question, self._connection)
        except UncheckedError as problem:
            self._fault = f"it cannot be checked: {problem}"
            find.warn_once(f"{planner.spec.name}: cannot check {show(config)} here: {problem}")
            return None
        if verdict.fault:
            self._fault, self._seen_wrong = verdict.fault, True
        return verdict
