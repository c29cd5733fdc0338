"""Repeated steps: how they nest, and rules that must hold in each round."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from autotune.spec.expr import Expr, Scope, truth
from autotune.spec.model import Loop, Stage

MAX_LAUNCHES = 20_000
Block = int | tuple[Loop, Sequence["Block"]]
"""The place of a step, or a loop and what it repeats."""


def nested(stages: Sequence[Stage], places: Sequence[int] = (), depth: int = 0) -> list[Block]:
    def number(at: int) -> list[int]:
        return [loop.number for loop in stages[at].loops[depth : depth + 1]]

    blocks: list[Block] = []
    for is_loop, group in itertools.groupby(places or range(len(stages)), number):
        run = list(group)
        blocks += (
            [(stages[run[0]].loops[depth], nested(stages, run, depth + 1))] if is_loop else run
        )
    return blocks


def rounds(blocks: Sequence[Block], scope: Scope) -> Iterator[tuple[int, Scope]]:
    """The steps in the order of their turns, each with its counters added to the scope."""
    for block in blocks:
        if isinstance(block, int):
            yield block, scope
            continue
        loop, inner = block
        for turn in range(int(np.clip(np.ceil(loop.count(scope)), 0, MAX_LAUNCHES + 1))):
            yield from rounds(inner, {**scope, loop.counter: float(turn)})


class InEachRound(Expr):
    """A rule on counters, which holds if it does for all their values."""

    def __init__(self, rule: Expr, loops: Sequence[Loop]) -> None:
        self.text, self.where, self.rule = rule.text, rule.where, rule
        self.loops = [*loops]
        while self.loops[-1].counter not in rule.names:
            self.loops.pop()
        counters = {loop.counter for loop in loops}
        self.names = rule.names.union(*(loop.count.names for loop in self.loops)) - counters
        self.tree = ast.Call(ast.Name("all"), [ast.Name(name) for name in sorted(self.names)], [])

    def __call__(self, scope: Scope) -> Any:
        columns = {name: scope[name] for name in self.names}
        return self._holds(self.loops, columns, iter(range(MAX_LAUNCHES))) * 1.0

    def _holds(self, loops: Sequence[Loop], scope: Scope, allowance: Iterator[int]) -> Any:
        if not loops:
            return truth(self.rule(scope)) & (next(allowance, None) is not None)
        counts = np.ceil(loops[0].count(scope))
        holds: Any = np.less_equal(counts, MAX_LAUNCHES)
        for turn in itertools.count():
            if not (holds & (turn < counts)).any():
                break
            inner = self._holds(loops[1:], {**scope, loops[0].counter: float(turn)}, allowance)
            holds = holds & (inner | (turn >= counts))
        return holds
