"""The valid configs, as rows of indices into each param's values."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.errors import SpecError
from autotune.model.trial import Config, Size, Value, show
from autotune.spec.expr import Expr
from autotune.spec.model import LOCALS, Stage
from autotune.spec.planner import Planner, number
from autotune.spec.rows import START, Columns, Rows


@dataclass(frozen=True, eq=False)
class Space:
    names: tuple[str, ...]
    values: tuple[tuple[Value, ...], ...]
    """Each param's values in the spec's order, not sorted. A NULL local size is None."""
    rows: Rows
    """Every valid config, or a random sample of them."""
    build_names: tuple[str, ...]
    """The params whose change costs a build."""
    local_names: tuple[str, ...] = ()
    """The params whose product is the size of a work group, where that is known."""
    allows: Callable[[Rows], NDArray[np.bool_]] | None = None
    """Set only when `rows` is a sample: says which of any other rows are valid."""

    @cached_property
    def _indices(self) -> dict[str, dict[Value, int]]:
        indices = ({value: index for index, value in enumerate(values)} for values in self.values)
        return dict(zip(self.names, indices, strict=True))

    def config(self, row: Sequence[int] | Rows) -> Config:
        return {name: v[i] for name, v, i in zip(self.names, self.values, row, strict=True)}

    def row(self, config: Mapping[str, Value]) -> tuple[int, ...] | None:
        """A config's indices, valid or not. None if it lacks a param or has a foreign value."""
        try:
            return tuple(at[config[name]] for name, at in self._indices.items())
        except KeyError:
            return None

    def one_per_build(self, limit: int) -> list[Config]:
        """A config of each build, as far as an even sample of the rows shows them."""
        rows = self.rows[:: len(self.rows) // 20_000 + 1]
        builds = rows[:, [self.names.index(name) for name in self.build_names]]
        firsts = np.unique(builds, axis=0, return_index=True)[1] if self.build_names else [0]
        return [self.config(row) for row in rows[firsts[:limit]]]

    def nearest(self, config: Mapping[str, Value]) -> Config:
        """The valid config most like this one. It gives up the local size before other params."""
        distance = np.zeros(len(self.rows), np.float32)
        for column, (name, values) in enumerate(zip(self.names, self.values, strict=True)):
            if name in config:
                weight = 1 if name in self.local_names else 16
                gaps = [weight * _gap(value, config[name]) for value in values]
                distance += np.array(gaps, np.float32)[self.rows[:, column]]
        return self.config(self.rows[distance.argmin()])


def _gap(a: Value, b: Value) -> float:
    if isinstance(a, int | float) and isinstance(b, int | float) and a > 0 and b > 0:
        return abs(math.log2(a / b))
    return 0.0 if a == b else 4.0 if None in (a, b) else 1.0


def _table(values: Sequence[Value]) -> NDArray[Any]:
    words = any(isinstance(value, str) for value in values)
    return np.array([number(value) for value in values], object if words else float)


def _item_counts(planner: Planner, stage: Stage, axis: int, fixed: dict[str, Any]) -> set[int]:
    """The values that one dimension of the global size takes; for a repeated step, at first."""
    items, fixed = stage.global_size[axis], fixed | {loop.counter: 0.0 for loop in stage.loops}
    names = sorted(items.names - fixed.keys())
    choices = itertools.product(*(planner.params.get(name, (1,)) for name in names))
    counts = (
        items(fixed | {name: number(value) for name, value in zip(names, values, strict=True)})
        for values in itertools.islice(choices, 256)
    )
    return {math.ceil(count) for count in counts if 0 < count < 2**53} or {1}


def _local_values(planner: Planner, name: str, axis: int, fixed: dict[str, Any]) -> list[Value]:
    spec, device = planner.spec, planner.device
    if listed := spec.params.get(name):
        return [*listed]
    stages = [stage for stage in spec.steps if name in stage.locals]
    counts = {count for stage in stages for count in _item_counts(planner, stage, axis, fixed)}
    limit = min(device.max_work_item_sizes[axis], device.max_work_group_size)
    parts = [stage.global_size[axis] for stage in stages]
    varies = any(
        part.names & {*planner.locals, *(c.counter for s in stages for c in s.loops)}
        for part in parts
    )
    if not varies and name not in spec.build_params:
        limit = min(limit, 2 * max(counts) - 1)  # larger groups only add idle work items
    values = {base << shift for base in (1, 3) for shift in range(limit.bit_length())}
    if any(stage not in planner.padded for stage in stages):
        sizes = np.arange(1, limit + 1)
        values = values.union(*(sizes[count % sizes == 0].tolist() for count in counts))
    return [*sorted(value for value in values if value <= limit)]


def _groups(axes: Sequence[tuple[Value, ...]], limit: int) -> Rows:
    """The local sizes within the device's total, and NULL if it is among the values."""
    rows, total = START, np.ones(1)
    for values in axes:
        products = np.outer(total, _table(values))
        old, new = np.nonzero(products <= limit)
        rows, total = np.column_stack([rows[old], new]).astype(np.uint16), products[old, new]
    if None in axes[0]:
        rows = np.vstack([[values.index(None) for values in axes], rows]).astype(np.uint16)
    return rows


def make_space(planner: Planner, size: Size, seed: int = 0, held: Config | None = None) -> Space:
    """`held` has the params that are not searched."""
    from autotune.spec.listing import Factors, explore, list_all

    planner.check_size(size)
    spec, held = planner.spec, held or {}
    names = tuple(name for name in planner.names if name not in held)
    groups = [group for group in planner.groups if group[0] in names]
    fixed = {k: v for k, v in planner.scope(size, held).items() if k not in names}
    axes = {n: planner.params[n] for n in names if n not in planner.locals}
    factors: Factors = {(n,): np.arange(len(v), dtype=np.uint16)[:, None] for n, v in axes.items()}
    limit, null = planner.device.max_work_group_size, [None] * planner.null_allowed
    for group in groups:
        axes |= {n: (*null, *_local_values(planner, n, at, fixed)) for at, n in enumerate(group)}
        factors[group] = _groups([axes[name] for name in group], limit)
        if not len(factors[group]):
            raise _empty(planner, size, f"the device's limit of {limit} work items", True)
    columns = Columns(fixed, {name: _table(values) for name, values in axes.items()})
    rules = [*planner.rules, *_idle_steps(planner)]
    rules = [(label, rule) for label, rule in rules if not rule.names <= fixed.keys()]
    found = list_all(columns, factors, rules) or explore(columns, factors, rules, seed)
    if not len(found.rows):
        raise _empty(planner, size, found.blamed, found.complete)

    def allows(rows: Rows) -> NDArray[np.bool_]:
        verdicts = [columns.of(names, rows).passing(rule) for _, rule in rules]
        for group in groups if planner.null_allowed else ():
            nulls = rows[:, list(map(names.index, group))] == 0
            verdicts.append(nulls.all(axis=1) == nulls.any(axis=1))
        return np.asarray(np.logical_and.reduce([np.ones(len(rows), bool), *verdicts]))

    sizes = {stage.locals or tuple(p.text for p in stage.local_size or ()) for stage in spec.steps}
    searched = [size for size in sizes if {*size} <= {*names}]
    return Space(
        names,
        tuple(axes[name] for name in names),
        np.ascontiguousarray(found.rows[:, [found.names.index(name) for name in names]]),
        tuple(name for name in spec.build_params if name in names),
        searched[0] if len(searched) == 1 else (),
        None if found.complete else allows,
    )


def _idle_steps(planner: Planner) -> Iterator[tuple[str, Expr]]:
    """The local size of a step that does not run is not worth a trial."""
    spec = planner.spec
    for stage in spec.steps if planner.null_allowed else ():
        others = [part for part in spec.expressions if part not in stage.expressions]
        used = {*LOCALS, *(n for part in (*others, *spec.constraints) for n in part.names)}
        if stage.when and stage.locals and not stage.loops and used.isdisjoint(stage.locals):
            idle = planner.expr(f"({stage.when.python}) or not {stage.locals[0]}")
            yield "a step's condition", idle


def default_config(planner: Planner, size: Size) -> Config:
    """The baseline: the first valid one of the planner's `defaults`, or else the most like them."""
    wishes = []
    for wish in planner.defaults():
        if not planner.broken_rule(size, wish):
            return wish
        wishes.append(wish)
    return make_space(planner, size).nearest(wishes[planner.null_allowed])


def _empty(planner: Planner, size: Size, label: str, surely: bool) -> SpecError:
    why = (
        f"no config is left at {show(size)}: the last ones were removed by {label}; loosen it or "
        "add values to params"
        if surely
        else f"the space at {show(size)} is too large to list, and a sample had no config that "
        f"meets {label}, though there may be some; list fewer values, or compute a param that the "
        "others determine under 'defines'"
    )
    return SpecError(f"{planner.spec.where}: constraints: {why}")
