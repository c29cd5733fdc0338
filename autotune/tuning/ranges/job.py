"""The stages of a range: search at some sizes, choose a few configs, time them at many, and fit."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from autotune.db import find, merge
from autotune.db.format import Entry, Rejection, Sheet, now
from autotune.db.specs import place_of
from autotune.errors import DatabaseError, Interrupted, SpecError
from autotune.model.failure import Status
from autotune.model.trial import Config, Size, key_of, show
from autotune.spec.model import TIME, Range
from autotune.spec.space import default_config
from autotune.tuning.job import Job, prepare, run_stages
from autotune.tuning.keep import make_rejection
from autotune.tuning.ranges.members import Members
from autotune.tuning.ranges.rule import Rule, fit_rule, most_useful
from autotune.tuning.ranges.spread import Spread, farthest
from autotune.tuning.ranges.survey import Survey
from autotune.tuning.result import Choice, Ranged, Result
from autotune.verify.setup import open_setup

USUAL_S = 170.0
_MIDDLE, _SEARCHES, _SURVEY, _CHECKS = 0.12, 0.42, 0.35, 0.55
"""Each stage's share of the time that is left when it starts. The last timings get the rest."""
_GPU_SEARCH_S, _CPU_SEARCH_S = 4.0, 8.0
"""The least that a search is worth."""
_SEARCHES_PER_NUMBER, _SURVEYED_PER_NUMBER, _SIZES_PER_NUMBER, _MAX_SIZES = 10, 24, 80, 320
_TRIALS = 30
"""A size is searched only if so many trials fit."""
_MAX_MEMBERS = 12
_LATE = 0.15
"""The share of the time by which the largest size may overrun it."""
_ROUNDS = 6
"""How often the configs are chosen anew, as one of them has failed at some size."""
_INTERRUPTED = "the run was interrupted; run it again to go on"


def run_range(job: Job, span: Range) -> Iterator[Result]:
    """One for each value of a number that is compiled in, or else one in all."""
    if (spec := job.planner.spec).recorded:
        raise SpecError(f"{spec.where}: is recorded, so it can be tuned only at its own sizes")
    if spec.objective != TIME:
        raise SpecError(f"{spec.where}: a range is tuned for time; for energy, list its sizes")
    for arg in (arg for arg in spec.args if arg.file and not arg.names.isdisjoint(span.ends)):
        why = "fits one size alone; for a range, make it with 'inputs', or give it a 'range'"
        raise SpecError(f"{spec.where}: {arg.name}.file: {why}")
    parts = Spread(job.planner, span).parts()
    whole = job.clock.part(job.settings.seconds or USUAL_S)
    tell = job.tell
    job = replace(job, tell=lambda step, trials, best, _: tell(step, trials, best, whole.left()))
    for at, part in enumerate(parts):
        if not whole.interrupted():
            yield _run_part(job.within(max(whole.left(), 1e-3) / (len(parts) - at)), part)


def _run_part(job: Job, span: Range) -> Result:
    began, spread = time.monotonic(), Spread(job.planner, span)
    job = replace(job, size=spread.middle() if span.ends else span.high)
    if not span.ends:
        return run_stages(job)
    # A job of the usual kind shows what is wrong with a spec, and leaves an entry come what may.
    least, late_s = _least_search_s(job), _LATE * job.clock.left()
    seconds = min(max(_MIDDLE * job.clock.left(), 1.5 * least), 3 * least)
    result = run_stages(replace(job.within(seconds), clock=job.clock, in_range=True))
    if job.clock.interrupted():
        result.notes.append(_not_stored(span, _INTERRUPTED))
    if not result.best or result.error or job.clock.interrupted():
        return result
    prepared = prepare(job)
    job = replace(job, planner=prepared.planner, in_range=True)
    with open_setup(job.connections[0], job.planner.clearing(prepared.cleared), job.clock) as setup:
        survey = Survey(job, setup, prepared.default, result.overhead_ms or 0.0)
        row = survey.row(job.size)
        row.trials, row.searched = {key_of(t.config): t for t in result.trials}, True
        members = Members(job, setup, survey, prepared.cleared)
        survey.known += [entry.lend for entry in members.stored.values() if entry.lend]
        count, numbers = min(_SIZES_PER_NUMBER * len(span.ends), _MAX_SIZES), len(span.ends)
        corners, scattered = spread.corners(), spread.scattered(count, job.settings.seed)
        few = scattered[: _SURVEYED_PER_NUMBER * numbers]
        inner, outer = (list(filter(spread.is_telling, some)) for some in (few, corners))
        with suppress(Interrupted):
            _search(job, survey, inner, outer, _SEARCHES_PER_NUMBER * numbers)
        with suppress(Interrupted):
            for _ in range(_ROUNDS):
                _choose(job, survey, members, [*few, *corners])
                sizes = [*corners[:1], *few, *corners[1:], *scattered[len(few) :]]
                if _time_chosen(job, survey, members, sizes, late_s):
                    break
                late_s = 0.0
                if job.clock.left() <= 0 and _standing(survey, members):
                    break
        return _keep(job, span, survey, members, result, time.monotonic() - began)


