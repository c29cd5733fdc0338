"""Giving a config the checks of a winner and of a loan, so that it may serve a range."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from autotune.backend.connection import Pool
from autotune.backend.protocol import Open
from autotune.db import find
from autotune.db.format import Coverage, Entry
from autotune.model.failure import Failure, Status
from autotune.model.trial import Config, key_of, show
from autotune.spec.space import default_config
from autotune.tuning.families import Families
from autotune.tuning.job import Job, pose
from autotune.tuning.journal import Journal, journal_path
from autotune.tuning.keep import make_entry, with_checks
from autotune.tuning.loan import lend
from autotune.tuning.ranges.survey import Row, Survey
from autotune.tuning.winner import timer_for
from autotune.verify.final import compare
from autotune.verify.lending import WrongAt
from autotune.verify.setup import Setup

_FINAL_MS = 100.0
_QUICK_S = 0.3
_CHANCES = 2
"""A family that fails so often most likely fails for its params, not its local size."""


class Members:
    def __init__(self, job: Job, setup: Setup, survey: Survey, cleared: tuple[str, ...]) -> None:
        self._job, self._setup, self._survey, self._cleared = job, setup, survey, cleared
        self.stored = self._stored()
        """By the config's key. They cost nothing more."""
        self._faults = Counter[object]()
        self.entries: dict[object, Entry] = {}
        """Of those that have passed, by the config's key. They have no range yet."""
        self.barred: set[object] = set()
        """Configs' keys, and families."""
        self.notes: list[str] = []

    def _stored(self) -> dict[object, Entry]:
        """The loans of these types and compiled numbers that have passed today's checks."""
        planner, size = self._job.planner, self._job.size
        records, names = find.own_records(planner, self._job.roots), planner.spec.compiled_sizes
        sure = (e for e in records.entries if e.probed.reach and records.vouches_for(e))
        same = (e for e in sure if all(e.size.get(n) == size.get(n) for n in planner.spec.types))
        alike = (e for e in same if all(e.size.get(name) == size[name] for name in names))
        usable = (e for e in alike if e.cleared == self._cleared and not e.joules)
        return {key_of(e.lend): e for e in usable if e.lend and planner.admit(e.lend) == e.lend}

    def admit(self, config: Config, others: Sequence[Config]) -> None:
        """It gets an entry, or is barred. `others` are the members so far."""
        family, entry = self._job.planner.family(config), self.stored.get(key_of(config))
        try:
            entry = entry or self._examine(config, self._home(config, others))
        except (Failure, WrongAt) as fault:
            self._faults[family] += _CHANCES if isinstance(fault, Failure) and fault.family else 1
            self.barred |= {family} if family and self._faults[family] >= _CHANCES else set()
            self.notes.append(f"not in the range: {show(config)} {fault}".partition("\n")[0])
        if entry and entry.lend:
            self.entries[key_of(config)] = entry
        else:
            self.barred.add(key_of(config))

    def _home(self, config: Config, others: Sequence[Config]) -> Row:
        """A size that is quick to check, and as large as may be, at which it leads."""

        def merit(row: Row) -> tuple[bool, bool, float]:
            default_ms = row.time_of(default_config(self._setup.planner, row.size))
            quick = row.reference_s + 10 * max(default_ms, row.time_of(config)) / 1e3 < _QUICK_S
            leads = row.time_of(config) <= min(map(row.time_of, others), default=math.inf)
            return quick, leads, row.work if quick else -row.work

        return max((row for row in self._survey.rows if row.time_of(config) < math.inf), key=merit)

    def _examine(self, config: Config, home: Row) -> Entry:
        # Once begun, checks run to their end: a config that has had only some is of no use.
        clock, planner, root = self._job.clock.part(), self._setup.planner, self._job.roots[0]
        job, setup = (
            replace(self._job, size=home.size, clock=clock),
            replace(self._setup, clock=clock),
        )
        default = default_config(planner, home.size)
        wrong = [trial for trial in self._survey.trials if trial.status == Status.WRONG]
        job.begin()
        if not planner.device.is_cpu:  # a context takes a while
            setup.connection.submit(Open(), pool=Pool.FRESH)
        with (
            pose(job, setup, default) as examiner,
            closing(
                Journal(journal_path(planner, home.size, root), job.settings.timeout)
            ) as journal,
        ):
            problem = examiner.problem
            baseline = default if problem.is_right(default) else config
            problem.check(config)
            families = Families(problem, examiner, [*wrong, *home.trials.values()])
            families.probe_meanwhile(journal)
            findings = families.examine(config, baseline)
            outcome = compare(timer_for(problem), config, baseline, _FINAL_MS)
            loan = lend(families, config, baseline, journal)
        entry = make_entry(root, job.planner.spec, home.size, outcome, baseline)
        return with_checks(entry, findings, loan)._replace(cleared=self._cleared)

    def coverage(self, config: Config) -> Coverage:
        """What its probes cover, and the sizes of the range at which it was right."""
        planner, probed = self._setup.planner, self.entries[key_of(config)].probed
        if not probed.reach:
            return probed
        sizes = [row.size for row in self._survey.rows if row.time_of(config) < math.inf]
        values = {n: [*ends, *(int(size[n]) for size in sizes)] for n, ends in probed.reach.items()}
        totals = zip(probed.totals, *(planner.totals(size, config) for size in sizes), strict=True)
        return Coverage({n: (min(v), max(v)) for n, v in values.items()}, tuple(map(max, totals)))
