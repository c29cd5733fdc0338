"""How many samples a config gets, and how a drifting clock is taken out of them.

Samples alternate with those of an anchor, a config whose time is known. A change of clock moves
both, so their ratio holds still.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from statistics import median

HOPELESS = 4.0
"""This far behind the best, not even a halved clock hides a contender."""
_MAX_PAIRS = 7
_SPEND_MS = (2000.0, 150.0, 40.0)
"""Sampling ends once it has taken this long, after one, two, and three or more pairs."""
_DEAD_BAND = 0.03


def steady_ratio(own: Sequence[float], other: Sequence[float]) -> float:
    """The ratio of paired samples, from the half of the pairs that was least disturbed."""
    pairs = sorted(zip(own, other, strict=True), key=lambda pair: pair[0] * pair[1])
    return median(a / b for a, b in pairs[: (len(pairs) // 2 + 1) | 1])


def alone(first_ms: float, sample: Callable[[], float]) -> float:
    """A config's time, with no anchor beside it."""
    return median([first_ms, *(sample() for _ in range(min(8, int(_SPEND_MS[1] / first_ms))))])


def measure(
    first_ms: float,
    sample: Callable[[], float],
    anchor: Callable[[], float],
    anchor_ms: float,
    best_ms: float,
    drift: float,
) -> tuple[float, float]:
    """A config's time at the anchor's clock, and the drift now. `first_ms` is a warm sample."""
    if first_ms / drift > HOPELESS * best_ms:
        return first_ms / drift, drift
    if first_ms / drift * HOPELESS < anchor_ms:  # it is the next anchor, whatever the clock does
        return alone(first_ms, sample), 1.0

    def race(first_ms: float, to_beat_ms: float) -> tuple[float, float]:
        own, beside = [first_ms], [anchor()]
        while True:
            steady = max(abs(time / anchor_ms - 1) for time in beside) < _DEAD_BAND
            # It is dropped only if it is behind even by the slower of the anchor's samples around
            # each of its own. The first has none before it, so it gets the benefit of a halved clock.
            around = [2 * beside[0], *map(max, beside, beside[1:])]
            ratios = [mine / other for mine, other in zip(own, around, strict=True)]
            margin = 1 + 0.3 / len(own) ** 1.5
            behind = min(ratios[1:] or ratios) * anchor_ms > to_beat_ms * margin
            spent = sum(own + beside) > _SPEND_MS[min(len(own), 3) - 1]
            if behind or spent or len(own) >= (5 if steady else _MAX_PAIRS):
                break
            own.append(sample())
            beside.append(anchor())
        if steady:
            return median(own), 1.0
        return steady_ratio(own, beside) * anchor_ms, median(beside) / anchor_ms

    time, drift = race(first_ms, best_ms)
    # The luck that made it look best must not enter its time: later ones are measured by it.
    lucky = time < 0.95 * best_ms and first_ms + anchor_ms < _SPEND_MS[2]
    return race(sample(), math.inf) if lucky else (time, drift)
