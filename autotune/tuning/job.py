"""One job: a spec at one size, on one or several identical devices, in stages."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from threading import Event
from typing import NamedTuple

from autotune.backend.connection import Connection, LinkDown, Pool
from autotune.backend.protocol import Build, MeasureOverhead, Metered, Open
from autotune.clock import Clock
from autotune.db import find
from autotune.errors import Interrupted, SpecError
from autotune.model.failure import Failure
from autotune.model.trial import Config, Size, Trial
from autotune.runtime.offers import Offers
from autotune.spec.criteria import note_reads
from autotune.spec.frontend.facts import Kernel, Question
from autotune.spec.model import ENERGY
from autotune.spec.parts import Part, split, whole
from autotune.spec.planner import Planner
from autotune.spec.space import default_config
from autotune.tuning import energy
from autotune.tuning.explore import Exploration, Settings
from autotune.tuning.families import Families
from autotune.tuning.journal import Journal, journal_path
from autotune.tuning.keep import Found, keep
from autotune.tuning.lint import lint, with_required_group
from autotune.tuning.loan import Loan, choose_loan
from autotune.tuning.result import Energy, Result, Timed
from autotune.tuning.winner import Winner, choose_winner
from autotune.verify.examiner import Examiner
from autotune.verify.functions import TooSlowError
from autotune.verify.problem import GRACE_S, PATIENCE_S, Problem, make_problem
from autotune.verify.room import check_room
from autotune.verify.sample import Data
from autotune.verify.sanitizer import Sanitizer
from autotune.verify.setup import Setup, open_setup

_FINAL_S, _HURRIED_FINAL_S = 3.0, 0.5
_CHECKS_S = 5.0
"""About what the winner's checks take, beyond the reference."""


@dataclass(frozen=True)
class Job:
    planner: Planner
    size: Size
    connections: Sequence[Connection]
    roots: Sequence[Path]
    settings: Settings
    sanitizer: Sanitizer
    clock: Clock
    tell: Callable[[str, Sequence[Trial], float | None, float], None]
    """Told its step, its trials so far, the best time, and about the seconds left, or infinity."""
    in_range: bool = False
    """Then more searches follow, and the range's own sizes take the place of large probes."""

    def within(self, seconds: float) -> Job:
        """The same with this much time, from now."""
        settings = replace(self.settings, seconds=seconds)
        return replace(self, settings=settings, clock=self.clock.part(seconds))

    def begin(self) -> None:
        for at, connection in enumerate(self.connections):
            twins = () if at else self.connections[1:]  # all but the search runs on the first
            connection.begin(self.planner.spec.hints, self.settings.timeout, self.clock, twins)


class Prepared(NamedTuple):
    planner: Planner
    parts: Sequence[Part]
    default: Config
    stored: Config | None
    cleared: tuple[str, ...]
    """The outputs that the kernel expects zeros in."""
    metered: Metered | None = None


def run_stages(job: Job) -> Result:
    """Ctrl-C ends the search. The best so far still gets its final and its checks."""
    began, before = time.monotonic(), find.own_records(job.planner, job.roots[:1])
    job.begin()
    with open_setup(job.connections[0], job.planner, job.clock) as setup:
        prepared = prepare(job)
        result, found = attempt(job, prepared, setup)
        if not found.winner and found.cleared != prepared.cleared:
            prepared = prepared._replace(cleared=found.cleared)
            result, found = attempt(job, prepared, setup)
    result = keep(result, prepared.planner, job.roots[0], found, before)
    return replace(
        result, seconds=time.monotonic() - began, heat=job.connections[0].heat_since(began)
    )


def prepare(job: Job) -> Prepared:
    """Refuse what cannot be tuned, and start on what can go on while the reference is computed."""
    first, size = job.connections[0], job.size
    job.planner.check_size(size)
    metered = energy.open_meter(first) if job.planner.spec.objective == ENERGY else None
    planner = with_required_group(first, job.planner, size)
    plan = planner.plan(size, default := default_config(planner, size))
    check_room(first, planner, size, plan)
    first.submit(Build(first.task(planner.spec.source, plan)))
    lint(first, planner, size, default)
    parts = parts_of(planner, size, default, job.settings)
    job.tell("computing the reference", [], None, job.clock.left())
    linked = (each for each in job.connections if not each.lost_at)
    for gpu in (each for each in linked if not (each.device.is_cpu or each.builds)):
        for _ in range(max(len(part.space.one_per_build(gpu.builders)) for part in parts)):
            gpu.submit(Open(), pool=Pool.BUILD)
    if not first.device.is_cpu:
        first.submit(Open(), pool=Pool.FRESH)
    records = find.own_records(planner, job.roots)
    cleared = next((entry.cleared for entry in records.entries if entry.cleared), ())
    return Prepared(planner, parts, default, next(records.stored_at(size), None), cleared, metered)


def parts_of(planner: Planner, size: Size, default: Config, settings: Settings) -> list[Part]:
    """A user's sampler and a shared study each know one space only."""
    spec = planner.spec
    if not spec.steps[1:] or settings.storage or not isinstance(settings.strategy, str):
        return [whole(planner, size, settings.seed)]
    from autotune.spec.frontend.parse import parse

    options = " ".join(planner.options(size, default))
    kernels = tuple(stage.kernel for stage in spec.steps)
    question = Question(spec.source, options, kernels, extensions=planner.device.extensions)
    found: Mapping[str, Kernel] = {}
    with suppress(SpecError):  # this machine has no libclang
        found = parse(question).kernels
    unknown = {*spec.build_params, *spec.defines}
    macros = {
        s.kernel: found[s.kernel].macros if s.kernel in found else unknown for s in spec.steps
    }
    return split(planner, size, default, macros, settings.seed)


