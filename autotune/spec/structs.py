"""The types that a spec takes from its source: structs, typedefs and macros."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from autotune.errors import SpecError, suggest
from autotune.spec import dtypes
from autotune.spec.builds import with_build_params, with_overrides
from autotune.spec.expr import Expr, Scope
from autotune.spec.frontend.ask import ask, ask_all
from autotune.spec.frontend.facts import Question, dtype_of
from autotune.spec.members import with_type
from autotune.spec.model import Arg, Spec
from autotune.spec.scopes import scopes
from autotune.spec.settings import options_at

_MAX_BUILDS = 64


def is_foreign(arg: Arg, spec: Spec) -> bool:
    """Whether only the source can tell its type."""
    return arg.struct is None and arg.dtype not in spec.types and not dtypes.parse(arg.dtype)


def _leaves(written: Any) -> Iterator[Expr]:
    if isinstance(written, Expr):
        yield written
    else:
        for part in written.values() if isinstance(written, dict) else written or ():
            yield from _leaves(part)


def with_source_types(given: Spec, code: str, words: Collection[str]) -> Spec:
    """`given` has all of its args in one list still, and does not know its build params."""
    flat = (arg._replace(value=(*arg.value, *_leaves(arg.written))) for arg in given.args)
    spec = with_overrides(with_build_params(given._replace(args=tuple(flat)), code, words))
    users = {arg.dtype: arg.name for arg in spec.args if is_foreign(arg, spec)}
    first = next(scopes(spec, ()))
    question = Question(spec.source, options_at(spec, first), (), tuple(users))
    facts = ask(question, f"{spec.where}: source")
    for name, user in users.items():
        where = f"{spec.where}: args ({user}).dtype"
        if name not in facts.types:
            mend = suggest(name, [*facts.types, *dtypes.C_NAMES])
            mend = f"mend this first: {facts.errors[0]}" if facts.errors else mend
            raise SpecError(f"{where}: the source has no type '{name}'; {mend}")
        causes = facts.type_macros[name] & {*spec.build_params, *spec.defines, *spec.types}
        causes |= spec.flags | {t for t in spec.types if _tests(t, facts.type_macros[name])}
        builds = dict.fromkeys(options_at(spec, scope) for scope in _variants(spec, first, causes))
        others = tuple(question._replace(options=o) for o in builds if o != question.options)
        for other in ask_all(others, f"{spec.where}: source") if others else ():
            # A build that does not compile is never launched.
            if other.types.get(name, facts.types[name]) != facts.types[name]:
                raise SpecError(
                    f"{where}: the layout of {name} changes with {', '.join(sorted(causes))}; give "
                    "that one value, or write the argument with plain types or a type variable"
                )

    def typed(arg: Arg) -> Arg:
        if not is_foreign(arg, spec):
            return arg
        layout = dtype_of(facts.types[arg.dtype])
        if not layout.names and (
            layout.base.names or layout.shape[1:] or not _is_vector(layout.shape)
        ):
            mend = "give the type of its elements, and their number in the shape"
            raise SpecError(
                f"{spec.where}: args ({arg.name}).dtype: {arg.dtype} is an array; {mend}"
            )
        return with_type(arg, layout, spec.where)

    return given._replace(args=tuple(map(typed, given.args)))


def _is_vector(shape: tuple[int, ...]) -> bool:
    return shape in ((), (2,), (3,), (4,), (8,), (16,))


def _tests(variable: str, names: Collection[str]) -> bool:
    return any(name.startswith(f"{variable}_IS_") for name in names)


def _variants(spec: Spec, first: Scope, causes: Collection[str]) -> Iterator[Scope]:
    """Each cause alone at each of its values, and then together."""
    computed = {name: spec.defines[name] for name in causes if name in spec.defines}
    varied = {*causes, *(name for define in computed.values() for name in define.names)}
    for name in sorted(varied):
        yield from itertools.islice(scopes(spec, [name]), _MAX_BUILDS)
        if name in spec.size_names or name in spec.locals:  # any other may be asked for later
            yield {**first, name: 2 * float(first[name]) + 1}
    yield from itertools.islice(scopes(spec, varied), _MAX_BUILDS)
