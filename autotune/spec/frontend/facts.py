"""What the front end is asked, and what it answers. All of it passes through JSON."""

import re
from typing import Any, NamedTuple

from autotune.errors import SpecError, suggest
from autotune.spec.source import split_arguments

Layout = Any
"""A numpy name; `[layout, shape]` for a vector or an array; or numpy's dict for a struct."""

POINTER, VALUE, IMAGE, SAMPLER, OTHER = "pointer", "value", "image", "sampler", "other"


NO_CLANG = 3
"""The exit status of a child that raised `NoClangError`."""


class NoClangError(SpecError):
    """libclang cannot be loaded on this machine."""


class Question(NamedTuple):
    source: str
    options: str = ""
    """As `clBuildProgram` takes them."""
    bodies: tuple[str, ...] | None = None
    """The kernels whose code is studied: None for all. With `()` no function's body is parsed,
    which is quick, and a kernel's `macros` are only those of its head."""
    types: tuple[str, ...] = ()
    """Names to be read as types after the last line, as a macro may be one."""
    extensions: str | None = None
    """The device's. None stands for a device that has all of the usual ones."""
    version: int = 300
    """The device's `__OPENCL_VERSION__`."""


class Parameter(NamedTuple):
    name: str
    kind: str
    """POINTER, VALUE, IMAGE, SAMPLER, or OTHER for a pipe or a queue."""
    type: str
    """What a pointer points to, or else its own type: as written, without qualifiers."""
    layout: Layout
    """Of that type. None for void, images, samplers, and types that did not compile."""
    space: str = ""
    """A pointer's: global, constant or local."""
    const: bool = False
    """Whether the declaration forbids writing: const, constant or read_only."""
    image: str = ""
    """One of `IMAGE_RANKS`, or the type's name for another kind."""
    reads: bool = True
    writes: bool = True
    """Both are true where the code does not show, as far as the declaration allows."""
    qualifiers: str = ""
    """Of an image, or of what a pointer points to."""


class Kernel(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    required_size: tuple[int, ...] | None
    macros: frozenset[str]
    """Every name that, as a macro, may change its code under any options."""
    head: str
    """Its declaration as the file has it, up to the body."""
    rank: int = 3
    """One more than the highest dimension that it asks about."""
    sees_group: bool = True
    """Whether it may be able to tell its local size."""
    code: str = ""
    """It and then its callees, as clang prints them after preprocessing."""
    shows_order: bool = True
    """Whether it may print or use an atomic. Even atomics that commute show the order of the work
    items to another access of their memory, which may be through any other argument."""


class Facts(NamedTuple):
    kernels: dict[str, Kernel]
    types: dict[str, Layout]
    """By the names of typedefs, `struct NAME` and its like, and the question's `types`."""
    type_macros: dict[str, frozenset[str]]
    """For each of the question's `types`, the names that may change it."""
    includes: tuple[str, ...]
    errors: tuple[str, ...]
    """Each as `file:line: message`. With any, the rest may be incomplete."""
    undefined: dict[str, str]
    """The names that are used but not declared, each with its use: value, type or function."""
    tested: frozenset[str]
    """The names in any `#if` or its like."""
    defined: dict[str, str]
    """The source's own macros without parameters that hold in this build, with their bodies."""
    device_dependent: bool
    """Whether an `#if` tests a name that a compiler may define, so that it may see other code."""


def entry_point(facts: Facts, wanted: str | None, where: str) -> Kernel:
    """The kernel that is named, or the only one."""
    if not facts.kernels:
        why = f"; {facts.errors[0]}" if facts.errors else ""
        raise SpecError(f"{where}: has no '__kernel void' function{why}")
    name = wanted or (next(iter(facts.kernels)) if len(facts.kernels) == 1 else "")
    if name not in facts.kernels:
        raise SpecError(f"{where}: say which kernel to tune; {suggest(name, facts.kernels)}")
    return facts.kernels[name]


def functions_in(code: str) -> dict[str, tuple[list[str], str]]:
    """The parameters' names and the body of each function in a `Kernel.code`."""
    found: dict[str, tuple[list[str], str]] = {}
    for text in code.split("\n}\n"):
        head, _, body = text.partition("{")
        head = re.sub(r"__attribute__\(\((?:[^()]|\([^()]*\))*\)\)", "", head)
        if named := re.search(r"(\w+)\(", head):
            declared = split_arguments(head, named.end() - 1)
            names = ["".join(re.findall(r"\b[A-Za-z_]\w*", each)[-1:]) for each in declared]
            found[named[1]] = names, found.get(named[1], ([], ""))[1] + body
    return found


def dtype_of(layout: Layout) -> Any:
    """The numpy dtype. A 3-vector has the shape (3,), and in a struct the room of 4."""
    import numpy as np

    if isinstance(layout, dict):
        spelled: Any = layout | {"formats": [*map(dtype_of, layout["formats"])]}
        return np.dtype(spelled)
    return np.dtype(layout if isinstance(layout, str) else (dtype_of(layout[0]), tuple(layout[1])))


def from_json(data: list[Any]) -> Facts:
    """The facts that `json.dumps(facts, default=sorted)` wrote."""

    def kernel(raw: Kernel) -> Kernel:
        return raw._replace(
            parameters=tuple(Parameter(*parameter) for parameter in raw.parameters),
            required_size=raw.required_size and tuple(raw.required_size),
            macros=frozenset(raw.macros),
        )

    raw = Facts(*data)
    return raw._replace(
        kernels={name: kernel(Kernel(*fields)) for name, fields in raw.kernels.items()},
        type_macros={name: frozenset(names) for name, names in raw.type_macros.items()},
        includes=tuple(raw.includes),
        errors=tuple(raw.errors),
        tested=frozenset(raw.tested),
    )
