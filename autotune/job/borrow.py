"""Checking, once, a config that was tuned under another driver."""

from __future__ import annotations

import hashlib
from contextlib import nullcontext, suppress

from autotune import paths
from autotune.db.find import warn_once
from autotune.db.format import Entry
from autotune.db.store import write_atomically
from autotune.errors import AutotuneError
from autotune.job.journal import checks_key, job_key
from autotune.job.problem import Problem
from autotune.job.vet import Prober
from autotune.opencl.failure import Failure
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, key_of
from autotune.worker.rig import Rig, open_rig

_verdicts: dict[str, bool] = {}


def is_right_here(
    planner: Planner, size: Size, config: Config, entry: Entry, rig: Rig | None
) -> bool:
    """At the entry's own size, or at all the ragged sizes if it is lent to another."""
    lent = size != entry.size
    try:
        checks = checks_key(planner)
        facts = job_key(planner, entry.size), checks, key_of(config), lent
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
        if key not in _verdicts:
            _verdicts[key] = _remembered(key, planner, entry.size, config, lent, rig)
    except (AutotuneError, OSError) as problem:
        warn_once(f"{planner.spec.name}: cannot check another driver's config: {problem}")
        return False
    return _verdicts[key]


def _remembered(
    key: str, planner: Planner, size: Size, config: Config, lent: bool, rig: Rig | None
) -> bool:
    note = paths.user_cache() / "verdicts" / key
    with suppress(OSError):
        return note.read_bytes() == b"right"
    right = not planner.broken_rule(size, config) and _check(planner, size, config, lent, rig)
    with suppress(OSError):  # then it is remembered for this process only
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, "right" if right else "wrong")
    return right


def _check(planner: Planner, size: Size, config: Config, lent: bool, rig: Rig | None) -> bool:
    with nullcontext(rig) if rig else open_rig(planner.device) as rig:
        rig.hints = planner.spec.hints
        if lent:
            return Prober(rig, planner, size).passes(config)
        try:
            Problem(rig, planner, size, config, 0, "host").check(rig, config, "fresh")
        except Failure:
            return False
        return True
