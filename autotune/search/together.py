"""Searches of a pipeline's independent parts, side by side: one trial serves each of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from autotune.model.trial import Config, Evaluator, Trial, key_of
from autotune.search import Stop
from autotune.search.study import Budget, Search
from autotune.spec.parts import Part

Wishes = dict[int, Config]
"""By a part's number, a config of it that is to be tried."""
_LEAST_MS = 1e-6
"""The time of a part none of whose steps runs."""


class Together:
    """As `Search`. At least one of the `earlier` trials must be correct, to fill in for the rest."""

    def __init__(
        self,
        parts: Sequence[Part],
        evaluator: Evaluator,
        budget: Budget,
        *,
        earlier: Sequence[Trial],
        warm_starts: Sequence[Sequence[Config]] = (),
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._parts, self._evaluator, self._cancelled = parts, evaluator, cancelled
        self._left = math.inf if budget.trials is None else budget.trials
        self._known: dict[object, Trial] = {}
        self._running: dict[object, list[Wishes]] = {}
        self._due: list[Config] = []
        self._best: dict[int, tuple[float, Config]] = {}
        self._hosts: dict[tuple[int, object], Config] = {}
        """For a part and its build params, a correct config whose build has them."""
        self._searches: list[Search] = []
        for trial in earlier:
            self._learn(trial)
        for at in range(len(parts)):
            own = (self._share(at, trial) for trial in earlier if trial.time_ms)
            distinct = list({key_of(trial.config): trial for trial in own}.values())
            starts = [[self._own(at, config) for config in configs] for configs in warm_starts]
            built = [trial.config for trial in distinct]
            ours = replace(budget, seed=budget.seed + at)
            search = Search(
                parts[at].space,
                evaluator,
                ours,
                earlier=distinct,
                warm_starts=starts,
                built=built,
                cancelled=cancelled,
            )
            self._searches.append(search)
        self.stopped = Stop.INTERRUPTED

    def _own(self, at: int, config: Config) -> Config:
        return {name: config[name] for name in self._parts[at].space.names if name in config}

    def _build(self, at: int, config: Config) -> tuple[int, object]:
        return at, tuple(config[name] for name in self._parts[at].space.build_names)

    def _share(self, at: int, trial: Trial) -> Trial:
        """The trial as one part sees it."""
        shares, stages = trial.shares or (1.0,), self._parts[at].stages
        share = sum(value for stage, value in enumerate(shares) if stage in stages)
        time_ms = trial.time_ms and max(trial.time_ms * share, _LEAST_MS)
        return replace(trial, config=self._own(at, trial.config), time_ms=time_ms, shares=())

    def _learn(self, trial: Trial) -> None:
        self._known[key_of(trial.config)] = trial
        for at in range(len(self._parts)) if trial.time_ms else ():
            own = self._share(at, trial)
            self._hosts.setdefault(self._build(at, own.config), trial.config)
            if own.time_ms and own.time_ms < self._best.get(at, (math.inf,))[0]:
                self._best[at] = own.time_ms, own.config

    def _leaders(self) -> Config:
        first = next(iter(self._hosts.values()))  # for the order of the names
        return first | {n: v for _, config in self._best.values() for n, v in config.items()}

    def run(self) -> Generator[Trial, None, None]:
        try:
            while not self._searches[0].must_end():
                orders = list(self._orders()) if self._left > 1 else []
                for filler, wishes in orders:
                    self._start(filler, wishes, spare=1)
                if self._running:
                    yield from self._collect()
                elif not orders:
                    break
            leaders, late = self._leaders(), self._searches[0].must_end()
            ending = Stop.TRIAL_LIMIT if self._left <= 1 else self._searches[0].ending()
            ending = Stop.PARTS_TRIED if ending is Stop.ALL_TRIED else ending
            if not self._cancelled():  # the best of each part may never have met
                self._start(leaders, {}, spare=0)
            while key_of(leaders) in self._running and not self._cancelled():
                yield from self._collect()
            self.stopped = (
                Stop.INTERRUPTED if self._cancelled() else Stop.TIME_LIMIT if late else ending
            )
        finally:
            for search in self._searches:
                search.close()

    def _orders(self) -> Iterator[tuple[Config, Wishes]]:
        """Wishes that can share a trial. Those that need no build join one that there is."""
        lanes: dict[object, list[list[Config]]] = defaultdict(lambda: [[] for _ in self._parts])
        fillers: dict[object, Config] = {None: self._leaders()}
        for at, search in enumerate(self._searches):
            for config in search.propose():
                host = self._hosts.get(self._build(at, config)) if self._evaluator.depth else None
                key = host and tuple(self._build(n, host) for n in range(len(self._parts)))
                lanes[key][at].append(config)
                if host and key not in fillers:
                    best = (
                        c for n, (_, c) in self._best.items() if self._build(n, c) in (key or ())
                    )
                    fillers[key] = host | {n: v for c in best for n, v in c.items()}
        for lane, wished in lanes.items():
            for configs in zip_longest(*wished):
                yield fillers[lane], {at: config for at, config in enumerate(configs) if config}

    def _start(self, filler: Config, wishes: Wishes, spare: int) -> None:
        """`spare` trials are kept back."""
        config = filler | {name: value for wish in wishes.values() for name, value in wish.items()}
        if known := self._known.get(key := key_of(config)):
            self._tell(known, wishes)
        elif key in self._running:
            self._running[key].append(wishes)
        elif self._left > spare:
            self._left -= 1
            self._running[key] = [wishes]
            self._due.append(config)

    def _collect(self) -> list[Trial]:
        due, self._due = self._due, []
        self._evaluator.submit(due)
        for trial in (trials := self._evaluator.collect()):
            self._learn(trial)
            for wishes in self._running.pop(key_of(trial.config)):
                self._tell(trial, wishes)
        return trials

    def _tell(self, trial: Trial, wishes: Wishes) -> None:
        for at, wish in wishes.items():
            if trial.time_ms or len(wishes) == 1:
                self._searches[at].tell(self._share(at, trial))
            else:  # any of them may be to blame, so each is tried among others that are right
                host = self._hosts.get(self._build(at, wish))
                self._start(host or self._leaders(), {at: wish}, spare=1)
