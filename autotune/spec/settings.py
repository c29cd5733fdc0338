"""A spec's source with the headers that its options, params, types and defines lead to."""

from __future__ import annotations

import ast
import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from autotune.errors import SpecError
from autotune.model.trial import Value
from autotune.spec import dtypes, macros, options
from autotune.spec.expr import Expr
from autotune.spec.headers import Setting, inline_all
from autotune.spec.macros import Macro
from autotune.spec.model import Spec
from autotune.spec.scopes import scopes


def with_all_headers(
    spec: Spec, text: str, words: Sequence[str], folder: Path, base: Path, search: Sequence[Path]
) -> tuple[str, list[Path], tuple[str, ...], dict[str, str]]:
    """What `inline_all` gives, and the defines that pick among the headers."""
    picks: dict[str, str] = {}

    def pick(expression: str, value: Value) -> str:
        """`#if` cannot compare words, so the planner does, and passes the answer as a define."""
        test = f"({expression}) == {value!r}"
        name = "AUTOTUNE_IF_" + hashlib.sha256(test.encode()).hexdigest()[:8]
        picks[name] = test
        return name

    def valued(name: str, expression: str, values: Collection[Value]) -> list[Setting]:
        whole = all(isinstance(value, int) for value in values)
        return [
            Setting(f"{name} == {v}" if whole else pick(expression, v), {name: Macro(str(v))})
            for v in values
        ]

    def flagged(test: str, words: Sequence[str]) -> Setting:
        defined: dict[str, Macro] = {}
        for operand in options.operands(words, "-D"):
            name, equals, body = operand.partition("=")
            defined |= macros.definition(f"{name} {body if equals else 1}")
        roots = (base, Path(), folder)
        folders = [root / name for root in roots for name in options.folders_in(words)]
        return Setting(test, defined, folders, options.forced_in(words))

    settings = [[flagged("1", words)]]
    for name, choices in spec.types.items():
        settings.append([Setting(pick(name, c), {name: Macro(_c_name(c))}) for c in choices])
    for name, values in spec.params.items():
        if name in spec.flags:
            settings.append([flagged(pick(name, value), str(value).split()) for value in values])
        else:
            settings.append(valued(name, name, values))
    for name, define in spec.defines.items():
        settings.append(valued(name, define.canonical, dict.fromkeys(_outcomes(define, spec))))
    whole, used, missing = inline_all(text, folder, base, search, settings, f"{spec.where}: source")
    needed = re.findall(r"AUTOTUNE_IF_\w+", whole)
    return whole, used, missing, {name: picks[name] for name in needed if name in picks}


def _c_name(dtype: str) -> str:
    name, lanes = dtypes.parse(dtype) or ("uint8", 1)
    return dtypes.C_NAMES[name] + (str(lanes) if lanes > 1 else "")


def _outcomes(define: Expr, spec: Spec) -> Iterator[Value]:
    """A define's values at the spec's sizes, and the constants that it may have elsewhere."""
    branches = [n for n in ast.walk(define.tree) if isinstance(n, ast.IfExp)]
    for node in (side for branch in branches for side in (branch.body, branch.orelse)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str | int):
            yield node.value if isinstance(node.value, str) else int(node.value)
    for scope in scopes(spec, define.names):
        with suppress(SpecError):
            if isinstance(value := define(scope), str):
                yield str(value)
            elif float(value).is_integer():
                yield int(value)
