"""`db verify`: checking and timing stored entries again, on this driver."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from autotune.backend.connection import Connection, connect
from autotune.db import find, merge
from autotune.db.format import Entry, Sheet
from autotune.db.specs import place_of
from autotune.diagnose.bench import against_baseline, problem_on
from autotune.errors import AutotuneError
from autotune.model.failure import Failure, Status
from autotune.model.measurement import Outcome, Standing, Verdict
from autotune.model.trial import Config, Size, key_of
from autotune.spec.criteria import changes, criteria_of, note_reads
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.spec.space import default_config
from autotune.tuning.families import Families
from autotune.tuning.journal import Journal
from autotune.tuning.keep import make_entry, make_rejection, with_checks
from autotune.tuning.loan import choose_loan
from autotune.verify.examiner import Examiner
from autotune.verify.recheck import Question, recheck
from autotune.verify.sanitizer import Sanitizer

_SLOWER_THAN_STORED = 2.0
"""Equal hardware differs from machine to machine, so only this much more time is a regression."""
_LESS_GAIN = 1.25


@dataclass
class _Review:
    detail: str = ""
    standing: Standing = Standing.WRONG
    time_ms: float | None = None
    renewed: tuple[Entry, ...] = ()
    failed: list[tuple[Size, Config, Status]] = field(default_factory=list)
    baseline: Config | None = None
    """If it is another config and was right, so that the reference is not to blame for a failure."""


def fault_of(spec: Spec) -> str:
    """Why a spec's default config is not seen to be right on the default device, if it is not."""
    try:
        with connect() as connection:
            planner, size = Planner(spec, connection.device), spec.sizes[0]
            return recheck(planner, Question(size, default_config(planner, size)), connection).fault
    except AutotuneError as problem:
        return str(problem)


def verify(
    connection: Connection, spec: Spec, roots: Sequence[Path], write: bool
) -> Iterator[Verdict]:
    """Each size stored for this hardware: this driver's entry, or else the latest other one."""
    planner, root = Planner(spec, connection.device), roots[0]
    own, others = find.own_records(planner, roots), find.other_drivers(planner, roots)
    stored = (e for e in reversed([*own.entries, *others]) if e.objective == spec.objective)
    entries = {(key_of(entry.size), key_of(entry.range), entry.cost): entry for entry in stored}
    with closing(Sanitizer()) as sanitizer:
        for entry in sorted(entries.values(), key=lambda entry: entry.key):
            review = _review(connection, planner, root, entry, entry in own.entries, sanitizer)
            # Another spec of this name, or a slip in this one, must not cost the entry.
            same = not changes(entry.checked, criteria_of(spec))
            ours = entry in own.entries and (same or entry.spec == place_of(root, spec))
            condemned = (
                review.baseline and (entry.size, entry.config, Status.WRONG) in review.failed
            )
            proven = condemned and same and (entry.checked or not spec.tolerance)
            gone = (entry,) if ours and (review.renewed or proven) else ()
            # The baseline has had only the plain check, so today's rejections of it stand.
            lifted = tuple(
                r
                for r in own.rejected
                if review.renewed and r.size == entry.size
                if r.config == entry.config
                or (r.config == review.baseline and changes(r.checked, own.criteria))
            )
            rejected = tuple(make_rejection(root, spec, *failure) for failure in review.failed)
            new = Sheet(spec.name, connection.device, review.renewed, rejected)
            if write and new != (old := new._replace(entries=gone, rejected=lifted)):
                merge.save(root, new, old)
            times = entry.time_ms, review.time_ms
            yield Verdict(
                spec.name, entry.size, review.standing, *times, review.detail, entry.title
            )


def _review(
    connection: Connection,
    planner: Planner,
    root: Path,
    entry: Entry,
    own: bool,
    sanitizer: Sanitizer,
) -> _Review:
    spec, size = planner.spec, planner.spec.size(entry.size, "a stored size")
    config, baseline, lend = (
        planner.valid(size, stored) for stored in (entry.config, entry.baseline, entry.lend)
    )
    if config is None:
        return _Review("the spec or this driver does not allow the config")
    review, default = _Review(), default_config(planner, size)
    baseline = default if baseline is None else baseline

    def note(culprit: Config, failure: Failure, where: Size = size) -> None:
        if failure.status not in (Status.TIMEOUT, Status.REFUSED):
            review.failed.append((where, culprit, failure.status))

    with (
        problem_on(connection, planner, size, config, entry.cleared) as problem,
        closing(Examiner(problem, sanitizer)) as examiner,
    ):
        note_reads(spec, problem.setup.functions.files)
        try:
            if baseline != config:
                problem.check(baseline)
                review.baseline = baseline
        except Failure as failure:
            note(baseline, failure)
        try:
            outcome = against_baseline(problem, config, baseline)
            findings = examiner.examine(config, baseline)
        except Failure as failure:
            review.detail = f"{failure.status}: {failure}"
            note(config, failure)
            return review
        offers = [] if lend is None else [lend]
        loan = choose_loan(Families(problem, examiner, ()), offers, baseline, Journal(None, None))
    if wrong := loan.wrong_default:
        note(default, wrong.failure, wrong.size)
    new = make_entry(root, spec, size, outcome, baseline)
    if own:
        # How far probes get depends on the machine's load.
        if (entry.checked, entry.lend) == (new.checked, loan.config) and entry.probed.reach:
            loan = loan._replace(probed=entry.probed)
        new = entry._replace(source=new.source, checked=new.checked, spec=new.spec)
    review.standing, review.time_ms = Standing.OK if own else Standing.CARRIED, outcome.time_ms
    if own and loan.refusal:
        review.standing, review.detail = Standing.WRONG, f"the config that it lends: {loan.refusal}"
    elif detail := _regression(entry, outcome):
        review.standing, review.detail = Standing.REGRESSION, detail
    if own or not review.detail:
        new = new._replace(runners_up=entry.runners_up, cleared=entry.cleared)
        new = new._replace(range=entry.range, cost=entry.cost)
        new = new._replace(joules=entry.joules, saving=entry.saving)
        review.renewed = (with_checks(new, findings, loan),)
    return review


def _regression(entry: Entry, outcome: Outcome) -> str:
    if outcome.ratio.high * _LESS_GAIN < entry.interval[0]:
        return f"{outcome.ratio.value:.2f}x the baseline, stored {entry.speedup:.2f}x"
    if outcome.time_ms * (1 - outcome.spread) > _SLOWER_THAN_STORED * entry.time_ms + 0.02:
        return f"takes {outcome.time_ms / max(entry.time_ms, 1e-9):.1f} times as long"
    return ""
