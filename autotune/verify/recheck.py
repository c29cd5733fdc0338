"""Checking a config here, once, where the database cannot vouch for it."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from autotune import paths
from autotune.backend.connection import Connection, connect
from autotune.clock import Clock
from autotune.db import find, merge
from autotune.db.format import Coverage, Rejection, Sheet, now
from autotune.db.store import keep_in_cache
from autotune.errors import AutotuneError, SpecError
from autotune.model.failure import Failure, Status
from autotune.model.trial import Config, Race, Size, key_of
from autotune.spec.criteria import criteria_of, digest, note_reads
from autotune.spec.planner import Planner
from autotune.spec.space import default_config
from autotune.verify import wide
from autotune.verify.examiner import Examiner
from autotune.verify.functions import TooSlowError
from autotune.verify.lending import Prober, WrongAt
from autotune.verify.problem import Problem, make_problem
from autotune.verify.race import Won, hold_race, magnitude
from autotune.verify.sample import Data
from autotune.verify.sanitizer import Sanitizer
from autotune.verify.setup import Setup, open_setup
from autotune.verify.sizes import Sizes

_PATIENCE_S, _HASTE_S, _PROBING_S, _IDLE_S = 60.0, 10.0, 10.0, 5.0
_MAX_VERDICTS = 256
"""Beyond this, a process keeps none on values of scalars: a caller may never repeat one."""
_MODEST_ELEMENTS = 1 << 16


class Question(NamedTuple):
    size: Size
    config: Config
    cleared: tuple[str, ...] = ()
    sanitize: bool = False
    lend: bool = False
    """Whether it is about the sizes around `size`, rather than that one."""
    heeded: bool = False
    """Whether it is only about which scalars the reference takes."""
    values: Mapping[str, Any] = {}
    """If any, it is only about these values of scalars."""
    race: Race | None = None
    """If any, it is about which rival beats the config. The answer holds for sizes of this magnitude."""
    patient: bool = True
    """Whether a slow reference is waited for, as the config is not served without a verdict."""


class Verdict(NamedTuple):
    fault: str = ""
    """Empty if the config is right."""
    scalars: tuple[str, ...] = ()
    probed: Coverage = Coverage()
    winner: int | None = None
    """Of a race: its place among the rivals."""
    size: Size | None = None
    """Of a race: the size for which the winner needs no other check."""


class UncheckedError(AutotuneError):
    """The check could not be made, which says nothing about the config."""

    @property
    def hangs(self) -> bool:
        """Whether the spec's functions did not return, so that another check would wait as long."""
        return isinstance(self.__cause__, TooSlowError)


_verdicts: dict[str, Verdict] = {}
_idle: dict[str, tuple[Setup, ExitStack, threading.Timer]] = {}


def topic(planner: Planner, question: Question) -> tuple[object, ...]:
    """The same for the questions, of one spec on one device, that have one answer."""
    about: object = key_of(question.size), key_of(question.config)
    if question.race and not question.race.exact:
        about = magnitude(planner, question.size, question.race.rivals[0])
    return about, *question[2:-1]


def recheck(planner: Planner, question: Question, connection: Connection | None) -> Verdict:
    """The verdict is kept in the cache, for as long as all that it depends on stays the same."""
    spec, device = planner.spec, planner.device

    def key(*facts: object) -> str:
        return digest((device.hardware, device.driver, spec.version, criteria_of(spec), facts))

    asked = topic(planner, question)
    if known := _remembered(key(asked)):
        return known
    try:
        more_may_follow = question.values or (question.race and not connection)
        with _workers(planner, connection, key(), bool(more_may_follow)) as setup:
            verdict = _answer(replace(setup, planner=planner.clearing(question.cleared)), question)
            note_reads(spec, setup.functions.files)
    except (AutotuneError, OSError, MemoryError) as problem:
        raise UncheckedError(str(problem) or "out of memory") from problem
    if isinstance(verdict, WrongAt):
        status = verdict.failure.status
        seen = Rejection(verdict.size, spec.version, question.config, str(status), now(), {}, "")
        if not question.values and status != Status.REFUSED:
            with suppress(AutotuneError):  # for the headers that are exported later
                merge.save(find.seen_failing(spec, True)[0], Sheet(spec.name, device, (), (seen,)))
        verdict = Verdict(str(verdict.failure) or status)
    if question.values and len(_verdicts) >= _MAX_VERDICTS:
        mend = f"set the 'range' of {', '.join(question.values)} and tune again"
        find.warn_once(f"{spec.name}: checks each new value of a scalar, which is slow; {mend}")
        return verdict
    _verdicts[name := key(asked)] = verdict
    keep_in_cache(paths.user_cache() / "verdicts" / name, json.dumps(verdict))
    return verdict


