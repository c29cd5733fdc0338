"""The calls of libclang that its Python bindings lack, or make too slowly."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from clang import cindex
from clang.cindex import Cursor

_RECURSE = 2


class _Ranges(ctypes.Structure):
    _fields_ = (("count", ctypes.c_uint), ("ranges", ctypes.POINTER(cindex.SourceRange)))


@cache
def _call(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    function = cindex.conf.lib[f"clang_{name}"]
    function.argtypes, function.restype = arguments, result
    return function  # type: ignore[no-any-return]


def _text(string: Any) -> str:
    """A string literal may hold any bytes."""
    raw = _call("getCString", ctypes.c_char_p, cindex._CXString)(string)
    return str((raw or b"").decode(errors="replace"))


def printed(cursor: Any) -> str:
    """A declaration after preprocessing."""
    call = _call("getCursorPrettyPrinted", cindex._CXString, Cursor, ctypes.c_void_p)
    return _text(call(cursor, None))


def message(diagnostic: Any) -> str:
    return _text(_call("getDiagnosticSpelling", cindex._CXString, cindex.Diagnostic)(diagnostic))


def presumed(location: Any) -> str:
    """`file:line`, as `#line` has set them."""
    name, line, pointer = cindex._CXString(), ctypes.c_uint(), ctypes.c_void_p
    call = _call("getPresumedLocation", None, cindex.SourceLocation, pointer, pointer, pointer)
    call(location, ctypes.byref(name), ctypes.byref(line), None)
    return f"{_text(name)}:{line.value}"


def is_invalid(cursor: Any) -> bool:
    return bool(_call("isInvalidDeclaration", ctypes.c_uint, Cursor)(cursor))


def operator(cursor: Any, arity: str) -> int:
    """`arity` is Unary or Binary."""
    return int(_call(f"getCursor{arity}OperatorKind", ctypes.c_int, Cursor)(cursor))


def skipped(unit: Any) -> list[tuple[str, int, int]]:
    """The file, start and end of each stretch that the preprocessor passed over."""
    pointer = ctypes.POINTER(_Ranges)
    found = _call("getAllSkippedRanges", pointer, cindex.TranslationUnit)(unit)
    ranges = found.contents.ranges[: found.contents.count]
    places = [(r.start.file.name, r.start.offset, r.end.offset) for r in ranges if r.start.file]
    _call("disposeSourceRangeList", None, pointer)(found)
    return places


class Node(NamedTuple):
    kind: int
    cursor: Any
    children: list[Any]


def tree(root: Any) -> Node:
    """All that is below a cursor, from one call."""
    top = Node(root._kind_id, root, [])
    nodes = {(root._kind_id, *root.data[:2]): top}

    def visit(cursor: Any, parent: Any, _: object) -> int:
        cursor._tu = root._tu
        nodes[cursor._kind_id, *cursor.data[:2]] = node = Node(cursor._kind_id, cursor, [])
        nodes.get((parent._kind_id, *parent.data[:2]), top).children.append(node)
        return _RECURSE

    cindex.conf.lib.clang_visitChildren(root, cindex.callbacks["cursor_visit"](visit), None)
    return top
