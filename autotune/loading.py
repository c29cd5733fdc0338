"""`load`. It lies above the runtime, which knows nothing of tuning."""

from collections.abc import Mapping
from typing import Any

import pyopencl as cl

from autotune.db.store import PathLike, locate
from autotune.errors import CallError, suggest
from autotune.model.trial import Size
from autotune.runtime.kernel import Kernel
from autotune.runtime.site import Site
from autotune.spec.model import TIME
from autotune.spec.read import SpecLike, read_spec

_OPTIONS = "time", "trials", "timeout", "strategy", "seed", "storage", "fresh"


def load(
    spec: SpecLike,
    queue: cl.CommandQueue,
    db: PathLike | None = None,
    *,
    strict: bool = False,
    tune: bool | Mapping[str, Any] = False,
    objective: str = TIME,
) -> Kernel:
    """A callable that runs the kernel on `queue` with the best known config for each size.

    With `tune`, a size is tuned and stored at its first call. That may be a mapping of options for
    `autotune.tune`, such as `{"time": 10}`.
    """
    if not isinstance(queue, cl.CommandQueue):
        raise CallError(f"load: expected a pyopencl CommandQueue, not {type(queue).__name__}")
    options = tune if isinstance(tune, Mapping) else {}
    for name in options.keys() - _OPTIONS:
        raise CallError(f"load: tune has the unknown option '{name}'; {suggest(name, _OPTIONS)}")
    read = read_spec(spec).aiming_at(objective)

    def tune_size(size: Size) -> None:
        from autotune.tuning import tune as tuning

        tuning.tune(read, size, device=queue, db=db, objective=objective, **options)

    wanted = tune or isinstance(tune, Mapping)
    return Kernel(Site(read, queue), locate(db, read.folder), strict, tune_size if wanted else None)
