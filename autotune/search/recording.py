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
_REAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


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


def _value(cell: str) -> Value:
    if cell.startswith("'"):
        return cell[1:]
    cell = cell.strip()
    if cell in ("", _NULL):
        return None
    if _INTEGER.fullmatch(cell):
        return int(cell)
    return float(cell) if _REAL.fullmatch(cell) and math.isfinite(float(cell)) else cell


def _cell(value: Value) -> str:
    """A leading apostrophe keeps a word from being run as a formula or read as something else."""
    if not isinstance(value, str):
        return _NULL if value is None else repr(value)
    return f"'{value}" if value.startswith(tuple("=+-@")) or _value(value) != value else value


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
    try:
        Path(path).write_bytes(gzip.compress(data, mtime=0) if str(path).endswith(".gz") else data)
    except OSError as error:
        raise SpecError(f"{path}: cannot write: {error.strerror}; choose another path") from None


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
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
        data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}: line {line}: is not UTF-8 text; save it as UTF-8 CSV") from None
    reader = csv.reader(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline=""))
    try:
        yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise SpecError(f"{path}: line {reader.line_num}: {error}; check its quotes") from None


def _header(where: str, cells: list[str]) -> list[str]:
    names = [cell.strip().removeprefix("'") for cell in cells]
    if "time_ms" not in names:
        raise SpecError(f"{where}: no time_ms column; start with a line like VW,LOCAL_X,time_ms")
    if "" in names or len(set(names)) < len(names):
        raise SpecError(f"{where}: a column's name is empty or repeated; give each its own name")
    if set(names) <= set(_MEASURES):
        raise SpecError(f"{where}: no param columns; add one for each param")
    return names


def _measure(cell: str) -> float:
    """Milliseconds, NaN for an empty cell, or a negative number for anything else."""
    try:
        number = float(cell)
    except ValueError:
        return -1.0 if cell.strip() else math.nan
    return number if math.isfinite(number) else -1.0


def _ranked(cells: Sequence[str]) -> tuple[tuple[Value, ...], list[int]]:
    """A column's values, sorted so that row order leaves no trace, and each cell's index."""
    parsed = [_value(cell) for cell in cells]
    values = sorted(set(parsed), key=lambda v: (v is not None, isinstance(v, str), v))
    index = {value: position for position, value in enumerate(values)}
    return tuple(values), [index[value] for value in parsed]


def read_recording(path: str | Path) -> Recording:
    lines = _lines(Path(path))
    number, cells = next(lines, (1, []))
    header = _header(f"{path}: line {number}", cells)
    params = [column for column, name in enumerate(header) if name not in _MEASURES]
    measured = [header.index(name) if name in header else None for name in _MEASURES]
    seen: list[dict[str, int]] = [{} for _ in params]
    codes, measures = array("I"), array("d")
    for number, cells in lines:
        if len(cells) != len(header):
            raise SpecError(
                f"{path}: line {number}: has {len(cells)} cells; give it {len(header)}, "
                "one for each column"
            )
        for known, column in zip(seen, params, strict=True):
            codes.append(known.setdefault(cells[column], len(known)))
            if len(known) > _MAX_VALUES:
                raise SpecError(
                    f"{path}: line {number}: {header[column]} has over {_MAX_VALUES} values; "
                    "remove the column if it is not a param"
                )
        for name, at in zip(_MEASURES, measured, strict=True):
            measures.append(math.nan if at is None else _measure(cells[at]))
            if measures[-1] < 0:
                raise SpecError(
                    f"{path}: line {number}: {name} is {cells[at or 0][:40]!r}; "
                    "write milliseconds, or leave it empty for a failed config"
                )
    if not codes:
        raise SpecError(f"{path}: line {number}: no configs follow the header; add a row for each")
    values, indices = zip(*(_ranked(list(known)) for known in seen), strict=True)
    coded = np.asarray(codes).reshape(-1, len(params))
    rows = np.column_stack([np.array(at, np.uint16)[coded[:, i]] for i, at in enumerate(indices)])
    table = np.asarray(measures).reshape(-1, len(_MEASURES))
    # A config that was measured twice keeps its best time.
    order = np.lexsort([table[:, 0], *rows.T])
    order = order[np.r_[True, (rows[order[1:]] != rows[order[:-1]]).any(axis=1)]]
    names = tuple(header[column] for column in params)
    return Recording(Space(names, values, rows[order], names), table[order])
