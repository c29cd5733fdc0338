"""Our own table in a shared database: a log of who has which config, and what came of it.

Optuna's calls take longer than a GPU's trial, and cannot test a config and take it in one step.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum, auto
from typing import Any

import optuna
import sqlalchemy as sql

from autotune.model.failure import Status
from autotune.model.trial import Config, Trial
from autotune.search.convert import OUTCOME, outcome


class Kind(StrEnum):
    JOINED = auto()
    ALIVE = auto()
    CLAIMED = auto()
    FINISHED = auto()
    RELEASED = auto()
    DIED = auto()


Event = tuple[Kind, Config | None, Trial | None]
LOG = sql.Table(
    "autotune_claims",
    sql.MetaData(),
    sql.Column("id", sql.Integer, primary_key=True),
    sql.Column("study", sql.Text, nullable=False),
    sql.Column("worker", sql.Integer, nullable=False),
    sql.Column("at", sql.DateTime(timezone=True), server_default=sql.func.now()),
    sql.Column("kind", sql.Text, nullable=False),
    sql.Column("config", sql.JSON),
    sql.Column("outcome", sql.JSON),
    sql.Column("due", sql.Boolean, nullable=False),  # yet to be added to Optuna's study
    sql.Index("autotune_claims_news", "study", "id"),
    sql.Index("autotune_claims_due", "study", "due", "id"),
)


class Claims:
    """One worker's view of one study's log."""

    def __init__(self, engine: sql.Engine, name: str) -> None:
        self.engine, self._name = engine, name
        self._events = LOG.select().where(LOG.c.study == name).order_by(LOG.c.id)
        self._news = self._events.where(LOG.c.id > sql.bindparam("seen"))
        self.worker = self._seen = 0

    @contextmanager
    def locked(self) -> Iterator[sql.Connection]:
        """Writers take turns, so no event ever appears before one that has been read."""
        with self.engine.begin() as link:
            lock = f"SELECT pg_advisory_xact_lock({zlib.crc32(self._name.encode())})"
            link.exec_driver_sql("BEGIN IMMEDIATE" if self.engine.name == "sqlite" else lock)
            yield link

    def join(self, study: optuna.Study) -> None:
        with self.locked() as link:
            self.worker = len(link.execute(self._events.filter_by(kind=Kind.JOINED)).all())
            # A study may come with trials but no log, as a copied one does.
            stored = [] if self.worker else study.get_trials(deepcopy=False)
            found = filter(None, (trial_of(t.params, t.user_attrs.get(OUTCOME)) for t in stored))
            self.write(link, [(Kind.FINISHED, trial.config, trial) for trial in found], due=False)
            self.write(link, [(Kind.JOINED, None, None)])

    def read(self, link: sql.Connection) -> Sequence[Any]:
        """The events since the last read."""
        events = link.execute(self._news, {"seen": self._seen}).all()
        self._seen = events[-1].id if events else self._seen
        return events

    def write(self, link: sql.Connection, events: Sequence[Event], due: bool = True) -> None:
        rows = [
            {"kind": kind, "config": config, "outcome": t and outcome(t), "due": due and bool(t)}
            | {"study": self._name, "worker": self.worker}
            for kind, config, t in events
        ]
        if rows:
            link.execute(LOG.insert(), rows)

    def take_due(self) -> Trial | None:
        """A trial for this worker alone to add to Optuna's study, whoever ran it."""
        oldest = self._events.where(LOG.c.due == sql.true(), LOG.c.id <= self._seen).limit(1)
        with self.locked() as link:
            if event := link.execute(oldest).first():
                link.execute(LOG.update().where(LOG.c.id == event.id).values(due=False))
        return trial_of(event.config, event.outcome) if event else None


def trial_of(config: Config, fields: Any) -> Trial | None:
    """None for what another program or version may have stored."""
    try:
        trial = Trial(config, **fields | {"status": Status(fields["status"])})
    except (KeyError, TypeError, ValueError):
        return None
    time_ms = trial.time_ms if trial.status == Status.CORRECT else 0
    numbers = time_ms, trial.compile_ms, trial.bench_ms, trial.max_group or 0
    sound = all(isinstance(number, int | float) and 0 <= number < 1e15 for number in numbers)
    return trial if sound else None
