"""A Gaussian process over scores: additive effects, plus a Matérn term for their interplay."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.search import constants as c
from autotune.search.features import Features, Floats, Points, matern, squared_distances

Doubles = NDArray[np.float64]


def scores(times: Doubles) -> Doubles:
    """Squared relative speeds, standardised: the slow configs all look alike, the fast do not."""
    timed = np.isfinite(times)
    if not timed.any():
        return np.zeros(len(times))
    times = times.clip(min=1e-9)
    speeds = (times.min() / np.minimum(times, times[timed].max())) ** 2
    if np.ptp(speeds) < c.FLAT_SPEEDS:
        speeds *= timed  # else a failure would pass for as good as the best
    return np.asarray((speeds - speeds.mean()) / (speeds.std() + 1e-9))


def loss_scores(losses: Doubles) -> Doubles:
    """For an objective of any sign and offset: the median counts as twice as slow as the best."""
    if len(finite := losses[np.isfinite(losses)]):
        gaps = finite - finite.min()
        losses = 1 + abs(losses - finite.min()) / (np.median(gaps) or gaps.max() or 1)
    return scores(losses)


@dataclass(frozen=True)
class _Kernel:
    scales: Floats
    variances: Floats
    amplitude: float
    noise: float

    def between(self, a: Points, b: Points) -> Floats:
        near = matern(squared_distances(a.place * self.scales, b.place * self.scales))
        near *= self.amplitude
        near += a.effects @ (b.effects * self.variances).T
        return np.asarray(near + c.OFFSET_VARIANCE, np.float32)

    def whitener(self, points: Points) -> Doubles:
        """The inverse of the Cholesky factor of these points' covariance."""
        covariance = self.between(points, points).astype(np.float64)
        unit = np.eye(len(covariance))
        try:
            lower = np.linalg.cholesky(covariance + self.noise * unit)
        except np.linalg.LinAlgError:  # rounding to float32 can push an eigenvalue below zero
            noise = self.noise - 2 * np.linalg.eigvalsh(covariance)[0]
            lower = np.linalg.cholesky(covariance + noise * unit)
        return _invert_lower(lower)


def _invert_lower(lower: NDArray[np.floating]) -> Doubles:
    """By halves, since numpy has no triangular solver and its general one is four times slower."""
    if len(lower) <= 32:
        return np.asarray(np.linalg.inv(lower), np.float64)
    half, inverse = len(lower) // 2, np.zeros(lower.shape)
    top = inverse[:half, :half] = _invert_lower(lower[:half, :half])
    bottom = inverse[half:, half:] = _invert_lower(lower[half:, half:])
    inverse[half:, :half] = -bottom @ (lower[half:, :half] @ top)
    return inverse


def _residuals(points: Points, observed: Doubles) -> Doubles:
    residuals = observed - points.belief[: len(observed)]
    return np.asarray(residuals - residuals.mean() - c.OPTIMISM)


class Model:
    """Holds the kernel's weights, and moves them a little as each trial comes."""

    def __init__(self, features: Features) -> None:
        self._features = features
        places, effects = features.place_priors, features.effect_priors
        self._prior = np.log(np.r_[places, effects, c.AMPLITUDE, c.NOISE])
        slack = np.repeat([c.PLACE_SLACK, c.EFFECT_SLACK, 1], [len(places), len(effects), 2])
        self._slack = slack**2
        self._logs = self._prior.copy()
        self._steps = np.full(len(self._prior), c.FIRST_STEP)
        self._slope = np.zeros(len(self._prior))

    def kernel(self) -> _Kernel:
        features, weights = self._features, np.exp(self._logs, dtype=np.float32)
        return _Kernel(
            np.sqrt(weights[features.place_groups]),
            weights[len(features.place_priors) + features.effect_groups],
            float(weights[-2]),
            float(weights[-1]) + c.LEAST_NOISE,
        )

    def fit(self, points: Points, observed: Doubles) -> None:
        """One Rprop step up the posterior density of the weights."""
        features, kernel = self._features, self.kernel()
        whitener = kernel.whitener(points)
        inverse = whitener.T @ whitener
        pull = inverse @ _residuals(points, observed)
        surprise = (np.outer(pull, pull) - inverse).astype(np.float32)
        place, effects = points.place * kernel.scales, points.effects
        squared = squared_distances(place, place)
        r = np.sqrt(5 * squared)
        bend = surprise * (1 + r) * np.exp(-r) * (-5 / 6 * kernel.amplitude)
        by_place = bend.sum(axis=1) @ place**2 - (bend @ place * place).sum(axis=0)
        by_effect = kernel.variances * (surprise @ effects * effects).sum(axis=0) / 2
        slope = np.r_[
            np.bincount(features.place_groups, by_place),
            np.bincount(features.effect_groups, by_effect),
            kernel.amplitude * (surprise * matern(squared)).sum() / 2,
            kernel.noise * surprise.trace() / 2,
        ]
        slope -= (self._logs - self._prior) / self._slack
        self._steps *= np.where(slope * self._slope > 0, c.STEP_GROWTH, c.STEP_SHRINKAGE)
        self._steps = self._steps.clip(*c.STEP_RANGE)
        self._logs += np.sign(slope) * np.minimum(self._steps, np.abs(slope) * self._slack)
        self._slope = slope


class Forecast:
    """What the model expects of some candidates.

    `known` holds the observed points, then the running ones. Those are taken to disappoint a
    little, which spreads a batch out.
    """

    def __init__(self, model: Model, known: Points, observed: Doubles, candidates: Points) -> None:
        self._kernel = kernel = model.kernel()
        self._candidates, self._best = candidates, candidates.belief.max(initial=0)
        self._explained = np.zeros((len(candidates.belief), 0), np.float32)
        if len(known.belief):
            whitener = kernel.whitener(known).astype(np.float32)
            self._explained = kernel.between(candidates, known) @ whitener.T
        count = len(observed)
        self._mean = candidates.belief - c.DOUBT * self._explained[:, count:].sum(axis=1)
        if count:
            residuals = _residuals(known, observed).astype(np.float32)
            whitened = whitener[:count, :count] @ residuals
            self._mean += self._explained[:, :count] @ whitened
            self._best = (residuals + known.belief[:count]).max()
        self._variance = candidates.effects**2 @ kernel.variances
        self._variance += kernel.amplitude + c.OFFSET_VARIANCE
        self._variance -= np.einsum("ij,ij->i", self._explained, self._explained)
        self._assumed: list[Floats] = []

    def assume(self, index: int) -> None:
        """Take a candidate as running."""
        shared = self._kernel.between(self._candidates, self._candidates[index : index + 1])[:, 0]
        shared -= self._explained @ self._explained[index]
        for earlier in self._assumed:
            shared -= earlier * earlier[index]
        shared /= np.sqrt(max(self._variance[index], 0) + self._kernel.noise)
        self._assumed.append(shared)
        self._mean -= c.DOUBT * shared
        self._variance -= shared**2

    def gains(self) -> Doubles:
        """The logarithm of each candidate's expected improvement."""
        deviation = np.sqrt(np.maximum(self._variance, 1e-6), dtype=np.float64)
        z = (self._mean - self._best - c.MARGIN) / deviation
        # pdf(z) + z cdf(z) to a few percent, in a form that does not underflow far below zero.
        a = np.abs(z)
        tail = -z * z / 2 - np.log(2.5066 * (1 + 1.2533 * a + a * a * (0.55 + 0.45 * a / (a + 2))))
        gain = np.where(z > 0, np.log(a + np.exp(tail) + 1e-300), tail)
        return np.asarray(np.log(deviation) + gain)
