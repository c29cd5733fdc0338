"""`tune`: every spec at every size on every device."""

from __future__ import annotations

import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from autotune import paths
from autotune.backend.connection import Connection, Interrupted, connect_all
from autotune.clock import Clock
from autotune.db import store
from autotune.db.specs import remember_spec
from autotune.errors import AutotuneError, DatabaseError, SpecError
from autotune.model.trial import Size, Trial, show
from autotune.search import check_strategy
from autotune.spec.fields import listed
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.spec.read import SpecLike, read_spec
from autotune.tuning.explore import Settings
from autotune.tuning.job import Job, run_stages
from autotune.tuning.result import Result
from autotune.verify.sanitizer import Sanitizer

Progress = Callable[[str, str, Sequence[Trial], float | None], None]
"""Told a job's title, its step, its trials so far and the best time in milliseconds."""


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
    progress: Progress | None = None,
    **inline: Any,
) -> list[Result]:
    """Tune, store the winners, and return one result for each spec, size and kind of device.

    `spec` is a bundled kernel's name, a path, a list of those, or OpenCL source. With source, pass
    `args`, `reference` and `global_size` as for `autotune.from_source`. `device` is an index, part
    of a name, a pyopencl device or queue, or a list of those. The rest are `autotune run`'s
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
    work, errors = list[tuple[Spec, Size]](), list[AutotuneError]()
    for each in listed(spec):
        try:
            work += [
                (read, size)
                for read in [read_spec(each)]
                for size in read.sizes_from(listed(sizes))
            ]
        except SpecError as error:
            errors.append(error)
    check_strategy(strategy)
    numbers = {"trials": trials, "time": time, "timeout": timeout, "seed": seed + 1}
    for name, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise SpecError(f"{name}: must be a positive number")
    settings = Settings(strategy, trials, time, timeout, seed, storage, fresh)
    targets = listed(device), listed(remote), remote_python
    outcomes = _tune_all(work, *targets, db, settings, progress) if work else []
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


def _tune_all(
    work: list[tuple[Spec, Size]],
    devices: list[Any],
    remotes: list[str],
    python: str,
    db: store.PathLike | None,
    settings: Settings,
    progress: Progress | None,
) -> list[Outcome]:
    end = time.monotonic() + (settings.seconds or math.inf)
    # Optuna is imported while the workers start.
    threading.Thread(target=import_module, args=("autotune.search.study",)).start()
    with connect_all(devices, remotes, python) as connections:
        groups: dict[tuple[str, str], list[Connection]] = {}
        for connection in connections:
            groups.setdefault((connection.device.hardware, connection.device.driver), []).append(
                connection
            )
        with _catching_ctrl_c() as stopping:
            run = partial(_tune_group, work, db, settings, end, stopping, progress, len(groups) > 1)
            # Two runtimes on one CPU would time each other, so they take turns.
            lanes: dict[object, list[list[Connection]]] = {}
            for key, group in groups.items():
                lanes.setdefault(
                    ("cpu", group[0].remote) if group[0].device.is_cpu else key, []
                ).append(group)
            if len(lanes) == 1:
                return run(list(groups.values()))
            with ThreadPoolExecutor(len(lanes)) as pool:
                try:
                    return [
                        result for results in pool.map(run, lanes.values()) for result in results
                    ]
                finally:
                    stopping.set()
                    for connection in connections:
                        connection.abort()


def _tune_group(
    work: list[tuple[Spec, Size]],
    db: store.PathLike | None,
    settings: Settings,
    end: float,
    stopping: threading.Event,
    progress: Progress | None,
    name_device: bool,
    groups: list[list[Connection]],
) -> list[Outcome]:
    results: list[Outcome] = []
    jobs = [(connections, spec, size) for connections in groups for spec, size in work]
    with closing(Sanitizer()) as sanitizer:
        for done, (connections, spec, size) in enumerate(jobs):
            if stopping.is_set():
                break
            device = connections[0].device
            title = (
                f"{spec.name} {show(size)}"
                + f" on {device.hardware} ({device.driver})" * name_device
            )
            share = settings.seconds and max(end - time.monotonic(), 1e-3) / (len(jobs) - done)
            tell = partial(progress, title) if progress else lambda *_: None
            roots = store.locate(db, spec.folder)
            remember_spec(roots[0], spec)
            own = replace(settings, seconds=share)
            planner, clock = Planner(spec, device), Clock(share, stopping)
            try:
                results.append(
                    run_stages(Job(planner, size, connections, roots, own, sanitizer, clock, tell))
                )
            except Interrupted:
                break
            except AutotuneError as error:
                results.append(error)
    return results


@contextmanager
def _catching_ctrl_c() -> Iterator[threading.Event]:
    """The first Ctrl-C ends the searches. The second raises, as usual."""
    stopping = threading.Event()

    def on_ctrl_c(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stopping.set()

    if threading.current_thread() is not threading.main_thread():
        yield stopping
        return
    before = signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield stopping
    finally:
        signal.signal(signal.SIGINT, before)


def _remember(results: list[Result]) -> None:
    """Keep each kernel's latest results for `autotune report`."""
    for kernel in dict.fromkeys(result.kernel for result in results):
        with suppress(OSError):
            (folder := paths.user_cache() / "runs").mkdir(parents=True, exist_ok=True)
            data = {"results": [result.as_json() for result in results if result.kernel == kernel]}
            store.write_atomically(folder / f"{kernel}.json", json.dumps(data))
