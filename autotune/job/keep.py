"""Storing what a job has found, without losing an entry that it has not measured."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.db import find, merge
from autotune.db.format import Entry, Rejection, Sheet
from autotune.db.specs import place_of
from autotune.errors import DatabaseError
from autotune.job.entry import make_entry, make_rejection
from autotune.job.result import Result
from autotune.job.winner import Loan, Winner
from autotune.opencl.failure import Failure
from autotune.spec.criteria import changes
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, Trial, key_of, show
from autotune.verify.lending import WrongAt

_FAILED = ("correctness", "compile", "runtime", "timeout")


@dataclass(frozen=True)
class Found:
    size: Size
    default: Config
    trials: Sequence[Trial]
    faulty: Mapping[object, Failure]
    """By family."""
    winner: Winner | None
    hurried: bool
    loan: Loan | None = None
    runners_up: tuple[Config, ...] = ()
    default_probed: bool = False
    wrong_default: WrongAt | None = None
    cleared: tuple[str, ...] = ()


def keep(
    result: Result, planner: Planner, root: Path, found: Found, before: find.Records
) -> Result:
    """`before` is what `root` held when the job began. What came since is merged with, not replaced."""
    place = place_of(root, planner.spec)
    old = [
        entry
        for entry in before.entries
        if entry.size == found.size and (entry.spec in ("", place) or before.vouches_for(entry))
    ]
    rejected = list(_rejections(planner, root, found, before))
    entries, replaced = list[Entry](), list[Entry]()
    if found.winner and (spared := _unmeasured(planner, found, found.winner, old, before)):
        result.notes.append(f"the stored entry stays: {spared}")
    elif found.winner:
        entries, replaced = [_entry(planner, root, found, found.winner)], old
        if not entries[0].checked:
            result.notes.append("time ran out on wider data, so the first `load` will check it")
    if wrong := found.wrong_default:
        result.notes.append(f"the default config fails at {show(wrong.size)}: {wrong.failure}")
    if not (entries or rejected):
        return result
    blank = Sheet(result.kernel, result.device)
    lifted = [r for r in before.rejected if _is_lifted(planner, r, found, before)]
    try:
        file = merge.save(
            root,
            blank._replace(entries=tuple(entries), rejected=tuple(rejected)),
            blank._replace(entries=tuple(replaced), rejected=tuple(lifted)),
        )
    except DatabaseError as problem:
        return replace(result, error=str(problem)) if entries else result
    return replace(result, file=file if entries else None)


def _unmeasured(
    planner: Planner, found: Found, winner: Winner, old: Sequence[Entry], before: find.Records
) -> str:
    """Why a stored entry must not give way to the winner."""
    tried = {key_of(trial.config) for trial in found.trials}
    for entry in old[:1]:
        config = planner.admit(entry.config)
        if config is None or planner.broken_rule(found.size, config):
            continue
        if key_of(config) not in tried:
            return "the run ended before it was measured"
        if found.hurried and config == winner.outcome.config and before.vouches_for(entry):
            return "it won again"
    return ""


def _entry(planner: Planner, root: Path, found: Found, winner: Winner) -> Entry:
    entry = make_entry(root, planner.spec, found.size, winner.outcome, winner.baseline)
    entry = entry._replace(runners_up=found.runners_up, cleared=found.cleared)
    if not winner.findings.complete:
        return entry._replace(checked={})
    if not (loan := found.loan) or not loan.findings.complete:
        return entry._replace(scalars=winner.findings.scalars)
    scalars = tuple(name for name in winner.findings.scalars if name in loan.findings.scalars)
    return entry._replace(lend=loan.config, probed=loan.probed, scalars=scalars)


def _rejections(
    planner: Planner, root: Path, found: Found, before: find.Records
) -> Iterator[Rejection]:
    """The failures of the configs that the runtime might choose."""
    stored = [planner.admit(c) for e in before.entries for c in (e.config, e.lend) if c is not None]
    statuses = {key_of(trial.config): trial.status for trial in found.trials}
    right = found.winner.ranking[0] if found.winner else None
    for key, config in {key_of(c): c for c in (found.default, *stored) if c is not None}.items():
        status = statuses.get(key)
        if status and planner.family(config) in found.faulty and config != right:
            status = "correctness"
        # A stored config that is only too slow for --timeout is not wrong. And where nothing runs
        # at all, the device is more likely at fault.
        proof = ("correctness", *("compile", "runtime") * bool(right is not None))
        if status in proof or (status in _FAILED and config not in stored):
            yield make_rejection(root, planner.spec, found.size, config, str(status))
    if wrong := found.wrong_default:
        yield make_rejection(root, planner.spec, wrong.size, found.default, wrong.failure.status)


def _is_lifted(planner: Planner, rejection: Rejection, found: Found, before: find.Records) -> bool:
    """Whether this job has found right what an earlier one rejected."""
    if not found.winner or (config := planner.admit(rejection.config)) is None:
        return False
    if rejection.size == found.size:
        return config in (found.winner.outcome.config, found.winner.baseline)
    outdated = bool(changes(rejection.checked, before.criteria))
    return outdated and config == found.default and found.default_probed and not found.wrong_default
