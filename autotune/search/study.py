"""The loop of a search: fill the evaluator, collect, tell the study, and know when to stop."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import optuna
from optuna.trial import TrialState

from autotune.search import check_strategy
from autotune.search.auto import Auto
from autotune.search.ledger import Ledger
from autotune.search.sampler import SpaceSampler, Tpe, quiet_study
from autotune.search.strategy import Exhaustive, Random, Strategy, Want
from autotune.spec.space import Rows, Space
from autotune.trial import Config, Evaluator, Trial

if TYPE_CHECKING:
    from autotune.search.shared import Shared


@dataclass(frozen=True)
class Budget:
    strategy: str = "auto"
    trials: int | None = None
    """An upper bound on the trials that one run yields."""
    seconds: float | None = None
    """An upper bound on the evaluator's clock."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_strategy(self.strategy)


class Search:
    """One size's search on one evaluator.

    `earlier` trials are learnt from and never repeated. `hints` has a list of configs, best first,
    for each related database entry. `built` configs need no build. Everyone who gives the same
    `storage` URL and `name` works on one study. `cancelled` ends the run, even while it waits for
    the database or for other workers.
    """

    def __init__(
        self,
        space: Space,
        evaluator: Evaluator,
        budget: Budget,
        *,
        earlier: Sequence[Trial] = (),
        hints: Sequence[Sequence[Config]] = (),
        built: Sequence[Config] = (),
        storage: str | None = None,
        name: str = "autotune",
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._evaluator, self._budget, self._cancelled = evaluator, budget, cancelled
        self._ledger = ledger = Ledger(space)
        for trial in earlier:
            ledger.record(trial)
        for config in built:
            ledger.hold(config)
        self._shared: Shared | None = None
        if storage is not None:
            from autotune.search import shared  # SQLAlchemy takes a quarter second to import

            self._shared = shared.Shared(storage, name, ledger, earlier, self._must_end)
        # Workers with one seed would all want the same configs at the same moment.
        rng = np.random.default_rng([budget.seed % 2**64, self._shared.rank if self._shared else 0])
        self._strategy = self._make_strategy(rng, hints)
        self._sampler = SpaceSampler(ledger, self._strategy)
        self.study = quiet_study(study_name=name, sampler=self._sampler)
        """This evaluator's trials, in memory."""
        self._running: dict[int, optuna.Trial] = {}
        self._left = math.inf if budget.trials is None else budget.trials
        self.stopped = "interrupted"
        """Why the run ended."""

    def _make_strategy(
        self, rng: np.random.Generator, hints: Sequence[Sequence[Config]]
    ) -> Strategy:
        ledger, evaluator = self._ledger, self._evaluator
        match self._budget.strategy:
            case "exhaustive":
                return Exhaustive(ledger, rng, ahead=2 * evaluator.builders)
            case "random":
                return Random(ledger, rng)
            case "tpe":
                return Tpe(ledger, rng)
        return Auto(ledger, rng, hints, evaluator.builders, self._budget.trials)

    def run(self) -> Generator[Trial, None, None]:
        """Yield each of this evaluator's trials as it arrives."""
        with self._shared or nullcontext():
            self.stopped = yield from self._trials()
        if self._shared and self._shared.alone:
            self.stopped += "; the shared study was out of reach"

    def _trials(self) -> Generator[Trial, None, str]:
        while not self._must_end():
            limit = self._limit()
            if configs := [self._ask(row) for row in self._claim(wanted=limit is None)]:
                if self._must_end():
                    break
                self._evaluator.submit(configs)
            if self._running:
                trials = self._evaluator.collect()
                for trial in trials:
                    self._tell(trial)
                yield from trials
            elif limit or not (self._shared and self._shared.wait()):
                return limit or self._all_tried()
        return "interrupted" if self._cancelled() else "the time limit was reached"

    def others(self) -> list[Trial]:
        """The trials that other machines added to a shared study."""
        return list(self._shared.others) if self._shared else []

    def _must_end(self) -> bool:
        seconds = self._budget.seconds
        return self._cancelled() or (seconds is not None and self._evaluator.elapsed() >= seconds)

    def _limit(self) -> str | None:
        if self._left <= 0:
            return "the trial limit was reached"
        return "more trials were unlikely to pay" if self._strategy.settled() else None

    def _all_tried(self) -> str:
        return f"every {'sampled ' if self._ledger.space.allows else ''}config was tried"

    def _claim(self, wanted: bool) -> list[Rows]:
        """The configs to start now. In a shared study, those that no other worker has."""
        if self._shared is None:
            return self._fill() if wanted else []
        self._shared.catch_up(self._evaluator.elapsed())
        granted: list[Rows] = []
        while True:
            rows = self._fill() if wanted else []
            won = self._shared.exchange(rows)
            granted += won
            if len(won) == len(rows) or self._must_end():
                return granted

    def _fill(self) -> list[Rows]:
        """Take as many configs as the evaluator has room for."""
        ledger, evaluator = self._ledger, self._evaluator
        busy = len(ledger.running)
        room: dict[Want, int] = {"any": evaluator.builders}
        if evaluator.depth:
            ready = sum(build in ledger.built for build in ledger.running.values())
            room = {"new": evaluator.builders - (busy - ready), "built": evaluator.depth - ready}
        unasked = busy - len(self._running)
        most = min(evaluator.builders + evaluator.depth - busy, self._left - unasked)
        rows: list[Rows] = []
        for want, count in room.items():
            for _ in range(count):
                if len(rows) >= most or (row := self._take(want)) is None:
                    break
                rows.append(row)
        # A strategy may turn down one kind of room, but an idle evaluator takes anything.
        if not ledger.running and most > 0 and (row := self._take("any")) is not None:
            rows.append(row)
        return rows

    def _take(self, want: Want) -> Rows | None:
        row = self._shared.orphan() if self._shared else None
        if row is None:
            row = self._strategy.pick(want)
        if row is not None:
            self._ledger.take(row)
        return row

    def _ask(self, row: Rows) -> Config:
        self._sampler.plan(row)
        self._running[self._ledger.key(row)] = self.study.ask(self._sampler.distributions)
        self._left -= 1
        return self._ledger.space.config(row.tolist())

    def _tell(self, trial: Trial) -> None:
        asked = self._running.pop(self._ledger.key_of(trial.config))
        self._ledger.record(trial)
        if self._shared:
            self._shared.report(trial)
        if trial.status == "correct":
            self.study.tell(asked, trial.time_ms)
        else:
            self.study.tell(asked, state=TrialState.FAIL)
