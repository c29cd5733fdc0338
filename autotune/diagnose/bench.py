"""Measuring stored configs again: `bench` and `trace`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.backend.bench.program import check_limits
from autotune.backend.connection import Connection, connect
from autotune.backend.protocol import Build, MeasureCeilings, Trace
from autotune.db import store
from autotune.diagnose.trace import Span
from autotune.errors import DeviceError, NotTunedError
from autotune.model.device import Device
from autotune.model.failure import Failure
from autotune.model.measurement import Outcome
from autotune.model.trial import Config, Size
from autotune.runtime.choice import Chooser
from autotune.runtime.lookup import Tuned, tuned_as
from autotune.runtime.offers import Match, Offer
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.spec.space import default_config
from autotune.tuning.winner import timer_for
from autotune.verify.final import compare
from autotune.verify.problem import Problem, make_problem
from autotune.verify.sample import Data
from autotune.verify.setup import open_setup

_BUDGET_MS = 1000.0


def ceilings_of(device: Device) -> dict[str, Any] | None:
    """As last measured, or else measured now if the device is on this machine."""
    with suppress(OSError):
        return dict(json.loads(_ceilings_file(device).read_text()))
    with suppress(DeviceError, Failure), connect(device) as connection:
        return measure_ceilings(connection)
    return None


def _ceilings_file(device: Device) -> Path:
    return paths.user_cache() / "ceilings" / f"{device.hardware}-{device.driver}.json"


def measure_ceilings(connection: Connection, full: bool = False) -> dict[str, Any]:
    facts = connection.call(MeasureCeilings(full))._asdict()
    store.keep_in_cache(_ceilings_file(connection.device), json.dumps(facts))
    return facts


@contextmanager
def problem_on(
    connection: Connection,
    planner: Planner,
    size: Size,
    config: Config,
    cleared: Sequence[str] = (),
) -> Iterator[Problem]:
    connection.begin(planner.spec.hints)
    with (
        open_setup(connection, planner.clearing(cleared)) as setup,
        closing(make_problem(setup, size, config, Data(7), resident=True)) as problem,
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


def best_known(
    connection: Connection, planner: Planner, size: Size, db: store.PathLike | None
) -> Tuned:
    """The config that `load` would run. If it would refuse, the default, to show what is wrong."""
    chooser = Chooser(planner, size, store.locate(db, planner.spec.folder), connection)
    found = (tuned_as(planner, size, choice) for choice in chooser.choices())
    try:
        first = next(found)
    except NotTunedError:
        return _default(planner, size)
    # The built kernel may not take a local size that was not tuned here.
    for tuned in itertools.chain([first], found) if first.match != Match.EXACT else ():
        with suppress(Failure):
            built = connection.call(Build(connection.task(tuned.source, plan := tuned.launch)))
            resources = dict(zip(plan.kernels, built.resources, strict=True))
            for step in plan.steps:
                check_limits(plan, step, resources[step.kernel], connection.device)
            return tuned
    return first


def _default(planner: Planner, size: Size) -> Tuned:
    return tuned_as(planner, size, Offer(default_config(planner, size), Match.DEFAULT, (), ()))


def bench(
    connection: Connection, spec: Spec, sizes: Sequence[Size], db: store.PathLike | None
) -> Iterator[dict[str, Any]]:
    planner, ceilings = Planner(spec, connection.device), measure_ceilings(connection)
    for size in sizes:
        tuned = best_known(connection, planner, size, db)
        facts = {"kernel": spec.name, "size": size, "config": tuned.config, "match": tuned.match}
        with problem_on(connection, planner, size, tuned.config, tuned.cleared) as problem:
            try:
                outcome = against_baseline(problem, tuned.config, default_config(planner, size))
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
    connection: Connection, spec: Spec, sizes: Sequence[Size], db: store.PathLike | None, count: int
) -> Iterator[Span]:
    """Launches of the best known config, and of the baseline, at each size."""
    planner, track = Planner(spec, connection.device), connection.device.device_name
    for size in sizes:
        best, baseline = best_known(connection, planner, size, db), _default(planner, size)
        with problem_on(connection, planner, size, best.config, best.cleared) as problem:
            for tuned in [best, baseline][: 1 + (best.config != baseline.config)]:
                request = Trace(problem.task(tuned.config), count)
                steps = itertools.cycle(tuned.launch.steps)
                for stamps, step in zip(
                    connection.call(request, problem.item), steps, strict=False
                ):
                    yield Span(step.kernel, track, tuned.only(step), stamps[:2], stamps[2:])
