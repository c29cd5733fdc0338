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
_CHANCES = 40
_MODEST_GAIN = 1.25
"""Where a build lies in memory can be worth 10%, so a gain below this must recur in a new worker."""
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
class _Fault(Exception):
    config: Config
    failure: Failure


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

    _brittle: set[object] = field(default_factory=set)
    """Families that failed with some local size."""

    def _family(self, config: Config) -> object:
        """The configs of a family differ in their local size alone."""
        spec = self.problem.planner.spec
        local = (BATCH_MODIFIER, *spec.locals)
        return tuple(config.get(name) for name in spec.build_params if name not in local)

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
        self._tainted |= self._wrong_in_groups(trials)
        self._brittle = {
            self._family(trial.config) for trial in trials if trial.status != "correct"
        }
        field = [(time_ms, config, self._family(config)) for time_ms, config in times.values()]
        # If every config is faulty, a few of each family must be enough to show it.
        chances = max(2, _CHANCES // max(1, len({family for *_, family in field})))
        faults = Counter[object]()
        while field:
            clean = [(ms, config) for ms, config, family in field if family not in self._tainted]
            try:
                return self._final(clean or [row[:2] for row in field], baseline, stored)
            except _Fault as fault:
                self.disqualify(fault.config, fault.failure)
                faults[self._family(fault.config)] += 1
                field = [
                    row for row in field if row[1] != fault.config and faults[row[2]] < chances
                ]
                self.budget_s *= 0.7
        return None

    def _final(
        self, field: list[tuple[float, Config]], baseline: Config, stored: Config | None
    ) -> tuple[Outcome, Config]:
        """`field` is in the order tried."""
        by_time = sorted(field, key=lambda pair: pair[0])
        eligible = [config for _, config in by_time]
        against = baseline if baseline in eligible else field[0][1]
        stored = stored if stored in eligible else None
        leaders = [c for time_ms, c in by_time[:_FINALISTS] if time_ms <= _IN_REACH * by_time[0][0]]
        if self._tainted:  # faults are about, so look before timing
            self._sanitize(leaders[0])
        rounds, half_ms = timer_for(self.rig, self.problem), self.budget_s * 500
        try:
            ranked = rank(rounds, leaders, half_ms)
            outcome = duel(rounds, ranked[0], against, stored, half_ms)
            if 1 < outcome.speedup < _MODEST_GAIN:
                self.rig.link.stop("run", idle=True)
                outcome = duel(rounds, ranked[0], against, stored, half_ms)
        except Failure as failure:
            self._blame([*leaders, against, *filter(None, [stored])])
            raise _Fault(leaders[0], failure) from None
        self._sanitize(winner := outcome.config)
        try:
            check_afresh(self.rig, self.fresh(), winner)
        except Failure as failure:
            raise _Fault(
                winner, Failure(failure.status, f"on new inputs in a fresh worker: {failure}")
            ) from None
        self.ranking = [winner, *(c for c in ranked + eligible[len(leaders) :] if c != winner)]
        return outcome, against

    def _wrong_in_groups(self, trials: Sequence[Trial]) -> set[object]:
        """Families that are right only with NULL or lone work items, which hide races and overruns."""
        planner, size = self.problem.planner, self.problem.size
        wrong = {self._family(trial.config) for trial in trials if trial.status == "correctness"}
        for trial in trials:
            if trial.status == "correct" and (family := self._family(trial.config)) in wrong:
                group = planner.launch(size, trial.config).local_size or ()
                wrong -= {family} if math.prod(group) > 1 else set()
        return wrong

    def _blame(self, configs: list[Config]) -> None:
        """One of them failed while they were timed together."""
        for config in configs:
            try:
                timer_for(self.rig, self.problem)([config], 5)
            except Failure as failure:
                raise _Fault(config, failure) from None

    def _sanitize(self, config: Config) -> None:
        try:
            self.verdict = self.sanitizer.examine(self.problem.planner, self.problem.size, config)
        except Failure as failure:
            self._tainted.add(self._family(config))
            raise _Fault(config, failure) from None

    def lendable(self, baseline: Config, journal: Journal) -> Config | None:
        """The best config that is right at other sizes too."""
        planner, size = self.problem.planner, self.problem.size
        prober, tries = Prober(self.rig, planner, size), Counter[object]()
        give_up = time.monotonic() + 4 * self.budget_s
        try:
            for config in self.ranking:
                if config != baseline and not self._group_is_safe(config):
                    continue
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

    def _group_is_safe(self, config: Config) -> bool:
        """At another size, NULL is a local size that nobody has tried. Lend it only if one must."""
        if None not in config.values():
            return True
        return not self.problem.planner.padded and self._family(config) not in self._brittle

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
