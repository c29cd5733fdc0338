"""A spec made in Python, from source text and example arguments."""

import inspect
import keyword
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from autotune.errors import SpecError, suggest
from autotune.model.plan import Role
from autotune.spec import dtypes, examples, fields, lengths, options, spelling
from autotune.spec.builds import is_declared
from autotune.spec.examples import Keys
from autotune.spec.expr import Expr
from autotune.spec.frontend.ask import ask
from autotune.spec.frontend.facts import (
    IMAGE,
    POINTER,
    SAMPLER,
    Facts,
    Kernel,
    Question,
    entry_point,
)
from autotune.spec.keys import KEYS
from autotune.spec.model import LOCALS, Spec
from autotune.spec.read import make_spec
from autotune.spec.source import substitute, without_comments, words_in
from autotune.spec.views import Array

_WHERE = "the source text"
_Use = tuple[Kernel, int]
"""A kernel, and which of its parameters an argument is."""


def from_source(
    source: str,
    args: Mapping[str, Any] | Sequence[Any] | None = None,
    reference: Callable[..., Any] | None = None,
    global_size: Any = None,
    *,
    kernel: str | None = None,
    outputs: Sequence[str] | None = None,
    widen: bool = True,
    size_args: Sequence[str] | None = None,
    **keys: Any,
) -> Spec:
    """A spec for `tune`, `load` and `lookup`.

    `args` are numpy arrays, numbers, structs and None for NULL, in the kernel's order or by its
    names; a dict such as `{"role": "local", ...}` is taken as in a YAML spec. Without a `reference`,
    the default config's output stands in. `global_size` is numbers, or expressions over the integer
    arguments and params. `outputs` names the arrays to check. `widen=False` says that the kernel is
    only for data like the examples. `size_args` names the integers that follow the arrays' shapes.
    Other keywords (`params`, `pad`, `steps`...) are a spec's keys.
    """
    if unknown := keys.keys() - KEYS.keys():
        mend = suggest(min(unknown), [*KEYS, "global_size", "outputs", "widen", "size_args"])
        raise SpecError(f"{_WHERE}: '{min(unknown)}' is no option; {mend}")
    steps = list(_launches(keys.get("steps")))
    if args is None or (global_size is None and not steps):
        raise SpecError(f"{_WHERE}: pass args and global_size with it")
    if reference is not None and not callable(reference):
        raise SpecError(f"{_WHERE}: reference: give a function, or leave it out")
    code = without_comments(source)
    facts = ask(Question(source, _first_options(keys, args, code)), _WHERE)
    values, uses = _bound(facts, args, steps, kernel)
    first = {name: used[0][0].parameters[used[0][1]] for name, used in uses.items()}
    arrays = {
        name: np.asarray(value.get() if hasattr(value, "base_data") else value)
        for name, value in values.items()
        if value is not None and not isinstance(value, Mapping)
        if name in first and first[name].kind in (POINTER, IMAGE)
    }
    counts = {name: int(v) for name, v in values.items() if isinstance(v, int | np.integer)}
    launches = steps or [{"global": global_size, "global_offset": keys.get("global_offset")}]
    grid = [
        n
        for s in launches
        for key in ("global", "global_offset")
        for n in fields.listed(s.get(key))
    ]
    axes = {length for array in arrays.values() for length in array.shape}

    def is_size(name: str) -> bool:
        return all(lengths.is_size(*use, code) for use in uses.get(name, ()))

    if size_args is None:
        following = lengths.inferred(counts, axes, grid, is_size)
    else:
        following = lengths.stated(
            [*map(str, fields.listed(size_args))], counts, axes, grid, _WHERE
        )
    sizes = {counts[name]: name for name in reversed(following)}
    spelled = {name: sizes[n] if name in following else str(n) for name, n in counts.items()}
    taken = _taken(reference)

    def over_sizes(item: Any) -> Any:
        if isinstance(item, str):
            return substitute(item, spelled)
        return item if callable(item) else sizes.get(int(item), int(item))

    def describe(name: str, value: Any) -> Keys:
        where = f"{_WHERE}: args ({name})"
        if name not in first or examples.is_written_out(first[name], value):
            return dict(value) if isinstance(value, Mapping) else {"dtype": "int64", "value": value}
        if first[name].kind == SAMPLER or first[name].space == "local":
            local = {"role": "local", "dtype": "float32", "shape": ["LOCAL_X"]}
            raise SpecError(
                f"{where}: give a dict, as in {local if first[name].space else {'sampler': True}}"
            )
        if value is None:
            return {"value": None}
        if name not in arrays:
            found = examples.scalar_keys(first[name], value, where)
            plain = type(value) is int and value < 2**31 and found["dtype"] == "uint32"
            if plain and not spelling.shows_type(uses[name][0][0], first[name], code):
                found["dtype"] = "int32"
            return found | ({"value": spelled[name]} if name in spelled else {})
        found, arrays[name] = examples.array_keys(first[name], arrays[name], over_sizes, where)
        for used in uses[name] if _is_settled(facts, keys) else ():
            examples.check_elements(*used, as_given[name], where)
            found |= examples.fraction_keys(*used, as_given[name])
        return found | {"role": _role(name, uses[name], facts, code, taken, outputs)}

    as_given = dict(arrays)
    described = {name: {"name": name, **describe(name, value)} for name, value in values.items()}
    _join_aliases(described, as_given, taken or ())
    given = {n: a for n, a in arrays.items() if described[n].get("role") in (Role.IN, Role.INOUT)}

    def inputs(**size: int) -> dict[str, Any]:
        """At another size, floats are repeated or cut. Integers may be indices, so they stay."""
        now = {length: size[name] for length, name in sizes.items()}
        return given | {
            name: np.resize(array, [now.get(n, int(n)) for n in array.shape])
            for name, array in given.items()
            if array.dtype.kind in "fc"
        }

    def launch(step: Mapping[str, Any]) -> Keys:
        found = dict(step)
        for key in (key for key in ("global", "global_offset") if step.get(key) is not None):
            found[key] = [*map(over_sizes, fields.listed(step[key]))]
        return found | ({"steps": [*map(launch, step["steps"])]} if "steps" in step else {})

    name = steps[0]["kernel"] if steps else entry_point(facts, kernel, _WHERE).name
    data = keys | launch({"steps": keys["steps"]} if steps else {"kernel": name, **launches[0]})
    data |= {
        "reference": reference,
        "inputs": inputs,
        "args": [*described.values()],
        "sizes": [{name: length for length, name in sizes.items()}],
        "constraints": [*map(over_sizes, fields.listed(keys.get("constraints")))],
    }
    spec = make_spec(data, kernel or name, _WHERE, None, source)
    return spec._replace(examples=frozenset(given if widen else ()))


