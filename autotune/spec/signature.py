"""Kernel signatures, read from the source: some Mali and Android drivers give no argument info."""

import re
from typing import NamedTuple

from autotune.errors import SpecError, suggest
from autotune.spec import dtypes
from autotune.spec.source import macros_in, split_arguments, substitute

_QUALIFIERS = (
    r"\b(?:__)?(global|local|constant|private|const|restrict|volatile|read_only|write_only|"
    r"read_write)(?:__)?\b"
)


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
    for found in re.finditer(r"\b(?:__)?kernel\s+(?:void\s+)?(\w+)\s*(?=\()", code):
        parts = [part for part in split_arguments(code, found.end()) if part not in ("", "void")]
        known = [*filter(None, map(_parameter, parts))]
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


def role_of(parameter: Parameter, code: str) -> str | None:
    """in, out or inout, by an array's qualifiers and use; None if the text does not show it."""
    if parameter.qualifiers & {"const", "constant", "read_only"}:
        return "in"
    if "image" in parameter.type:
        return "out" if "write_only" in parameter.qualifiers else "in"
    element = rf"(?<![\w.]){parameter.name}\s*\[(?:[^\[\]]|\[[^\[\]]*\])*\](?:\.\w+)?"
    uses = len(re.findall(element, code))
    stores = len(re.findall(rf"{element}\s*=(?!=)", code))
    updates = rf"{element}\s*(?:[-+*/|&^]=|\+\+|--)|atom\w+\s*\(\s*&?\s*{parameter.name}\b"
    if re.search(updates, code) or 0 < stores < uses:
        return "inout"
    if stores or re.search(rf"vstore\w*\s*\([^;]*,\s*{parameter.name}\b[^;,]*;", code):
        return "inout" if re.search(rf"vload\w*\s*\([^;()]*,\s*{parameter.name}\b", code) else "out"
    return "in" if uses else None


def entry_point(code: str, wanted: str | None, where: str) -> tuple[str, list[Parameter]]:
    """The kernel that is named, or the only one."""
    kernels = kernels_in(code)
    if not kernels:
        raise SpecError(f"{where}: has no '__kernel void' function")
    name = wanted or (next(iter(kernels)) if len(kernels) == 1 else "")
    if name not in kernels:
        raise SpecError(f"{where}: say which kernel to tune; {suggest(name, kernels)}")
    if (parameters := kernels[name]) is None:
        raise SpecError(
            f"{where}: the signature of {name} depends on the preprocessor; write the spec by hand"
        )
    return name, parameters
