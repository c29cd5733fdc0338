"""Expressions over sizes, params and device limits, in Python's syntax. None is run as written.

One compiled expression serves a single config and a column of a million. A NULL local size is NaN,
which counts as false; arithmetic on it gives NaN, and a comparison with it is false.
"""

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from autotune.errors import SpecError, suggest

Scope = Mapping[str, Any]
_Step = Callable[[Scope], Any]
MAX_LENGTH, _MAX_SEEN = 2000, 1024
_OFTEN, _LONE = 2, frozenset((float, str))
"""After so many different values of these types, it is worth making a short cut."""
_WORD = re.compile(r"""('[^'\n]*'|"[^"\n]*")""")


def _may_be_words(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype == object)


def truth(value: Any) -> Any:
    if _may_be_words(value):
        value = np.asarray(value, object)
        return np.not_equal(value, "") & (value != 0) & (value == value)
    return np.abs(value) > 0


def _numbers(value: Any) -> Any:
    """For arithmetic: numpy would join words, and raise on a division by zero among objects."""
    if not _may_be_words(value):
        return value
    if isinstance(value, str) or str in set(map(type, value)):
        raise TypeError
    return value.astype(float)


def _bitwise(ufunc: Any) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        bits = ufunc(np.asarray(a).astype(np.int64), np.asarray(b).astype(np.int64))
        return np.where(np.maximum(np.abs(a), np.abs(b)) < 2.0**63, bits, np.nan)[()]

    return apply


def _floors_exactly(a: Any, b: Any) -> bool:
    """Whether `floor(a / b)` is `a // b`. It is several times faster, but makes 1 // 0.1 ten."""
    return not np.any((np.floor(b) - b != 0) | (np.abs(a) > 2.0**52))


def _floor_divide(a: Any, b: Any) -> Any:
    return np.floor(np.true_divide(a, b)) if _floors_exactly(a, b) else np.floor_divide(a, b)


def _mod(a: Any, b: Any) -> Any:
    return a - b * np.floor(np.true_divide(a, b)) if _floors_exactly(a, b) else np.mod(a, b)


