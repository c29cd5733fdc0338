"""One job: a spec at one size, on one or several identical devices, from baseline to database."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from autotune.clock import Clock
from autotune.db import find
from autotune.job.explore import Exploration, Settings
from autotune.job.journal import Journal, journal_path
from autotune.job.keep import Found, keep
from autotune.job.lint import lint, with_required_group
from autotune.job.result import Result, Timed
from autotune.job.winner import Contest, Winner
from autotune.launch import Launch
from autotune.opencl.compare import other_poisons
from autotune.opencl.failure import Failure
from autotune.spec.criteria import note_reads
from autotune.spec.model import Spec
from autotune.spec.plan import Planner
from autotune.spec.space import Space, make_space
from autotune.trial import Config, Size, Trial
from autotune.verify.examiner import Examiner
from autotune.verify.functions import TooSlowError
from autotune.verify.lending import Prober
from autotune.verify.problem import Data, Problem
from autotune.verify.room import check_room
from autotune.verify.sanitizer import Sanitizer
from autotune.verify.setup import Setup, open_setup
from autotune.worker.rig import Deadlines, Interrupted, Rig

_FINAL_S, _HURRIED_FINAL_S = 3.0, 0.5
_CHECKS_S = 5.0
"""About what the winner's checks take, beyond the reference."""
_PROBING_S = 1.5, 15.0
_GRACE_S, _REFERENCE_S = 5.0, 1800.0

Progress = Callable[[str, Sequence[Trial], float | None], None]
"""Told the step that a job is at, its trials so far, and the best time."""


@dataclass(frozen=True)
class Job:
    planner: Planner
    size: Size
    rigs: Sequence[Rig]
    roots: Sequence[Path]
    settings: Settings
    sanitizer: Sanitizer
    clock: Clock
    tell: Progress


def run_job(job: Job) -> Result:
    """Ctrl-C ends the search. The best so far still gets its final and its checks."""
    began, rig, size = time.monotonic(), job.rigs[0], job.size
    for each in job.rigs:
        each.hints = job.planner.spec.hints
        each.deadlines = Deadlines(job.settings.timeout or Deadlines().launch)
    with open_setup(rig, job.planner, job.clock) as setup:
        job.planner.check_size(size)
        planner = with_required_group(rig, job.planner, size)
        default = planner.default(size)
        check_room(rig, planner, size, default)
        space = make_space(planner, size, job.settings.seed)
        lint(rig, planner, size, default)
        job.tell("computing the reference", [], None)
        _warm_up(job.rigs, planner.spec, planner.launch(size, default), space)

        records = find.own_records(planner, job.roots)
        cleared = next((entry.cleared for entry in records.entries if entry.cleared), ())
        stored = next(records.stored_at(size), None)
        before = find.own_records(planner, job.roots[:1])
        while True:
            own = replace(setup, planner=planner.clearing(cleared))
            result, found, skipped = _attempt(job, own, space, default, stored)
            if not skipped or cleared:
                break
            cleared = skipped
    if cleared and result.best:
        result.notes.append(
            f"the kernel leaves the zeros of {', '.join(cleared)} unwritten: `load` clears it "
            "first, and so must a program that launches it itself"
        )
    result = keep(result, planner, job.roots[0], replace(found, cleared=cleared), before)
    return replace(result, seconds=time.monotonic() - began)


def _attempt(
    job: Job, setup: Setup, space: Space, default: Config, stored: Config | None
) -> tuple[Result, Found, tuple[str, ...]]:
    """Also gives, if no config is right, the outputs that the kernel seems to expect zeros in."""
    planner, size, settings, clock = setup.planner, job.size, job.settings, job.clock
    with ExitStack() as stack:
        problem = stack.enter_context(closing(_first_problem(job, setup, default)))
        note_reads(job.planner.spec, setup.functions.files)
        journal = Journal(journal_path(planner, size, job.roots[0]), settings.timeout)
        stack.enter_context(closing(journal))
        if settings.fresh or (journal.ended and stored is None):
            journal.forget()
        fresh = _fresh_problem(job, problem, default, stack)
        examiner = stack.enter_context(closing(Examiner(problem, job.sanitizer, fresh)))

        final_s, end = _FINAL_S, None
        if settings.seconds:
            final_s = min(_FINAL_S, 0.1 * settings.seconds)
            left = clock.left() - final_s - _CHECKS_S - problem.seconds
            end = time.monotonic() + max(left, clock.left() - 0.5 * settings.seconds)
        search = Exploration(problem, job.rigs, journal, settings, partial(job.tell, "searching"))
        first = [default] if stored is None else [default, stored]
        stopped = search.run(space, first, find.hints(planner, size, job.roots), end)

        job.tell("final", search.trials, None)
        final_s = _HURRIED_FINAL_S if clock.interrupted() else final_s
        contest = Contest(problem, examiner, search.disqualify, final_s)
        winner = contest.winner(search.entrants(), default, stored)
        found = Found(
            size, default, search.trials, contest.faulty, winner, hurried=clock.interrupted()
        )
        if winner:
            job.tell("trying other sizes", search.trials, winner.outcome.time_ms)
            found = _lend(found, winner, contest, journal)
        result = Result(planner.spec.name, planner.device, size, *search.listed(), stopped)
        if not planner.spec.reference:
            result.notes.append(
                "there is no reference: the default config's output stood in for it"
            )
        if not clock.interrupted():
            journal.end() if winner else journal.forget()
        if winner:
            lend = found.loan and found.loan.config
            return replace(_measured(result, problem, winner, default), lend=lend), found, ()
        return result, found, () if clock.interrupted() else _skipped_zeros(problem, found)


