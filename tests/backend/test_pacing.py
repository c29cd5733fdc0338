import itertools

import pytest

from autotune.backend.bench.pacing import measure


def paced(own_ms, clock):
    """Measures against an anchor of 1 ms, which is also the best. Gives the time and the launches."""
    launches = []

    def launch(ms):
        launches.append(ms)
        return ms * next(clock)

    return measure(launch(own_ms), lambda: launch(own_ms), lambda: launch(1.0), 1.0, 1.0, 1.0)[
        0
    ], launches


@pytest.mark.parametrize("change", range(8))
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_a_clock_that_halves_does_not_hide_a_better_config(change, before, after):
    clock = itertools.chain([before] * change, itertools.repeat(after))
    assert paced(0.9, clock)[0] == pytest.approx(0.9)


def test_samples_go_to_close_configs():
    counts = [len(paced(ms, itertools.repeat(1))[1]) for ms in (10, 3, 1.5, 1.08, 0.99)]
    assert counts[0] == 1 and counts == sorted(set(counts))
