"""`tune`: every spec at every size on every device."""

from __future__ import annotations

import json
import math
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from itertools import chain, product
from typing import Any

from autotune import paths
from autotune.backend.connection import Connection, connect_all
from autotune.clock import Clock
from autotune.db import store
from autotune.db.specs import remember_spec
from autotune.errors import AutotuneError, DatabaseError, Interrupted, SpecError
from autotune.model.trial import Trial, show
from autotune.search import check_strategy
from autotune.spec.fields import listed
from autotune.spec.model import TIME
from autotune.spec.planner import Planner
from autotune.spec.read import SpecLike
from autotune.tuning.explore import Settings
from autotune.tuning.job import Job, run_stages
from autotune.tuning.ranges.job import run_range
from autotune.tuning.result import Result
from autotune.tuning.work import Work, list_work, usual_seconds
from autotune.verify.sanitizer import Sanitizer

Progress = Callable[[str, str, Sequence[Trial], float | None, float], None]
"""Told a job's title, then what `Job.tell` is."""
Outcome = Result | AutotuneError
"""Of one job."""


def tune(
    spec: SpecLike | Sequence[SpecLike],
    sizes: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    device: Any = None,
    remote: str | Sequence[str] | None = None,
    remote_python: str = "python3",
    db: store.PathLike | None = None,
    strategy: Any = "auto",
    trials: int | None = None,
    time: float | None = None,
    timeout: float | None = None,
    seed: int = 0,
    storage: str | None = None,
    fresh: bool = False,
    objective: str = TIME,
    progress: Progress | None = None,
    **inline: Any,
) -> list[Result]:
    """Tune, store the winners, and return one result for each spec, size and kind of device.

    `spec` is a bundled kernel's name, a path, a folder of specs, a list of those, or OpenCL source.
    With source, pass `args`, `reference` and `global_size` as for `autotune.from_source`.
    `device` is an index, part of a name, a pyopencl device or queue, or a list of those; for a
    captured spec the default is the program's. The rest are `autotune run`'s
    options; `strategy` may be any Optuna sampler too. Ctrl-C ends the search and keeps the best
    checked config; a second one raises. An error in one job stops no other. It is raised at the
    end, with all that was found as its `results`.
    """
    sizes = sizes or inline.pop("size", None)
    if isinstance(spec, str) and "{" in spec and "kernel" in spec and "(" in spec:
        from autotune.spec.inline import from_source

        spec = from_source(spec, **inline)
    elif inline:
        raise SpecError(f"tune: '{min(inline)}' is no option, or only one for source text")
    work, errors = list_work(listed(spec), listed(sizes))
    work = [each._replace(spec=each.spec.aiming_at(objective)) for each in work]
    check_strategy(strategy)
    numbers = {"trials": trials, "time": time, "timeout": timeout, "seed": seed + 1}
    for name, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise SpecError(f"{name}: must be a positive number")
    settings = Settings(strategy, trials, time, timeout, seed, storage, fresh)
    if not (time or trials) and work and all(each.listed for each in work):
        settings = replace(settings, seconds=usual_seconds(work))
    batch, outcomes = _Batch(work, db, settings, progress), list[Outcome]()
    if work:
        # Optuna is imported while the workers start.
        threading.Thread(target=import_module, args=("autotune.search.study",)).start()
    chosen = bool(listed(device) or listed(remote))
    for home in dict.fromkeys(None if chosen else each.device for each in work):
        if not batch.stopping.is_set():
            with connect_all(
                listed(device) or [home], listed(remote), remote_python
            ) as connections:
                outcomes += batch.run(connections, [w for w in work if chosen or w.device == home])
    results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
    _remember(results)
    errors += [outcome for outcome in outcomes if isinstance(outcome, AutotuneError)]
    errors += [DatabaseError(result.error) for result in results if result.error]
    if errors:
        errors[0].args = ("\n".join(dict.fromkeys(map(str, errors))),)
        errors[0].results = results
        raise errors[0]
    if work and not results:
        raise KeyboardInterrupt
    return results


@dataclass
class _Batch:
    """Jobs that share a time limit and a Ctrl-C. A *group* is connections to identical devices."""

    work: list[Work]
    """What has not been begun."""
    db: store.PathLike | None
    settings: Settings
    progress: Progress | None
    began: float = field(default_factory=time.monotonic)
    stopping: threading.Event = field(default_factory=threading.Event)

    def run(self, connections: Sequence[Connection], work: list[Work]) -> list[Outcome]:
        """`work` is the part for these devices."""
        self.work = [each for each in self.work if not any(each is own for own in work)]
        groups, lanes = defaultdict[object, list[Connection]](list), defaultdict[object, Any](list)
        for each in connections:
            groups[each.device.hardware, each.device.driver].append(each)
        for kind, group in groups.items():  # two runtimes on one CPU would time each other
            lanes[("cpu", group[0].remote) if group[0].device.is_cpu else kind].append(group)
        run = partial(self._run_lane, work=work, name_devices=len(groups) > 1)
        with _catching_ctrl_c(self.stopping), ThreadPoolExecutor(len(lanes)) as pool:
            try:
                each_lane = pool.map if len(lanes) > 1 else map
                return [*chain(*each_lane(run, lanes.values()))]
            except BaseException:
                self.stopping.set()
                raise
            finally:
                for connection in connections:
                    connection.abort()

    def _run_lane(
        self, groups: Iterable[list[Connection]], work: list[Work], name_devices: bool
    ) -> list[Outcome]:
        outcomes: list[Outcome] = []
        jobs, seconds = list(product(groups, work)), self.settings.seconds
        weights = sum(each.weight for each in (*self.work, *(own for _, own in jobs)))
        with closing(Sanitizer()) as sanitizer:
            for group, (spec, span, _, weight, _) in jobs:
                if self.stopping.is_set():
                    break
                device, title = group[0].device, f"{spec.name} {show(span.typed)}"
                title += f" on {device.hardware} ({device.driver})" * name_devices
                tell = partial(self.progress, title) if self.progress else lambda *_: None
                left = seconds and max(self.began + seconds - time.monotonic(), 1e-3)
                settings = replace(
                    self.settings, seconds=left and left * weight / max(weights, weight)
                )
                weights -= weight
                clock = Clock(settings.seconds, self.stopping)
                roots = store.locate(self.db, spec.folder)
                remember_spec(roots[0], spec)
                try:
                    planner = Planner(spec, device)
                    job = Job(planner, span.high, group, roots, settings, sanitizer, clock, tell)
                    # What is found for one part of a range stays if a later part fails.
                    for result in run_range(job, span) if span.ends else [run_stages(job)]:
                        outcomes.append(result)
                except Interrupted:
                    break
                except AutotuneError as error:
                    outcomes.append(error)
        return outcomes


@contextmanager
def _catching_ctrl_c(stopping: threading.Event) -> Iterator[None]:
    """The first Ctrl-C ends the searches. The second raises, as usual."""

    def on_ctrl_c(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stopping.set()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_ctrl_c))
        yield


def _remember(results: list[Result]) -> None:
    """Keep each kernel's latest results for `autotune report`."""
    for kernel in dict.fromkeys(result.kernel for result in results):
        data = {"results": [result.as_json() for result in results if result.kernel == kernel]}
        store.keep_in_cache(paths.user_cache() / "runs" / f"{kernel}.json", json.dumps(data))
