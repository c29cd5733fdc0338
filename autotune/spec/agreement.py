"""Whether an array of one type may be passed for a pointer to another."""

import re
from typing import Any

import numpy as np

from autotune.spec import dtypes
from autotune.spec.frontend.facts import Kernel, functions_in
from autotune.spec.source import split_arguments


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


def texel_suffixes(kernel: Kernel, index: int) -> set[str]:
    """Of the calls that read or write an image, in the kernel and in those that it is passed to."""
    functions, found = functions_in(kernel.code), set()
    for function, name in (reached := [(kernel.name, kernel.parameters[index].name)]):
        body = functions.get(function, ([], ""))[1]
        for call in re.finditer(r"\b(\w+)\(", body):
            texel = re.fullmatch(r"(?:read|write)_image(f|h|i|ui)", call[1])
            if not texel and call[1] not in functions:
                continue
            given = [each.strip("()") for each in split_arguments(body, call.end() - 1)]
            if texel and given[:1] == [name]:
                found.add(texel[1])
            elif not texel:
                pairs = zip(functions[call[1]][0], given, strict=False)
                reached += {(call[1], taken) for taken, it in pairs if it == name} - {*reached}
    return found


def misread_image(kernel: Kernel, index: int, fractions: bool) -> str:
    """The call that gives garbage, if none suits an image of floats or fractions, or else of integers."""
    suffixes, parameter = texel_suffixes(kernel, index), kernel.parameters[index]
    if not suffixes or any((suffix in "fh") == fractions for suffix in suffixes):
        return ""
    return f"{'read' if parameter.reads else 'write'}_image{min(suffixes)}"


def lacks_fourth_lane(
    declared: np.dtype[Any], given: np.dtype[Any], shape: tuple[int, ...]
) -> bool:
    """Whether rows of 3 are given for 3-vectors, which take the room of 4."""
    return declared.shape == shape[1:][-1:] == (3,) and declared.base == given


def reinterprets(kernel: Kernel, index: int, given: np.dtype[Any]) -> bool:
    """Whether a studied kernel never uses that pointer, or may use it as one to the given type."""
    parameter, name = kernel.parameters[index], dtypes.C_NAMES.get(given.name, "bool")
    stem = name.removeprefix("u")
    if re.search(rf"\b(u?{stem}\d*|u?char|void) \*\)[(&]*{parameter.name}\b", kernel.code):
        return True
    casts = re.search(rf"__builtin_astype\(.*, u?{stem}\d*\)|\bunion\b", kernel.code)
    return bool(casts) or not (parameter.reads or parameter.writes)
