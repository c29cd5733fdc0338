"""Reading C source: its text, its words and its simple macros."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from autotune.errors import SpecError

MAX_BYTES = 16 << 20
DIRECTIVE = r"(?m)^[ \t]*#[ \t]*(\w+)((?:.*\\\r?\n)*.*)"
_COMMENT = re.compile(r'("[^"\\\n]*(?:\\.[^"\\\n]*)*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


def without_comments(text: str) -> str:
    """The code alone, on the same lines."""
    return _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)


def blanked(text: str) -> str:
    """The same, with every other character in its place too."""
    return _COMMENT.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)


def words_in(code: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", code))


def read_text(path: Path, where: str) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SpecError(f"{where}: {path} is larger than the limit of {MAX_BYTES >> 20} MiB")
        # Bytes that are not UTF-8 can only be in comments, where they do no harm.
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as problem:
        raise SpecError(f"{where}: cannot read {path}: {problem.strerror}") from None
    if "\0" in text:
        raise SpecError(f"{where}: {path} is not UTF-8 text; save it as UTF-8")
    # A C++ program may include a kernel file as a raw string, as CLBlast does.
    wrapped = 'R"' in text and re.search(r'(?m)^R"(\w*)\(\s*$', text)
    return (
        re.sub(rf'(?m)^(R"{wrapped[1]}\(|\){wrapped[1]}";?)[ \t]*$', "", text) if wrapped else text
    )


def joined(files: Sequence[Path], where: str) -> str:
    """One file's text. Several are included in order, so that each finds the headers beside it."""
    texts = [read_text(file, where) for file in files]
    if not texts[1:]:
        return texts[0]
    if odd := [file for file in files if re.search(r'[">\n]', str(file.resolve()))]:
        raise SpecError(f"{where}: {odd[0]} cannot be joined; take the quote or > out of its path")
    return "".join(f'#include "{file.resolve().as_posix()}"\n' for file in files)


def named(whole: str, files: Sequence[Path]) -> str:
    """With line marks by which a compiler's messages name the user's file."""
    name = "source" if files[1:] else re.sub(r'["\\\n\r?]', "_", files[0].name)
    if ' "source"' in whole:
        whole = re.sub(r'(?m)^(#line \d+ )"source"$', lambda mark: f'{mark[1]}"{name}"', whole)
    return f'#line 1 "{name}"\n{whole}'


def split_arguments(code: str, start: int) -> list[str]:
    """The comma-separated parts inside the parenthesis that opens at `start`."""
    parts, depth, begin = [], 0, start + 1
    for mark in re.compile(r"[(),]").finditer(code, start):
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
        if depth == 0 or (depth == 1 and mark[0] == ","):
            parts.append(code[begin : mark.start()].strip())
            begin = mark.end()
        if depth == 0:
            break
    return parts


def macros_in(code: str) -> dict[str, str]:
    """The object-like macros that have one definition, and so a meaning without preprocessing."""
    bodies: dict[str, set[str]] = {}
    pattern = r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(\S.*)$"
    for name, body in re.findall(pattern, code.replace("\\\n", " ")):
        bodies.setdefault(name, set()).add(body.strip())
    return {name: found.pop() for name, found in bodies.items() if len(found) == 1}


def substitute(text: str, macros: dict[str, str]) -> str:
    for _ in range(8):
        text = re.sub(r"[A-Za-z_]\w*", lambda word: macros.get(word[0], word[0]), text[:10_000])
    return text


def required_size(
    code: str, kernel: str, params: Collection[str], defines: Mapping[str, object]
) -> list[str]:
    """The kernel's `reqd_work_group_size` as a spec's expressions; empty if it is not that plain."""
    given = {*params, *defines}
    macros = {name: body for name, body in macros_in(code).items() if name not in given}
    for found in re.finditer(rf"reqd_work_group_size\s*(?=\([^{{;]*\b{kernel}\s*\()", code):
        parts = [substitute(part, macros) for part in split_arguments(code, found.end())]
        parts = [re.sub(r"\b(\d+)[uUlL]+", r"\1", part).replace("/", "//") for part in parts]
        if all(words_in(part) <= given and "?" not in part for part in parts):
            return [substitute(part, {k: f"({v})" for k, v in defines.items()}) for part in parts]
    return []
