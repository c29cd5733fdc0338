"""A source read under guesses for the macros that it needs, and the params that it may have."""

import bisect
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autotune.errors import SpecError, suggest
from autotune.spec import dtypes
from autotune.spec.frontend.facts import Facts, Kernel, Question, dtype_of, entry_point
from autotune.spec.frontend.parse import OF_THE_DEVICE, parse
from autotune.spec.model import LOCALS
from autotune.spec.overrides import directives, without_definitions
from autotune.spec.source import DIRECTIVE, blanked, words_in

_MAX_GUESSES, _MAX_PARAMS = 60, 24
_PROBE = "AUTOTUNE0"
GROUP_MACRO = re.compile(
    r"(?i)(block|wg|work_?group|group|local)_?(size|dim)?_?([xyz012])?|wgs\d?|bs|l?ws|lsize\d?"
)
_TILE = re.compile(
    r"(?i)\w*(tile|block|blk|unroll|wpt|wgs|vec(tor)?_?(size|width|[ab]$)|per_?(wi|thread|item|work)|"
    r"chunk|stride_size|group_size|local_size|n_dst|n_simdgroup|_dim[xy]?$)\w*|"
    r"(?-i:[BTW][MNK]|TS[MNK]?|[MNK]0|VW\w?|WG\w*|[MNK]W[GI]\w?|[MN]DIM\w+|ITEMS)"
)
_ZERO = re.compile(r"(?i)\w*(leftover|partial|offset|pad|remainder|anchor)\w*")
_ONE = re.compile(r"(?i)\w*cn|\w*(stride|dilation|batch|channels|multiplier|scale|bytes)\w*")
_EXTENT = re.compile(r"(?i)[mnk]|(\w+_)?(width|height|depth|rows|cols)")
_TYPE = re.compile(r"\w*(TYPE|[tT]ype)\w*|\w*[a-z_]T\d?|[A-Z]?T\d?|real")
_NUMBER = re.compile(r"\(?([1-9]\d*|0)([uUlL]*)\)?")
_GATE = r"(?<![!\w])defined[\s(]*(\w+)|^ifdef\s+(\w+)|^(?:el)?if\s+(\w+)$"


class Reading(NamedTuple):
    kernel: Kernel
    facts: Facts
    values: dict[str, str]
    """The macros that it was read with."""
    guessed: tuple[str, ...]


def _opening(tests: Iterable[str]) -> dict[str, str]:
    """The names to define so that these tests hold, each with the value that they want, if any."""
    text = [test.partition("||")[0] for test in tests]
    names = ("".join(groups) for test in text for groups in re.findall(_GATE, test))
    wanted = re.findall(r"\b([A-Za-z]\w*)\s*==\s*(\d+)\b", " ".join(text))
    return dict.fromkeys(filter(str.isidentifier, names), "") | dict(wanted)


def _free_words(code: str) -> set[str]:
    """Those that an option could define: no macro's parameter, and nothing that is assigned to."""
    words = words_in(re.sub(DIRECTIVE, "", code))
    for line in directives(code):
        own = re.match(r"\s*\w+\((.*?)\)", line.found[2]) if line.verb == "define" else None
        words |= words_in(line.found[2]) - words_in(own[1] if own else "")
    return words - {*re.findall(r"(\w+)\s*=(?!=)", code)}


def _oddness(facts: Facts) -> tuple[int, bool]:
    """Least for single precision, which every device has."""
    macros, types = " ".join(facts.defined.values()), str(facts.types)
    others = re.findall(r"\b(double|half)", macros) + re.findall("float(64|16)", types)
    return len(others), "float" not in macros + types


def suffix_of(name: str, facts: Facts) -> str:
    """Of the integer that the source defines a macro as, such as the u of 4u."""
    number = _NUMBER.fullmatch(facts.defined.get(name, ""))
    return number[2] if number else ""


