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
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from autotune.db.store import write_atomically
from autotune.errors import SpecError
from autotune.search.ledger import Ledger
from autotune.spec.space import Space
from autotune.trial import Config, Trial, Value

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
    """`time_ms`, `compile_ms` and `bench_ms` for each row of the space; NaN where empty."""

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self.space)

    def trial(self, config: Config) -> Trial:
        """What became of a config. One with no row breaks a constraint."""
        row = self._ledger.row(config)
        if row is None or not self._ledger.valid(row[None])[0]:
            return Trial(config, "constraints")
        time_ms, *costs = self.measures[self._ledger.find(row[None])[0]].tolist()
        compile_ms, bench_ms = (0.0 if math.isnan(cost) else cost for cost in costs)
        if math.isnan(time_ms):
            return Trial(config, "runtime", compile_ms=compile_ms, bench_ms=bench_ms)
        return Trial(config, "correct", time_ms, compile_ms=compile_ms, bench_ms=bench_ms)

    @cached_property
    def best_ms(self) -> float:
        """The optimum; infinite if every config failed."""
        return float(np.fmin.reduce(self.measures[:, 0], initial=math.inf))

    def near_best(self, trial: Trial) -> bool:
        """Whether a trial is within 5% of the optimum."""
        return trial.time_ms is not None and trial.time_ms <= 1.05 * self.best_ms

    def fastest(self, count: int) -> list[Trial]:
        """The best trials, fastest first."""
        order = np.argsort(self.measures[:, 0], kind="stable")[:count]
        trials = [self.trial(self.space.config(self.space.rows[index])) for index in order]
        return [trial for trial in trials if trial.status == "correct"]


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
        time_ms = trial.time_ms if trial.status == "correct" else None
        costs = round(trial.compile_ms, 3), round(trial.bench_ms, 3)
        writer.writerow([*(_cell(trial.config.get(name)) for name in names), time_ms, *costs])
    data = text.getvalue().encode()
    data = gzip.compress(data, mtime=0) if str(path).endswith(".gz") else data
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe must not be replaced
            Path(path).write_bytes(data)
        else:
            write_atomically(Path(path).resolve(), data)
    except OSError as error:
        raise SpecError(f"{path}: cannot write: {error.strerror}; choose another path") from None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            data = (gzip.GzipFile(fileobj=file) if packed else file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError(f"{path}: cannot read: {reason}; give a .csv or .csv.gz file") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path}: holds more than {MAX_BYTES >> 20} MB of text; record fewer rows")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}: line {line}: is not UTF-8 text; save it as UTF-8 CSV") from None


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


def _lines(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise SpecError(f"{path}: line {reader.line_num}: {error}; check its quotes") from None


def _header(path: Path, lines: Iterator[tuple[int, list[str]]]) -> tuple[int, list[str]]:
    """The columns' names. A lone cell above them is a title, or Excel's `sep=` line."""
    wide = ((at, cells) for at, cells in lines if "".join(cells[1:]) or "time_ms" in cells[0])
    number, cells = next(wide, (1, []))
    where, names = f"{path}: line {number}", [cell.strip().removeprefix("'") for cell in cells]
    if "time_ms" not in names:
        raise SpecError(
            f"{where}: no time_ms column; start with a line like VW,LOCAL_X,time_ms, "
            "split by commas, semicolons or tabs"
        )
    if "" in names or len(set(names)) < len(names):
        raise SpecError(f"{where}: a column's name is empty or repeated; name or delete it")
    if set(names) <= set(_MEASURES):
        raise SpecError(f"{where}: no param columns; add one for each param")
    return number, names


def _measure(cell: str, mark: str) -> float:
    """Milliseconds, or NaN for an empty cell."""
    if not cell.strip():
        return math.nan
    value = _value(cell, mark)
    if not isinstance(value, int | float) or value < 0:
        raise ValueError(f"write milliseconds, such as 0{mark}25, or nothing for a failed config")
    return value


def _ranked(parsed: Sequence[Value]) -> tuple[tuple[Value, ...], list[int]]:
    """A column's values, sorted so that row order leaves no trace, and each cell's index."""
    values = sorted(set(parsed), key=lambda v: (v is not None, isinstance(v, str), v))
    index = {value: position for position, value in enumerate(values)}
    return tuple(values), [index[value] for value in parsed]


def read_recording(path: str | Path) -> Recording:
    text = _text(Path(path))
    separator, mark = _dialect(text)
    lines = _lines(Path(path), text, separator)
    number, header = _header(Path(path), lines)
    params = [column for column, name in enumerate(header) if name not in _MEASURES]
    costs = [at for at, name in enumerate(_MEASURES) if name in header]
    measured = [header.index(_MEASURES[at]) for at in costs]
    seen: list[dict[str, tuple[int, Value]]] = [{} for _ in params]
    codes, measures = array("I"), array("d")
    for number, cells in lines:
        if len(cells) != len(header):
            raise SpecError(
                f"{path}: line {number}: has {len(cells)} cells; give it {len(header)}, "
                f"split by {separator!r} like the header"
            )
        try:
            for known, column in zip(seen, params, strict=True):
                if (cell := cells[column]) not in known:
                    known[cell] = len(known), _value(cell, mark)
                if len(known) > _MAX_VALUES:
                    raise ValueError(f"a param has at most {_MAX_VALUES} values; remove the column")
                codes.append(known[cell][0])
            for column in measured:
                measures.append(_measure(cells[column], mark))
        except ValueError as mend:
            where = f"{path}: line {number}: {header[column]}"
            raise SpecError(f"{where} is {cells[column][:40]!r}; {mend}") from None
    if not codes:
        raise SpecError(f"{path}: line {number}: no configs follow the header; add a row for each")
    values, indices = zip(*(_ranked([v for _, v in known.values()]) for known in seen), strict=True)
    coded = np.asarray(codes).reshape(-1, len(params))
    rows = np.column_stack([np.array(at, np.uint16)[coded[:, i]] for i, at in enumerate(indices)])
    table = np.full((len(rows), len(_MEASURES)), math.nan)
    table[:, costs] = np.asarray(measures).reshape(len(rows), -1)
    # A config that was measured twice keeps its best time.
    order = np.lexsort([table[:, 0], *rows.T])
    order = order[np.r_[True, (rows[order[1:]] != rows[order[:-1]]).any(axis=1)]]
    names = tuple(header[column] for column in params)
    return Recording(Space(names, values, rows[order], names), table[order])