def _least_search_s(job: Job) -> float:
    return _CPU_SEARCH_S if job.planner.device.is_cpu else _GPU_SEARCH_S


def _search(job: Job, survey: Survey, sizes: list[Size], corners: list[Size], most: int) -> None:
    """At the scattered sizes in order, and every third time at the farthest from all so far."""
    clock = job.clock.part(_SEARCHES * job.clock.left())
    least, searched = _least_search_s(job), [job.size]
    for turn in range(most):
        if clock.left() < least / 2 or clock.interrupted():
            return
        share = clock.left() / min(most - turn, max(1, clock.left() // least))
        leaders = survey.leaders(set())
        some = (size for size in sizes + corners * (turn % 3 == 2) if size not in searched)
        if not (open_ := [s for s in some if survey.search_seconds(s, leaders, _TRIALS) < share]):
            return
        searched.append(farthest(open_, searched) if turn % 3 == 2 else open_[0])
        survey.search(searched[-1], leaders, time.monotonic() + share)


def _choose(job: Job, survey: Survey, members: Members, sizes: Sequence[Size]) -> None:
    """The most useful leader is checked next. Where one fails, others of its searches move up."""
    clock = job.clock.part(_SURVEY * job.clock.left())
    leaders = _tried_where_others_fail(job, survey, members)
    survey.time(sizes, leaders, clock)
    clock, seconds = job.clock.part(_CHECKS * job.clock.left()), 0.0
    while len(chosen := _standing(survey, members)) < _MAX_MEMBERS and not clock.interrupted():
        now_leading = _tried_where_others_fail(job, survey, members)
        if new := [config for config in now_leading if config not in leaders]:
            survey.time(sizes, new, job.clock.part(_SURVEY * clock.left()))
        leaders, late = now_leading, clock.left() < seconds
        free = [config for config in leaders if config not in chosen]
        stored = [config for config in free if key_of(config) in members.stored]
        free = stored if late and (chosen or stored) else free
        places = range(len(chosen)), range(len(chosen), len(chosen) + len(free))
        if (at := most_useful(survey.times([*chosen, *free]), *places)) is None:
            return
        job.tell(f"checking config {len(chosen) + 1} of the range", survey.trials, None, 0)
        began = time.monotonic()
        members.admit(free[at - len(chosen)], chosen)
        seconds = max(seconds, (time.monotonic() - began) / 2)


def _time_chosen(
    job: Job, survey: Survey, members: Members, sizes: Sequence[Size], late_s: float
) -> bool:
    """Says whether they all still stand. The first size is the largest, and comes last.

    It may run late, as without it each large size would be checked at run time.
    """
    chosen, left = _standing(survey, members), job.clock.left()

    def all_stand() -> bool:
        return chosen == _standing(survey, members)

    largest_s = sum(survey.timing_seconds(size, chosen) for size in sizes[:1])
    affordable = largest_s < max(left, late_s)
    early = job.clock.part(left - min(largest_s, left / 2) * affordable)
    survey.time(sizes[1:], chosen, early, all_stand)
    late = job.clock.part(max(job.clock.left(), late_s, 2 * largest_s))
    survey.time(sizes[:affordable], chosen, late, all_stand)
    return all_stand()


def _tried_where_others_fail(job: Job, survey: Survey, members: Members) -> list[Config]:
    """The leaders, once none of them or of the members fails there, as far as time allows."""
    while True:
        leaders = survey.leaders(members.barred)
        sizes = {key_of(row.size): row.size for row, _ in survey.unsteady()}
        clock = job.clock.part(max(job.clock.left(), _least_search_s(job)))
        survey.time([*sizes.values()], [*_standing(survey, members), *leaders], clock)
        if job.clock.left() <= 0 or leaders == survey.leaders(members.barred):
            return survey.leaders(members.barred)


def _standing(survey: Survey, members: Members) -> list[Config]:
    return survey.sound(entry.lend for entry in members.entries.values() if entry.lend)


def _not_stored(span: Range, why: str) -> str:
    return f"the range {show(span.typed)} is not stored, as {why}"


def _keep(
    job: Job, span: Range, survey: Survey, members: Members, result: Result, seconds: float
) -> Result:
    planner, root, spec = job.planner, job.roots[0], job.planner.spec
    chosen, notes = _standing(survey, members), [*result.notes, *members.notes]
    for row, trial in survey.unsteady()[:3]:
        notes.append(
            f"{show(trial.config)} fails at {show(row.size)}: {trial.message}".partition("\n")[0]
        )
    notes += [f"not all of the range was tried: {survey.obstacle}"] * bool(survey.obstacle)
    new, entries, rule = Sheet(spec.name, planner.device), list[Entry](), Rule({}, {}, 1, 1)
    if chosen and survey.rows[1:] and not job.clock.interrupted():
        configs = chosen + [c for c in survey.leaders(members.barred) if c not in chosen]
        sizes, times = [row.size for row in survey.rows], survey.times(configs)
        rule = fit_rule(planner, span, sizes, configs, times, range(len(chosen)))
    for at, cost in rule.costs.items():
        entry = members.entries[key_of(chosen[at])]
        entry = entry._replace(range=span.ends, cost=cost, probed=members.coverage(chosen[at]))
        entries.append(entry._replace(date=now(), spec=place_of(root, spec)))
    if not entries:
        why = "no config passed the checks for it" if survey.rows[1:] else "no other size was tried"
        notes.append(_not_stored(span, _INTERRUPTED if job.clock.interrupted() else why))
    before = find.own_records(planner, job.roots[:1]).entries * bool(entries)
    old = tuple(e for e in before if _lies_in(e, span) and e.spec in ("", place_of(root, spec)))
    try:
        new = new._replace(entries=tuple(entries), rejected=tuple(_rejections(job, survey)))
        merge.save(root, new, new._replace(entries=old, rejected=()))
    except DatabaseError as problem:
        return replace(result, notes=notes, error=str(problem))
    choices = [Choice(chosen[at], rule.shares[at], cost) for at, cost in rule.costs.items()]
    counts = len(survey.rows), sum(row.searched for row in survey.rows), len(survey.trials)
    ranged = Ranged(span.typed, choices, *counts, seconds, float(rule.mean), float(rule.worst))
    return replace(result, notes=notes, range=ranged if entries else None)


def _lies_in(entry: Entry, span: Range) -> bool:
    """Whether it is for a range, and that is a part of this one."""
    if not entry.range or entry.size.keys() != span.high.keys():
        return False
    words = all(entry.size[name] == span.high[name] for name in entry.size.keys() - entry.ends)
    inside = (int(span.low[n]) <= a and b <= int(span.high[n]) for n, (a, b) in entry.ends.items())
    return words and all(inside)


def _rejections(job: Job, survey: Survey) -> Iterator[Rejection]:
    """For each config that the runtime might choose, the smallest size at which it was wrong."""
    planner, seen = job.planner, set[object]()
    lent = [entry.lend for entry in find.own_records(planner, job.roots).entries]
    for row in sorted(survey.rows, key=lambda row: row.work):
        for key, trial in row.trials.items():
            served = trial.status in (Status.WRONG, Status.CRASH) and (
                trial.config in lent or trial.config == default_config(planner, row.size)
            )
            if served and key not in seen:
                seen.add(key)
                yield make_rejection(
                    job.roots[0], planner.spec, row.size, trial.config, trial.status
                )
