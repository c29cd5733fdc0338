import math
from dataclasses import replace
from statistics import median

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from autotune.model.trial import Trial
from autotune.search import Stop
from autotune.search.features import Features
from autotune.search.history import History
from autotune.search.model import Forecast, Model, scores
from autotune.search.study import Budget, Search
from tests.search.devices import BEST, SPACE, Device, allowed, grid, measure

EVERY_CONFIG_A_BUILD = replace(SPACE, build_names=SPACE.names, local_names=())


def trials_to_best(space, device, seed=0, **keywords):
    trials = Search(space, device, Budget(trials=600, seed=seed), **keywords).run()
    return next(n for n, trial in enumerate(trials, 1) if (trial.time_ms or math.inf) < 1.05)


def test_the_one_best_config_in_thousands_takes_a_few_dozen_trials():
    space = EVERY_CONFIG_A_BUILD
    assert len(space.rows) > 2500
    assert median(trials_to_best(space, Device(space), seed) for seed in range(5)) < 60


def test_a_failing_region_is_left_alone():
    def run(config):
        return Trial(config, "correctness") if config["VW"] > 2 else measure(config)

    space = EVERY_CONFIG_A_BUILD
    trials = list(Search(space, Device(space, run), Budget(trials=80)).run())
    assert sum(trial.status != "correct" for trial in trials) < 24  # by chance, 36


def test_warm_starts_come_first_and_are_made_to_fit():
    near = BEST | {"LOCAL_X": 64}
    warm_starts = [[near, {"VW": 5}], [], [BEST | {"TILE": 8, "VW": 8}], [{"TILE": 1, "GONE": 1}]]
    trials = list(Search(SPACE, Device(SPACE), Budget(trials=3), warm_starts=warm_starts).run())
    assert trials[0].config == near
    assert trials[1].config["TILE"] * trials[1].config["VW"] in (24, 32)
    assert trials[2].config["TILE"] == 1
    assert all(allowed(trial.config) for trial in trials)


def test_a_runner_up_is_tried_early_and_bad_warm_starts_are_outgrown():
    poor = {"TILE": 8, "VW": 4, "MODE": "image", "LOCAL_X": 2, "LOCAL_Y": 1}
    space = EVERY_CONFIG_A_BUILD
    assert trials_to_best(space, Device(space), warm_starts=[[poor, BEST]]) <= 4
    assert trials_to_best(space, Device(space), warm_starts=[[poor]]) < 120


def test_dear_builds_are_made_less_often():
    def builds(build_s):
        devices = [Device(SPACE, build_s=build_s, launch_s=0.01) for _ in range(3)]
        for seed, device in enumerate(devices):
            list(Search(SPACE, device, Budget(trials=40, seed=seed)).run())
        return sum(len(device.builds) for device in devices)

    assert builds(10.0) < 0.75 * builds(0.0001)


def test_a_pool_is_kept_busy_and_finds_the_best_in_a_few_rounds_of_builds():
    device = Device(SPACE, builders=8, depth=8)
    trials = trials_to_best(SPACE, device)
    assert device.elapsed() < 5
    assert len(device.builds) >= 8 * int(device.elapsed())
    assert trials > 2 * len(device.builds)


def test_cheap_trials_leave_a_small_limit_to_the_builds():
    device = Device(SPACE, builders=2, depth=8)
    baseline = SPACE.config(SPACE.rows[0])
    device.builds[tuple(baseline[name] for name in SPACE.build_names)] = 0.0
    search = Search(SPACE, device, Budget(trials=30), earlier=[measure(baseline)], built=[baseline])
    list(search.run())
    assert len(device.builds) >= 6


@pytest.mark.parametrize(("builders", "depth"), [(1, 0), (8, 8)])
def test_it_stops_by_itself_with_the_best_in_hand_despite_noise(builders, depth):
    rng = np.random.default_rng(0)

    def run(config):
        return Trial(config, "correct", measure(config).time_ms * rng.normal(1, 0.02))

    search = Search(SPACE, Device(SPACE, run, builders, depth, launch_s=0.02), Budget())
    trials = list(search.run())
    assert search.stopped == Stop.SETTLED
    assert len(trials) < len(SPACE.rows) / 2
    assert BEST in [trial.config for trial in trials]


def test_a_flat_kernel_stops_early_but_later_when_trials_are_given():
    def count(budget):
        space = EVERY_CONFIG_A_BUILD
        device = Device(space, lambda config: Trial(config, "correct", 1.0))
        return len(list(Search(space, device, budget).run()))

    assert count(Budget()) < 70 < count(Budget(trials=1000)) < 200


def test_a_sampled_space_is_left_for_valid_neighbours():
    def allows(rows):
        return np.array([allowed(SPACE.config(row)) for row in rows])

    sample = SPACE.rows[np.random.default_rng(0).choice(len(SPACE.rows), 30, replace=False)]
    space = replace(SPACE, rows=sample, allows=allows)
    assert BEST not in [space.config(row) for row in sample]
    device = Device(space, build_s=0.001)
    assert trials_to_best(space, device) < 150
    assert all(map(allowed, device.submitted))


def test_many_params_and_many_values():
    wide = grid({"A": tuple(range(3000)), "B": tuple(f"w{i}" for i in range(3))})
    device = Device(wide, lambda config: Trial(config, "correct", 1 + abs(config["A"] - 900) / 999))
    assert trials_to_best(wide, device) < 80


def test_a_running_config_loses_its_gain_whenever_it_is_assumed():
    history = History(SPACE)
    features = Features(history, [])
    rows = np.random.default_rng(0).permutation(SPACE.rows)[:120]
    observed = scores(np.array([measure(SPACE.config(row)).time_ms for row in rows[:70]]))
    model, candidates = Model(features), features(rows[70:])
    later = Forecast(model, features(rows[:70]), observed, candidates)
    before = later.gains()
    later.assume(0)
    later.assume(1)
    at_once = Forecast(model, features(rows[:72]), observed, candidates)
    assert later.gains()[0] < before[0]
    assert later.gains()[2:] == pytest.approx(at_once.gains()[2:], rel=0.02)


def test_picks_use_one_blas_thread_and_restore_the_rest(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen, gains = set(), Forecast.gains
    monkeypatch.setattr(Forecast, "gains", lambda self: seen.add(min(threads())) or gains(self))
    if not threads():
        pytest.skip("this numpy's BLAS has no thread control")
    with threadpool_limits(2, "blas"):
        before = threads()
        list(Search(SPACE, Device(SPACE), Budget(trials=2)).run())
        assert (seen, threads()) == ({1}, before)
