"""The final by energy. Meters are slow, so only a varied few of the fastest configs are measured."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import numpy as np

from autotune.backend import protocol
from autotune.backend.connection import Connection
from autotune.errors import DeviceError
from autotune.model.failure import Failure, Status
from autotune.model.measurement import Outcome
from autotune.model.trial import Config, Trial
from autotune.verify.final import Rounds, duel
from autotune.verify.problem import Problem

_LEADERS, _FINALISTS, _IN_REACH = 8, 3, 2.0
"""No config draws half the power of another, so one that takes twice as long cannot win."""
RUNS = _LEADERS + 2 * _FINALISTS + 6 * 3
"""The most sustained runs in a final."""


def open_meter(connection: Connection) -> protocol.Metered:
    try:
        return connection.call(protocol.OpenMeter(os.environ.get("AUTOTUNE_METER", "")))
    except Failure as failure:
        raise DeviceError(f"{connection.device.device_name.strip()}: {failure}") from None


def metered(problem: Problem) -> Rounds:
    """Joules per launch, in place of milliseconds."""

    def rounds(configs: Sequence[Config], count: int) -> list[list[float]]:
        tasks, named = tuple(map(problem.task, configs)), os.environ.get("AUTOTUNE_METER", "")
        try:
            found = problem.setup.connection.call(
                protocol.Sustain(tasks, count, named), problem.item
            )
        except Failure as failure:
            if failure.status == Status.REFUSED:  # the meter's fault, as each config has run
                raise DeviceError(f"{problem.planner.spec.where}: {failure}") from None
            raise
        return list(map(list, found))

    return rounds


def varied(problem: Problem, by_time: Sequence[Trial]) -> list[Config]:
    """The fastest, then each time the one that differs most from those so far for its slowness."""
    best, names = by_time[0].time_ms or 0, problem.planner.names
    near = [trial for trial in by_time[:200] if (trial.time_ms or 0) <= _IN_REACH * best]
    chosen = [near.pop(0).config]

    def promise(trial: Trial) -> float:
        apart = min(sum(trial.config.get(n) != c.get(n) for n in names) for c in chosen)
        return math.log(apart or 1e-9) - 6 * math.log((trial.time_ms or 0) / best)

    while near and len(chosen) < _LEADERS:
        near.remove(pick := max(near, key=promise))
        chosen.append(pick.config)
    return chosen


def thriftiest(
    rounds: Rounds, leaders: Sequence[Config], baseline: Config, holder: Config
) -> tuple[list[Config], Outcome]:
    """The leaders, least energy first; and the winner, which is `holder` unless that is beaten."""
    order = np.ravel(rounds(leaders, 1)).argsort() if leaders[1:] else [0]
    ranked = [leaders[at] for at in order]
    if finalists := ranked[:_FINALISTS] * bool(ranked[1:]):
        ranked[:_FINALISTS] = [
            finalists[at] for at in np.mean(rounds(finalists, 2), axis=1).argsort()
        ]
    return ranked, duel(rounds, ranked[0], baseline, holder, 0)
