"""Configs as rows of indices into each param's values, and rules tested on many at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.errors import SpecError
from autotune.model.trial import Value
from autotune.spec.expr import Expr, truth
from autotune.spec.planner import number

Rows = NDArray[np.uint16]
Factors = dict[tuple[str, ...], Rows]
"""The choices for each param, or for params that are chosen together."""
Rule = tuple[str, Expr]

MAX_LISTED = 4_000_000
"""Beyond this many valid configs the space is sampled."""
CHUNK = 1 << 18


class Found(NamedTuple):
    rows: Rows
    names: list[str]
    complete: bool
    blamed: str = ""
    """If there are no rows, the label of the rule that removed the last ones."""


class Axes(NamedTuple):
    fixed: dict[str, Any]
    tables: dict[str, NDArray[Any]]

    def passing(self, rows: Rows, names: Sequence[str], rule: Expr) -> NDArray[np.bool_]:
        value = rule(Columns(self, names, rows))
        try:
            return np.broadcast_to(np.asarray(truth(value), bool), len(rows))
        except TypeError:
            raise SpecError(f"{rule.where}: '{rule.text}' gives a word; test it with ==") from None


class Columns(Mapping[str, Any]):
    """A scope whose params are columns, made only when an expression asks for them."""

    def __init__(self, axes: Axes, names: Sequence[str], rows: Rows) -> None:
        self._made, self._tables = dict(axes.fixed), axes.tables
        self._names, self._rows = names, rows

    def indices(self, name: str) -> Rows:
        return self._rows[:, self._names.index(name)]

    def __getitem__(self, name: str) -> Any:
        if name not in self._made:
            self._made[name] = self._tables[name][self.indices(name)]
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter({*self._made, *self._names})

    def __len__(self) -> int:
        return len({*self._made, *self._names})


def table(values: Sequence[Value]) -> NDArray[Any]:
    words = any(isinstance(value, str) for value in values)
    return np.array([number(value) for value in values], object if words else float)


def joined(rows: Rows, factor: Rows, pairs: NDArray[Any]) -> Rows:
    """Some of the combinations of a row and a choice, by their numbers."""
    return np.hstack([rows[pairs // len(factor)], factor[pairs % len(factor)]])
