"""A timeline of launches in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter_ns
from typing import Any, NamedTuple

import pyopencl as cl

from autotune.backend.opencl.discover import ask
from autotune.backend.opencl.pyopencl_driver import stamps_of
from autotune.db.store import write_atomically
from autotune.model.trial import show
from autotune.runtime.call import observers
from autotune.runtime.lookup import Tuned


class Span(NamedTuple):
    """One launch. Times are in nanoseconds."""

    name: str
    track: str
    about: Tuned | Mapping[str, Any]
    host: Sequence[int]
    """The host's clock before the launch, and after it."""
    device: Sequence[int]
    """Queued, submitted, start and end by the device's clock, unless that cannot be trusted."""


def write_trace(path: str | os.PathLike[str], spans: Sequence[Span]) -> None:
    events = ",\n".join(map(json.dumps, _events(spans)))
    write_atomically(Path(path), f'{{"displayTimeUnit": "ns", "traceEvents": [\n{events}]}}')


def _events(spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    origin = min((span.host[0] for span in spans), default=0)
    offsets: dict[str, int] = {}
    for span in spans:
        if span.device:  # the clocks differ by an offset; no launch is queued before it is called
            offset = span.host[0] - span.device[0]
            offsets[span.track] = max(offsets.get(span.track, offset), offset)
    tracks = {track: at for at, track in enumerate(dict.fromkeys(span.track for span in spans), 1)}
    for track, tid in tracks.items():
        yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": {"name": track}}
    for number, span in enumerate(spans):
        by_host = [span.host[0]] * 3 + [span.host[1]]
        stamps = [stamp + offsets[span.track] for stamp in span.device] or by_host
        queued, submitted, start, end = ((stamp - origin) / 1e3 for stamp in stamps)
        about = span.about
        if isinstance(about, Tuned):
            about = about.as_json() | {"size": show(about.size)}
        details = {
            **about,
            "clock": "device" if span.device else "host",
            **{"queued_us": queued, "submitted_us": submitted, "start_us": start, "end_us": end},
        }
        place = {"pid": 1, "tid": tracks[span.track]}
        run = {"ph": "X", "cat": "kernel", "name": span.name, "ts": start, "dur": end - start}
        yield run | {"args": details, **place}
        # Waits of several launches overlap, which only asynchronous events may do.
        for wait, times in (("queued", (queued, submitted)), ("submitted", (submitted, start))):
            for phase, time in zip("be", times, strict=True):
                yield dict(place, ph=phase, cat="wait", name=wait, id=number, ts=time)


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record the calls of loaded kernels within the block, and write the timeline at its end.

    On a queue without PROFILING_ENABLE, or whose events lie, each launch is waited for and timed by
    the host.
    """
    launches: list[tuple[Span, cl.Event | None]] = []
    trusted: dict[cl.CommandQueue, bool] = {}

    def observe(
        name: str, tuned: Tuned, queue: cl.CommandQueue, launch: Callable[[], cl.Event]
    ) -> cl.Event:
        before, event = perf_counter_ns(), launch()
        if not trusted.get(queue):
            event.wait()
        after = perf_counter_ns()
        if not trusted.get(queue):
            stamps = ask(lambda: list(stamps_of(event)), [0])
            agreement = (stamps[-1] - stamps[0]) / (after - before)
            trusted[queue] = stamps == sorted(stamps) and 0.1 < agreement < 1.1
        track = f"{queue.device.name}, queue {list(trusted).index(queue)}"
        span = Span(name, track, tuned, (before, after), ())
        launches.append((span, event if trusted[queue] else None))
        return event

    observers.append(observe)
    try:
        yield
    finally:
        observers.remove(observe)
        for event in (event for _, event in launches if event):
            event.wait()
        write_trace(path, [s._replace(device=stamps_of(e)) if e else s for s, e in launches])
