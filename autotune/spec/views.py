"""An array as users see it, and as it lies in memory.

In between it is *laid out*: in the memory's order and with a last axis for lanes, but still of a type
that numpy computes with. So a bfloat16 is a float32, a bool a bool, and a struct a structured element.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from autotune.model.plan import Slot
from autotune.spec import dtypes
from autotune.spec.model import Arg

Array = np.ndarray[Any, Any]


def turned(arg: Arg, array: Array) -> Array:
    """Between the users' order of axes and the memory's. A flat array is in the memory's already."""
    rank = len(arg.shape)
    if arg.order != "f" or array.ndim < rank:
        return array
    return array.transpose(*range(rank)[::-1], *range(rank, array.ndim))


def seen(arg: Arg, slot: Slot, array: Array) -> Array:
    """A laid-out array as users see it."""
    if slot.element.startswith("complex"):
        array = np.ascontiguousarray(array).view(f"c{2 * array.itemsize}")[..., 0]
    return turned(arg, array)


def from_memory(arg: Arg, slot: Slot, memory: Array) -> Array:
    if arg.struct is not None:
        return memory.view(arg.struct)[..., 0]
    if slot.element == "bfloat16":
        return np.asarray(dtypes.from_bfloat16(memory))
    return memory != 0 if slot.element == "bool" else memory


def to_memory(slot: Slot, array: Array) -> Array:
    """The bytes of a laid-out array."""
    if slot.element == "bfloat16" and array.dtype.kind == "f":
        array = dtypes.to_bfloat16(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def scalar(arg: Arg, slot: Slot) -> Any:
    """As the kernel gets it: a float is rounded to its type."""
    if arg.struct is not None:
        return np.frombuffer(bytes(slot.value), np.dtype((np.record, arg.struct)))[0]
    value = seen(arg, slot, from_memory(arg, slot, np.array(slot.value, slot.dtype)))
    return value if value.ndim else value.item()


def leaves(array: Array, path: str = "") -> Iterator[tuple[str, Array]]:
    """Views of the fields that hold numbers. pyopencl gives a 3-vector a fourth, which holds anything."""
    for name in (names := array.dtype.names or ()):
        if array[name].dtype.names:
            yield from leaves(array[name], f"{path}.{name}")
        elif array[name].dtype.kind in "biufc" and (name, len(names)) != ("padding0", 4):
            yield f"{path}.{name}", array[name]


def same_struct(one: np.dtype[Any], other: np.dtype[Any]) -> bool:
    """Whether each number of one struct type is the same number in the other."""

    def numbers(dtype: np.dtype[Any]) -> set[tuple[int, bool, int]]:
        base, found = np.zeros(1, dtype), set()
        for _, leaf in leaves(base):
            width = leaf.real.itemsize
            for index in np.ndindex(leaf.shape):
                start = leaf.ctypes.data - base.ctypes.data + int(np.dot(index, leaf.strides))
                parts = range(start, start + leaf.itemsize, width)
                found |= {(part, leaf.dtype.kind in "fc", width) for part in parts}
        return found

    ours, theirs = numbers(one), numbers(other)
    shuffled = one.names != other.names and {*(one.names or ())} == {*(other.names or ())}
    return one.itemsize == other.itemsize and (ours <= theirs or theirs <= ours) and not shuffled


def as_struct(array: Array, layout: np.dtype[Any]) -> Array:
    """In the kernel's layout: as it lies if it agrees, and else field by field. Raises ValueError."""
    if same_struct(array.dtype, layout):
        return np.ascontiguousarray(array).view(layout)
    made = np.zeros(array.shape, layout)
    ours, theirs = dict(leaves(made)), dict(leaves(array))
    if ours.keys() != theirs.keys():
        raise ValueError(f"must have the fields {', '.join(path[1:] for path in ours)}")
    for path, leaf in ours.items():
        leaf[...] = theirs[path]
    return made
