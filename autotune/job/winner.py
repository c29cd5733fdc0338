"""From a search's trials to a winner that has passed every check, and a config to lend."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.db.format import Coverage
from autotune.errors import DeviceError
from autotune.job.journal import Journal
from autotune.opencl.failure import Failure
from autotune.search.final import Outcome, Rounds, duel, rank
from autotune.trial import Config, Trial, key_of, show
from autotune.verify.examiner import Examiner, Findings
from autotune.verify.lending import Prober, WrongAt
from autotune.verify.problem import Problem
from autotune.verify.sanitizer import Seen

_FINALISTS = 10
_IN_REACH = 1.6
_CHANCES = 40
_FINALS = 4
"""How often a final is held while it fails and no config can be shown to be the cause."""
_MODEST_GAIN = 1.25
"""Where a build lies in memory can be worth 10%, so a gain below this must recur in a new worker."""
_OTHER_GROUPS = (8, 64, 256)
_seeds = itertools.count()


def timer_for(problem: Problem) -> Rounds:
    def rounds(configs: Sequence[Config], count: int) -> list[list[float]]:
        rig = problem.setup.rig
        tasks = [problem.task(rig, config) for config in configs]
        reply = rig.call(
            "rounds", problem=problem.item, tasks=tasks, rounds=count, seed=next(_seeds)
        )
        return [[float(sample) for sample in samples] for samples in reply["times"]]

    return rounds


class Winner(NamedTuple):
    outcome: Outcome
    baseline: Config
    """What it was measured against: the default, if that is correct."""
    findings: Findings
    ranking: list[Config]
    """The winner, then the others that no fault is known in, fastest first."""


class Loan(NamedTuple):
    config: Config
    probed: Coverage
    findings: Findings


@dataclass
class _Fault(Exception):
    config: Config
    failure: Failure


@dataclass
class Contest:
    problem: Problem
    examiner: Examiner
    disqualify: Callable[[Config, Failure], None]
    budget_s: float
    faulty: dict[object, Failure] = field(default_factory=dict)
    """Families with a fault in their code. They are considered only when no other is left."""
    _brittle: dict[object, str] = field(default_factory=dict)
    """Families that gave a wrong result with some local size, and which."""
    _failing: set[object] = field(default_factory=set)
    """Families that failed in any way."""

    def _family(self, config: Config) -> object:
        return self.problem.planner.family(config)

    def winner(
        self, trials: Sequence[Trial], default: Config, stored: Config | None
    ) -> Winner | None:
        timed = {key_of(t.config): t for t in trials if t.time_ms and t.status == "correct"}
        field = list(timed.values())
        self._note_failures(trials)
        # If every config is faulty, a few of each family must be enough to show it.
        chances = max(2, _CHANCES // max(1, len({self._family(trial.config) for trial in field})))
        faults, clock = Counter[object](), self.problem.setup.clock
        while field:
            clean = [trial for trial in field if self._family(trial.config) not in self.faulty]
            try:
                return self._final(clean or field, default, stored)
            except _Fault as fault:
                self.disqualify(fault.config, fault.failure)
                faults[family := self._family(fault.config)] += 1
                if fault.failure.facts.get("family"):
                    self.faulty[family] = fault.failure
                chances = chances if clock.left() > 0 else 1
                field = [
                    trial
                    for trial in field
                    if trial.config != fault.config and faults[self._family(trial.config)] < chances
                ]
                self.budget_s *= 0.7
        return None

    def _note_failures(self, trials: Sequence[Trial]) -> None:
        """A family that is right only with NULL or lone work items hides a race or an overrun."""
        self._failing = {self._family(t.config) for t in trials if t.status != "correct"}
        wrong = {self._family(t.config): t for t in trials if t.status == "correctness"}
        self._brittle = {family: show(trial.config) for family, trial in wrong.items()}
        for trial in (trial for trial in trials if trial.status == "correct"):
            family = self._family(trial.config)
            if (
                family in wrong
                and math.prod(self.problem.launch(trial.config).local_size or ()) > 1
            ):
                del wrong[family]
        self.faulty |= {family: Failure(t.status, t.message) for family, t in wrong.items()}

    def _final(self, field: list[Trial], default: Config, stored: Config | None) -> Winner:
        """`field` is in the order tried."""
        by_time = sorted(field, key=lambda trial: trial.time_ms or 0)
        eligible, limit = [t.config for t in by_time], _IN_REACH * (by_time[0].time_ms or 0)
        baseline = default if default in eligible else field[0].config
        leaders = [t.config for t in by_time[:_FINALISTS] if (t.time_ms or 0) <= limit]
        if self.faulty:  # faults are about, so look before timing
            self._examine(leaders[0], baseline)
        ranked, outcome = self._time(leaders, baseline, stored if stored in eligible else None)
        findings, rest = self._examine(outcome.config, baseline), eligible[len(leaders) :]
        ranking = [outcome.config, *(c for c in ranked + rest if c != outcome.config)]
        return Winner(outcome, baseline, findings, ranking)

    def _time(
        self, leaders: list[Config], baseline: Config, stored: Config | None
    ) -> tuple[list[Config], Outcome]:
        rounds, half_ms = timer_for(self.problem), self.budget_s * 500
        for _ in range(_FINALS):
            try:
                ranked = rank(rounds, leaders, half_ms)
                outcome = duel(rounds, ranked[0], baseline, stored, half_ms)
                if 1 < outcome.speedup < _MODEST_GAIN:
                    self.problem.setup.rig.link.stop("run", idle=True)
                    outcome = duel(rounds, ranked[0], baseline, stored, half_ms)
            except Failure as failure:
                last, half_ms = failure, half_ms / 3
                self._blame([*leaders, baseline, *filter(None, [stored])])
            else:
                return ranked, outcome
        raise DeviceError(
            f"{self.problem.planner.spec.where}: the final failed {_FINALS} times, though no config "
            f"fails alone ({last}); run it again when the device is steadier"
        )

    def _blame(self, configs: list[Config]) -> None:
        """One of them failed while they were timed together. To blame is one that does so twice."""
        for config in configs:
            with suppress(Failure):
                timer_for(self.problem)([config], 5)
                continue
            try:
                timer_for(self.problem)([config], 5)
            except Failure as failure:
                raise _Fault(config, failure) from None

    def _examine(self, config: Config, baseline: Config) -> Findings:
        try:
            findings = self.examiner.examine(config, baseline)
        except Failure as failure:
            raise _Fault(config, failure) from None
        seen, family = findings.simulation.seen, self._family(config)
        # Where Oclgrind has only failed us, a family with a fault may still be all that there is.
        spared = seen is Seen.ENOUGH or (seen is Seen.PART and family in self.faulty)
        if not spared and (sibling := self._brittle.get(family) or self._wrong_sibling(config)):
            message = (
                f"it is wrong with another local size ({sibling}), and Oclgrind could not rule out "
                "a race. If it is not meant for that one, say so under params or constraints"
            )
            raise _Fault(config, Failure("correctness", message, family=True))
        return findings

    def _wrong_sibling(self, config: Config) -> str:
        """The search may have tried its family with one local size only."""
        planner, size = self.problem.planner, self.problem.size
        if not (names := planner.spec.locals):
            return ""
        for items in planner.params.get(names[0], _OTHER_GROUPS)[-len(_OTHER_GROUPS) :]:
            rest = {name: config[name] or planner.params.get(name, (1,))[0] for name in names}
            if not planner.broken_rule(size, sibling := config | rest | {names[0]: items}):
                try:
                    self.problem.check(sibling, again=False)
                except Failure as failure:
                    if failure.status == "correctness":
                        return self._brittle.setdefault(self._family(config), show(sibling))
        return ""

    def loan(self, winner: Winner, prober: Prober, journal: Journal) -> Loan | None:
        """The best config that is right at other sizes too."""
        tries, baseline = Counter[object](), winner.baseline
        for config in winner.ranking:
            family = self._family(config)
            if config != winner.ranking[0] and family in self.faulty:
                continue
            if config != baseline and not self._group_is_safe(config):
                continue
            # A family that fails twice most likely fails for its params, not its local size.
            tries[family] += 1
            spent = tries[family] > 2 or (len(tries) > 1 and prober.expired())
            if (spent and config != baseline) or journal.condemned(config, "probe"):
                continue
            journal.launching([config], "probe")
            try:
                if (probed := prober.coverage(config)) is None:
                    return None
                self.examiner.check_for_lending(config)
                return Loan(config, probed, self._examine(config, baseline))
            except (WrongAt, Failure, _Fault):
                continue
            finally:
                journal.landed()
        return None

    def _group_is_safe(self, config: Config) -> bool:
        """At another size, NULL is a local size that nobody has tried. Lend it only if one must."""
        if None not in config.values():
            return True
        return not self.problem.planner.padded and self._family(config) not in self._failing

    def runners_up(self, winner: Winner, count: int = 4) -> tuple[Config, ...]:
        """The best of other families, as another device learns most from those; then any."""
        firsts = {self._family(config): config for config in reversed(winner.ranking)}
        others = sorted(winner.ranking[1:], key=lambda c: firsts[self._family(c)] is not c)
        return tuple(others[:count])
