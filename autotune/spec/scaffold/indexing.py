"""How a kernel spreads its work: what bounds each dimension, and how much one work item covers.

Its integer expressions are evaluated with one id or argument raised at a time, which gives slopes.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from autotune.spec.frontend.facts import Kernel

_GROUP, _BIG = 61.0, 1 << 20
"""A local size that no kernel has of its own, and a value for the arguments."""
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.LShift: lambda value, bits: value * 2 ** min(bits, 64),
    ast.RShift: lambda value, bits: value / 2 ** min(bits, 64),
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "mad24": lambda a, b, c: a * b + c,
    "mul24": operator.mul,
    "min": min,
    "max": max,
}
_INTEGER = r"(?:const |unsigned )*(?:u?(?:int|long|short)|size_t)"
_DECLARATION = re.compile(rf"(?m)^\s*(?:for \()?(?:{_INTEGER} )?(\w+ = [^;]*);")
_TEST = re.compile(r"(?m)^\s*(?:\} )?(?:else )?(?:if \((.*)\)|for \([^;]*;([^;]*);)")


class Axis(NamedTuple):
    bound: str = ""
    """The argument that the position is compared with."""
    covers: float = 1
    """The elements of one work item, or with `by_group` of one group."""
    by_group: bool = False
    local: float = 0
    """The local size that the code needs, if it shows."""
    guarded: bool = False


class Spread(NamedTuple):
    axes: list[Axis]
    shared: str
    """The argument that bounds a loop which the items of a group share, as along a row."""


def parsed(text: str) -> ast.expr | None:
    text = re.sub(rf"\({_INTEGER}\)", "", re.sub(r"sizeof ?\([^()]*\)", "unknown", text))
    text = re.sub(r"\bget_(\w+)\((\d)U?\)", r"get_\1\2", re.sub(r"\b(\d+)[UL]+\b", r"\1", text))
    with suppress(SyntaxError, RecursionError, ValueError):
        text = re.sub(r"\b(?!mad24|mul24|min\(|max\()([A-Za-z_]\w*)", r"v_\1", text)
        return ast.parse(
            text.replace("&&", " and ").replace("||", " or ").strip(), mode="eval"
        ).body
    return None


def _value(node: ast.expr, scope: Mapping[str, float]) -> float | None:
    def of(node: Any) -> Any:
        match node:
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](of(left), of(right))
            case ast.UnaryOp(ast.USub(), inner):
                return -of(inner)
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*map(of, arguments))
            case ast.Constant(int(number)):
                return number
        return scope[node.id[2:]]

    with suppress(KeyError, AttributeError, TypeError, ArithmeticError, RecursionError):
        return float(of(node))
    return None


def definitions_in(body: str) -> list[tuple[str, ast.expr]]:
    found = []
    for listed in _DECLARATION.findall(body):
        for part in re.split(r", (?=\w+ = )", listed):
            name, _, text = part.partition(" = ")
            found += [(name, tree) for tree in [parsed(text)] if tree]
    return found


def _with_loops(axis: Axis, at: int, body: str) -> Axis:
    """A counted loop may step by the global size, or by the local size that it is added to."""
    lanes = "|".join(re.findall(rf"(\w+) = get_local_id\({at}\)[;,]", body) or ["$^"])
    loops = re.findall(r"for \(\w+ (\w+) = 0; \1 < (\d+); (?:\1 \+= (\d+))?", body)
    for name, count, step in loops:
        total = rf"get_global_size\({at}\)"
        if not axis.by_group and re.search(rf"\b{name} \* {total}|{total} \* {name}\b", body):
            return axis._replace(covers=axis.covers * int(count))
        if axis.by_group and step and re.search(rf"\b({lanes}) \+ {name}\b", body):
            return axis._replace(local=int(step))
    return axis


def _local_size(kernel: Kernel, axes: Mapping[int, Axis], body: str) -> Sequence[float]:
    """As it is required, or as the kernel's arrays imply. 0 where they say nothing."""
    if kernel.required_size:
        return kernel.required_size[: kernel.rank]

    def arrays(space: str) -> list[list[int]]:
        found = re.findall(rf"(?m)^\s*{space}(?![\s_])[\w ]+ \w+((?:\[\d+\])+)(?:;| =)", body)
        return [[*map(int, re.findall(r"\d+", extents))] for extents in found]

    tiles = [axis.covers for axis in axes.values() if axis.by_group and axis.covers > 1]
    if tiles[1:] and "get_local_id(1)" not in body and (sums := arrays("")):
        return [math.prod(tiles) / max(map(math.prod, sums))]  # each item holds a part of the tile
    extents = next(iter(arrays("__local ")), [])
    if len(extents) != kernel.rank or tiles:
        return []
    return [axes[at].local or min(extents) for at in range(kernel.rank)]


