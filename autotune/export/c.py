"""Text, values and expressions as C. The prelude says how a double holds a word or a NULL."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from functools import reduce

from autotune.model.trial import Value
from autotune.spec.expr import spell_out

_ARITHMETIC: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_COMPARISONS: dict[type, str] = {
    ast.Eq: "==",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_FORMS: dict[object, str] = {
    **{op: f"(double)({{0}} {sign} {{1}})" for op, sign in (_ARITHMETIC | _COMPARISONS).items()},
    ast.FloorDiv: "autotuner_floor_divide({0}, {1})",
    ast.Mod: "autotuner_mod({0}, {1})",
    ast.Pow: "pow({0}, {1})",
    ast.LShift: "({0} * exp2({1}))",
    ast.RShift: "floor({0} / exp2({1}))",
    ast.BitAnd: "autotuner_bits({0}, '&', {1})",
    ast.BitOr: "autotuner_bits({0}, '|', {1})",
    ast.BitXor: "autotuner_bits({0}, '^', {1})",
    ast.USub: "(-{0})",
    ast.UAdd: "{0}",
    ast.Invert: "(-1.0 - {0})",
    ast.And: "autotuner_and({0}, {1})",
    ast.Or: "autotuner_or({0}, {1})",
    ast.IfExp: "(autotuner_true({0}) ? {1} : {2})",
    ast.NotEq: "autotuner_differ({0}, {1})",
    "min": "autotuner_min({0}, {1})",
    "max": "autotuner_max({0}, {1})",
    "abs": "fabs({0})",
    "cdiv": "ceil({0} / {1})",
    "roundup": "(ceil({0} / {1}) * {1})",
    **{name: name + "({0})" for name in ("ceil", "floor", "log2", "sqrt")},
}


def literal(text: str) -> str:
    """A C string in which nothing is code. `?` is escaped for the sake of trigraphs."""
    escapes = {ord("\n"): "\\n", ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?"}
    inside = (escapes.get(b, chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in text.encode())
    return f'"{"".join(inside)}"'


class Printer:
    """`words` are all that the expressions can meet. Sorted, their numbers compare as they do."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = sorted({"", *words})

    def value(self, value: Value) -> str:
        if isinstance(value, str):
            # A literal, as a compiler may round one sum in two ways, and words must compare equal.
            return f"{1e300 + 1e290 * self.words.index(value):.10e}"
        return "NAN" if value is None else repr(float(value)).replace("inf", "INFINITY")

    def code(self, node: ast.expr, places: Mapping[str, str]) -> str:
        """`places` has the C for each name."""

        def form(key: object, *nodes: ast.expr) -> str:
            text, parts = _FORMS[key], [self.code(part, places) for part in nodes]
            is_binary = "{1}" in text and "{2}" not in text  # such as `min`, of any number
            return reduce(text.format, parts) if is_binary else text.format(*parts)

        match node:
            case ast.Constant(int() | float() | str() as value):
                return self.value(value)
            case ast.Name(name):
                return places[name]
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _FORMS:
                return form(type(op), a, b)
            case ast.UnaryOp(sign, operand) if type(sign) in _FORMS:
                return form(type(sign), operand)
            case ast.BoolOp(logic, values):
                return form(type(logic), *values)
            case ast.IfExp(test, body, orelse):
                return form(ast.IfExp, test, body, orelse)
            case ast.Compare() | ast.UnaryOp():
                return self.code(spell_out(node), places)
            case ast.Call(ast.Name(name), args):
                return form(name, *args)
        raise AssertionError(f"Expr lets no {ast.dump(node)} through")
