"""Which integer arguments are sizes. That one equals an array's length may be chance."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from autotune.errors import SpecError, suggest
from autotune.spec.frontend.facts import POINTER, Kernel, functions_in
from autotune.spec.source import DIRECTIVE, words_in

_PLAIN = re.compile(
    r"[mnkwh]|n_?[xyzijk\d]|ne\d+|ld[a-z]?|dim_?[xyz\d]?|num|numel|(size|len)_?\w|"
    r"(\w+_|n|num)?(size|len|length|count|width|height|rows|cols|columns|pitch|stride)|"
    r"(n|num)_?(elements|elems|items)"
)
_CAST = r"\([\w ]*(\*|\b(u?(char|short|int|long)|half|float|double|size_t)\d*)\)"
_ELEMENT, _ID = "_element", "_id"
_SMALL = 16
"""A number up to this may stay fixed beside the sizes, as the channels of a pixel do."""


class _Flow:
    """What a kernel's values are made of. Each bracket becomes a variable, so that all is flat."""

    def __init__(self, functions: Mapping[str, tuple[list[str], str]], kernel: Kernel) -> None:
        self._functions, self._count = functions, 0
        self._made_of: defaultdict[str, set[str]] = defaultdict(set)
        self._indices: set[str] = set()
        self._terms: list[tuple[str, str]] = []
        """Each with the variable that it goes into."""
        self._compared: list[list[set[str]]] = []
        for name, (_, body) in functions.items():
            body = re.sub(r"\breturn\b", "returned =", re.sub(_CAST, " ", body))
            self._read(re.sub(r"\b[A-Za-z_]\w*\b(?!\s*\()", rf"{name}__\g<0>", body))
        own = (f"{kernel.name}__{p.name}" for p in kernel.parameters if p.kind == POINTER)
        self._indices = self._parts_of(self._indices | self._made_from(own))

    def _read(self, body: str) -> None:
        stack = [""]
        for token in re.split(r"([()\[\]])", body):
            if token in ("(", "["):
                stack.append("")
            elif token in (")", "]") and stack[1:]:
                inner = stack.pop()
                before = stack[-1].rstrip()
                name = re.split(r"\W", before[-200:])[-1]
                value = self._bracket(name, inner, token == "]")
                stack[-1] = f"{before.removesuffix(name)} {value}"
            else:
                stack[-1] += token
        self._assign("", stack[0])

    def _bracket(self, name: str, inner: str, subscript: bool) -> str:
        self._count += 1
        parts = [f"_{self._count}_{at}" for at in range(inner.count(",") + 1)]
        for part, text in zip(parts, inner.split(","), strict=True):
            self._assign(part, text)
        if subscript or re.match(r"vload|vstore|(read|write)_image|atom", name):
            self._indices.update(parts if subscript else parts[-2:] * name.startswith("v"))
            return _ELEMENT
        if name in self._functions:
            for taken, part in zip(self._functions[name][0], parts, strict=False):
                self._made_of[f"{name}__{taken}"].add(part)
            return f"{name}__returned"
        if re.fullmatch(r"get_\w+_id", name):
            return _ID
        if name in ("min", "clamp"):
            self._compared.append([{part} for part in parts])
        value = f"_{self._count}"
        self._assign(value, "+".join(parts).replace("+", "*", name in ("mad24", "mul24")))
        return f"; {value};" if name in ("if", "for", "while", "switch") else value

    def _assign(self, into: str, text: str) -> None:
        text = re.sub(r"(^|[^\w\s])\s*\*\s*\w+|\w+\s*->\s*\w+", rf"\1 {_ELEMENT}", text)
        for clause in re.split(r"[;{},]", text):
            stored = re.search(r"(\w+)[\s.]*([-+*/|&^]?)=(?!=)", clause)
            target, value = (stored[1], clause[stored.end() :]) if stored else (into, clause)
            for term in re.split(r"&&|\|\||[?:]", value):
                if (sides := re.split(r"(?<![<>])[<>](?![<>])|[!=]=", term))[1:]:
                    self._compared.append([*map(words_in, sides)])
                elif target and target != _ELEMENT:
                    self._made_of[target] |= words_in(term)
                    self._terms.append((target, term))

    def _parts_of(self, names: Iterable[str]) -> set[str]:
        return _reached(names, self._made_of)

    def _made_from(self, names: Iterable[str]) -> set[str]:
        users = defaultdict(set)
        for name, parts in self._made_of.items():
            for part in parts:
                users[part].add(name)
        return _reached(names, users)

    def sizes(self) -> set[str]:
        """The bounds of a position, and the factors in an index."""
        places, data = self._made_from([_ID]) | self._indices, self._made_from([_ELEMENT])
        found = set()
        for sides in (sides for sides in self._compared if not any(s & data for s in sides)):
            for side in sides:
                if any(other & places for other in sides if other is not side):
                    found |= side
        for term in (term for target, term in self._terms if target in self._indices):
            found |= words_in(" ".join(re.findall(r"\b\w+(?:\s*\*\s*\w+)+", term)))
        return self._parts_of(found)


def _reached(names: Iterable[str], links: Mapping[str, set[str]]) -> set[str]:
    found = set(pending := list(names))
    for name in pending:
        pending += (fresh := links.get(name, set()) - found)
        found |= fresh
    return found


def is_size(kernel: Kernel, index: int, code: str) -> bool:
    """Whether that parameter surely is one, or does not matter. `code` has all branches."""
    name = kernel.parameters[index].name
    if _PLAIN.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()):
        return True
    functions = functions_in(kernel.code)
    if name not in words_in(functions[kernel.name][1]):  # but another config may use it
        text = re.sub(r"\b(__)?kernel\b[^{;]*", "", code)
        if name not in words_in(text):
            return True
        functions = {kernel.name: ([], re.sub(DIRECTIVE, "", text))}
    return f"{kernel.name}__{name}" in _Flow(functions, kernel).sizes()


def inferred(
    counts: Mapping[str, int], lengths: set[int], grid: list[Any], sure: Callable[[str], bool]
) -> list[str]:
    """The integer arguments that are lengths of the arrays.

    If one of them may be something else, or a larger number or a global size is left over, which
    may be tied to them in a way that we cannot see, then all stay fixed.
    """
    names = [name for name, n in counts.items() if n in lengths and n > 4]
    numbers = {*lengths, *counts.values()}
    tied = all(number <= _SMALL for number in numbers - {counts[name] for name in names})
    launched = all(isinstance(n, str) or n <= 1 or n in lengths for n in grid)
    return names if tied and launched and all(map(sure, names)) else []


def stated(
    names: Collection[str],
    counts: Mapping[str, int],
    lengths: set[int],
    grid: list[Any],
    where: str,
) -> list[str]:
    """The same, as the user names them."""
    fitting = [name for name, n in counts.items() if n in lengths]
    if odd := [name for name in names if name not in fitting]:
        why = "is no integer argument that equals an array's length"
        raise SpecError(f"{where}: size_args: '{odd[0]}' {why}; {suggest(odd[0], fitting)}")
    values = {counts[name] for name in names}
    loose = [n for n in grid if not isinstance(n, str) and n > _SMALL and n not in values]
    if names and loose:
        mend = f"write it as an expression over {', '.join(names)}, or as '{loose[0]}' to keep it"
        raise SpecError(f"{where}: global_size: {loose[0]} would not follow the sizes; {mend}")
    return [name for name in fitting if name in names]
