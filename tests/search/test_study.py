import importlib
import itertools
import logging
import subprocess
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import optuna
import pytest

from autotune.errors import SpecError
from autotune.model.trial import Trial
from autotune.search import STRATEGIES, Stop
from autotune.search.sampler import Sampler
from autotune.search.study import Budget, Search, make_study
from autotune.spec.space import Space
from tests.search.devices import BEST, SMALL, SPACE, Device, allowed, distinct, grid, measure

PLOTS = ["optimization_history", "param_importances", "slice", "contour", "parallel_coordinate"]
PLOTS += ["rank", "edf", "timeline"]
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
    assert search.stopped is Stop.TRIAL_LIMIT


@EVERY_STRATEGY
@EVERY_DEVICE
@pytest.mark.parametrize("status", ["correct", "runtime"])
def test_a_tiny_space_is_finished(strategy, builders, depth, status):
    space = grid({"A": (0, 1, 2), "B": ("x",), "C": (-1.5, 2.0)}, {"L": (None, 1, 8, 64)})
    time_ms = 1.0 if status == "correct" else None
    device = Device(space, lambda config: Trial(config, status, time_ms), builders, depth)
    search = Search(space, device, Budget(strategy))
    assert distinct(list(search.run())) == len(device.submitted) == 24
    assert search.stopped is Stop.ALL_TRIED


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
    assert search.stopped is Stop.TIME_LIMIT


@pytest.mark.parametrize("budget", [Budget(trials=0), Budget(seconds=0)])
def test_an_empty_budget_runs_nothing(budget):
    device = Device(SPACE)
    assert list(Search(SPACE, device, budget).run()) == device.submitted == []


def test_an_unknown_strategy_names_the_nearest():
    with pytest.raises(SpecError, match="did you mean 'random'"):
        Budget("randon")
    with pytest.raises(SpecError, match="sampler object"):
        Budget(optuna.samplers.RandomSampler)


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


def test_the_configs_come_from_the_study_and_the_sampler_learns_what_it_is_told(monkeypatch):
    def configs():
        return [t.config for t in Search(SPACE, Device(SPACE), Budget(trials=12)).run()]

    honest, tell = configs(), optuna.Study.tell
    monkeypatch.setattr(optuna.Study, "tell", lambda s, t, ms, state: tell(s, t, 1 / ms, state))
    assert configs() != honest
    monkeypatch.setattr(Sampler, "sample_relative", lambda self, *_: honest[5])
    assert next(Search(SPACE, Device(SPACE), Budget()).run()).config == honest[5]


def test_the_study_has_the_earlier_trials_and_none_left_running():
    baseline = measure(SPACE.config(SPACE.rows[0]) | {"LOCAL_X": 5, "LOCAL_Y": 5})
    device = Device(SPACE, builders=4, depth=8)
    search = Search(SPACE, device, Budget(), earlier=[baseline])
    with closing(search.run()) as run:
        done = list(itertools.islice(run, 9))
    trials = search.study.trials
    assert [trial.params for trial in trials] == [baseline.config, *device.submitted]
    assert Counter(trial.state.name for trial in trials) == {
        "COMPLETE": 1 + len(done),
        "PRUNED": len(device.submitted) - len(done),
    }
    assert set(optuna.search_space.intersection_search_space(trials)) == set(SPACE.names)
    assert search.stopped is Stop.INTERRUPTED


def test_a_trial_found_wrong_is_not_the_final_studys_best():
    first, second = ({"A": value} for value in (None, "x"))
    study = make_study([Trial(first, "correctness", 0.1), Trial(second, "correct", 2.0)])
    assert (study.best_params, study.best_value) == (second, 2.0)
    assert study.trials[0].user_attrs["outcome"]["status"] == "correctness"
    assert make_study([]).trials == []


@pytest.fixture(params=["searched", "made"])
def study(request):
    def run(config):
        return Trial(config, "timeout") if config["TILE"] == 8 else measure(config)

    baseline = measure(BEST | {"LOCAL_X": None, "LOCAL_Y": None})
    search = Search(SPACE, Device(SPACE, run), Budget("random", 60), earlier=[baseline])
    trials = [baseline, *search.run()]
    return search.study if request.param == "searched" else make_study(trials)


def test_importances(study):
    importances = optuna.importance.get_param_importances(study)
    assert set(importances) == set(SPACE.names)
    assert sum(importances.values()) == pytest.approx(1)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("library", ["matplotlib", "plotly"])
@pytest.mark.parametrize("plot", PLOTS)
def test_plots(study, library, plot):
    pytest.importorskip(library, reason=f"{library} is not installed")
    keywords = {"params": ["MODE", "LOCAL_X"]} if plot in ("contour", "rank") else {}
    if library == "plotly":
        assert getattr(optuna.visualization, f"plot_{plot}")(study, **keywords).data
    else:
        axes = getattr(optuna.visualization.matplotlib, f"plot_{plot}")(study, **keywords)
        assert any(one.has_data() for one in np.ravel(axes))
        importlib.import_module("matplotlib.pyplot").close("all")


def test_the_names_and_endings_need_no_optuna():
    code = (
        "import sys, autotune.search as s; s.check_strategy('tpe'); print('optuna' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
