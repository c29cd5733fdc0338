"""A source as one text, with each header in its `#include`'s place.

That text is what gets hashed and built, so no driver cache can miss a changed header and a board
needs no files. Where the header depends on the config, all of its candidates go into an `#if`
chain. A header that is not found is left for the compiler to judge.
"""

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
MARK = "AUTOTUNE_DEFINITION_OF_"
_HASH = r"\s*(?:#|%:|\?\?=)\s*"
_DIRECTIVE = re.compile(rf"{_HASH}(include|include_next|import|define)\b(.*)")
_LITERAL = re.compile(rf'{_HASH}(include|include_next|import)\s*(["<][^">]+[">])')

_Choices = dict[str | int, int]
"""Which definition holds, by a macro's name, and which setting, by the number of its list."""


class Setting(NamedTuple):
    """What one value of a param, or the fixed options, tell the preprocessor."""

    test: str
    """Holds in an `#if` when the build has this setting."""
    macros: Mapping[str, Macro]
    folders: Sequence[Path] = ()
    forced: Sequence[str] = ()


class _Build:
    """The builds that agree on some choices, and the tests that single them out.

    At a choice that is still open it takes the first way, and adds the others to `pending`.
    """

    def __init__(
        self,
        chosen: _Choices,
        pending: list[_Choices],
        defined: Mapping[str, list[Macro]],
        settings: Sequence[Sequence[Setting]],
    ) -> None:
        self._chosen, self._pending = chosen, pending
        self._defined, self._settings = defined, settings
        self.tests: set[str] = set()
        self.lacks_macro = False

    def _choose(self, key: str | int, count: int) -> int:
        if key not in self._chosen:
            self._pending += [self._chosen | {key: way} for way in range(1, count)]
        return self._chosen.setdefault(key, 0)

    def settings(self, matters: Callable[[Setting], object]) -> Iterator[Setting]:
        for axis, settings in enumerate(self._settings):
            if any(map(matters, settings)):
                setting = settings[self._choose(axis, len(settings))]
                self.tests.add(setting.test)
                yield setting

    def macro(self, name: str) -> Macro | None:
        own = self._defined.get(name, [])
        if own and (number := self._choose(name, len(own) + 1)):
            self.tests.add(f"defined({name}) && {MARK}{name} == {number}")
            return own[number - 1]
        settings = self.settings(lambda setting: name in setting.macros)
        given = [setting.macros[name] for setting in settings if name in setting.macros]
        if own:
            self.tests.add(f"!defined({MARK}{name})" if given else f"!defined({name})")
            self.lacks_macro |= not given
        return given[-1] if given else None


