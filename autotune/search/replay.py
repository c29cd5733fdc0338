"""The real search on a recording, with no device."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from autotune.search.recording import Recording, read_recording
from autotune.search.study import Budget, Search
from autotune.trial import Config, Trial


class Replayer:
    """An evaluator that looks configs up, one at a time. Its clock adds up their recorded costs."""

    builders = 1
    depth = 0

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._queue: deque[Config] = deque()
        self._clock_ms = 0.0

    def submit(self, configs: Sequence[Config]) -> None:
        self._queue.extend(configs)

    def collect(self) -> list[Trial]:
        trial = self._recording.trial(self._queue.popleft())
        self._clock_ms += trial.compile_ms + (trial.bench_ms or trial.time_ms or 0.0)
        return [trial]

    def elapsed(self) -> float:
        return self._clock_ms / 1000


def replay(path: str | Path, budget: Budget, hints: Sequence[Sequence[Config]] = ()) -> list[Trial]:
    """The trials of a search on the recording at `path`, in the order tried."""
    recording = read_recording(path)
    return list(Search(recording.space, Replayer(recording), budget, hints=hints).run())
