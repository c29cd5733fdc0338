"""A final's outcome as a database entry."""

from __future__ import annotations

from datetime import UTC, datetime

from autotune import __version__
from autotune.db.format import Entry
from autotune.search.final import Outcome
from autotune.spec.model import Spec
from autotune.trial import Config, Size


def _short(number: float, digits: int = 4) -> float:
    return float(f"{number:.{digits}g}")


def make_entry(
    spec: Spec,
    size: Size,
    outcome: Outcome,
    baseline: Config,
    lend: Config | None,
    runners_up: tuple[Config, ...],
) -> Entry:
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
        lend=lend,
        runners_up=runners_up,
        date=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        autotune=__version__,
    )
