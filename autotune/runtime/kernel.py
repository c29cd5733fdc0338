"""What `autotune.load` returns. The first call of each shape is prepared; a repeat only launches."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from autotune.backend.bench.program import Program
from autotune.backend.codes import REFUSALS
from autotune.errors import CallError, DeviceError, NotTunedError, suggest
from autotune.model.failure import Failure, Status
from autotune.model.plan import ARRAYS, INPUTS, OUTPUTS
from autotune.model.trial import Size, show
from autotune.runtime.call import Call, KernelCall, Site
from autotune.runtime.choice import Chooser, Match
from autotune.runtime.lookup import Tuned, tuned_as
from autotune.spec.infer import infer_size, layout_of
from autotune.spec.model import Spec
from autotune.spec.planner import Planner, slot_of

_MAX_CALLS = 1024


class Kernel:
    """Call it with the spec's arguments by name. It may be shared between threads."""

    def __init__(
        self, spec: Spec, queue: cl.CommandQueue, roots: Sequence[Path], strict: bool
    ) -> None:
        if not isinstance(queue, cl.CommandQueue):
            raise CallError(f"load: expected a pyopencl CommandQueue, not {type(queue).__name__}")
        self.spec, self.queue, self._site = spec, queue, Site(spec, queue)
        self._array_type, self._roots, self._strict = self._site.array_type, roots, strict
        self._planner = Planner(spec, self._site.driver.device)
        self._sizes = {name: name for name in (*spec.size_names, *spec.types)} | {
            arg.name: arg.value[0].text
            for arg in spec.args
            if arg.value and arg.value[0].text in spec.size_names
        }
        self._programs: dict[tuple[str, ...], Program] = {}
        self._calls: dict[tuple[object, ...], Call] = {}
        self._refused: set[object] = set()
        self._planning = threading.Lock()
        self._thread = threading.local()
        self._latest: Tuned | None = None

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
        return next(self._choices(self.spec.size(size)))

    def _choices(self, size: Size, default_only: bool = False) -> Iterator[Tuned]:
        found = Chooser(self._planner, size, self._roots).choices(self._strict, default_only)
        return (tuned_as(self._planner, size, choice) for choice in found)

    def __call__(self, *, wait_for: Sequence[cl.Event] | None = None, **arguments: Any) -> Any:
        """Call, and return the event. If outputs are left out, they are made and returned
        instead.
        """
        array_type, sizes = self._array_type, self._sizes
        key = tuple(
            [
                (name, value.shape, value.strides, value.dtype, value.offset, value.context)
                if isinstance(value, array_type)
                else (name, repr(value) if name in sizes else _kind(value))
                for name, value in arguments.items()
            ]
        )
        call = self._calls.get(key) or self._prepare(key, arguments)
        if call.pinned and (name := call.departure(arguments)):
            if self._strict:
                raise NotTunedError(
                    f"{self.spec.where}: was checked only with the spec's value of {name}; have "
                    f"the reference take '{name}', and run: autotune run {self.spec.where}"
                )
            key = (*key, ("", "default"))
            call = self._calls.get(key) or self._prepare(key, arguments, default_only=True)
        if (tuned := call.tuned) is None:
            return call.run(arguments, wait_for)
        self._thread.tuned = self._latest = tuned
        try:
            return call.run(arguments, wait_for)
        except cl.Error as error:
            # Only the launch shows that a driver will not take a borrowed config's local size.
            if (
                error.code not in REFUSALS
                or tuned.match in (Match.EXACT, Match.DEFAULT)
                or error.routine != "clEnqueueNDRangeKernel"
            ):
                raise
        self._refused.add((tuned.launch.options, tuned.local_size))
        self._calls.pop(key, None)
        return self(wait_for=wait_for, **arguments)

    def _prepare(
        self, key: tuple[object, ...], arguments: dict[str, Any], default_only: bool = False
    ) -> Call:
        self._check_names(arguments)
        layouts = {
            a.name: self._layout(a.name, a.image, arguments[a.name])
            for a in self.spec.arrays
            if a.name in arguments
        }
        size = infer_size(
            self.spec,
            layouts,
            {self._sizes[n]: v for n, v in arguments.items() if n in self._sizes},
        )
        with self._planning:
            call: Call
            if empty := self._empty_array(size):
                call = self._empty_call(empty, size, arguments)
            else:
                call = KernelCall(self._site, *self._build(size, default_only), arguments)
            self._check_slots(call, layouts, arguments)
            if len(self._calls) >= _MAX_CALLS:
                self._calls.clear()
            self._calls[key] = call
        return call

    def _check_names(self, arguments: Mapping[str, Any]) -> None:
        spec, args = self.spec, {arg.name: arg for arg in self.spec.args}
        for name in arguments:
            if name not in args and name not in self._sizes:
                raise CallError(f"{spec.name}: unknown argument '{name}'; {suggest(name, args)}")
            arg = args.get(name)
            if (
                arg
                and name not in self._sizes
                and arg.role not in ARRAYS
                and not arg.may_be_overridden
            ):
                raise CallError(f"{spec.name}: '{name}' follows from the spec; leave it out")
        if missing := [
            arg.name for arg in spec.arrays if arg.role in INPUTS and arg.name not in arguments
        ]:
            raise CallError(f"{spec.name}: '{missing[0]}' is missing; pass each array by name")

    def _check_slots(
        self, call: Call, layouts: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> None:
        for slot in call.slots:
            name, where = slot.name, f"{self.spec.name}: {slot.name}"
            if name in layouts and (found := layouts[name]) != (slot.shape, np.dtype(slot.dtype)):
                raise CallError(
                    f"{where} has shape {found[0]} and dtype {found[1]}; "
                    f"at {show(call.size)} it must have shape {slot.shape} and dtype {slot.dtype}"
                )
            if name in arguments and name in self._sizes and arguments[name] != slot.value:
                raise CallError(f"{where} must be {slot.value}; leave it out")

    def _empty_array(self, size: Size) -> str | None:
        """The name of an array that has no elements at this size, whatever the config."""
        scope = self._planner.scope(size, {})
        for arg in self.spec.arrays:
            if any(part.names <= scope.keys() and part(scope) == 0 for part in arg.shape):
                return arg.name
        return None

    def _empty_call(self, empty: str, size: Size, arguments: Mapping[str, Any]) -> Call:
        spec = self.spec
        # A shape may depend on the local size, so NULL will not do.
        config = next(c for c in self._planner.defaults() if None not in c.values())
        scope = self._planner.scope(size, config)
        where = f"{spec.name}: {empty} is empty at {show(size)}"
        for arg in spec.arrays:
            if not all(0 <= part(scope) < math.inf for part in arg.shape):
                raise CallError(f"{where}, where {arg.name} has no shape; skip the call")
        slots = [
            slot_of(arg, spec.typed(size), scope)
            for arg in spec.args
            if arg.role in ARRAYS or (arg.value and (spec.finish or arg.name in arguments))
        ]
        for slot in slots:
            if slot.role in OUTPUTS and slot.nbytes and not self._site.bundled:
                raise CallError(
                    f"{where}, and the spec does not say what {slot.name} holds then; "
                    f"skip the call and set {slot.name} yourself"
                )
        return Call(self._site, size, config, slots, arguments)

    def _layout(self, name: str, image: bool, value: Any) -> tuple[tuple[int, ...], Any]:
        where = f"{self.spec.name}: {name}"
        if isinstance(value, np.ndarray):
            return layout_of(value)
        if not isinstance(value, cl.Image if image else self._array_type):
            kind = "image" if image else "array"
            raise CallError(
                f"{where} must be a pyopencl {kind} or a numpy array, not {type(value).__name__}"
            )
        if value.context != self.queue.context:
            raise CallError(f"{where} belongs to another context than the queue")
        if isinstance(value, cl.Image):
            return _image_layout(value)
        if value.size and not value.flags.c_contiguous:
            raise CallError(f"{where} is not C-contiguous; pass a contiguous copy")
        if value.size and value.offset:
            raise CallError(
                f"{where} has an offset of {value.offset} bytes into its buffer; pass a copy"
            )
        return layout_of(value)

    def _build(self, size: Size, default_only: bool) -> tuple[Tuned, Program]:
        """The most fitting config that builds and is within the built kernel's limits."""
        spec = self.spec
        for tuned in self._choices(size, default_only):
            options = tuned.launch.options
            if tuned.match != Match.DEFAULT and (options, tuned.local_size) in self._refused:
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
        raise DeviceError(
            f"{spec.where}: no config can run: {cause}; see: autotune doctor {spec.where}"
        )


def _kind(value: Any) -> object:
    """What a prepared call depends on, of an argument that is not a pyopencl array."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype
    return (_image_layout(value), value.context) if isinstance(value, cl.Image) else type(value)


def _image_layout(image: Any) -> tuple[tuple[int, ...], Any]:
    names: Any = cl.channel_type
    name = names.to_string(image.format.channel_data_type)
    letter = "f" if "FLOAT" in name or "NORM" in name else "u" if name.startswith("UN") else "i"
    lanes = image.format.channel_count
    return (*image.shape[::-1], *[lanes] * (lanes > 1)), np.dtype(
        f"{letter}{image.format.dtype_size}"
    )