def _first_problem(job: Job, setup: Setup, default: Config) -> Problem:
    allowed, data = job.clock.allow(_GRACE_S, _REFERENCE_S), Data(job.settings.seed)
    try:
        return Problem(
            setup, job.size, default, data, "device", lambda: job.clock.interrupted() or allowed()
        )
    except TooSlowError:
        if job.clock.interrupted():
            raise Interrupted from None
        raise


def _fresh_problem(
    job: Job, like: Problem, default: Config, stack: ExitStack
) -> Callable[[], Problem]:
    """The same with other inputs. It is made meanwhile, if our cores are not the device's."""
    rig, ended = job.rigs[0], list[bool]()

    @cache
    def make() -> Problem:
        allowed = job.clock.allow(2.0, _GRACE_S + 10 * like.seconds)
        data = Data(job.settings.seed + 1000)
        made = Problem(
            like.setup, job.size, default, data, expired=lambda: bool(ended) or allowed()
        )
        stack.callback(made.close)
        return made

    if rig.is_cpu and not rig.link.remote:
        return make
    background = stack.enter_context(ThreadPoolExecutor(2))
    stack.callback(ended.append, True)
    background.submit(job.sanitizer.is_there)
    return background.submit(make).result


def _lend(found: Found, winner: Winner, contest: Contest, journal: Journal) -> Found:
    setup = contest.problem.setup
    prober = Prober(setup, found.size, setup.clock.allow(*_PROBING_S))
    loan = contest.loan(winner, prober, journal)
    tried = bool(loan and loan.config == found.default and loan.probed.reach)
    if winner.baseline == found.default and not (tried or prober.wrong_default):
        tried = prober.try_default(found.default)
    return replace(
        found,
        loan=loan,
        runners_up=contest.runners_up(winner),
        default_probed=tried,
        wrong_default=prober.wrong_default,
    )


def _skipped_zeros(problem: Problem, found: Found) -> tuple[str, ...]:
    """The outputs in which the default config writes all but the zeros, if it is right but for that."""
    if not any(t.config == found.default and t.status == "correctness" for t in found.trials):
        return ()
    try:
        problem.check(found.default, poison=0)
        zeroed, poisoned = (problem.outputs(found.default, poison=at) for at in (0, 1))
    except Failure:
        return ()
    names = []
    for slot in (slot for slot in problem.slots if slot.role == "out" and not slot.image):
        bits = f"u{np.dtype(slot.dtype).itemsize}"
        before, after = zeroed[slot.name].view(bits), poisoned[slot.name].view(bits)
        differing = before != after
        untouched = after[differing].view(np.uint8) == other_poisons(slot.dtype)[1]
        if before[differing].any() or not untouched.all():
            return ()
        names += [slot.name] * bool(differing.any())
    return tuple(names)


def _warm_up(rigs: Sequence[Rig], spec: Spec, baseline: Launch, space: Space) -> None:
    """Build the baseline and open the other workers' contexts while the reference is computed."""
    first = rigs[0]
    first.request("build", task=first.task(spec.source, spec.kernel, baseline))
    for rig in (rig for rig in rigs if not rig.is_cpu):
        for _ in () if rig.built else space.one_per_build(rig.builders):
            rig.request("open", "build")
    if not first.is_cpu:
        first.request("open", "fresh")


def _measured(result: Result, problem: Problem, winner: Winner, default: Config) -> Result:
    rig, outcome = problem.setup.rig, winner.outcome
    gbs, gflops = problem.planner.rates(problem.size, outcome.config, outcome.time_ms)
    if winner.baseline != default:
        result.notes.append("the default config failed, so the baseline is the first correct one")
    with suppress(Failure):
        task, count = problem.task(rig, outcome.config), 9 if outcome.time_ms < 20 else 1
        reply = rig.call("overhead", problem=problem.item, task=task, count=count)
        result = replace(result, overhead_ms=float(reply["overhead_ms"]), timer=str(reply["timer"]))
    return replace(
        result,
        best=Timed(outcome.config, outcome.time_ms),
        baseline=Timed(winner.baseline, outcome.baseline_ms),
        speedup=outcome.speedup,
        interval=(outcome.ratio.low, outcome.ratio.high),
        gbs=gbs,
        gflops=gflops,
        sanitizer=winner.findings.simulation.summary,
    )
