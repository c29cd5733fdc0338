import itertools
import logging
import math
from dataclasses import replace

import numpy as np
import optuna
import pytest

from autotune.errors import AutotuneError, SpecError
from autotune.search import STRATEGIES
from autotune.search.auto import Auto
from autotune.search.ledger import Ledger
from autotune.search.sampler import SpaceSampler
from autotune.search.study import Budget, Search
from autotune.spec.space import Space
from autotune.trial import Trial, key_of
from tests.search.devices import SMALL, SPACE, Device, allowed, distinct, grid, measure

EVERY_STRATEGY = pytest.mark.parametrize("strategy", STRATEGIES)
EVERY_DEVICE = pytest.mark.parametrize(("builders", "depth"), [(1, 0), (4, 0), (6, 8)])


@EVERY_STRATEGY
@EVERY_DEVICE
def test_configs_are_valid_new_and_within_the_limit(strategy, builders, depth):
    earlier = [measure(SMALL.config(row)) for row in SMALL.rows[::2]]
    foreign = Trial({"TILE": 99}, "correct", 0.1)
    device = Device(SMALL, builders=builders, depth=depth)
    search = Search(SMALL, device, Budget(strategy, trials=45), earlier=[foreign, *earlier])
    trials = list(search.run())
    assert len(trials) == len(device.submitted) == 45
    assert distinct(earlier + trials) == len(earlier) + 45
    assert all(allowed(trial.config) for trial in trials)
    assert device.most_in_flight <= builders + depth
    assert search.stopped == "the trial limit was reached"


@EVERY_STRATEGY
@EVERY_DEVICE
@pytest.mark.parametrize("status", ["correct", "runtime"])
def test_a_tiny_space_is_finished(strategy, builders, depth, status):
    space = grid({"A": (0, 1, 2), "B": ("x",), "C": (-1.5, 2.0)}, {"L": (None, 1, 8, 64)})
    time_ms = 1.0 if status == "correct" else None
    device = Device(space, lambda config: Trial(config, status, time_ms), builders, depth)
    search = Search(space, device, Budget(strategy))
    assert distinct(list(search.run())) == len(device.submitted) == 24
    assert search.stopped == "every config was tried"


@EVERY_STRATEGY
@pytest.mark.parametrize("params", [{}, {"A": (1,)}, {"A": ("x", "y")}])
def test_spaces_with_next_to_nothing_to_tune(strategy, params):
    space = grid(params)
    device = Device(space, lambda config: Trial(config, "correct", 1.0))
    assert len(list(Search(space, device, Budget(strategy)).run())) == len(space.rows)


@EVERY_STRATEGY
def test_failed_builds_and_group_limits_are_not_run_into_again(strategy):
    def run(config):
        if config["MODE"] == "plain":
            return Trial(config, "compile", build_failed=True)
        if (config["LOCAL_X"] or 0) * (config["LOCAL_Y"] or 0) > 8:
            return Trial(config, "runtime", max_group=8)
        return replace(measure(config), max_group=8)

    trials = list(Search(SMALL, Device(SMALL, run), Budget(strategy)).run())
    statuses = [trial.status for trial in trials]
    assert statuses.count("compile") == 4
    assert statuses.count("runtime") <= 4
    assert statuses.count("correct") == 4 * 7


@EVERY_STRATEGY
def test_nothing_is_submitted_after_the_time_limit(strategy):
    device = Device(SPACE, builders=4, depth=8, launch_s=0.05)
    search = Search(SPACE, device, Budget(strategy, seconds=2.5))
    trials = list(search.run())
    assert 2.5 <= device.elapsed() < 3.5
    assert len(trials) < len(device.submitted)
    assert search.stopped == "the time limit was reached"


@pytest.mark.parametrize("budget", [Budget(trials=0), Budget(seconds=0)])
def test_an_empty_budget_runs_nothing(budget):
    device = Device(SPACE)
    assert list(Search(SPACE, device, budget).run()) == device.submitted == []


def test_an_unknown_strategy_names_the_nearest():
    with pytest.raises(SpecError, match="did you mean 'random'"):
        Budget("randon")


def test_exhaustive_builds_ahead_and_goes_build_by_build():
    device = Device(SPACE, builders=8, depth=8, launch_s=0.004)
    trials = list(Search(SPACE, device, Budget("exhaustive")).run())
    assert distinct(trials) == len(trials) == len(SPACE.rows)
    assert device.elapsed() < 1.15 * len(trials) * 0.004 + 1
    builds = [[trial.config[name] for name in SPACE.build_names] for trial in trials]
    assert len(list(itertools.groupby(builds))) <= 3 * len(device.builds)


@pytest.mark.parametrize("strategy", ["auto", "exhaustive", "random"])
def test_the_seed_decides_the_trials_and_names_and_row_order_do_not(strategy):
    def times(space, seed):
        def run(config):
            return replace(
                measure(dict(zip(SPACE.names, config.values(), strict=True))), config=config
            )

        search = Search(space, Device(space, run), Budget(strategy, trials=25, seed=seed))
        return [trial.time_ms for trial in search.run()]

    rows = np.random.default_rng(0).permutation(SPACE.rows)
    disguised = Space(tuple("edcba"), SPACE.values, rows, tuple("edc"), tuple("ba"))
    assert times(SPACE, 1) == times(disguised, 1) != times(SPACE, 2)


@EVERY_STRATEGY
def test_the_study_holds_every_trial_and_optuna_is_silent(strategy, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("optuna"), "handlers", [caplog.handler])
    verbosity = optuna.logging.get_verbosity()

    def run(config):
        return Trial(config, "timeout") if config["VW"] == 1 else measure(config)

    search = Search(SMALL, Device(SMALL, run), Budget(strategy, trials=20))
    trials = list(search.run())
    assert [(t.params, t.value) for t in search.study.trials] == [
        (t.config, t.time_ms) for t in trials
    ]
    assert (caplog.text, optuna.logging.get_verbosity()) == ("", verbosity)


def test_the_sampler_works_under_optimize():
    ledger = Ledger(grid({"A": (1, 2, 4), "B": (1, 2, 4)}, keep=lambda c: c["A"] <= c["B"]))
    study = optuna.create_study(
        sampler=SpaceSampler(ledger, Auto(ledger, np.random.default_rng(0)))
    )

    def objective(trial):
        return math.prod(trial.suggest_categorical(name, (1, 2, 4)) for name in "AB")

    study.optimize(objective, n_trials=6)
    assert len({key_of(trial.params) for trial in study.trials}) == ledger.count == 6
    with pytest.raises(AutotuneError, match="every valid config"):
        study.optimize(objective, n_trials=1)
