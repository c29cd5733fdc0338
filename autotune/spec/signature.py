"""Kernel signatures, read from the source: some Mali and Android drivers give no argument info."""

from __future__ import annotations

import re
from typing import NamedTuple

from autotune.spec import dtypes
from autotune.spec.source import macros_in, split_arguments, substitute

_QUALIFIERS = r"\b(?:__)?(global|local|constant|private|const|restrict|volatile|read_only|write_only|read_write)(?:__)?\b"


class Parameter(NamedTuple):
    name: str
    type: str
    """As written, without qualifiers."""
    pointer: bool
    qualifiers: frozenset[str]


def _without_attributes(code: str) -> str:
    nested = r"[^()]*"
    for _ in range(5):
        nested = rf"(?:[^()]|\({nested}\))*+"
    return re.sub(rf"__attribute__\s*\({nested}\)", " ", code)


def kernels_in(code: str) -> dict[str, list[Parameter] | None]:
    """Each kernel's parameters; None where it takes a preprocessor to tell them."""
    code = _without_attributes(code)
    kernels: dict[str, list[Parameter] | None] = {}
    for found in re.finditer(r"\b(?:__)?kernel\s+(?:void\s+)?(\w+)\s*\(", code):
        parts = [
            part for part in split_arguments(code, found.end() - 1) if part not in ("", "void")
        ]
        parameters = [_parameter(part) for part in parts]
        known = [parameter for parameter in parameters if parameter]
        clear = len(known) == len(parts) and kernels.get(found[1], known) == known
        kernels[found[1]] = known if clear else None
    return kernels


def _parameter(text: str) -> Parameter | None:
    bare = re.sub(_QUALIFIERS, " ", text)
    words = re.findall(r"\w+", re.sub(r"\[.*\]", "", bare))
    if len(words) < 2 or re.search(r"[#(]", text):
        return None
    pointer = "*" in text or "[" in text
    # In `float *const x` it is the pointer that is constant, not the data.
    qualifiers = frozenset(re.findall(_QUALIFIERS, text.partition("*")[0]))
    return Parameter(words[-1], " ".join(words[:-1]), pointer, qualifiers)


def resolve(text: str, code: str) -> tuple[str, int] | None:
    """A type's numpy name and lanes, through typedefs and macros that have one definition."""
    typedefs = re.findall(r"\btypedef\s+([\w\s]+?)\s+(\w+)\s*;", code)
    as_macros = "".join(f"\n#define {name} {' '.join(body.split())}" for body, name in typedefs)
    return dtypes.parse_c(substitute(text, macros_in(code + as_macros)))
