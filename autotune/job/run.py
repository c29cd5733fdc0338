"""One job: a spec at one size, on one or several identical devices, from baseline to database."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from autotune.db import find, merge
from autotune.db.format import Sheet
from autotune.errors import DatabaseError
from autotune.job.crown import Crowning
from autotune.job.entry import make_entry
from autotune.job.journal import Journal, journal_path, study_name
from autotune.job.lint import lint, with_required_group
from autotune.job.problem import Problem, check_room
from autotune.job.result import Result, Timed
from autotune.job.vet import Sanitizer
from autotune.opencl.failure import Failure
from autotune.spec.plan import Planner
from autotune.spec.space import make_space
from autotune.trial import Config, Size, Trial, key_of
from autotune.worker.evaluator import DeviceEvaluator, failed_trial
from autotune.worker.rig import Deadlines, Interrupted, Rig

SEARCH_S = {"cpu": 35.0, "gpu": 18.0}
"""The default length of a search, unless slow launches or builds call for more."""
_MAX_DEFAULT_S = 600.0
_FINAL_S = 3.0
_SAME_FAILURES = 8
_MAX_BUILDS = 1000


@dataclass(frozen=True)
class Settings:
    strategy: str = "auto"
    trials: int | None = None
    seconds: float | None = None
    timeout: float | None = None
    seed: int = 0
    storage: str | None = None
    fresh: bool = False


Progress = Callable[[str, Sequence[Trial], float | None], None]
"""Told the step that a job is at, its trials so far, and the best time."""


class Job:
    def __init__(
        self,
        planner: Planner,
        size: Size,
        rigs: Sequence[Rig],
        roots: Sequence[Path],
        settings: Settings,
        progress: Progress,
    ) -> None:
        for rig in rigs:
            rig.hints = planner.spec.hints
            rig.deadlines = Deadlines(settings.timeout or Deadlines().launch)
        planner.check_size(size)
        planner = with_required_group(rigs[0], planner, size)
        self.planner, self.size, self.rigs, self.roots, self.settings = (
            planner,
            size,
            rigs,
            roots,
            settings,
        )
        self.rig, self._progress = rigs[0], progress
        self.interrupted = False
        self._began = time.perf_counter()
        self._trials: dict[object, Trial] = {}
        self._order: list[Trial] = []
        self._best_ms: float | None = None
        self._notes: list[str] = []
        self._foreign: list[Trial] = []
        self._baseline = planner.default(size)
        check_room(planner, size, self._baseline)
        self._space = make_space(planner, size, settings.seed)
        self._builds = self._space.one_per_build(_MAX_BUILDS)
        self._entry = next(
            (e for e in find.own_entries(planner, roots[:1]) if e.size == size), None
        )
        best = next(find.candidates(planner, size, roots))
        self._stored = best.config if best.match == "exact" else None

    def _tell(self, step: str) -> None:
        self._progress(step, self._order, self._best_ms)

    def _valid(self, config: Config) -> bool:
        return self.planner.admit(config) == config and not self.planner.broken_rule(
            self.size, config
        )

    def _record(self, trial: Trial, journal: Journal | None) -> None:
        self._trials[key_of(trial.config)] = trial
        self._order.append(trial)
        if trial.time_ms:
            self._best_ms = min(self._best_ms or trial.time_ms, trial.time_ms)
        if journal:
            journal.add(trial)
            self._tell("searching")

    def run(self, sanitizer: Sanitizer) -> Result:
        planner, size, rig, settings = self.planner, self.size, self.rig, self.settings
        self._tell("computing the reference")
        if not planner.spec.reference:
            self._notes.append(
                "there is no reference: configs were checked against the default config"
            )
        lint(rig, planner, size, self._baseline)
        self._warm_up()
        make = partial(Problem, rig, planner, size, self._baseline)
        problem = make(settings.seed, "device")
        fresh = cache(partial(make, settings.seed + 1000, "host"))
        journal = Journal(journal_path(planner, size, self.roots[0]), settings.timeout)
        with closing(journal), ThreadPoolExecutor(1) as background:
            if settings.fresh or (journal.ended and not self._entry):
                journal.forget()
            for trial in journal.trials.values():
                if self._valid(trial.config):
                    self._record(trial, None)
            resumed = len(self._order)
            if rig.link.remote or not rig.is_cpu:
                fresh = background.submit(fresh).result  # type: ignore[assignment]
            stopped = self._search(problem, journal)
            result = Result(
                planner.spec.name, planner.device, size, [], resumed, stopped, notes=self._notes
            )
            crowning = Crowning(
                rig, problem, fresh, sanitizer, partial(self._disqualify, journal), self._final_s()
            )
            result = self._conclude(result, crowning, journal)
            if not self.interrupted and not result.error:
                journal.end()
            for each in self.rigs:
                each.link.drop(problem.item.key)
        return self._with_trials(result)

    def _with_trials(self, result: Result) -> Result:
        trials = [self._trials[key_of(trial.config)] for trial in self._order]
        surplus = min(max(0, len(trials) - (self.settings.trials or len(trials))), result.resumed)
        listed = trials[surplus:][: self.settings.trials]
        return replace(
            result,
            trials=listed,
            resumed=result.resumed - surplus,
            seconds=time.perf_counter() - self._began,
        )

    def _warm_up(self) -> None:
        """Build the baseline and open the builders' contexts while the reference is computed."""
        spec = self.planner.spec
        launch = self.planner.launch(self.size, self._baseline)
        self._first_build = self.rig.request(
            "build", task=self.rig.task(spec.source, spec.kernel, launch)
        )
        if not self.rig.is_cpu:
            self.rig.request("open", "fresh")
        for rig in self.rigs:
            if not rig.is_cpu and not rig.built:
                for _ in range(min(rig.builders, len(self._builds))):
                    rig.request("open", "build")

    def _built(self, evaluator: DeviceEvaluator) -> list[Config]:
        """A config of each build that an earlier size has paid for."""
        built = self.rig.built
        if len(built) <= len(self._order):
            return []
        return [c for c in self._builds if evaluator.subject.task(self.rig, c).build in built]

    def _final_s(self) -> float:
        return 0.5 if self.interrupted else min(_FINAL_S, 0.1 * (self.settings.seconds or 1e9))

    def _search(self, problem: Problem, journal: Journal) -> str:
        evaluator = DeviceEvaluator(
            self.rigs, problem, journal.launching, partial(self._record, journal=journal)
        )
        for trial in self._order:
            evaluator.learn(trial)
        try:
            counted = sum(key in self._trials for key in journal.unfinished) - len(self._order)
            self._first_trials(evaluator, journal)
            return self._explore(evaluator, counted + len(self._order))
        except Interrupted:
            self.interrupted = True
            return "interrupted"
        finally:
            evaluator.abandon()
            journal.landed()
            self.rig.stop.clear()

    def _first_trials(self, evaluator: DeviceEvaluator, journal: Journal) -> None:
        """Singly: the baseline, the stored best, and what a dead run had in flight."""
        for config in (self._baseline, self._stored, *journal.suspects()):
            if config is not None and key_of(config) not in self._trials and self._valid(config):
                if journal.condemned(config):
                    self._record(
                        Trial(
                            config, "runtime", message="the run died twice while this was launched"
                        ),
                        journal,
                    )
                else:
                    evaluator.submit([config])
                    evaluator.collect()
            self._adapt_deadlines()

    def _yardstick(self) -> tuple[float, float]:
        """Seconds for a launch and for a build of the baseline, or else the first correct config."""
        first = next((trial for trial in self._order if trial.time_ms), None)
        if not first or not first.time_ms:
            return 0.0, 0.0
        built = self._first_build.done() and not self._first_build.exception()
        return first.time_ms / 1e3, max(
            first.compile_ms, self._first_build.result()[0]["compile_ms"] if built else 0
        ) / 1e3

    def _adapt_deadlines(self) -> None:
        launch_s, build_s = self._yardstick()
        for rig in self.rigs if launch_s else ():
            rig.deadlines = Deadlines(self.settings.timeout or 1 + 20 * launch_s, 30 + 20 * build_s)

    def _explore(self, evaluator: DeviceEvaluator, spent: int) -> str:
        from autotune.search.study import Budget, Search

        settings, (launch_s, build_s) = self.settings, self._yardstick()
        seconds = None
        if settings.seconds:
            setup = time.perf_counter() - self._began - evaluator.elapsed()
            seconds = settings.seconds - setup - min(0.35 * settings.seconds, 4 * _FINAL_S)
        elif not settings.trials and settings.strategy != "exhaustive":
            needed = max(100 * launch_s, 40 * build_s / self.rig.builders)
            seconds = max(
                SEARCH_S["cpu" if self.rig.is_cpu else "gpu"], min(needed, _MAX_DEFAULT_S)
            )
        trials = settings.trials and max(0, settings.trials - spent)
        search = Search(
            self._space,
            evaluator,
            Budget(settings.strategy, trials, seconds, settings.seed),
            earlier=list(self._order),
            hints=find.hints(self.planner, self.size, self.roots),
            built=self._built(evaluator),
            storage=settings.storage,
            name=study_name(self.planner, self.size),
        )
        enough = min(len(self._builds), _SAME_FAILURES)
        with closing(search.run()) as steps:  # type: ignore[type-var]
            for _ in steps:
                if self.rig.stop.is_set():
                    raise Interrupted
                if not launch_s:
                    self._adapt_deadlines()
                    launch_s = self._yardstick()[0]
                    if not launch_s and self._all_fail_alike(enough):
                        return "the first configs all failed the same way"
        self._foreign = [trial for trial in search.others() if trial.time_ms]
        return search.stopped

    def _all_fail_alike(self, builds: int) -> bool:
        failed = [trial for trial in self._order if trial.status != "constraints"]
        options = {self.planner.options(self.size, trial.config) for trial in failed}
        return (
            len(failed) >= _SAME_FAILURES
            and len(options) >= builds
            and len({t.status for t in failed}) == 1
        )

    def _disqualify(self, journal: Journal, config: Config, failure: Failure) -> None:
        self._trials[key_of(config)] = trial = failed_trial(config, failure)
        journal.add(trial)

    def _conclude(self, result: Result, crowning: Crowning, journal: Journal) -> Result:
        self._tell("final")
        foreign = sorted(self._foreign, key=lambda trial: trial.time_ms or 0)[:20]
        entrants = [
            *self._trials.values(),
            *(t for t in foreign if key_of(t.config) not in self._trials and self._valid(t.config)),
        ]
        if not (found := crowning.winner(entrants, self._baseline, self._stored)):
            return result
        outcome, against = found
        if against != self._baseline:
            self._notes.append(
                "the default config failed, so the baseline is the first correct one"
            )
        self._tell("trying other sizes")
        lend = crowning.lendable(against, journal)
        self.rig.link.drop(crowning.fresh().item.key)
        gbs, gflops = self.planner.rates(self.size, outcome.config, outcome.time_ms)
        result = replace(
            result,
            best=Timed(outcome.config, outcome.time_ms),
            baseline=Timed(against, outcome.baseline_ms),
            speedup=outcome.speedup,
            interval=(outcome.ratio.low, outcome.ratio.high),
            gbs=gbs,
            gflops=gflops,
            sanitizer=crowning.verdict,
            lend=lend,
        )
        with suppress(Failure):
            task, count = (
                crowning.problem.task(self.rig, outcome.config),
                9 if outcome.time_ms < 20 else 1,
            )
            reply = self.rig.call("overhead", problem=crowning.problem.item, task=task, count=count)
            result = replace(
                result, overhead_ms=float(reply["overhead_ms"]), timer=str(reply["timer"])
            )
        entry = make_entry(
            self.planner.spec, self.size, outcome, against, lend, crowning.runners_up()
        )
        try:
            sheet = Sheet(self.planner.spec.name, self.planner.device, (entry,))
            return replace(result, file=merge.save(self.roots[0], sheet, self._entry))
        except DatabaseError as problem:
            return replace(result, error=str(problem))
