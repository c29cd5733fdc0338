"""Storing what a job has found, without losing an entry that it has not measured."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autotune import __version__
from autotune.db import find, merge
from autotune.db.format import Entry, Rejection, Sheet, now
from autotune.db.specs import place_of
from autotune.errors import DatabaseError
from autotune.model.failure import Status
from autotune.model.measurement import Outcome
from autotune.model.trial import Config, Size, Trial, key_of
from autotune.spec.criteria import changes, criteria_of
from autotune.spec.model import ENERGY, Spec
from autotune.spec.planner import Planner
from autotune.tuning.loan import Loan
from autotune.tuning.result import Result
from autotune.tuning.winner import Winner
from autotune.verify.examiner import Findings

_RUNNERS_UP = 4


class Found(NamedTuple):
    size: Size
    default: Config
    trials: Sequence[Trial]
    faulty: Collection[object]
    """Families."""
    winner: Winner | None
    loan: Loan
    cleared: tuple[str, ...]
    hurried: bool


def keep(
    result: Result, planner: Planner, root: Path, found: Found, before: find.Records
) -> Result:
    """`before` is what `root` held when the job began. What came since is merged with, not replaced."""
    spec, winner, blank = planner.spec, found.winner, Sheet(result.kernel, result.device)
    old = tuple(
        entry
        for entry in before.entries
        if (entry.size, entry.cost, entry.objective) == (found.size, "", spec.objective)
        and (entry.spec in ("", place_of(root, spec)) or before.vouches_for(entry))
    )
    new = blank._replace(rejected=tuple(_rejections(planner, root, found, before)))
    lifted = (each for each in before.rejected if _is_lifted(planner, each, found, before))
    gone = blank._replace(rejected=tuple(lifted))
    result.notes.extend(_notes(spec, found))
    if winner and (spared := _unmeasured(planner, found, winner, old, before)):
        result.notes.append(f"the stored entry stays: {spared}")
    elif winner and spec.objective == ENERGY and not winner.energy:
        result.notes.append("nothing is stored, as the run ended before energy was measured")
    elif winner:
        entry = make_entry(root, spec, found.size, winner.outcome, winner.baseline)
        entry = with_checks(entry, winner.findings, found.loan)._replace(cleared=found.cleared)
        entry = entry._replace(runners_up=_runners_up(planner, winner.ranking))
        if used := winner.energy:
            joules, saving = (used.time_ms, used.baseline_ms), (used.ratio.low, used.ratio.high)
            entry = entry._replace(joules=(*map(_short, joules),), saving=(*map(_short, saving),))
        new, gone = new._replace(entries=(entry,)), gone._replace(entries=old)
    try:
        file = merge.save(root, new, gone) if new.entries or new.rejected else None
    except DatabaseError as problem:
        return replace(result, error=str(problem)) if new.entries else result
    return replace(result, file=file if new.entries else None)


def _short(number: float, digits: int = 4) -> float:
    return float(f"{number:.{digits}g}")


def make_entry(root: Path, spec: Spec, size: Size, outcome: Outcome, baseline: Config) -> Entry:
    return Entry(
        size=size,
        types=spec.types_at(size),
        source=spec.version,
        config=outcome.config,
        time_ms=_short(outcome.time_ms),
        spread=_short(outcome.spread, 2),
        baseline=baseline,
        baseline_ms=_short(outcome.baseline_ms),
        speedup=_short(outcome.speedup),
        interval=(_short(outcome.ratio.low), _short(outcome.ratio.high)),
        lend=None,
        runners_up=(),
        date=now(),
        autotune=__version__,
        checked=criteria_of(spec),
        spec=place_of(root, spec),
    )


def with_checks(entry: Entry, findings: Findings, loan: Loan) -> Entry:
    if not findings.complete:
        return entry._replace(checked={}, lend=None)
    scalars = (loan.findings or findings).scalars  # the later ones know of more faults
    return entry._replace(lend=loan.config, probed=loan.probed, scalars=scalars)


def make_rejection(root: Path, spec: Spec, size: Size, config: Config, status: Status) -> Rejection:
    return Rejection(
        size, spec.version, config, str(status), now(), criteria_of(spec), place_of(root, spec)
    )


def _runners_up(planner: Planner, ranking: Sequence[Config]) -> tuple[Config, ...]:
    """The best of other families, as another device learns most from those; then any."""
    firsts = {planner.family(config): config for config in reversed(ranking)}
    others = sorted(ranking[1:], key=lambda config: firsts[planner.family(config)] is not config)
    return tuple(others[:_RUNNERS_UP])


def _notes(spec: Spec, found: Found) -> Iterator[str]:
    if not spec.reference:
        yield "there is no reference: the default config's output stood in for it"
        if any(t.config == found.default and t.status == Status.WRONG for t in found.trials):
            yield (
                "the default config does not repeat its own output: give an array that it reads or "
                "adds to the role inout, or write a reference"
            )
    if found.loan.wrong_default:
        yield f"the default config {found.loan.wrong_default}"
    if not found.winner:
        return
    if found.winner.baseline != found.default:
        yield "the default config failed, so the baseline is the first correct one"
    if found.loan.refusal and not found.loan.wrong_default:
        yield f"not lent: {found.loan.refusal}"
    if spec.size_names and not (spec.recorded or found.loan.probed.reach):
        if found.loan.config is not None:
            why = found.loan.obstacle or "time ran out"
            yield f"each other size is checked at its first call, as the probes did not finish: {why}"
        elif found.loan.obstacle and not found.loan.refusal:
            yield f"not lent: {found.loan.obstacle}"
    if not found.winner.findings.complete:
        yield "time ran out on wider data, so the first `load` will check it"
    if found.cleared:
        yield (
            f"the kernel leaves the zeros of {', '.join(found.cleared)} unwritten: `load` clears it "
            "first, and so must a program that launches it itself"
        )


def _unmeasured(
    planner: Planner, found: Found, winner: Winner, old: Sequence[Entry], before: find.Records
) -> str:
    """Why a stored entry must not give way to the winner."""
    config = planner.admit(old[0].config) if old else None
    if config is None or planner.broken_rule(found.size, config):
        return ""
    if all(trial.config != config for trial in found.trials):
        return "the run ended before it was measured"
    again = found.hurried and config == winner.outcome.config and before.vouches_for(old[0])
    return "it won again" * again


def _rejections(
    planner: Planner, root: Path, found: Found, before: find.Records
) -> Iterator[Rejection]:
    """The failures of the configs that the runtime might choose."""
    stored = [planner.admit(c) for e in before.entries for c in (e.config, e.lend) if c is not None]
    statuses = {key_of(trial.config): trial.status for trial in found.trials}
    right = found.winner.ranking[0] if found.winner else None
    # A stored config that is only too slow for --timeout is not wrong. And where nothing runs at
    # all, the device is more likely at fault.
    proof = (Status.WRONG, Status.COMPILE, Status.CRASH) if found.winner else (Status.WRONG,)
    for key, config in {key_of(c): c for c in (found.default, *stored) if c is not None}.items():
        faulty = key in statuses and planner.family(config) in found.faulty and config != right
        status = Status.WRONG if faulty else statuses.get(key, Status.CORRECT)
        if status in proof or (
            status not in (Status.CORRECT, Status.REFUSED) and config not in stored
        ):
            yield make_rejection(root, planner.spec, found.size, config, status)
    if wrong := found.loan.wrong_default:
        yield make_rejection(root, planner.spec, wrong.size, found.default, wrong.failure.status)


def _is_lifted(planner: Planner, rejection: Rejection, found: Found, before: find.Records) -> bool:
    """Whether this job has found right what an earlier one rejected."""
    if not found.winner or (config := planner.admit(rejection.config)) is None:
        return False
    if rejection.size == found.size:
        return config in (found.winner.outcome.config, found.winner.baseline)
    passed = config == found.default and found.loan.default_probed and not found.loan.wrong_default
    return passed and bool(changes(rejection.checked, before.criteria))
