"""One worker's part in a study that several machines share."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from autotune.model.failure import Status
from autotune.model.trial import Trial
from autotune.search import storage
from autotune.search.claims import Event, Kind, trial_of
from autotune.search.convert import distributions, finished
from autotune.search.history import History
from autotune.spec.rows import Rows

OUTAGE_S = 20.0
"""How long a lost database is waited for before the search goes on alone."""
_RETRY_S, _FRESH_S = 0.25, 0.1
_PAUSE_S = 0.01
"""Between two of Optuna's slow transactions, so that claims get SQLite's one lock."""
_AFTER_CANCEL = 64
"""How many trials a cancelled worker still adds to Optuna's study. Others add the rest."""
_DEATHS = 2
"""A config under which this many workers died is taken to be the cause."""


class Shared:
    """Keeps a history and a database in step. A config is claimed there before it runs here.

    A thread sends the heartbeat, and adds finished trials to Optuna's stored study.
    """

    def __init__(self, url: str, name: str, history: History, expired: Callable[[], bool]) -> None:
        self._history, self._expired = history, expired
        self._study, self._claims = storage.join(url, name)
        self.rank = self._claims.worker
        self.alone = False
        self.others: list[Trial] = []
        self._holders: dict[int, tuple[int, Rows]] = {}
        """The worker and the row of each config that runs, by key."""
        self._heard: dict[int, datetime] = {}
        self._deaths: Counter[int] = Counter()
        self._finished: set[int] = set()
        self._unsent: dict[int, Trial] = {}
        self._due: Trial | None = None
        self._synced_at = self._calm_until = 0.0
        self._leaving = threading.Event()

    @contextmanager
    def joined(
        self, learn: Callable[[Trial], None], cancelled: Callable[[], bool]
    ) -> Iterator[None]:
        """`learn` is given the other workers' trials. Whatever runs at the end is handed back."""
        self._on_trial = learn
        thread = threading.Thread(target=self._attend, args=[cancelled], daemon=True)
        thread.start()
        try:
            self.sync()
            yield
        finally:
            self.alone = True
            with suppress(*storage.LOST):
                self._exchange([], leaving=True)
                self.alone = False
            self._leaving.set()
            thread.join(1 if self.alone else None)
            self._claims.engine.dispose()

    def report(self, trial: Trial) -> None:
        if (row := self._history.row(trial.config)) is not None:
            self._unsent[self._history.key(row)] = trial

    def wait(self) -> bool:
        """Pause while trials run elsewhere, since they may yet fall to this worker."""
        while self.alone and self._holders:
            self._history.abandon(self._holders.popitem()[1][1])
        if busy := any(worker != self.rank for worker, _ in self._holders.values()):
            time.sleep(_RETRY_S)
            self.sync()
        return busy or bool(self._history.orphans)

    def catch_up(self, now: float) -> None:
        """Learn the news before picking, unless trials are so quick that the last is fresh."""
        if now - self._synced_at > _FRESH_S:
            self.sync()
        self._synced_at = now

    def sync(self, claims: Sequence[Rows] = ()) -> list[Rows]:
        """Send results, learn the others', and return the claims that nobody else had made."""
        for row in claims:
            self._history.release(row)
        deadline = time.monotonic() + OUTAGE_S
        while not self.alone:
            try:
                self._exchange(claims)
                break
            except storage.LOST:
                self._note_outage()
            self.alone = time.monotonic() > deadline or self._expired()
            time.sleep(0 if self.alone else _RETRY_S)
        granted = list(filter(self._history.is_open, claims))
        for row in granted:
            self._history.take(row)
        return granted

    def _exchange(self, claims: Sequence[Rows], leaving: bool = False) -> None:
        """What this worker wrote is only learnt by reading, so a failed exchange can be repeated."""
        config = self._history.space.config
        with self._claims.locked() as link:
            self._read(link)
            news = {k: trial for k, trial in self._unsent.items() if k not in self._finished}
            free = filter(self._history.is_open, claims)
            events: list[Event] = [(Kind.FINISHED, t.config, t) for t in news.values()]
            events += [(Kind.CLAIMED, config(row), None) for row in free]
            ends = self._ends(leaving)
            self._claims.write(link, events + ends)
        self._finished.update(self._unsent)
        self._unsent = {}
        if leaving or (ends and not claims):
            with self._claims.engine.connect() as link:
                self._read(link)

    def _ends(self, leaving: bool) -> list[Event]:
        """The claims of dead workers, and this worker's own if it leaves."""
        now, calm = max(self._heard.values()), time.monotonic() < self._calm_until
        ends: list[Event] = []
        for key, (worker, row) in self._holders.items():
            config = self._history.space.config(row)
            if worker == self.rank:
                ends += [(Kind.RELEASED, config, None)] * (leaving and key not in self._unsent)
            elif not calm and (now - self._heard[worker]).total_seconds() > storage.GRACE_S:
                crash = Trial(config, Status.CRASH, message="its worker died")
                ends.append((Kind.DIED, config, crash))
        return ends

    def _read(self, link: Any) -> None:
        for event in self._claims.read(link):
            self._heard[event.worker] = event.at
            if event.config is not None and (row := self._history.row(event.config)) is not None:
                self._learn(event, self._history.key(row), row)

    def _learn(self, event: Any, key: int, row: Rows) -> None:
        history = self._history
        if event.kind == Kind.CLAIMED:
            self._holders[key] = event.worker, row
            if event.worker != self.rank and key not in history.taken:
                history.take(row, mine=False)
            return
        self._holders.pop(key, None)
        if event.kind == Kind.DIED:
            self._deaths[key] += 1
        trial = trial_of(history.space.config(row), event.outcome)
        if trial is None or (event.kind == Kind.DIED and self._deaths[key] < _DEATHS):
            history.abandon(row)
        elif key not in self._finished:
            self._finished.add(key)
            mine = key in history.running or key in self._unsent
            if not mine and history.valid(row[None])[0]:
                self.others.append(trial)
                self._on_trial(trial)

    def _note_outage(self) -> None:
        # Nobody's heart beats during an outage, so nobody is called dead just after one.
        self._calm_until = time.monotonic() + storage.GRACE_S

    def _attend(self, cancelled: Callable[[], bool]) -> None:
        beat_at, grace = 0.0, _AFTER_CANCEL
        while grace:
            leaving, busy = self._leaving.is_set(), False
            try:
                if time.monotonic() > beat_at:
                    with self._claims.locked() as link:
                        self._claims.write(link, [(Kind.ALIVE, None, None)])
                    self.alone, beat_at = False, time.monotonic() + storage.HEARTBEAT_S
                busy = self._publish()
            except storage.LOST:
                self._note_outage()
            if leaving:
                grace = grace - cancelled() if busy else 0
            self._leaving.wait(_PAUSE_S if busy else min(_RETRY_S, storage.HEARTBEAT_S))

    def _publish(self) -> bool:
        trial = self._due = self._due or self._claims.take_due()  # kept through an outage
        if trial:
            with suppress(KeyError, ValueError):  # the study was deleted, or has other params
                self._study.add_trial(finished(trial, distributions(self._history.space)))
        self._due = None
        return trial is not None
