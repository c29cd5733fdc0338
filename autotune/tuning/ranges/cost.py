"""A config's time as an expression of the size, fitted to its trials.

It is a sum of a few positive terms. Each is a product of things that times are known to follow: work
groups, the waves in which they fill the device, the numbers of the size, and their alignment.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.db.format import MAX_COST
from autotune.model.trial import Config, Size
from autotune.spec.expr import Expr, truth
from autotune.spec.model import Range
from autotune.spec.planner import Planner

Doubles = NDArray[np.float64]
Term = tuple[str, ...]
"""Its factors."""

_MAX_TERMS, _SIZES_PER_TERM = 8, 5
_MAX_NUMBERS = 4
"""Of the size, in one term."""
_LEAST_GAIN, _NOISE = 0.08, 0.01
"""A term must take this share off the squared error, and errors below the noise are left alone."""
_LEAST_STEP = 1.0
"""In the logarithm of the time. Smaller ones may be noise."""
_SHORTLIST = 12
_RESIDENT = 1, 2, 4, 16
"""How many work groups a compute unit may run at once."""
_ALIGNMENTS = 2, 4, 16, 64
_CRITICAL_STRIDE = 256
"""Rows of such a length meet in a cache's same few sets."""


class _Folder(ast.NodeTransformer):
    """Puts in the values that `scope` has, and works out what then has no names left."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self._scope = scope

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.IfExp) and (test := self._value(node.test)) is not None:
            return self.visit(node.body if truth(test) else node.orelse)
        if isinstance(value := self._value(node), float) and np.isfinite(value):
            return ast.Constant(int(value) if value % 1 == 0 else float(value))
        if isinstance(node, ast.Call):
            return ast.Call(node.func, list(map(self.visit, node.args)), [])
        node = self.generic_visit(node)
        match node:
            case ast.BinOp(left, ast.Div() | ast.Mult(), ast.Constant(1)):
                return left
        return node

    def _value(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and not isinstance(node, ast.List | ast.Tuple | ast.Set):
            called = {part.func for part in ast.walk(node) if isinstance(part, ast.Call)}
            names = {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and n not in called}
            if names <= self._scope.keys():
                return Expr(ast.unparse(node), names, "", derived=True)(self._scope)
        return None


class _Factors:
    """What the terms of one config's cost are made of, in the numbers that vary alone."""

    def __init__(self, planner: Planner, span: Range, config: Config) -> None:
        self._planner, self._ends = planner, span.ends
        fixed = planner.scope(span.high, config)
        fixed |= {loop.counter: 0.0 for stage in planner.spec.steps for loop in stage.loops}
        self._scope = {name: value for name, value in fixed.items() if name not in self._ends}

    def _folded(self, text: str) -> list[str]:
        """Nothing if it is a constant, or holds a word or a NULL."""
        tree = _Folder(self._scope).visit(ast.parse(text, mode="eval").body)
        names = Expr(text := ast.unparse(tree), [*self._ends, *self._scope], "", True).names
        atom = isinstance(tree, ast.Name | ast.Call)
        return [text if atom else f"({text})"] * bool(
            names and names <= self._ends.keys() and "'" not in text
        )

    def _amounts(self) -> Iterator[str]:
        planner, units = self._planner, max(self._planner.device.compute_units, 1)
        for stage, launch in zip(planner.spec.steps, planner.recipe.steps, strict=True):
            pairs = zip(stage.global_size, launch.local_size, strict=True)
            counts = (f"cdiv({items.python}, {own} if {own} > 0 else 1)" for items, own in pairs)
            for groups in self._folded(" * ".join(counts)):
                yield groups
                yield from (f"cdiv({groups}, {units * resident})" for resident in _RESIDENT)
            for items in stage.global_size:
                yield from self._folded(f"ceil({items.python})")
            for part in filter(None, [stage.when, *(loop.count for loop in stage.loops)]):
                yield from self._folded(part.python)
        if planner.spec.flops:
            yield from self._folded(planner.spec.flops.python)

    def terms(self) -> list[Term]:
        counts = range(min(len(self._ends), _MAX_NUMBERS) + 1)
        products = [some for n in counts for some in itertools.combinations(self._ends, n)]
        amounts = [(), *((amount,) for amount in dict.fromkeys(self._amounts()))]
        return [amount + product for amount in amounts for product in products]

    def conditions(self) -> Iterator[str]:
        """A term may count again, or only, where one of these holds."""
        for define in self._planner.spec.defines.values():
            for text in self._folded(define.python):
                yield from (f"({text} == 0)", f"({text} != 0)")
        for name, (low, high) in self._ends.items():
            yield from (f"({name} % {step} != 0)" for step in _ALIGNMENTS)
            yield f"({name} % {_CRITICAL_STRIDE} == 0)"
            for limit in (1 << bits for bits in range(low.bit_length(), high.bit_length())):
                yield from (f"({name} > {limit})", f"({name} < {limit})", f"min({name}, {limit})")
        every = " * ".join(self._ends)
        most = sum(high.bit_length() for _, high in self._ends.values())
        yield from (f"({every} > {1 << bits})" for bits in range(12, most, 2) if "*" in every)


