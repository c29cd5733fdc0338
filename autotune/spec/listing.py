"""Finding the valid configs of a space.

Where the rows are few enough, each is tested. Otherwise, partial configs that the remaining rules
cannot tell apart, such as those with the same sum so far, are one state. The states of each param
make a layer of a decision diagram, whose paths are the valid configs: they can be counted, and then
listed or drawn evenly.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.spec.expr import Expr
from autotune.spec.partial import Term, verdicts
from autotune.spec.rows import START, Columns, Rows

MAX_LISTED = 4_000_000
"""Beyond this many valid configs the space is sampled."""
_MAX_TESTED = 40_000_000
_CHUNK = 1 << 18
SAMPLED = 200_000
_WIDTHS = (1 << 18, 1 << 22)
"""The edges kept in a layer: at first, and again if too few of them led to a config."""
_TRIES_PER_EDGE = 16
_PROBES = 4096
_ENOUGH_EDGES = 2000

Factors = dict[tuple[str, ...], Rows]
"""The choices for each param, or for params that are chosen together."""
_Rule = tuple[str, Expr]
_Part = tuple[str, Term]


class Found(NamedTuple):
    rows: Rows
    names: list[str]
    complete: bool
    blamed: str = ""
    """If there are no rows, the label of the rule that removed the last ones."""


class _Layer(NamedTuple):
    """Edges, in the order of the states that they leave."""

    factor: Rows
    pairs: NDArray[Any]
    """Each edge's state and choice, numbered as for `_joined`."""
    targets: NDArray[Any]
    share: float
    """The part of all edges that was tried."""

    @property
    def sources(self) -> NDArray[Any]:
        return np.asarray(self.pairs // len(self.factor))


def list_all(axes: Columns, factors: Factors, rules: list[_Rule]) -> Found | None:
    """Join the params one by one, testing each rule as soon as all of its names are there.

    None if the rows grow too many.
    """
    factors = dict(sorted(factors.items(), key=lambda pair: len(pair[1])))
    smallest_first = [name for group in factors for name in group]
    needs = [[name for name in smallest_first if name in rule.names] for _, rule in rules]
    rows, names = START, list[str]()
    for added, factor in _in_order(factors, needs).items():
        names += added
        due = [(label, rule) for label, rule in rules if axes.of(names, rows).covers(rule.names)]
        rules = [pair for pair in rules if pair not in due]
        if (total := len(rows) * len(factor)) > (_MAX_TESTED if due else MAX_LISTED):
            return None
        kept, last = [], 0
        for start in range(0, total, _CHUNK):
            chunk = _joined(rows, factor, np.arange(start, min(start + _CHUNK, total)))
            for index, (_, rule) in enumerate(due):
                if len(chunk):
                    chunk, last = chunk[axes.of(names, chunk).passing(rule)], max(last, index)
            kept.append(chunk)
            if sum(map(len, kept)) > MAX_LISTED:
                return None
        if not len(rows := np.concatenate(kept)):
            return Found(rows, names, True, due[last][0])
    return Found(rows, names, True)


def explore(axes: Columns, factors: Factors, rules: list[_Rule], seed: int) -> Found:
    rng = np.random.default_rng(seed)
    parts = [(label, part) for label, rule in rules for part in Term(rule.tree, rule).conjuncts()]
    factors = _in_order(factors, [part.weightiest_first(axes) for _, part in parts])
    names = [name for group in factors for name in group]
    for width in _WIDTHS:
        layers, blamed = _layers(axes, factors, parts, width, rng)
        layers, weights = _counted(layers)
        count, share = weights[0].sum(), math.prod(layer.share for layer in layers)
        thin = any(layer.share < 1 and len(layer.pairs) < _ENOUGH_EDGES for layer in layers)
        if share == 1 or (count > MAX_LISTED * share and not thin):
            break
    if not count:
        return Found(np.zeros((0, len(names)), np.uint16), names, share == 1, blamed)
    complete = share == 1 and count <= MAX_LISTED
    rows = _paths(layers, weights, None if complete or count <= SAMPLED else rng)
    # Sums of fractions are merged in an order of their own, which may round another way.
    for label, rule in rules:
        if not len(rows := rows[axes.of(names, rows).passing(rule)]):
            return Found(rows, names, False, label)
    return Found(rows, names, bool(complete))


def _in_order(factors: Factors, rules: Iterable[Iterable[str]]) -> Factors:
    """The rule nearest to being testable goes next, so that rows and states stay few."""
    owner = {name: group for group in factors for name in group}
    needs = [dict.fromkeys(owner[name] for name in names if name in owner) for names in rules]
    order: Factors = {}
    while needs := [left for need in needs if (left := {g: None for g in need if g not in order})]:
        group, *_ = min(needs, key=lambda need: math.prod(len(factors[group]) for group in need))
        order[group] = factors[group]
    return order | factors


def _joined(rows: Rows, factor: Rows, pairs: NDArray[Any]) -> Rows:
    """Some of the combinations of a row and a choice, by their numbers."""
    return np.hstack([rows[pairs // len(factor)], factor[pairs % len(factor)]])


def _layers(
    axes: Columns, factors: Factors, parts: list[_Part], width: int, rng: np.random.Generator
) -> tuple[list[_Layer], str]:
    """The layers up to the first empty one, and the label of the rule that emptied it."""
    states, layers = START, []
    names: list[str] = []
    for group, factor in factors.items():
        names += group
        total = tried = len(states) * len(factor)
        if total > width:
            probes = _joined(states, factor, rng.integers(total, size=_PROBES))
            passed = len(_judge(axes, probes, names, parts)[0]) / _PROBES
            tried = min(total, int(width / max(passed, 1 / _TRIES_PER_EDGE)))
        kept, keys, last = [], [], 0
        for chunk in _spread(total, tried, rng):
            alive, key, at = _judge(axes, _joined(states, factor, chunk), names, parts)
            kept.append(chunk[alive])
            keys.append(key)
            last = max(last, at)
        edges = np.concatenate(kept)
        _, firsts, targets = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
        layers.append(_Layer(factor, edges, targets, tried / total))
        if not len(edges):
            return layers, parts[last][0]
        states = _joined(states, factor, edges[firsts])
        parts = [part for part in parts if not axes.of(names, states).covers(part[1].names)]
    return layers, ""


def _spread(total: int, count: int, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
    """Chunks of rising numbers below `total`, a random one from each of `count` stretches."""
    for start in range(0, count, _CHUNK):
        marks = np.arange(start, min(start + _CHUNK, count) + 1)
        ends = marks * (total // count) + marks * (total % count) // count
        yield ends[:-1] if count == total else rng.integers(ends[:-1], ends[1:])


def _judge(
    axes: Columns, rows: Rows, names: list[str], parts: list[_Part]
) -> tuple[NDArray[Any], NDArray[np.uint64], int]:
    """The rows that may yet be valid, a key of each one's state, and the last rule to drop any."""
    alive, keys, last = np.arange(len(rows)), np.zeros(len(rows), np.uint64), 0
    for at, (_, term) in enumerate(parts):
        scope = axes.of(names, rows)
        if scope.covers(term.names):
            possible = scope.passing(term.expr)
        elif any(name in names for name in term.names):
            with np.errstate(all="ignore"):
                true, false = verdicts(term.bounds(scope))
                traits = (np.where(true, 0, trait) for trait in term.traits(scope))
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


def _paths(
    layers: list[_Layer], weights: list[NDArray[Any]], rng: np.random.Generator | None
) -> Rows:
    """All of them, or with `rng` a sample of distinct ones, each as likely as any other."""
    states, columns = np.zeros(SAMPLED if rng else 1, np.int64), list[Rows]()
    for layer, weight in zip(layers, weights, strict=True):
        firsts = np.append(0, np.cumsum(np.bincount(layer.sources)))
        starts, ends = firsts[states], firsts[states + 1]
        if rng:
            chances = weight / np.bincount(layer.sources, weight)[layer.sources]
            steps = np.append(0, np.cumsum(chances))
            edges = np.searchsorted(steps, steps[starts] + rng.random(SAMPLED), "right") - 1
            edges = np.minimum(edges, ends - 1)
        else:
            parents = np.repeat(np.arange(len(states)), ends - starts)
            edges = np.arange(len(parents)) + (ends - np.cumsum(ends - starts))[parents]
            columns = [np.hstack(columns)[parents]] if columns else []
        columns.append(layer.factor[layer.pairs[edges] % len(layer.factor)])
        states = layer.targets[edges]
    rows = np.hstack(columns)
    packed = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    return rows[np.unique(packed, return_index=True)[1]] if rng else rows
