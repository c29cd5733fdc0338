"""The trials of a range, size by size. Each is checked against the reference, as any trial is."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter

import numpy as np

from autotune.clock import Clock
from autotune.db import find
from autotune.errors import SpecError
from autotune.model.failure import Status
from autotune.model.trial import Config, Size, Trial, key_of, show
from autotune.spec.space import default_config
from autotune.tuning.explore import Exploration
from autotune.tuning.job import Job, parts_of
from autotune.tuning.journal import Journal, journal_path
from autotune.tuning.ranges.cost import Doubles
from autotune.tuning.ranges.spread import elements, gap, work_at
from autotune.verify.child import Unusual
from autotune.verify.functions import TooSlowError
from autotune.verify.problem import Problem, make_problem
from autotune.verify.sample import Data
from autotune.verify.setup import Setup

_AHEAD = 3
_CHEAP_MS, _IN_REACH = 30.0, 2.0
"""A config is timed wherever it is expected to be this quick, or this near the best."""
_OF_OVERHEAD, _LAUNCH_MS = 0.1, 0.01
_ELEMENT_S = 2e-8
"""About the least that it takes to draw an element and its reference."""
_SETUP = 3.0
"""The reference, and moving its arrays to a worker and the device, in times of the reference."""
_LAUNCHES = 6
"""About what a trial of a slow config takes."""
_LEADERS, _WARM_STARTS = 2, 5


@dataclass
class Row:
    size: Size
    work: float
    reference_s: float = 0.0
    trials: dict[object, Trial] = field(default_factory=dict)
    searched: bool = False

    def time_of(self, config: Config) -> float:
        trial = self.trials.get(key_of(config))
        return (trial and trial.time_ms) or math.inf


class Survey:
    def __init__(self, job: Job, setup: Setup, default: Config, overhead_ms: float) -> None:
        # No caller sees a difference that is lost in the cost of launching, even of many in a row.
        self._launch_ms = min(_OF_OVERHEAD * overhead_ms, _LAUNCH_MS)
        self._job, self._setup, self._planner = job, setup, setup.planner
        self._rows: dict[object, Row] = {}
        self._refused: set[object] = set()
        self.known = [default]
        """The configs that count as leaders with no search."""
        self.obstacle = ""
        """Why the first size that could not be tried could not."""

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    @property
    def trials(self) -> list[Trial]:
        return [trial for row in self._rows.values() for trial in row.trials.values()]

    def row(self, size: Size) -> Row:
        return self._rows.setdefault(key_of(size), Row(size, work_at(self._planner, size)))

    def times(self, configs: Sequence[Config]) -> Doubles:
        times = [[row.time_of(config) for config in configs] for row in self.rows]
        return np.asarray(np.array(times) + self._launch_ms)

    def failed(self) -> set[object]:
        """The configs that went wrong at some size. To be too slow for one is no fault."""
        fine = Status.CORRECT, Status.TIMEOUT
        return {key_of(trial.config) for trial in self.trials if trial.status not in fine}

    def unsteady(self) -> list[tuple[Row, Trial]]:
        """Each config that is right at some size and fails at another, at the smallest such."""
        right, failed = {key_of(t.config) for t in self.trials if t.time_ms}, self.failed()
        rows = sorted(self.rows, key=lambda row: -row.work)
        found = {
            key: (row, trial)
            for row in rows
            for key, trial in row.trials.items()
            if key in right and key in failed and trial.status in (Status.WRONG, Status.CRASH)
        }
        return list(found.values())

    def sound(self, configs: Iterable[Config], barred: Set[object] = frozenset()) -> list[Config]:
        """Those that have not failed, and are not `barred` by their key or their family.

        A family of which two are unsteady is out too: that is most likely for its params.
        """
        family = self._planner.family
        counts = Counter(family(trial.config) for _, trial in self.unsteady())
        out = {*barred, *self.failed(), *(f for f, count in counts.items() if f and count > 1)}
        return [config for config in configs if not {key_of(config), family(config)} & out]

    def leaders(self, barred: set[object]) -> list[Config]:
        """Of each search, the best of a few families. `barred` has configs' keys, and families."""
        planner, found = self._planner, {key_of(config): config for config in self.known}
        rows = [row for row in self._rows.values() if row.searched]
        tried = (trial.config for row in rows for trial in row.trials.values())
        usable = {*map(key_of, self.sound([*self.known, *tried], barred))}
        for row in rows:
            families: dict[object, Config] = {}
            timed = (trial.config for trial in row.trials.values() if trial.time_ms)
            for config in sorted(timed, key=row.time_of):
                # At another size, NULL is a local size that nobody has tried.
                null = None in config.values() and planner.padded
                if key_of(config) in usable and not null:
                    families.setdefault(planner.family(config), config)
            found |= {key_of(config): config for config in list(families.values())[:_LEADERS]}
        return [config for key, config in found.items() if key in usable]

    def _forecasts(self, size: Size, configs: Sequence[Config]) -> tuple[list[float], float]:
        """Each config's milliseconds and the seconds to set up, from the nearest sizes."""
        work, near = (
            work_at(self._planner, size),
            sorted(self.rows, key=lambda row: gap(size, row.size)),
        )

        def scaled(values: Iterable[tuple[float, Row]]) -> float:
            known = [
                (value * work / row.work, row.work) for value, row in values if 0 < value < math.inf
            ]
            # A small size's time is mostly overhead, which does not grow.
            largest = max(known, key=itemgetter(1), default=(0.0, 0.0))
            return min(value for value, _ in (*known[:3], largest))

        times = [scaled((row.time_of(config), row) for row in near) for config in configs]
        reference_s = scaled((row.reference_s, row) for row in near)
        return times, _SETUP * max(reference_s, _ELEMENT_S * elements(self._planner, size))

    def search_seconds(self, size: Size, leaders: Sequence[Config], trials: int) -> float:
        """About what so many trials would take there, each as fast as the best leader.

        Setting up counts thrice, as a smaller size would show as much.
        """
        with suppress(SpecError):
            times, setup_s = self._forecasts(size, leaders)
            return 3 * setup_s + trials * _LAUNCHES * min(filter(None, times), default=0) / 1e3
        return math.inf

    def timing_seconds(self, size: Size, configs: Sequence[Config]) -> float:
        """Infinite if there is nothing to time."""
        with suppress(SpecError):
            if worth := self._worth_timing(size, configs):
                times, setup_s = self._forecasts(size, worth)
                return setup_s + _LAUNCHES * sum(times) / 1e3
        return math.inf

    def _worth_timing(self, size: Size, configs: Sequence[Config]) -> list[Config]:
        """The most promising first."""
        configs = list({key_of(config): config for config in configs}.values())
        valid = [config for config in configs if not self._planner.broken_rule(size, config)]
        times = self._forecasts(size, valid)[0]
        limit = max(_CHEAP_MS, _IN_REACH * min(filter(None, times), default=0))
        known = self._rows[key].trials if (key := key_of(size)) in self._rows else {}
        order = sorted(range(len(valid)), key=lambda at: times[at] or math.inf)
        return [valid[at] for at in order if times[at] <= limit and key_of(valid[at]) not in known]

    def _problem(self, size: Size, clock: Clock) -> Problem | None:
        try:
            default, expired = default_config(self._planner, size), clock.allow(2.0)
            data = Data(self._job.settings.seed, Unusual.SIZE if self._is_small(size) else None)
            return make_problem(self._setup, size, default, data, expired, resident=True)
        except TooSlowError:
            return None
        except SpecError as error:
            self.obstacle = self.obstacle or f"at {show(size)}, {error}"
            self._refused.add(key_of(size))
            return None

    def _is_small(self, size: Size) -> bool:
        """A reference that needs much memory for such a size was not written for it."""
        return sum(self._planner.totals(size, default_config(self._planner, size))) < 1 << 24

    @contextmanager
    def _exploring(self, problem: Problem, step: str) -> Iterator[Exploration]:
        job, new = self._job, key_of(problem.size) not in self._rows
        row, path = self.row(problem.size), journal_path(self._planner, problem.size, job.roots[0])
        row.reference_s = problem.seconds
        job.begin()  # the deadlines of the last size are no guide
        with closing(problem), closing(Journal(path, job.settings.timeout)) as journal:
            if job.settings.fresh and new:
                journal.forget()
            earlier, tell = self.trials, partial(job.tell, step)
            search = Exploration(
                problem,
                job.connections,
                journal,
                job.settings,
                lambda trials, *_: tell([*earlier, *trials], None, 0),
            )
            try:
                yield search
            finally:
                row.trials |= {key_of(trial.config): trial for trial in search.trials}
            journal.end()

    def search(self, size: Size, leaders: Sequence[Config], end: float) -> None:
        """Until `end` on the monotonic clock, from the best of the leaders there."""
        job, planner = self._job, self._planner
        if not (problem := self._problem(size, job.clock)):
            return
        with self._exploring(problem, f"searching at {show(size)}") as search:
            # To wait for a leader's build here would leave the other builders idle.
            worth, builds = self._worth_timing(size, leaders), job.connections[0].builds
            new = [config for config in worth if problem.task(config).build not in builds]
            search.try_all([config for config in worth if config not in new])
            best = sorted((t for t in search.trials if t.time_ms), key=lambda t: t.time_ms or 0)
            starts = [[trial.config for trial in best[:_WARM_STARTS]]] * bool(best)
            starts += [[config] for config in new[:_WARM_STARTS]]
            starts += find.warm_starts(planner, size, job.roots)[:2]
            parts = parts_of(planner, size, problem.config, job.settings)
            first = [] if best else new[:1] or [problem.config]
            search.run(parts, first, starts, end, more_to_come=True)
            self.row(size).searched = True

    def time(
        self,
        sizes: Sequence[Size],
        configs: Sequence[Config],
        clock: Clock,
        may_go_on: Callable[[], bool] = lambda: True,
    ) -> None:
        """At as many of the sizes as there is time for. The slow ones get half of it."""
        fair_s, for_slow_s = clock.left() / max(len(sizes), 1), clock.left() / 2
        first = self._job.connections[0]
        ahead = _AHEAD * bool(first.remote or not first.device.is_cpu)  # our cores are free
        waiting = deque[Future[Problem | None]]()

        def time_next() -> None:
            if (problem := waiting.popleft().result()) and not clock.interrupted():
                with self._exploring(problem, "timing the leaders at other sizes") as search:
                    search.try_all(self._worth_timing(problem.size, configs))

        with ThreadPoolExecutor(ahead or 1) as pool:
            for size in (size for size in sizes if key_of(size) not in self._refused):
                if clock.left() <= 0 or clock.interrupted() or not may_go_on():
                    break
                seconds = self.timing_seconds(size, configs)
                if fair_s < seconds < for_slow_s / 3:
                    for_slow_s, seconds = for_slow_s - seconds, 0
                if seconds <= fair_s and seconds < math.inf:
                    waiting.append(pool.submit(self._problem, size, clock))
                if len(waiting) > ahead:
                    time_next()
            while waiting:
                time_next()
