"""A Python value that is passed to a kernel, as the keys of a spec's argument."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autotune.errors import SpecError
from autotune.model.plan import IMAGE_RANKS
from autotune.spec import dtypes, fields
from autotune.spec.agreement import (
    holds,
    lacks_fourth_lane,
    misread_image,
    reinterprets,
    texel_suffixes,
)
from autotune.spec.frontend.facts import IMAGE, VALUE, Kernel, Parameter, dtype_of
from autotune.spec.infer import layout_of
from autotune.spec.views import Array, as_struct

Keys = dict[str, Any]


def _declared(parameter: Parameter) -> Any:
    return parameter.layout and dtype_of(parameter.layout)


def is_written_out(parameter: Parameter, value: Any) -> bool:
    """Whether it is an argument as a YAML spec has it. A mapping may also be a struct's fields."""
    if not isinstance(value, Mapping):
        return False
    if parameter.kind != VALUE or not isinstance(parameter.layout, dict):
        return True
    return bool(value.keys() & {"dtype", "bytes"} - {*parameter.layout["names"]})


def _nested(value: Any) -> Any:
    if isinstance(value, np.void | np.ndarray) and value.dtype.names and not value.shape:
        return {name: _nested(value[name]) for name in value.dtype.names}
    if isinstance(value, Mapping):
        return {name: _nested(part) for name, part in value.items()}
    if isinstance(value, list | tuple) or np.ndim(value):
        return [*map(_nested, value)]
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def scalar_keys(parameter: Parameter, value: Any, where: str) -> Keys:
    """A number takes the kernel's type, unless it has one of its own that the kernel can read."""
    declared, own = _declared(parameter), getattr(value, "dtype", None)
    if declared is not None and declared.names:
        if own is not None and own.names:
            value = _as_struct(np.asarray(value).reshape(1), parameter, where)[0]
        return {"dtype": parameter.type, "value": _nested(value)}
    if np.iscomplexobj(value):
        wide = own == np.complex128 if declared is None else declared.base == np.float64
        return {"dtype": "complex128" if wide else "complex64", "value": [value.real, value.imag]}
    whole = isinstance(value, int | np.integer)
    dtype = "int32" if whole else "float32"
    if declared is not None:
        dtype = dtypes.spell(declared.base.name, (*declared.shape, 1)[0])
    if own is not None and own.name == "bfloat16":
        return {"dtype": own.name, "value": float(value)}
    if isinstance(value, np.generic) and not value.dtype.names:
        floating = value.dtype.kind == "f"
        alike = declared is None or (
            value.itemsize == declared.itemsize and floating == (declared.base.kind == "f")
        )
        if alike or (floating and declared.base.kind != "f"):
            dtype = value.dtype.name
    return {"dtype": dtype, "value": fields.listed(value)}


def _as_struct(array: Array, parameter: Parameter, where: str) -> Array:
    try:
        return as_struct(array, _declared(parameter))
    except ValueError as problem:
        raise SpecError(f"{where}: is a {parameter.type}, and {problem}") from None


def array_keys(
    parameter: Parameter, array: Array, length: Callable[[int], Any], where: str
) -> tuple[Keys, Array]:
    """`length` spells an axis. Structs come back in the kernel's layout."""
    declared, lanes = _declared(parameter), 1
    if array.dtype.names and declared is not None and declared.names:
        array, shape, dtype = _as_struct(array, parameter, where), array.shape, parameter.type
    elif array.dtype.name in dtypes.STORED_AS:
        shape, dtype = array.shape, array.dtype.name
    elif array.dtype.kind in "iufV":
        shape, base = layout_of(array)
        dtype = base.name
    else:
        raise SpecError(f"{where}: give an array of numbers, or None for NULL, not {array.dtype}")
    keys: Keys = {}
    if parameter.kind == IMAGE:
        rank = IMAGE_RANKS.get(parameter.image, 2)
        shape, lanes = shape[:rank], (*shape[rank:], 1)[0]
        keys["image"] = parameter.image
    elif array.flags.f_contiguous and not array.flags.c_contiguous and shape == array.shape:
        keys["order"] = "f"
    return keys | {
        "dtype": dtypes.spell(dtype, lanes),
        "shape": [*map(length, shape)] or [1],
    }, array


def _may_be_fractions(array: Array) -> bool:
    return bool((dtype := layout_of(array)[1]).kind in "iu" and dtype.itemsize <= 2)


def fraction_keys(kernel: Kernel, index: int, array: Array) -> Keys:
    """An image of small integers is normalised if the kernel takes floats from it."""
    if kernel.parameters[index].kind != IMAGE or not _may_be_fractions(array):
        return {}
    kinds = {suffix in "fh" for suffix in texel_suffixes(kernel, index)}
    return {"normalized": kinds.pop()} if len(kinds) == 1 else {}


def check_elements(kernel: Kernel, index: int, array: Array, where: str) -> None:
    declared, given = _declared(parameter := kernel.parameters[index]), layout_of(array)[1]
    if parameter.kind == IMAGE and not _may_be_fractions(array):
        if call := misread_image(kernel, index, given.kind == "f"):
            wanted = {"i": "int32", "ui": "uint32"}.get(call.partition("image")[2], "float32")
            raise SpecError(
                f"{where}: is {array.dtype}, but the kernel uses {call} on it; "
                f"convert it with .astype(np.{wanted})"
            )
    elif (
        declared is not None
        and lacks_fourth_lane(declared, given, array.shape)
        and not reinterprets(kernel, index, given)
    ):
        raise SpecError(
            f"{where}: has rows of 3, but a {parameter.type} takes the room of 4 "
            f"{dtypes.c_name(given.name)}s; pad it to the shape {(*array.shape[:-1], 4)}"
        )
    if (
        given.kind not in "iuf"
        or declared is None
        or declared.base.names
        or holds(declared.base, given, array.dtype.name)
    ):
        return
    if not reinterprets(kernel, index, given):
        wanted = declared.base.name
        if array.dtype.kind == "c" and declared.base.kind == "f":
            wanted = f"complex{16 * declared.base.itemsize}"
        raise SpecError(
            f"{where}: is {array.dtype}, but the kernel takes {parameter.type}; "
            f"convert it with .astype(np.{wanted})"
        )


def place_in(part: Array, whole: Array) -> int | None:
    """The element of `whole` at which a view of it starts, if both lie in memory without gaps."""
    start = part.ctypes.data - whole.ctypes.data
    inside = part.size and 0 <= start <= whole.nbytes - part.nbytes and not start % whole.itemsize
    return start // whole.itemsize if inside and part.flags.forc and whole.flags.forc else None
