"""The jobs of a run, and each one's part of its time."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from autotune import paths
from autotune.db.find import warn_once
from autotune.errors import AutotuneError, SpecError
from autotune.model.device import Device
from autotune.spec.model import Range, Spec
from autotune.spec.read import SpecLike, read_spec
from autotune.tuning.folder import MANIFEST, read_manifest, specs_in

_EVENLY = 0.2
"""So much of the time is shared evenly, so that a kernel that is rare in the program gets some."""
_USUAL_S, _EACH_S = 60.0, 2.0
_BUSIEST = 64
_RANGE = 8.0
"""The weight of a range, beside that of one size."""


class Work(NamedTuple):
    spec: Spec
    span: Range
    device: Device | None = None
    """The one that it was captured on."""
    weight: float = 1.0
    listed: bool = False
    """Whether it was found in a capture's folder, and not named."""


def _is_folder(spec: SpecLike) -> bool:
    """A bundled kernel's name means that kernel, unless a capture has it."""
    if isinstance(spec, Spec) or not os.path.isdir(spec):
        return False
    return spec not in paths.bundled_specs() or os.path.isfile(os.path.join(spec, MANIFEST))


def list_work(
    specs: Sequence[SpecLike], sizes: Sequence[Mapping[str, Any]]
) -> tuple[list[Work], list[AutotuneError]]:
    """Captured kernels come last, by their time in the program. Also gives the specs' errors."""
    plain, timed, errors = list[Work](), list[Work](), list[AutotuneError]()
    manifest_in = cache(read_manifest)
    for named in specs:
        found: Sequence[SpecLike] = [named]
        try:
            if folder := _is_folder(named):
                found = specs_in(str(named))
        except SpecError as error:
            errors.append(error)
            continue
        for each in found:
            try:
                spec = read_spec(each)
                captured = manifest_in(spec.folder).get(spec.name) if spec.folder else None
                for span in spec.ranges_from(sizes):
                    if not captured:
                        plain.append(Work(spec, span, weight=_RANGE if span.ends else 1.0))
                        continue
                    seconds = sum(site.seconds for site in captured.sites if site.size == span.high)
                    timed.append(Work(spec, span, captured.on, seconds, folder))
            except SpecError as error:
                errors.append(error)
    return plain + _by_time(timed), errors


def _by_time(work: list[Work]) -> list[Work]:
    """Their weights, from seconds to a mean of 1."""
    work = sorted(work, key=lambda each: -each.weight)
    first = {each.spec.path: each for each in reversed(work)}
    kept = [
        each
        for at, each in enumerate(work)
        if at < _BUSIEST or first[each.spec.path] is each or not each.listed
    ]
    if len(kept) < len(work):
        rest = f"{len(work) - len(kept)} sizes that took the least time"
        warn_once(f"leaving out the {rest}; name a spec to tune all of its sizes")
    mean = sum(each.weight for each in kept) / max(len(kept), 1) or 1
    return [each._replace(weight=_EVENLY + (1 - _EVENLY) * each.weight / mean) for each in kept]


def usual_seconds(work: Sequence[Work]) -> float:
    """For a capture, unless the user gives a time or a number of trials."""
    return _USUAL_S + _EACH_S * len(work)
