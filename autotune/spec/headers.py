"""A source as one text, with each header in its `#include`'s place.

That text is what gets hashed and built, so no driver cache can miss a changed header and a board
needs no files. Where the header depends on the config, all of its candidates go into an `#if`
chain. A header that is not found is left for the compiler to judge.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autotune.errors import SpecError
from autotune.spec import macros
from autotune.spec.macros import Macro
from autotune.spec.source import MAX_BYTES, read_text, without_comments

_MAX_CANDIDATES = 20_000
_MARK = "AUTOTUNE_DEFINITION_OF_"
_LITERAL = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


class Setting(NamedTuple):
    """What one value of a param, or the fixed options, tell the preprocessor."""

    test: str
    """Holds in an `#if` when the build has this setting."""
    macros: Mapping[str, Macro]
    folders: Sequence[Path] = ()
    forced: Sequence[str] = ()


class Inliner:
    """Follows the includes that spell out a file beside the including one, or in `search`."""

    def __init__(self, search: Sequence[Path], where: str) -> None:
        self._search, self._where, self._budget = search, where, MAX_BYTES

    def inline(
        self, text: str, folder: Path, name: str = "source", within: tuple[Path, ...] = ()
    ) -> str:
        self._budget -= len(text) + 1000
        if self._budget < 0:
            raise SpecError(f"{self._where}: with its headers it exceeds {MAX_BYTES >> 20} MiB")
        if "#" not in text or ("include" not in text and not within):
            return text
        lines = text.split("\n")
        for first, last, code in self._directives(without_comments(text).split("\n")):
            if mark := self._mark(code):
                lines[first] = f'{mark}\n#line {first + 1} "{name}"\n{lines[first]}'
            elif body := self._included(code, folder, within):
                # A comment that opens on this line must still open after it.
                tail = "/*" if lines[last].rfind("/*") > lines[last].rfind("*/") else ""
                lines[first:last] = [""] * (last - first)
                lines[last] = f'{body}\n#line {last + 1} "{name}"\n{tail}'
        return "\n".join(lines)

    def _directives(self, lines: list[str]) -> Iterator[tuple[int, int, str]]:
        """The first and last line of each, and its code."""
        return ((at, at, line) for at, line in enumerate(lines) if "#" in line)

    def _mark(self, code: str) -> str:
        """Lines to put before a directive."""
        return ""

    def _included(self, code: str, folder: Path, within: tuple[Path, ...]) -> str:
        """Lines to put in place of a directive."""
        found = _LITERAL.match(code)
        header = found and _first(found[1], (folder, *self._search))
        return self._body(header, within) if header else ""

    def _body(self, header: Path, within: tuple[Path, ...]) -> str:
        text = "" if header in within else _once(read_text(header, self._where))
        body = self.inline(text, header.parent, header.name, (*within, header))
        return f'#line 1 "{header.name}"\n{body}'


class _Fork(Exception):
    """The header depends on a choice that is still open."""

    def __init__(self, key: str | int, count: int) -> None:
        self.choices = [{key: choice} for choice in range(count)]


class _Build:
    """The builds that agree on the choices made so far, and the tests that single them out."""

    def __init__(
        self,
        chosen: Mapping[str | int, int],
        defined: Mapping[str, list[Macro]],
        settings: Sequence[Sequence[Setting]],
    ) -> None:
        self._chosen, self._defined, self._settings = chosen, defined, settings
        self.tests: set[str] = set()
        self.lacks_macro = False

    def _choose(self, key: str | int, count: int) -> int:
        if key not in self._chosen:
            raise _Fork(key, count)
        return self._chosen[key]

    def _with(self, matters: Callable[[Setting], object]) -> Iterator[Setting]:
        for axis, settings in enumerate(self._settings):
            if any(map(matters, settings)):
                setting = settings[self._choose(axis, len(settings))]
                self.tests.add(setting.test)
                yield setting

    def macro(self, name: str) -> Macro | None:
        own = self._defined.get(name, [])
        if own and (number := self._choose(name, len(own) + 1)):
            self.tests.add(f"defined({name}) && {_MARK}{name} == {number}")
            return own[number - 1]
        given = [s.macros[name] for s in self._with(lambda s: name in s.macros) if name in s.macros]
        if own:
            self.tests.add(f"!defined({_MARK}{name})" if given else f"!defined({name})")
            self.lacks_macro |= not given
        return given[-1] if given else None

    def folders(self, name: str) -> list[Path]:
        settings = self._with(lambda setting: _first(name, setting.folders))
        return [folder for setting in settings for folder in setting.folders]


class _FullInliner(Inliner):
    """Also follows macros and the settings' folders, and looks in `fallback` last."""

    def __init__(
        self,
        search: Sequence[Path],
        fallback: Sequence[Path],
        settings: Sequence[Sequence[Setting]],
        where: str,
        marked: set[str],
    ) -> None:
        super().__init__(search, where)
        self._fallback, self._settings, self._marked = fallback, settings, marked
        self._defined: dict[str, list[Macro]] = {}
        self.used: dict[Path, None] = {}
        self.missing: dict[str, None] = {}

    def whole(self, text: str, folder: Path, base: Path) -> str:
        forced = [
            f'#if {setting.test}\n#include "{name}"\n#endif\n'
            for settings in self._settings
            for setting in settings
            for name in setting.forced
        ]
        start = self.inline("".join(forced), base) + '#line 1 "source"\n' if forced else ""
        return start + self.inline(text, folder)

    def _directives(self, lines: list[str]) -> Iterator[tuple[int, int, str]]:
        for first, last, code in super()._directives(lines):
            while code.endswith("\\") and last + 1 < len(lines):
                last += 1
                code = code[:-1] + lines[last]
            yield first, last, code

    def _mark(self, code: str) -> str:
        """`#if` cannot compare texts, so a number tells which of a macro's definitions holds."""
        found = re.match(r"\s*#\s*define\b(.*)", code)
        for name, macro in macros.definition(found[1] if found else "").items():
            if macro not in (known := self._defined.setdefault(name, [])):
                known.append(macro)
            if name in self._marked:
                return f"#undef {_MARK}{name}\n#define {_MARK}{name} {known.index(macro) + 1}"
        return ""

    def _included(self, code: str, folder: Path, within: tuple[Path, ...]) -> str:
        if not (found := re.match(r"\s*#\s*include\b(.*)", code)):
            return ""
        tests = self._candidates(found[1].strip(), folder)
        if len(tests) <= 1:
            return "".join(self._body(header, within) for header in tests if header)
        branches = [
            f"if {' || '.join(sorted(builds))}\n{self._body(header, within)}\n#el"
            for header, builds in sorted(tests.items(), key=lambda pair: min(pair[1]))
            if header
        ]
        return f"#{''.join(branches)}se\n{code}\n#endif"

    def _candidates(self, operand: str, folder: Path) -> dict[Path | None, list[str]]:
        """Each header that an include may mean, with a test for each way in which it does."""
        tests: dict[Path | None, list[str]] = {}
        pending: list[dict[str | int, int]] = [{}]
        for count, chosen in enumerate(pending):
            if count > _MAX_CANDIDATES:
                raise SpecError(
                    f"{self._where}: '#include {operand}' has more than {_MAX_CANDIDATES:,} "
                    "meanings; pick the header with #if"
                )
            build = _Build(chosen, self._defined, self._settings)
            try:
                header = self._find(name := _file_name(operand, build), folder, build)
            except _Fork as fork:
                pending += [chosen | choice for choice in fork.choices]
                continue
            if header or not build.lacks_macro:
                self.missing |= {} if header else {name or operand: None}
                tests.setdefault(header, []).append(" && ".join(sorted(build.tests)))
        return tests

    def _find(self, name: str, folder: Path, build: _Build) -> Path | None:
        if header := _first(name, (folder, *self._search)):
            return header
        for place in (*build.folders(name), *self._fallback):
            if header := _first(name, [place]):
                self.used[place.resolve()] = None
                return header
        return None


