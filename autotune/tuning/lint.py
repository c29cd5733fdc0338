"""Mistakes that a driver accepts in silence, or reports only by a number: arguments that do not fit."""

from __future__ import annotations

import re
from functools import cache, partial
from typing import Any

import numpy as np

from autotune.backend.connection import Connection
from autotune.backend.protocol import Build
from autotune.errors import SpecError, suggest
from autotune.model.failure import Failure
from autotune.model.plan import IMAGE_RANKS, Plan, Role, Slot
from autotune.model.trial import Config, Size
from autotune.spec import dtypes
from autotune.spec.agreement import holds, lacks_fourth_lane, misread_image, reinterprets
from autotune.spec.expr import Expr
from autotune.spec.frontend.facts import (
    IMAGE,
    OTHER,
    POINTER,
    SAMPLER,
    VALUE,
    Facts,
    Kernel,
    NoClangError,
    Parameter,
    Question,
    dtype_of,
)
from autotune.spec.model import Arg
from autotune.spec.planner import Planner
from autotune.spec.source import without_comments, words_in
from autotune.spec.space import default_config
from autotune.spec.views import same_struct

_KINDS: dict[str, str] = {Role.SCALAR: VALUE, Role.SAMPLER: SAMPLER, Role.LOCAL: "local"}
_MENDS = {
    "local": "role: local and a shape",
    POINTER: "a role and a shape, or 'value: null'",
    VALUE: "a value",
    IMAGE: "a role, a shape and 'image: true'",
    SAMPLER: "'sampler: true'",
}


def lint(connection: Connection, planner: Planner, size: Size, config: Config) -> None:
    """Where the device's compiler may read the source otherwise, it has to confirm a mistake."""
    if (spec := planner.spec).is_binary:
        return
    from autotune.spec.frontend.parse import parse

    plan, device = planner.plan(size, config), planner.device
    version = re.search(r"(\d)\.(\d)", f"{device.device_version} 1.2")
    assert version
    number = 100 * int(version[1]) + 10 * int(version[2])
    question = Question(spec.source, " ".join(plan.options), (), (), device.extensions, number)
    try:
        facts = parse(question)
    except NoClangError:
        return
    given = words_in(question.options.replace("-D", " "))
    sure = not (facts.errors or facts.tested - facts.defined.keys() - given)
    for at, stage in enumerate(spec.steps):
        where = spec.where + f": steps ({stage.kernel})" * bool(spec.steps[1:])
        if not (kernel := facts.kernels.get(stage.kernel)):
            code = re.sub(r"(?m)^#line .*", "", without_comments(spec.source))
            if stage.kernel not in words_in(code) and (sure or "##" not in code):
                hint = suggest(stage.kernel, facts.kernels)
                raise SpecError(f"{where}: kernel: the source has no '{stage.kernel}'; {hint}")
            continue
        args, taken = spec.args_of(stage), kernel.parameters
        step = next((step for step in plan.steps if step.stage == at), None)
        mistakes = []
        if len(taken) != len(args):
            counts = f"{len(taken)} ({', '.join(p.name for p in taken)}), not {len(args)}"
            mistakes.append(f"args: the kernel takes {counts}; list each, in order")
        elif step:
            study = cache(partial(parse, question._replace(bodies=(kernel.name,))))
            for index, (arg, slot) in enumerate(zip(args, plan.args_of(step), strict=True)):
                why = _wrong_kind(taken[index], slot) or _wrong_value(taken[index], arg, slot)
                if not why and (why := _wrong_elements(taken[index], arg, slot)):
                    whole = study().kernels.get(kernel.name, kernel)
                    why *= not reinterprets(whole, index, np.dtype(slot.dtype))
                if not why and slot.image:
                    why = _wrong_texels(study(), kernel.name, index, slot, spec.source)
                mistakes += [f"args ({slot.name}): {why}"] * bool(why)
        if mistakes and (sure or _confirmed(connection, spec.source, plan, kernel)):
            raise SpecError("\n".join(f"{where}: {mistake}" for mistake in mistakes[:4]))


def _wrong_kind(parameter: Parameter, slot: Slot) -> str:
    kind = "local" if parameter.space == "local" else parameter.kind
    if kind not in (OTHER, IMAGE if slot.image else _KINDS.get(slot.role, POINTER)):
        return (
            f"to fit the kernel's '{parameter.name}', give it {_MENDS[kind]}; is the order right?"
        )
    if parameter.image in IMAGE_RANKS and parameter.image != slot.image:
        mend = f"write 'image: {parameter.image}', with {IMAGE_RANKS[parameter.image]} axes"
        return f"the kernel takes '{parameter.type} {parameter.name}'; {mend}"
    return ""


def _disagreement(parameter: Parameter, arg: Arg, slot: Slot) -> str:
    declared = f"{parameter.type} {'*' * (parameter.kind == POINTER)}{parameter.name}"
    ours = f"{slot.nbytes} bytes" if arg.dtype == "bytes" else arg.dtype
    ours += "" if arg.struct is not None or dtypes.parse(ours) else f" ({slot.dtype})"
    layout = dtype_of(parameter.layout)
    mend = parameter.type if layout.names else dtypes.spell(layout.base.name, (*layout.shape, 1)[0])
    return (
        f"dtype is {ours}, but the kernel takes '{declared}' and would read garbage; write {mend}"
    )