class Inliner:
    """Looks beside the including file, in `search`, in the settings' folders and in `fallback`.

    Without settings it follows only the includes that spell out a file's name.
    """

    def __init__(
        self,
        search: Sequence[Path],
        where: str,
        settings: Sequence[Sequence[Setting]] = (),
        fallback: Sequence[Path] = (),
    ) -> None:
        self._search, self._where, self._budget = search, where, MAX_BYTES
        self._settings, self._fallback = settings, fallback
        self._defined: dict[str, list[Macro]] = {}
        self._marked: set[str] = set()
        self.used: dict[Path, None] = {}
        """The folders beyond `search` that had a header."""
        self.missing: dict[str, None] = {}
        """The names that some build does not find."""

    def inline_all(self, text: str, folder: Path, base: Path) -> str:
        """The text after the headers that settings force, which are looked for from `base`."""
        forced = "".join(
            f'#if {setting.test}\n#include "{name}"\n#endif\n'
            for settings in self._settings
            for setting in settings
            for name in setting.forced
        )
        start = self.inline(forced, base) + '#line 1 "source"\n' if forced else ""
        whole = start + self.inline(text, folder)
        if self._marked or not (marked := set(re.findall(rf"{MARK}(\w+)", whole))):
            return whole
        # Only now is it known which macros' definitions need a mark.
        self._marked, self._defined, self._budget = marked, {}, MAX_BYTES
        return self.inline_all(text, folder, base)

    def inline(
        self, text: str, folder: Path, name: str = "source", within: tuple[Path, ...] = ()
    ) -> str:
        self._budget -= len(text) + 1000
        if self._budget < 0:
            raise SpecError(f"{self._where}: with its headers it exceeds {MAX_BYTES >> 20} MiB")
        unspliced = text.replace("\\\n", "")
        if not (within or "include" in unspliced or "import" in unspliced):
            return text
        lines = text.split("\n")
        for first, last, found in self._directives(without_comments(text).split("\n")):
            if found[1] == "define":
                if mark := self._mark(found[2]):
                    lines[first] = f'{mark}\n#line {first + 1} "{name}"\n{lines[first]}'
            elif body := self._included(found, folder, within):
                # A comment that opens on this line must still open after it.
                tail = "/*" if lines[last].rfind("/*") > lines[last].rfind("*/") else ""
                lines[first:last] = [""] * (last - first)
                lines[last] = f'{body}\n#line {last + 1} "{name}"\n{tail}'
        return "\n".join(lines)

    def _directives(self, lines: list[str]) -> Iterator[tuple[int, int, re.Match[str]]]:
        """The first and last line of each that matters, and its parts."""
        for first, code in enumerate(lines):
            last = first
            while code.endswith("\\") and code.lstrip()[0] in "#%?" and last + 1 < len(lines):
                last += 1
                code = code[:-1] + lines[last]
            if found := (_DIRECTIVE if self._settings else _LITERAL).match(code):
                yield first, last, found

    def _mark(self, definition: str) -> str:
        """`#if` cannot compare texts, so a number tells which of a macro's definitions holds."""
        for name, macro in macros.definition(definition).items():
            if macro not in (known := self._defined.setdefault(name, [])):
                known.append(macro)
            if name in self._marked:
                return f"#undef {MARK}{name}\n#define {MARK}{name} {known.index(macro) + 1}"
        return ""

    def _included(self, found: re.Match[str], folder: Path, within: tuple[Path, ...]) -> str:
        """Lines to put in place of an `#include`."""
        after = within[-1] if within and found[1] == "include_next" else None
        tests, once = self._candidates(found[2].strip(), folder, after), found[1] == "import"
        if len(tests) <= 1:
            return "".join(self._body(header, within, once) for header in tests if header)
        branches = [
            f"if {' || '.join(sorted(builds))}\n{self._body(header, within, once)}\n#el"
            for header, builds in sorted(tests.items(), key=lambda pair: min(pair[1]))
            if header
        ]
        return f"#{''.join(branches)}se\n{found[0]}\n#endif"

    def _candidates(
        self, operand: str, folder: Path, after: Path | None
    ) -> dict[Path | None, list[str]]:
        """Each header that an include may mean, with a test for each way in which it does."""
        tests: dict[Path | None, list[str]] = {}
        pending: list[_Choices] = [{}]
        for chosen in pending:
            if len(pending) > _MAX_CANDIDATES:
                raise SpecError(
                    f"{self._where}: '#include {operand}' has more than {_MAX_CANDIDATES:,} "
                    "meanings; pick the header with #if"
                )
            build = _Build(chosen, pending, self._defined, self._settings)
            name = _file_name(operand, build)
            header = self._next(name, after) if after else self._find(name, folder, build)
            if header or not build.lacks_macro:
                self.missing |= {} if header else {name or operand: None}
                tests.setdefault(header, []).append(" && ".join(sorted(build.tests)))
        return tests

    def _find(self, name: str, folder: Path, build: _Build) -> Path | None:
        if header := _first(name, (folder, *self._search)):
            return header
        settings = build.settings(lambda setting: _first(name, setting.folders))
        for place in (*(f for setting in settings for f in setting.folders), *self._fallback):
            if header := _first(name, [place]):
                self.used[place.resolve()] = None
                return header
        return None

    def _next(self, name: str, after: Path) -> Path | None:
        """`#include_next` goes on from the folder in which its own header was found."""
        own = (at for at, f in enumerate(self._search, 1) if after in (f / name, f / after.name))
        return _first(name, self._search[next(own, 0) :])

    def _body(self, header: Path, within: tuple[Path, ...], once: bool) -> str:
        text = "" if header in within else _once(read_text(header, self._where), once)
        body = self.inline(text, header.parent, header.name, (*within, header))
        return f'#line 1 "{header.name}"\n{body}'


def _file_name(operand: str, build: _Build) -> str:
    text = operand if operand.startswith(('"', "<")) else macros.expand(operand, build.macro)
    # In `options`, the quotes of -DH="f.h" are lost, and -DH=\"f.h\" is read as -DH=/f.h/.
    found = re.match(r'["<]([^">]+)[">]|/(.*)/$', text)
    return (found[1] or found[2]) if found else text


def _first(name: str, folders: Sequence[Path]) -> Path | None:
    places = (folder / name for folder in folders)
    return next((path.resolve() for path in places if os.path.isfile(path)), None)


def _once(header: str, imported: bool) -> str:
    guard = "AUTOTUNE_ONCE_" + hashlib.sha256(header.encode()).hexdigest()[:12]
    body, count = re.subn(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+once\b", f"#define {guard}", header)
    if imported and not count:
        return f"#ifndef {guard}\n#define {guard}\n#line 1\n{body}\n#endif"
    return f"#ifndef {guard}\n#line 1\n{body}\n#endif" if count else header
