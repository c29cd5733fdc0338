"""The valid configs of a space whose rows are too many to test one by one.

Partial configs that the remaining rules cannot tell apart, such as those with the same sum so far,
are one state. The states of each param make a layer of a decision diagram, whose paths are the valid
configs: they can be counted, and then listed or drawn evenly.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.spec.partial import Term, verdicts
from autotune.spec.rows import CHUNK, MAX_LISTED, Axes, Columns, Factors, Found, Rows, Rule, joined

SAMPLED = 200_000
_WIDTHS = (1 << 18, 1 << 22)
"""The edges kept in a layer: at first, and again if too few of them led to a config."""
_TRIES_PER_EDGE = 16
_PROBES = 4096
_ENOUGH_EDGES = 2000

_Part = tuple[str, Term]


class _Layer(NamedTuple):
    """Edges, in the order of the states that they leave."""

    factor: Rows
    pairs: NDArray[Any]
    """Each edge's state and choice, numbered as for `joined`."""
    targets: NDArray[Any]
    share: float
    """The part of all edges that was tried."""

    @property
    def sources(self) -> NDArray[Any]:
        return np.asarray(self.pairs // len(self.factor))


def explore(axes: Axes, factors: Factors, rules: list[Rule], rng: np.random.Generator) -> Found:
    parts = [(label, part) for label, rule in rules for part in Term(rule.tree, rule).conjuncts()]
    order = _order(factors, [part.weightiest_first(axes) for _, part in parts])
    names = [name for group in order for name in group]
    for width in _WIDTHS:
        layers, blamed = _layers(axes, {n: factors[n] for n in order}, parts, width, rng)
        layers, weights = _counted(layers)
        count, share = weights[0].sum(), math.prod(layer.share for layer in layers)
        thin = any(layer.share < 1 and len(layer.pairs) < _ENOUGH_EDGES for layer in layers)
        if share == 1 or (count > MAX_LISTED * share and not thin):
            break
    if not count:
        return Found(np.zeros((0, len(names)), np.uint16), names, share == 1, blamed)
    complete = share == 1 and count <= MAX_LISTED
    rows = _all_paths(layers) if complete or count <= SAMPLED else _drawn(layers, weights, rng)
    # Sums of fractions are merged in an order of their own, which may round another way.
    for label, rule in rules:
        if not len(rows := rows[axes.passing(rows, names, rule)]):
            return Found(rows, names, False, label)
    return Found(rows, names, bool(complete))


def _order(factors: Factors, rules: list[list[str]]) -> list[tuple[str, ...]]:
    """The rule nearest to its end goes next, with its names in order, so that states stay few."""
    owner = {name: group for group in factors for name in group}
    needs = [dict.fromkeys(owner[name] for name in names if name in owner) for names in rules]
    order: list[tuple[str, ...]] = []
    while needs := [left for need in needs if (left := {g: None for g in need if g not in order})]:
        nearest = min(needs, key=lambda need: math.prod(len(factors[group]) for group in need))
        order.append(next(iter(nearest)))
    return order + [group for group in factors if group not in order]


def _layers(
    axes: Axes, factors: Factors, parts: list[_Part], width: int, rng: np.random.Generator
) -> tuple[list[_Layer], str]:
    """The layers up to the first empty one, and the label of the rule that emptied it."""
    states, layers = np.zeros((1, 0), np.uint16), []
    names: list[str] = []
    for group, factor in factors.items():
        names += group
        total = tried = len(states) * len(factor)
        if total > width:
            probes = joined(states, factor, rng.integers(total, size=_PROBES))
            passed = len(_judge(axes, probes, names, parts)[0]) / _PROBES
            tried = min(total, int(width / max(passed, 1 / _TRIES_PER_EDGE)))
        kept, keys, last = [], [], 0
        for chunk in _spread(total, tried, rng):
            alive, key, at = _judge(axes, joined(states, factor, chunk), names, parts)
            kept.append(chunk[alive])
            keys.append(key)
            last = max(last, at)
        edges = np.concatenate(kept)
        _, firsts, targets = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
        layers.append(_Layer(factor, edges, targets, tried / total))
        if not len(edges):
            return layers, parts[last][0]
        states = joined(states, factor, edges[firsts])
        parts = [part for part in parts if not part[1].is_ready({*names, *axes.fixed})]
    return layers, ""


def _spread(total: int, count: int, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
    """Chunks of rising numbers below `total`, a random one from each of `count` stretches."""
    for start in range(0, count, CHUNK):
        marks = np.arange(start, min(start + CHUNK, count) + 1)
        ends = marks * (total // count) + marks * (total % count) // count
        yield ends[:-1] if count == total else rng.integers(ends[:-1], ends[1:])


def _judge(
    axes: Axes, rows: Rows, names: list[str], parts: list[_Part]
) -> tuple[NDArray[Any], NDArray[np.uint64], int]:
    """The rows that may yet be valid, a key of each one's state, and the last rule to drop any."""
    known, alive, last = {*names, *axes.fixed}, np.arange(len(rows)), 0
    keys = np.zeros(len(rows), np.uint64)
    for at, (_, term) in enumerate(parts):
        if term.is_ready(known):
            possible = axes.passing(rows, names, term.expr)
        elif any(name in names for name in term.names):
            scope = Columns(axes, names, rows)
            with np.errstate(all="ignore"):
                true, false = verdicts(term.bounds(scope, known, axes))
                traits = (np.where(true, 0, trait) for trait in term.traits(scope, known, axes))
                keys = _mixed(keys, [true, *traits])
            possible = np.broadcast_to(~false, len(rows))
        else:
            continue
        if not possible.all():
            rows, keys, alive, last = rows[possible], keys[possible], alive[possible], at
    return alive, keys, last


def _mixed(keys: NDArray[np.uint64], columns: Iterable[Any]) -> NDArray[np.uint64]:
    """A 64-bit hash, as one column sorts many times faster than several."""
    for column in columns:
        keys = keys ^ np.array(column, float, ndmin=1).view(np.uint64)
        for _ in range(2):
            keys = (keys ^ (keys >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    return keys


def _counted(layers: list[_Layer]) -> tuple[list[_Layer], list[NDArray[Any]]]:
    """The layers without dead ends, and the number of configs that each edge leads to."""
    live, weights = [], []
    counts: NDArray[Any] = np.ones(1)
    for layer in reversed(layers):
        weight = np.append(counts, 0)[np.minimum(layer.targets, len(counts))]
        counts = np.bincount(layer.sources, weight)
        leads = weight > 0
        live.append(layer._replace(pairs=layer.pairs[leads], targets=layer.targets[leads]))
        weights.append(weight[leads])
    return live[::-1], weights[::-1]


def _edges_from(layer: _Layer, states: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where each state's edges start and end."""
    starts = np.append(0, np.cumsum(np.bincount(layer.sources)))
    return starts[states], starts[states + 1]


def _all_paths(layers: list[_Layer]) -> Rows:
    rows, states = np.zeros((1, 0), np.uint16), np.zeros(1, np.int64)
    for layer in layers:
        starts, ends = _edges_from(layer, states)
        parents = np.repeat(np.arange(len(rows)), ends - starts)
        edges = np.arange(len(parents)) + (ends - np.cumsum(ends - starts))[parents]
        rows = np.hstack([rows[parents], layer.factor[layer.pairs[edges] % len(layer.factor)]])
        states = layer.targets[edges]
    return rows


def _drawn(layers: list[_Layer], weights: list[NDArray[Any]], rng: np.random.Generator) -> Rows:
    """Distinct paths, each as likely as any other."""
    columns, states = [], np.zeros(SAMPLED, np.int64)
    for layer, weight in zip(layers, weights, strict=True):
        starts, ends = _edges_from(layer, states)
        chances = weight / np.bincount(layer.sources, weight)[layer.sources]
        steps = np.append(0, np.cumsum(chances))
        edges = np.searchsorted(steps, steps[starts] + rng.random(SAMPLED), "right") - 1
        edges = np.minimum(edges, ends - 1)
        columns.append(layer.factor[layer.pairs[edges] % len(layer.factor)])
        states = layer.targets[edges]
    rows = np.hstack(columns)
    packed = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    return rows[np.unique(packed, return_index=True)[1]]
