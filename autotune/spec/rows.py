"""Configs as rows of indices into each param's values, and rules tested on many at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.spec.expr import Expr, truth

Rows = NDArray[np.uint16]
START: Rows = np.zeros((1, 0), np.uint16)
"""The one row there is before any param is chosen."""


class Columns(dict[str, Any]):
    """A scope whose params are columns, made only when an expression asks for them."""

    def __init__(self, fixed: Mapping[str, Any], tables: Mapping[str, NDArray[Any]]) -> None:
        super().__init__(fixed)
        self.fixed, self.tables = fixed, tables
        self.names: Sequence[str] = ()
        self.rows = START

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.tables[name][self.indices(name)])

    def of(self, names: Sequence[str], rows: Rows) -> Columns:
        """The scope in which these params are chosen as in these rows."""
        scope = Columns(self.fixed, self.tables)
        scope.names, scope.rows = names, rows
        return scope

    def indices(self, name: str) -> Rows:
        return self.rows[:, self.names.index(name)]

    def covers(self, names: Iterable[str]) -> bool:
        return all(name in self.names or name in self.fixed for name in names)

    def passing(self, rule: Expr) -> NDArray[np.bool_]:
        return np.broadcast_to(np.asarray(truth(rule(self)), bool), len(self.rows))
