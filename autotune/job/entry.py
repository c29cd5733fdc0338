"""What a job has found, as records for the database."""

from __future__ import annotations

from pathlib import Path

from autotune import __version__
from autotune.db.format import Entry, Rejection, now
from autotune.db.specs import place_of
from autotune.search.final import Outcome
from autotune.spec.criteria import criteria_of
from autotune.spec.model import Spec
from autotune.trial import Config, Size


def _short(number: float, digits: int = 4) -> float:
    return float(f"{number:.{digits}g}")


def make_entry(root: Path, spec: Spec, size: Size, outcome: Outcome, baseline: Config) -> Entry:
    """One that lends nothing."""
    return Entry(
        size=size,
        types=spec.types_at(size),
        source=spec.version,
        config=outcome.config,
        time_ms=_short(outcome.time_ms),
        spread=_short(outcome.spread, 2),
        baseline=baseline,
        baseline_ms=_short(outcome.baseline_ms),
        speedup=_short(outcome.speedup),
        interval=(_short(outcome.ratio.low), _short(outcome.ratio.high)),
        lend=None,
        runners_up=(),
        date=now(),
        autotune=__version__,
        checked=criteria_of(spec),
        spec=place_of(root, spec),
    )


def make_rejection(root: Path, spec: Spec, size: Size, config: Config, status: str) -> Rejection:
    place = place_of(root, spec)
    return Rejection(size, spec.version, config, status, now(), criteria_of(spec), place)
