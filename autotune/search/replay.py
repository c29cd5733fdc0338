"""The real search on a recording, with no device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from autotune.model.failure import Status
from autotune.model.trial import Config, Trial
from autotune.search.history import History
from autotune.search.recording import Recording, read_recording
from autotune.search.study import Budget, Search


class Replayer:
    """An evaluator that looks configs up, one at a time. Its clock adds up their recorded costs."""

    builders = 1
    depth = 0

    def __init__(self, recording: Recording) -> None:
        self._measures, self._index = recording.measures, History(recording.space)
        self._queue: list[Config] = []
        self._clock_ms = 0.0

    def submit(self, configs: Sequence[Config]) -> None:
        self._queue.extend(configs)

    def collect(self) -> list[Trial]:
        config = self._queue.pop(0)
        if (row := self._index.row(config)) is None or (at := self._index.find(row[None])[0]) < 0:
            return [Trial(config, Status.REFUSED)]
        time_ms, compile_ms, bench_ms = self._measures[at].tolist()
        time_ms = None if math.isnan(time_ms) else time_ms
        status = Status.CRASH if time_ms is None else Status.CORRECT
        self._clock_ms += compile_ms + (bench_ms or time_ms or 0.0)
        return [Trial(config, status, time_ms, compile_ms=compile_ms, bench_ms=bench_ms)]

    def elapsed(self) -> float:
        return self._clock_ms / 1000


def replay(
    path: str | Path, budget: Budget, warm_starts: Sequence[Sequence[Config]] = ()
) -> list[Trial]:
    """The trials of a search on the recording at `path`, in the order tried."""
    recording = read_recording(path)
    return list(Search(recording.space, Replayer(recording), budget, warm_starts=warm_starts).run())
