"""A spec at one size on one device: which configs are valid, and how each is launched."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune.errors import SpecError, suggest
from autotune.model.device import Device
from autotune.model.plan import BATCH_SIZE, Plan, Role, Slot, Step
from autotune.model.trial import Config, Size, Value, show
from autotune.spec import dtypes
from autotune.spec.expr import Expr, Scope, truth
from autotune.spec.loops import MAX_LAUNCHES, InEachRound, nested, rounds
from autotune.spec.members import packed
from autotune.spec.model import BATCH_MODIFIER, Arg, Spec
from autotune.spec.options import flag_words
from autotune.spec.recipe import extents, fits, lower, offset
from autotune.spec.yamlio import scalar

BATCHING: dict[str, tuple[Value, ...]] = {
    BATCH_SIZE: (0, 1, 2, 4, 8, 16),
    BATCH_MODIFIER: (0, -2, -1, 1, 2),
}
"""Arm's launch settings, and their values where a spec lists none."""
_MAX_SLOTS = 4096
_PLANES = ((16, 4), (8, 8), (8, 4), (4, 4), (16, 1), (4, 2), (2, 2), (4, 1), (2, 1), (1, 1))
_MODEST: tuple[Sequence[tuple[int, ...]], ...] = (
    [(64,), (32,), (16,), (8,), (4,), (2,), (1,), (128,), (256,)],
    _PLANES,
    [(*plane, 1) for plane in _PLANES],
)
"""Local sizes for a baseline that cannot use NULL, by the number of dimensions."""


def number(value: Value) -> float | str:
    """A value as expressions see it."""
    return value if isinstance(value, str) else math.nan if value is None else float(value)


