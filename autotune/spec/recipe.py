"""A spec's launch rules as plain expressions. `Planner` evaluates them, and a C header prints them.

Beside the spec's own names they use the device's `_items0` to `_items2` and `_nonuniform`. A NULL
local size is NaN, for which every comparison is false.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autotune.model.device import Device
from autotune.model.plan import Role
from autotune.spec import dtypes
from autotune.spec.loops import MAX_LAUNCHES
from autotune.spec.model import MAX_SIZE, Arg, Loop, Spec, Stage


class Rule(NamedTuple):
    """What a valid config meets beside the spec's constraints, in each round of the loops."""

    label: str
    test: str
    loops: tuple[Loop, ...] = ()


class Launch(NamedTuple):
    """The sizes of a `Step`, with an expression for each number."""

    global_size: list[str]
    local_size: list[str]
    global_offset: list[str]


class Recipe(NamedTuple):
    rules: list[Rule]
    steps: list[Launch]
    options: list[tuple[str, Sequence[str]]]
    """Each a condition, and the options that it puts before those of the params and defines."""


def lower(spec: Spec, device: Device) -> Recipe:
    """Only the labels depend on the device."""
    macros = {*spec.build_params, *spec.defines, *spec.types} - spec.flags - spec.variables
    fixed = [
        word for word in spec.options if word.partition("=")[0].removeprefix("-D") not in macros
    ]
    options: list[tuple[str, Sequence[str]]] = [("1", fixed)]
    for name, choices in spec.types.items():
        for choice in choices:
            c_name = dtypes.c_name(choice)
            word = choice if choice.startswith(tuple(dtypes.STORED_AS)) else c_name
            options.append(
                (f"{name} == {choice!r}", [f"-D{name}={c_name}", f"-D{name}_IS_{word}=1"])
            )
    rules = [rule for stage in spec.steps for rule in _rules_of(spec, device, stage)]
    rules += [Rule(*rule) for arg in spec.buffers for rule in _needs(spec, arg)]
    return Recipe(list(dict.fromkeys(rules)), list(map(_launch, spec.steps)), options)


def _launch(stage: Stage) -> Launch:
    local = [f"({part.python})" for part in stage.local_size or ()] or list(stage.locals)
    items = [f"ceil({part.python})" for part in stage.global_size]
    if stage.pad:
        steps = (f"{group} if {group} > 0 and not _nonuniform else 1" for group in local)
        items = [f"roundup({count}, {step})" for count, step in zip(items, steps, strict=True)]
    return Launch(items, local, [part.python for part in stage.global_offset])


def _typings(spec: Spec, arg: Arg) -> list[tuple[str, str, int]]:
    """Each numpy type and number of lanes that an argument can have, after the test for it."""
    choices = spec.types.get(arg.dtype, ())
    typed = [(f"{arg.dtype} == {c!r}", *arg.type_at({arg.dtype: c})) for c in choices]
    return typed or [("1", *arg.type_at({}))]


def _itemsize(spec: Spec, arg: Arg) -> str:
    typings = _typings(spec, arg)
    return " + ".join(f"({test}) * {np.dtype(t).itemsize * lanes}" for test, t, lanes in typings)


def extents(arg: Arg) -> list[str]:
    """Scratch that only a step which is not run would use still has to exist."""
    form = "max(1, ceil({}))" if arg.role == Role.SCRATCH else "ceil({})"
    return [form.format(part.python) for part in arg.shape]


def nbytes(spec: Spec, arg: Arg) -> str:
    """Of an array or a `__local` argument, without its offset; 0 for any other."""
    return " * ".join([*extents(arg), f"({_itemsize(spec, arg)})"]) if arg.shape else "0"


def offset(spec: Spec, arg: Arg) -> str:
    """A slot's, in bytes."""
    array = next((other for other in spec.args if other.name == arg.same_as), arg)
    own = f"({arg.offset.python}) * ({_itemsize(spec, array)})" if arg.offset else "0"
    return own if array is arg or not arg.offset else f"{own} + {offset(spec, array)}"


