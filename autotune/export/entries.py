"""Entries as JSON and CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from typing import Any

from autotune.db.format import fields_of
from autotune.db.upkeep import Row
from autotune.model.trial import show

COLUMNS = (
    *("kernel", "hardware", "driver", "size", "types", "source", "config", "time_ms", "spread"),
    *("baseline", "baseline_ms", "speedup", "speedup_low", "speedup_high", "lend"),
    *("date", "autotune", "range", "cost", "joules", "baseline_joules"),
)


def as_json(row: Row) -> dict[str, Any]:
    device = row.sheet.device
    head = {"kernel": row.sheet.kernel, "hardware": device.hardware, "driver": device.driver}
    return head | {"device": device.identity} | fields_of(row.entry)


def as_csv(rows: Sequence[Row]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in rows:
        fields = as_json(row)
        fields["speedup_low"], fields["speedup_high"] = row.entry.interval
        fields["joules"], fields["baseline_joules"] = row.entry.joules or ("", "")
        fields["range"] = {name: f"{low}..{high}" for name, (low, high) in row.entry.range.items()}
        writer.writerow(_cell(fields[column]) for column in COLUMNS)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    value = show(value) if isinstance(value, dict) else value
    is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
    return f"'{value}" if is_formula else value
