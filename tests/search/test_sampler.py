"""Our sampler on a user's own objective."""

import math
import pickle
from statistics import median

import optuna
import pytest
from optuna.distributions import IntDistribution

from autotune.errors import SpecError
from autotune.model.trial import key_of
from autotune.search.sampler import Sampler


def bowl(trial):
    tile = trial.suggest_int("tile", 1, 40)
    shift = trial.suggest_int("shift", -20, 20, step=2)
    mode = trial.suggest_categorical("mode", ["a", "b", None])
    return (tile - 13) ** 2 / 10 + (shift - 6) ** 2 / 10 + 5 * (mode != "b") - 100


def smooth(trial):
    x, y = trial.suggest_float("x", -10, 10), trial.suggest_float("y", 0, 1, step=0.1)
    rate = trial.suggest_float("rate", 1e-6, 1, log=True)
    return (x - 3) ** 2 + 20 * (y - 0.3) ** 2 + (math.log10(rate) + 4) ** 2


def studied(objective, trials, seed=0, direction="minimize", **keywords):
    study = optuna.create_study(sampler=Sampler(seed), direction=direction)
    study.optimize(objective, trials, **keywords)
    return study


def distinct(study):
    return len({key_of(trial.params) for trial in study.trials})


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_it_finds_the_best_of_thousands_in_either_direction(direction, sign):
    studies = [studied(lambda t: sign * bowl(t), 50, seed, direction) for seed in range(3)]
    assert median(sign * study.best_value for study in studies) < -99.7
    assert [distinct(study) for study in studies] == [50] * 3


def test_continuous_stepped_and_logarithmic_floats():
    assert median(studied(smooth, 50, seed).best_value for seed in range(3)) < 0.3


def test_the_seed_decides_and_a_pickled_study_goes_on_alike():
    first, second = studied(smooth, 8), pickle.loads(pickle.dumps(studied(smooth, 8)))
    for study in (first, second):
        study.optimize(smooth, 4)
    assert [t.params for t in first.trials] == [t.params for t in second.trials]
    assert first.trials[7].params != studied(smooth, 8, seed=1).trials[7].params


def test_a_small_space_is_covered_before_anything_repeats():
    def objective(trial):
        return trial.suggest_int("a", 0, 2) * trial.suggest_categorical("b", (1, 2, 4, 8))

    assert distinct(studied(objective, 12)) == distinct(studied(objective, 15)) == 12


@pytest.mark.parametrize("error", [optuna.TrialPruned, ZeroDivisionError])
def test_it_keeps_away_from_failed_and_pruned_trials(error):
    def objective(trial):
        value = bowl(trial)
        if trial.params["tile"] > 20:
            raise error
        return value

    study = studied(objective, 60, catch=ZeroDivisionError)
    assert sum(trial.value is None for trial in study.trials) < 18  # by chance, 30


@pytest.mark.parametrize(
    ("direction", "side"), [("minimize", range(30)), ("maximize", range(71, 101))]
)
def test_it_learns_from_added_and_enqueued_trials(direction, side):
    known = {"x": IntDistribution(1, 100)}
    study = optuna.create_study(sampler=Sampler(0), direction=direction)
    for x in range(30, 71, 4):
        study.add_trial(optuna.create_trial(params={"x": x}, distributions=known, value=x))
    study.enqueue_trial({"x": 51})
    study.optimize(lambda trial: trial.suggest_int("x", 1, 100), 2)
    assert study.trials[-2].value == 51
    assert study.trials[-1].value in side
    study.optimize(lambda trial: trial.suggest_int("x", 1, 100), 87)
    assert distinct(study) == 100


def test_conditional_and_odd_params():
    def objective(trial):
        trial.suggest_int("one", 4, 4)
        trial.suggest_categorical("odd", [True, None, math.inf, 2.5])
        size = trial.suggest_int("size", 1, 10**12, log=True)
        deep = trial.suggest_categorical("deep", [False, True])
        return math.log(size) + (trial.suggest_float("depth", 0, 1) - 2 if deep else 0)

    assert studied(objective, 40).best_value < 0


def test_threads_and_open_asks_repeat_nothing():
    study = studied(bowl, 1)
    study.optimize(bowl, 40, n_jobs=4)
    for _ in range(5):
        bowl(study.ask())
    assert distinct(study) == 46


def test_one_sampler_serves_studies_in_turn():
    second = optuna.create_study(sampler=studied(bowl, 10).sampler)
    second.optimize(smooth, 50)
    assert second.best_value < 1


def test_several_objectives_are_refused():
    study = optuna.create_study(sampler=Sampler(), directions=["minimize"] * 2)
    with pytest.raises(SpecError, match="one objective"):
        study.optimize(lambda trial: (bowl(trial), 0), 1)


def test_it_repeats_nothing_while_every_trial_is_pruned():
    def objective(trial):
        trial.suggest_int("a", 0, 3), trial.suggest_int("b", 0, 3)
        raise optuna.TrialPruned

    study = optuna.create_study(sampler=Sampler(seed=2))
    study.optimize(objective, n_trials=16)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 16
