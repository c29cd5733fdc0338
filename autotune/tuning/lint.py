"""Mistakes that a driver accepts in silence: an overridden param, a scalar of another type."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from autotune.backend.connection import Connection
from autotune.backend.protocol import Build
from autotune.errors import SpecError, suggest
from autotune.model.failure import Failure
from autotune.model.plan import Role, Slot
from autotune.model.trial import Config, Size
from autotune.spec import dtypes
from autotune.spec.expr import Expr
from autotune.spec.planner import Planner
from autotune.spec.signature import Parameter, kernels_in
from autotune.spec.source import without_comments, words_in
from autotune.spec.space import default_config

_MENDS = {"local": "role: local and a shape", "array": "a role and a shape", "scalar": "a value"}


def lint(connection: Connection, planner: Planner, size: Size, config: Config) -> None:
    """What the text alone cannot settle is put to the compiler, as lines that fail to compile."""
    if (spec := planner.spec).is_binary:
        return
    code, plan = without_comments(spec.source), planner.plan(size, config)
    kernels = kernels_in(code)
    if spec.kernel not in words_in(code) and "##" not in code:
        hint = suggest(spec.kernel, kernels)
        raise SpecError(f"{spec.where}: kernel: the source has no '{spec.kernel}'; {hint}")
    questions = {}
    if spec.kernel in kernels and (parameters := kernels[spec.kernel]) is not None:
        questions = dict(_type_questions(spec.where, parameters, (*plan.args_of(plan.steps[0]),)))

    names = "|".join([*spec.build_params, *spec.defines, *spec.types]) or "$^"
    definition = re.compile(rf"(?m)^[ \t]*#[ \t]*define[ \t]+({names})\b(?:.*\\\n)*.*")
    guarded = rf"#\s*(?:ifndef\s+|if\s*!\s*defined\s*\(?\s*)({names})\s*\)?\s*#\s*define\s+\1\b"
    if not questions and len(definition.findall(code)) == len(re.findall(guarded, code)):
        return
    probe = definition.sub(r"#error autotune_overrides_\1_", code) + "".join(questions.values())

    def log_of(config: Config) -> str:
        own = plan._replace(options=planner.options(size, config))
        try:
            connection.call(Build(connection.task(probe, own)))
        except Failure as failure:
            return str(failure)
        return ""

    log = log_of(config)
    for parameter, slot in questions:
        if re.search(rf"error:.*autotune_type_of_{slot.name}_\b", log):
            raise _disagreement(spec.where, parameter, slot)
    # A source may well pin one param while another is off, so it takes two different configs.
    if overridden := set(re.findall(r"autotune_overrides_(\w+)_", log)):
        last = config | {name: own[-1] for name, own in planner.params.items() if name in config}
        if overridden := overridden & set(re.findall(r"autotune_overrides_(\w+)_", log_of(last))):
            name = min(overridden)
            raise SpecError(
                f"{spec.where}: params.{name}: the source has its own '#define {name}', "
                f"which wins, so nothing would be tuned; remove it or wrap it in '#ifndef {name}'"
            )


def _type_questions(
    where: str, parameters: list[Parameter], slots: tuple[Slot, ...]
) -> Iterator[tuple[tuple[Parameter, Slot], str]]:
    if len(parameters) != len(slots):
        names = ", ".join(parameter.name for parameter in parameters)
        counts = f"{len(parameters)} ({names}), not {len(slots)}"
        raise SpecError(f"{where}: args: the kernel takes {counts}; list each, in order")
    for parameter, slot in zip(parameters, slots, strict=True):
        builtin = dtypes.parse_c(parameter.type)
        kind = "array" if parameter.pointer else "scalar"
        kind = "local" if "local" in parameter.qualifiers else kind
        if (parameter.pointer or builtin) and kind != (
            slot.role if slot.role in _MENDS else "array"
        ):
            mend = f"to fit the kernel's '{parameter.name}', give it {_MENDS[kind]}"
            raise SpecError(f"{where}: args ({slot.name}): {mend}; is the order right?")
        if slot.role != Role.SCALAR:
            continue
        floating = slot.dtype.startswith("float")
        if builtin:
            name, lanes = builtin
            nbytes = np.dtype(name).itemsize * (lanes + (lanes == 3))
            if name.startswith("float") != floating or nbytes != slot.nbytes:
                raise _disagreement(where, parameter, slot)
        else:
            test = f"sizeof({parameter.type}) == {slot.nbytes}"
            if not slot.shape:
                test += f" && (({parameter.type})1 / 2 != 0) == {int(floating)}"
            # In an enum, compilers fold the float; the array's name then shows in the error.
            mark = f"autotune_type_of_{slot.name}_"
            line = f"\nenum {{ {mark}n = {test} }};\ntypedef char {mark} [{mark}n ? 1 : -1];\n"
            yield (parameter, slot._replace(value=None)), line


def _disagreement(where: str, parameter: Parameter, slot: Slot) -> SpecError:
    return SpecError(
        f"{where}: args ({slot.name}): dtype is {slot.dtype}, but the kernel takes "
        f"'{parameter.type} {parameter.name}' and would read garbage; change the dtype"
    )


def with_required_group(connection: Connection, planner: Planner, size: Size) -> Planner:
    """Narrow the local size to a `reqd_work_group_size` that only the compiler could work out."""
    spec = planner.spec
    if not spec.locals or "reqd_work_group_size" not in spec.source:
        return planner
    plan = planner.plan(size, default_config(planner, size))
    try:
        (resources,) = connection.call(Build(connection.task(spec.source, plan))).resources
    except Failure:
        return planner
    group = dict(zip(spec.locals, resources.required_group or (), strict=False))
    if not group or (not planner.null_allowed and plan.local_sizes[0] == tuple(group.values())):
        return planner
    not_null = Expr("LOCAL_X > 0", spec.locals, spec.where)
    params = spec.params | {name: (int(items),) for name, items in group.items()}
    narrowed = spec._replace(params=params, constraints=(*spec.constraints, not_null))
    return Planner(narrowed, planner.device)
