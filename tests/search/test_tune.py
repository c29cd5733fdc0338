"""Optuna's samplers and tools, on a real device."""

import optuna
import pytest
from optuna import samplers, visualization

import autotune
from tests.support.faults import FAULTS
from tests.support.specs import write_quick_spec

PARAMS = {"BAD": [0, 1], "MODE": ["plain", "other"], "LOCAL_X": [16, 32]}


class Last(samplers.RandomSampler):
    """A user's own sampler."""

    def sample_independent(self, study, trial, param_name, param_distribution):
        return param_distribution.choices[-1 - trial.number % 2]


@pytest.mark.parametrize(
    "sampler",
    [
        samplers.RandomSampler(0),
        samplers.TPESampler(seed=0, n_startup_trials=2),
        samplers.NSGAIISampler(seed=0, population_size=2),
        samplers.GridSampler(PARAMS),
        autotune.Sampler(0),
        Last(),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_any_sampler_tunes(tmp_path, device, sampler):
    spec = write_quick_spec(tmp_path, params=PARAMS)
    (result,) = autotune.tune(spec, strategy=sampler, trials=5)
    configs = [trial.config for trial in result.trials]
    assert 2 < len({str(config) for config in configs}) == len(configs) <= 5
    assert result.study.sampler is sampler and [t.params for t in result.study.trials] == configs
    assert autotune.lookup(spec, device).config == result.best.config


def test_the_study_works_with_optuna_s_importances_and_plots(tmp_path):
    spec = write_quick_spec(tmp_path, FAULTS["one NaN"][0], params=PARAMS)
    (result,) = autotune.tune(spec, strategy="exhaustive")
    study = result.study
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "FAIL"}
    assert study.best_params["BAD"] == 0 and None in {t.params["LOCAL_X"] for t in study.trials}
    assert optuna.importance.get_param_importances(study).keys() == PARAMS.keys()
    plots = "contour edf optimization_history parallel_coordinate param_importances rank slice"
    for name in plots.split():
        assert getattr(visualization, f"plot_{name}")(study).data, name
