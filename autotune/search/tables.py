"""A study's trials in Optuna's own tables, read and written a batch at a time.

Optuna's calls spend a transaction on every param, some 40 ms a trial, where a GPU needs 3 ms. They
also cannot test a config and take it in one step, which is what keeps workers from repeating.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, get_args

import numpy as np
import sqlalchemy as sql
from optuna.distributions import distribution_to_json

from autotune.search.sampler import distributions
from autotune.spec.space import Rows, Space
from autotune.trial import Config, Status, Trial

_CONFIG, _OUTCOME, _WORKER = "config", "outcome", "autotune:worker:"


@dataclass(frozen=True)
class Stored:
    id: int
    row: Rows
    running: bool
    outcome: Trial | None
    died: bool
    """It was failed for want of a heartbeat, not finished or handed back by its worker."""


class Tables:
    def __init__(self, engine: sql.Engine, name: str, space: Space) -> None:
        self._engine, self._space = engine, space
        self._distributions = [distribution_to_json(d) for d in distributions(space).values()]
        schema = sql.MetaData()
        schema.reflect(engine, only=lambda table, _: table.startswith(("stud", "trial")))
        self._tables = schema.tables
        studies, trials = self._tables["studies"], self._tables["trials"]
        with engine.connect() as link:
            named = sql.select(studies.c.study_id).where(studies.c.study_name == name)
            self._study: int = link.execute(named).scalar_one()
        self._lock = studies.update().where(studies.c.study_id == self._study)
        self._lock = self._lock.values(study_name=name)

        source: sql.FromClause = trials
        texts = []
        for key in (_CONFIG, _OUTCOME):
            attrs = self._tables["trial_user_attributes"].alias()
            match = (attrs.c.trial_id == trials.c.trial_id) & (attrs.c.key == key)
            source = source.outerjoin(attrs, match)
            texts.append(attrs.c.value_json)
        self._read = (
            sql.select(trials.c.trial_id, trials.c.number, trials.c.state, *texts)
            .select_from(source)
            .where(trials.c.study_id == self._study)
            .where(
                (trials.c.trial_id > sql.bindparam("after"))
                | trials.c.trial_id.in_(sql.bindparam("watched", expanding=True))
            )
            .order_by(trials.c.trial_id)
        )
        self._last_id, self._count = -1, 0

    @contextmanager
    def locked(self) -> Iterator[sql.Connection]:
        """A transaction that holds the study's row, as Optuna does to number a trial."""
        position = self._last_id, self._count
        try:
            with self._engine.begin() as link:
                link.execute(self._lock)
                yield link
        except BaseException:
            self._last_id, self._count = position
            raise

    def enrol(self) -> int:
        """Count this worker in, and return how many came before it."""
        attrs = self._tables["study_system_attributes"]
        workers = (attrs.c.study_id == self._study) & attrs.c.key.startswith(_WORKER)
        with self.locked() as link:
            rank = link.execute(sql.select(sql.func.count()).where(workers)).scalar_one()
            entry = {"study_id": self._study, "key": f"{_WORKER}{rank}", "value_json": "true"}
            link.execute(attrs.insert(), entry)
        return rank

    def read(self, link: sql.Connection, watched: Collection[int]) -> list[Stored]:
        """The trials added since the last read, and the watched ones."""
        found = []
        rows = link.execute(self._read, {"after": self._last_id, "watched": list(watched)})
        for trial_id, number, state, config_text, outcome_text in rows:
            self._last_id, self._count = max(self._last_id, trial_id), max(self._count, number + 1)
            if (row := self._row(config_text)) is not None:
                running = state == "RUNNING"
                outcome = _outcome(self._space.config(row), outcome_text)
                died = not running and outcome_text is None
                found.append(Stored(trial_id, row, running, outcome, died))
        return found

    def _row(self, text: str | None) -> Rows | None:
        """Trials that other programs put in the study are passed over."""
        try:
            row = self._space.row(json.loads(text or ""))
        except (TypeError, ValueError):
            return None
        return None if row is None else np.array(row, np.uint16)

    def start(self, link: sql.Connection, configs: Sequence[Config]) -> list[int]:
        """Add running trials, after a `read` in the same transaction, and return their ids."""
        if not configs:
            return []
        trials = self._tables["trials"]
        common = {"study_id": self._study, "state": "RUNNING", "datetime_start": _now()}
        numbers = range(self._count, self._count + len(configs))
        self._insert(link, "trials", [{"number": number, **common} for number in numbers])
        added = (trials.c.study_id == self._study) & (trials.c.trial_id > self._last_id)
        ids = sorted(link.scalars(sql.select(trials.c.trial_id).where(added)))
        self._last_id, self._count = ids[-1], numbers.stop
        params = [
            {"trial_id": id_, "param_name": name, "param_value": index, "distribution_json": text}
            for id_, config in zip(ids, configs, strict=True)
            for name, index, text in zip(
                self._space.names, self._space.row(config) or (), self._distributions, strict=True
            )
        ]
        self._insert(link, "trial_params", params)
        self._annotate(link, _CONFIG, dict(zip(ids, configs, strict=True)))
        beat = self._tables["trial_heartbeats"].insert().values(heartbeat=sql.func.now())
        link.execute(beat, [{"trial_id": id_} for id_ in ids])
        return ids

    def finish(self, link: sql.Connection, outcomes: Mapping[int, Trial | None]) -> None:
        """End running trials. None hands one back untried."""
        if not outcomes:
            return
        trials = self._tables["trials"]
        times = {i: t.time_ms for i, t in outcomes.items() if t and t.status == "correct"}
        common = {"datetime_complete": _now()}
        link.execute(
            trials.update().where(trials.c.trial_id == sql.bindparam("id")),
            [{"id": i, "state": "COMPLETE" if i in times else "FAIL", **common} for i in outcomes],
        )
        finite = {"objective": 0, "value_type": "FINITE"}
        values = [{"trial_id": id_, "value": time_ms, **finite} for id_, time_ms in times.items()]
        self._insert(link, "trial_values", values)
        fields = {i: t and _fields(t) for i, t in outcomes.items()}
        self._annotate(link, _OUTCOME, fields)

    def beat(self, ids: Collection[int]) -> None:
        beats = self._tables["trial_heartbeats"]
        with self._engine.begin() as link:
            link.execute(
                beats.update().where(beats.c.trial_id.in_(ids)).values(heartbeat=sql.func.now())
            )

    def _annotate(self, link: sql.Connection, key: str, values: Mapping[int, object]) -> None:
        rows = [{"trial_id": i, "key": key, "value_json": json.dumps(v)} for i, v in values.items()]
        self._insert(link, "trial_user_attributes", rows)

    def _insert(self, link: sql.Connection, table: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            link.execute(self._tables[table].insert(), rows)


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def _fields(trial: Trial) -> dict[str, object]:
    return {name: value for name, value in vars(trial).items() if name != "config"}


def _outcome(config: Config, text: str | None) -> Trial | None:
    try:
        trial = Trial(config, **json.loads(text or ""))
    except (TypeError, ValueError):
        return None
    time_ms = trial.time_ms if trial.status == "correct" else 0
    numbers = time_ms, trial.compile_ms, trial.bench_ms, trial.max_group or 0
    sound = all(isinstance(number, int | float) and 0 <= number < 1e15 for number in numbers)
    return trial if sound and trial.status in get_args(Status) else None
