"""Type names, in numpy's and OpenCL's spelling."""

import re
from functools import cache
from typing import Any

import numpy as np

C_NAMES = {
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "int64": "long",
    "uint64": "ulong",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}
STORED_AS = {
    "complex64": ("float32", 2),
    "complex128": ("float64", 2),
    "bool": ("uint8", 1),
    "bfloat16": ("uint16", 1),
}
"""The types that OpenCL C lacks, and what holds each in memory."""
_NUMPY_NAMES = {c_name: name for name, c_name in C_NAMES.items()}


def parse_c(text: str) -> tuple[str, int] | None:
    """The numpy name and the lanes of an OpenCL C type, or None."""
    text = re.sub(r"\b(short|long) int\b", r"\1", " ".join(text.split())).removeprefix("signed ")
    text = "uint" if text == "unsigned" else text.replace("unsigned ", "u")
    found = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", text)
    if found and found[1] in _NUMPY_NAMES:
        return _NUMPY_NAMES[found[1]], int(found[2] or 1)
    return None


@cache
def parse(text: str) -> tuple[str, int] | None:
    """The same for a spec's `dtype`, where numpy's meaning of `float16` and `int8` wins.

    Vectors that clash with such a name are written `float32x16`.
    """
    text = text.strip().lower().removeprefix("np.").removeprefix("numpy.").removesuffix("_t")
    if (text := text.removesuffix("_")) in STORED_AS:
        return text, 1
    name, _, lanes = text.partition("x")
    if name in (*C_NAMES, "bfloat16") and lanes in ("", "2", "3", "4", "8", "16"):
        return name, int(lanes or 1)
    return parse_c(text)


def stored(name: str, lanes: int) -> tuple[str, int]:
    """The numpy type and the lanes that hold what `parse` gives."""
    base, parts = STORED_AS.get(name, (name, 1))
    return base, lanes * parts


def c_name(dtype: str) -> str:
    """OpenCL C's name for what `spell` gives."""
    name, lanes = stored(*parse(dtype) or (dtype, 1))
    return f"{C_NAMES[name]}{lanes if lanes > 1 else ''}"


def to_bfloat16(values: Any) -> Any:
    """The bits of the nearest numbers, ties to even."""
    floats = np.asarray(values, np.float32)
    bits = floats.view(np.uint32)
    nearest = (bits + (np.uint32(0x7FFF) + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(floats), 0x7FC0, nearest).astype(np.uint16)


def from_bfloat16(bits: Any) -> Any:
    return (np.asarray(bits).astype(np.uint32) << 16).view(np.float32)


def spell(name: str, lanes: int) -> str:
    """The text that `parse` reads back as this type."""
    return name if lanes == 1 else f"{name}x{lanes}"
