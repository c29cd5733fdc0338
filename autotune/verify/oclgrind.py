"""Finding Oclgrind, and reading its reports."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from autotune.backend.origins import LINE_MARK, origin
from autotune.spec.source import without_comments

_TITLE = re.compile(r"(?m)^(\S.*(?:data race|divergence).*|Invalid (?:read|write).*)$")
_ACCESS = re.compile(r"(?m)^\t +(\S.*)\n\t(?:At line (\d+)(?: \(column (\d+)\))?|Debugging)")


def driver() -> Path | None:
    """What to name to the ICD loader, so that it loads Oclgrind and no other driver."""
    places = sorted(Path("/etc/OpenCL/vendors").glob("*oclgrind*.icd"))
    if (pyopencl := find_spec("pyopencl")) and pyopencl.origin:
        places.insert(0, Path(pyopencl.origin).with_name(".libs") / "oclgrind.icd")
    if program := shutil.which("oclgrind"):
        places += sorted(Path(program).resolve().parents[1].glob("lib*/**/liboclgrind-rt-icd.so"))
    return next((place for place in places if place.is_file()), None)


class Report(NamedTuple):
    what: str
    line: str
    stray: bool
    """An access outside a buffer, rather than a race or a barrier that not all work items meet."""
    local: bool
    in_first_group: bool


def plain_source(source: str) -> str:
    """With no line marks, so that each report names a place in this very text."""
    return LINE_MARK.sub("", source)


def faults(log: str, source: str) -> Iterator[Report]:
    """What the log reports, but for races that are the way to use an atomic."""
    parts, lines = _TITLE.split(log), source.split("\n")
    code = without_comments(plain_source(source)).split("\n")
    harmless: dict[object, bool] = {}
    for title, body in zip(parts[1::2], parts[2::2], strict=True):
        accesses = [(text, int(at or 0), int(col or 1)) for text, at, col in _ACCESS.findall(body)]
        if "data race" in title and len(accesses) < 2 and body is parts[-1]:
            break  # it was stopped within this report
        if (key := (title[:4], *accesses)) not in harmless:
            harmless[key] = "data race" in title and _feeds_an_atomic(accesses, code)
        if not harmless[key]:
            yield Report(
                re.sub(r" address \w+", "", title).strip(),
                _origin(lines, next((at for _, at, _ in accesses if at), 0)),
                title.startswith("Invalid"),
                "local memory" in title,
                set(re.findall(r"Group\((.*?)\)", body)) == {"0,0,0"},
            )


def _feeds_an_atomic(accesses: list[tuple[str, int, int]], code: list[str]) -> bool:
    """A plain read may race with a compare-and-swap that follows it, which then tries again."""
    loads = [access for access in accesses if re.search(r"= load\b", access[0])]
    atomics = [
        a for a in accesses if re.search(r"atom.*(cmpxchg|compare_exchange|_max|_min)", a[0])
    ]
    if len(loads) != 1 or len(atomics) != 1:
        return False
    (_, *read), (call, *swap) = loads[0], atomics[0]
    retries = "cmpxchg" in call or "compare_exchange" in call
    if not (read[0] and swap[0]):
        return retries
    (line, column), (last, end) = sorted((read, swap))
    text = "\n".join([*code[: last - 1], code[last - 1][: end - 1]])
    start = sum(len(each) + 1 for each in code[: line - 1]) + column - 1
    if read > swap or not retries:  # it reads again in the loop's body, or only to spare the atomic
        return ";" not in text[start:]
    depth = text[:start].count("{") - text[:start].count("}")
    return all((depth := depth + {"{": 1, "}": -1}.get(mark, 0)) for mark in text[start:])


def _origin(lines: list[str], line: int) -> str:
    """The line as the user's files number it."""
    name, number = origin(lines, line)
    main = (mark := LINE_MARK.match(lines[0])) and mark[2]
    header = f" of {name}" * (name not in ("", "source", main))
    return f", line {number}{header}" if line else ""
