"""Measuring stored configs again: `bench`, `trace` and `db verify`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.db import find, merge, store
from autotune.db.format import Entry, Sheet
from autotune.db.upkeep import without
from autotune.job.crown import timer_for
from autotune.job.entry import make_entry
from autotune.job.problem import Problem
from autotune.job.vet import Prober
from autotune.opencl.device import Device
from autotune.opencl.failure import Failure
from autotune.report.trace import Span
from autotune.runtime import Tuned, choices, tuned_as
from autotune.search.final import Outcome, compare
from autotune.spec.model import Spec
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, key_of
from autotune.worker.rig import Rig

_BUDGET_MS = 1000.0
_SLOWER_THAN_STORED = 2.0
"""Equal hardware differs from machine to machine, so only this much more time is a regression."""
_LESS_GAIN = 1.25


def _ceilings_file(device: Device) -> Path:
    return paths.user_cache() / "ceilings" / f"{device.hardware}-{device.driver}.json"


def measure_ceilings(rig: Rig, full: bool = False) -> dict[str, Any]:
    facts = rig.call("ceilings", full=full)["facts"]
    with suppress(OSError):
        _ceilings_file(rig.device).parent.mkdir(parents=True, exist_ok=True)
        store.write_atomically(_ceilings_file(rig.device), json.dumps(facts))
    return dict(facts)


def known_ceilings(device: Device) -> dict[str, Any] | None:
    with suppress(OSError):
        return dict(json.loads(_ceilings_file(device).read_text()))
    return None


@contextmanager
def problem_on(rig: Rig, planner: Planner, size: Size, config: Config) -> Iterator[Problem]:
    rig.hints = planner.spec.hints
    problem = Problem(rig, planner, size, config, 7, "device")
    try:
        yield problem
    finally:
        rig.link.drop(problem.item.key)


def _against_baseline(rig: Rig, problem: Problem, config: Config, baseline: Config) -> Outcome:
    """Raises `Failure` if the config is wrong. A wrong baseline leaves it to be timed alone."""
    problem.check(rig, config, "run")
    try:
        problem.check(rig, baseline, "run")
    except Failure:
        baseline = config
    return compare(timer_for(rig, problem), config, baseline, _BUDGET_MS)


def best_known(rig: Rig, planner: Planner, size: Size, db: store.PathLike | None) -> Tuned:
    return next(choices(planner, size, store.locate(db, planner.spec.folder), False, rig))


def bench(
    rig: Rig, spec: Spec, sizes: Sequence[Size], db: store.PathLike | None
) -> Iterator[dict[str, Any]]:
    planner, ceilings = Planner(spec, rig.device), measure_ceilings(rig)
    for size in sizes:
        tuned = best_known(rig, planner, size, db)
        facts = {"kernel": spec.name, "size": size, "config": tuned.config, "match": tuned.match}
        with problem_on(rig, planner, size, tuned.config) as problem:
            try:
                outcome = _against_baseline(rig, problem, tuned.config, planner.default(size))
            except Failure as failure:
                yield facts | {"failure": f"{failure.status}: {failure}"}
                continue
        gbs, gflops = planner.rates(size, tuned.config, outcome.time_ms)
        yield facts | {
            "time_ms": outcome.time_ms,
            "baseline_ms": outcome.baseline_ms,
            "speedup": outcome.speedup if outcome.ratio.high >= 1 else outcome.ratio.value,
            "interval": [outcome.ratio.low, outcome.ratio.high],
            "gbs": gbs,
            "gflops": gflops,
            "ceilings": ceilings,
            "bandwidth_share": gbs / ceilings["bandwidth_gbs"],
            "arithmetic_share": gflops and gflops / ceilings["gflops"],
        }


def trace(
    rig: Rig, spec: Spec, sizes: Sequence[Size], db: store.PathLike | None, count: int
) -> Iterator[Span]:
    """Launches of the best known config, and of the baseline, at each size."""
    planner = Planner(spec, rig.device)
    for size in sizes:
        best = best_known(rig, planner, size, db)
        baseline = tuned_as(planner, size, planner.default(size), "default")
        with problem_on(rig, planner, size, best.config) as problem:
            for tuned in [best, baseline][: 1 + (best.config != baseline.config)]:
                task = problem.task(rig, tuned.config)
                for stamps in rig.call("trace", problem=problem.item, task=task, count=count)[
                    "stamps"
                ]:
                    yield Span(spec.kernel, rig.device.device_name, tuned, stamps[:2], stamps[2:])


@dataclass(frozen=True)
class Verdict:
    kernel: str
    size: Size
    status: str
    """ok, carried (over from another driver), regression or wrong."""
    stored_ms: float
    time_ms: float | None = None
    detail: str = ""


def verify(rig: Rig, spec: Spec, roots: Sequence[Path], write: bool) -> Iterator[Verdict]:
    """Each size stored for this hardware: this driver's entry, or else the latest other one."""
    planner = Planner(spec, rig.device)
    own = find.own_entries(planner, roots)
    others = find.current(planner, find.readable(roots, spec.name, rig.device.hardware))
    entries = {key_of(e.size): e for e in (*sorted(others, key=lambda e: e.date), *reversed(own))}
    blank = Sheet(spec.name, rig.device)
    for entry in entries.values():
        verdict, fresh = _verify_entry(rig, planner, entry, entry in own)
        if write and fresh:
            merge.save(roots[0], blank._replace(entries=(fresh,)), entry if entry in own else None)
        elif (
            write
            and verdict.status == "wrong"
            and verdict.detail.startswith("correctness")
            and entry in own
        ):
            store.update(roots[0], blank, partial(without, [entry]))
        yield verdict


def _verify_entry(
    rig: Rig, planner: Planner, entry: Entry, own: bool
) -> tuple[Verdict, Entry | None]:
    """The verdict, and an entry to store if there is anything new to say."""
    spec, config = planner.spec, planner.admit(entry.config)
    verdict = partial(Verdict, spec.name, entry.size, stored_ms=entry.time_ms)
    size = spec.size(entry.size, "a stored size")
    if config is None or planner.broken_rule(size, config):
        return verdict("wrong", detail="the spec or this driver does not allow the config"), None
    baseline = planner.admit(entry.baseline)
    if baseline is None or planner.broken_rule(size, baseline):
        baseline = planner.default(size)
    with problem_on(rig, planner, size, config) as problem:
        try:
            outcome = _against_baseline(rig, problem, config, baseline)
        except Failure as failure:
            return verdict("wrong", detail=f"{failure.status}: {failure}"), None
    verdict = partial(verdict, time_ms=outcome.time_ms)
    lend = None if entry.lend is None else planner.admit(entry.lend)
    with closing(Prober(rig, planner, size)) as prober:
        lend = lend if lend is not None and prober.passes(lend) else None
    if own and lend is None and entry.lend is not None:
        return verdict(
            "wrong", detail="the config that it lends fails at other sizes"
        ), entry._replace(lend=None)
    if outcome.ratio.high * _LESS_GAIN < entry.interval[0]:
        return verdict(
            "regression",
            detail=f"{outcome.ratio.value:.2f}x the baseline, stored {entry.speedup:.2f}x",
        ), None
    if outcome.time_ms * (1 - outcome.spread) > _SLOWER_THAN_STORED * entry.time_ms + 0.02:
        return verdict(
            "regression",
            detail=f"takes {outcome.time_ms / max(entry.time_ms, 1e-9):.1f} times as long",
        ), None
    if own:
        return verdict("ok"), None
    return verdict("carried"), make_entry(spec, size, outcome, baseline, lend, entry.runners_up)
