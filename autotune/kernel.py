"""What `autotune.load` returns. The first call of each shape is planned; a repeat only launches."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from autotune.errors import CallError, DeviceError, suggest
from autotune.launch import ARRAYS, INPUTS, OUTPUTS, Slot
from autotune.opencl.discover import described
from autotune.opencl.failure import Failure
from autotune.opencl.program import REFUSALS, Program, bind, check_limits, copy, make_image
from autotune.runtime import Tuned, choices
from autotune.spec.infer import infer_size, layout_of
from autotune.spec.model import Spec
from autotune.spec.plan import Planner
from autotune.trial import Size, show

_MAX_PLANS = 1024

Observer = Callable[[str, Tuned, cl.CommandQueue, Callable[[], cl.Event]], cl.Event]
observers: list[Observer] = []
"""While `autotune.trace` is open, launches go through the last of these."""


class Kernel:
    """Call it with the spec's arguments by name. It may be shared between threads."""

    def __init__(
        self, spec: Spec, queue: cl.CommandQueue, roots: Sequence[Path], strict: bool
    ) -> None:
        if not isinstance(queue, cl.CommandQueue):
            raise CallError(f"load: expected a pyopencl CommandQueue, not {type(queue).__name__}")
        from pyopencl.array import Array

        self.spec, self.queue = spec, queue
        self._array_type, self._roots, self._strict = Array, roots, strict
        self._planner = Planner(spec, described(queue))
        self._sizes = {name: name for name in (*spec.size_names, *spec.types)} | {
            arg.name: arg.value[0].text
            for arg in spec.args
            if arg.value and arg.value[0].text in spec.size_names
        }
        self._programs: dict[tuple[str, ...], Program] = {}
        self._plans: dict[tuple[object, ...], _Plan] = {}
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
    def match(self) -> str:
        return self.tuned.match

    @property
    def config(self) -> Mapping[str, object]:
        return self.tuned.config

    def lookup(self, size: Mapping[str, Any]) -> Tuned:
        return next(self._choices(self.spec.size(size)))

    def _choices(self, size: Size) -> Iterator[Tuned]:
        return choices(self._planner, size, self._roots, self._strict)

    def __call__(self, *, wait_for: Sequence[cl.Event] | None = None, **arguments: Any) -> Any:
        """Launch, and return the event. If outputs are left out, they are made and returned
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
        plan = self._plans.get(key) or self._plan(key, arguments)
        self._thread.tuned = self._latest = plan.tuned
        try:
            return plan.run(arguments, wait_for)
        except cl.Error as error:
            # Only the launch shows that a driver will not take a borrowed config's local size.
            if (
                error.code not in REFUSALS
                or plan.tuned.match in ("exact", "default")
                or error.routine != "clEnqueueNDRangeKernel"
            ):
                raise
        self._refused.add((plan.tuned.launch.options, plan.tuned.local_size))
        self._plans.pop(key, None)
        return self(wait_for=wait_for, **arguments)

    def _plan(self, key: tuple[object, ...], arguments: dict[str, Any]) -> _Plan:
        spec, args = self.spec, {arg.name: arg for arg in self.spec.args}
        for name in arguments:
            if name not in args and name not in self._sizes:
                raise CallError(f"{spec.name}: unknown argument '{name}'; {suggest(name, args)}")
            arg = args.get(name)
            if (
                arg
                and name not in self._sizes
                and arg.role not in ARRAYS
                and (arg.role != "scalar" or any(part.names for part in arg.value))
            ):
                raise CallError(f"{spec.name}: '{name}' follows from the spec; leave it out")
        if missing := [
            arg.name for arg in spec.arrays if arg.role in INPUTS and arg.name not in arguments
        ]:
            raise CallError(f"{spec.name}: '{missing[0]}' is missing; pass each array by name")
        layouts = {
            a.name: self._layout(a.name, a.image, arguments[a.name])
            for a in spec.arrays
            if a.name in arguments
        }
        size = infer_size(
            spec, layouts, {self._sizes[n]: v for n, v in arguments.items() if n in self._sizes}
        )
        with self._planning:
            tuned, kernel = self._build(size)
            for slot in tuned.launch.slots:
                if slot.name in layouts and (found := layouts[slot.name]) != (
                    slot.shape,
                    np.dtype(slot.dtype),
                ):
                    raise CallError(
                        f"{spec.name}: {slot.name} has shape {found[0]} and dtype {found[1]}; "
                        f"at {show(size)} it must have shape {slot.shape} and dtype {slot.dtype}"
                    )
                if (
                    slot.name in arguments
                    and slot.name in self._sizes
                    and arguments[slot.name] != slot.value
                ):
                    raise CallError(f"{spec.name}: {slot.name} must be {slot.value}; leave it out")
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = _Plan(self, tuned, kernel, arguments)
        return plan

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
        if not value.flags.c_contiguous:
            raise CallError(f"{where} is not C-contiguous; pass a contiguous copy")
        if value.offset:
            raise CallError(
                f"{where} has an offset of {value.offset} bytes into its buffer; pass a copy"
            )
        return layout_of(value)

    def _build(self, size: Size) -> tuple[Tuned, cl.Kernel]:
        """The most fitting config that builds and is within the built kernel's limits."""
        spec, device = self.spec, self._planner.device
        for tuned in self._choices(size):
            options = tuned.launch.options
            if tuned.match != "default" and (options, tuned.local_size) in self._refused:
                continue
            try:
                if options not in self._programs:
                    self._programs[options] = Program(self.queue, device, spec.source, options)
                check_limits(tuned.launch, self._programs[options].resources(spec.kernel), device)
                return tuned, self._programs[options].kernel(spec.kernel)
            except Failure as failure:
                cause = failure
                if tuned.match == "default" and failure.status == "compile":
                    break
        raise DeviceError(f"{spec.where}: the default config cannot run: {cause}")


