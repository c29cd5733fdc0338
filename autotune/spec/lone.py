"""A short cut for an expression that is often asked about single numbers: Python's own bytecode.

A call at a new size evaluates about a thousand operations, and numpy takes ten times as long for each.
Whatever is out of the ordinary raises here, and is left to the general way.
"""

import ast
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

_TRUE = "((_t := {0}) == _t and _t)"
_SIGNS = {ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"}
_TESTS = {ast.Eq: "==", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_FORMS: dict[object, str] = {
    **{op: f"(+{{0}} {sign} {{1}})" for op, sign in _SIGNS.items()},  # the plus refuses a word
    **{op: f"(1.0 if {{0}} {sign} {{1}} else 0.0)" for op, sign in _TESTS.items()},
    ast.Add: "(+{0} + {1})",
    ast.USub: "(-{0})",
    ast.NotEq: "differ({0}, {1})",
    ast.And: f"({{1}} if {_TRUE} else _t)",
    ast.Or: f"(_t if {_TRUE} else {{1}})",
    ast.IfExp: f"({{1}} if {_TRUE} else {{2}})",
    "min": "least({0}, {1})",
    "max": "(-least(-{0}, -{1}))",
    "abs": "fabs({0})",
    "ceil": "(ceil({0}) + 0.0)",
    "floor": "(floor({0}) + 0.0)",
    "cdiv": "(ceil({0} / {1}) + 0.0)",
    "roundup": "(ceil({0} / (_t := {1})) * _t)",
}
_NAMES = {
    "__builtins__": {},
    **{name: getattr(math, name) for name in ("ceil", "floor", "fabs", "inf")},
    "least": lambda a, b: a if +a < b or a != a else b,
    "differ": lambda a, b: 1.0 if a != b and a == a and b == b else 0.0,
}


def shortcut(
    tree: ast.expr, names: Sequence[str], spell_out: Callable[[Any], ast.expr]
) -> Callable[..., Any] | None:
    """A function of the values of `names`; None if the checked `tree` has a rarer operation.

    Nothing that a user wrote reaches the compiler but numbers: names and words are passed in.
    """
    places, words = {name: f"v{at}" for at, name in enumerate(names)}, dict[str, str]()

    def form(key: object, *nodes: ast.expr) -> str:
        text, parts = _FORMS[key], list(map(code, nodes))
        is_binary = "{1}" in text and "{2}" not in text  # such as `min`, of any number
        parts *= 2 if is_binary and isinstance(key, str) and not parts[1:] else 1
        return reduce(text.format, parts) if is_binary else text.format(*parts)

    def code(node: ast.expr) -> str:
        match node:
            case ast.Constant(str() as word):
                return words.setdefault(word, f"w{len(words)}")
            case ast.Constant(int() | float() as number):
                return f"({float(number)})"
            case ast.Name(name):
                return places[name]
            case ast.UnaryOp(ast.Not()) | ast.Compare(_, [_, _, *_] | [ast.In() | ast.NotIn()]):
                return code(spell_out(node))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
                return form(type(op), a, b)
            case ast.UnaryOp(sign, operand):
                return form(type(sign), operand)
            case ast.BoolOp(logic, values):
                return form(type(logic), *values)
            case ast.IfExp(test, body, orelse):
                return form(ast.IfExp, test, body, orelse)
            case ast.Call(ast.Name(name), args):
                return form(name, *args)
        raise KeyError(node)

    try:
        text = f"lambda {', '.join(places.values())}: {code(tree)}"
        return eval(text, _NAMES | {name: word for word, name in words.items()})  # type: ignore[no-any-return]
    except (
        KeyError,
        SyntaxError,
        RecursionError,
        MemoryError,
    ):  # the last three, if it is too deep
        return None
