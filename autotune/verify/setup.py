"""What all checks of one spec on one device have in common."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from autotune.clock import Clock
from autotune.spec.plan import Planner
from autotune.verify.functions import Functions
from autotune.worker.rig import Rig


@dataclass(frozen=True)
class Setup:
    rig: Rig
    planner: Planner
    functions: Functions
    clock: Clock


@contextmanager
def open_setup(rig: Rig, planner: Planner, clock: Clock | None = None) -> Iterator[Setup]:
    rig.hints = planner.spec.hints
    with closing(Functions(planner.spec)) as functions:
        yield Setup(rig, planner, functions, clock or Clock())
