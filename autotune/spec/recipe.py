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
from autotune.spec.model import MAX_SIZE, Arg, Spec

Rule = tuple[str, str]
"""A label, and what a valid config meets beside the spec's constraints."""


class Launch(NamedTuple):
    """A `Step`, with an expression for each number."""

    kernel: str
    args: tuple[str, ...]
    global_size: list[str]
    local_size: list[str]


class Recipe(NamedTuple):
    rules: list[Rule]
    steps: list[Launch]
    nbytes: dict[str, str]
    """Of each array and `__local` argument."""
    fits: dict[str, list[str]]
    """For each part of each scalar's value, whether its type can hold it."""
    options: list[tuple[str, Sequence[str]]]
    """Each a condition, and the options that it puts before those of the params and defines."""


def lower(spec: Spec, device: Device) -> Recipe:
    """Only the labels depend on the device."""
    local = [f"({part.python})" for part in spec.local_size or ()] or list(spec.locals)
    items = [f"ceil({part.python})" for part in spec.global_size]
    if spec.pad:
        steps = (f"{group} if {group} > 0 and not _nonuniform else 1" for group in local)
        items = [f"roundup({count}, {step})" for count, step in zip(items, steps, strict=True)]
    nbytes = {arg.name: _nbytes(spec, arg) for arg in spec.args if arg.shape}
    options: list[tuple[str, Sequence[str]]] = [("1", spec.options)]
    for name in spec.types:
        for test, dtype, lanes in _typings(spec, Arg("", "in", name)):
            c_name = dtypes.c_name(dtypes.spell(dtype, lanes))
            options.append((test, [f"-D{name}={c_name}", f"-D{name}_IS_{c_name}=1"]))
    return Recipe(
        list(_rules(spec, device, local, nbytes)),
        [Launch(spec.kernel, tuple(arg.name for arg in spec.args), items, local)],
        nbytes,
        {arg.name: list(_fits(spec, arg)) for arg in spec.args},
        options,
    )


def _typings(spec: Spec, arg: Arg) -> list[tuple[str, str, int]]:
    """Each numpy type and number of lanes that an argument can have, after the test for it."""
    choices = spec.types.get(arg.dtype, ())
    typed = [(f"{arg.dtype} == {c!r}", *arg.type_at({arg.dtype: c})) for c in choices]
    return typed or [("1", *arg.type_at({}))]


def _nbytes(spec: Spec, arg: Arg) -> str:
    item = " + ".join(
        f"({test}) * {np.dtype(dtype).itemsize * (lanes + (lanes == 3))}"
        for test, dtype, lanes in _typings(spec, arg)
    )
    return " * ".join([*(f"ceil({part.python})" for part in arg.shape), f"({item})"])


def _fits(spec: Spec, arg: Arg) -> Iterator[str]:
    whole = [(test, np.iinfo(t)) for test, t, _ in _typings(spec, arg) if not t.startswith("float")]
    for part in arg.value:
        tests = (
            f"(not {test} or {ends.min} <= ({part.python}) == floor({part.python}) < {ends.max + 1})"
            for test, ends in whole
            if not (part.text.isdigit() and int(part.text) <= ends.max)  # a double may round it up
        )
        yield " and ".join(tests) or "1"


def _rules(spec: Spec, device: Device, local: list[str], nbytes: dict[str, str]) -> Iterator[Rule]:
    null = "not LOCAL_X > 0 or " if spec.locals else ""
    label = f"the device's limit of {device.max_work_group_size} work items"
    yield label, f"{null}{'*'.join(local)} <= max_work_group_size"
    for axis, (items, group) in enumerate(zip(spec.global_size, local, strict=True)):
        limit = device.max_work_item_sizes[axis]
        label = f"the device's limit of {limit} work items in dimension {axis}"
        yield label, f"{null}1 <= {group} <= _items{axis} and {group} % 1 == 0"
        label = f"the need for the global size '{items.text}' to be positive"
        yield label, f"0 < ({items.python}) < {MAX_SIZE}"
        if not spec.pad:
            label = f"the need for the local size to divide '{items.text}' (see 'pad')"
            yield label, f"{null}_nonuniform or ceil({items.python}) % {group} == 0"
    for arg in spec.args:
        for part in arg.shape:
            label = f"the need for the array '{arg.name}' to have elements"
            yield label, f"0 < ({part.python}) < {MAX_SIZE}"
        for part in arg.value:
            if not part.names.isdisjoint(spec.locals):
                yield f"{arg.name}'s need for a local size", f"abs({part.python}) >= 0"
    if tiles := [nbytes[arg.name] for arg in spec.args if arg.role == Role.LOCAL]:
        label = f"the device's {device.local_mem_size} bytes of local memory"
        yield label, f"{' + '.join(tiles)} <= local_mem_size"
