"""Optuna's samplers, and users' own, as strategies."""

import pytest
from optuna import samplers

from autotune.errors import SpecError
from autotune.model.trial import Trial
from autotune.search import Stop
from autotune.search.study import Budget, Search
from tests.search.devices import BEST, SMALL, SPACE, Device, allowed, distinct, grid, measure

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
SAMPLERS = {
    "random": lambda: samplers.RandomSampler(0),
    "tpe": lambda: samplers.TPESampler(seed=0),
    "grouped tpe": lambda: samplers.TPESampler(seed=0, multivariate=True, group=True),
    "gp": lambda: pytest.importorskip("torch") and samplers.GPSampler(seed=0),
    "qmc": lambda: samplers.QMCSampler(seed=0),
    "nsga": lambda: samplers.NSGAIISampler(population_size=6, seed=0),
    "brute force": lambda: samplers.BruteForceSampler(0),
    "cma": lambda: samplers.CmaEsSampler(seed=0, warn_independent_sampling=False),
}
EVERY_SAMPLER = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)


def flat(config):
    return Trial(config, "correct", 1.0)


class Stubborn(samplers.RandomSampler):
    def __init__(self, config):
        super().__init__(0)
        self.config, self.told = config, []

    def sample_independent(self, study, trial, name, distribution):
        return self.config[name]

    def after_trial(self, study, trial, state, values):
        self.told += values or []


@EVERY_SAMPLER
def test_one_sampler_serves_sizes_in_turn_with_valid_new_configs(make):
    def run(config):
        return Trial(config, "timeout") if config["VW"] == 1 else measure(config)

    sampler = make()
    for space, depth in ((SPACE, 0), (SMALL, 8)):
        earlier = [measure(space.config(row)) for row in space.rows[:3]]
        device = Device(space, run, 4, depth)
        search = Search(space, device, Budget(sampler, 25), earlier=earlier)
        trials = earlier + list(search.run())
        assert distinct(trials) == len(trials) == len(search.study.trials) == 28
        assert all(map(allowed, device.submitted))


@EVERY_SAMPLER
def test_a_tiny_space_is_finished(make):
    space = grid({"A": (1, 2, 3), "B": ("x", "y")}, {"L": (None, 8)}, lambda c: c["A"] != 2)
    search = Search(space, Device(space, flat, builders=3), Budget(make()))
    trials = list(search.run())
    assert (distinct(trials), len(trials), search.stopped) == (8, 8, Stop.ALL_TRIED)


@pytest.mark.parametrize("name", ["random", "tpe"])
def test_a_sparse_space_does_not_starve_it(name):
    space = grid(dict.fromkeys("ABC", tuple(range(30))), keep=lambda c: c["A"] == c["B"] == c["C"])
    assert distinct(list(Search(space, Device(space, flat), Budget(SAMPLERS[name]())).run())) == 30


def test_tpe_does_not_stop_short_of_a_value_that_it_shuns():
    space = grid({"A": tuple(range(8)), "B": (4, 8)})
    for seed in range(8):
        device = Device(space, lambda config: Trial(config, "correct", 1.0 + config["A"]))
        assert (
            distinct(list(Search(space, device, Budget(samplers.TPESampler(seed=seed))).run()))
            == 16
        )


@pytest.mark.parametrize("builders", [1, 4])
def test_a_grid_is_run_exactly(builders):
    values = {"TILE": [3, 8], "VW": [2, 8], "MODE": ["plain"]}
    values |= {"LOCAL_X": [None, 8, 128], "LOCAL_Y": [None, 1, 16]}
    wanted = [c for c in map(SPACE.config, SPACE.rows) if all(c[n] in values[n] for n in c)]
    device = Device(SPACE, builders=builders)
    search = Search(SPACE, device, Budget(samplers.GridSampler(values)), earlier=[measure(BEST)])
    assert sorted(repr(trial.config) for trial in search.run()) == sorted(map(repr, wanted))
    assert search.stopped is Stop.NOTHING_NEW


def test_a_sampler_that_has_converged_still_fills_its_trials():
    search = Search(SMALL, Device(SMALL), Budget(SAMPLERS["tpe"](), 120))
    assert distinct(list(search.run())) == 120


def test_a_grid_that_does_not_fit_is_told_the_params():
    search = Search(SPACE, Device(SPACE), Budget(samplers.GridSampler({"TILE": [3]})))
    with pytest.raises(SpecError, match=r"strategy: .*VW.*'LOCAL_X': \(None, 2"):
        list(search.run())


def test_a_fixed_param_stays_fixed():
    sampler = samplers.PartialFixedSampler({"TILE": 3, "VW": 2}, samplers.RandomSampler(0))
    trials = list(Search(SMALL, Device(SMALL), Budget(sampler)).run())
    assert {(t.config["TILE"], t.config["VW"]) for t in trials} == {(3, 2)}
    assert len(trials) > 0.9 * len(SMALL.rows) / 4


@pytest.mark.parametrize(("config", "times"), [(BEST, [1.0]), (BEST | {"LOCAL_X": None}, [])])
def test_a_sampler_with_nothing_new_ends_the_search(config, times):
    sampler = Stubborn(config)
    search = Search(SPACE, Device(SPACE), Budget(sampler, 50))
    assert [trial.time_ms for trial in search.run()] == sampler.told == times
    assert search.stopped is Stop.NOTHING_NEW
