"""One job: a spec at one size, on one or several identical devices, from baseline to database."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from threading import Event

from autotune.db import find, merge
from autotune.db.format import Entry, Sheet
from autotune.errors import DatabaseError
from autotune.job.crown import Crowning
from autotune.job.entry import make_entry
from autotune.job.explore import Exploration, Settings
from autotune.job.journal import Journal, journal_path
from autotune.job.lint import lint, with_required_group
from autotune.job.problem import Problem, check_room
from autotune.job.result import Result, Timed
from autotune.job.vet import Sanitizer
from autotune.launch import Launch
from autotune.opencl.failure import Failure
from autotune.search.final import Outcome
from autotune.spec.model import Spec
from autotune.spec.plan import Planner
from autotune.spec.space import Space, make_space
from autotune.trial import Config, Size, Trial
from autotune.worker.rig import Deadlines, Rig

_FINAL_S, _HURRIED_FINAL_S = 3.0, 0.5
_VETTING_S = 4.0
"""About what the winner's checks take, beyond the reference."""

Progress = Callable[[str, Sequence[Trial], float | None], None]
"""Told the step that a job is at, its trials so far, and the best time."""


def run_job(
    planner: Planner,
    size: Size,
    rigs: Sequence[Rig],
    roots: Sequence[Path],
    settings: Settings,
    sanitizer: Sanitizer,
    stop: Event,
    tell: Progress,
) -> Result:
    """Setting `stop` ends the search. The best so far still gets its final and its checks."""
    began, rig = time.monotonic(), rigs[0]
    for each in rigs:
        each.hints = planner.spec.hints
        each.deadlines = Deadlines(settings.timeout or Deadlines().launch)
    planner.check_size(size)
    planner = with_required_group(rig, planner, size)
    baseline = planner.default(size)
    check_room(rig, planner, size, baseline)
    space = make_space(planner, size, settings.seed)
    lint(rig, planner, size, baseline)
    known = next(find.candidates(planner, size, roots))
    stored = known.config if known.match == "exact" else None
    replaced = next((e for e in find.own_entries(planner, roots[:1]) if e.size == size), None)

    tell("computing the reference", [], None)
    _warm_up(rigs, planner.spec, planner.launch(size, baseline), space)
    problem = Problem(rig, planner, size, baseline, settings.seed, "device")
    fresh: Callable[[], Problem] = cache(
        partial(Problem, rig, planner, size, baseline, settings.seed + 1000, "host")
    )
    final_s, end = _FINAL_S, None
    if settings.seconds:
        final_s = min(_FINAL_S, 0.1 * settings.seconds)
        after = final_s + _VETTING_S + time.monotonic() - began
        end = began + max(settings.seconds - after, 0.5 * settings.seconds)

    journal = Journal(journal_path(planner, size, roots[0]), settings.timeout)
    with closing(journal), ThreadPoolExecutor(1) as background:
        if settings.fresh or (journal.ended and not replaced):
            journal.forget()
        if rig.link.remote or not rig.is_cpu:  # then our cores are not the device's
            fresh = background.submit(fresh).result
        exploration = Exploration(
            problem, rigs, journal, settings, stop, partial(tell, "searching")
        )
        first = [baseline] if stored is None else [baseline, stored]
        stopped = exploration.run(space, first, find.hints(planner, size, roots), end)

        tell("final", exploration.trials, None)
        final_s = _HURRIED_FINAL_S if stop.is_set() else final_s
        crowning = Crowning(rig, problem, fresh, sanitizer, exploration.disqualify, final_s)
        found = crowning.winner(exploration.entrants(), baseline, stored)
        result = Result(planner.spec.name, planner.device, size, *exploration.listed(), stopped)
        if not planner.spec.reference:
            result.notes.append(
                "there is no reference: the default config's output stood in for it"
            )
        if found:
            outcome, against = found
            if against != baseline:
                result.notes.append(
                    "the default config failed, so the baseline is the first correct one"
                )
            tell("trying other sizes", exploration.trials, outcome.time_ms)
            lend = crowning.lendable(against, journal)
            result = replace(
                _measured(result, rig, problem, outcome, against),
                sanitizer=crowning.verdict,
                lend=lend,
            )
            entry = make_entry(planner.spec, size, outcome, against, lend, crowning.runners_up())
            result = _stored(result, roots[0], entry, replaced)
            rig.link.drop(fresh().item.key)
        if stopped != "interrupted" and not result.error:
            journal.end()
    for each in rigs:
        each.link.drop(problem.item.key)
    return replace(result, seconds=time.monotonic() - began)


def _warm_up(rigs: Sequence[Rig], spec: Spec, baseline: Launch, space: Space) -> None:
    """Build the baseline and open the other workers' contexts while the reference is computed."""
    first = rigs[0]
    first.request(
        "build",
        task=first.task(spec.source, spec.kernel, baseline),
    )
    for rig in (rig for rig in rigs if not rig.is_cpu):
        for _ in () if rig.built else space.one_per_build(rig.builders):
            rig.request("open", "build")
    if not first.is_cpu:
        first.request("open", "fresh")


def _measured(
    result: Result, rig: Rig, problem: Problem, outcome: Outcome, baseline: Config
) -> Result:
    gbs, gflops = problem.planner.rates(problem.size, outcome.config, outcome.time_ms)
    with suppress(Failure):
        task, count = problem.task(rig, outcome.config), 9 if outcome.time_ms < 20 else 1
        reply = rig.call("overhead", problem=problem.item, task=task, count=count)
        result = replace(result, overhead_ms=float(reply["overhead_ms"]), timer=str(reply["timer"]))
    return replace(
        result,
        best=Timed(outcome.config, outcome.time_ms),
        baseline=Timed(baseline, outcome.baseline_ms),
        speedup=outcome.speedup,
        interval=(outcome.ratio.low, outcome.ratio.high),
        gbs=gbs,
        gflops=gflops,
    )


def _stored(result: Result, root: Path, entry: Entry, replaced: Entry | None) -> Result:
    try:
        return replace(
            result, file=merge.save(root, Sheet(result.kernel, result.device, (entry,)), replaced)
        )
    except DatabaseError as problem:
        return replace(result, error=str(problem))
