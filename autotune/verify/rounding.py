"""How far rounding alone may move each element of an output.

A difference of near-equal numbers, or a float that is rounded to an integer at a tie, has no one
right value. Such elements show themselves when the reference gets slightly different inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from autotune.backend.bench.compare import Array
from autotune.errors import SpecError
from autotune.model.plan import Role
from autotune.spec.views import leaves
from autotune.verify.reference import Arrays, Slots

Rerun = Callable[[Arrays, Slots], Arrays]
"""The reference's values for other inputs and scalars."""
FEW = 32
_FLOAT_NUDGE, _DOUBLE_NUDGE = 2.0**-21, 2.0**-46
"""A few units in the last place."""
_TIE_NUDGE = 2.0**-17
"""More, since a tie is met after several roundings, and often after a large offset was added."""
_SCALE_NUDGE = 2.0**-7


def _nudged(
    inputs: Arrays, slots: Slots, kinds: str, nudge: float
) -> Iterator[tuple[Arrays, Slots]]:
    """Random changes in opposite pairs, then all up and all down, to the numbers of these kinds."""

    def moved(value: Any, step: float, rng: np.random.Generator | None) -> Any:
        if (array := np.asarray(value)).dtype.names:
            for _, leaf in leaves(array := array.copy()):
                leaf[...] = moved(leaf, step, rng) if leaf.dtype.kind == "f" else leaf
            return array
        wide = np.result_type(array.dtype, np.float32) if array.dtype.kind == "f" else np.float64
        noise = rng.uniform(-1, 1, array.shape).astype(wide) if rng else 1
        return (array + array.astype(wide) * noise * step).astype(wide)

    arrays = [
        name for name, array in inputs.items() if array.dtype.kind in kinds.replace("f", "fV")
    ]
    scalars = [s for s in slots if s.role == Role.SCALAR and "f" in kinds and "float" in s.dtype]
    for seed in (1, 2, 0) if arrays or scalars else ():
        for step in (nudge, -nudge):
            rng = np.random.default_rng(seed) if seed else None
            changed = inputs | {name: moved(inputs[name], step, rng) for name in arrays}
            new = {s.name: s._replace(value=moved(s.value, step, rng).tolist()) for s in scalars}
            yield changed, tuple(new.get(slot.name, slot) for slot in slots)


def _shift(rerun: Rerun, name: str, want: Array, cases: Iterator[tuple[Arrays, Slots]]) -> Array:
    """The most that each element moves. A reference may refuse floats where it expects integers."""
    most = np.zeros(want.shape, np.float32 if want.itemsize < 8 else np.float64)
    with suppress(SpecError), np.errstate(all="ignore"):
        for case in cases:
            if (moved := rerun(*case).get(name)) is None or moved.shape != want.shape:
                break
            shift = np.abs(np.subtract(moved, want, dtype=np.float64))
            shift[np.isnan(shift)] = np.inf
            shift[(moved == want) | ((moved != moved) & (want != want))] = 0
            np.maximum(most, shift, out=most, casting="same_kind")
    return most


def leeway(
    rerun: Rerun, inputs: Arrays, slots: Slots, name: str, want: Array, in_floats: bool
) -> Array:
    """`in_floats` says that the kernel may compute in floats even on integer inputs."""
    singles = [n for n, array in inputs.items() if array.dtype.kind == "f" and array.itemsize < 8]
    doubles = inputs | {name: inputs[name].astype(np.float64) for name in singles}
    own = _shift(rerun, name, want, iter([(doubles, slots)] * bool(singles)))  # the reference's
    if want.dtype.kind != "f":
        most = _shift(rerun, name, want, _nudged(inputs, slots, "f", _TIE_NUDGE))
        if in_floats:  # a larger move is an index or a bit pattern that went astray
            most += _shift(rerun, name, want, _nudged(inputs, slots, "iu", _TIE_NUDGE)) == 1
        return np.asarray(np.maximum(most, own))
    nudge = _FLOAT_NUDGE if singles or want.itemsize < 8 else _DOUBLE_NUDGE
    most = np.maximum(_shift(rerun, name, want, _nudged(inputs, slots, "f", nudge)), own / 2)
    with np.errstate(all="ignore"):  # next to a pole, anything can come out
        return np.where((most > np.abs(want)) & (np.abs(want) > 1), np.inf, 4 * most)


def scales(rerun: Rerun, inputs: Arrays, slots: Slots, few: Arrays) -> dict[str, float]:
    """A lone sum may be near zero by chance. How it moves with its inputs shows its terms' scale."""
    try:
        moved = rerun(next(_nudged(inputs, slots, "f", _SCALE_NUDGE / 2))[0], slots)
    except (SpecError, StopIteration):
        return {}
    found = {}
    for name, values in few.items():
        want = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
        with np.errstate(all="ignore"):
            shift = np.nan_to_num(np.abs(moved[name] - want), posinf=0)
        # Capped, so that an error of 1% still fails.
        cap = np.median(np.abs(want)) * (1 if values.itemsize == 2 else 30)
        found[name] = float(min(np.median(shift) / _SCALE_NUDGE * 12**0.5, cap))
    return found
