"""What all checks of one spec on one device have in common."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from autotune.backend.connection import Connection
from autotune.clock import Clock
from autotune.spec.planner import Planner
from autotune.verify.functions import Functions


@dataclass(frozen=True)
class Setup:
    connection: Connection
    planner: Planner
    functions: Functions
    clock: Clock


@contextmanager
def open_setup(
    connection: Connection, planner: Planner, clock: Clock | None = None
) -> Iterator[Setup]:
    with closing(Functions(planner.spec)) as functions:
        yield Setup(connection, planner, functions, clock or Clock())
