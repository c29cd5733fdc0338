"""Whether an array of one type may be passed for a pointer to another."""

import re
from typing import Any

import numpy as np

from autotune.spec import dtypes
from autotune.spec.frontend.facts import Kernel


def holds(declared: np.dtype[Any], given: np.dtype[Any], element: str = "") -> bool:
    """Both are types of single numbers. `element` is what `given` stands for, as in a `Slot`."""
    if declared.itemsize == 1:  # a pointer to bytes
        return True
    if (
        declared.kind in "iu" and given.itemsize == 1 and element != "bool"
    ):  # packed pixels, weights
        return True
    if declared.itemsize != given.itemsize:
        return False
    if declared.itemsize == 2:  # half and ushort store each other's bits
        return not (declared.kind == "f" and element == "bfloat16")
    return (declared.kind == "f") == (given.kind == "f")


def reinterprets(kernel: Kernel, index: int, given: np.dtype[Any]) -> bool:
    """Whether a studied kernel never uses that pointer, or may use it as one to the given type."""
    parameter, name = kernel.parameters[index], dtypes.C_NAMES.get(given.name, "bool")
    stem = name.removeprefix("u")
    if re.search(rf"\b(u?{stem}\d*|u?char|void) \*\)[(&]*{parameter.name}\b", kernel.code):
        return True
    casts = re.search(rf"__builtin_astype\(.*, u?{stem}\d*\)|\bunion\b", kernel.code)
    return bool(casts) or not (parameter.reads or parameter.writes)
