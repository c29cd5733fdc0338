"""Type names, in numpy's and OpenCL's spelling."""

import re
from functools import cache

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
    name, _, lanes = text.partition("x")
    if name in C_NAMES and lanes in ("", "2", "3", "4", "8", "16"):
        return name, int(lanes or 1)
    return parse_c(text)


def c_name(dtype: str) -> str:
    """OpenCL C's name for what `spell` gives."""
    name, _, lanes = dtype.partition("x")
    return C_NAMES[name] + lanes


def spell(name: str, lanes: int) -> str:
    """The text that `parse` reads back as this type."""
    return name if lanes == 1 else f"{name}x{lanes}"