def _kind(value: Any) -> object:
    """What a plan depends on, of an argument that is not a pyopencl array."""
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


class _Plan:
    """One built kernel, with all arguments set but those that each call brings."""

    def __init__(
        self, owner: Kernel, tuned: Tuned, kernel: cl.Kernel, arguments: Mapping[str, Any]
    ) -> None:
        self.tuned, self._owner, self._kernel, self._queue = tuned, owner, kernel, owner.queue
        self._fixed = bind(kernel, tuned.launch, {})
        self._lock = threading.Lock()
        slots = list(enumerate(tuned.launch.slots))
        arrays = [(at, slot) for at, slot in slots if slot.role in ARRAYS]
        on_device = {
            name for name, value in arguments.items() if isinstance(value, owner._array_type)
        }
        self._direct = [(at, slot.name) for at, slot in arrays if slot.name in on_device]
        self._written = [
            slot.name for _, slot in arrays if slot.name in on_device and slot.role in OUTPUTS
        ]
        self._staged = [(at, slot) for at, slot in arrays if slot.name not in on_device]
        self._scalars = [
            (at, slot) for at, slot in slots if slot.role == "scalar" and slot.name in arguments
        ]
        self._omitted = [slot for _, slot in arrays if slot.name not in arguments]

    def _enqueue(self, waits: Sequence[cl.Event]) -> cl.Event:
        tuned = self.tuned
        return cl.enqueue_nd_range_kernel(
            self._queue, self._kernel, tuned.global_size, tuned.local_size, None, waits
        )

    def _launch(
        self,
        arguments: Mapping[str, Any],
        waits: Sequence[cl.Event] | None,
        others: Sequence[tuple[int, Any]] = (),
    ) -> cl.Event:
        waits = list(waits) if waits else []
        set_arg = self._kernel.set_arg
        with self._lock:
            for index, name in self._direct:
                array = arguments[name]
                set_arg(index, array.base_data)
                waits += array.events
            for index, slot in self._scalars:
                set_arg(index, self._scalar(slot, arguments[slot.name]))
            for index, memory in others:
                set_arg(index, memory)
            if observers:
                event = observers[-1](
                    self._owner.spec.kernel, self.tuned, self._queue, lambda: self._enqueue(waits)
                )
            else:
                event = self._enqueue(waits)
        for name in self._written:
            arguments[name].events[:] = (event,)  # it waited for the earlier ones
        return event

    def _scalar(self, slot: Slot, value: Any) -> bytes:
        try:
            with np.errstate(all="raise", under="ignore"):
                packed = np.array(value.tolist() if hasattr(value, "tolist") else value, slot.dtype)
            if (
                packed.shape == slot.shape
                and not isinstance(value, str | None)
                and (packed.dtype.kind == "f" or (packed == value).all())
            ):
                return packed.tobytes()
        except (ValueError, TypeError, ArithmeticError):
            pass
        raise CallError(
            f"{self._owner.spec.name}: {slot.name} is {value!r}, which is no {slot.dtype}"
        )

    def run(self, arguments: Mapping[str, Any], waits: Sequence[cl.Event] | None) -> Any:
        if not self._staged:
            return self._launch(arguments, waits)
        queue, spec = self._queue, self._owner.spec
        made = {slot.name: self._output(slot) for slot in self._omitted}
        values = {**arguments, **made}
        memories = {index: self._memory(slot, values[slot.name]) for index, slot in self._staged}
        event = self._launch(arguments, waits, list(memories.items()))
        for index, slot in self._staged:
            if isinstance(value := values[slot.name], np.ndarray) and slot.role in OUTPUTS:
                target = value if value.flags.c_contiguous else np.empty(value.shape, value.dtype)
                copy(queue, target, memories[index], wait_for=[event])
                if target is not value:
                    value[...] = target
            elif slot.name in made and not slot.image:
                value.events.append(event)
        if made and spec.finish:
            from autotune.job.data import finished

            outputs = {
                s.name: v if isinstance(v := values[s.name], np.ndarray) else v.get()
                for s in self.tuned.launch.slots
                if s.role in OUTPUTS
            }
            slots = tuple(
                s._replace(value=arguments.get(s.name, s.value)) if s.role == "scalar" else s
                for s in self.tuned.launch.slots
            )
            return finished(spec, self.tuned.size, self.tuned.config, slots, outputs)
        return event if not made else made if len(made) > 1 else next(iter(made.values()))

    def _output(self, slot: Slot) -> Any:
        """An output that the caller left out: on the device if its inputs are."""
        if self._direct and not slot.image and not self._owner.spec.finish:
            return self._owner._array_type(self._queue, slot.shape, slot.dtype)
        return np.empty(slot.shape, slot.dtype)

    def _memory(self, slot: Slot, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value if slot.image else value.base_data
        if slot.role in OUTPUTS and not value.flags.writeable:
            raise CallError(f"{self._owner.spec.name}: {slot.name} is an output, but is read-only")
        context = self._queue.context
        memory = (
            make_image(context, slot)
            if slot.image
            else cl.Buffer(context, cl.mem_flags.READ_WRITE, slot.nbytes)
        )
        if slot.role in INPUTS:
            copy(self._queue, memory, np.ascontiguousarray(value))
        return memory
