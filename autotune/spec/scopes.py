"""Trying a spec's expressions before there is a device."""

import ast
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from autotune.errors import SpecError, suggest
from autotune.model.device import Device
from autotune.model.plan import ARRAYS, INPUTS, OUTPUTS, Role
from autotune.spec.expr import Expr, Scope, truth
from autotune.spec.model import Spec

MAX_SCOPES = 4096


def scopes(spec: Spec, varied: Collection[str], limit: int = MAX_SCOPES) -> Iterator[Scope]:
    """Each combination of the varied names' values, with every other name at its first value."""
    choices: dict[str, Any] = {name: [value] for name, value in Device().limits.items()}
    counters = [loop.counter for stage in spec.steps for loop in stage.loops]
    choices |= dict.fromkeys([*spec.locals, *counters], (1,)) | spec.types | spec.params
    choices |= {name: [size[name] for size in spec.sizes] for name in spec.size_names}
    axes = [values if name in varied else values[:1] for name, values in choices.items()]
    for values in itertools.islice(itertools.product(*axes), limit):
        yield {
            name: value if isinstance(value, str) else float(value)
            for name, value in zip(choices, values, strict=True)
        }


def check_fields(spec: Spec) -> None:
    """The rules that span fields."""
    names, where = [arg.name for arg in spec.args], spec.where
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SpecError(f"{where}: args: '{repeated[0]}' is repeated; rename one")
    if not any(arg.role in OUTPUTS for arg in spec.args):
        raise SpecError(f"{where}: args: nothing to check; give one the role out or inout")
    if clash := spec.defines.keys() & spec.params.keys():
        raise SpecError(f"{where}: defines.{min(clash)}: is also a param; keep one")
    searched, buffers = {*spec.params, *spec.locals}, [a.name for a in spec.buffers if not a.image]
    passed = {name for stage in spec.steps for name in stage.args}
    passed |= {arg.same_as for arg in spec.args if arg.name in passed}
    for arg in spec.args:
        if arg.same_as and arg.same_as not in buffers:
            mend = suggest(arg.same_as, buffers)
            raise SpecError(f"{where}: args ({arg.name}).same_as: is no buffer; {mend}")
        if arg.role in ARRAYS and arg.name not in passed:
            raise SpecError(f"{where}: args ({arg.name}): no step takes it; add it to one")
        may_vary = arg.role not in ARRAYS or (arg.role not in INPUTS and spec.finish)
        fixed = [*(() if may_vary else arg.shape), *arg.range, *filter(None, [arg.fill])]
        for part in fixed:
            if varying := part.names & searched:
                mends: dict[str, str] = {Role.OUT: "add a 'finish' step, or make it scratch"}
                mend = mends.get(arg.role, "use only sizes for inputs")
                raise SpecError(f"{part.where}: depends on the param {min(varying)}; {mend}")


def check_words(spec: Spec) -> None:
    """Refuse an expression that is a word, or computes with one, where a number is needed."""
    words = {name for name, values in spec.params.items() if str in map(type, values)}
    words.update(spec.types)
    guards: list[Expr] = []
    for rule in spec.constraints:
        _check_number(spec, rule, words, guards, "test it with == or in, as in MODE == 'fast'")
        guards += [rule] * bool(rule.names & words)
    for part in filter(None, [*spec.expressions, spec.flops, spec.bytes_moved]):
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
    (own,), (foreign,) = spec.steps, other.steps
    grids = own.local_size or (), own.global_size, foreign.global_size
    names = {name for grid in grids for part in grid for name in part.names}
    rules = [rule for rule in spec.constraints if rule.names <= names]
    for scope in scopes(spec, names):
        groups, ours, theirs = (np.ceil([part(scope) for part in grid]) for grid in grids)
        differs = (ours != theirs).any() and groups.all() and not (ours % groups).any()
        if differs and all(truth(rule(scope)) for rule in rules):
            return False
    return True
