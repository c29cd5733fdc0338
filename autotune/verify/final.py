"""The final: the leaders, the baseline and the stored best, timed in turn on one device.

The champion is picked on one set of samples and its gain is measured on another, so the luck that
picked it is not counted as speed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from autotune.backend.bench.pacing import steady_ratio
from autotune.model.measurement import Outcome, Ratio
from autotune.model.trial import Config, key_of

Rounds = Callable[[Sequence[Config], int], list[list[float]]]
"""Times the configs in turn, so many times; gives each config's samples."""

_RISK = 0.01
_FEW_ROUNDS, _MIN_ROUNDS, _MAX_ROUNDS = 3, 6, 243
_T_OF_FEW = 4.31
_OBVIOUS = 2.5
"""A gain that not even a halved clock explains. Where launches are slow, it needs only a few rounds."""


def ratio_of(slow: Sequence[float], fast: Sequence[float]) -> Ratio:
    """The median of paired ratios. The sign test's interval assumes nothing about the noise."""
    ratios = np.sort(np.divide(slow, fast))
    count, rank, tail = len(ratios), 0, 1
    if count == _FEW_ROUNDS:  # too few for it, so Student's t on the logarithms
        reach = math.exp(_T_OF_FEW * np.log(ratios).std(ddof=1) / math.sqrt(count))
        middle = float(ratios[1])
        return Ratio(middle, middle / reach, middle * reach)
    while 2 * (tail := tail + math.comb(count, rank + 1)) <= _RISK * 2**count:
        rank += 1
    return Ratio(float(np.median(ratios)), float(ratios[rank]), float(ratios[-1 - rank]))


def rank(rounds: Rounds, leaders: Sequence[Config], budget_ms: float) -> list[Config]:
    """The leaders, fastest first. Each stage drops the slower ones, leaving the samples to the
    rest.
    """
    alive, out = list(leaders), list[Config]()
    samples = np.empty((len(alive), 0))
    spent, count = 0.0, 3
    while len(alive) > 1:
        new = np.array(rounds(alive, count))
        samples, spent = np.hstack([samples, new]), spent + new.sum()
        level = list(np.exp(np.log(samples).mean(axis=0)))
        scores = np.array([steady_ratio(list(own), level) for own in samples])
        order = scores.argsort()
        if spent > budget_ms or samples.shape[1] > _MAX_ROUNDS // 4:
            return [alive[index] for index in order] + out
        noise = np.std(np.log(samples / level), axis=1).mean() / math.sqrt(samples.shape[1])
        close = int((np.log(scores / scores.min()) <= 4 * noise).sum())
        out = [alive[index] for index in order[close:]] + out
        alive, samples = [alive[index] for index in order[:close]], samples[order[:close]]
        affordable = (budget_ms - spent) / samples.mean(axis=1).sum()
        count = max(1, min(samples.shape[1], math.ceil(affordable)))
    return alive + out


class _Match:
    """Paired samples of a few configs, taken until the questions about them are settled."""

    def __init__(
        self, rounds: Rounds, pairs: Sequence[tuple[Config, Config]], budget_ms: float
    ) -> None:
        self._configs = list({key_of(config): config for pair in pairs for config in pair}.values())
        self._samples = np.array(rounds(self._configs, _FEW_ROUNDS))
        if 2 * self._samples.sum() > budget_ms and all(
            a == b or self.gain(a, b).low > _OBVIOUS for a, b in pairs
        ):
            return
        self._samples = np.hstack([self._samples, rounds(self._configs, _MIN_ROUNDS - _FEW_ROUNDS)])
        while (count := self._samples.shape[1]) < _MAX_ROUNDS:
            affordable = int(budget_ms / self._samples.sum() * count) - count
            if affordable < 2 or (
                count > _MIN_ROUNDS and all(self.gain(*pair).is_settled for pair in pairs)
            ):
                break
            more = rounds(self._configs, min(affordable, 2 * count, _MAX_ROUNDS - count))
            self._samples = np.hstack([self._samples, more])

    def _of(self, config: Config) -> list[float]:
        return list(self._samples[self._configs.index(config)])

    def gain(self, config: Config, over: Config) -> Ratio:
        return ratio_of(self._of(over), self._of(config))

    def outcome(self, config: Config, baseline: Config) -> Outcome:
        low, middle, high = map(float, np.quantile(self._of(config), (0.25, 0.5, 0.75)))
        baseline_ms = float(np.median(self._of(baseline)))
        return Outcome(
            config, middle, (high - low) / middle, baseline_ms, self.gain(config, baseline)
        )


def compare(rounds: Rounds, config: Config, baseline: Config, budget_ms: float) -> Outcome:
    return _Match(rounds, [(config, baseline)], budget_ms).outcome(config, baseline)


def duel(
    rounds: Rounds, champion: Config, baseline: Config, stored: Config | None, budget_ms: float
) -> Outcome:
    """On a tie the stored best stays, or else the baseline."""
    holder = baseline if stored is None else stored
    match = _Match(
        rounds, [(champion, holder), (champion, baseline), (holder, baseline)], budget_ms
    )
    if match.gain(baseline, holder).is_gain:
        holder = baseline
    if match.gain(champion, holder).is_gain:
        holder = champion if match.gain(champion, baseline).is_gain else baseline
    return match.outcome(holder, baseline)
