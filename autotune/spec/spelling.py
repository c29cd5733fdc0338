"""What a kernel's text shows without a compiler, where that is part of a spec's hash.

The front end knows better, but only for one build. Stored entries were made under these answers.
"""

import re

from autotune.model.plan import Role
from autotune.spec import dtypes
from autotune.spec.frontend.facts import IMAGE, Kernel, Parameter
from autotune.spec.source import macros_in, substitute


def _declaration(kernel: Kernel, parameter: Parameter) -> str:
    head = re.sub(r"__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)", " ", kernel.head)
    found = re.search(rf"[(,]([^(),]*)\b{parameter.name}\s*[,)\[]", head)
    return found[1] if found else ""


def shown_role(kernel: Kernel, parameter: Parameter, code: str) -> str | None:
    """By its qualifiers, and by its subscripts in any branch."""
    if parameter.kind == IMAGE:
        return Role.OUT if "write_only" in parameter.qualifiers else Role.IN
    if re.search(r"\b(__)?const(ant)?\b", _declaration(kernel, parameter).partition("*")[0]):
        return Role.IN
    name = parameter.name
    element = rf"(?<![\w.]){name}\s*\[(?:[^\[\]]|\[[^\[\]]*\])*\](?:\.\w+)?"
    uses, stores = (len(re.findall(element + after, code)) for after in ("", r"\s*=(?!=)"))
    updates = rf"{element}\s*(?:[-+*/|&^]=|\+\+|--)|atom\w+\s*\(\s*&?\s*{name}\b"
    if re.search(updates, code) or 0 < stores < uses:
        return Role.INOUT
    if stores or re.search(rf"vstore\w*\s*\([^;]*,\s*{name}\b[^;,]*;", code):
        return Role.INOUT if re.search(rf"vload\w*\s*\([^;()]*,\s*{name}\b", code) else Role.OUT
    return Role.IN if uses else None


def shows_type(kernel: Kernel, parameter: Parameter, code: str) -> bool:
    """Whether a scalar's type follows from typedefs and macros that have one definition each."""
    typedefs = re.findall(r"\btypedef\s+([\w\s]+?)\s+(\w+)\s*;", code)
    as_macros = "".join(f"\n#define {name} {' '.join(body.split())}" for body, name in typedefs)
    written = re.sub(r"\b(__)?(const|private|volatile)\b", "", _declaration(kernel, parameter))
    return not written or bool(dtypes.parse_c(substitute(written, macros_in(code + as_macros))))


def is_spelled_out(kernel: Kernel) -> bool:
    """Whether no macro or directive makes its name or its parameters."""
    listed = re.search(rf"\b{kernel.name}\s*\([^#]*$", kernel.head)
    return bool(listed) and all(_declaration(kernel, each) for each in kernel.parameters)
