"""What a spec's options, params, types and defines may tell the preprocessor."""

import ast
import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from autotune.errors import SpecError
from autotune.model.trial import Value
from autotune.spec import dtypes, macros
from autotune.spec.expr import Expr, Scope
from autotune.spec.headers import Setting
from autotune.spec.macros import Macro
from autotune.spec.model import Spec
from autotune.spec.options import FOLDER_FLAGS, FORCING_FLAGS, flag_words, operands, split
from autotune.spec.scopes import scopes


def settings_of(
    spec: Spec, words: Sequence[str], roots: Sequence[Path]
) -> tuple[list[list[Setting]], dict[str, str]]:
    """The settings of each, and the defines that their tests use. Folders may be under any root."""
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
        for operand in operands(words, "-D"):
            name, equals, body = operand.partition("=")
            defined |= macros.definition(f"{name} {body if equals else 1}")
        folders = [root / name for root in roots for name in operands(words, *FOLDER_FLAGS)]
        return Setting(test, defined, folders, operands(words, *FORCING_FLAGS))

    settings = [[flagged("1", words)]]
    for name, choices in spec.types.items():
        settings.append([Setting(pick(name, c), {name: Macro(dtypes.c_name(c))}) for c in choices])
    for name, values in spec.params.items():
        if name in spec.flags:
            settings.append([flagged(pick(name, v), split([str(v)], name)) for v in values])
        else:
            settings.append(valued(name, name, values))
    for name, define in spec.defines.items():
        settings.append(valued(name, define.canonical, dict.fromkeys(_outcomes(define, spec))))
    return settings, picks


def options_at(spec: Spec, scope: Scope) -> str:
    """What a build tells the preprocessor, without a device. A name in the scope beats its define."""
    words, values = [*spec.options], {}
    for name, define in spec.defines.items():
        with suppress(SpecError):
            values[name] = scope[name] if name in scope else define(scope)
    values |= {name: scope[name] for name in spec.build_params if name not in spec.variables}
    for name in spec.types:
        values[name] = dtypes.c_name(str(scope[name]))
        values[f"{name}_IS_{values[name]}"] = 1
    for name, value in values.items():
        text = value if isinstance(value, str) else f"{value + 0.0:.17g}"
        words += flag_words(text) if name in spec.flags else [f'-D{name}="{text}"']
    return " ".join(words)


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
