"""The samples of a config and of its anchor, which `pacing` asks for one by one."""

from __future__ import annotations

from collections import deque
from itertools import chain, cycle, repeat

from autotune.backend.bench.stopwatch import Side, Stopwatch

_ROUND_TRIPS, _LAUNCH_MS = 4, 0.015
_AHEAD = 4, 6, 10
"""Most configs are dropped after two pairs. The rest get five, and a new best five more."""


class Turns:
    """Behind a relay, samples that are shorter than the way there and back are taken ahead."""

    def __init__(self, watch: Stopwatch, latency_ms: float) -> None:
        self._watch, self._room_ms = watch, _ROUND_TRIPS * latency_ms
        self._ready = deque[tuple[Side, float]]()
        self._limits = chain(_AHEAD, repeat(_AHEAD[-1]))

    def take(self, side: Side, then: Side | None = None, surely: bool = False) -> float:
        """`then` may be wanted next, and so on in turn. `surely` says that it will be."""
        if not self._room_ms or self._watch.honest is None:
            return self._watch.steady_ms(side.runner, side.batch)
        if not (self._ready and self._ready[0][0][:2] == side[:2]):
            sides, room = [side, then] if surely and then else [side], self._room_ms
            limit = next(self._limits)
            for next_ in cycle((side, then or side) if sides[1:] else (then or side, side)):
                room -= next_.batch * (next_.time_ms + _LAUNCH_MS)
                if room < 0 or len(sides) == limit:
                    break
                sides.append(next_)
            self._ready = deque(zip(sides, self._watch.series(sides), strict=True))
        return self._ready.popleft()[1]
