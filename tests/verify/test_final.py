import numpy as np

from autotune.verify.final import duel, rank, ratio_of


def noisy(seed, noise=0.05):
    """Configs name their own true time. The clock halves now and then, and some launches are hit."""
    rng = np.random.default_rng(seed)

    def rounds(configs, count):
        clock = np.repeat(rng.choice([1, 2], count), 4)[:count]
        shape = len(configs), count
        spread = rng.lognormal(0, noise, shape) * np.where(rng.random(shape) < 0.1, 1.8, 1)
        return (np.array([[config["ms"]] for config in configs]) * clock * spread).tolist()

    return rounds


def test_equal_configs_hardly_ever_show_a_gain():
    equal = [{"ms": 1.0, "twin": twin} for twin in range(8)]
    outcomes = [
        duel(noisy(seed), rank(noisy(-seed + 999), equal, 300)[0], equal[0], None, 300)
        for seed in range(100)
    ]
    assert sum(outcome.speedup != 1.0 for outcome in outcomes) <= 2
    assert all(outcome.config == equal[0] for outcome in outcomes if outcome.speedup == 1.0)


def test_the_fastest_is_found_through_the_noise():
    field = [{"ms": ms} for ms in (1.3, 1.1, 1.0, 1.15, 1.08, 1.5)]
    assert sum(rank(noisy(seed), field, 1000)[0]["ms"] == 1.0 for seed in range(50)) >= 48


def test_the_stored_best_stays_on_a_tie_and_yields_to_a_gain():
    baseline, stored = {"ms": 3.0}, {"ms": 1.0}
    tie = duel(noisy(1), {"ms": 0.995}, baseline, stored, 1000)
    assert tie.config == stored and tie.ratio.low < 3 < tie.ratio.high
    assert duel(noisy(1), {"ms": 0.8}, baseline, stored, 1000).config == {"ms": 0.8}
    assert duel(noisy(1), {"ms": 5.0}, baseline, {"ms": 5.0}, 1000).config == baseline


def test_the_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    for count in (3, 6, 18, 54):
        ratios = [ratio_of(*(rng.lognormal(0, 0.2, (2, count)) * [[2], [1]])) for _ in range(400)]
        assert np.mean([ratio.low <= 2 <= ratio.high for ratio in ratios]) >= 0.94


def test_a_slow_baseline_is_launched_only_three_times_for_an_obvious_gain():
    asked = []

    def rounds(configs, count):
        asked.append(count)
        return [[config["ms"] * (1 + at / 100) for at in range(count)] for config in configs]

    assert duel(rounds, {"ms": 5}, {"ms": 1600}, None, 1500).speedup > 300 and asked == [3]
