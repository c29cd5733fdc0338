"""One call of a loaded kernel: its memory made safe to launch on, and its place in the queue."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import pyopencl as cl

from autotune.backend.bench.program import Program, allocate, argument, bind
from autotune.backend.opencl.pyopencl_driver import copy
from autotune.errors import CallError
from autotune.model.plan import ARRAYS, INPUTS, OUTPUTS, Role, Slot, Step
from autotune.runtime.layouts import is_bare
from autotune.runtime.lookup import Tuned
from autotune.runtime.memory import Window, overlap, overlaps_itself, place_of
from autotune.runtime.scalars import as_bytes
from autotune.runtime.site import Site
from autotune.spec.dtypes import from_bfloat16
from autotune.spec.function import Function
from autotune.spec.model import Arg
from autotune.spec.views import as_struct, from_memory, leaves, same_struct, seen, to_memory, turned

Observer = Callable[[str, Tuned, cl.CommandQueue, Callable[[], cl.Event]], cl.Event]
observers: list[Observer] = []
"""While `autotune.trace` is open, launches go through the last of these."""


class _Held(NamedTuple):
    """Device memory that is no pyopencl array, under the same names."""

    base_data: Any
    events: list[cl.Event]


def _is_unlike(arg: Arg, array: Any) -> bool:
    """Whether it has structs that lie otherwise than the kernel's."""
    return arg.struct is not None and array.dtype.names and not same_struct(array.dtype, arg.struct)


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
        given = {slot.name: arguments.get(slot.name) for slot in arrays}
        self._staged = [
            slot
            for slot in arrays
            if not isinstance(value := given[slot.name], site.array_type)
            or slot.offset
            or value.offset
        ]
        self._any_on_device = any(
            isinstance(v, site.array_type) or is_bare(v) for v in given.values()
        )
        self._omitted = [slot for slot in arrays if slot.name not in arguments]
        given_outputs = (
            () if site.bundled else arguments
        )  # a kernel may leave a part of one as it is
        self._sent = [slot for slot in arrays if slot.role in INPUTS or slot.name in given_outputs]
        self._scalars = [s for s in slots if s.role == Role.SCALAR and s.name in arguments]
        scope, own = site.planner.scope(tuned.size, tuned.config), site.spec.args
        self._ranges = {a.name: [float(part(scope)) for part in a.range] for a in own}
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
        self._scratch = [slot for slot in slots if slot.role == Role.SCRATCH]
        self._aliases = [slot for slot in slots if slot.role == Role.ALIAS]
        self._given_twice = [slot for slot in self._aliases if slot.name in arguments]
        self._with_memory = [*self._arrays, *self._scratch, *self._aliases]
        self._cleared = [
            (at, s) for at, s in enumerate(self._with_memory) if s.name in tuned.cleared
        ]
        kernels = {step[:2]: step for step in plan.steps}
        self._bound = {key: self._bind(program, step) for key, step in kernels.items()}
        self._steps: list[Any] = [
            (step, *self._bound[step[:2]][:3], self._own(step)) for step in plan.steps
        ]

    def _bind(self, program: Program | None, step: Step) -> tuple[Any, ...]:
        """A kernel, the memories and the scalars that a call sets, and the rest, to keep it alive."""
        assert program
        plan, places = self.tuned.launch, {s.name: at for at, s in enumerate(self._with_memory)}
        kernel, args = program.kernel(step.kernel), list(enumerate(plan.args_of(step)))
        memories = [(index, places[slot.name]) for index, slot in args if slot.name in places]
        scalars = [(index, slot) for index, slot in args if slot in self._scalars]
        return kernel, memories, scalars, bind(self._site.driver, kernel, plan, step, {})

    def _own(self, step: Step) -> list[tuple[int, Any]]:
        own = {slot.name: argument(self._site.driver, slot) for slot in step.own}
        return [(index, own[name]) for index, name in enumerate(step.args) if name in own]

    def run(self, arguments: Mapping[str, Any], wait_for: Sequence[cl.Event] | None) -> Any:
        waits = list(wait_for) if wait_for else []
        for slot in self._given_twice:
            if arguments[slot.name] is not arguments[slot.value]:
                why = f"is the buffer of '{slot.value}'; pass the same array, or leave it out"
                raise CallError(f"{self._site.spec.name}: '{slot.name}' {why}")
        if not self._staged:
            return self._submit(arguments, waits)
        made = {slot.name: self._output(slot) for slot in self._omitted}
        values = {**arguments, **made}
        staged = [(slot, values[slot.name]) for slot in self._staged if slot.nbytes]
        on_host = [(slot, value) for slot, value in staged if isinstance(value, np.ndarray)]
        held = {s.name: self._wrap(s, v) for s, v in staged if not isinstance(v, np.ndarray)}
        outputs = (held.get(slot.name, values[slot.name]) for slot in self._outputs)
        self._check_outputs([getattr(value, "base_data", value) for value in outputs])
        if any(slot in self._sent for slot, _ in on_host):
            self._await_inputs(waits, blocking=any(slot.role in OUTPUTS for slot, _ in on_host))
        held |= {slot.name: self._send(slot, value) for slot, value in on_host}
        event = self._submit(values | held, waits)
        for slot, value in on_host:
            if slot.role in OUTPUTS:
                self._fetch(slot, value, held[slot.name])
        if made and (finish := self._site.spec.finish):
            return self._finish(finish, values)
        return event if not made else made if len(made) > 1 else next(iter(made.values()))

    def _output(self, slot: Slot) -> Any:
        """An output that the caller left out: on the device if its inputs are."""
        arg = self._site.args[slot.name]
        rank = len(arg.shape)
        one = np.zeros((1,) * rank + slot.shape[rank:], slot.dtype)
        shape = slot.shape[: (like := seen(arg, slot, from_memory(arg, slot, one))).ndim]
        if not self._any_on_device or slot.image or self._site.spec.finish:
            return turned(arg, np.empty(shape, like.dtype))
        dtype = slot.dtype if slot.element == "bfloat16" else like.dtype
        made: Any = self._site.array_type(self._queue, shape, dtype)
        return (
            made.transpose((*range(rank)[::-1], *range(rank, like.ndim)))
            if arg.order == "f"
            else made
        )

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

    def _wrap(self, slot: Slot, value: Any) -> _Held:
        if not isinstance(value, self._site.array_type):
            return _Held(value, place_of(value).writes)
        start, nbytes = value.offset - slot.offset, slot.offset + slot.nbytes
        return _Held(self._site.part(value.base_data, start, nbytes), value.events)

    def _send(self, slot: Slot, value: Any) -> _Held:
        memory = allocate(self._site.driver, slot)
        if slot not in self._sent:
            return _Held(memory, [])
        value = turned(arg := self._site.args[slot.name], value)
        data = to_memory(
            slot, as_struct(value, cast(Any, arg.struct)) if _is_unlike(arg, value) else value
        )
        place = {"dst_offset": slot.offset} if slot.offset else {}
        return _Held(memory, [copy(self._queue, memory, data, **place)])

    def _fetch(self, slot: Slot, value: Any, held: _Held) -> None:
        value = turned(arg := self._site.args[slot.name], value)
        widened, unlike = slot.element == "bfloat16" and value.dtype == "f", _is_unlike(arg, value)
        dtype = slot.dtype if widened else arg.struct if unlike else value.dtype
        direct = value.flags.c_contiguous and not (widened or unlike)
        target = value if direct else np.empty(value.shape, dtype)
        place = {"src_offset": slot.offset} if slot.offset else {}
        flat = target.reshape(-1).view("B")
        copy(self._queue, flat, held.base_data, wait_for=held.events, **place)
        if unlike:
            fields = dict(leaves(target))
            for path, leaf in leaves(value):
                leaf[...] = fields[path]
        elif not direct:
            value[...] = from_bfloat16(target) if widened else target

    def _finish(self, finish: Function, values: Mapping[str, Any]) -> Any:
        from autotune.verify.inputs import scalars_of

        slots, tuned = self.tuned.launch.slots, self.tuned
        outputs = {slot.name: values[slot.name] for slot in slots if slot.role in OUTPUTS}
        outputs |= {n: v.get(self._queue) for n, v in outputs.items() if hasattr(v, "get")}
        given = {s.name: self._unpacked(s, self._scalar(s, values[s.name])) for s in self._scalars}
        slots = tuple(slot._replace(value=given.get(slot.name, slot.value)) for slot in slots)
        scalars = scalars_of(self._site.spec, slots)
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
        site, queue = self._site, self._queue
        if self._scratch or self._aliases:
            memories = [*memories, *map(site.spare, self._scratch)]
            memories += [self._alias(slot, memories) for slot in self._aliases]
        for at, slot in self._cleared:
            buffer, zero = site.as_buffer(memories[at]), np.zeros(1, "B")
            waits = [cl.enqueue_fill_buffer(queue, buffer, zero, slot.offset, slot.nbytes, waits)]
        for step, kernel, arrays, scalars, own in self._steps:
            for index, at in arrays:
                kernel.set_arg(index, memories[at])
            for index, slot in scalars:
                kernel.set_arg(index, self._scalar(slot, values[slot.name]))
            for index, value in own:
                site.driver.set_argument(kernel, index, value)
            launch = queue, kernel, step.global_size, step.local_size, step.global_offset, waits
            if observers:
                run = partial(cl.enqueue_nd_range_kernel, *launch)
                waits = [observers[-1](step.kernel, self.tuned.only(step), queue, run)]
            else:
                waits = [cl.enqueue_nd_range_kernel(*launch)]
        if self._steps:
            return waits[0]
        for slot in self._scalars:
            self._scalar(slot, values[slot.name])
        return cl.enqueue_marker(self._queue, waits)

    def _alias(self, slot: Slot, memories: Sequence[Any]) -> Any:
        at, array = next(
            pair for pair in enumerate(self._with_memory) if pair[1].name == slot.value
        )
        part = self._site.part(memories[at], slot.offset, array.offset + array.nbytes - slot.offset)
        if isinstance(part, Window):
            why = f"starts {slot.offset} bytes into {array.name}, where the device allows no sub-buffer"
            raise CallError(f"{self._site.spec.name}: {slot.name} {why}; use another size")
        return part

    def departure(self, arguments: Mapping[str, Any]) -> tuple[str, Any] | None:
        """A pinned scalar that has another value in this call, and that value."""
        for slot, own in self.pinned:
            if (value := self._scalar(slot, arguments[slot.name])) != own:
                return slot.name, self._unpacked(slot, value)
        return None

    def _unpacked(self, slot: Slot, data: bytes) -> Any:
        return np.frombuffer(data, slot.dtype).reshape(slot.shape).tolist()

    def _scalar(self, slot: Slot, value: Any) -> bytes:
        site = self._site
        return as_bytes(site.args[slot.name], slot, self._ranges[slot.name], value, site.spec.name)
