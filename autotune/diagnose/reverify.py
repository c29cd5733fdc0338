"""`db verify`: checking and timing stored entries again, on this driver."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autotune.backend.connection import Connection
from autotune.db import find, merge
from autotune.db.format import Entry, Rejection, Sheet
from autotune.db.specs import place_of
from autotune.diagnose.bench import against_baseline, problem_on
from autotune.model.failure import Failure, Status
from autotune.model.measurement import Outcome, Standing, Verdict
from autotune.model.trial import key_of
from autotune.spec.criteria import changes, criteria_of, note_reads
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.spec.space import default_config
from autotune.tuning.families import Families
from autotune.tuning.journal import Journal
from autotune.tuning.keep import make_entry, make_rejection, with_checks
from autotune.tuning.loan import choose_loan
from autotune.verify.examiner import Examiner
from autotune.verify.sanitizer import Sanitizer

_SLOWER_THAN_STORED = 2.0
"""Equal hardware differs from machine to machine, so only this much more time is a regression."""
_LESS_GAIN = 1.25


class _Review(NamedTuple):
    verdict: Verdict
    renewed: tuple[Entry, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    condemned: bool = False
    """The config is wrong where the baseline is right, so the reference is not to blame."""


def verify(
    connection: Connection, spec: Spec, roots: Sequence[Path], write: bool
) -> Iterator[Verdict]:
    """Each size stored for this hardware: this driver's entry, or else the latest other one."""
    planner, blank = Planner(spec, connection.device), Sheet(spec.name, connection.device)
    own, others = find.own_records(planner, roots), find.other_drivers(planner, roots)
    entries = {key_of(entry.size): entry for entry in reversed([*own.entries, *others.entries])}
    with closing(Sanitizer()) as sanitizer:
        for entry in sorted(entries.values(), key=lambda entry: entry.key):
            verdict, renewed, rejected, condemned = _review(
                connection, planner, roots[0], entry, entry in own.entries, sanitizer
            )
            # Another spec of this name, or a slip in this one, must not cost the entry.
            same = not changes(entry.checked, criteria_of(spec))
            ours = entry in own.entries and (same or entry.spec == place_of(roots[0], spec))
            proven = condemned and same and bool(entry.checked or not spec.tolerance)
            lifted = (
                r
                for r in own.rejected
                if renewed and (r.size, r.config) == (entry.size, entry.config)
            )
            new = blank._replace(entries=renewed, rejected=rejected)
            gone = blank._replace(
                entries=(entry,) * bool(ours and (renewed or proven)), rejected=tuple(lifted)
            )
            if write and new != gone:
                merge.save(roots[0], new, gone)
            yield verdict


def _review(
    connection: Connection,
    planner: Planner,
    root: Path,
    entry: Entry,
    own: bool,
    sanitizer: Sanitizer,
) -> _Review:
    spec, size = planner.spec, planner.spec.size(entry.size, "a stored size")
    verdict = Verdict(spec.name, entry.size, Standing.WRONG, entry.time_ms)
    admitted = (
        None if c is None else planner.admit(c) for c in (entry.config, entry.baseline, entry.lend)
    )
    config, baseline, lend = (
        c if c is not None and not planner.broken_rule(size, c) else None for c in admitted
    )
    if config is None:
        return _Review(replace(verdict, detail="the spec or this driver does not allow the config"))
    baseline = default_config(planner, size) if baseline is None else baseline
    with (
        problem_on(connection, planner, size, config, entry.cleared) as problem,
        closing(Examiner(problem, sanitizer)) as examiner,
    ):
        note_reads(spec, problem.setup.functions.files)
        try:
            outcome = against_baseline(problem, config, baseline)
            findings = examiner.examine(config, baseline)
        except Failure as failure:
            verdict, condemned = replace(verdict, detail=f"{failure.status}: {failure}"), False
            if failure.status in (Status.TIMEOUT, Status.REFUSED):
                return _Review(verdict)
            with suppress(Failure):
                problem.check(baseline)
                condemned = failure.status == Status.WRONG and baseline != config
            return _Review(
                verdict, (), (make_rejection(root, spec, size, config, failure.status),), condemned
            )
        offers = [] if lend is None else [lend]
        loan = choose_loan(Families(problem, examiner, ()), offers, baseline, Journal(None, None))
    fresh = make_entry(root, spec, size, outcome, baseline)
    if own and (entry.checked, entry.lend) == (fresh.checked, loan.config) and entry.probed.reach:
        loan = loan._replace(
            probed=entry.probed
        )  # how far probes get depends on the machine's load
    renewed = (
        entry._replace(source=fresh.source, checked=fresh.checked, spec=fresh.spec)
        if own
        else fresh
    )
    renewed = with_checks(renewed, findings, loan)._replace(
        runners_up=entry.runners_up, cleared=entry.cleared
    )
    wrong = loan.wrong_default
    rejected = (
        (
            make_rejection(
                root, spec, wrong.size, default_config(planner, size), wrong.failure.status
            ),
        )
        if wrong
        else ()
    )
    standing, detail = Standing.OK if own else Standing.CARRIED, ""
    if own and loan.refusal:
        standing, detail = Standing.WRONG, f"the config that it lends {loan.refusal}"
    elif detail := _regression(entry, outcome):
        standing = Standing.REGRESSION
    verdict = replace(verdict, status=standing, time_ms=outcome.time_ms, detail=detail)
    return _Review(verdict, (renewed,) if own or not detail else (), rejected)


def _regression(entry: Entry, outcome: Outcome) -> str:
    if outcome.ratio.high * _LESS_GAIN < entry.interval[0]:
        return f"{outcome.ratio.value:.2f}x the baseline, stored {entry.speedup:.2f}x"
    if outcome.time_ms * (1 - outcome.spread) > _SLOWER_THAN_STORED * entry.time_ms + 0.02:
        return f"takes {outcome.time_ms / max(entry.time_ms, 1e-9):.1f} times as long"
    return ""