_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    ast.FloorDiv: _floor_divide,
    ast.Mod: _mod,
    ast.Pow: np.float_power,  # the vector code of np.power may miss a whole result by a last digit
    ast.LShift: lambda a, b: a * np.exp2(b),
    ast.RShift: lambda a, b: np.floor(a / np.exp2(b)),
    ast.BitAnd: _bitwise(np.bitwise_and),
    ast.BitOr: _bitwise(np.bitwise_or),
    ast.BitXor: _bitwise(np.bitwise_xor),
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Invert: lambda a: -1.0 - a,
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
    """An expression. `where` is the file and field that its errors name.

    One that is `derived` from the `python` of others may have any length.
    """

    def __init__(
        self, text: object, known: Collection[str], where: str, derived: bool = False
    ) -> None:
        if not isinstance(text, str | int | float):
            raise SpecError(f"{where}: expected a number or an expression, not {text!r}")
        self.text, self.where = " ".join(str(text).split()), where
        self.names: set[str] = set()
        self._known = known
        if len(self.text) > MAX_LENGTH and not derived:
            raise SpecError(f"{where}: is longer than {MAX_LENGTH} characters; split it")
        self._has_words, self._seen = False, dict[object, Any]()
        self._shortcut: Callable[..., Any] | None = None
        try:
            parts = _WORD.split(str(text))
            parts[::2] = (_as_python(re.sub(r"\s+", " ", part)) for part in parts[::2])
            self.tree = _parse("".join(parts))
            self._step = self._compile(self.tree)
            self.python = str(text) if derived else ast.unparse(self.tree)
            """The text to build other expressions from."""
            plain = derived or len(parts) == 1
            self.canonical = self.python if plain else ast.unparse(_parse(_as_python(self.text)))
            """What a spec's version hashes: no differences of spacing and parentheses."""
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as problem:
            if isinstance(problem, SpecError):
                raise
            raise self._error("is not an expression; use Python's syntax, as in 'a == 1'") from None

    def __call__(self, scope: Scope) -> Any:
        given = tuple([scope[name] for name in self.names])
        if self._shortcut and _LONE.issuperset(map(type, given)):
            with suppress(ArithmeticError, TypeError, ValueError):
                return self._shortcut(*given)
        column = next((value for value in given if isinstance(value, np.ndarray)), None)
        if column is None and given in self._seen:  # numpy is slow on lone numbers
            return self._seen[given]
        if column is None and len(self._seen) == _OFTEN:
            from autotune.spec.lone import shortcut

            self._shortcut = shortcut(self.tree, [*self.names], spell_out)
        try:
            with np.errstate(all="ignore"):
                value = self._step(scope)
        except (TypeError, ValueError):
            raise self._error("does arithmetic on a word; compare words with == or in") from None
        if column is None:
            return self._seen.setdefault(given, value) if len(self._seen) < _MAX_SEEN else value
        kind = object if isinstance(value, str) else float  # a short circuit may skip every column
        return value if isinstance(value, np.ndarray) else np.full(column.shape, value, kind)

    def _error(self, why: str) -> SpecError:
        return SpecError(f"{self.where}: '{self.text}' {why}")

    def _arithmetic(self, function: Any, *nodes: ast.expr) -> _Step:
        steps = [self._compile(node) for node in nodes]
        return lambda scope: function(*[_numbers(step(scope)) for step in steps])

    def _replace(self, value: Any, rows: Any, step: _Step, scope: Scope) -> Any:
        """`value`, with the step's result in the given rows. No other row can make it fail."""
        if not rows.any():
            return value
        if rows.ndim == 0:
            return step(scope)
        columns = {name: scope[name] for name in self.names}
        if not (self._has_words or any(map(_may_be_words, columns.values()))):
            return np.where(rows, step(scope), value)
        new = step({name: v[rows] if np.ndim(v) else v for name, v in columns.items()})
        kind = object if _may_be_words(value) or _may_be_words(new) else float
        merged = np.empty(len(rows), kind)
        merged[:] = value
        merged[rows] = new
        return merged

    def _logic(self, goes_on: bool, first: _Step, *others: _Step) -> _Step:
        """`and` goes on to its next operand after a true one, and `or` after a false one."""

        def step(scope: Scope) -> Any:
            value = first(scope)
            for other in others:
                value = self._replace(value, truth(value) == goes_on, other, scope)
            return value

        return step

    def _choice(self, test: _Step, body: _Step, orelse: _Step) -> _Step:
        def step(scope: Scope) -> Any:
            rows = truth(test(scope))
            return self._replace(self._replace(0.0, rows, body, scope), ~rows, orelse, scope)

        return step

    def _compile(self, node: ast.expr) -> _Step:
        match node:
            case ast.Constant(value=int() | float() | str() as value):
                constant = value if isinstance(value, str) else float(value)
                self._has_words |= isinstance(value, str)
                return lambda scope: constant
            case ast.Name(id=name):
                if name not in self._known:
                    mend = suggest(name, self._known)
                    raise self._error(f"has the unknown name '{name}'; {mend}")
                self.names.add(name)
                return operator.itemgetter(name)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._arithmetic(_OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._arithmetic(_OPERATORS[type(op)], operand)
            case ast.BoolOp(op, values):
                return self._logic(isinstance(op, ast.And), *map(self._compile, values))
            case ast.IfExp(test, body, orelse):
                return self._choice(*map(self._compile, (test, body, orelse)))
            case (
                ast.UnaryOp(ast.Not())
                | ast.Compare(_, [_, _, *_])
                | ast.Compare(_, [ast.In() | ast.NotIn()], [ast.List() | ast.Tuple() | ast.Set()])
            ):
                return self._compile(spell_out(node))
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARE:
                compare, a, b = _COMPARE[type(op)], self._compile(left), self._compile(right)
                return lambda scope: compare(a(scope), b(scope)) * 1.0
            case ast.Call(ast.Name(id=name), args, []):
                if name not in _FUNCTIONS:
                    raise self._error(f"calls the unknown '{name}'; {suggest(name, _FUNCTIONS)}")
                function, count = _FUNCTIONS[name]
                if not args or count not in (None, len(args)):
                    raise self._error(f"must give {name} {count or 'some'} argument(s)")
                return self._arithmetic(function, *args)
        raise self._error(f"holds '{ast.unparse(node)}'; only arithmetic and logic are allowed")


def _as_python(text: str) -> str:
    return text.replace("&&", " and ").replace("||", " or ")


def _parse(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def spell_out(node: ast.Compare | ast.UnaryOp) -> ast.expr:
    """A `not`, a membership test or a chain such as `a < b < c`, in simpler terms."""
    if isinstance(node, ast.UnaryOp):
        # As a comparison, `not LOCAL_X % 4` keeps out a NULL local size, which may be any number.
        if isinstance(node.operand, ast.BinOp | ast.Call):
            return ast.Compare(node.operand, [ast.Eq()], [ast.Constant(0)])
        return ast.IfExp(node.operand, ast.Constant(0), ast.Constant(1))
    match node:
        case ast.Compare(left, [op], [ast.List(items) | ast.Tuple(items) | ast.Set(items)]):
            inside = isinstance(op, ast.In)
            sign, logic = (ast.Eq(), ast.Or()) if inside else (ast.NotEq(), ast.And())
            tests: list[ast.expr] = [ast.Compare(left, [sign], [item]) for item in items]
            return ast.BoolOp(logic, tests or [ast.Constant(not inside)])
    pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
    return ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in pairs])
