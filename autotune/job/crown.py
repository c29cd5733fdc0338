"""From a search's trials to a winner that has passed every check, and a config to lend."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from autotune.job import sizes
from autotune.job.journal import Journal
from autotune.job.problem import Problem
from autotune.job.vet import Prober, Sanitizer, check_afresh
from autotune.opencl.failure import Failure
from autotune.search.final import Outcome, duel, rank
from autotune.spec.model import BATCH_MODIFIER
from autotune.trial import Config, Trial, key_of
from autotune.worker.rig import Rig

_FINALISTS = 10
_IN_REACH = 1.6
_seeds = itertools.count()


def timer_for(rig: Rig, problem: Problem) -> Callable[[Sequence[Config], int], list[list[float]]]:
    def rounds(configs: Sequence[Config], count: int) -> list[list[float]]:
        tasks = [problem.task(rig, config) for config in configs]
        reply = rig.call(
            "rounds", problem=problem.item, tasks=tasks, rounds=count, seed=next(_seeds)
        )
        return [[float(sample) for sample in samples] for samples in reply["times"]]

    return rounds


@dataclass
class Crowning:
    rig: Rig
    problem: Problem
    fresh: Callable[[], Problem]
    sanitizer: Sanitizer
    disqualify: Callable[[Config, Failure], None]
    budget_s: float
    verdict: str = "not run"
    """The sanitizer's, on the winner."""
    ranking: list[Config] = field(default_factory=list)
    _tainted: set[object] = field(default_factory=set)
    """Families with a fault in their code. They are considered only when no other is left."""

    def _family(self, config: Config) -> object:
        """The configs of a family differ in their local size alone."""
        spec = self.problem.planner.spec
        own = {name for part in spec.local_size or () for name in part.names} - set(
            spec.build_params
        )
        launch = {BATCH_MODIFIER, *spec.locals, *own}
        return key_of({name: value for name, value in config.items() if name not in launch})

    def winner(
        self, trials: Sequence[Trial], baseline: Config, stored: Config | None
    ) -> tuple[Outcome, Config] | None:
        """The outcome and the config it was measured against, which is `baseline` if that is
        correct.
        """
        times = {
            key_of(t.config): (t.time_ms, t.config)
            for t in trials
            if t.time_ms and t.status == "correct"
        }
        rounds = timer_for(self.rig, self.problem)
        self._tainted |= self._wrong_in_groups(trials)
        while times:
            clean = [pair for pair in times.values() if self._family(pair[1]) not in self._tainted]
            field = sorted(clean or times.values(), key=lambda pair: pair[0])
            eligible = [config for _, config in field]
            against = baseline if baseline in eligible else (clean or field)[0][1]
            leaders = [c for time_ms, c in field[:_FINALISTS] if time_ms <= _IN_REACH * field[0][0]]
            entrants = [*leaders, against, *filter(None, [stored] * (stored in eligible))]
            try:
                ranked = rank(rounds, leaders, self.budget_s * 500)
                outcome = duel(
                    rounds,
                    ranked[0],
                    against,
                    stored if stored in eligible else None,
                    self.budget_s * 500,
                )
            except Failure as failure:
                faulty, cause = self._culprit(entrants) or (leaders[0], failure)
            else:
                faulty = outcome.config
                if (found := self._vet(faulty)) is None:
                    self.ranking = [
                        faulty,
                        *(c for c in ranked + eligible[len(leaders) :] if c != faulty),
                    ]
                    return outcome, against
                cause = found
            del times[key_of(faulty)]
            self.disqualify(faulty, cause)
            self.budget_s *= 0.7
        return None

    def _wrong_in_groups(self, trials: Sequence[Trial]) -> set[object]:
        """Families that are right only with NULL or lone work items, which hide races and overruns."""
        planner, size = self.problem.planner, self.problem.size
        wrong = {self._family(trial.config) for trial in trials if trial.status == "correctness"}
        for trial in trials:
            if trial.status == "correct" and (family := self._family(trial.config)) in wrong:
                group = planner.launch(size, trial.config).local_size or ()
                wrong -= {family} if math.prod(group) > 1 else set()
        return wrong

    def _culprit(self, configs: list[Config]) -> tuple[Config, Failure] | None:
        for config in configs:
            try:
                timer_for(self.rig, self.problem)([config], 5)
            except Failure as failure:
                return config, failure
        return None

    def _vet(self, config: Config) -> Failure | None:
        try:
            self.verdict = self.sanitizer.examine(self.problem.planner, self.problem.size, config)
        except Failure as failure:
            self._tainted.add(self._family(config))
            return failure
        try:
            check_afresh(self.rig, self.fresh(), config)
        except Failure as failure:
            return Failure(failure.status, f"on new inputs in a fresh worker: {failure}")
        return None

    def lendable(self, baseline: Config, journal: Journal) -> Config | None:
        """The best config that is right at other sizes too."""
        planner, size = self.problem.planner, self.problem.size
        prober, tries = Prober(self.rig, planner, size), Counter[object]()
        give_up = time.monotonic() + 4 * self.budget_s
        try:
            for config in self.ranking:
                tries[self._family(config)] += 1
                # A family that fails twice most likely fails for its params, not its local size.
                spent = tries[self._family(config)] > 2 or time.monotonic() > give_up
                if (spent and config != baseline) or journal.condemned(config, "probe"):
                    continue
                journal.launching([config], "probe")
                passed = prober.passes(config)
                journal.landed()
                if passed and self._fit_to_lend(config):
                    return config
        finally:
            prober.close()
        return None

    def _fit_to_lend(self, config: Config) -> bool:
        """It passes what the winner passed, and the sanitizer at a ragged size."""
        planner, size = self.problem.planner, self.problem.size
        try:
            self.sanitizer.run(planner, sizes.speck(planner, size, config), config)
            if config != self.ranking[0]:
                check_afresh(self.rig, self.fresh(), config)
        except Failure:
            return False
        return True

    def runners_up(self, count: int = 4) -> tuple[Config, ...]:
        """The best of other families, as another device learns most from those; then any."""
        firsts = {self._family(config): config for config in reversed(self.ranking)}
        others = sorted(
            self.ranking[1:], key=lambda config: firsts[self._family(config)] is not config
        )
        return tuple(others[:count])