def spread_of(kernel: Kernel, integers: Collection[str]) -> Spread:
    """`integers` are the arguments that may be lengths."""
    body = kernel.code.partition("\n}\n")[0]
    definitions, groups = definitions_in(body), kernel.required_size or (_GROUP,) * 3

    def scope(raised: str = "") -> dict[str, float]:
        known = {p.name: float(_BIG * (p.name in integers) or 1) for p in kernel.parameters}
        for axis, group in enumerate(groups):
            known |= {f"get_group_id{axis}": 8, f"get_local_id{axis}": 0}
            known |= {f"get_local_size{axis}": group, f"get_num_groups{axis}": _BIG}
        known[raised] = known.get(raised, 0) + 1
        for axis, group in enumerate(groups):
            known[f"get_global_size{axis}"] = _BIG * group
            start = known[f"get_group_id{axis}"] * group
            known[f"get_global_id{axis}"] = start + known[f"get_local_id{axis}"]
        for name, tree in definitions:
            if name not in known and (value := _value(tree, known)) is not None:
                known[name] = value
        return known

    ids = [f"get_{kind}_id{axis}" for axis in range(kernel.rank) for kind in ("group", "local")]
    base, raised = scope(), {name: scope(name) for name in (*ids, *integers)}

    def slopes(node: ast.expr) -> dict[str, float]:
        values = ((name, _value(node, known)) for name, known in raised.items())
        start = _value(node, base)
        return {
            n: round(v - start, 6)
            for n, v in values
            if start is not None and v not in (None, start) and v
        }

    def axis_of(at: int, along: Mapping[str, float], per_element: float = 1) -> Axis:
        group = along.get(f"get_group_id{at}", 0) / per_element
        lanes = (
            along.get(f"get_local_id{axis}")
            for axis in (at, *range(3))
            if f"local_id({at})" in body or axis == at
        )
        item = next(filter(None, lanes), 0) / per_element
        if item and abs(group - item * groups[at]) < 1e-3:
            return Axis(covers=item)
        if group % _GROUP == 0:  # each item takes several elements, a local size apart
            return Axis(covers=group / _GROUP)
        return Axis(covers=group, by_group=True, local=group / item if item and group > item else 0)

    axes, shared = dict[int, Axis](), ""
    tests = (parsed(first or second) for first, second in _TEST.findall(body))
    for test in (n for tree in tests if tree for n in ast.walk(tree) if isinstance(n, ast.Compare)):
        sides = slopes(test.left), slopes(test.comparators[0])
        along, limit = sides if sides[0].keys() & ids else sides[::-1]
        bounds = [name for name in limit if name in integers and limit[name] > 0]
        if (
            len(bounds) != 1
            or along.keys() & integers
            or isinstance(test.ops[0], ast.Eq | ast.NotEq)
        ):
            continue
        moved = [at for at in range(kernel.rank) if along.get(f"get_group_id{at}", 0) > 0]
        if len(moved) == 1 and moved[0] not in axes:
            found = axis_of(moved[0], along, limit[bounds[0]])
            axes[moved[0]] = found._replace(bound=bounds[0], guarded=True)
        elif not moved and along and "get_local_size" in body:
            shared = shared or bounds[0]
    for at in (at for at in range(kernel.rank) if at not in axes):
        own = {f"get_group_id{at}", *(name for name in ids if "local" in name)}
        mine = [s for _, tree in definitions if (s := slopes(tree)).keys() <= own]
        mine = [along for along in mine if along.get(f"get_group_id{at}", 0) > 0]
        found_ = [axis_of(at, along) for along in [s for s in mine if len(s) > 1] or mine]
        scaled = re.search(rf"_id\({at}\) \* (\d+)|\b(\d+) \* get_\w+_id\({at}\)", body)
        grouped = f"get_group_id({at})" in body and f"get_global_id({at})" not in body
        inline = Axis(covers=int(scaled[1] or scaled[2]) if scaled else 1, by_group=grouped)
        axes[at] = max(found_[:3], key=lambda axis: (axis.local > 0, axis.covers), default=inline)
    axes = {at: _with_loops(axis, at, body) for at, axis in axes.items()}
    axes |= {
        at: axes[at]._replace(local=n) for at, n in enumerate(_local_size(kernel, axes, body)) if n
    }
    tile = max(axis.covers for axis in axes.values())
    for at, axis in axes.items():  # a group of several items covers more than one element
        if (
            axis.by_group
            and axis.covers == 1
            and axis.local > 1
            and not shared
            and kernel.rank == 2
        ):
            axes[at] = axis._replace(covers=tile)
    in_rows = any(axis.by_group for axis in axes.values())
    return Spread([axes[at] for at in range(kernel.rank)], shared * in_rows)
