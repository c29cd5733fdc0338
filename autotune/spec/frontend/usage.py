"""Which of a kernel's pointers it reads and writes, through other variables, structs and calls.

Each expression has the set of parameters that it may point into. One that is only *held* in a
private struct or array, as Arm's `Image` holds its buffer, is marked with `&`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from clang.cindex import CursorKind, TypeKind

from autotune.spec.frontend import library
from autotune.spec.frontend.layouts import ARRAYS, kind_of
from autotune.spec.frontend.library import Node

Roots = frozenset[str]
_NONE: Roots = frozenset()
_REFERENCE, _MEMBER, _CALL, _SUBSCRIPT, _UNARY, _BINARY, _UPDATE, _CAST = (
    getattr(CursorKind, name).value
    for name in (
        *("DECL_REF_EXPR", "MEMBER_REF_EXPR", "CALL_EXPR", "ARRAY_SUBSCRIPT_EXPR"),
        *("UNARY_OPERATOR", "BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR", "CSTYLE_CAST_EXPR"),
    )
)
_SEE_THROUGH = CursorKind.UNEXPOSED_EXPR.value, CursorKind.PAREN_EXPR.value
_STEPS, _ADDRESS, _DEREFERENCE, _ASSIGN = (1, 2, 3, 4), 5, 6, 22
_BUILTINS = {
    r"vload|read_image|prefetch|atomic_load|\w+_block_read|printf": "r",
    r"vstore|write_image|atomic_(store|init)|\w+_block_write|fract|modf|sincos|frexp|remquo": "w",
    r"get_image|to_(global|local|private)|get_fence": "",
}


def _held(roots: Roots) -> Roots:
    return frozenset("&" + root.lstrip("&") for root in roots)


def _type_kind(node: Node) -> int:
    return kind_of(node.cursor.type.get_canonical())


class Usage:
    def __init__(self, functions: Mapping[str, Sequence[Any]]) -> None:
        self._functions, self._trees = functions, dict[int, Node]()
        self._returned: dict[object, Roots] = {}
        self._uses: dict[str, set[str]] = {}

    def of(self, kernel: Any, pointers: Sequence[str]) -> dict[str, set[str]]:
        """Any of r and w for each. `pointers` has "" for the other parameters."""
        self._uses, self._returned = {name: set() for name in pointers}, {}
        self._enter(kernel, tuple(frozenset([name] if name else []) for name in pointers))
        return self._uses

    def declares_a_function(self, name: str) -> bool:
        """Whether the body of a function of this name does."""
        nodes = [*map(self._tree, self._functions[name])]
        while nodes:
            nodes += (children := nodes.pop().children)
            if any(child.kind == CursorKind.FUNCTION_DECL.value for child in children):
                return True
        return False

    def _tree(self, function: Any) -> Node:
        if function.hash not in self._trees:
            self._trees[function.hash] = library.tree(function)
        return self._trees[function.hash]

    def _enter(self, function: Any, given: tuple[Roots, ...]) -> Roots:
        if (key := (function.hash, given)) not in self._returned:
            self._returned[key] = _NONE
            names = (parameter.spelling for parameter in function.get_arguments())
            scope = dict(zip(names, given, strict=False))
            for _ in range(2):  # in a loop, a pointer may be set after its use
                before, scope["+late"] = dict(scope), _NONE
                self._value(self._tree(function), "r", scope)
                if not scope["+late"] or before == scope:
                    break
            self._returned[key] = scope.get("+return", _NONE)
        return self._returned[key]

    def _use(self, roots: Roots, mode: str) -> None:
        for root in roots:
            self._uses.get(root, set()).update(mode)

    def _value(self, node: Node, mode: str, scope: dict[str, Roots]) -> Roots:
        """`mode` is what is done to it, if it is a place in memory: r, w, rw, or nothing."""
        kind, cursor, children = node
        if kind == _REFERENCE:
            return scope.get(cursor.spelling, _NONE)
        if not children or kind == CursorKind.CXX_UNARY_EXPR.value:  # sizeof
            return _NONE
        if kind in _SEE_THROUGH and len(children) == 1:
            return self._value(children[0], mode, scope)
        if kind == _CALL:
            return self._call(node, scope)
        if kind == _MEMBER and _type_kind(children[0]) != TypeKind.POINTER.value:
            inner = self._value(children[0], "" if _type_kind(node) in ARRAYS else mode, scope)
            return self._element(node, inner, mode)
        unary = library.operator(cursor, "Unary") if kind == _UNARY else 0
        if unary in _STEPS:
            return self._value(children[0], "rw", scope)
        if unary == _ADDRESS:
            roots = self._value(children[0], "", scope)
            return _held(roots) if _type_kind(children[0]) == TypeKind.POINTER.value else roots
        if kind == _UPDATE or (kind == _BINARY and library.operator(cursor, "Binary") == _ASSIGN):
            roots = self._value(children[-1], "r", scope)
            self._store(children[0], roots, scope)
            return roots | self._value(children[0], "rw" if kind == _UPDATE else "w", scope)
        roots = _NONE.union(*[self._value(child, "r", scope) for child in children])
        if not roots:
            return roots
        if kind in (_SUBSCRIPT, _MEMBER) or unary == _DEREFERENCE:
            return self._element(node, roots, mode)
        if kind == CursorKind.VAR_DECL.value:
            scope[cursor.spelling] = scope.get(cursor.spelling, _NONE) | roots
        elif kind == CursorKind.RETURN_STMT.value:
            scope["+return"] = scope.get("+return", _NONE) | roots
        elif kind == CursorKind.INIT_LIST_EXPR.value:
            return _held(roots)
        elif kind < CursorKind.UNEXPOSED_STMT.value:
            carries = _type_kind(node) in (TypeKind.POINTER.value, TypeKind.RECORD.value, *ARRAYS)
            if kind == _CAST and not carries and _type_kind(node) != TypeKind.VOID.value:
                self._use(roots, "rw")  # as a number, it may go anywhere
            return roots if carries or kind in _SEE_THROUGH else _NONE
        return _NONE

    def _element(self, node: Node, roots: Roots, mode: str) -> Roots:
        """What an element or a field of these is, once it has been accessed."""
        if not roots or not mode or (kind := _type_kind(node)) in ARRAYS:
            return roots
        self._use(roots, mode)
        held = frozenset(root for root in roots if root.startswith("&"))
        if kind == TypeKind.POINTER.value:
            return frozenset(root[1:] for root in held)
        return held if kind == TypeKind.RECORD.value else _NONE

    def _store(self, target: Node, roots: Roots, scope: dict[str, Roots]) -> None:
        while roots and target.kind != _REFERENCE and target.children:
            roots = roots if target.kind in _SEE_THROUGH else _held(roots)
            target = target.children[0]
        if roots and not roots <= (known := scope.get(target.cursor.spelling, _NONE)):
            scope[target.cursor.spelling], scope["+late"] = known | roots, roots

    def _call(self, node: Node, scope: dict[str, Roots]) -> Roots:
        given = tuple(self._value(child, "r", scope) for child in node.children[1:])
        if not (roots := _NONE.union(*given)):
            return _NONE
        if (name := node.cursor.spelling) in self._functions:
            for argument in node.children[1:]:  # it may fill a struct that it is given
                while argument.kind in _SEE_THROUGH and argument.children:
                    argument = argument.children[0]
                if argument.kind == _UNARY and argument.children[0].kind == _REFERENCE:
                    self._store(argument, roots, scope)
            return _NONE.union(*(self._enter(body, given) for body in self._functions[name]))
        if name.startswith("async_work_group") and given[1:]:
            self._use(given[0], "w")
            self._use(given[1], "r")
        else:
            self._use(roots, next((m for p, m in _BUILTINS.items() if re.match(p, name)), "rw"))
        return roots if _type_kind(node) == TypeKind.POINTER.value else _NONE
