"""From a search's trials to a winner that has passed every check."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from autotune.backend.connection import Pool
from autotune.errors import DeviceError
from autotune.model.failure import Failure
from autotune.model.measurement import Outcome, Ratio
from autotune.model.trial import Config, Trial, key_of
from autotune.spec.model import ENERGY
from autotune.tuning import energy
from autotune.tuning.families import Families
from autotune.verify.examiner import Findings
from autotune.verify.final import Rounds, compare, duel, rank
from autotune.verify.problem import Problem

_FINALISTS = 10
_IN_REACH = 1.6
_FAR_BEHIND = 10.0
"""Under a time limit, a slow baseline that is this many times behind is not timed again."""
_CHANCES = 40
_FINALS = 4
"""How often a final is held while it fails and no config can be shown to be the cause."""
_MODEST_GAIN = 1.25
"""Where a build lies in memory can be worth 10%, so a gain below this must recur in a new worker."""
COOLING_S = 600.0
"""The most that a final waits for a phone, unless `--time` ends first."""
_READING_S = 1.0
"""What a phone gets to tell its state once the time is up. After that, its last word counts."""


class Winner(NamedTuple):
    outcome: Outcome
    baseline: Config
    """What it was measured against: the default, if that is correct."""
    findings: Findings
    ranking: list[Config]
    """The winner, then the others that no fault is known in, fastest first."""
    energy: Outcome | None = None


@dataclass
class _Fault(Exception):
    config: Config
    failure: Failure


def timer_for(problem: Problem, even_if_hot: bool = False, by_energy: bool = False) -> Rounds:
    """On a phone, samples count only if it was cool before them and after them."""
    connection, clock = problem.setup.connection, problem.setup.clock
    rounds = energy.metered(problem) if by_energy else problem.rounds

    def when_cool(configs: Sequence[Config], count: int) -> list[list[float]]:
        expired, samples, sampled_on = clock.allow(0, COOLING_S), None, None
        while reading := connection.sense(clock.allow(_READING_S)):
            if reading.throttled:
                if expired() or clock.interrupted():
                    raise reading.too_hot(connection.remote)
                samples = None
                time.sleep(1)
            elif samples and sampled_on == connection.remote:  # or a twin has taken over
                break
            else:
                sampled_on = connection.remote
                samples = rounds(configs, count)
        return samples or rounds(configs, count)

    return rounds if even_if_hot else when_cool


def choose_winner(
    families: Families,
    trials: Sequence[Trial],
    default: Config,
    stored: Config | None,
    budget_s: float,
    disqualify: Callable[[Config, Failure], None],
) -> Winner | None:
    """Hold finals until one's winner passes. `trials` are in the order tried."""
    field = list({key_of(trial.config): trial for trial in trials if trial.time_ms}.values())
    # If every config is faulty, a few of each family must be enough to show it.
    chances = max(2, _CHANCES // max(1, len({families.of(trial.config) for trial in field})))
    faults = Counter[object]()
    while field:
        clean = [trial for trial in field if families.of(trial.config) not in families.faulty]
        budget = budget_s * 0.7 ** faults.total()
        try:
            return _final(families, clean or field, default, stored, budget)
        except _Fault as fault:
            disqualify(fault.config, fault.failure)
            faults[families.of(fault.config)] += 1
            limit = chances if families.problem.setup.clock.left() > 0 else 1
            field = [trial for trial in field if faults[families.of(trial.config)] < limit]
            field = [trial for trial in field if trial.config != fault.config]
    return None


def _final(
    families: Families, field: list[Trial], default: Config, stored: Config | None, budget_s: float
) -> Winner:
    by_time = sorted(field, key=lambda trial: trial.time_ms or 0)
    eligible, limit = [t.config for t in by_time], _IN_REACH * (by_time[0].time_ms or 0)
    baseline = default if default in eligible else field[0].config
    leaders = [t.config for t in by_time[:_FINALISTS] if (t.time_ms or 0) <= limit]

    def examine(config: Config) -> Findings:
        try:
            return families.examine(config, baseline)
        except Failure as failure:
            raise _Fault(config, failure) from None

    if families.faulty:  # faults are about, so look before timing
        examine(leaders[0])
    holder = stored if stored in eligible else None
    problem, used = families.problem, None
    baseline_ms = next(trial.time_ms or 0 for trial in field if trial.config == baseline)
    too_dear = problem.setup.clock.left() < math.inf and 3 * baseline_ms > 1e3 * budget_s
    if too_dear and baseline_ms > _FAR_BEHIND * (by_time[0].time_ms or 0):
        holder = None if holder == baseline else holder
        ranked, outcome = _time(problem, leaders, holder or leaders[0], holder, budget_s * 500)
        gain = baseline_ms / outcome.time_ms  # its trial stands, though the clock may have halved
        outcome = replace(outcome, baseline_ms=baseline_ms, ratio=Ratio(gain, gain / 2, gain * 2))
    else:
        ranked, outcome = _time(problem, leaders, baseline, holder, budget_s * 500)
    if problem.planner.spec.objective == ENERGY and not problem.setup.clock.interrupted():
        leaders = energy.varied(problem, [t for t in field if t.config == outcome.config] + by_time)
        ranked, used = _by_energy(problem, leaders, baseline, holder or outcome.config)
        if used.config != outcome.config:
            outcome = compare(timer_for(problem), used.config, baseline, budget_s * 100)
    rest = (config for config in eligible if config not in ranked)
    others = [config for config in (*ranked, *rest) if config != outcome.config]
    return Winner(outcome, baseline, examine(outcome.config), [outcome.config, *others], used)


def _time(
    problem: Problem, leaders: list[Config], baseline: Config, stored: Config | None, half_ms: float
) -> tuple[list[Config], Outcome]:
    rounds = timer_for(problem)
    for _ in range(_FINALS):
        try:
            ranked = rank(rounds, leaders, half_ms)
            outcome = duel(rounds, ranked[0], baseline, stored, half_ms)
            if 1 < outcome.speedup < _MODEST_GAIN:
                problem.setup.connection.restart(Pool.RUN)
                outcome = duel(rounds, ranked[0], baseline, stored, half_ms)
        except Failure as failure:
            last, half_ms = failure, half_ms / 3
            _blame(rounds, [*leaders, baseline, *filter(None, [stored])])
        else:
            return ranked, outcome
    raise DeviceError(
        f"{problem.planner.spec.where}: the final failed {_FINALS} times, though no config "
        f"fails alone ({last}); run it again when the device is steadier"
    )


def _by_energy(
    problem: Problem, leaders: list[Config], baseline: Config, holder: Config
) -> tuple[list[Config], Outcome]:
    try:
        return energy.thriftiest(timer_for(problem, by_energy=True), leaders, baseline, holder)
    except Failure as failure:
        _blame(problem.rounds, [*leaders, baseline, holder])
        why = f"a sustained run failed ({failure}); run it again when the device is steadier"
        raise DeviceError(f"{problem.planner.spec.where}: {why}") from None


def _blame(rounds: Rounds, configs: list[Config]) -> None:
    """One of them failed while they were timed together. To blame is one that does so twice."""
    for config in configs:
        with suppress(Failure):
            rounds([config], 5)
            continue
        try:
            rounds([config], 5)
        except Failure as failure:
            raise _Fault(config, failure) from None
