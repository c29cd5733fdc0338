"""Opening a study in a database, without ever showing the URL's password."""

from __future__ import annotations

import random
import time
from importlib.util import find_spec
from typing import Any

import optuna
import sqlalchemy
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import AutotuneError, SpecError
from autotune.search.claims import LOG, Claims
from autotune.search.convert import quiet_study

HEARTBEAT_S = 2
GRACE_S = 10
"""A worker with no heartbeat for this long is dead."""
LOST = (SQLAlchemyError, optuna.exceptions.OptunaError)
_TIMEOUT_S = 10
_ATTEMPTS = 20
_FORMS = "sqlite:///study.db or postgresql://user:password@host/database"


def _parse(text: str) -> tuple[sqlalchemy.URL, dict[str, str]]:
    """A URL that is safe in messages and in Optuna's hands, and the secrets taken out of it."""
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
        return url, {}
    if text.count("@") > 1:  # part of the password would be taken for the host, and shown
        raise SpecError("storage: the URL has a stray @; write it as %40 in a user or password")
    if find_spec("psycopg") is None:
        raise AutotuneError("storage: needs psycopg; pip install 'opencl-autotune[postgres]'")
    secrets = {key: str(value) for key, value in url.query.items() if "password" in key.lower()}
    bare = url.difference_update_query(secrets).set(drivername="postgresql+psycopg")
    if url.password:
        secrets["password"] = url.password
    return bare._replace(password=None), secrets


def join(text: str, name: str) -> tuple[optuna.Study, Claims]:
    """Join the study of this name at a URL, or make it."""
    url, secrets = _parse(text)
    reached = False
    # Workers that start together on an empty database trip over each other's tables.
    for _ in range(_ATTEMPTS):
        try:
            sqlalchemy.inspect(engine := _engine(url, secrets)).get_table_names()
            reached = True
            return _enrol(engine, name)
        except (*LOST, RuntimeError, ImportError, ValueError) as error:
            reason = str(getattr(error, "orig", None) or error)
        if not reached:
            break
        time.sleep(random.uniform(0, 0.2))
    for secret in secrets.values():
        reason = reason.replace(secret, "***")
    where, reason = url.set(url.get_backend_name(), query={}), reason.strip().partition("\n")[0]
    mend = "its permissions" if reached else "the URL, and that the database is up"
    raise AutotuneError(f"storage: cannot open {where}: {reason}; check {mend}")


def _engine(url: sqlalchemy.URL, secrets: dict[str, str]) -> sqlalchemy.Engine:
    if url.get_backend_name() == "sqlite":
        return sqlalchemy.create_engine(url, connect_args={"timeout": _TIMEOUT_S})
    # Without these, a server that vanishes without a word blocks a call for many minutes.
    limits = {"connect_timeout": _TIMEOUT_S, "tcp_user_timeout": 1000 * _TIMEOUT_S}
    arguments = {"keepalives_idle": _TIMEOUT_S, **limits, **secrets}
    engine = sqlalchemy.create_engine(url, connect_args=arguments)
    sqlalchemy.event.listen(engine, "connect", _limit_waits)
    return engine


def _limit_waits(connection: Any, _: object) -> None:
    """A worker that loses power in a transaction must not hold the others up for good."""
    for limit in ("idle_in_transaction_session_timeout", "lock_timeout"):
        connection.execute(f"SET {limit} = '{GRACE_S}s'")
    connection.commit()  # a rollback would undo them


def _enrol(engine: sqlalchemy.Engine, name: str) -> tuple[optuna.Study, Claims]:
    storage = optuna.storages.RDBStorage(engine.url.render_as_string(), {"pool": engine.pool})
    LOG.create(engine, checkfirst=True)
    with (claims := Claims(storage.engine, name)).locked() as link:
        if name not in optuna.get_all_study_names(storage):  # deleting a study starts it afresh
            link.execute(LOG.delete().where(LOG.c.study == name))
    claims.join(study := quiet_study(storage=storage, study_name=name, load_if_exists=True))
    return study, claims
