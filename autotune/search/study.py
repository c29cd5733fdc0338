"""The loop of a search: fill the evaluator, collect, tell the study, and know when to stop."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import optuna
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from autotune.model.failure import Status
from autotune.model.trial import Config, Evaluator, Trial, key_of
from autotune.search import Named, Stop, check_strategy, convert
from autotune.search.auto import Auto
from autotune.search.foreign import Foreign
from autotune.search.history import History
from autotune.search.sampler import Sampler
from autotune.search.strategy import Exhaustive, Random, Strategy, Want
from autotune.spec.space import Space

if TYPE_CHECKING:
    from autotune.search.shared import Shared


@dataclass(frozen=True)
class Budget:
    strategy: str | BaseSampler = Named.AUTO
    trials: int | None = None
    """An upper bound on the trials that one run yields."""
    seconds: float | None = None
    """An upper bound on the evaluator's clock."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_strategy(self.strategy)


def make_study(trials: Sequence[Trial], strategy: str | BaseSampler = Named.AUTO) -> optuna.Study:
    """A study of exactly these trials. Optuna cannot change one that was later found wrong."""
    study = convert.quiet_study(sampler=Sampler() if isinstance(strategy, str) else strategy)
    known = convert.distributions(None, trials)
    study.add_trials(convert.finished(trial, known) for trial in trials)
    return study


