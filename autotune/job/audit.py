"""Measuring stored configs again: `bench` and `trace`."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.choice import Choice
from autotune.db import store
from autotune.errors import NotTunedError
from autotune.job.winner import timer_for
from autotune.opencl.device import Device
from autotune.opencl.failure import Failure
from autotune.opencl.program import Resources, group_limit
from autotune.report.trace import Span
from autotune.runtime import Tuned, choices, tuned_as
from autotune.search.final import Outcome, compare
from autotune.spec.model import Spec
from autotune.spec.plan import Planner
from autotune.trial import Config, Size
from autotune.verify.problem import Data, Problem
from autotune.verify.setup import open_setup
from autotune.worker.rig import Rig

_BUDGET_MS = 1000.0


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
def problem_on(
    rig: Rig, planner: Planner, size: Size, config: Config, cleared: Sequence[str] = ()
) -> Iterator[Problem]:
    with (
        open_setup(rig, planner.clearing(cleared)) as setup,
        closing(Problem(setup, size, config, Data(7), "device")) as problem,
    ):
        yield problem


def against_baseline(problem: Problem, config: Config, baseline: Config) -> Outcome:
    """Raises `Failure` if the config is wrong. A wrong baseline leaves it to be timed alone."""
    problem.check(config)
    try:
        problem.check(baseline)
    except Failure:
        baseline = config
    with suppress(Failure):  # once may be bad luck
        return compare(timer_for(problem), config, baseline, _BUDGET_MS)
    return compare(timer_for(problem), config, baseline, _BUDGET_MS)


def best_known(rig: Rig, planner: Planner, size: Size, db: store.PathLike | None) -> Tuned:
    """The config that `load` would run. If it would refuse, the default, to show what is wrong."""
    spec = planner.spec
    found = choices(planner, size, store.locate(db, spec.folder), False, rig)
    try:
        first = next(found)
    except NotTunedError:
        return _default(planner, size)
    # The built kernel may not take a local size that was not tuned here.
    for tuned in itertools.chain([first], found) if first.match != "exact" else ():
        with suppress(Failure):
            built = rig.call("build", task=rig.task(spec.source, spec.kernel, tuned.launch))
            limit = group_limit(Resources(**built["resources"]), rig.device)
            if math.prod(tuned.local_size or ()) <= limit:
                return tuned
    return first


def _default(planner: Planner, size: Size) -> Tuned:
    return tuned_as(planner, size, Choice(planner.default(size), "default", (), ()))


def bench(
    rig: Rig, spec: Spec, sizes: Sequence[Size], db: store.PathLike | None
) -> Iterator[dict[str, Any]]:
    planner, ceilings = Planner(spec, rig.device), measure_ceilings(rig)
    for size in sizes:
        tuned = best_known(rig, planner, size, db)
        facts = {"kernel": spec.name, "size": size, "config": tuned.config, "match": tuned.match}
        with problem_on(rig, planner, size, tuned.config, tuned.cleared) as problem:
            try:
                outcome = against_baseline(problem, tuned.config, planner.default(size))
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
        baseline = _default(planner, size)
        with problem_on(rig, planner, size, best.config) as problem:
            for tuned in [best, baseline][: 1 + (best.config != baseline.config)]:
                task = problem.task(rig, tuned.config)
                for stamps in rig.call("trace", problem=problem.item, task=task, count=count)[
                    "stamps"
                ]:
                    yield Span(spec.kernel, rig.device.device_name, tuned, stamps[:2], stamps[2:])
