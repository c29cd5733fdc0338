"""A program's launches as the spans of a trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from autotune.capture.log import Log, lines_in
from autotune.diagnose.trace import Span

MAX_SPANS = 500_000


def spans_of(log: Log) -> Iterator[Span]:
    queues: dict[object, int] = {}
    lanes = defaultdict[object, list[int]](list)
    lines = (pair for pair in lines_in(log.folder) if pair[1]["is"] == "launch")
    for process, line in sorted(islice(lines, MAX_SPANS), key=lambda pair: pair[1]["times"][2]):
        if not (launch := log.launches.get(line["key"])) or launch.device not in log.devices:
            continue
        queued, submitted, start, end = line["times"]
        times = (queued, min(max(queued, submitted), start), start, end)
        number = queues.setdefault(queue := (process, line["queue"]), len(queues))
        # On an out-of-order queue launches overlap, which those of one track may not.
        ends = lanes[queue]
        lane = next((at for at, last in enumerate(ends) if last <= start), len(ends))
        ends[lane : lane + 1] = [end]
        track = f"{log.devices[launch.device].device_name}, process {process}, queue {number}"
        details = {"global_size": launch.items, "local_size": line["local"] or None}
        device = times if 0 < queued <= start <= end else ()
        yield Span(
            launch.kernel, track + f" ({lane + 1})" * bool(lane), details, line["host"], device
        )
