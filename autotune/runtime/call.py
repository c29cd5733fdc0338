"""One call of a loaded kernel: its memory made safe to launch on, and its place in the queue."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from autotune.backend.bench.program import Program, allocate, bind
from autotune.backend.opencl.pyopencl_driver import PyOpenCL, copy
from autotune.errors import CallError
from autotune.model.plan import ARRAYS, INPUTS, OUTPUTS, Role, Slot
from autotune.paths import bundled_specs
from autotune.runtime.lookup import Tuned
from autotune.runtime.memory import overlap, overlaps_itself, place_of
from autotune.spec.function import Function
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec

Observer = Callable[[str, Tuned, cl.CommandQueue, Callable[[], cl.Event]], cl.Event]
observers: list[Observer] = []
"""While `autotune.trace` is open, launches go through the last of these."""


class Site:
    """What the calls of one loaded kernel share."""

    def __init__(self, spec: Spec, queue: cl.CommandQueue) -> None:
        from pyopencl.array import Array

        self.spec, self.queue, self.array_type = spec, queue, Array
        self.driver = PyOpenCL(queue)
        self.planner = Planner(spec, self.driver.device)
        original = bundled_specs().get(spec.kernel)
        self.bundled = original is not None and (
            original == spec.path or read_spec(original).version == spec.version
        )
        """Such a kernel needs little alignment, and with an empty input it sums over nothing."""
        self.alignment = 16 if self.bundled else queue.device.mem_base_addr_align // 8
        out_of_order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.unordered = bool(queue.properties & out_of_order)
        self.lock = threading.Lock()
        """Held while a call is enqueued, as kernel arguments and spares are shared."""
        self._spares: dict[str, Any] = {}

    def spare(self, slot: Slot, like: Any) -> Any:
        """Memory to stand in for an argument. It is reused, lest each waiting call hold its own."""
        spare, flags = self._spares.get(slot.name), cl.mem_flags.READ_WRITE
        if slot.image:
            if spare is None or (spare.shape, spare.format) != (like.shape, like.format):
                spare = cl.create_image(self.queue.context, flags, like.format, shape=like.shape)
        elif spare is None or spare.size < slot.nbytes:
            spare = cl.Buffer(self.queue.context, flags, slot.nbytes)
        self._spares[slot.name] = spare
        return spare

    def transfer(self, slot: Slot, target: Any, source: Any, waits: Sequence[cl.Event]) -> cl.Event:
        """Copy an argument on the device."""
        extent: dict[str, Any] = {"byte_count": slot.nbytes}
        if slot.image:
            extent = {"src_origin": (0, 0), "dest_origin": (0, 0), "region": source.shape}
        target, source = self.as_buffer(target), self.as_buffer(source)
        event: cl.Event = cl.enqueue_copy(self.queue, target, source, wait_for=waits, **extent)
        return event

    def as_buffer(self, memory: Any) -> Any:
        """SVM as a buffer, which copies and fills take; any other memory as it is."""
        return memory.as_buffer(self.queue.context) if isinstance(memory, cl.SVMPointer) else memory


class _Held(NamedTuple):
    """Device memory that is no pyopencl array, under the same names."""

    base_data: Any
    events: list[cl.Event]


class Call:
    """The calls at one size with one kind of each argument: built kernels, with all arguments set
    but those that each call brings. At a size where an array is empty there is no program.
    """

    def __init__(
        self, site: Site, tuned: Tuned, program: Program | None, arguments: Mapping[str, Any]
    ) -> None:
        self.tuned, self._site, plan, slots = tuned, site, tuned.launch, tuned.launch.slots
        self._queue, self._queue_id = site.queue, site.queue.int_ptr
        arrays = [slot for slot in slots if slot.role in ARRAYS]
        self._staged = [s for s in arrays if not isinstance(arguments.get(s.name), site.array_type)]
        self._any_on_device = len(self._staged) < len(arrays)
        self._omitted = [slot for slot in arrays if slot.name not in arguments]
        self._scalars = [s for s in slots if s.role == Role.SCALAR and s.name in arguments]
        scope, own = site.planner.scope(tuned.size, tuned.config), site.spec.args
        self._ranges = {a.name: [float(part(scope)) for part in a.range] for a in own if a.value}
        free = {arg.name for arg in own if arg.may_be_overridden} - {*tuned.scalars}
        self.pinned = [
            (s, np.array(s.value, s.dtype).tobytes()) for s in self._scalars if s.name in free
        ]
        """The caller's scalars with which the config is known to be right at this one value only."""
        # Outputs come first, here and in every list of memories.
        self._arrays = sorted((s for s in arrays if s.nbytes), key=lambda s: s.role not in OUTPUTS)
        self._outputs = [slot for slot in self._arrays if slot.role in OUTPUTS]
        self._uses = [(at, s.name, s.role in OUTPUTS) for at, s in enumerate(self._arrays)]
        pairs = itertools.combinations(range(len(self._arrays)), 2)
        self._pairs = [pair for pair in pairs if pair[0] < len(self._outputs)]
        self._cleared = [(at, s) for at, s in enumerate(self._outputs) if s.name in tuned.cleared]
        scratch = {s.name: allocate(site.driver, s) for s in slots if s.role == Role.SCRATCH}
        self._steps = []
        """Each a kernel, its step, what a call sets, and the other arguments, to keep them alive."""
        for step in plan.steps:
            assert program
            kernel, args = program.kernel(step.kernel), list(enumerate(plan.args_of(step)))
            places = [(index, self._arrays.index(s)) for index, s in args if s in self._arrays]
            scalars = [(index, slot) for index, slot in args if slot in self._scalars]
            fixed = bind(site.driver, kernel, plan, step, scratch)
            self._steps.append((kernel, step, places, scalars, fixed))

    def run(self, arguments: Mapping[str, Any], wait_for: Sequence[cl.Event] | None) -> Any:
        waits = list(wait_for) if wait_for else []
        if not self._staged:
            return self._submit(arguments, waits)
        made = {slot.name: self._output(slot) for slot in self._omitted}
        values = {**arguments, **made}
        self._check_outputs([getattr(v := values[s.name], "base_data", v) for s in self._outputs])
        staged = [(slot, values[slot.name]) for slot in self._staged if slot.nbytes]
        on_host = [(slot, value) for slot, value in staged if isinstance(value, np.ndarray)]
        if any(slot.role in INPUTS for slot, _ in on_host):
            self._await_inputs(waits, blocking=any(slot.role in OUTPUTS for slot, _ in on_host))
        held = {slot.name: self._hold(slot, value) for slot, value in staged}
        event = self._submit(values | held, waits)
        for slot, value in on_host:
            if slot.role in OUTPUTS:
                self._fetch(value, held[slot.name])
        if made and (finish := self._site.spec.finish):
            return self._finish(finish, values)
        return event if not made else made if len(made) > 1 else next(iter(made.values()))

    def _output(self, slot: Slot) -> Any:
        """An output that the caller left out: on the device if its inputs are."""
        if self._any_on_device and not slot.image and not self._site.spec.finish:
            return self._site.array_type(self._queue, slot.shape, slot.dtype)
        return np.empty(slot.shape, slot.dtype)

    def _check_outputs(self, memories: Sequence[Any]) -> None:
        where, outputs = self._site.spec.name, list(zip(self._outputs, memories, strict=False))
        for slot, value in outputs:
            if isinstance(value, np.ndarray) and not value.flags.writeable:
                raise CallError(f"{where}: {slot.name} is an output, but is read-only; pass a copy")
            if isinstance(value, np.ndarray) and overlaps_itself(value):
                raise CallError(f"{where}: the output {slot.name} overlaps itself; pass a copy")
        for one, other in itertools.combinations(outputs, 2):
            if overlap(*one, *other):
                names = f"{one[0].name} and {other[0].name}"
                raise CallError(f"{where}: the outputs {names} overlap; give each its own memory")

    def _await_inputs(self, waits: Sequence[cl.Event], blocking: bool) -> None:
        """Earlier commands may still be filling the numpy arrays."""
        if self._site.unordered:
            cl.enqueue_barrier(self._queue)
        for event in waits:
            # The caller of a call that does not block may set a user event only afterwards.
            if blocking or not isinstance(event, cl.UserEvent):
                event.wait()

    def _hold(self, slot: Slot, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return _Held(value, place_of(value).writes) if slot.image else value
        memory = allocate(self._site.driver, slot)
        if slot.role not in INPUTS:
            return _Held(memory, [])
        return _Held(memory, [copy(self._queue, memory, np.ascontiguousarray(value))])

    def _fetch(self, value: Any, held: _Held) -> None:
        target = value if value.flags.c_contiguous else np.empty(value.shape, value.dtype)
        copy(self._queue, target, held.base_data, wait_for=held.events)
        if target is not value:
            value[...] = target

    def _finish(self, finish: Function, values: Mapping[str, Any]) -> Any:
        from autotune.verify.inputs import scalars_of

        slots, tuned = self.tuned.launch.slots, self.tuned
        outputs = {slot.name: values[slot.name] for slot in slots if slot.role in OUTPUTS}
        outputs |= {n: v.get(self._queue) for n, v in outputs.items() if hasattr(v, "get")}
        scalars = scalars_of(tuple(s._replace(value=values.get(s.name, s.value)) for s in slots))
        with np.errstate(all="ignore"):
            return finish(outputs | scalars, {**tuned.config, **tuned.size})

    def _submit(self, values: Mapping[str, Any], waits: list[cl.Event]) -> cl.Event:
        """Enqueue the call after all that it depends on. Every repeated call pays for each line."""
        site, memories, places, addresses = self._site, [], [], 0
        with site.lock:
            for _, name, written in self._uses:
                array = values[name]
                memories.append(memory := array.base_data)
                places.append(place := place_of(memory))
                addresses |= place.address
                waits += array.events
                if written and place.reads:
                    waits += place.reads.values()
            suspect = addresses % site.alignment
            for one, other in self._pairs:
                a, b = places[one], places[other]
                suspect = suspect or (a.start < b.stop and b.start < a.stop)
            enqueue = self._enqueue_on_spares if suspect else self._enqueue
            if site.unordered:
                # Events are not enough: most of pyopencl's own operations wait for none.
                cl.enqueue_barrier(self._queue)
                event = enqueue(values, memories, waits)
                cl.enqueue_barrier(self._queue, [event])
            else:
                event = enqueue(values, memories, waits)
            # Later calls find the event in the place of those that it waited for.
            for at, name, written in self._uses:
                if written or site.unordered:
                    values[name].events[:] = (event,)
                reads = places[at].reads
                if written:
                    reads.clear()
                else:
                    if self._queue_id not in reads:
                        places[at].forget_finished_reads()
                    reads[self._queue_id] = event
        return event

    def _enqueue_on_spares(
        self, values: Mapping[str, Any], memories: list[Any], waits: list[cl.Event]
    ) -> cl.Event:
        """Run on copies of what is misaligned, and of the inputs that an output overlaps."""
        site, given = self._site, list(zip(self._arrays, memories, strict=True))
        outputs = given[: len(self._outputs)]
        self._check_outputs(memories)
        for at, (slot, memory) in enumerate(given):
            if place_of(memory).address % site.alignment or (
                slot.role not in OUTPUTS and any(overlap(slot, memory, *out) for out in outputs)
            ):
                memories[at] = site.spare(slot, memory)
                # Outputs too, as the kernel may leave a part of one as it was.
                waits = [site.transfer(slot, memories[at], memory, waits)]
        event = self._enqueue(values, memories, waits)
        for (slot, memory), used in zip(outputs, memories, strict=False):
            if used is not memory:
                event = site.transfer(slot, memory, used, [event])
        return event

    def _enqueue(
        self, values: Mapping[str, Any], memories: list[Any], waits: list[cl.Event]
    ) -> cl.Event:
        for at, slot in self._cleared:
            buffer, zero = self._site.as_buffer(memories[at]), np.zeros(1, "B")
            waits = [cl.enqueue_fill_buffer(self._queue, buffer, zero, 0, slot.nbytes, waits)]
        for kernel, step, arrays, scalars, _ in self._steps:
            for index, at in arrays:
                kernel.set_arg(index, memories[at])
            for index, slot in scalars:
                kernel.set_arg(index, self._scalar(slot, values[slot.name]))
            launch = self._queue, kernel, step.global_size, step.local_size, None, waits
            if observers:
                run = partial(cl.enqueue_nd_range_kernel, *launch)
                waits = [observers[-1](step.kernel, self.tuned, self._queue, run)]
            else:
                waits = [cl.enqueue_nd_range_kernel(*launch)]
        if self._steps:
            return waits[0]
        for slot in self._scalars:
            self._scalar(slot, values[slot.name])
        return cl.enqueue_marker(self._queue, waits)

    def departure(self, arguments: Mapping[str, Any]) -> tuple[str, Any] | None:
        """A pinned scalar that has another value in this call, and that value."""
        for slot, own in self.pinned:
            if (value := self._scalar(slot, arguments[slot.name])) != own:
                return slot.name, np.frombuffer(value, slot.dtype).reshape(slot.shape).tolist()
        return None

    def _scalar(self, slot: Slot, value: Any) -> bytes:
        why = f"is no {slot.dtype}"
        try:
            with np.errstate(all="raise", under="ignore"):
                packed = np.array(value.tolist() if hasattr(value, "tolist") else value, slot.dtype)
            is_number = packed.shape == slot.shape and not isinstance(value, str | None)
            if is_number and (packed.dtype.kind == "f" or (packed == value).all()):
                ends = self._ranges[slot.name]
                if not ends or ((ends[0] <= packed) & (packed < ends[1])).all():
                    return packed.tobytes()
                why = f"is outside its range [{ends[0]:g}, {ends[1]:g}); widen that and tune again"
        except (ValueError, TypeError, ArithmeticError):
            pass
        raise CallError(f"{self._site.spec.name}: {slot.name} is {value!r}, which {why}")
