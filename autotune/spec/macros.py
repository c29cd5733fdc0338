"""Enough of C's macro expansion to tell which file an `#include` names."""

import re
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

_TOKEN = r'"[^"]*"|\.?\d[\w.]*|\w+|##|\S| '
_MAX_STEPS = 10_000

_Token = tuple[str, frozenset[str]]
"""A token, and the macros that it came from, which it may not call again."""


class Macro(NamedTuple):
    body: str
    parameters: tuple[str, ...] | None = None


def definition(text: str) -> dict[str, Macro]:
    """The macro that `#define` with this text makes, by its name; empty if it makes none."""
    if not (found := re.match(r"\s*(\w+)(?:\(([^)]*)\))?(.*)", text)):
        return {}
    listed = found[2] and found[2].replace("...", "__VA_ARGS__")
    parameters = None if listed is None else tuple(re.findall(r"\w+", listed))
    return {found[1]: Macro(re.sub(r"\s*##\s*", "##", found[3].strip()), parameters)}


def expand(text: str, lookup: Callable[[str], Macro | None]) -> str:
    """The text with its macros expanded, or "" if they grow without measure."""
    steps = 0

    def scan(tokens: list[_Token]) -> list[_Token]:
        nonlocal steps
        done, pending = [], deque(tokens)
        while pending:
            word, within = token = pending.popleft()
            macro = lookup(word) if word.isidentifier() and word not in within else None
            arguments = _take_arguments(pending, macro.parameters) if macro else None
            if macro is None or arguments is None:
                done.append(token)
                continue
            body = _replace(macro.body, arguments, scan)
            if (steps := steps + len(body) + 1) > _MAX_STEPS:
                raise RecursionError
            pending.extendleft((part, used | within | {word}) for part, used in reversed(body))
        return done

    try:
        return _spell(scan(_tokens(text)))
    except RecursionError:
        return ""


def _tokens(text: str) -> list[_Token]:
    return [(word, frozenset()) for word in re.findall(_TOKEN, re.sub(r"\s+", " ", text))]


def _spell(tokens: list[_Token]) -> str:
    return "".join(word for word, _ in tokens).strip()


def _take_arguments(
    pending: deque[_Token], parameters: tuple[str, ...] | None
) -> dict[str, list[_Token]] | None:
    """None if the macro needs arguments and no call follows."""
    if parameters is None:
        return {}
    if next((word for word, _ in pending if word != " "), "") != "(":
        return None
    while pending.popleft()[0] != "(":
        pass
    found: list[list[_Token]] = [[]]
    depth = 1
    while pending and (depth := depth + {"(": 1, ")": -1}.get(pending[0][0], 0)):
        token = pending.popleft()
        if token[0] == "," and depth == 1 and len(found) < len(parameters):
            found.append([])
        elif token[0] != " " or found[-1]:
            found[-1].append(token)
    if pending:
        pending.popleft()
    trimmed = (part[:-1] if part and part[-1][0] == " " else part for part in found)
    return dict(zip(parameters, trimmed, strict=False))


def _replace(
    body: str, arguments: dict[str, list[_Token]], scan: Callable[[list[_Token]], list[_Token]]
) -> list[_Token]:
    """A body with its parameters replaced, and `#` and `##` applied."""
    tokens = _tokens(re.sub(r"# +", "#", body))
    words = ["", *(word for word, _ in tokens), ""]
    result: list[_Token] = []
    for before, token, after in zip(words, tokens, words[2:], strict=False):
        parts = arguments.get(token[0], [token])
        if before == "#":
            result += _tokens(f'"{_spell(parts)}"')
        elif before == "##":
            result[-1:] = _tokens(_spell(result[-1:]) + _spell(parts[:1])) + parts[1:]
        elif after == "##":
            result += parts or [("", frozenset())]
        elif token[0] not in ("#", "##"):
            result += scan(parts) if token[0] in arguments else parts
    return result
