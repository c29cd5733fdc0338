"""A run's trials as files for other tools."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.db.store import write_atomically
from autotune.model.failure import Status
from autotune.model.trial import Trial
from autotune.search.recording import write_recording
from autotune.tuning.result import Result


def write_each(results: Sequence[Result], recording: Path | None, t4: Path | None) -> None:
    """With several results, each file's name gets a number: `a.csv`, `a-2.csv`."""

    def numbered(path: Path, at: int) -> Path:
        stem, dot, rest = path.name.partition(".")
        return path.with_name(f"{stem}-{at + 1}{dot}{rest}") if at else path

    for at, result in enumerate(results):
        if recording:
            write_recording(numbered(recording, at), result.trials)
        if t4:
            write_atomically(numbered(t4, at), json.dumps(as_t4(result), indent=1))


def as_t4(result: Result) -> dict[str, Any]:
    """The autotuning community's results format, version 1.0.0."""
    return {
        "schema_version": "1.0.0",
        "metadata": {
            "timeunit": "milliseconds",
            "kernel": result.kernel,
            "size": result.size,
            "device": result.device.identity,
        },
        "results": [_t4_trial(trial) for trial in result.trials],
    }


def _t4_trial(trial: Trial) -> dict[str, Any]:
    times = [trial.time_ms] if trial.time_ms else []
    return {
        "configuration": trial.config,
        "times": {"compilation_time": trial.compile_ms, "runtimes": times},
        "invalidity": trial.status,
        Status.WRONG: int(trial.status == Status.CORRECT),
        "measurements": [{"name": "time", "value": time, "unit": "ms"} for time in times],
        "objectives": ["time"],
    }
