"""What is known against each family: the configs that differ only in their local size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from autotune.model.failure import Failure, Status
from autotune.model.trial import Config, Trial, show
from autotune.tuning.journal import Journal
from autotune.verify.examiner import Examiner, Findings
from autotune.verify.lending import WrongAt
from autotune.verify.problem import Problem
from autotune.verify.sanitizer import Seen

_OTHER_GROUPS = (8, 64, 256)


class Families:
    def __init__(self, problem: Problem, examiner: Examiner, trials: Sequence[Trial]) -> None:
        self.problem, self.examiner, self.of = problem, examiner, problem.planner.family
        self.failing = {self.of(t.config) for t in trials if t.status != Status.CORRECT}
        """Those that failed in any way."""
        self._brittle = {
            self.of(t.config): show(t.config) for t in trials if t.status == Status.WRONG
        }
        """Those that gave a wrong result with some local size, and which."""
        self.faulty = set(self._brittle)
        """Those with a fault in their code. They are considered only when no other is left."""
        # To be right only with NULL or lone work items is to hide a race or an overrun.
        for trial in (trial for trial in trials if trial.status == Status.CORRECT):
            if self.of(trial.config) in self.faulty and any(
                math.prod(group or ()) > 1 for group in problem.plan(trial.config).local_sizes
            ):
                self.faulty.remove(self.of(trial.config))

    def probe_meanwhile(self, journal: Journal) -> None:
        """While Oclgrind runs. The first config to be examined is most often the one that is lent."""

        def probe(config: Config) -> None:
            if not (self.faulty or None in config.values() or journal.condemned(config, "probe")):
                with journal.probing(config), suppress(WrongAt):
                    self.examiner.prober.coverage(config)

        planner = self.problem.planner
        if not (planner.device.is_cpu or planner.spec.recorded):  # Oclgrind needs a CPU's cores
            self.examiner.meanwhile = probe

    def examine(self, config: Config, baseline: Config) -> Findings:
        """Raises `Failure` unless the config may be stored."""
        family = self.of(config)
        try:
            findings = self.examiner.examine(config, baseline)
            seen = findings.simulation.seen
            # Where Oclgrind has only failed us, a family with a fault may still be all there is.
            if seen is Seen.ENOUGH or (seen is Seen.PART and family in self.faulty):
                return findings
            if not (sibling := self._brittle.get(family) or self._wrong_sibling(config)):
                return findings
            message = (
                f"it is wrong with another local size ({sibling}), and Oclgrind could not rule out "
                "a race. If it is not meant for that one, say so under params or constraints"
            )
            raise Failure(Status.WRONG, message, family=True)
        except Failure as failure:
            self.faulty |= {family} if failure.family else set()
            raise

    def _wrong_sibling(self, config: Config) -> str:
        """The search may have tried its family with one local size only."""
        for sibling in self._siblings(config):
            if not self.problem.planner.broken_rule(self.problem.size, sibling):
                try:
                    self.problem.check(sibling, again=False)
                except Failure as failure:
                    if failure.status == Status.WRONG:
                        return self._brittle.setdefault(self.of(config), show(sibling))
        return ""

    def _siblings(self, config: Config) -> Iterator[Config]:
        params = self.problem.planner.params
        for names in self.problem.planner.groups:
            rest = config | {name: config[name] or params.get(name, (1,))[0] for name in names}
            for items in params.get(names[0], _OTHER_GROUPS)[-len(_OTHER_GROUPS) :]:
                yield rest | {names[0]: items}
