"""One worker's part in a study that several machines share."""

from __future__ import annotations

import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import optuna
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import AutotuneError
from autotune.search import storage
from autotune.search.ledger import Ledger
from autotune.search.tables import Stored, Tables
from autotune.spec.space import Rows
from autotune.trial import Trial

OUTAGE_S = 20.0
"""How long a lost database is waited for before the search goes on alone."""
_RETRY_S = 0.25
_FRESH_S = 0.1
_DEATHS = 2
"""A config under which this many workers died is taken to be the cause."""
_LOST = (SQLAlchemyError, optuna.exceptions.OptunaError)


class Shared:
    """Keeps a ledger and a stored study in step. A config is claimed there before it runs here."""

    def __init__(
        self,
        url: str,
        name: str,
        ledger: Ledger,
        earlier: Sequence[Trial],
        expired: Callable[[], bool],
    ) -> None:
        self._ledger, self._expired = ledger, expired
        address = storage.parse_address(url)
        self._study, self._engine = storage.open_study(address, name)
        try:
            self._tables = Tables(self._engine, name, ledger.space)
            self.rank = self._tables.enrol()
            reason = None
        except _LOST as error:
            reason = address.reason(error)
        if reason is not None:
            raise AutotuneError(f"storage: cannot join {address}: {reason}; check its permissions")
        self.others: list[Trial] = []
        self._orphans: list[Rows] = []
        """Configs whose workers left or died, to be taken up first."""
        self.alone = False
        self._mine: dict[int, int] = {}
        """The stored id of each config that runs here, by key."""
        self._theirs: dict[int, Rows] = {}
        """The config of each trial that runs elsewhere, by id."""
        self._finished: set[int] = set()
        self._unsent = {ledger.key_of(t.config): t for t in earlier if ledger.space.row(t.config)}
        self._earlier = set(self._unsent)
        self._synced_at = 0.0
        self._deaths: Counter[int] = Counter()
        self._calm_until = 0.0
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> None:
        self._beat()
        self._heart.start()
        self._sync([])

    def __exit__(self, *_: object) -> None:
        """Send the last results and hand back whatever still runs."""
        self._closing.set()
        self._heart.join(1)
        try:
            self._exchange([], leaving=True)
            self.alone = False
        except _LOST:
            self.alone = True
        self._engine.dispose()

    def report(self, trial: Trial) -> None:
        self._unsent[self._ledger.key_of(trial.config)] = trial

    def orphan(self) -> Rows | None:
        while self._orphans:
            row = self._orphans.pop()
            if self._ledger.valid(row[None])[0] and self._ledger.is_open(row):
                return row
        return None

    def wait(self) -> bool:
        """Pause while trials run elsewhere, since they may yet fall to this worker."""
        while self.alone and self._theirs:
            self._release(self._theirs.popitem()[1])
        if self._theirs and not self._orphans:
            time.sleep(_RETRY_S)
            self._sync([])
            return True
        return bool(self._orphans)

    def catch_up(self, now: float) -> None:
        """Learn the news before picking, unless trials are so quick that the last is fresh."""
        if now - self._synced_at > _FRESH_S:
            self._sync([])
        self._synced_at = now

    def exchange(self, claims: Sequence[Rows]) -> list[Rows]:
        """Send results, learn the others', and return the claims that nobody else had made."""
        return self._sync(claims) if claims or self._unsent else []

    def _sync(self, claims: Sequence[Rows]) -> list[Rows]:
        deadline = time.monotonic() + OUTAGE_S
        while not self.alone:
            try:
                return self._exchange(claims)
            except _LOST:
                self._note_outage()
            if time.monotonic() > deadline or self._expired():
                self.alone = True
            else:
                time.sleep(_RETRY_S)
        return list(claims)

    def _exchange(self, claims: Sequence[Rows], leaving: bool = False) -> list[Rows]:
        ledger, tables, unsent = self._ledger, self._tables, self._unsent
        with tables.locked() as link:
            own = set(self._mine.values())
            stored = tables.read(link, own | self._theirs.keys())
            keyed = [(ledger.key(one.row), one) for one in stored]
            mine = {key: one.id for key, one in keyed if one.id in own and one.running}
            done = {key for key, one in keyed if one.outcome}
            busy = {key for key, one in keyed if one.running}
            granted = [row for row in claims if not {ledger.key(row)} & (done | busy)]
            # Results with no running trial: made during an outage, or before the search began.
            late = [
                k for k in unsent if k not in mine and k not in done and k not in self._finished
            ]
            fresh = [ledger.space.config(row) for row in granted]
            ids = tables.start(link, [unsent[key].config for key in late] + fresh)
            mine.update(zip([*late, *map(ledger.key, granted)], ids, strict=True))
            ending = [key for key in mine if leaving or key in unsent]
            tables.finish(link, {mine.pop(key): unsent.get(key) for key in ending})
        # Nothing is changed until the commit, so that a failed exchange can simply be repeated.
        self._finished.update(unsent)
        self._mine, self._unsent = mine, {}
        for row in claims:
            if ledger.key(row) not in mine:
                ledger.cede(row)
        for key, one in keyed:
            if one.id not in own:
                self._learn(key, one)
        return granted

    def _learn(self, key: int, stored: Stored) -> None:
        ledger, row, outcome = self._ledger, stored.row, stored.outcome
        if stored.running:
            self._theirs[stored.id] = row
            if key not in ledger.taken:
                ledger.take(row, mine=False)
            return
        self._theirs.pop(stored.id, None)
        if stored.died:
            self._deaths[key] += 1
            if self._deaths[key] == _DEATHS:
                outcome = Trial(ledger.space.config(row), "runtime", message="its workers died")
        if outcome is None:
            self._release(row)
        elif key not in self._finished:
            self._finished.add(key)
            if key not in ledger.running and key not in self._earlier:
                ledger.record(outcome)
                if ledger.valid(row[None])[0]:
                    self.others.append(outcome)

    def _release(self, row: Rows) -> None:
        self._ledger.release(row)
        self._orphans.append(row)

    def _note_outage(self) -> None:
        # Nobody's heart beats during an outage, so nobody is called dead just after one.
        self._calm_until = time.monotonic() + storage.GRACE_S

    def _keep_beating(self) -> None:
        while not self._closing.wait(storage.HEARTBEAT_S):
            self._beat()

    def _beat(self) -> None:
        try:
            self._tables.beat(list(self._mine.values()))
            if time.monotonic() > self._calm_until:
                _fail_stale_trials(self._study)
            self.alone = False
        except _LOST:
            self._note_outage()


def _fail_stale_trials(study: optuna.Study) -> None:
    warnings.filterwarnings("ignore", ".*fail_stale_trials", optuna.exceptions.ExperimentalWarning)
    optuna.storages.fail_stale_trials(study)
