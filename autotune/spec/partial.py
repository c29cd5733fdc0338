"""What can be said of a rule while only some of its params have values."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from functools import cached_property, reduce
from typing import Any

import numpy as np

from autotune.spec.expr import Expr, spell_out, truth
from autotune.spec.rows import Columns

Bounds = tuple[Any, Any]
"""The least and the greatest value. NaN is unknown, as it passes no comparison."""
_UNKNOWN = (math.nan, math.nan)

_COMBINE: dict[object, Any] = {
    ast.Add: np.add,
    ast.Mult: np.multiply,
    ast.And: lambda a, b: (truth(a) & truth(b)) * 1.0,
    ast.Or: lambda a, b: (truth(a) | truth(b)) * 1.0,
    "min": np.minimum,
    "max": np.maximum,
}
"""The operations whose operands may be taken in any order."""
_LOGIC = (ast.And, ast.Or, ast.Not)
_RISING: dict[object, Any] = {"ceil": np.ceil, "floor": np.floor, "sqrt": np.sqrt, "log2": np.log2}
_AT_CORNERS: dict[object, Any] = {
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    ast.FloorDiv: lambda a, b: np.floor(np.true_divide(a, b)),
    ast.Pow: np.power,
}
"""The operations that are least and greatest where their operands are."""


class Term:
    """A node of a rule. It is `tested` if only its truth matters."""

    def __init__(self, node: ast.expr, rule: Expr, tested: bool = True) -> None:
        self._node, self._rule = node, rule
        self.kind, operands = _parts(node)
        if not tested and isinstance(node, ast.BoolOp):
            self.kind = None  # it gives one of its operands, which may be any number
        self.operands = [Term(operand, rule, self.kind in _LOGIC) for operand in operands]
        within = dict.fromkeys(name for term in self.operands for name in term.names)
        self.names: list[str] = [node.id] if isinstance(node, ast.Name) else [*within]

    @cached_property
    def expr(self) -> Expr:
        rule = self._rule
        whole = self._node is rule.tree
        return rule if whole else Expr(ast.unparse(self._node), rule.names, rule.where)

    def conjuncts(self) -> list[Term]:
        if self.kind is not ast.And:
            return [self]
        return [part for term in self.operands for part in term.conjuncts()]

    def _value(self, scope: Columns) -> Any:
        """None if it is words, or not known yet."""
        value = np.asarray(self.expr(scope) if scope.covers(self.names) else None)
        return value if value.dtype.kind == "f" else None

    def bounds(self, scope: Columns) -> Bounds:
        """Over every way to give the other params values."""
        if scope.covers(self.names):
            return _UNKNOWN if (value := self._value(scope)) is None else (value, value)
        if self.kind is ast.Name:
            values = scope.tables[self.names[0]]
            return _UNKNOWN if values.dtype == object else (values.min(), values.max())
        return _bounds(self.kind, [term.bounds(scope) for term in self.operands])

    def traits(self, scope: Columns) -> Iterator[Any]:
        """Columns such that rows which agree in them fare alike, whatever values follow."""
        if not (chosen := [n for n in self.names if n in scope.names]):
            return
        if scope.covers(self.names):
            value = self._value(scope)
            yield from map(scope.indices, chosen) if value is None else [value]
            return
        merged = []
        for sign, term in self._flattened():
            value = term._value(scope) if self.kind in _COMBINE else None
            if value is None:
                yield from term.traits(scope)
            else:
                merged.append(sign * value)
        if merged:
            yield reduce(_COMBINE[self.kind], merged)

    def weightiest_first(self, scope: Columns) -> list[str]:
        """The names, those of a sum's widest terms first: they narrow its bounds the most."""

        def narrowness(term: Term) -> float:
            with np.errstate(all="ignore"):
                return float(np.nan_to_num(np.subtract(*term.bounds(scope))))

        terms = [term for _, term in self._flattened()]
        if self.kind is ast.Add:
            terms.sort(key=narrowness)
        return [name for term in terms for name in term.weightiest_first(scope)] or self.names

    def _flattened(self) -> Iterator[tuple[int, Term]]:
        """The operands with their signs, and those of the same operation within them."""
        for term in self.operands:
            negated = self.kind is ast.Add and term.kind is ast.USub
            sign, inner = (-1, term.operands[0]) if negated else (1, term)
            if inner.kind == self.kind and self.kind in _COMBINE:
                yield from ((sign * other, part) for other, part in inner._flattened())
            else:
                yield sign, inner


def _parts(node: ast.expr) -> tuple[object, list[ast.expr]]:
    """A node's operation and operands."""
    match node:
        case ast.BinOp(left, ast.Sub(), right):
            return ast.Add, [left, ast.UnaryOp(ast.USub(), right)]
        case ast.BinOp(left, op, right):
            return type(op), [left, right]
        case ast.UnaryOp(sign, operand):
            return type(sign), [operand]
        case ast.BoolOp(logic, values):
            return type(logic), values
        case ast.Compare(left, [test], [right]) if not isinstance(test, ast.In | ast.NotIn):
            return type(test), [left, right]
        case ast.Compare():
            return _parts(spell_out(node))
        case ast.Call(ast.Name(name), args):
            return name, args
    return type(node), [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]


def verdicts(bounds: Bounds) -> tuple[Any, Any]:
    """Whether a value within the bounds is surely true, and whether it is surely false."""
    low, high = bounds
    return np.logical_or(low > 0, high < 0), np.logical_and(low == 0, high == 0)


def _bounds(kind: object, operands: list[Bounds]) -> Bounds:
    lows, highs = zip(*operands, strict=True)
    if kind in (ast.Add, "min", "max"):
        return reduce(_COMBINE[kind], lows), reduce(_COMBINE[kind], highs)
    if kind is ast.USub:
        return -highs[0], -lows[0]
    if kind in _RISING:
        return _RISING[kind](lows[0]), _RISING[kind](highs[0])
    if kind in _AT_CORNERS:
        corners = [_AT_CORNERS[kind](a, b) for a in operands[0] for b in operands[1]]
        smooth = kind is ast.Mult or lows[0 if kind is ast.Pow else 1] > 0
        gap = np.where(smooth, 0, math.nan)
        return reduce(np.minimum, corners) + gap, reduce(np.maximum, corners) + gap
    if kind in _LOGIC:
        true, false = zip(*map(verdicts, operands), strict=True)
        if kind is ast.Not:
            return false[0] * 1.0, 1.0 - true[0]
        join = np.minimum if kind is ast.And else np.maximum
        return reduce(join, true) * 1.0, reduce(join, map(np.logical_not, false)) * 1.0
    if kind in (ast.Eq, ast.NotEq):
        apart = np.logical_or(highs[0] < lows[1], lows[0] > highs[1]) * 1.0
        return (0.0, 1.0 - apart) if kind is ast.Eq else (apart, 1.0)
    if kind in (ast.Lt, ast.LtE, ast.Gt, ast.GtE):
        (low, high), (other_low, other_high) = operands[:: -1 if kind in (ast.Gt, ast.GtE) else 1]
        if kind in (ast.Lt, ast.Gt):
            return (high < other_low) * 1.0, 1.0 - (low >= other_high)
        return (high <= other_low) * 1.0, 1.0 - (low > other_high)
    return _UNKNOWN