def _launches(steps: Any) -> Iterator[Mapping[str, Any]]:
    for step in fields.listed(steps):
        place = fields.Place(f"{_WHERE}: steps")
        if "steps" in fields.mapping(step, place):
            yield from _launches(step["steps"])
        elif lacking := {"kernel", "args", "global"} - step.keys():
            raise place.error(f"'{min(lacking)}' is missing from one; add it")
        else:
            yield step


def _first_options(keys: Keys, args: Any, code: str) -> str:
    """Those of the first config, as far as they can be known before there is a spec."""
    place = fields.Place(_WHERE, joint=": ")
    words = options.split(KEYS["options"].read(keys.get("options"), place), f"{_WHERE}: options")
    params = KEYS["params"].read(keys.get("params"), place.at("params"))
    scope: Keys = dict.fromkeys(words_in(code) & {*LOCALS}, 1)
    scope |= {name: values[0] for name, values in params.items()}
    macros = {name: value for name, value in scope.items() if not is_declared(name, code)}
    for name, choices in fields.mapping(keys.get("types"), place.at("types")).items():
        with suppress(KeyError, IndexError):
            scope[name] = str(fields.listed(choices)[0])
            macros |= {name: (c_name := dtypes.c_name(scope[name])), f"{name}_IS_{c_name}": 1}
    for name, define in fields.mapping(keys.get("defines"), place.at("defines")).items():
        macros[name] = 1
        with suppress(SpecError):
            known = {k: v if isinstance(v, str) else float(v) for k, v in scope.items()}
            value = Expr(define, known, _WHERE)(known)
            macros[name] = value if isinstance(value, str) else f"{value + 0.0:.17g}"
    flags = {n for n in params if options.is_flags(params[n], n, words_in(code))}
    given = [str(v) if n in flags else f'-D{n}="{v}"' for n, v in macros.items()]
    return " ".join([*(f"'{word}'" for word in words), *given])


