"""Compiler options: which words are flags, and what they mean to the preprocessor."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from autotune.errors import SpecError
from autotune.model.trial import Value
from autotune.spec import fields
from autotune.spec.args import path_text

_FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
_FORCING_FLAGS = ("-include", "--include")
_WITH_OPERAND = rf"({'|'.join(('-D', *_FOLDER_FLAGS, *_FORCING_FLAGS))})(?!(?<=include)-)=?(.*)"

_SURE_FLAG = r"--|-cl-|-O\d\b|-Werror\b|-[\w-]+=(?!=)|-(D|I|include) +[\w./]"
_LIKELY_FLAG = r"-([DUI][\w./]|[wgO]( |$)|W[a-z]|f[a-z]{3,}( |$)|[a-z]{2,}[\d-][\w-]*( |$))"
_SURE_VALUE = (
    r"-([^wgO]$|(INFINITY|NAN|MAXFLOAT|HUGE_VALF?|(FLT|DBL|HALF|M)_\w+|"
    r"[US]?(CHAR|SHRT|INT|LONG)_(MIN|MAX|BIT))\b)"
)


def is_flags(values: tuple[Value, ...], name: str = "", mentioned: Collection[str] = ()) -> bool:
    """Whether a param's values are compiler flags rather than values of a macro.

    `-DELTA` may be either, so the words that the source mentions settle what the spelling cannot.
    """
    words = [str(value) for value in values if value != ""]
    if not words or not all(re.match(r"--?[a-zA-Z]", word) for word in words):
        return False
    if any(re.match(_SURE_FLAG, word) for word in words):
        return True
    if any(re.match(_SURE_VALUE, word) for word in words):
        return False
    if name and name not in mentioned:
        return True
    return all(
        re.match(_LIKELY_FLAG, word) and re.split(r"\W", word)[1] not in mentioned for word in words
    )


def read_options(data: Any, where: str) -> list[str]:
    """The words of a spec's `options`."""
    import shlex

    try:
        return shlex.split(" ".join(path_text(item, where) for item in fields.listed(data)))
    except ValueError as problem:
        raise SpecError(f"{where}: {problem}") from None


def _parsed(words: Iterable[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Each flag, its operand, and the words that pass both to a compiler."""
    rest = iter(words)
    for word in rest:
        if not (found := re.fullmatch(_WITH_OPERAND, word, re.DOTALL)):
            yield word, "", [word]
        elif found[2]:
            yield found[1], found[2], [word]
        else:
            operand = next(rest, "")
            yield word, operand, [word + operand] if len(word) == 2 else [word, operand]


def operands(words: Iterable[str], *flags: str) -> list[str]:
    return [operand for flag, operand, _ in _parsed(words) if flag in flags]


def folders_in(words: Iterable[str]) -> list[str]:
    return operands(words, *_FOLDER_FLAGS)


def forced_in(words: Iterable[str]) -> list[str]:
    """The headers that `-include` puts before the source."""
    return operands(words, *_FORCING_FLAGS)


def _without(words: Iterable[str], *flags: str) -> list[str]:
    return [word for flag, _, group in _parsed(words) if flag not in flags for word in group]


def flag_words(value: str) -> list[str]:
    """What a value of a flags param passes to a build. The source has its `-include` in place."""
    return _without(value.split(), *_FORCING_FLAGS)


def fixed_options(words: Iterable[str], forced_in_place: bool) -> tuple[str, ...]:
    """What `options` passes to a build, less the flags whose headers the source has in place."""
    kept = _without(words, "-I", *(_FORCING_FLAGS if forced_in_place else ()))
    return tuple(re.sub(r"=(.* .*)", r'="\1"', word) for word in kept)