def attempt(job: Job, prepared: Prepared, setup: Setup) -> tuple[Result, Found]:
    """Search, choose a winner, and choose what to lend."""
    planner, settings, clock = prepared.planner.clearing(prepared.cleared), job.settings, job.clock
    _, parts, default, stored, cleared, metered = prepared
    metering_s = energy.RUNS * metered.run_s if metered else 0
    with ExitStack() as stack:
        examiner = stack.enter_context(pose(job, replace(setup, planner=planner), default))
        problem, path = examiner.problem, journal_path(planner, job.size, job.roots[0])
        journal = stack.enter_context(closing(Journal(path, settings.timeout)))
        if settings.fresh or (journal.ended and stored is None):
            journal.forget()
        final_s, end = _FINAL_S, None
        if settings.seconds:
            final_s = min(_FINAL_S, 0.1 * settings.seconds)
            after = min(final_s + metering_s + _CHECKS_S + problem.seconds, 0.5 * settings.seconds)
            end = time.monotonic() + min(clock.left(), settings.seconds) - after

        def tell(trials: Sequence[Trial], best_ms: float | None, left: float) -> None:
            job.tell("searching", trials, best_ms, min(left + metering_s + _CHECKS_S, clock.left()))

        search = Exploration(problem, job.connections, journal, settings, tell)
        first = [default] if stored is None else [default, stored]
        if settings.seconds and stored is None and settings.trials != 1:
            first += _lent(prepared.planner, job)
        starts = find.warm_starts(planner, job.size, job.roots)
        stopped = search.run(parts, first, starts, end, job.in_range)

        trials, step = search.trials, "final by energy" if metered else "final"
        job.tell(step, trials, search.best_ms, metering_s + _CHECKS_S)
        final_s, loan = _HURRIED_FINAL_S if clock.interrupted() else final_s, Loan()
        families = Families(problem, examiner, entrants := search.entrants())
        families.probe_meanwhile(journal)
        if winner := choose_winner(families, entrants, default, stored, final_s, search.disqualify):
            job.tell("trying other sizes", trials, winner.outcome.time_ms, _CHECKS_S / 2)
            loan = choose_loan(families, winner.ranking, winner.baseline, journal)
        if not (hurried := clock.interrupted()):
            journal.end() if winner else journal.forget()
            if not (winner or cleared):
                cleared = examiner.unwritten_zeros(default, trials)
        what = planner.spec.name, planner.device, job.size
        result = Result(*what, *search.listed(), stopped, settings.strategy)
        result = replace(result, steps=tuple(stage.name for stage in planner.spec.steps))
        result.notes.extend([*search.notes, *examiner.notes()])
        found = Found(job.size, default, trials, families.faulty, winner, loan, cleared, hurried)
        if metered and winner and (used := winner.energy):
            joules = used.time_ms, used.baseline_ms, used.speedup, (used.ratio.low, used.ratio.high)
            result = replace(result, energy=Energy(metered.meter, *joules))
        return (_measured(result, problem, winner, loan) if winner else result), found


def _lent(planner: Planner, job: Job) -> list[Config]:
    """What runs at this size today. If the baseline took all the time, its entry would displace that."""
    offers = Offers(planner, job.roots)
    return [offer.config for offer in islice(offers.nearest(job.size, offers.own.entries), 1)]


@contextmanager
def pose(job: Job, setup: Setup, default: Config) -> Iterator[Examiner]:
    """The problem to search on, and a second one with other inputs for the winner."""
    clock, size, seed, ended = job.clock, job.size, job.settings.seed, Event()
    make, allowed = partial(make_problem, setup, size, default), clock.allow(GRACE_S, PATIENCE_S)
    try:
        problem = make(Data(seed), lambda: clock.interrupted() or allowed(), resident=True)
    except TooSlowError as error:
        raise Interrupted if clock.interrupted() else error from None
    note_reads(job.planner.spec, setup.functions.files)

    @cache
    def fresh() -> Problem:
        limit = clock.allow(2.0, GRACE_S + 10 * problem.seconds)
        made = make(Data(seed + 1000), lambda: ended.is_set() or limit())
        return stack.enter_context(closing(made))

    with closing(problem), ExitStack() as stack, ThreadPoolExecutor(2) as background:
        get: Callable[[], Problem] = fresh
        if setup.connection.remote or not setup.connection.device.is_cpu:  # our cores are free
            background.submit(job.sanitizer.is_there)
            get = background.submit(fresh).result
        try:
            examiner = Examiner(problem, job.sanitizer, get, climbs=not job.in_range)
            yield stack.enter_context(closing(examiner))
        finally:
            ended.set()


def _measured(result: Result, problem: Problem, winner: Winner, loan: Loan) -> Result:
    outcome = winner.outcome
    gbs, gflops = problem.planner.rates(problem.size, outcome.config, outcome.time_ms)
    with suppress(Failure, LinkDown):
        request = MeasureOverhead(problem.task(outcome.config), 9 if outcome.time_ms < 20 else 1)
        overhead = problem.setup.connection.call(request, problem.item)
        result = replace(result, overhead_ms=overhead.overhead_ms, timer=overhead.timer)
    return replace(
        result,
        best=Timed(outcome.config, outcome.time_ms),
        baseline=Timed(winner.baseline, outcome.baseline_ms),
        speedup=outcome.speedup,
        interval=(outcome.ratio.low, outcome.ratio.high),
        gbs=gbs,
        gflops=gflops,
        sanitizer=winner.findings.simulation.summary,
        lend=loan.config,
    )
