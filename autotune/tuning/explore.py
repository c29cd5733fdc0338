"""The trials of one job: those of earlier runs, the baseline, and the search."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from autotune.backend.connection import Connection
from autotune.errors import Interrupted
from autotune.model.failure import Failure, Status
from autotune.model.trial import Config, Trial, key_of
from autotune.search import OUT_OF_REACH, Stop
from autotune.spec.parts import Part, whole
from autotune.tuning.evaluator import DeviceEvaluator
from autotune.tuning.journal import Journal, study_name
from autotune.verify.problem import Problem

_CPU_SEARCH_S, _GPU_SEARCH_S = 30.0, 18.0
"""The default length of a search, unless slow launches or builds call for more."""
_MOST_S = 600.0
_SAME_FAILURES = 8
_MAX_BUILDS = 1000
_FOREIGN_LEADERS = 20


@dataclass(frozen=True)
class Settings:
    strategy: Any = "auto"
    """A name, or an Optuna sampler."""
    trials: int | None = None
    seconds: float | None = None
    timeout: float | None = None
    seed: int = 0
    storage: str | None = None
    fresh: bool = False


class Exploration:
    """`on_trial` is told the trials so far, the best time, and the most seconds that may be left."""

    def __init__(
        self,
        problem: Problem,
        connections: Sequence[Connection],
        journal: Journal,
        settings: Settings,
        on_trial: Callable[[Sequence[Trial], float | None, float], None],
    ) -> None:
        self._problem, self._connections, self._journal = problem, connections, journal
        self._settings, self._clock, self._on_trial = settings, problem.setup.clock, on_trial
        self._searching = False
        self._most_trials = self._most_seconds = math.inf
        self._evaluator = DeviceEvaluator(
            connections, problem, journal.launching, self._record, self._must_stop
        )
        self.trials = [trial for trial in journal.trials.values() if self._allows(trial.config)]
        """In the order tried."""
        self.notes: list[str] = []
        self.resumed = len(self.trials)
        self._places = {key_of(trial.config): at for at, trial in enumerate(self.trials)}
        self._spent = len(journal.unfinished & self._places.keys())
        self._foreign: list[Trial] = []
        self._launch_s = self._build_s = 0.0
        for trial in self.trials:
            self._learn(trial)
            self._evaluator.learn(trial)

    def _must_stop(self) -> bool:
        """Whether to give up the trials in flight. The first ones get their time, but no pause."""
        if self._clock.interrupted():
            return True
        if (late := self._clock.left() < 0) and not self._searching:
            self._evaluator.refuse_heat()
        return late and self._searching

    def _allows(self, config: Config) -> bool:
        planner, size = self._problem.planner, self._problem.size
        return planner.admit(config) == config and not planner.broken_rule(size, config)

    def _record(self, trial: Trial) -> None:
        self._places[key_of(trial.config)] = len(self.trials)
        self.trials.append(trial)
        self._spent += 1
        self._journal.add(trial)
        self._learn(trial)
        self._on_trial(self.trials, self.best_ms, self._left())

    @property
    def best_ms(self) -> float | None:
        return self._evaluator.best_ms

    def _left(self) -> float:
        """By the search's limits, or by its pace."""
        elapsed, done = self._evaluator.elapsed(), len(self.trials) - self.resumed
        by_pace = elapsed / done * (self._most_trials - len(self.trials))
        return max(min(self._most_seconds - elapsed, by_pace), 0)

    def _learn(self, trial: Trial) -> None:
        """Deadlines follow the baseline, or else the first correct config."""
        if trial.time_ms and not self._launch_s:
            self._launch_s, self._build_s = trial.time_ms / 1e3, trial.compile_ms / 1e3
            for connection in self._connections:
                connection.expect(self._launch_s, self._build_s)

    def run(
        self,
        parts: Sequence[Part],
        first: Sequence[Config],
        warm_starts: Sequence[Sequence[Config]],
        end: float | None,
        more_to_come: bool = False,
    ) -> Stop:
        """Try `first`, then search until `end` on the monotonic clock. Returns why it stopped.

        With `more_to_come`, the workers are kept, and builds in flight go on for a later search.
        """
        try:
            # One at a time, so that a config which takes the machine down is known.
            for config in (*first, *self._journal.suspects()):
                if self._clock.interrupted() and self.trials:
                    raise Interrupted
                if key_of(config) not in self._places and self._allows(config):
                    self._try_alone(config)
            self._searching = True
            stopped = self._search(parts, warm_starts, end)
            if more_to_come and not self._must_stop():
                self._evaluator.wind_down()
            return stopped
        except Interrupted:
            return Stop.INTERRUPTED
        finally:
            self._evaluator.abandon()
            self._journal.landed()

    def try_all(self, configs: Sequence[Config]) -> None:
        """One that is built goes first and alone, so that the others have a deadline and an anchor."""
        builds = self._connections[0].builds
        built = [config for config in configs if self._problem.task(config).build in builds]
        try:
            for config in (*built[:1], *(c for c in self._journal.suspects() if c in configs)):
                if key_of(config) not in self._places:
                    self._try_alone(config)
            self._evaluator.submit([c for c in configs if key_of(c) not in self._places])
            while self._evaluator.collect():
                pass
            self._spent = 0  # a limit on trials is for the search
        finally:
            self._evaluator.abandon()
            self._journal.landed()

    def _try_alone(self, config: Config) -> None:
        if self._journal.condemned(config):
            self._record(Trial(config, Status.CRASH, message="the run died twice while this ran"))
        else:
            self._evaluator.submit([config])
            self._evaluator.collect()

    def _seconds(self, end: float | None) -> float | None:
        """The limit on the evaluator's clock."""
        connection, settings = self._connections[0], self._settings
        if end is not None:
            # The final launches the baseline three times at least, unless that is far behind.
            return self._evaluator.elapsed() + end - time.monotonic() - self._launch_s
        if settings.trials or settings.strategy == "exhaustive":
            return None
        needed = min(max(50 * self._launch_s, 40 * self._build_s / connection.builders), _MOST_S)
        return max(_CPU_SEARCH_S if connection.device.is_cpu else _GPU_SEARCH_S, needed)

    def _search(
        self, parts: Sequence[Part], warm_starts: Sequence[Sequence[Config]], end: float | None
    ) -> Stop:
        from autotune.search.study import Budget, Search
        from autotune.search.together import Together

        problem, connection, settings = self._problem, self._connections[0], self._settings
        left = settings.trials and max(0, settings.trials - self._spent)
        budget = Budget(settings.strategy, left, self._seconds(end), settings.seed)
        self._most_seconds = budget.seconds or math.inf
        self._most_trials = min(
            sum(len(part.space.rows) for part in parts), settings.trials or 1e99
        )
        known: Any = {"earlier": list(self.trials), "warm_starts": warm_starts}
        known["cancelled"] = self._clock.interrupted
        if parts[1:] and self._launch_s:
            together = Together(parts, self._evaluator, budget, **known)
            with suppress(Interrupted):
                list(together.run())
            return self._in_time(together.stopped)
        # With no correct config, a failure cannot be put down to one part.
        space = (
            whole(problem.planner, problem.size, settings.seed) if parts[1:] else parts[0]
        ).space
        builds = space.one_per_build(_MAX_BUILDS)
        inherited = builds if len(connection.builds) > self._spent else []  # from an earlier size
        built = [config for config in inherited if problem.task(config).build in connection.builds]
        shared = {"storage": settings.storage, "name": study_name(problem.planner, problem.size)}
        search = Search(space, self._evaluator, budget, built=built, **known | shared)
        with closing(search.run()) as steps, suppress(Interrupted):
            for _ in steps:
                if not self._launch_s and self._all_fail_alike(len(builds)):
                    return Stop.SAME_FAILURES
        timed = (trial for trial in search.others() if trial.time_ms)
        self._foreign = sorted(timed, key=lambda trial: trial.time_ms or 0)[:_FOREIGN_LEADERS]
        self.notes += [OUT_OF_REACH] * search.out_of_reach
        return self._in_time(search.stopped)

    def _in_time(self, stopped: Stop) -> Stop:
        late = stopped is Stop.INTERRUPTED and not self._clock.interrupted()
        return Stop.TIME_LIMIT if late else stopped

    def _all_fail_alike(self, builds: int) -> bool:
        """It takes several builds, or one bad value of a param would end the run."""
        failed = [trial for trial in self.trials if trial.status != Status.REFUSED]
        if len(failed) < _SAME_FAILURES or len({trial.status for trial in failed}) > 1:
            return False
        planner, size = self._problem.planner, self._problem.size
        return len({planner.options(size, t.config) for t in failed}) >= min(builds, _SAME_FAILURES)

    def entrants(self) -> list[Trial]:
        """For the final: our trials, and the best of other machines on a shared study."""
        foreign = (trial for trial in self._foreign if key_of(trial.config) not in self._places)
        return self.trials + [trial for trial in foreign if self._allows(trial.config)]

    def disqualify(self, config: Config, failure: Failure) -> None:
        self._journal.add(trial := Trial.failed(config, failure))
        if (place := self._places.get(key_of(config))) is not None:
            self.trials[place] = trial

    def listed(self) -> tuple[list[Trial], int]:
        """No more trials than were asked for, leaving out the oldest; and how many are resumed."""
        limit = self._settings.trials or len(self.trials)
        surplus = min(max(0, len(self.trials) - limit), self.resumed)
        return self.trials[surplus : surplus + limit], self.resumed - surplus
