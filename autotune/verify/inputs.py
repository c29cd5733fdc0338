"""A problem's inputs, and arrays fitted to a kernel's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotune.backend.bench.compare import Array
from autotune.errors import SpecError, suggest
from autotune.model.plan import INPUTS, Role, Slot
from autotune.spec.expr import Scope
from autotune.spec.model import Arg, Spec


def make_inputs(
    spec: Spec,
    slots: Sequence[Slot],
    scope: Scope,
    rng: np.random.Generator,
    given: Mapping[str, Any],
    *,
    signed: bool = True,
    resize: bool = False,
) -> dict[str, Array]:
    """`given` is from the spec's `inputs`. With `resize`, data of another size is cut to fit."""
    pairs = zip(spec.args, slots, strict=True)
    wanted = {slot.name: (arg, slot) for arg, slot in pairs if slot.role in INPUTS}
    where = spec.inputs.where if spec.inputs else spec.where
    if unknown := given.keys() - wanted.keys():
        raise SpecError(f"{where}: '{min(unknown)}' is no input; {suggest(min(unknown), wanted)}")
    inputs = {}
    for name, (arg, slot) in wanted.items():
        if name in given or arg.file:
            data = np.asarray(given[name] if name in given else _load(arg, spec))
            place = where if name in given else f"{spec.where}: {arg.file}"
            inputs[name] = fitted(_resized(data, slot) if resize else data, slot, place)
        elif arg.fill:
            inputs[name] = np.full(slot.shape, arg.fill(scope), slot.dtype)
        else:
            values = _random(slot, arg, scope, rng)
            inputs[name] = values if signed or arg.range else np.abs(values)
    return inputs


def _resized(data: Array, slot: Slot) -> Array:
    packed = data.dtype.names or data.dtype.kind == "c"
    return np.resize(data, slot.nbytes // data.itemsize if packed else slot.shape)


def _load(arg: Arg, spec: Spec) -> Any:
    try:
        return np.load(str(arg.file), allow_pickle=False)
    except (OSError, ValueError, EOFError) as problem:
        raise SpecError(
            f"{spec.where}: {arg.name}.file: cannot read {arg.file} as .npy: {problem}"
        ) from None


def _random(slot: Slot, arg: Arg, scope: Scope, rng: np.random.Generator) -> Array:
    bounds = [float(part(scope)) for part in arg.range]
    dtype = np.dtype(slot.dtype)
    try:
        if dtype.kind != "f":
            low, high = map(int, bounds or (1, 101))
            return rng.integers(low, high, slot.shape, dtype)
        if bounds:
            return rng.uniform(bounds[0], bounds[1], slot.shape).astype(dtype)
    except (ValueError, OverflowError) as problem:
        raise SpecError(
            f"{arg.range[0].where}: {problem}; write [low, high] within {dtype}"
        ) from None
    values = rng.random(slot.shape, np.float64 if dtype.itemsize == 8 else np.float32)
    flat = values.reshape(-1)
    for at in range(0, flat.size, 1 << 16):  # in pieces that stay in the cache
        part = flat[at : at + (1 << 16)]
        part *= 1.8
        part -= 0.9
        part += np.copysign(0.1, part)
    return values.astype(dtype, copy=False)


def fitted(value: Any, slot: Slot, where: str) -> Array:
    """An array in the slot's type and shape. Either may be flat where the other is not.

    Structs of several types stay as they are.
    """
    array = np.asarray(value)
    if names := array.dtype.names:
        array = np.ascontiguousarray(array)
        if array.itemsize != len(names) * array.dtype[0].itemsize or any(
            array.dtype[name] != array.dtype[0].base for name in names
        ):
            return _structs(array, slot, where)
        array = array.view(array.dtype[0]).reshape(*array.shape, -1)  # pyopencl's vector types
    if array.dtype.kind == "c" and slot.dtype.startswith("float"):
        array = np.stack([array.real, array.imag], axis=-1)
    if array.shape == (*slot.shape[:-1], 3) and slot.shape[-1] == 4:  # 3-vectors take the room of 4
        array = np.concatenate([array, np.zeros_like(array[..., :1])], axis=-1)
    ours, theirs = ([n for n in shape if n != 1] for shape in (slot.shape, array.shape))
    if array.dtype.kind not in "biuf":
        raise SpecError(f"{where}: {slot.name} must be an array of numbers, not {array.dtype}")
    if array.size != np.prod(slot.shape) or (ours != theirs and min(len(ours), len(theirs)) > 1):
        raise SpecError(
            f"{where}: {slot.name} has shape {array.shape}, but its arg has {slot.shape}"
        )
    if array.dtype.kind == "f" and "int" in slot.dtype and (array != np.rint(array)).any():
        raise SpecError(f"{where}: {slot.name} is {slot.dtype}, but has fractions; round it")
    try:
        with np.errstate(all="ignore", invalid="ignore" if "float" in slot.dtype else "raise"):
            return np.ascontiguousarray(array, slot.dtype).reshape(slot.shape)
    except FloatingPointError:
        raise SpecError(f"{where}: {slot.name} has values beyond {slot.dtype}; clip it") from None


def _structs(array: Array, slot: Slot, where: str) -> Array:
    if array.nbytes != slot.nbytes:
        raise SpecError(
            f"{where}: {slot.name} is {array.size:,} structs of {array.itemsize} bytes, but its arg "
            f"has {slot.nbytes:,} bytes; give the fields the kernel's types, with align=True"
        )
    return array


def scalars_of(slots: Sequence[Slot]) -> dict[str, Any]:
    """As the kernel gets them: a float is rounded to its type."""
    values = {
        slot.name: np.array(slot.value, slot.dtype) for slot in slots if slot.role == Role.SCALAR
    }
    return {name: value if value.ndim else value.item() for name, value in values.items()}
