"""A run's progress on standard error: a bar for each job in a terminal, and else a line now and then."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from autotune.model.failure import Status
from autotune.model.trial import Trial
from autotune.report.terminal import duration, printable

_FORMAT = "{percentage:3.0f}%|{bar:12}| {desc}"
_LIVE_S, _LOG_S = 0.1, 3.0


class _Bar:
    """It moves on between reports too, as a reference or a check may take long."""

    def __init__(self, title: str) -> None:
        self.title, self.text, self.end, self._began = title, "", math.inf, time.monotonic()
        self.shown: Any = tqdm(total=1.0, bar_format=_FORMAT, leave=False, dynamic_ncols=True)

    def draw(self) -> None:
        now = time.monotonic()
        left = max(self.end - now, 1.0)
        # The search may settle early, so the time is an upper bound, and the bar never goes back.
        self.shown.n = max(self.shown.n, (now - self._began) / (now + left - self._began))
        rest = f", up to {tqdm.format_interval(left)} left" if left < math.inf else ""
        self.shown.set_description_str(f"{self.text}{rest} [{self.title}]")


class Progress:
    """Each thread that calls it runs one job after another."""

    def __init__(self) -> None:
        self._live, self._lock, self._closed = (
            sys.stderr.isatty(),
            threading.Lock(),
            threading.Event(),
        )
        self._last: dict[str, tuple[str, float]] = {}
        self._bars: dict[int, _Bar] = {}
        if self._live:
            threading.Thread(target=self._tick, daemon=True).start()

    def __call__(
        self, title: str, step: str, trials: Sequence[Trial], best_ms: float | None, left: float
    ) -> None:
        last_step, last_time = self._last.get(title, ("", 0.0))
        if step == last_step and time.monotonic() - last_time < (_LIVE_S if self._live else _LOG_S):
            return
        self._last[title] = step, time.monotonic()
        failed = sum(trial.status != Status.CORRECT for trial in trials)
        counts = f", {len(trials)} trials" * bool(trials) + f", {failed} failed" * bool(failed)
        text = step + (f", best {duration(best_ms)}" if best_ms else "") + counts
        if not self._live:
            print(printable(f"{text} [{title}]"), file=sys.stderr, flush=True)
            return
        with self._lock:
            bar = self._bars.get(lane := threading.get_ident())
            if not bar or bar.title != printable(title):
                if bar:
                    bar.shown.close()
                bar = self._bars[lane] = _Bar(printable(title))
            bar.text, bar.end = text, time.monotonic() + left
            bar.draw()

    def _tick(self) -> None:
        while not self._closed.wait(0.5):
            with self._lock:
                for bar in self._bars.values():
                    bar.draw()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            while self._bars:
                self._bars.popitem()[1].shown.close()