class Planner:
    """The launch rules of one spec on one device."""

    def __init__(self, spec: Spec, device: Device) -> None:
        self.spec, self.device = spec, device
        taken = {BATCH_SIZE: device.batch_size, BATCH_MODIFIER: device.batch_modifier}
        self._batching = {n: spec.params.get(n, v) for n, v in BATCHING.items() if taken[n]}
        # Beside a batch size the modifier only adds groups, so it is searched only if asked for.
        searched = [n for n in self._batching if n in spec.params] or list(self._batching)[:1]
        self.params = {name: v for name, v in spec.params.items() if name not in BATCHING}
        self.params |= {name: self._batching[name] for name in searched}
        self.groups, self.locals, self.blocks = spec.groups, spec.locals, nested(spec.steps)
        self.names = (*(name for name in self.params if name not in self.locals), *self.locals)
        """A config's names, in order."""
        self.null_allowed = bool(self.locals) and set(self.locals).isdisjoint(spec.build_params)
        sized = [part for stage in spec.steps for part in stage.local_size or ()]
        grouping = {n for part in sized for n in part.names} - {*spec.build_params}
        grouping.update(BATCHING, self.locals)
        self._family = [name for name in spec.params if name not in grouping]
        self.nonuniform_field = self._nonuniform_field()
        self.sets_standard = any(option.startswith("-cl-std") for option in spec.options)
        self._nonuniform_option: str = getattr(device, self.nonuniform_field, "")
        self.padded = [stage for stage in spec.steps if stage.pad and not self._nonuniform_option]
        self._fixed = device.limits | dict.fromkeys(BATCHING, 0.0)
        self._fixed["_nonuniform"] = float(bool(self._nonuniform_option))
        self._fixed |= {f"_items{at}": float(n) for at, n in enumerate(device.max_work_item_sizes)}
        self._known = [*spec.typed(spec.sizes[0]), *self.names, *self._fixed]
        self._known += [loop.counter for stage in spec.steps for loop in stage.loops]
        self._slots: dict[object, Slot] = {}
        self._compiled: dict[str, Expr] = {}
        self.recipe = lower(spec, device)
        self.rules = [(f"the constraint '{rule.text}'", rule) for rule in spec.constraints]
        """Each a label and an expression that must hold."""
        for label, text, loops in self.recipe.rules:
            counted = any(loop.counter in self.expr(text).names for loop in loops)
            self.rules.append(
                (label, InEachRound(self.expr(text), loops) if counted else self.expr(text))
            )

    def expr(self, text: str) -> Expr:
        """An expression of ours, such as those of the recipe."""
        if text not in self._compiled:
            self._compiled[text] = Expr(text, self._known, self.spec.where, derived=True)
        return self._compiled[text]

    def _nonuniform_field(self) -> str:
        """The field of a device whose option gives every build of the spec non-uniform groups."""
        spec = self.spec
        flags = (w for n in spec.flags for value in spec.params[n] for w in str(value).split())
        options = (*spec.options, *flags)
        if not spec.nonuniform or "-cl-uniform-work-group-size" in options:
            return ""
        old = any(option.upper().startswith("-CL-STD=CL1") for option in options)
        return "arm_nonuniform" if old else "nonuniform"

    def scope(self, size: Size, config: Mapping[str, Value]) -> dict[str, Any]:
        values = {**self.spec.typed(size), **config}
        return self._fixed | {name: number(value) for name, value in values.items()}

    def check_size(self, size: Size) -> None:
        """Refuse a size that no config could run."""
        if label := self.broken_rule(size, {}):
            why = f"the size {show(size)} breaks {label}; name another size"
            raise SpecError(f"{self.spec.where}: {why}")

    def admit(self, stored: Mapping[str, Any]) -> Config | None:
        """A config from outside, rebuilt from the spec's own values; None if it has any other."""
        config: Config = {}
        nulls = (g for g in self.groups if all(stored.get(name, 0) is None for name in g))
        null = {name for group in nulls for name in group if self.null_allowed}
        # An entry runs as it was measured, even with a setting that is not searched here.
        params = {name: v for name, v in self._batching.items() if stored.get(name)} | self.params
        for name in dict.fromkeys([*self.names, *params]):
            # A bundled kernel may have gained a param since, whose first value is as it was before.
            absent = 0 if name in BATCHING else params[name][0] if name in self._family else None
            value = stored.get(name, absent)
            if name in null:
                config[name] = None
            elif value in params.get(name, ()):
                config[name] = params[name][params[name].index(value)]
            elif name not in params and type(value) is int and 0 < value < 2**31:
                config[name] = value
            else:
                return None
        return config

    def valid(self, size: Size, stored: Mapping[str, Any] | None) -> Config | None:
        """A config from outside, if it is admitted and breaks no rule."""
        config = None if stored is None else self.admit(stored)
        return None if config is None or self.broken_rule(size, config) else config

    def clearing(self, outputs: Sequence[str]) -> Planner:
        """For a kernel that expects zeros in these outputs."""
        spec, zero = self.spec, self.expr("0")
        outputs = [arg.name for arg in spec.arrays if arg.name in outputs]
        args = (
            a._replace(role=Role.INOUT, fill=zero) if a.name in outputs else a for a in spec.args
        )
        return Planner(spec._replace(args=tuple(args)), self.device) if outputs else self

    def family(self, config: Mapping[str, Value]) -> tuple[Value, ...]:
        """The same for configs that differ only in how their work groups are formed."""
        return tuple(map(config.get, self._family))

    def totals(self, size: Size, config: Config) -> tuple[int, ...]:
        """The bytes of each of the spec's `buffers`."""
        return tuple(s.nbytes for s in self.plan(size, config).arrays)

    def work(self, size: Size, config: Config) -> float:
        """The operations or the bytes of a launch, whichever are more. Times grow about as this does."""
        flops = self.spec.flops(self.scope(size, config)) if self.spec.flops else 0
        return max(float(flops), sum(self.totals(size, config)), 1.0)

    def changed(self, config: Config, changes: Mapping[str, str]) -> Config:
        """A config with some values replaced by ones that a user typed."""
        spec, config = self.spec, dict(config)
        for group in (group for group in self.groups if changes.keys() & group):
            config |= {name: config[name] or 1 for name in group}
        for name, text in changes.items():
            if name not in config:
                raise SpecError(f"--config: unknown param '{name}'; {suggest(name, config)}")
            config[name] = scalar(text)
        if (admitted := self.admit(config)) is None:
            raise SpecError(f"--config: {show(changes)} is not among the values in {spec.where}")
        return admitted

    def broken_rule(self, size: Size, config: Config) -> str | None:
        scope = self.scope(size, config)
        testable = (pair for pair in self.rules if pair[1].names <= scope.keys())
        return next((label for label, rule in testable if not truth(rule(scope))), None)

    def defaults(self) -> Iterator[Config]:
        """Each param's first value with NULL, then with the listed or with modest local sizes."""
        config: Config = {name: self.params.get(name, (1,))[0] for name in self.names}
        if self.null_allowed:
            yield config | dict.fromkeys(self.locals)
        modest = list(map(self._modest, self.groups))
        turns = range(max(map(len, modest), default=1))
        sized = [{k: v for some in modest for k, v in some[at % len(some)].items()} for at in turns]
        used = {n for part in (*self.spec.expressions, *self.spec.constraints) for n in part.names}
        free = {name: None for group in self.groups if used.isdisjoint(group) for name in group}
        if self.null_allowed and 0 < len(free) < len(self.locals):
            yield from (config | groups | free for groups in sized)
        yield from (config | groups for groups in sized)

    def _modest(self, names: Sequence[str]) -> list[Config]:
        listed = itertools.product(*(self.params.get(name, (None,)) for name in names))
        pairs = itertools.product(itertools.islice(listed, 16), _MODEST[len(names) - 1])
        groups = dict.fromkeys(tuple(map(lambda f, m: f or m, *pair)) for pair in pairs)
        return [dict(zip(names, group, strict=True)) for group in groups]

    def param_options(self, config: Config) -> list[str]:
        options = []
        for name in (name for name in self.spec.build_params if name not in self.spec.variables):
            value = str(config.get(name, 0))  # a batch setting may be another device's
            options += flag_words(value) if name in self.spec.flags else [define(name, value)]
        return options

    def options(self, size: Size, config: Config) -> tuple[str, ...]:
        spec, scope = self.spec, self.scope(size, config)
        options = [o for when, some in self.recipe.options if self.expr(when)(scope) for o in some]
        options += self.param_options(config)
        for name, expression in spec.defines.items():
            value = expression(scope)
            options.append(define(name, value if isinstance(value, str) else f"{value + 0.0:.17g}"))
        needed = self._nonuniform_option
        if needed and not (self.sets_standard and needed.startswith("-cl-std")):
            options.append(needed)
        return tuple(spelled(option, self.device) for option in options)

    def plan(self, size: Size, config: Config) -> Plan:
        """How a valid config is built and launched."""
        scope = self.scope(size, config)
        batching = config.get(BATCH_MODIFIER), config.get(BATCH_SIZE)
        return Plan(
            self.options(size, config),
            tuple(self.slot(arg, scope) for arg in self.spec.args),
            self._steps(size, scope),
            *(value if isinstance(value, int) else None for value in batching),
        )

    def _steps(self, size: Size, scope: Scope) -> tuple[Step, ...]:
        turns = list(itertools.islice(rounds(self.blocks, scope), MAX_LAUNCHES + 1))
        if len(turns) > MAX_LAUNCHES:
            why = f"take more than {MAX_LAUNCHES:,} turns at {show(size)}; repeat them less"
            raise SpecError(f"{self.spec.where}: steps: {why}")
        return tuple(filter(None, itertools.starmap(self._step, turns)))

    def _step(self, at: int, scope: Scope) -> Step | None:
        if (stage := self.spec.steps[at]).when and not truth(stage.when(scope)):
            return None
        items, group, first = (
            [self.expr(t)(scope) for t in texts] for texts in self.recipe.steps[at]
        )
        local = None if math.isnan(group[0]) else tuple(map(int, group))
        sizes = tuple(map(int, items)), local, tuple(map(int, first)) or None
        return Step(
            stage.kernel, stage.args, *sizes, tuple(self.slot(a, scope) for a in stage.own), at
        )

    def slot(self, arg: Arg, scope: Scope) -> Slot:
        key = id(arg), *(scope[name] for name in (*self.spec.types, *arg.names))
        if not (slot := self._slots.get(key)):
            slot = self._slot(arg, scope)
            self._slots |= {key: slot} if len(self._slots) < _MAX_SLOTS and not arg.same_as else {}
        return slot

    def _slot(self, arg: Arg, scope: Scope) -> Slot:
        spec = self.spec
        dtype, lanes = arg.type_at(typed := {name: scope[name] for name in spec.types})
        stored = (lanes,) if lanes > 1 or arg.struct is not None else ()
        element = name if (name := arg.element_at(typed)[0]) in dtypes.STORED_AS else ""
        if arg.role == Role.SCALAR:
            value = self._value(arg, typed, scope)
            return Slot(arg.name, arg.role, dtype, stored, value, element=element)
        shape = tuple(int(self.expr(text)(scope)) for text in extents(arg))
        shape = (shape[::-1] if arg.order == "f" else shape) + stored
        value = 0 if arg.role == Role.SCRATCH and arg.fill else arg.same_as or arg.sampler
        before = int(self.expr(offset(spec, arg))(scope)) if arg.offset else 0
        layout = arg.image, arg.normalized, before, element, arg.channels
        return Slot(arg.name, arg.role, dtype, shape, value, *layout)

    def _value(self, arg: Arg, typed: Size, scope: Scope) -> Any:
        (name, used), (dtype, lanes) = arg.element_at(typed), arg.type_at(typed)
        types = [member.dtype for member in arg.members] or [
            name if "float" in name else dtype
        ] * lanes
        parts = zip(arg.value, fits(self.spec, arg), types, strict=False)
        values = [_scalar(part, self.expr(test), kind, scope) for part, test, kind in parts]
        if arg.struct is not None:
            return packed(arg, dict(zip(arg.members, values, strict=True)))
        if name == "bfloat16":
            values = dtypes.to_bfloat16(values).tolist()
        return (
            values[0]
            if lanes == 1
            else ((values * used)[: max(used, len(values))] + [0] * lanes)[:lanes]
        )

    def rates(self, size: Size, config: Config, time_ms: float) -> tuple[float, float | None]:
        """GB/s, and GFLOP/s if the spec counts its operations."""
        spec, scope = self.spec, self.scope(size, config)
        plan = self.plan(size, config)
        used = (slot for step in plan.steps for slot in plan.args_of(step) if slot in plan.arrays)
        moved = sum(slot.nbytes * (1 + (slot.role == Role.INOUT)) for slot in used)
        return (
            float(spec.bytes_moved(scope) if spec.bytes_moved else moved) / time_ms / 1e6,
            float(spec.flops(scope)) / time_ms / 1e6 if spec.flops else None,
        )


def define(name: str, value: str) -> str:
    return f'-D{name}="{value}"' if " " in value else f"-D{name}={value}"


def spelled(option: str, device: Device) -> str:
    """An option as the driver reads it."""
    if not (found := re.fullmatch(r"(-D[^=]*=)(.*)", option)):
        return option
    name, value = found[1].replace(" ", ""), found[2]  # as in -DF(a, b)=...
    whole = device.profile.quotes_whole_option and value.startswith('"')
    return f'"{name}{value[1:]}' if whole else name + value


def _scalar(part: Expr, test: Expr, dtype: str, scope: Scope) -> int | float:
    value = int(part.text) if part.text.isdigit() else part(scope)
    if isinstance(value, str):
        raise SpecError(f"{part.where}: '{part.text}' is a word, not a number")
    if not test(scope):
        mend = "round it with // or ceil()" if value % 1 else "use a wider type"
        raise SpecError(f"{part.where}: '{part.text}' is {value:g}, which is no {dtype}; {mend}")
    return float(value) if "float" in dtype else int(value)
