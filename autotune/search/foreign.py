"""Any Optuna sampler as a strategy, with its repeats and broken constraints kept back."""

from __future__ import annotations

import copy
import math

import numpy as np
import optuna
from optuna.trial import TrialState, create_trial

from autotune.errors import SpecError
from autotune.search import Stop
from autotune.search.convert import distributions, quiet_study
from autotune.search.history import History
from autotune.search.strategy import Random, Strategy, Want
from autotune.spec.rows import Rows

_REDRAWS, _MAX_DRAWS = 8, 1024
"""A pick's draws before the nearest open config will do, and before the pick gives up."""
_REPEATS = 32
"""A sampler has nothing new after this many repeats in a row for each config that it has drawn."""
_NEAR_AMONG = 4096
_LIMITED = optuna.samplers.GridSampler, optuna.samplers.PartialFixedSampler
_STATEFUL = ("optuna.samplers", "optuna.search_space")


class Foreign(Strategy):
    """The sampler has a study of its own, where a draw that cannot run is a failed trial.

    A draw is moved only to values that the sampler has drawn, so a grid or a fixed param holds;
    but Optuna's other samplers have no such limits. One that `roams` is moved at once.
    """

    def __init__(
        self,
        history: History,
        rng: np.random.Generator,
        sampler: optuna.samplers.BaseSampler,
        roams: bool = False,
    ) -> None:
        self.history, self._rng, self._redraws = history, rng, 1 if roams else _REDRAWS
        # Optuna's samplers cache one study's params, so those parts are put back for the next size.
        parts = {k: v for k, v in vars(sampler).items() if type(v).__module__.startswith(_STATEFUL)}
        self._unused = copy.deepcopy(parts)
        self._study = quiet_study(sampler=sampler)
        self._study.stop = self._give_up  # type: ignore[method-assign]  # it raises outside `optimize`
        self._distributions = distributions(history.space)
        self._running: dict[int, optuna.Trial] = {}
        self._drawn: set[int] = set()
        free = type(sampler).__module__.startswith("optuna.") and not isinstance(sampler, _LIMITED)
        self._values = [np.full(len(values), free) for values in history.space.values]
        self._repeats = self._told = 0
        self._given_up = False
        self._random = Random(history, rng)
        self._spare = self._random.pick(Want.ANY)

    def pick(self, want: Want) -> Rows | None:
        self._tell()
        while self._spare is not None and not self.history.is_open(self._spare):
            self._spare = self._random.pick(Want.ANY)
        if want is Want.BUILT or self._spare is None:
            return None
        for count in range(1, _MAX_DRAWS + 1):
            if self._given_up:
                break
            draw, row = self._draw()
            if self.history.valid(row[None])[0] and self.history.is_open(row):
                self._running[self.history.key(row)] = draw
                return row
            self._study.tell(draw, state=TrialState.FAIL)
            due = count >= self._redraws and count.bit_count() == 1  # it may read the whole space
            if due and (near := self._nearest(row)) is not None:
                return near
            self._given_up |= self._repeats >= _REPEATS * len(self._drawn)
        self._give_up()
        return None

    def _give_up(self) -> None:
        self._given_up = True

    def _draw(self) -> tuple[optuna.Trial, Rows]:
        space = self.history.space
        try:
            draw = self._study.ask(self._distributions)
        except ValueError as error:
            known = dict(zip(space.names, space.values, strict=True))
            raise SpecError(f"strategy: {error} Make the sampler draw from {known}") from error
        row = np.array(space.row(draw.params), np.uint16)
        self._repeats = self._repeats + 1 if self.history.key(row) in self._drawn else 0
        self._drawn.add(self.history.key(row))
        for values, index in zip(self._values, row, strict=True):
            values[index] = True
        return draw, row

    def _nearest(self, wish: Rows) -> Rows | None:
        history = self.history
        sample = history.listed(self._rng.integers(len(history.space.rows), size=_NEAR_AMONG))
        for rows in (sample, history.space.rows):
            for column, values in enumerate(self._values):
                rows = rows if values.all() else rows[values[rows[:, column]]]
            if len(rows := rows[history.open(rows)]):
                return np.array(rows[(rows != wish).sum(axis=1).argmin()])
        return None

    def _tell(self) -> None:
        """A failure is told as pruned, which TPE learns from where it ignores a failed trial."""
        history, news, known = self.history, slice(self._told, None), self._distributions
        for row, time_ms in zip(history.rows[news], history.times[news].tolist(), strict=True):
            value = time_ms if math.isfinite(time_ms) else None
            state = TrialState.PRUNED if value is None else TrialState.COMPLETE
            if draw := self._running.pop(history.key(row), None):
                self._study.tell(draw, value, state)
            else:
                params = history.space.config(row)
                told = create_trial(state=state, value=value, params=params, distributions=known)
                self._study.add_trial(told)
        self._told = history.count

    def ending(self) -> Stop:
        return super().ending() if self._spare is None else Stop.NOTHING_NEW

    def close(self) -> None:
        self._tell()
        vars(self._study.sampler).update(self._unused)
