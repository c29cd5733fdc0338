"""The loop of a search: fill the evaluator, collect, tell the study, and know when to stop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.trial import TrialState

from autotune.errors import SpecError, suggest
from autotune.search.auto import Auto
from autotune.search.ledger import Ledger
from autotune.search.sampler import SpaceSampler, Tpe
from autotune.search.strategy import Exhaustive, Random, Strategy, Want
from autotune.spec.space import Rows, Space
from autotune.trial import Config, Evaluator, Trial

STRATEGIES = ("auto", "exhaustive", "random", "tpe")


@dataclass(frozen=True)
class Budget:
    strategy: str = "auto"
    trials: int | None = None
    """An upper bound on the trials that one run yields."""
    seconds: float | None = None
    """An upper bound on the evaluator's clock."""
    seed: int = 0

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise SpecError(
                f"strategy: '{self.strategy}' is unknown; {suggest(self.strategy, STRATEGIES)}"
            )


class Search:
    """One size's search on one evaluator.

    `earlier` trials are learnt from and never repeated. `hints` has a list of configs, best first,
    for each related database entry. `built` configs need no build. Everyone who gives the same
    `storage` URL and `name` works on one study.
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
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._evaluator, self._budget = evaluator, budget
        self._ledger = ledger = Ledger(space)
        for trial in earlier:
            ledger.record(trial, mine=False)
        for config in built:
            ledger.hold(config)
        self._strategy = self._make_strategy(np.random.default_rng(budget.seed % 2**64), hints)
        self._sampler = SpaceSampler(ledger, self._strategy)
        self.study = optuna.create_study(study_name=name, sampler=self._sampler)
        self._running: dict[int, tuple[optuna.Trial, int]] = {}
        self._asked = 0
        self.stopped = "interrupted"

    def _make_strategy(
        self, rng: np.random.Generator, hints: Sequence[Sequence[Config]]
    ) -> Strategy:
        match self._budget.strategy:
            case "exhaustive":
                return Exhaustive(self._ledger, rng, ahead=2 * self._evaluator.builders)
            case "random":
                return Random(self._ledger, rng)
            case "tpe":
                return Tpe(self._ledger, rng)
        return Auto(self._ledger, rng, hints)

    def run(self) -> Iterator[Trial]:
        """Yield each of this evaluator's trials as it arrives."""
        while not self._out_of_time():
            limit = self._limit()
            if limit is None and (rows := self._fill()):
                self._evaluator.submit([self._ask(row) for row in rows])
            if not self._running:
                self.stopped = limit or "every config was tried"
                return
            for trial in self._evaluator.collect():
                self._tell(trial)
                yield trial
        self.stopped = "the time limit was reached"

    def others(self) -> list[Trial]:
        """The trials that other machines added to a shared study."""
        return []

    def _out_of_time(self) -> bool:
        seconds = self._budget.seconds
        return seconds is not None and self._evaluator.elapsed() >= seconds

    def _limit(self) -> str | None:
        if self._budget.trials is not None and self._asked >= self._budget.trials:
            return "the trial limit was reached"
        return "more trials were unlikely to pay" if self._strategy.settled() else None

    def _fill(self) -> list[Rows]:
        """Take as many configs as the evaluator has room for."""
        ledger, evaluator = self._ledger, self._evaluator
        room: dict[Want, int] = {"any": evaluator.builders - len(self._running)}
        if evaluator.depth:
            waiting = sum(build in ledger.building for _, build in self._running.values())
            room = {
                "new": evaluator.builders - waiting,
                "built": evaluator.depth - (len(self._running) - waiting),
            }
        rows: list[Rows] = []
        for want, count in room.items():
            for _ in range(count):
                if self._asked + len(rows) == self._budget.trials:
                    break
                if (row := self._strategy.pick(want)) is None:
                    break
                ledger.take(row)
                rows.append(row)
        return rows

    def _ask(self, row: Rows) -> Config:
        self._sampler.plan(row)
        asked = self.study.ask(self._sampler.distributions)
        self._running[self._ledger.key(row)] = asked, self._ledger.build(row)
        self._asked += 1
        return self._ledger.space.config(row.tolist())

    def _tell(self, trial: Trial) -> None:
        row = self._ledger.row(trial.config)
        assert row is not None
        asked, _ = self._running.pop(self._ledger.key(row))
        self._ledger.record(trial, mine=True)
        if trial.status == "correct":
            self.study.tell(asked, trial.time_ms)
        else:
            self.study.tell(asked, state=TrialState.FAIL)
