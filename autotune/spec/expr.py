"""Expressions over sizes, params and device limits, compiled from Python's syntax without `eval`.

One compiled expression serves a single config and a column of a million. A NULL local size is NaN,
so whatever depends on it is NaN, or false.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np

from autotune.errors import SpecError, suggest

Scope = Mapping[str, Any]
_Step = Callable[[Scope], Any]
MAX_LENGTH = 2000


def truth(value: Any) -> Any:
    return np.abs(value) > 0


def _choose(test: Any, a: Any, b: Any) -> Any:
    if np.ndim(test) == 0:
        return a if truth(test) else b
    return np.where(truth(test), a, b)


def _bitwise(ufunc: Any) -> Callable[[Any, Any], Any]:
    return lambda a, b: ufunc(np.int64(a), np.int64(b)) + 0.0 * (a + b)


_BINARY: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    # Several times faster than numpy's own floor_divide and mod, and exact for whole numbers.
    ast.FloorDiv: lambda a, b: np.floor(np.true_divide(a, b)),
    ast.Mod: lambda a, b: a - b * np.floor(np.true_divide(a, b)),
    ast.Pow: np.power,
    ast.LShift: lambda a, b: a * np.exp2(b),
    ast.RShift: lambda a, b: np.floor(a / np.exp2(b)),
    ast.BitAnd: _bitwise(np.bitwise_and),
    ast.BitOr: _bitwise(np.bitwise_or),
    ast.BitXor: _bitwise(np.bitwise_xor),
}
_UNARY: dict[type, Any] = {
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: lambda a: (a == 0) * 1.0,
}
_COMPARE: dict[type, Any] = {
    ast.Eq: operator.eq,
    ast.NotEq: lambda a, b: (a != b) & (a == a) & (b == b),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, tuple[Any, int | None]] = {
    "min": (lambda *values: reduce(np.minimum, values), None),
    "max": (lambda *values: reduce(np.maximum, values), None),
    "abs": (np.abs, 1),
    "ceil": (np.ceil, 1),
    "floor": (np.floor, 1),
    "log2": (np.log2, 1),
    "sqrt": (np.sqrt, 1),
    "cdiv": (lambda a, b: np.ceil(np.true_divide(a, b)), 2),
    "roundup": (lambda a, b: np.ceil(np.true_divide(a, b)) * b, 2),
}


class Expr:
    """An expression. `where` is the file and field that its errors name."""

    def __init__(self, text: object, known: Collection[str], where: str) -> None:
        if not isinstance(text, str | int | float):
            raise SpecError(f"{where}: expected a number or an expression, not {text!r}")
        self.text, self.where = " ".join(str(text).split()), where
        self.names: set[str] = set()
        self._known = known
        if len(self.text) > MAX_LENGTH:
            raise SpecError(f"{where}: is longer than {MAX_LENGTH} characters; split it")
        typed = self.text.replace("&&", " and ").replace("||", " or ")
        try:
            self.tree = ast.parse(typed, mode="eval").body
            self._step = self._compile(self.tree)
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as problem:
            if isinstance(problem, SpecError):
                raise
            raise self._error("is not an expression; use Python's syntax, as in 'a == 1'") from None
        self.canonical = ast.unparse(self.tree)
        """The text without differences of spacing and parentheses."""

    def __call__(self, scope: Scope) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._step(scope)
        except (TypeError, ValueError):
            raise self._error("does arithmetic on a word; compare words with == or in") from None

    def _error(self, why: str) -> SpecError:
        return SpecError(f"{self.where}: '{self.text}' {why}")

    def _apply(self, function: Any, *nodes: ast.expr) -> _Step:
        steps = [self._compile(node) for node in nodes]
        return lambda scope: function(*[step(scope) for step in steps])

    def _compile(self, node: ast.expr) -> _Step:
        match node:
            case ast.Constant(value=int() | float() | str() as value):
                constant = value if isinstance(value, str) else float(value)
                return lambda scope: constant
            case ast.Name(id=name):
                if name not in self._known:
                    raise self._error(
                        f"has the unknown name '{name}'; {suggest(name, self._known)}"
                    )
                self.names.add(name)
                return operator.itemgetter(name)
            case ast.BinOp(left, op, right) if type(op) in _BINARY:
                return self._apply(_BINARY[type(op)], left, right)
            case ast.UnaryOp(op, operand) if type(op) in _UNARY:
                return self._apply(_UNARY[type(op)], operand)
            case ast.BoolOp(op, values):
                join = np.logical_and if isinstance(op, ast.And) else np.logical_or
                return self._apply(lambda *parts: reduce(join, map(truth, parts)) * 1.0, *values)
            case ast.IfExp(test, body, orelse):
                return self._apply(_choose, test, body, orelse)
            case ast.Compare(_, [ast.In() | ast.NotIn()], [ast.List() | ast.Tuple() | ast.Set()]):
                return self._compile(spell_out(node))
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARE:
                return self._apply(lambda a, b: _COMPARE[type(op)](a, b) * 1.0, left, right)
            case ast.Compare(_, [_, _, *_]):
                return self._compile(spell_out(node))
            case ast.Call(ast.Name(id=name), args, []):
                if name not in _FUNCTIONS:
                    raise self._error(f"calls the unknown '{name}'; {suggest(name, _FUNCTIONS)}")
                function, count = _FUNCTIONS[name]
                if not args or count not in (None, len(args)):
                    raise self._error(f"must give {name} {count or 'some'} argument(s)")
                return self._apply(function, *args)
        raise self._error(f"holds '{ast.unparse(node)}'; only arithmetic and logic are allowed")


def spell_out(node: ast.Compare) -> ast.BoolOp:
    """A membership test or a chain such as `a < b < c`, as simple comparisons joined by logic."""
    match node:
        case ast.Compare(left, [op], [ast.List(items) | ast.Tuple(items) | ast.Set(items)]):
            inside = isinstance(op, ast.In)
            tests: list[ast.expr] = [
                ast.Compare(left, [ast.Eq() if inside else ast.NotEq()], [item]) for item in items
            ]
            return ast.BoolOp(
                ast.Or() if inside else ast.And(), tests or [ast.Constant(not inside)]
            )
    pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
    return ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in pairs])