class Search:
    """One size's search on one evaluator.

    `earlier` trials are learnt from and never repeated. `warm_starts` has a list of configs, best
    first, for each related database entry. `built` configs need no build. Everyone who gives the
    same `storage` URL and `name` works on one study. `cancelled` ends the run, even while it waits
    for the database or for other workers.
    """

    def __init__(
        self,
        space: Space,
        evaluator: Evaluator,
        budget: Budget,
        *,
        earlier: Sequence[Trial] = (),
        warm_starts: Sequence[Sequence[Config]] = (),
        built: Sequence[Config] = (),
        storage: str | None = None,
        name: str = "autotune",
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._evaluator, self._budget, self._cancelled = evaluator, budget, cancelled
        self._history = history = History(space)
        for config in built:
            history.hold(config)
        self._shared: Shared | None = None
        if storage is not None:
            from autotune.search import shared  # SQLAlchemy takes a quarter second to import

            self._shared = shared.Shared(storage, name, history, self.must_end)
        earlier = [trial for trial in earlier if trial.config.keys() == set(space.names)]
        known = convert.distributions(space, earlier)
        self._distributions = known | {n: convert.Constant(**vars(d)) for n, d in known.items()}
        self._strategy = self._make_strategy(warm_starts)
        self._sampler = Sampler(budget.seed)
        self._sampler.pin(self._strategy, self._distributions)
        self.study = convert.quiet_study(study_name=name, sampler=self._sampler)
        """Every trial, in memory: the earlier ones, this evaluator's and other machines'."""
        for trial in earlier:
            self._add(trial)
            if self._shared:
                self._shared.report(trial)
        self._running: dict[object, optuna.Trial] = {}
        self._left = math.inf if budget.trials is None else budget.trials
        self.stopped = Stop.INTERRUPTED

    def _make_strategy(self, warm_starts: Sequence[Sequence[Config]]) -> Strategy:
        history, budget, builders = self._history, self._budget, self._evaluator.builders
        # Workers with one seed would all want the same configs at the same moment.
        rng = np.random.default_rng([budget.seed % 2**64, self._shared.rank if self._shared else 0])
        match budget.strategy:
            case BaseSampler():
                return Foreign(history, rng, budget.strategy)
            case Named.TPE:
                tpe = optuna.samplers.TPESampler(seed=int(rng.integers(1 << 31)))
                return Foreign(history, rng, tpe, roams=True)
            case Named.EXHAUSTIVE:
                return Exhaustive(history, rng, ahead=2 * builders)
            case Named.RANDOM:
                return Random(history, rng)
        return Auto(history, rng, warm_starts, builders, budget.trials)

    def run(self) -> Generator[Trial, None, None]:
        """Yield each of this evaluator's trials as it arrives."""
        try:
            with self._shared.joined(self._add, self._cancelled) if self._shared else nullcontext():
                self.stopped = yield from self._trials()
        finally:
            self.close()

    def close(self) -> None:
        self._strategy.close()
        for asked in self._running.values():
            self.study.tell(asked, state=TrialState.PRUNED)

    def propose(self) -> list[Config]:
        """As many configs as the evaluator has room for. Each awaits a `tell`."""
        self._reserve()
        return [] if self.must_end() else self._ask()

    def ending(self) -> Stop:
        """Why it has nothing to propose."""
        return self._limit() or self._strategy.ending()

    def others(self) -> list[Trial]:
        """The trials that other machines added to a shared study."""
        return list(self._shared.others) if self._shared else []

    @property
    def out_of_reach(self) -> bool:
        """Whether the run ended without its shared study."""
        return bool(self._shared and self._shared.alone)

    def _trials(self) -> Generator[Trial, None, Stop]:
        while not self.must_end():
            if configs := self.propose():
                self._evaluator.submit(configs)
            elif self.must_end():
                break
            if self._running:
                trials = self._evaluator.collect()
                for trial in trials:
                    self.tell(trial)
                yield from trials
            elif self._limit() or not (self._shared and self._shared.wait()):
                return self.ending()
        return Stop.INTERRUPTED if self._cancelled() else Stop.TIME_LIMIT

    def must_end(self) -> bool:
        seconds = self._budget.seconds
        return self._cancelled() or (seconds is not None and self._evaluator.elapsed() >= seconds)

    def _limit(self) -> Stop | None:
        if self._left <= 0:
            return Stop.TRIAL_LIMIT
        return Stop.SETTLED if self._strategy.settled() else None

    def _reserve(self) -> None:
        """The configs to start now. In a shared study, those that no other worker has."""
        if self._shared is None:
            return self._fill()
        self._shared.catch_up(self._evaluator.elapsed())
        while not self.must_end():
            self._fill()
            wanted = self._sampler.reserved
            self._sampler.reserved = self._shared.sync(wanted)
            if len(self._sampler.reserved) == len(wanted):
                break

    def _fill(self) -> None:
        """Have the sampler reserve as many configs as the evaluator has room for."""
        if self._limit():
            return
        history, evaluator, sampler = self._history, self._evaluator, self._sampler
        room = {Want.ANY: evaluator.builders}
        if evaluator.depth:
            ready = sum(build in history.built for build in history.running.values())
            building = len(history.running) - ready
            room = {Want.NEW: evaluator.builders - building, Want.BUILT: evaluator.depth - ready}
        most = min(evaluator.builders + evaluator.depth - len(self._running), self._left)
        for want, count in room.items():
            for _ in range(count):
                if len(sampler.reserved) >= most or not sampler.reserve(want):
                    break
        # A strategy may turn down one kind of room, but an idle evaluator takes anything.
        if not history.running:
            sampler.reserve(Want.ANY)

    def _ask(self) -> list[Config]:
        asked = [self.study.ask(self._distributions) for _ in range(len(self._sampler.reserved))]
        self._sampler.reserved.clear()  # Optuna does not consult it where no param has a choice
        configs = [trial.params for trial in asked]
        self._running.update(zip(map(key_of, configs), asked, strict=True))
        self._left -= len(asked)
        return configs

    def tell(self, trial: Trial) -> None:
        asked = self._running.pop(key_of(trial.config))
        value = trial.time_ms if trial.status == Status.CORRECT else None
        asked.set_user_attr(convert.OUTCOME, convert.outcome(trial))
        self.study.tell(asked, value, TrialState.FAIL if value is None else TrialState.COMPLETE)
        if self._shared:
            self._shared.report(trial)

    def _add(self, trial: Trial) -> None:
        finished = convert.finished(trial, self._distributions)
        self.study.add_trial(finished)
        self._history.record(replace(trial, time_ms=finished.value))
