"""A param, a define or a type variable beats the source's own `#define`, which `-D` does not.

The definitions are taken out of the text that is built, line for line. A source that pins one param
under a test of another, as for a feature that is off, means it: that definition stays.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from autotune.errors import SpecError
from autotune.spec.headers import MARK
from autotune.spec.model import Spec
from autotune.spec.planner import number
from autotune.spec.scopes import scopes
from autotune.spec.settings import options_at
from autotune.spec.source import DIRECTIVE, blanked, words_in


class Directive(NamedTuple):
    verb: str
    name: str
    """The first word after it."""
    found: re.Match[str]
    tests: list[list[str]]
    """Of each `#if` chain around the next line, as far as its branch."""

    @property
    def is_a_default(self) -> bool:
        guard = rf"ifndef\s+{self.name}|if\s*\(?\s*!\s*defined[\s(]*{self.name}[\s)]*"
        return any(len(chain) == 1 and re.fullmatch(guard, chain[0]) for chain in self.tests)


def directives(code: str) -> Iterator[Directive]:
    tests: list[list[str]] = []
    for found in re.finditer(DIRECTIVE, code):
        verb, text = found[1], (found[1] + found[2]).strip()
        if verb.startswith("if"):
            tests = [*tests, [text]]
        elif verb.startswith("el") and tests:
            tests = [*tests[:-1], [*tests[-1], text]]
        elif verb == "endif":
            tests = tests[:-1]
        name = re.match(r"\s*(\w+)", found[2])
        yield Directive(verb, name[1] if name else "", found, tests)


def _macro_lines(source: str) -> list[Directive]:
    return [line for line in directives(blanked(source)) if line.verb in ("define", "undef")]


def _own(lines: list[Directive], names: Collection[str]) -> list[Directive]:
    return [
        one for one in lines if one.verb == "define" and one.name in names and not one.is_a_default
    ]


def _varying(spec: Spec, lines: list[Directive]) -> set[str]:
    """The macros that may differ from build to build."""
    found = {*spec.build_params, *spec.defines, *spec.types}
    found |= {name for line in lines for name in _tested(line) if "_IS_" in name}
    found |= words_in(" ".join(str(spec.params[f]) for f in spec.flags).replace("-D", " "))
    found |= {"__FAST_RELAXED_MATH__", "__OPENCL_C_VERSION__"} if spec.flags else set()
    users = defaultdict(list)
    for line in lines:
        for word in words_in(line.found[2]) | _tested(line):
            users[word].append(line.name)
    for name in (pending := list(found)):
        pending += (fresh := set(users[name]) - found)
        found |= fresh
    return found


def _tested(line: Directive) -> set[str]:
    return words_in(" ".join(test for chain in line.tests for test in chain))


def _replaced(source: str, lines: Collection[Directive], text: str = "") -> str:
    """With `text`, in which {} is the macro's name, for each of these lines."""
    parts, done = [], 0
    for line in sorted(lines, key=lambda line: line.found.start()):
        # The match has blanks for comments, one of which may begin or end on another line.
        start = line.found.start() + line.found[0].index("#")
        end = line.found.start() + len(line.found[0].rstrip())
        parts += [source[done:start], text.format(line.name), "\n" * line.found[0].count("\n")]
        done = end
    return "".join([*parts, source[done:]])


def _always_set(spec: Spec, lines: list[Directive]) -> set[str]:
    """Those that the source defines itself both in the first config and in the last."""
    from autotune.spec.frontend.ask import ask_all
    from autotune.spec.frontend.facts import Question

    probe, first = (
        _replaced(spec.source, lines, "#define AUTOTUNE_SET_{} 1"),
        next(scopes(spec, ())),
    )
    last = {**first, **{name: number(values[-1]) for name, values in spec.params.items()}}
    questions = tuple(Question(probe, options_at(spec, scope), ()) for scope in (first, last))
    answers = ask_all(questions, f"{spec.where}: source")
    names = {line.name for line in lines}
    return {name for name in names if all(f"AUTOTUNE_SET_{name}" in a.defined for a in answers)}


def without_own_definitions(spec: Spec, names: Collection[str]) -> str:
    """The source, in which `-D` decides these names."""
    lines = _macro_lines(spec.source)
    own = _own(lines, names)
    varying = _varying(spec, lines)
    if pins := [line for line in own if _tested(line) & varying]:
        meant = {line.name for line in pins} - _always_set(spec, pins)
        own = [line for line in own if line not in pins or line.name not in meant]
    for line in own:
        if not line.tests and re.match(r"\s*\w+\(", line.found[2]):
            raise SpecError(
                f"{spec.where}: params.{line.name}: the source's '#define {line.name}' takes "
                "arguments, so no value can stand for it; rename the param"
            )
    return _removed(spec.source, lines, own, [line.tests for line in pins if line not in own])


def without_definitions(source: str, names: Collection[str]) -> str:
    """The same with no spec at hand, and so with no pin kept."""
    lines = _macro_lines(source)
    return _removed(source, lines, _own(lines, names), [])


def _removed(source: str, lines: list[Directive], own: list[Directive], kept: list[Any]) -> str:
    """With them goes each `#undef` before them, but for those under the `kept` tests."""
    last = {line.name: line.found.start() for line in own}
    gone = [
        line
        for line in lines
        if line.name.removeprefix(MARK) in last
        and line.found.start() < last[line.name.removeprefix(MARK)]
        and (line.name.startswith(MARK) or line.verb == "undef")
        and line.tests not in kept
    ]
    return _replaced(source, [*own, *gone])