def _is_settled(facts: Facts, keys: Keys) -> bool:
    """Whether every device reads the source as we did. If not, tuning asks the device."""
    chosen = (name for key in ("params", "types", "defines") for name in keys.get(key) or ())
    return not (facts.errors or facts.device_dependent or facts.defined.keys() & {*chosen})


def _bound(
    facts: Facts, args: Any, steps: Sequence[Mapping[str, Any]], wanted: str | None
) -> tuple[Keys, dict[str, list[_Use]]]:
    """The values by name, and where each is passed."""
    if not steps:
        kernel = entry_point(facts, wanted, _WHERE)
        names = [parameter.name for parameter in kernel.parameters]
        by_name = isinstance(args, Mapping)
        values = (
            {_unescaped(k): v for k, v in args.items()}
            if by_name
            else dict(zip(names, args, strict=False))
        )
        if len(args) != len(names) or values.keys() != {*names}:
            raise SpecError(
                f"{_WHERE}: args: {kernel.name} takes {', '.join(names)}; give each once"
            )
        return {n: values[n] for n in names}, {n: [(kernel, at)] for at, n in enumerate(names)}
    if not isinstance(args, Mapping):
        raise SpecError(f"{_WHERE}: args: with steps, give a dict of the names that the steps use")
    uses: dict[str, list[_Use]] = {}
    for step in steps:
        kernel, passed = entry_point(facts, step["kernel"], _WHERE), fields.listed(step["args"])
        if len(passed) != len(kernel.parameters):
            names = [parameter.name for parameter in kernel.parameters]
            raise SpecError(f"{_WHERE}: steps: {kernel.name} takes {', '.join(names)}; list each")
        for at, name in enumerate(passed):
            uses.setdefault(name, []).append((kernel, at))
    return dict(args), uses


def _unescaped(name: str) -> str:
    return name[:-1] if re.fullmatch(r"\w+_", name) and keyword.iskeyword(name[:-1]) else name


def _taken(reference: Callable[..., Any] | None) -> set[str] | None:
    return (
        None if reference is None else {*map(_unescaped, inspect.signature(reference).parameters)}
    )


def _role(
    name: str,
    uses: list[_Use],
    facts: Facts,
    code: str,
    taken: Collection[str] | None,
    outputs: Sequence[str] | None,
) -> str:
    """`taken` are the names that the reference takes, if there is one."""
    parameters = [kernel.parameters[at] for kernel, at in uses]
    first, writes = parameters[0], any(parameter.writes for parameter in parameters)
    role: str = Role.IN if not writes else Role.INOUT if first.reads else Role.OUT
    if uses[1:]:
        between = role == Role.OUT and not parameters[-1].writes
        if name not in outputs if outputs is not None else between:
            return Role.SCRATCH if role == Role.OUT else role
    elif shown := spelling.shown_role(uses[0][0], first, code):
        # The text shows the other configs' branches too, but mixes up the kernels of one source.
        doubted = (
            writes and not facts.errors
            if shown == Role.IN
            else not writes and len(facts.kernels) > 1
        )
        role = role if doubted or (taken is None and role == Role.INOUT) else shown
    elif taken is not None and writes:
        role = Role.OUT if name not in taken else Role.IN if facts.errors else Role.INOUT
    if outputs is not None:
        role = Role.IN if name not in outputs else Role.INOUT if role == Role.INOUT else Role.OUT
    return Role.INOUT if role == Role.OUT and name in (taken or ()) else role


def _join_aliases(
    described: dict[str, Keys], arrays: dict[str, Array], taken: Collection[str]
) -> None:
    """Where the kernel writes memory that it also gets under another name, it is one buffer."""
    buffers = [name for name in arrays if "image" not in described[name]]
    buffers.sort(key=lambda name: (-arrays[name].nbytes, name not in taken))
    for at, name in enumerate(buffers):
        for whole in (other for other in buffers[:at] if "role" in described[other]):
            start = examples.place_in(arrays[name], arrays[whole])
            roles = {described[whole]["role"], described[name]["role"]}
            if start is not None and roles != {Role.IN}:
                described[whole]["role"] = min(roles) if len(roles) == 1 else Role.INOUT
                described[name] = {"name": name, "same_as": whole} | (
                    {"offset": start} if start else {}
                )
                break