def fits(spec: Spec, arg: Arg) -> Iterator[str]:
    """For each part of a scalar's value, whether its type can hold it."""
    for at, part in enumerate(arg.value):
        types = [("1", arg.members[at].dtype, 1)] if arg.members else _typings(spec, arg)
        floating = arg.dtype.startswith("bfloat")
        whole = [(test, np.iinfo(t)) for test, t, _ in types if "int" in t and not floating]
        tests = (
            f"(not {test} or {ends.min} <= ({part.python}) == floor({part.python}) < {ends.max + 1})"
            for test, ends in whole
            if not (part.text.isdigit() and int(part.text) <= ends.max)  # a double may round it up
        )
        yield " and ".join(tests) or "1"


def _rules_of(spec: Spec, device: Device, stage: Stage) -> Iterator[Rule]:
    where = f" in the step {stage.name}" * bool(spec.steps[1:])
    for at, loop in enumerate(stage.loops):
        label = f"the limit of {MAX_LAUNCHES:,} rounds{where}"
        yield Rule(label, f"({loop.count.python}) <= {MAX_LAUNCHES}", stage.loops[:at])
    unless = f"not ({stage.when.python}) or " if stage.when else ""
    if stage.when and not stage.when.names.isdisjoint(spec.locals):
        names = sorted(stage.when.names & {*spec.locals})
        yield Rule(f"the need for a local size{where}", " and ".join(f"{n} > 0" for n in names))
    for label, test in _launch_rules(spec, device, stage):
        yield Rule(label + where, f"{unless}({test})" if unless else test, stage.loops)


def _launch_rules(spec: Spec, device: Device, stage: Stage) -> Iterator[tuple[str, str]]:
    local, args = _launch(stage).local_size, spec.args_of(stage)
    null = f"not {stage.locals[0]} > 0 or " if stage.locals else ""
    label = f"the device's limit of {device.max_work_group_size} work items"
    yield label, f"{null}{'*'.join(local)} <= max_work_group_size"
    for axis, (items, group) in enumerate(zip(stage.global_size, local, strict=True)):
        limit = device.max_work_item_sizes[axis]
        label = f"the device's limit of {limit} work items in dimension {axis}"
        yield label, f"{null}1 <= {group} <= _items{axis} and {group} % 1 == 0"
        label = f"the need for the global size '{items.text}' to be positive"
        yield label, f"0 < ({items.python}) < {MAX_SIZE}"
        if not stage.pad:
            label = f"the need for the local size to divide '{items.text}' (see 'pad')"
            yield label, f"{null}_nonuniform or ceil({items.python}) % {group} == 0"
    for part in stage.global_offset:
        yield f"the need for the global offset '{part.text}' to be whole", _is_count(part.python)
    yield from (rule for arg in args if arg not in spec.buffers for rule in _needs(spec, arg))
    if tiles := [nbytes(spec, arg) for arg in args if arg.role == Role.LOCAL]:
        label = f"the device's {device.local_mem_size} bytes of local memory"
        yield label, f"{' + '.join(tiles)} <= local_mem_size"


def _is_count(text: str) -> str:
    return f"0 <= ({text}) == floor({text}) < {MAX_SIZE}"


def _needs(spec: Spec, arg: Arg) -> Iterator[tuple[str, str]]:
    for text in extents(arg):
        yield f"the need for the array '{arg.name}' to have elements", f"0 < {text} < {MAX_SIZE}"
    for part in arg.value:
        if not part.names.isdisjoint(spec.locals):
            yield f"{arg.name}'s need for a local size", f"abs({part.python}) >= 0"
    if arg.offset:
        yield f"the need for the offset of '{arg.name}' to be whole", _is_count(arg.offset.python)
    for array in (other for other in spec.args if arg.offset and other.name == arg.same_as):
        end = f"{offset(spec, array)} + {nbytes(spec, array)}"
        yield (
            f"the need for '{arg.name}' to start within '{array.name}'",
            f"{offset(spec, arg)} < {end}",
        )
