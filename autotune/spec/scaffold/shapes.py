"""The shapes that subscripts show: in `a[i * nk + k]`, the bounds of `i` and `k`."""

import ast
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from autotune.spec.frontend.facts import POINTER, Kernel
from autotune.spec.scaffold.indexing import definitions_in, parsed

_BOUND = re.compile(r"(?:\(|; |&& |\|\| )(\w+) (?:<|>=) (\w+)(?=[;)]| &&| \|\|)")
_MAX_DEPTH = 12


class Shapes(NamedTuple):
    arrays: dict[str, list[str]]
    """By the pointer. `get_global_id0` and its like stand for the length of that dimension."""
    rows: dict[str, str]
    """For each integer that is a stride, the length of the row that it steps over."""


def shapes_of(kernel: Kernel, lengths: Collection[str], strides: Collection[str]) -> Shapes:
    """Of the arrays that it uses only by subscripts which agree. The others are integer arguments."""
    body = kernel.code.partition("\n}\n")[0].partition("{")[2]
    bounds = {name: limit for name, limit in _BOUND.findall(body) if limit in lengths}
    assigned = definitions_in(body)
    once: Mapping[str, ast.expr] = {
        name: tree for name, tree in assigned if sum(name == other for other, _ in assigned) == 1
    }
    found = Shapes({}, {})

    def axes(node: ast.expr | None, depth: int = 0) -> list[str]:
        match node:
            case ast.Name(spelled) if depth < _MAX_DEPTH:
                if (name := spelled[2:]) in bounds or name.startswith("get_global_id"):
                    return [bounds.get(name, name)]
                return axes(once.get(name), depth + 1)
            case ast.BinOp(left, ast.Add(), right):
                return strided(left, right, depth) or strided(right, left, depth)
        return []

    def strided(product: ast.expr, rest: ast.expr, depth: int) -> list[str]:
        if not isinstance(product, ast.BinOp) or not isinstance(product.op, ast.Mult):
            return []
        for outer, factor in ((product.left, product.right), (product.right, product.left)):
            name = getattr(factor, "id", "")[2:]
            if name in (*lengths, *strides) and (before := axes(outer, depth + 1)):
                row = axes(rest, depth + 1)
                if len(row) == 1 and (name in strides or row[0] == name or row[0] not in lengths):
                    found.rows.setdefault(name, row[0])
                    return [*before, row[0] if name in strides else name]
        return []

    for name in (p.name for p in kernel.parameters if p.kind == POINTER and p.space != "local"):
        uses = re.findall(rf"\b{name}\b(?:\[([^\[\]]*)\])?", body)
        if len(seen := {tuple(axes(parsed(index))) for index in uses}) == 1 and all(seen):
            found.arrays[name] = [*seen.pop()]
    return found
