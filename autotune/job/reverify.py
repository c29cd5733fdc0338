"""`db verify`: checking and timing stored entries again, on this driver."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.db import find, merge
from autotune.db.format import Coverage, Entry, Rejection, Sheet
from autotune.db.specs import place_of
from autotune.job.audit import against_baseline, problem_on
from autotune.job.entry import make_entry, make_rejection
from autotune.opencl.failure import Failure
from autotune.search.final import Outcome
from autotune.spec.criteria import changes, criteria_of, note_reads
from autotune.spec.model import Spec
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, key_of, show
from autotune.verify.examiner import Examiner
from autotune.verify.lending import Prober, WrongAt
from autotune.verify.problem import Problem
from autotune.verify.sanitizer import Sanitizer
from autotune.worker.rig import Rig

_SLOWER_THAN_STORED = 2.0
"""Equal hardware differs from machine to machine, so only this much more time is a regression."""
_LESS_GAIN = 1.25
_PROBING_S = 15.0


@dataclass(frozen=True)
class Verdict:
    kernel: str
    size: Size
    status: str
    """ok, carried (over from another driver), regression or wrong."""
    stored_ms: float
    time_ms: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class _Review:
    verdict: Verdict
    renewed: Entry | None = None
    rejected: tuple[Rejection, ...] = ()
    condemned: bool = False
    """The config is wrong where the baseline is right, so the reference is not to blame."""


def verify(rig: Rig, spec: Spec, roots: Sequence[Path], write: bool) -> Iterator[Verdict]:
    """Each size stored for this hardware: this driver's entry, or else the latest other one."""
    planner = Planner(spec, rig.device)
    own, others = find.own_records(planner, roots), find.other_drivers(planner, roots)
    entries = {key_of(entry.size): entry for entry in reversed([*own.entries, *others.entries])}
    blank = Sheet(spec.name, rig.device)
    with closing(Sanitizer()) as sanitizer:
        for entry in sorted(entries.values(), key=lambda entry: entry.key):
            review = _review(rig, planner, roots[0], entry, entry in own.entries, sanitizer)
            # Another spec of this name, or a slip in this one, must not cost the entry.
            same = not changes(entry.checked, criteria_of(spec))
            ours = entry in own.entries and (same or entry.spec == place_of(roots[0], spec))
            proven = review.condemned and same and bool(entry.checked or not spec.tolerance)
            gone = (entry,) if ours and (review.renewed or proven) else ()
            lifted = tuple(
                rejection
                for rejection in (own.rejected if review.renewed else ())
                if (rejection.size, rejection.config) == (entry.size, entry.config)
            )
            new = blank._replace(
                entries=tuple(filter(None, [review.renewed])), rejected=review.rejected
            )
            if (
                write
                and (new.entries or new.rejected)
                and (new.entries, lifted) != (gone, new.rejected)
            ):
                merge.save(roots[0], new, blank._replace(entries=gone, rejected=lifted))
            yield review.verdict


def _review(
    rig: Rig, planner: Planner, root: Path, entry: Entry, own: bool, sanitizer: Sanitizer
) -> _Review:
    spec, config = planner.spec, planner.admit(entry.config)
    verdict = Verdict(spec.name, entry.size, "wrong", entry.time_ms)
    size = spec.size(entry.size, "a stored size")
    if config is None or planner.broken_rule(size, config):
        return _Review(replace(verdict, detail="the spec or this driver does not allow the config"))
    baseline = planner.admit(entry.baseline)
    if baseline is None or planner.broken_rule(size, baseline):
        baseline = planner.default(size)
    with (
        problem_on(rig, planner, size, config, entry.cleared) as problem,
        closing(Examiner(problem, sanitizer)) as examiner,
    ):
        note_reads(spec, problem.setup.functions.files)
        try:
            outcome = against_baseline(problem, config, baseline)
            scalars = examiner.examine(config, baseline).scalars
        except Failure as failure:
            verdict = replace(verdict, detail=f"{failure.status}: {failure}")
            if failure.status not in ("correctness", "compile", "runtime"):
                return _Review(verdict)
            rejection = make_rejection(root, spec, size, config, failure.status)
            condemned = failure.status == "correctness" and _is_right(problem, baseline, config)
            return _Review(verdict, None, (rejection,), condemned)
        fresh = make_entry(root, spec, size, outcome, baseline)
        stamp = {name: getattr(fresh, name) for name in ("source", "checked", "spec")}
        renewed = entry._replace(**stamp) if own else fresh._replace(runners_up=entry.runners_up)
        renewed = renewed._replace(scalars=scalars, cleared=entry.cleared)
        renewed, fault, rejected = _with_loan(
            problem, examiner, root, spec, renewed, entry, baseline
        )
    verdict = replace(verdict, time_ms=outcome.time_ms, status="ok" if own else "carried")
    if fault and own:
        verdict = replace(verdict, status="wrong", detail=f"the config that it lends {fault}")
    elif regression := _regression(entry, outcome):
        verdict = replace(verdict, status="regression", detail=regression)
        return _Review(verdict, renewed if own else None, rejected)
    return _Review(verdict, renewed, rejected)


def _is_right(problem: Problem, baseline: Config, other_than: Config) -> bool:
    with suppress(Failure):
        problem.check(baseline)
        return baseline != other_than
    return False


def _with_loan(
    problem: Problem,
    examiner: Examiner,
    root: Path,
    spec: Spec,
    renewed: Entry,
    stored: Entry,
    baseline: Config,
) -> tuple[Entry, str, tuple[Rejection, ...]]:
    """The entry with what it may lend today, why not if it may not, and the default's failures."""
    planner, size = problem.planner, problem.size
    prober = Prober(problem.setup, size, problem.setup.clock.allow(_PROBING_S, _PROBING_S))
    lend, fault = None if stored.lend is None else planner.admit(stored.lend), ""
    loan = renewed._replace(lend=None, probed=Coverage())
    try:
        if lend is not None and not planner.broken_rule(size, lend):
            scalars = examiner.examine(lend, baseline).scalars
            if probed := prober.coverage(lend):
                # How far the probes get depends on how busy the machine is.
                probed = (
                    stored.probed
                    if stored.checked == renewed.checked
                    and stored.probed.reach
                    and renewed.date == stored.date
                    else probed
                )
                both = tuple(name for name in renewed.scalars if name in scalars)
                loan = renewed._replace(lend=lend, probed=probed, scalars=both)
    except (Failure, WrongAt) as wrong:
        failure = wrong.failure if isinstance(wrong, WrongAt) else wrong
        fault = f"fails at {show(wrong.size if isinstance(wrong, WrongAt) else size)}: {failure}"
    if lend != (default := planner.default(size)) and not prober.wrong_default:
        prober.try_default(default)
    if not (at := prober.wrong_default):
        return loan, fault, ()
    return loan, fault, (make_rejection(root, spec, at.size, default, at.failure.status),)


def _regression(entry: Entry, outcome: Outcome) -> str:
    if outcome.ratio.high * _LESS_GAIN < entry.interval[0]:
        return f"{outcome.ratio.value:.2f}x the baseline, stored {entry.speedup:.2f}x"
    if outcome.time_ms * (1 - outcome.spread) > _SLOWER_THAN_STORED * entry.time_ms + 0.02:
        return f"takes {outcome.time_ms / max(entry.time_ms, 1e-9):.1f} times as long"
    return ""
