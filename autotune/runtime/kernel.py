"""What `load` returns. The first call of each shape is prepared; a repeat only launches."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from keyword import iskeyword
from pathlib import Path
from typing import Any

import pyopencl as cl

from autotune.backend.bench.program import Program
from autotune.backend.codes import REFUSALS
from autotune.backend.opencl import vendor
from autotune.backend.opencl.discover import all_devices, described
from autotune.db.find import warn_once
from autotune.errors import CallError, DeviceError, NotTunedError, suggest
from autotune.model.failure import Failure, Status
from autotune.model.plan import ARRAYS, INPUTS, OUTPUTS, Plan, Role
from autotune.model.trial import Size, key_of, show
from autotune.runtime.call import Call
from autotune.runtime.choice import Chooser
from autotune.runtime.layouts import kind_of, layout_for, mismatch
from autotune.runtime.lookup import Tuned, device_of, tuned_as
from autotune.runtime.offers import Match, Offer, Offers
from autotune.runtime.site import Site
from autotune.spec.infer import Layout, infer_size
from autotune.spec.read import SpecLike, read_spec
from autotune.spec.space import default_config

_MAX_CALLS = 1024
Key = tuple[object, ...]
Arguments = Mapping[str, Any]


def context(device: Any = None, spec: SpecLike | None = None) -> cl.Context:
    """A context like the tuner's: on the same default device, and with the spec's Qualcomm hints.

    `device` is as for `lookup`.
    """
    wanted, handles = device_of(device), all_devices()
    same = sorted((h for h in handles if described(h) == wanted), key=lambda h: h != device)
    if not same:
        raise DeviceError(f"this process does not see the device {wanted.device_name}")
    return vendor.context(same[0], read_spec(spec).hints if spec else {})


class Kernel:
    """Call it with the spec's arguments by name. It may be shared between threads.

    `tune` is called once with each size that has no entry of its own.
    """

    def __init__(
        self,
        site: Site,
        roots: Sequence[Path],
        strict: bool,
        tune: Callable[[Size], object] | None = None,
    ) -> None:
        self.spec, self.queue, self._site, self._planner = site.spec, site.queue, site, site.planner
        self._array_type, self._roots, self._strict = site.array_type, roots, strict
        numbers, given = (
            site.spec.size_names,
            (a for a in site.spec.args if a.value and not a.members),
        )
        self._sizes = {name: name for name in (*numbers, *site.spec.types)}
        self._sizes |= {a.name: a.value[0].text for a in given if a.value[0].text in numbers}
        reserved = (a.name for a in site.spec.args if iskeyword(a.name) or a.name == "wait_for")
        self._escaped = {f"{name}_": name for name in reserved if f"{name}_" not in site.args}
        self._programs: dict[tuple[str, ...], Program] = {}
        self._calls: dict[Key, Call] = {}
        self._refused: set[object] = set()
        self._heeded: dict[str, bool] = {}
        self._planning = threading.Lock()
        self._thread = threading.local()
        self._latest: Tuned | None = None
        self._tune, self._tuned_sizes = tune, set[object]()
        self._offers: Offers | None = None
        self._told = False

    @property
    def tuned(self) -> Tuned:
        """What the last call ran, in this thread if any; before one, the spec's first size."""
        tuned: Tuned | None = getattr(self._thread, "tuned", self._latest)
        return tuned or self.lookup(self.spec.sizes[0])

    @property
    def match(self) -> Match:
        return self.tuned.match

    @property
    def config(self) -> Mapping[str, object]:
        return self.tuned.config

    def lookup(self, size: Mapping[str, Any]) -> Tuned:
        return next(self._choices(self.spec.size(size), {}))

    def _chooser(self, size: Size) -> Chooser:
        if not (self._offers and self._offers.is_current()):
            self._offers = Offers(self._planner, self._roots)
        return Chooser(self._planner, size, self._roots, offers=self._offers)

    def _choices(self, size: Size, values: Arguments) -> Iterator[Tuned]:
        found = self._chooser(size).choices(self._strict, values)
        return (tuned_as(self._planner, size, choice) for choice in found)

    def __call__(self, /, *, wait_for: Sequence[cl.Event] | None = None, **arguments: Any) -> Any:
        """Returns the event; or the outputs, if they were left out."""
        array_type, sizes = self._array_type, self._sizes
        if self._escaped:
            arguments = {self._escaped.get(name, name): value for name, value in arguments.items()}
        key: Key = tuple(
            [
                (name, value.shape, value.strides, value.dtype, not value.offset, value.context)
                if isinstance(value, array_type)
                else (name, repr(value) if name in sizes else kind_of(value))
                for name, value in arguments.items()
            ]
        )
        call = self._calls.get(key) or self._prepare(key, arguments, {})
        if call.pinned:
            key, call = self._for_other_values(key, call, arguments)
        self._thread.tuned = self._latest = tuned = call.tuned
        try:
            return call.run(arguments, wait_for)
        except cl.Error as error:
            # Only the launch shows that a driver will not take a borrowed config's local size.
            refused = error.code in REFUSALS and error.routine == "clEnqueueNDRangeKernel"
            if not refused or tuned.match in (Match.EXACT, Match.DEFAULT):
                raise
            self._refused.add((tuned.launch.options, tuned.launch.local_sizes))
            self._calls.pop(key, None)
            if tuned.steps[1:]:  # earlier steps may have changed the data
                raise
        spelled = {name: escaped for escaped, name in self._escaped.items()}
        return self(wait_for=wait_for, **{spelled.get(n, n): v for n, v in arguments.items()})

    def _for_other_values(self, key: Key, call: Call, arguments: Arguments) -> tuple[Key, Call]:
        """The call that is right for those values of scalars that nothing vouches for."""
        values: dict[str, Any] = {}
        while departure := call.departure(arguments):
            name, value = departure
            if name not in self._heeded:
                self._heeded[name] = self._chooser(call.tuned.size).is_heeded(name)
            values[name] = value if self._heeded[name] else None
            key = (*key, (name, repr(values[name])))
            call = self._calls.get(key) or self._prepare(key, arguments, values)
        return key, call

    def _prepare(self, key: Key, arguments: Arguments, values: Arguments) -> Call:
        layouts = self._layouts(arguments)
        named = {self._sizes[name]: v for name, v in arguments.items() if name in self._sizes}
        size = infer_size(self.spec, layouts, named)
        with self._planning:
            guessed, empty = self._is_guessed(layouts, named), self._empty(size, arguments)
            if self._tune and not empty and key_of(size) not in self._tuned_sizes:
                self._tune_if_new(size, partial(self._check_slots, layouts, arguments, guessed))
            tuned, program = empty or self._build(size, values)
            self._check_slots(layouts, arguments, guessed, tuned)
            if tuned.match == Match.DEFAULT and program and not (values or self._told):
                self._told, mend = True, self._chooser(size).how_to_tune()
                warn_once(f"{self.spec.name}: runs its default config at {show(size)}; {mend}")
            if len(self._calls) >= _MAX_CALLS:
                self._calls.clear()
            call = self._calls[key] = Call(self._site, tuned, program, arguments)
        return call

    def _tune_if_new(self, size: Size, check_call: Callable[[Tuned], None]) -> None:
        """A call that is wrong is told so first."""
        assert self._tune
        chooser = self._chooser(size)
        try:
            next(chooser.choices(strict=True))
        except NotTunedError:
            default = Offer(default_config(self._planner, size), Match.DEFAULT, (), ())
            check_call(tuned_as(self._planner, size, default))
            self._tune(size)
        self._tuned_sizes.add(key_of(size))

    def _layouts(self, arguments: Arguments) -> dict[str, Layout]:
        spec, args = self.spec, self._site.args
        own = {arg.name for stage in spec.steps for arg in stage.own}
        for name in (name for name in arguments if name not in self._sizes):
            if name in own:
                raise CallError(f"{spec.name}: '{name}' changes from step to step; leave it out")
            if name not in args:
                raise CallError(f"{spec.name}: unknown argument '{name}'; {suggest(name, args)}")
            if args[name].role == Role.NULL and arguments[name] is None:
                continue
            if array := args[name].same_as:
                if args[name].offset or array not in arguments:
                    raise CallError(
                        f"{spec.name}: '{name}' is the buffer of '{array}'; pass only that"
                    )
                continue
            if args[name].role not in ARRAYS and not args[name].may_be_overridden:
                raise CallError(f"{spec.name}: '{name}' follows from the spec; leave it out")
        for arg in spec.arrays:
            if arg.role in INPUTS and arg.name not in arguments:
                raise CallError(f"{spec.name}: '{arg.name}' is missing; pass each array by name")
        given, context = (arg for arg in spec.arrays if arg.name in arguments), self.queue.context
        return {
            a.name: layout_for(a, arguments[a.name], context, f"{spec.name}: {a.name}")
            for a in given
        }

    def _is_guessed(self, layouts: dict[str, Layout], named: Arguments) -> bool:
        """Whether it took the length of a bare buffer to tell the size."""
        shaped = {name: layout for name, layout in layouts.items() if layout[1] is not None}
        if len(shaped) == len(layouts):
            return False
        with suppress(CallError):
            infer_size(self.spec, shaped, named)
            return False
        return True

    def _check_slots(
        self, layouts: dict[str, Layout], arguments: Arguments, guessed: bool, tuned: Tuned
    ) -> None:
        for slot in tuned.launch.slots:
            name, where = slot.name, f"{self.spec.name}: {slot.name}"
            if name in layouts:
                arg, value = self._site.args[name], arguments[name]
                if fault := mismatch(arg, slot, value, layouts[name], guessed):
                    size = f"at {show(tuned.size)}" if tuned.size else "as the spec has no sizes,"
                    raise CallError(f"{where} {fault.replace('SIZE', size)}")
            if name in arguments and name in self._sizes and arguments[name] != slot.value:
                raise CallError(f"{where} must be {slot.value}; leave it out")

    def _empty(self, size: Size, arguments: Arguments) -> tuple[Tuned, None] | None:
        """A plan with no steps, if an array has no elements at this size whatever the config."""
        spec, scope = self.spec, self._planner.scope(size, {})
        parts = ((arg.name, part) for arg in spec.arrays for part in arg.shape)
        empties = [name for name, part in parts if part.names <= scope.keys() and part(scope) == 0]
        if not empties:
            return None
        # A shape may depend on the local size, so NULL will not do.
        config = next(c for c in self._planner.defaults() if None not in c.values())
        scope = self._planner.scope(size, config)
        where = f"{spec.name}: {empties[0]} is empty at {show(size)}"
        for arg in spec.arrays:
            if not all(0 <= part(scope) < math.inf for part in arg.shape):
                raise CallError(f"{where}, where {arg.name} has no shape; skip the call")
        slots = [
            self._planner.slot(arg, scope)
            for arg in spec.args
            if arg.role in ARRAYS
            or (arg.role == Role.SCALAR and (spec.finish or arg.name in arguments))
        ]
        for slot in slots:
            if slot.role in OUTPUTS and slot.nbytes and not self._site.bundled:
                raise CallError(
                    f"{where}, and the spec does not say what {slot.name} holds then; "
                    f"skip the call and set {slot.name} yourself"
                )
        plan, names = Plan((), tuple(slots), ()), tuple(slot.name for slot in slots)
        tuned = Tuned(config, [], (), None, Match.DEFAULT, size, spec.source, plan, names, names)
        return tuned, None

    def _build(self, size: Size, values: Arguments) -> tuple[Tuned, Program]:
        """The most fitting config that builds and is within the built kernel's limits."""
        spec = self.spec
        for tuned in self._choices(size, values):
            options = tuned.launch.options
            if (
                tuned.match != Match.DEFAULT
                and (options, tuned.launch.local_sizes) in self._refused
            ):
                continue
            try:
                if options not in self._programs:
                    self._programs[options] = Program(self._site.driver, spec.source, options)
                self._programs[options].check_limits(tuned.launch)
                return tuned, self._programs[options]
            except Failure as failure:
                cause = failure
                if tuned.match == Match.DEFAULT and failure.status == Status.COMPILE:
                    break
        mend = f"see: autotune doctor {spec.where}"
        raise DeviceError(f"{spec.where}: no config can run: {cause}; {mend}")
