"""Opening a study in a database, without ever showing the URL's password."""

from __future__ import annotations

import random
import time
import warnings
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import optuna
import sqlalchemy
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import AutotuneError, SpecError
from autotune.search.sampler import quiet_study

HEARTBEAT_S = 2
GRACE_S = 10
"""A running trial with no heartbeat for this long belongs to a dead worker."""
_TIMEOUT_S = 10
_ATTEMPTS = 20
_FORMS = "sqlite:///study.db or postgresql://user:password@host/database"


@dataclass(frozen=True)
class Address:
    url: sqlalchemy.URL
    """Holds no secret, so it is safe in messages and in Optuna's hands."""
    secrets: dict[str, str] = field(repr=False)

    def __str__(self) -> str:
        return str(self.url.set(drivername=self.url.get_backend_name(), query={}))

    def reason(self, error: Exception) -> str:
        text = str(getattr(error, "orig", None) or error)
        for secret in self.secrets.values():
            text = text.replace(secret, "***")
        return text.strip().partition("\n")[0]


def parse_address(text: str) -> Address:
    try:
        url = sqlalchemy.make_url(text)
    except (SQLAlchemyError, ValueError):
        url = None  # raising here would chain an exception that may quote the text
    backend = url.get_backend_name() if url else None
    if url is None or backend not in ("sqlite", "postgresql", "postgres"):
        raise SpecError(f"storage: the URL is not understood; write {_FORMS}")
    if backend == "sqlite":
        if url.host or url.username or url.password or url.database in (None, "", ":memory:"):
            raise SpecError(f"storage: the URL names no file; write {_FORMS}")
        return Address(url, {})
    if text.count("@") > 1:  # part of the password would be taken for the host, and shown
        raise SpecError("storage: the URL has a stray @; write it as %40 in a user or password")
    if find_spec("psycopg") is None:
        raise AutotuneError(
            "storage: PostgreSQL needs psycopg; pip install 'opencl-autotune[postgres]'"
        )
    secrets = {key: str(value) for key, value in url.query.items() if "password" in key.lower()}
    query = {key: value for key, value in url.query.items() if key not in secrets}
    if url.password:
        secrets["password"] = url.password
    bare = sqlalchemy.URL.create(
        "postgresql+psycopg", url.username, None, url.host, url.port, url.database, query
    )
    return Address(bare, secrets)


def open_study(address: Address, name: str) -> tuple[optuna.Study, sqlalchemy.Engine]:
    """Join the study of this name, or make it."""
    arguments: dict[str, Any] = {"timeout": _TIMEOUT_S}
    if address.url.get_backend_name() != "sqlite":
        # Without these, a server that vanishes without a word blocks a call for many minutes.
        limits = {"connect_timeout": _TIMEOUT_S, "tcp_user_timeout": 1000 * _TIMEOUT_S}
        arguments = {"keepalives_idle": _TIMEOUT_S, **limits, **address.secrets}
    reason = _unreachable(address, arguments)
    # Workers that start together on an empty database trip over each other's tables.
    for _ in range(0 if reason else _ATTEMPTS):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                storage = optuna.storages.RDBStorage(
                    address.url.render_as_string(),
                    {"connect_args": arguments},
                    heartbeat_interval=HEARTBEAT_S,
                    grace_period=GRACE_S,
                )
            if storage.engine.name == "postgresql":
                sqlalchemy.event.listen(storage.engine, "connect", _limit_waits)
                storage.engine.dispose()  # its first connection was made without the limits
            study = quiet_study(storage=storage, study_name=name, load_if_exists=True)
            return study, storage.engine
        except (SQLAlchemyError, optuna.exceptions.OptunaError, RuntimeError) as error:
            reason = address.reason(error)
        time.sleep(random.uniform(0, 0.2))
    raise AutotuneError(
        f"storage: cannot open {address}: {reason}; check the URL, and that the database is up"
    )


def _limit_waits(connection: Any, _: object) -> None:
    """A worker that loses power in a transaction must not hold the others up for good."""
    for limit in ("idle_in_transaction_session_timeout", "lock_timeout"):
        connection.execute(f"SET {limit} = '{GRACE_S}s'")
    connection.commit()  # a rollback would undo them


def _unreachable(address: Address, arguments: dict[str, Any]) -> str | None:
    try:
        engine = sqlalchemy.create_engine(
            address.url, connect_args=arguments, poolclass=sqlalchemy.NullPool
        )
        sqlalchemy.inspect(engine).get_table_names()
    except (SQLAlchemyError, ImportError, ValueError) as error:
        return address.reason(error)
    return None
