"""A problem's inputs, and what the reference makes of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotune.errors import SpecError, suggest
from autotune.launch import INPUTS, Slot
from autotune.opencl.compare import Array
from autotune.spec.expr import Scope
from autotune.spec.model import Arg, Spec
from autotune.trial import Config, Size


def make_inputs(
    spec: Spec,
    size: Size,
    slots: Sequence[Slot],
    scope: Scope,
    rng: np.random.Generator,
    signed: bool = True,
) -> dict[str, Array]:
    wanted = {
        slot.name: (arg, slot)
        for arg, slot in zip(spec.args, slots, strict=True)
        if slot.role in INPUTS
    }
    given: Any = {}
    if spec.inputs:
        given = spec.inputs(size, {"rng": rng})
        if not isinstance(given, Mapping):
            raise SpecError(f"{spec.inputs.where}: must return a dict of arrays by name")
        if unknown := given.keys() - wanted.keys():
            raise SpecError(
                f"{spec.inputs.where}: '{min(unknown)}' is no input; "
                f"{suggest(str(min(unknown)), wanted)}"
            )
    inputs = {}
    for name, (arg, slot) in wanted.items():
        if spec.inputs and name in given:
            inputs[name] = fitted(given[name], slot, spec.inputs.where)
        elif arg.file:
            inputs[name] = fitted(_load(arg, spec), slot, f"{spec.where}: {arg.file}")
        elif arg.fill:
            inputs[name] = np.full(slot.shape, arg.fill(scope), slot.dtype)
        else:
            values = _random(slot, arg, scope, rng)
            inputs[name] = values if signed or arg.range else np.abs(values)
    return inputs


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
    """An array in the slot's type and shape. Either may be flat where the other is not."""
    array = np.asarray(value)
    if array.dtype.names:  # pyopencl's vector types
        array = np.ascontiguousarray(array).view(array.dtype[0]).reshape(*array.shape, -1)
    if array.dtype.kind == "c" and slot.dtype.startswith("float"):
        array = np.stack([array.real, array.imag], axis=-1)
    if array.shape == (*slot.shape[:-1], 3) and slot.shape[-1] == 4:  # 3-vectors take the room of 4
        array = np.concatenate([array, np.zeros_like(array[..., :1])], axis=-1)
    ours, theirs = ([n for n in shape if n != 1] for shape in (slot.shape, array.shape))
    if array.dtype.kind not in "biuf":
        raise SpecError(
            f"{where}: {slot.name} must be an array of numbers, not {type(value).__name__}"
        )
    if array.size != np.prod(slot.shape) or (ours != theirs and min(len(ours), len(theirs)) > 1):
        raise SpecError(
            f"{where}: {slot.name} has shape {array.shape}, but its arg has {slot.shape}"
        )
    if (
        array.dtype.kind == "f"
        and not slot.dtype.startswith("float")
        and not np.array_equal(array, np.rint(array))
    ):
        raise SpecError(f"{where}: {slot.name} is {slot.dtype}, but has fractions; round it")
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(array, slot.dtype).reshape(slot.shape)


def scalars_of(slots: Sequence[Slot]) -> dict[str, Any]:
    """As the kernel gets them: a float is rounded to its type."""
    values = {
        slot.name: np.array(slot.value, slot.dtype) for slot in slots if slot.role == "scalar"
    }
    return {name: value if value.ndim else value.item() for name, value in values.items()}


def by_name(result: Any, names: Sequence[str], where: str) -> dict[str, Any]:
    """What a reference or a finish step returned, as a dict."""
    if result is None:
        raise SpecError(f"{where}: returned nothing; return the output, or a dict of outputs")
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple) and len(result) == len(names) > 1:
        return dict(zip(names, result, strict=True))
    return {names[0]: result}


def run_reference(
    spec: Spec, size: Size, slots: Sequence[Slot], inputs: Mapping[str, Array], names: Sequence[str]
) -> dict[str, Any]:
    assert spec.reference
    # Copies, as it may work in place; and numpy sums halves in half precision.
    arrays = {
        name: array.astype("float32" if array.dtype == "float16" else array.dtype)
        for name, array in inputs.items()
    }
    with np.errstate(all="ignore"):
        return by_name(
            spec.reference(arrays | scalars_of(slots), size), names, spec.reference.where
        )


def finished(
    spec: Spec, size: Size, config: Config, slots: Sequence[Slot], outputs: dict[str, Array]
) -> Any:
    """What the spec's host step makes of a launch's outputs."""
    assert spec.finish
    with np.errstate(all="ignore"):
        return spec.finish(outputs | scalars_of(slots), {**config, **size})