def fit_cost(
    planner: Planner,
    span: Range,
    config: Config,
    sizes: Sequence[Size],
    times: Doubles,
    weights: Doubles,
) -> str:
    """`weights` say how much the relative error matters at each size."""
    factors, columns = _Factors(planner, span, config), dict[str, Doubles]()
    scope = {name: np.array([size[name] for size in sizes], float) for name in span.ends}

    def column(term: Term) -> Doubles:
        for text in (text for text in term if text not in columns):
            values = Expr(text, scope, planner.spec.where, derived=True)(scope)
            columns[text] = values if (np.isfinite(values) & (values >= 0)).all() else 0 * times
        return np.asarray(np.prod([weights / times, *(columns[text] for text in term)], axis=0))

    chosen: list[Term] = [()]
    plain, conditions = factors.terms(), list(dict.fromkeys(factors.conditions()))
    gains, error = _solve([column(())], weights)
    for _ in range(2 * _MAX_TERMS):
        if len(chosen) >= min(_MAX_TERMS, max(2, len(sizes) // _SIZES_PER_TERM)):
            break
        basis = list(map(column, chosen))
        steps = [*_steps(scope, np.log(np.maximum(gains @ basis / weights, 1e-9)))]
        variants = ((*term, c) for c in (*conditions, *steps) for term in chosen if c not in term)
        # A term that counts at only a few sizes would explain their noise.
        terms = [*plain, *(t for t in variants if np.count_nonzero(column(t)) >= _SIZES_PER_TERM)]
        tried = []
        for term in _shortlist(terms, np.array(list(map(column, terms))), basis, weights):
            some, rest = _solve([*basis, column(term)], weights)
            kept = [each for each, gain in zip([*chosen, term], some, strict=True) if gain]
            if len(_spelled(kept, some[some > 0])) <= MAX_COST:
                tried.append((rest, len(str(kept)), kept, some[some > 0]))
        best = min(tried, key=lambda each: (round(each[0] / error, 3), each[1]), default=None)
        if not best or error - best[0] < _LEAST_GAIN * error + _NOISE**2:
            break
        error, _, chosen, gains = best
    return _spelled(chosen, gains)


def _steps(numbers: Mapping[str, Doubles], errors: Doubles) -> Iterator[str]:
    """For each number, the value at which the errors jump the most: a kernel may change its way there."""
    for name, values in numbers.items():
        order, counts = values.argsort(), np.arange(1, len(values))
        below = np.cumsum(errors[order] - errors.mean())[:-1]
        jumps = below**2 / counts / counts[::-1] * (np.diff(values[order]) > 0)
        at = int(jumps.argmax()) if jumps.any() else 0
        if jumps.any() and abs(below[at] / counts[at] + below[at] / counts[-1 - at]) > _LEAST_STEP:
            limit = int(values[order][at : at + 2].mean())
            yield from (f"({name} > {limit})", f"({name} <= {limit})")


def _shortlist(
    terms: Sequence[Term], columns: Doubles, basis: Sequence[Doubles], target: Doubles
) -> list[Term]:
    """Those that best explain what the basis leaves, with a positive weight."""
    known = np.linalg.qr(np.transpose(basis))[0]
    columns = columns / np.maximum(np.linalg.norm(columns, axis=1, keepdims=True), 1e-300)
    new = columns - columns @ known @ known.T
    scores = new @ target / np.maximum(np.linalg.norm(new, axis=1), 1e-6)
    return [terms[at] for at in np.argsort(-scores, kind="stable")[:_SHORTLIST] if scores[at] > 0]


def _solve(columns: Sequence[Doubles], target: Doubles) -> tuple[Doubles, float]:
    """Least squares, without the columns whose weight would be negative; and the squared error."""
    scales = np.maximum(np.linalg.norm(columns, axis=1), 1e-300)
    matrix, used = np.transpose(columns) / scales, np.ones(len(columns), bool)
    while True:
        gains = np.zeros(len(columns))
        gains[used] = np.linalg.lstsq(matrix[:, used], target, rcond=None)[0]
        if gains.min() >= 0:
            return gains / scales, max(float(np.square(matrix @ gains - target).sum()), 1e-12)
        used[gains.argmin()] = False


def _spelled(terms: Sequence[Term], gains: Doubles) -> str:
    return " + ".join(" * ".join([f"{g:.4g}", *term]) for term, g in zip(terms, gains, strict=True))