def inline_all(
    text: str,
    folder: Path,
    base: Path,
    search: Sequence[Path],
    settings: Sequence[Sequence[Setting]],
    where: str,
) -> tuple[str, list[Path], tuple[str, ...]]:
    """The text with every header that any build may read, the folders used, and the names not found."""

    def attempt(marked: set[str]) -> tuple[str, list[Path], tuple[str, ...]]:
        inliner = _FullInliner(search, (folder, base, Path()), settings, where, marked)
        return inliner.whole(text, folder, base), [*inliner.used], (*inliner.missing,)

    whole, used, missing = attempt(set())
    marked = set(re.findall(rf"{_MARK}(\w+)", whole))
    return attempt(marked) if marked else (whole, used, missing)


def _file_name(operand: str, build: _Build) -> str:
    text = operand if operand.startswith(('"', "<")) else macros.expand(operand, build.macro)
    # In `options`, the quotes of -DH="f.h" are lost, and -DH=\"f.h\" is read as -DH=/f.h/.
    found = re.match(r'["<]([^">]+)[">]|/(.*)/$', text)
    return (found[1] or found[2]) if found else text


def _first(name: str, folders: Sequence[Path]) -> Path | None:
    places = (folder / name for folder in folders)
    return next((path.resolve() for path in places if os.path.isfile(path)), None)


def _once(header: str) -> str:
    guard = "AUTOTUNE_ONCE_" + hashlib.sha256(header.encode()).hexdigest()[:12]
    body, count = re.subn(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once\b", f"#define {guard}", header)
    return f"#ifndef {guard}\n#line 1\n{body}\n#endif" if count else header