class Reader:
    def __init__(self, source: str, where: str) -> None:
        self.source, self.code, self._where = source, blanked(source), where
        self._words = _free_words(self.code)
        self._valued = words_in(re.sub(r"(ifn?def\s+|defined\W*)\w+", "", self.code))
        """The names that are more than tested for being defined."""
        self._lines = list(directives(self.code))
        self._defined = {*re.findall(r"#\s*define\s+(\w+)", self.code)}

    def facts(self, values: Mapping[str, str], kernel: str | None = None) -> Facts:
        plain = {name for name in values if name in self._defined}
        options = shlex.join(f"-D{name}={value}" for name, value in values.items())
        source = without_definitions(self.source, plain) if plain else self.source
        return parse(Question(source, options, (kernel or "",)))

    def read(self, given: Mapping[str, str], wanted: str | None) -> Reading:
        values = dict.fromkeys(self._words & {*LOCALS} - self._defined, "8") | dict(given)
        facts, hidden = self.facts(values), self.gates()
        if not wanted and not facts.kernels and len(hidden) == 1:
            wanted = next(iter(hidden))
        gated = hidden.get(wanted or "", hidden.get(""))  # a macro may make the kernel's name
        if gated is not None and wanted not in facts.kernels and (wanted or not facts.kernels):
            gates = [name for name in gated if name not in {*values, *facts.defined}]
            values |= {name: gated[name] or self._guesses(name, "value")[0] for name in gates}
            for name in gates:
                values[name] = (*self._selections(name, values), values[name])[0]
            facts = self.facts(values)
        elif hidden and wanted not in facts.kernels and (wanted or len(facts.kernels) != 1):
            mend = suggest(wanted or "", filter(None, {**facts.kernels, **hidden}))
            raise SpecError(f"{self._where}: say which kernel to tune with --kernel; {mend}")
        for _ in range(_MAX_GUESSES):
            if branch := self._declaring(facts, values):
                facts = self.facts(values := values | branch)
                continue
            if not (needed := next(self._needed(facts, values), None)):
                break
            name, tries = needed[0], []
            for guess in (*self._selections(name, values), *self._guesses(*needed)):
                tries.append((self.facts(values | {name: guess}), guess))
                if not tries[-1][0].errors:
                    break
            facts, values[name] = min(tries, key=lambda pair: self._badness(pair[0]))
        if facts.errors and (switch := self._mending(facts, values)):
            facts = self.facts(values := values | switch)
        if facts.errors:  # one error makes more, in which variables look like missing macros
            values = {n: v for n, v in values.items() if n in given or not n.islower()}
        name = entry_point(facts, wanted, self._where).name
        guessed = tuple(name for name in values if name not in given and name not in LOCALS)
        facts = self.facts(values, name)
        return Reading(facts.kernels[name], facts, values, guessed)

    def _tests_at(self, offset: int) -> list[str]:
        """Those of the branches that this place is in."""
        at = bisect.bisect_left(self._lines, offset, key=lambda line: line.found.end())
        return [chain[-1] for chain in self._lines[at - 1].tests] if at else []

    def _declaring(self, facts: Facts, values: Mapping[str, str]) -> dict[str, str]:
        """The macros that open a branch in which a missing name is declared."""
        for name in facts.undefined:
            sites = rf"#\s*define\s+{name}\b|\btypedef\b[^;#]*\b{name}\s*;"
            tries = []
            for site in re.finditer(sites, self.code):
                opening = _opening(self._tests_at(site.start() + 1))
                branch = {
                    n: v or "1" for n, v in opening.items() if self._is_unset(n, facts, values)
                }
                tries += [branch] * (bool(branch) and branch not in tries)
            read = [(self.facts({**values, **branch}), branch) for branch in tries[:_MAX_PARAMS]]
            if found := [pair for pair in read if name not in pair[0].undefined]:
                return min(found, key=lambda pair: (self._badness(pair[0]), _oddness(pair[0])))[1]
        return {}

    def _mending(self, facts: Facts, values: Mapping[str, str]) -> dict[str, str]:
        """One tested name with which it compiles."""
        names = [name for name in sorted(facts.tested) if self._is_unset(name, facts, values)]
        tries = [{name: value} for name in names for value in self._cases(name) or ["1"]]
        read = [(self.facts({**values, **switch}), switch) for switch in tries[:_MAX_PARAMS]]
        found = [p for p in read if not p[0].errors and p[0].kernels.keys() >= facts.kernels.keys()]
        return min(found, key=lambda pair: _oddness(pair[0]))[1] if found else {}

    def _is_unset(self, name: str, facts: Facts, values: Mapping[str, str]) -> bool:
        return not (name in values or name in facts.defined or OF_THE_DEVICE.fullmatch(name))

    def _badness(self, facts: Facts) -> int:
        """A guess may bring out the names that are missing behind it, which is no fault of its own."""
        return sum(
            not re.search("undeclared identifier|unknown type", e) for e in facts.errors
        ) + sum(name not in self._words for name in facts.undefined)

    def gates(self) -> dict[str, dict[str, str]]:
        """For each kernel that the text names, in any branch, what must be defined to reach it."""
        found: dict[str, dict[str, str]] = {}
        named = r"\b(?:__)?kernel\b[^;{}]{0,400}?\bvoid\s+(\w+)\s*\(([^()]*\)\s*\()?"
        for kernel in re.finditer(named, self.code):
            found.setdefault(
                "" if kernel[2] else kernel[1], _opening(self._tests_at(kernel.start(1)))
            )
        return found

    def _needed(self, facts: Facts, values: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Each macro that lacks a value, and its use. An unknown name may be pasted from one."""
        for line in (line for line in self._lines if line.verb == "error" and line.tests):
            if any(error.endswith(line.found[2].strip()) for error in facts.errors):
                # It wants what it tests for, or else one of the branches before it.
                tests = re.sub(r"!\s*|(?<=^if)n", "", line.tests[-1][0])
                yield from ((n, "value") for n in [*_opening([tests])][:1] if n not in values)
        for name, use in facts.undefined.items():
            pasted = name not in self._words or name in self._defined
            ends = (w for w in self._words if name.startswith(w) or name.endswith(w))
            parts = (
                [w for w in ends if w[1:] and w.isupper() and w[-1] != "_"] if pasted else [name]
            )
            parts = [w for w in parts if w not in values and w not in facts.defined]
            parts = [w for w in parts if not pasted or w not in self._defined]
            if parts and not (use == "function" and not re.search("(?i)conv", name)):
                yield max(parts, key=len), "value" if pasted else use

    def _selections(self, name: str, values: Mapping[str, str]) -> list[str]:
        """If its value is pasted into a name, a word for which the source defines that name."""
        if "##" not in self.code or is_tile(name) or is_fixed(name) or name not in self._valued:
            return []
        pasted = [n for n in self.facts({**values, name: _PROBE}).undefined if _PROBE in n]
        forms = [
            n.replace(_PROBE, r"([A-Za-z]\w*)")
            for n in pasted
            if re.search("[A-Za-z]", n.replace(_PROBE, ""))
        ]
        known = [line.name for line in self._lines if line.verb == "define"]
        words = [[found[1] for k in known if (found := re.fullmatch(form, k))] for form in forms]
        shared = [word for word in next(iter(words), []) if all(word in some for some in words)]
        return sorted(shared, key=lambda word: word.lower() not in ("identity", "buffer"))[:1]

    def _cases(self, name: str) -> list[str]:
        """The numbers that an `#if` tests it for."""
        tests = " ".join(re.findall(rf"#\s*(?:el)?if.*\b{name}\b.*", self.code))
        return sorted({*re.findall(rf"\b{name}\s*[=!]=\s*(\d+)", tests)}, key=int)

    def _guesses(self, name: str, use: str) -> list[str]:
        if name not in self._valued:
            return ["1"]
        if name.lower() in ("scn", "dcn"):  # the channels of a colour image
            return ["4", "3"]
        if (cases := self._cases(name))[1:] and not _ZERO.fullmatch(name):
            return sorted(cases, key=lambda case: case != ("1" if name.endswith("cn") else "4"))
        if re.match(r"(?i)convert|\w*_convert", name):
            return ["", "convert_float"]
        if use == "type" or _TYPE.fullmatch(name):
            return ["float", "f", "int"]
        if _ZERO.fullmatch(name):
            return ["0", "1"]
        if GROUP_MACRO.fullmatch(name) or _EXTENT.fullmatch(name) or re.match("(?i)tile", name):
            return ["16", "1"]
        return ["4", "1"] if re.match(r"VEC\w*SIZE|[NK]0$", name) else ["1", "4", "float"]

    def params(self, reading: Reading) -> dict[str, dict[str, Kernel]]:
        """For each macro that can be one, the kernel at each of its values that compiles."""
        kernel, found = reading.kernel, {}
        for name, first, others in list(self._candidates(reading))[:_MAX_PARAMS]:
            builds = {first: kernel}
            for value in (value for value in others if value != first):
                facts = self.facts(
                    reading.values | {name: value + suffix_of(name, reading.facts)}, kernel.name
                )
                other = facts.kernels.get(kernel.name)
                if (
                    other
                    and len(facts.errors) <= len(reading.facts.errors)
                    and _alike(other, kernel)
                ):
                    builds[value] = other
            changes = any(other.code != kernel.code for other in builds.values())
            if changes or (reading.facts.errors and len(builds) > 1):
                found[name] = builds
        return found

    def _candidates(self, reading: Reading) -> Iterator[tuple[str, str, Sequence[str]]]:
        kernel, facts, values, guessed = reading
        lines = [line for line in self._lines if line.verb == "define"]
        defaults = [line.name for line in lines if line.is_a_default]
        matches = {n: _NUMBER.fullmatch(v) for n, v in (facts.defined | values).items()}
        # An option can keep a number's suffix, but only a default gives way to an option.
        numbers = {
            n: m[1]
            for n, m in matches.items()
            if m and (not m[2] or (n in defaults and n not in values))
        }
        loose = [n for n in guessed if n in numbers and not is_fixed(n) and not is_tile(n)]
        tested = sorted(facts.tested - numbers.keys() - self._defined - values.keys())
        for name in dict.fromkeys([*defaults, *numbers, *tested]):
            if (
                name not in kernel.macros & self._valued
                or name in LOCALS
                or OF_THE_DEVICE.fullmatch(name)
            ):
                continue
            cases = self._cases(name)
            first = numbers.get(name, "0")
            if name in tested:
                if name.isupper() and len(tested) < 8:
                    yield name, first, cases or ["1"]
            elif name not in numbers:
                continue
            elif is_tile(name) and 0 < int(first) <= 1024:
                yield name, first, _around(name, int(first))
            elif name in defaults or (name in loose and len(loose) <= 4):
                switch = first in "01" and (name in facts.tested or first == "0")
                wide = cases if cases[1:] else _around(name, int(first))
                yield name, first, ["0", "1"] if switch and not cases[1:] else wide


def is_tile(name: str) -> bool:
    return bool(_TILE.fullmatch(name) or GROUP_MACRO.fullmatch(name)) and not _ZERO.fullmatch(name)


def is_extent(name: str) -> bool:
    return bool(_EXTENT.fullmatch(name))


def is_fixed(name: str) -> bool:
    """Whether it reads like a part of the problem, which no config may change."""
    return bool(_ZERO.fullmatch(name) or _ONE.fullmatch(name)) or is_extent(name)


def _around(name: str, value: int) -> list[str]:
    if GROUP_MACRO.fullmatch(name):
        return ["4", "8", "16", "32", "64", "128", "256"]
    near = [1, 2, 4, 8] if value <= 4 else [value // 4, value // 2, value * 2]
    return [str(number) for number in near]


def _alike(one: Kernel, other: Kernel) -> bool:
    """Whether the same arguments and kind of launch serve both. The lanes of a pointer may differ."""

    def signature(kernel: Kernel) -> object:
        types = (
            str(p.layout and (dtype_of(p.layout).base if p.space else p.layout))
            for p in kernel.parameters
        )
        return [
            *zip((p.kind for p in kernel.parameters), types, strict=True)
        ], not kernel.required_size

    return signature(one) == signature(other)


def element_of(name: str, facts: Facts) -> tuple[str, int] | None:
    """The numpy name and lanes of a type as clang prints it."""
    if (layout := facts.types.get(name)) is None:
        return dtypes.parse_c(name)
    dtype = dtype_of(layout)
    return None if dtype.base.names else (dtype.base.name, (*dtype.shape, 1)[0])
