"""Trying a spec's expressions before there is a device."""

import ast
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from autotune.errors import SpecError
from autotune.model.device import Device
from autotune.spec.expr import Expr, Scope, truth
from autotune.spec.model import Spec

MAX_SCOPES = 4096


def scopes(spec: Spec, varied: Collection[str], limit: int = MAX_SCOPES) -> Iterator[Scope]:
    """Each combination of the varied names' values, with every other name at its first value."""
    choices: dict[str, Any] = {name: [value] for name, value in Device().limits.items()}
    choices |= dict.fromkeys(spec.locals, (1,)) | spec.types | spec.params
    choices |= {name: [size[name] for size in spec.sizes] for name in spec.size_names}
    axes = [values if name in varied else values[:1] for name, values in choices.items()]
    for values in itertools.islice(itertools.product(*axes), limit):
        yield {
            name: value if isinstance(value, str) else float(value)
            for name, value in zip(choices, values, strict=True)
        }


def check_words(spec: Spec) -> None:
    """Refuse an expression that is a word, or computes with one, where a number is needed."""
    words = {name for name, values in spec.params.items() if str in map(type, values)}
    words.update(spec.types)
    guards: list[Expr] = []
    for rule in spec.constraints:
        _check_number(spec, rule, words, guards, "test it with == or in, as in MODE == 'fast'")
        guards += [rule] * bool(rule.names & words)
    parts = [*spec.global_size, *(spec.local_size or ()), spec.flops, spec.bytes_moved]
    parts += [part for arg in spec.args for part in (*arg.shape, *arg.value, *arg.range, arg.fill)]
    for part in filter(None, parts):
        _check_number(spec, part, words, guards, "give a number, as in 4 if MODE == 'fast' else 1")


def _check_number(spec: Spec, part: Expr, words: set[str], guards: list[Expr], mend: str) -> None:
    if part.names.isdisjoint(words) and "'" not in part.canonical:
        return
    varied = part.names if isinstance(part.tree, ast.IfExp) else part.names & words
    for scope in scopes(spec, varied, 256):
        try:
            if isinstance(value := part(scope), str):
                raise SpecError(f"{part.where}: '{part.text}' gives the word '{value}'; {mend}")
        except SpecError:
            if all(truth(guard(scope)) for guard in guards):
                raise


def launches_alike(spec: Spec, other: Spec) -> bool:
    """Whether each valid config of a spec has the same global size in the other."""
    grids = spec.local_size or (), spec.global_size, other.global_size
    names = {name for grid in grids for part in grid for name in part.names}
    rules = [rule for rule in spec.constraints if rule.names <= names]
    for scope in scopes(spec, names):
        groups, ours, theirs = (np.ceil([part(scope) for part in grid]) for grid in grids)
        differs = (ours != theirs).any() and groups.all() and not (ours % groups).any()
        if differs and all(truth(rule(scope)) for rule in rules):
            return False
    return True
