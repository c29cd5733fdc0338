"""What a config is checked against, as hashes. No code of the user's is run to get them."""

import ast
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from autotune import paths
from autotune.spec.expr import Expr
from autotune.spec.function import Function
from autotune.spec.model import Spec

Criteria = dict[str, str]
"""A hash for each of reference, inputs, tolerance and reads. One that is unknown is left out."""
_DEPTH = 8


def criteria_of(spec: Spec, reads: bool = True) -> Criteria:
    """A program may ship without its reference or its input files, which are then unknown."""
    found = {}
    with suppress(OSError):
        found["reference"] = digest([_function(f) for f in (spec.reference, spec.finish)])
    with suppress(OSError):
        # The example arrays of a spec made in Python may be new in each run of its program.
        data = [_function(spec.inputs if spec.path else None)]
        for arg in spec.args:
            data.append(
                [[part.canonical for part in parts if part] for parts in (arg.range, [arg.fill])]
            )
            data.append(arg.file and _file(arg.file))
        found["inputs"] = digest(data)
    found["tolerance"] = digest(sorted(spec.tolerance.items()))
    with suppress(OSError, ValueError):
        read = reads and json.loads(_reads_note(spec, found).read_bytes())
        found |= {"reads": digest(sorted(_file(Path(path)) for path in read))} if read else {}
    return found


def changes(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The parts that are known to differ."""
    return [part for part in then if now.get(part, then[part]) != then[part]]


def agree(then: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Whether a check made then still holds. What a reference reads shows only when it runs."""
    unseen = "reads" in then and "reads" not in now and "reference" in now
    return bool(then) and not changes(then, now) and not unseen


def note_reads(spec: Spec, files: Iterable[str]) -> None:
    """Keep, in the cache, the files that the spec's functions used and their text does not show."""
    targets = (f.target for f in (spec.reference, spec.inputs, spec.finish) if f)
    own = [target[0] for target in targets if not callable(target)]
    with suppress(OSError):
        shown = {module for path in own for module in _modules(path)}
        read = sorted({str(Path(file).resolve()) for file in files} - {*map(str, shown)})
        note = _reads_note(spec, criteria_of(spec))
        if read or note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(read))


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _reads_note(spec: Spec, criteria: Criteria) -> Path:
    return paths.user_cache() / "reads" / digest((str(spec.path), criteria.get("reference")))


def _function(function: Function | None) -> object:
    if function is None or callable(function.target):
        return function and _value(function.target, _DEPTH)
    path, name = function.target
    return name, sorted(map(_file, _modules(path)))


def _stamp(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size


def _file(path: Path) -> str:
    return _contents(path, _stamp(path))


@lru_cache(maxsize=256)
def _contents(path: Path, stamp: tuple[int, ...]) -> str:
    if path.suffix == ".py":  # git changes line ends from one system to the next
        return digest(path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines())
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _modules(path: Path) -> set[Path]:
    """A Python file, and those in its folder that it imports, directly or not."""
    found, waiting = set[Path](), [path.resolve()]
    while waiting:
        if (module := waiting.pop()) not in found:
            found.add(module)
            for level, name in _imports(module, _stamp(module)):
                waiting += _places(module.parents[level - 1] if level else path.parent, name)
    return found


@lru_cache(maxsize=256)
def _imports(path: Path, stamp: tuple[int, ...]) -> list[tuple[int, str]]:
    found = []
    with suppress(SyntaxError, ValueError):  # the error is told when the file is run
        for node in (nodes := list[ast.AST](ast.parse(path.read_bytes()).body)):
            nodes += (n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.expr))
            if isinstance(node, ast.Import):
                found += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level <= len(path.parents):
                found += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
    return found


def _places(folder: Path, name: str) -> Iterator[Path]:
    for part in filter(None, name.split(".")):
        files = folder / f"{part}.py", (folder := folder / part) / "__init__.py"
        yield from (file.resolve() for file in files if os.path.isfile(file))


def _value(value: Any, depth: int) -> object:
    """A function in memory, with the constants that it uses. Lists are mostly state, not code."""
    inner = partial(_value, depth=depth - 1)
    match value:
        case _ if not depth:
            return None
        case FunctionType():
            named = [value.__globals__.get(name) for name in value.__code__.co_names]
            parts = value.__code__, value.__defaults__, *(value.__closure__ or ()), *named
            return list(map(inner, parts))
        case CellType():
            with suppress(ValueError):  # an empty one
                return inner(value.cell_contents)
        case CodeType():
            return value.co_code, value.co_names, inner(value.co_consts)
        case partial():
            return inner((value.func, value.args, value.keywords))
        case tuple() | dict():
            return list(map(inner, value.values() if isinstance(value, dict) else value))
        case np.ndarray():
            return hashlib.sha256(value.tobytes()).hexdigest()
        case Path():
            return _file(value) if value.is_file() else None
        case Expr():
            return value.canonical
    return value if isinstance(value, int | float | complex | str | np.generic) else None
