"""The names that can change a declaration, whichever branches the preprocessor takes.

Clang parses one build. So it only says where each declaration and skipped stretch is, and the words
in them are followed here, with those of every definition and every enclosing test.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from autotune.spec.source import DIRECTIVE, blanked, words_in

_PASTES = "##"
Stretch = tuple[int, int]


class Reach:
    def __init__(self) -> None:
        self._needs: defaultdict[str, set[str]] = defaultdict(set)
        self._always: set[str] = set()
        self.tested: set[str] = set()

    def add(
        self, text: str, declared: Sequence[tuple[Stretch, list[str]]], skipped: Sequence[Stretch]
    ) -> None:
        """One file, with a character for each byte."""
        code = blanked(text)
        starts, chains = self._directives(code)

        def enclosing(offset: int) -> list[set[str]]:
            return chains[bisect.bisect_right(starts, offset) - 1]

        bare = re.sub(DIRECTIVE, lambda found: " " * len(found[0]), code)
        spans = sorted(span for span, _ in declared)
        loose: list[tuple[int, set[str]]] = []
        for start, end in skipped:
            at = bisect.bisect_right(spans, (start, len(code)))
            if (at and spans[at - 1][1] > end) or not bare[start:end].strip():
                continue
            words = words_in(code[start:end]).union(*enclosing(start))
            for name in _declared_in(bare[start:end]):
                self._needs[name] |= words
            if not bare[start:end].rstrip().endswith((";", "}")):
                loose.append((start, words))  # an attribute, or a macro that declares something
        ends = sorted(end for _, end in spans)
        for (start, end), names in declared:
            # A macro before it may expand to nothing in this build, and to an attribute in another.
            previous = ends[at - 1] if (at := bisect.bisect_right(ends, start)) else 0
            lead = re.split(r"[;}]", bare[previous:start])[-1]
            words = words_in(f"{lead} {code[start:end]}").union(*enclosing(start), *enclosing(end))
            words.update(*(some for offset, some in loose if previous <= offset < start))
            for name in names:
                self._needs[name] |= words

    def _directives(self, code: str) -> tuple[list[int], list[list[set[str]]]]:
        """From each offset on, the words of the `#if` chains around it."""
        starts, chains, later = [0], [list[set[str]]()], []
        for found in re.finditer(DIRECTIVE, code):
            verb, words, around = found[1], words_in(found[2]) - {"defined"}, chains[-1]
            if verb.startswith(("if", "elif")):
                self.tested |= words
                around = [*around, set()] if verb.startswith("if") or not around else around
                around[-1] |= words
            elif verb == "endif":
                around = around[:-1]
            elif verb in ("define", "undef") and (
                name := re.match(r"\s*(\w+)(\(.*?\))?", found[2])
            ):
                words = words - words_in(name[2] or "") | ({_PASTES} if "##" in found[2] else set())
                later.append((self._needs[name[1]], words, around))
            elif verb == "include" or (verb == "pragma" and "OPENCL" in words):
                later.append((self._always, words, around))
            starts.append(found.end())
            chains.append(around)
        for needs, words, around in later:
            needs.update(words, *around)
        return starts, chains

    def of(self, name: str, given: Iterable[str] = ()) -> frozenset[str]:
        """`given` are the macros of the options, whose names may be pasted together too."""
        found: set[str] = set()
        pending, known = {name, *self._always}, {*self._needs, *given}
        while pending:
            found |= pending
            pending = {word for some in pending for word in self._needs.get(some, ())} - found
            if not pending and _PASTES in found:
                pending = {other for other in known - found if _may_be_pasted(other, found)}
        return frozenset(found - {_PASTES})

    def define(self, name: str, body: str) -> None:
        self._needs[name] |= words_in(body) | ({_PASTES} if "##" in body else set())


def _may_be_pasted(name: str, words: set[str]) -> bool:
    starts = (end for end in range(1, len(name)) if end > 1 or not name[1].isalpha())
    return any(name[:end] in words for end in starts)


def _declared_in(code: str) -> set[str]:
    """What code that no compiler has read may declare. An enum's members are inside its braces."""
    names, depth = words_in(" ".join(re.findall(r"\benum\b[^;(]*\}", code))), 0
    for word, mark in re.findall(r"(?:\b(\w+)\s*)?([(){};=\[,])", code):
        if depth <= 0 and word and word != "__attribute__":
            names.add(word)
        depth += (mark in "({") - (mark in ")}")
    return names