def _wrong_value(parameter: Parameter, arg: Arg, slot: Slot) -> str:
    if parameter.kind != VALUE or parameter.layout is None:
        return ""
    layout = dtype_of(parameter.layout)
    fits = slot.nbytes == (4 * layout.base.itemsize if layout.shape == (3,) else layout.itemsize)
    if arg.struct is None and not layout.names:
        fits = fits and (layout.base.kind == "f") == slot.dtype.startswith("float")
    return "" if fits else _disagreement(parameter, arg, slot)


def _wrong_elements(parameter: Parameter, arg: Arg, slot: Slot) -> str:
    if parameter.kind != POINTER or parameter.layout is None or not slot.shape:
        return ""
    layout, ours = dtype_of(parameter.layout), np.dtype(slot.dtype)
    if slot.role in (Role.LOCAL, Role.SCRATCH, Role.ALIAS):  # only their room matters
        return ""
    if arg.struct is None and lacks_fourth_lane(layout, ours, slot.shape):
        room = f"a {parameter.type} takes the room of 4 {dtypes.c_name(ours.name)}s"
        return f"has rows of 3, but {room}; make its last axis 4"
    if arg.struct is not None:
        fits = not layout.names or same_struct(arg.struct, layout)
    elif layout.names:
        fits = ours.itemsize == 1 or (slot.offset + slot.nbytes) % layout.itemsize == 0
    else:
        fits = holds(layout.base, ours, slot.element)
    return "" if fits else _disagreement(parameter, arg, slot)


def _wrong_texels(facts: Facts, name: str, index: int, slot: Slot, source: str) -> str:
    fractions = slot.normalized or slot.dtype.startswith("float")
    suitable = "_image[fh]" if fractions else "_imageu?i"
    if (facts.errors or facts.device_dependent) and re.search(rf"{suitable}\b|##", source):
        return ""  # the device's compiler may see a call that we do not
    if name not in facts.kernels or not (
        call := misread_image(facts.kernels[name], index, fractions)
    ):
        return ""
    if slot.dtype.endswith(("int8", "int16")):
        mend = f"'normalized: {str(not slot.normalized).lower()}'"
    else:
        mend = f"a dtype of {'integers' if fractions else 'floats'}"
    ours = "normalised " * slot.normalized + slot.dtype
    return f"dtype is {ours}, but the kernel uses {call} on it, which gives garbage; write {mend}"


def _confirmed(connection: Connection, source: str, plan: Plan, kernel: Kernel) -> bool:
    """Whether the device's compiler takes the kernel's declaration again, as we have read it."""
    declared, sizes = [], []
    for parameter in kernel.parameters:
        name, layout = parameter.type, parameter.layout and dtype_of(parameter.layout)
        if layout is not None and (layout.base.names or layout.shape[1:] or "atomic" in name):
            sizes.append(f"sizeof({name}) == {layout.itemsize}")
        elif layout is not None and layout.base.kind != "b":
            name = dtypes.c_name(dtypes.spell(layout.base.name, (*layout.shape, 1)[0]))
        if parameter.kind == POINTER:
            name = f"{parameter.qualifiers} {name} *"
        declared.append(f"{parameter.qualifiers} {name}" if parameter.image else name)
    probe = f"{source}\n\n__kernel void {kernel.name}({', '.join(declared) or 'void'});\n"
    probe += f"typedef char autotune_sizes[{' && '.join(sizes) or 1} ? 1 : -1];\n"
    try:
        connection.call(Build(connection.task(probe, plan)))
    except Failure:
        return False
    return True


def with_required_group(connection: Connection, planner: Planner, size: Size) -> Planner:
    """Narrow each local size to a `reqd_work_group_size` that only the compiler could work out."""
    spec = planner.spec
    if not spec.locals or "reqd_work_group_size" not in spec.source:
        return planner
    plan = planner.plan(size, default_config(planner, size))
    try:
        built = connection.call(Build(connection.task(spec.source, plan)))
    except Failure:
        return planner
    params: dict[str, Any] = {}
    by_kernel = dict(zip(plan.kernels, built.resources, strict=True))
    for step in plan.steps:
        resources = by_kernel[step.kernel]
        group = dict(
            zip(spec.steps[step.stage].locals, resources.required_group or (), strict=False)
        )
        if planner.null_allowed or step.local_size != tuple(group.values()):
            params |= {name: (int(items),) for name, items in group.items()}
    firsts = (group[0] for group in spec.groups if group[0] in params)
    not_null = [Expr(f"{name} > 0", spec.locals, spec.where) for name in firsts]
    narrowed = spec._replace(
        params=spec.params | params, constraints=(*spec.constraints, *not_null)
    )
    return Planner(narrowed, planner.device) if params else planner
