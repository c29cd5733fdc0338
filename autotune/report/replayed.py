"""A replay's result, in the shape of a run's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from autotune.model.trial import Trial, show
from autotune.report.terminal import duration, section
from autotune.tuning.result import trial_json


def result_of(trials: Sequence[Trial]) -> dict[str, Any]:
    """A recording has no default config, so the baseline is the first correct trial."""
    timed = [(trial.time_ms, at) for at, trial in enumerate(trials) if trial.time_ms]
    time_ms, at = min(timed, default=(None, 0))
    return {
        "size": {},
        "best": time_ms and {"config": trials[at].config, "time_ms": time_ms},
        "found_at": time_ms and at + 1,
        "speedup": timed[0][0] / time_ms if time_ms else 1.0,
        "trials": [trial_json(trial) for trial in trials],
    }


def describe(title: str, result: dict[str, Any]) -> str:
    best = result["best"]
    rows = {
        "best": show(best["config"]) if best else "none: every config failed",
        "time": best and f"{duration(best['time_ms'])}, found at trial {result['found_at']}",
        "speed-up": best and f"{result['speedup']:.2f}x over the first correct trial",
        "trials": len(result["trials"]),
    }
    return section(title, rows.items())