@contextmanager
def _workers(
    planner: Planner, connection: Connection | None, key: str, linger: bool
) -> Iterator[Setup]:
    """Those that `linger` wait a little for the next question, which then takes milliseconds."""
    with ExitStack() as stack:
        if idle := _idle.pop(key, None):
            setup, kept, timer = idle
            timer.cancel()
            stack.push(kept)
        else:
            connection = connection or stack.enter_context(connect(planner.device))
            setup = stack.enter_context(open_setup(connection, planner))
        setup.connection.begin(planner.spec.hints)
        yield replace(setup, clock=Clock(_PATIENCE_S))
        timer = threading.Timer(_IDLE_S, _dismiss, [key])
        if linger and _idle.setdefault(key, (setup, kept := ExitStack(), timer))[2] is timer:
            kept.push(stack.pop_all())
            timer.daemon = True
            timer.start()


def _dismiss(key: str) -> None:
    if idle := _idle.pop(key, None):
        idle[1].close()


def _remembered(key: str) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError):
        if key not in _verdicts:
            path = paths.user_cache() / "verdicts" / key
            fault, scalars, probed, *race = json.loads(path.read_bytes())
            _verdicts[key] = Verdict(fault, tuple(scalars), Coverage(*probed), *race)
    return _verdicts.get(key)


def _answer(setup: Setup, question: Question) -> Verdict | WrongAt:
    planner, size, config = setup.planner, question.size, question.config
    if question.race:
        if not isinstance(won := hold_race(setup, size, config, question.race), Won):
            return won or Verdict()
        return Verdict("", won.scalars, winner=won.place, size=won.size)
    if question.lend:
        size = Sizes(planner, size, config).halved(_MODEST_ELEMENTS)
    expired = setup.clock.allow(0, _PATIENCE_S if question.patient else _HASTE_S)
    problem = make_problem(setup, size, config, Data(0, scalars=question.values), expired)
    with closing(problem), ExitStack() as stack:
        if question.heeded:
            return Verdict("", tuple(sorted(_heeded(problem))))
        try:
            problem.check(config)
            if question.values:
                return Verdict()
            sanitizer = stack.enter_context(closing(Sanitizer())) if question.sanitize else None
            examiner = stack.enter_context(closing(Examiner(problem, sanitizer)))
            scalars = examiner.examine(config, default_config(planner, size)).scalars
            prober = Prober(setup, size, setup.clock.allow(0, _PROBING_S))
            return Verdict("", scalars, (question.lend and prober.coverage(config)) or Coverage())
        except (Failure, WrongAt) as fault:
            wrong = fault if isinstance(fault, WrongAt) else WrongAt(size, fault)
            if wrong.failure.status == Status.TIMEOUT:
                raise wrong.failure from None
            return wrong


def _heeded(problem: Problem) -> set[str]:
    """The scalars with whose other values the reference does anything else."""
    found, usual = set[str](), problem.sample.expected.values
    for variant in wide.variants(problem):
        if (name := variant.names[0]) not in found and name not in problem.sample.inputs:
            with suppress(SpecError):
                other = problem.varied(
                    problem.patience(), **variant.changes()
                ).sample.expected.values
                if all(np.array_equal(usual[n], other.get(n, ()), True) for n in usual):
                    continue
            found.add(name)
    return found
