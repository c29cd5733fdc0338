"""A problem's inputs, and arrays fitted to a kernel's arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotune.backend.bench.compare import Array
from autotune.errors import SpecError, suggest
from autotune.model.plan import INPUTS, Role, Slot
from autotune.spec import dtypes
from autotune.spec.expr import Scope
from autotune.spec.model import Arg, Spec
from autotune.spec.views import as_struct, leaves, scalar, to_memory, turned

_COMPUTED_AS = {"bfloat16": "float32", "bool": "bool"}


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
    """Laid out, as `given` is. With `resize`, data of another size is cut to fit."""
    pairs = zip(spec.args, slots, strict=True)
    wanted = {slot.name: (arg, slot) for arg, slot in pairs if slot.role in INPUTS}
    where = spec.inputs.where if spec.inputs else spec.where
    if unknown := given.keys() - wanted.keys():
        raise SpecError(f"{where}: '{min(unknown)}' is no input; {suggest(min(unknown), wanted)}")
    inputs = {}
    for name, (arg, slot) in wanted.items():
        if name in given or arg.file:
            place = where if name in given else f"{spec.where}: {arg.file}"
            data = given[name] if name in given else laid_out(arg, _load(arg, spec), place)
            inputs[name] = fitted(_resized(data, slot) if resize else data, slot, place)
            if arg.struct is not None:
                inputs[name] = (
                    to_memory(slot, inputs[name]).view(arg.struct).reshape(slot.shape[:-1])
                )
        elif arg.struct is not None:
            inputs[name] = np.zeros(slot.shape[:-1], arg.struct)
            for _, leaf in leaves(inputs[name]):
                like = Slot(name, slot.role, leaf.dtype.name, leaf.shape)
                leaf[...] = _drawn(like, arg, scope, rng, signed)
        else:
            like = slot._replace(dtype=_COMPUTED_AS.get(slot.element, slot.dtype))
            values = _drawn(like, arg, scope, rng, signed)
            inputs[name] = fitted(values, slot, where) if slot.element else values
    return inputs


def laid_out(arg: Arg, value: Any, where: str) -> Array:
    """A user's array in the order of the memory, and structs in the kernel's layout."""
    array = turned(arg, np.asanyarray(value))
    try:
        return (
            array if arg.struct is None or not array.dtype.names else as_struct(array, arg.struct)
        )
    except ValueError as problem:
        raise SpecError(f"{where}: {arg.name} is an array of {arg.dtype}, and {problem}") from None


def _drawn(slot: Slot, arg: Arg, scope: Scope, rng: np.random.Generator, signed: bool) -> Array:
    if arg.fill:
        values = np.full(slot.shape, arg.fill(scope), slot.dtype)
        if slot.element.startswith("complex"):
            values[..., 1] = 0
        return values
    if slot.dtype == "bool":
        return rng.integers(2, size=slot.shape).astype(bool)
    values = _random(slot, arg, scope, rng)
    return values if signed or arg.range else np.abs(values)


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
            usual = (np.iinfo(dtype).min, np.iinfo(dtype).max + 1) if slot.normalized else (1, 101)
            low, high = map(int, bounds or usual)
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
    if slot.element in _COMPUTED_AS:
        if array.dtype.name in ("uint16", "bfloat16") and slot.element == "bfloat16":
            array = dtypes.from_bfloat16(array.view(np.uint16))
        array = fitted(array, slot._replace(dtype=_COMPUTED_AS[slot.element], element=""), where)
        return array if slot.element == "bool" else dtypes.from_bfloat16(dtypes.to_bfloat16(array))
    if slot.element.startswith("complex") and array.size * 2 == np.prod(slot.shape):
        array = array if array.dtype.names else array.astype(np.result_type(array, np.complex64))
    if names := array.dtype.names:
        array = np.ascontiguousarray(array)
        uneven = any(array.dtype[name] != array.dtype[0].base for name in names)
        as_bytes = slot.dtype == "uint8" and array.dtype[0] != slot.dtype
        if uneven or as_bytes or array.itemsize != len(names) * array.dtype[0].itemsize:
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


def scalars_of(spec: Spec, slots: Sequence[Slot]) -> dict[str, Any]:
    """As the kernel gets them. A NULL pointer is None."""
    args = {arg.name: arg for arg in spec.args}
    values = {s.name: scalar(args[s.name], s) for s in slots if s.role == Role.SCALAR}
    return values | {slot.name: None for slot in slots if slot.role == Role.NULL}
