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
from autotune.spec.expr import Expr, Scope, truth
from autotune.spec.model import BATCH_MODIFIER, Arg, Spec
from autotune.spec.options import flag_words
from autotune.spec.recipe import Launch, lower
from autotune.spec.yamlio import scalar

BATCHING: dict[str, tuple[Value, ...]] = {
    BATCH_SIZE: (0, 1, 2, 4, 8, 16),
    BATCH_MODIFIER: (0, -2, -1, 1, 2),
}
"""Arm's launch settings, and their values where a spec lists none."""
_PLANES = ((16, 4), (8, 8), (8, 4), (4, 4), (16, 1), (4, 2), (2, 2), (4, 1), (2, 1), (1, 1))
_MODEST: tuple[Sequence[tuple[int, ...]], ...] = (
    [()],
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
        self.names = (*(name for name in self.params if name not in spec.locals), *spec.locals)
        """A config's names, in order."""
        self.null_allowed = bool(spec.locals) and set(spec.locals).isdisjoint(spec.build_params)
        self.nonuniform_field = self._nonuniform_field()
        self.sets_standard = any(option.startswith("-cl-std") for option in spec.options)
        self._nonuniform_option: str = getattr(device, self.nonuniform_field, "")
        self.padded = spec.pad and not self._nonuniform_option
        self._fixed = device.limits | dict.fromkeys(BATCHING, 0.0)
        self._fixed["_nonuniform"] = float(bool(self._nonuniform_option))
        self._fixed |= {f"_items{at}": float(n) for at, n in enumerate(device.max_work_item_sizes)}
        self._known = [*spec.typed(spec.sizes[0]), *self.names, *self._fixed]
        self._compiled: dict[str, Expr] = {}
        self.recipe = lower(spec, device)
        self.rules = [(f"the constraint '{rule.text}'", rule) for rule in spec.constraints]
        """Each a label and an expression that must hold."""
        self.rules += [(label, self.expr(text)) for label, text in self.recipe.rules]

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
            raise SpecError(f"{self.spec.where}: the size {show(size)} breaks {label}")

    def admit(self, stored: Mapping[str, Any]) -> Config | None:
        """A config from outside, rebuilt from the spec's own values; None if it has any other."""
        config: Config = {}
        null = self.null_allowed and all(stored.get(name, 0) is None for name in self.spec.locals)
        # An entry runs as it was measured, even with a setting that is not searched here.
        params = {name: v for name, v in self._batching.items() if stored.get(name)} | self.params
        for name in dict.fromkeys([*self.names, *params]):
            value = stored.get(name, 0 if name in BATCHING else None)
            if null and name in self.spec.locals:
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
        args = (
            a._replace(role=Role.INOUT, fill=zero) if a.name in outputs else a for a in spec.args
        )
        return Planner(spec._replace(args=tuple(args)), self.device) if outputs else self

    def family(self, config: Mapping[str, Value]) -> tuple[Value, ...]:
        """The same for configs that differ only in how their work groups are formed."""
        grouping = (*BATCHING, *self.spec.locals)
        return tuple(config.get(name) for name in self.spec.build_params if name not in grouping)

    def totals(self, size: Size, config: Config) -> tuple[int, ...]:
        """The bytes of each array."""
        return tuple(s.nbytes for s in self.plan(size, config).arrays)

    def changed(self, config: Config, changes: Mapping[str, str]) -> Config:
        """A config with some values replaced by ones that a user typed."""
        spec, config = self.spec, dict(config)
        if not changes.keys().isdisjoint(spec.locals):
            config |= {name: config[name] or 1 for name in spec.locals}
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
        names = self.spec.locals
        config: Config = {name: self.params.get(name, (1,))[0] for name in self.names}
        if self.null_allowed:
            yield config | dict.fromkeys(names)
        listed = itertools.product(*(self.params.get(name, (None,)) for name in names))
        pairs = itertools.product(itertools.islice(listed, 16), _MODEST[len(names)])
        for group in dict.fromkeys(tuple(map(lambda f, m: f or m, *pair)) for pair in pairs):
            yield config | dict(zip(names, group, strict=True))

    def param_options(self, config: Config) -> list[str]:
        options = []
        for name in self.spec.build_params:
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
            tuple(self._step(launch, scope) for launch in self.recipe.steps),
            *(value if isinstance(value, int) else None for value in batching),
        )

    def _step(self, launch: Launch, scope: Scope) -> Step:
        items, group = ([self.expr(text)(scope) for text in texts] for texts in launch[2:])
        local = None if math.isnan(group[0]) else tuple(map(int, group))
        return Step(launch.kernel, launch.args, tuple(map(int, items)), local)

    def slot(self, arg: Arg, scope: Scope) -> Slot:
        dtype, lanes = arg.type_at({name: scope[name] for name in self.spec.types})
        stored = () if lanes == 1 else (lanes + (lanes == 3),)  # a 3-vector takes the room of 4
        if arg.role == Role.SCALAR:
            parts = zip(arg.value, self.recipe.fits[arg.name], strict=True)
            values = [_scalar(part, self.expr(fits), dtype, scope) for part, fits in parts]
            value = (values * lanes)[:lanes] + [0] * (lanes == 3) if stored else values[0]
            return Slot(arg.name, arg.role, dtype, stored, value)
        shape = tuple(math.ceil(part(scope)) for part in arg.shape)
        return Slot(arg.name, arg.role, dtype, shape + stored, arg.sampler, arg.image)

    def rates(self, size: Size, config: Config, time_ms: float) -> tuple[float, float | None]:
        """GB/s, and GFLOP/s if the spec counts its operations."""
        spec, scope = self.spec, self.scope(size, config)
        arrays = self.plan(size, config).arrays
        moved = sum(slot.nbytes * (1 + (slot.role == Role.INOUT)) for slot in arrays)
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


def _scalar(part: Expr, fits: Expr, dtype: str, scope: Scope) -> int | float:
    value = int(part.text) if part.text.isdigit() else part(scope)
    if isinstance(value, str):
        raise SpecError(f"{part.where}: '{part.text}' is a word, not a number")
    if not fits(scope):
        mend = "round it with // or ceil()" if value % 1 else "use a wider type"
        raise SpecError(f"{part.where}: '{part.text}' is {value:g}, which is no {dtype}; {mend}")
    return float(value) if dtype.startswith("float") else int(value)
