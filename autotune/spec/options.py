"""Compiler options: which words are flags, and what they mean to the preprocessor."""

import re
from collections.abc import Collection, Iterable, Iterator

from autotune.errors import SpecError
from autotune.model.trial import Value

FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
FORCING_FLAGS = ("-include", "--include")
"""These put a header before the source."""
_WITH_OPERAND = rf"({'|'.join(('-D', *FOLDER_FLAGS, *FORCING_FLAGS))})(?!(?<=include)-)=?(.*)"
_WORD = r"""(\s*)((?:[^\s"']|"[^"]*"|'[^']*')+|["'])"""

_SURE_FLAG = r"--|-cl-|-O\d\b|-Werror\b|-[\w-]+=(?!=)|-(D|I|include) +[\w./]"
_LIKELY_FLAG = r"-([DUI][\w./]|[wgO]( |$)|W[a-z]|f[a-z]{3,}( |$)|[a-z]{2,}[\d-][\w-]*( |$))"
_SURE_VALUE = (
    r"-([^wgO]$|(INFINITY|NAN|MAXFLOAT|HUGE_VALF?|(FLT|DBL|HALF|M)_\w+|"
    r"[US]?(CHAR|SHRT|INT|LONG)_(MIN|MAX|BIT))\b)"
)


def is_flags(values: tuple[Value, ...], name: str, mentioned: Collection[str]) -> bool:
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
    if name not in mentioned:
        return True
    return all(
        re.match(_LIKELY_FLAG, word) and re.split(r"\W", word)[1] not in mentioned for word in words
    )


def split(items: Iterable[str], where: str) -> list[str]:
    """The words of some options. An item may hold several, and a macro or a path may hold spaces."""
    words: list[str] = []
    for item in items:
        for at, (gap, quoted) in enumerate(re.findall(_WORD, item)):
            if quoted in ("'", '"'):
                raise SpecError(f"{where}: a quote in {item} is not closed; close or remove it")
            word = re.sub(r"""(["'])(.*?)\1""", r"\2", quoted, flags=re.DOTALL)
            new_flag = not at and re.match("-[a-zA-Z]", word)
            goes_on = _goes_on(words, word) if words and word and not new_flag else False
            if goes_on is None or (goes_on and not at):
                raise SpecError(
                    f"{where}: cannot tell whether '{word}' belongs to '{words[-1]}'; give each "
                    """option an item of its own, and quote spaces in it: '-DX="a b"', '-I"a b"'"""
                )
            if goes_on:
                words[-1] += " " * len(gap) + word
            else:
                words.append(word)
    return words


def _goes_on(words: list[str], word: str) -> bool | None:
    """Whether a word is more of the operand before it, and no new option. None if it may be either."""
    *_, (flag, operand, _) = _parsed(words[-2:])
    if not operand or re.match(_SURE_FLAG, word):
        return False
    if flag == "-D" and operand.count("(") > operand.count(")"):
        return True
    if re.match("-[a-zA-Z]", word):
        return None if " " in operand and not re.match(_LIKELY_FLAG, word) else False
    lacks_flag = flag == "-D" and ("=" not in operand or re.match(r"\w+=(?!=)", word))
    return None if lacks_flag else True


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


def _passed(words: Iterable[str], *dropped: str) -> list[str]:
    """Drivers split a folder's name at its spaces, and the source has its headers in place."""
    return [
        re.sub(r"=(.* .*)", r'="\1"', word) if " " in word else word
        for flag, operand, group in _parsed(words)
        if flag not in dropped and not (flag in FOLDER_FLAGS and " " in operand)
        for word in group
    ]


def flag_words(value: str) -> list[str]:
    """What a value of a flags param passes to a build. The source has its `-include` in place."""
    return _passed(split([value], value) if " " in value else value.split(), *FORCING_FLAGS)


def fixed_options(words: Iterable[str], forced_in_place: bool) -> tuple[str, ...]:
    """What `options` passes to a build, less the flags whose headers the source has in place."""
    return tuple(_passed(words, "-I", *(FORCING_FLAGS if forced_in_place else ())))
