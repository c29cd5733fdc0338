"""Checking a config here, once, where the database cannot vouch for it."""

from __future__ import annotations

import json
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from autotune import paths
from autotune.backend.connection import Connection, connect
from autotune.clock import Clock
from autotune.db.format import Coverage
from autotune.db.store import write_atomically
from autotune.errors import AutotuneError
from autotune.model.failure import Failure, Status
from autotune.model.trial import Config, Size, key_of
from autotune.spec.criteria import criteria_of, digest, note_reads
from autotune.spec.planner import Planner
from autotune.spec.space import default_config
from autotune.verify.examiner import Examiner
from autotune.verify.lending import Prober, WrongAt
from autotune.verify.problem import make_problem
from autotune.verify.sample import Data
from autotune.verify.sanitizer import Sanitizer
from autotune.verify.setup import Setup, open_setup
from autotune.verify.sizes import Sizes

_PATIENCE_S, _PROBING_S = 60.0, 10.0
_MODEST_ELEMENTS = 1 << 16


class Question(NamedTuple):
    size: Size
    config: Config
    sanitize: bool = False
    lend: bool = False
    """Whether it is about the sizes around `size`, rather than that one."""


class Verdict(NamedTuple):
    fault: str = ""
    """Empty if the config is right."""
    scalars: tuple[str, ...] = ()
    probed: Coverage = Coverage()


class UncheckedError(AutotuneError):
    """The check could not be made, which says nothing about the config."""


_verdicts: dict[str, Verdict] = {}


def recheck(planner: Planner, question: Question, connection: Connection | None) -> Verdict:
    """The verdict is kept in the cache, for as long as all that it depends on stays the same."""

    def key() -> str:
        spec, device, (size, config, *flags) = planner.spec, planner.device, question
        facts = spec.version, criteria_of(spec), key_of(size), key_of(config), flags
        return digest((device.hardware, device.driver, facts))

    if known := _remembered(key()):
        return known
    try:
        with ExitStack() as stack:
            connection = connection or stack.enter_context(connect(planner.device))
            connection.begin(planner.spec.hints)
            setup = stack.enter_context(open_setup(connection, planner, Clock(_PATIENCE_S)))
            sanitizer = stack.enter_context(closing(Sanitizer())) if question.sanitize else None
            verdict = _answer(setup, sanitizer, question)
            note_reads(planner.spec, setup.functions.files)
    except (AutotuneError, OSError, MemoryError) as problem:
        raise UncheckedError(str(problem) or "out of memory") from None
    _verdicts[name := key()] = verdict
    with suppress(OSError):  # then it is remembered for this process only
        (folder := paths.user_cache() / "verdicts").mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, json.dumps(verdict))
    return verdict


def _remembered(key: str) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError):
        if key not in _verdicts:
            fault, scalars, probed = json.loads(
                (paths.user_cache() / "verdicts" / key).read_bytes()
            )
            _verdicts[key] = Verdict(fault, tuple(scalars), Coverage(*probed))
    return _verdicts.get(key)


def _answer(setup: Setup, sanitizer: Sanitizer | None, question: Question) -> Verdict:
    planner, size, config = setup.planner, question.size, question.config
    if question.lend:
        size = Sizes(planner, size, config).halved(_MODEST_ELEMENTS)
    problem = make_problem(setup, size, config, Data(0))
    with closing(problem), closing(Examiner(problem, sanitizer)) as examiner:
        try:
            problem.check(config)
            scalars = examiner.examine(config, default_config(planner, size)).scalars
            if not question.lend:
                return Verdict("", scalars)
            prober = Prober(setup, size, setup.clock.allow(0, _PROBING_S))
            return Verdict("", scalars, prober.coverage(config) or Coverage())
        except (Failure, WrongAt) as fault:
            failure = fault.failure if isinstance(fault, WrongAt) else fault
            if failure.status == Status.TIMEOUT:
                raise failure from None
            return Verdict(str(failure) or failure.status)
