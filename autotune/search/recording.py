"""Recordings: a CSV file, gzipped or not, with one measured config in each row."""

from __future__ import annotations

import csv
import gzip
import io
import math
import re
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from autotune.db.store import write_atomically
from autotune.errors import SpecError
from autotune.model.failure import Status
from autotune.model.trial import Trial, Value
from autotune.spec.rows import Rows
from autotune.spec.space import Space

MAX_BYTES = 512 << 20
"""The most text that a recording may unpack to: some ten million rows."""
_MAX_VALUES = 1 << 16
_MEASURES = ("time_ms", "compile_ms", "bench_ms")
_NULL = "NULL"
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_REAL = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(([.,'\s])[0-9]{3})+([.,][0-9]+)?")
_SEPARATOR = re.compile(r"""([,;\t|])[ "']*time_ms\b|\btime_ms[ "]*([,;\t|])""")


@dataclass(frozen=True, eq=False)
class Recording:
    space: Space
    measures: NDArray[np.float64]
    """`time_ms`, `compile_ms` and `bench_ms` for each row of the space; a failure's time is NaN."""


def _value(cell: str, mark: str = ".") -> Value:
    """`mark` is the file's decimal mark. Raises ValueError for a number that reads two ways."""
    if cell.startswith("'"):
        return cell[1:]
    cell = cell.strip()
    if cell in ("", _NULL):
        return None
    if _INTEGER.fullmatch(cell):
        return int(cell)
    if _GROUPED.fullmatch(cell) and not cell.lstrip("+-").replace(mark, "", 1).isdigit():
        raise ValueError("write it without thousands separators, and with one kind of decimal mark")
    number = cell.replace(mark, ".")
    real = _REAL.fullmatch(number) and "," not in number and math.isfinite(float(number))
    return float(number) if real else cell


def _cell(value: Value) -> str:
    """A leading apostrophe keeps a word from being run as a formula or read as something else."""
    if not isinstance(value, str):
        return _NULL if value is None else repr(value)
    numeric = _REAL.fullmatch(value.strip()) or _GROUPED.fullmatch(value.strip())
    plain = not numeric and not value.startswith(tuple("=+-@")) and _value(value) == value
    return value if plain else f"'{value}"


def write_recording(path: str | Path, trials: Sequence[Trial]) -> None:
    """Write trials of one size. A name that ends in `.gz` is gzipped."""
    names = list(dict.fromkeys(name for trial in trials for name in trial.config))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*map(_cell, names), *_MEASURES])
    for trial in trials:
        time_ms = trial.time_ms if trial.status == Status.CORRECT else None
        costs = round(trial.compile_ms, 3), round(trial.bench_ms, 3)
        writer.writerow([*(_cell(trial.config.get(name)) for name in names), time_ms, *costs])
    data = text.getvalue().encode()
    data = gzip.compress(data, mtime=0) if str(path).endswith(".gz") else data
    try:
        write_atomically(Path(path), data)
    except OSError as error:
        raise SpecError(f"{path}: cannot write: {error.strerror}; choose another path") from None


def _unpacked(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            data = (gzip.GzipFile(fileobj=file) if packed else file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError(f"{path}: cannot read: {reason}; give a .csv or .csv.gz file") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path}: holds more than {MAX_BYTES >> 20} MB of text; record fewer rows")
    return data


def _dialect(text: str) -> tuple[str, str]:
    """The separator, which is whatever stands next to `time_ms`, and the decimal mark."""
    found = _SEPARATOR.search(text)
    separator = found[1] or found[2] if found else ","
    # 1,024 shows nothing about the mark, where 0,125 and 1,5 do.
    for mark in ",." if separator != "," else "":
        number = rf"(?![1-9]\d{{0,2}}[{mark}]\d{{3}}\b)\d+[{mark}]\d+([eE][+-]?\d+)?"
        if re.search(rf'(?m)(^|[{separator}])[ "+-]*{number}[ "]*($|[{separator}\r])', text):
            return separator, mark
    return separator, "," if separator == ";" and "." not in text else "."


def read_recording(path: str | Path) -> Recording:
    data = _unpacked(Path(path))
    try:
        separator, mark = _dialect(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}: line {line}: is not UTF-8 text; save it as UTF-8 CSV") from None
    stream = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    lines = (cells for cells in reader if "".join(cells).strip())
    try:
        return _recording(_header(lines), lines, mark)
    except (ValueError, csv.Error) as error:
        mend = "; check its quotes" * isinstance(error, csv.Error)
        raise SpecError(f"{path}: line {reader.line_num or 1}: {error}{mend}") from None


def _header(lines: Iterator[list[str]]) -> list[str]:
    """The columns' names. A lone cell above them is a title, or Excel's `sep=` line."""
    cells = next((cells for cells in lines if "".join(cells[1:]) or "time_ms" in cells[0]), [])
    names = [cell.strip().removeprefix("'") for cell in cells]
    if "time_ms" not in names:
        raise ValueError("no time_ms column; start with a line like VW,time_ms or VW;time_ms")
    if "" in names or len(set(names)) < len(names):
        raise ValueError("a column's name is empty or repeated; name or delete it")
    if set(names) <= set(_MEASURES):
        raise ValueError("no param columns; add one for each param")
    return names


def _measure(cell: str, mark: str) -> float:
    """Milliseconds, or NaN for an empty cell."""
    if len(cell) < 30 and cell.replace(mark, "", 1).isdecimal():  # as nearly all are
        return float(cell.replace(mark, "."))
    if not cell.strip():
        return math.nan
    value = _value(cell, mark)
    if not isinstance(value, int | float) or value < 0:
        raise ValueError(f"write milliseconds, such as 0{mark}25, or nothing for a failed config")
    return value


def _recording(header: list[str], lines: Iterator[list[str]], mark: str) -> Recording:
    seen: dict[str, dict[Value, int]] = {name: {} for name in header if name not in _MEASURES}
    numbers, parsed = array("d"), cache(partial(_value, mark=mark))
    for cells in lines:
        if len(cells) != len(header):
            raise ValueError(f"has {len(cells)} cells; give it {len(header)}, as the header has")
        try:
            for name, cell in zip(header, cells, strict=True):
                if (known := seen.get(name)) is None:
                    numbers.append(_measure(cell, mark))
                else:
                    numbers.append(known.setdefault(parsed(cell), len(known)))
                    if len(known) > _MAX_VALUES:
                        raise ValueError(f"a param has at most {_MAX_VALUES} values; remove it")
        except ValueError as mend:
            raise ValueError(f"{name} is {cell[:40]!r}; {mend}") from None
    if not numbers:
        raise ValueError("no configs follow the header; add a row for each")
    columns = dict(zip(header, np.asarray(numbers).reshape(-1, len(header)).T, strict=True))
    values, indices = zip(*(_ranked(seen[name], columns[name]) for name in seen), strict=True)
    rows = np.column_stack(indices)
    table = np.column_stack([columns.get(name, np.zeros(len(rows))) for name in _MEASURES])
    table[:, 1:] = np.nan_to_num(table[:, 1:])
    # A config that was measured twice keeps its best time.
    order = np.lexsort([table[:, 0], *rows.T])
    order = order[np.r_[True, (rows[order[1:]] != rows[order[:-1]]).any(axis=1)]]
    return Recording(Space(tuple(seen), values, rows[order], tuple(seen)), table[order])


def _ranked(seen: dict[Value, int], codes: NDArray[np.float64]) -> tuple[tuple[Value, ...], Rows]:
    """A column's values, sorted so that row order leaves no trace, and each cell's index."""
    values = sorted(seen, key=lambda v: (v is not None, isinstance(v, str), v))
    return tuple(values), np.argsort([seen[v] for v in values]).astype(np.uint16)[codes.astype(int)]
