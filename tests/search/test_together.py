"""Independent parts of a space, searched side by side."""

import numpy as np
import pytest

from autotune.model.failure import Status
from autotune.model.trial import Trial, key_of
from autotune.search.study import Budget
from autotune.search.together import Together
from autotune.spec.parts import Part
from autotune.spec.space import Space

VALUES = (1, 2, 4, 8, 16, 32)
ROWS = np.indices((6, 6), np.uint16).reshape(2, -1).T
PARTS = [
    Part((at,), Space((f"V{at}", f"L{at}"), (VALUES, VALUES), ROWS, (f"V{at}",))) for at in range(3)
]
BEST = {"V0": 8, "L0": 2, "V1": 2, "L1": 32, "V2": 16, "L2": 8}
DEFAULT = dict.fromkeys(BEST, 1)


class Pipeline:
    builders = 2

    def __init__(self, depth, faulty):
        self.depth, self._faulty, self._waiting = depth, faulty, []

    def submit(self, configs):
        self._waiting += configs

    def collect(self):
        return [self.trial(self._waiting.pop(0))]

    def elapsed(self):
        return 0.0

    def trial(self, config):
        if self._faulty and config["V1"] == 4:
            return Trial(config, Status.WRONG)
        off = np.abs(np.log2([config[name] / value for name, value in BEST.items()]))
        times = (1 + off.reshape(3, 2).sum(axis=1)) * [100, 1, 10]
        return Trial(config, Status.CORRECT, times.sum(), shares=(*times / times.sum(),))


def search(budget, depth=0, faulty=False):
    device = Pipeline(depth, faulty)
    together = Together(PARTS, device, budget, earlier=[device.trial(DEFAULT)])
    trials = list(together.run())
    assert len({key_of(trial.config) for trial in trials}) == len(trials)
    return trials, min(filter(lambda t: t.time_ms, trials), key=lambda t: t.time_ms).config


@pytest.mark.parametrize("depth", [0, 8])
@pytest.mark.parametrize("faulty", [False, True])
def test_three_steps_cost_no_more_than_their_sum(depth, faulty):
    trials, best = search(Budget("exhaustive"), depth, faulty)
    assert best == BEST and len(trials) <= (36 if not (depth or faulty) else 3 * 36)


def test_a_few_trials_serve_every_part_and_end_on_their_leaders():
    trials, best = search(Budget(trials=24))
    assert best == BEST and len(trials) <= 24
