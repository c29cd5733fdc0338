"""What the calls of one loaded kernel share."""

import threading
from collections.abc import Sequence
from typing import Any, cast

import pyopencl as cl

from autotune.backend import images
from autotune.backend.opencl.pyopencl_driver import PyOpenCL, region_of
from autotune.model.plan import Slot
from autotune.paths import bundled_specs
from autotune.runtime.memory import Window, place_of
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec


class Site:
    def __init__(self, spec: Spec, queue: cl.CommandQueue) -> None:
        from pyopencl.array import Array

        self.spec, self.queue, self.array_type = spec, queue, Array
        self.args = {arg.name: arg for arg in spec.args}
        self.driver = PyOpenCL(queue)
        self.planner = Planner(spec, self.driver.device)
        original = bundled_specs().get(spec.name) or bundled_specs().get(spec.kernel)
        self.bundled = original is not None and (
            original == spec.path or read_spec(original).version == spec.version
        )
        """Such a kernel needs little alignment, and with an empty input it sums over nothing."""
        self._part_alignment = queue.device.mem_base_addr_align // 8
        self.alignment = 16 if self.bundled else self._part_alignment
        out_of_order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.unordered = bool(queue.properties & out_of_order)
        self.lock = threading.Lock()
        """Held while a call is enqueued, as kernel arguments and spares are shared."""
        self._spares: dict[str, tuple[Any, Any]] = {}

    def spare(self, slot: Slot, like: Any = None) -> Any:
        """Scratch, or memory to stand in for an argument. It is reused, lest each call hold its own."""
        known, spare = self._spares.get(slot.name, (0, None))
        if slot.image:
            form = images.form_of(slot)._replace(flags=images.READ_WRITE)
            form = form if like is None else form._replace(order=like.format.channel_order)
            if known != form:
                self._spares[slot.name] = known, spare = form, self.driver.image(form)
        elif known < (needed := slot.offset + slot.nbytes):
            self._spares[slot.name] = known, spare = needed, self.driver.buffer(needed)
        return spare

    def part(self, memory: Any, start: int, nbytes: int) -> Any:
        """Some of a buffer: as a sub-buffer where the device allows one there, or else a `Window`."""
        if not start:
            return memory
        whole, within = self.as_buffer(memory), start
        if (parent := whole.associated_memobject) is not None:
            whole, within = parent, start + whole.offset
        if start < 0 or within % self._part_alignment or isinstance(memory, cl.SVMPointer):
            return Window(memory, start)
        part = cast(Any, cl.Buffer.from_int_ptr(whole.int_ptr)).get_sub_region(within, nbytes)
        place_of(part).reads = place_of(memory).reads
        return part

    def transfer(self, slot: Slot, target: Any, source: Any, waits: Sequence[cl.Event]) -> Any:
        """Copy an argument on the device."""
        if slot.image:  # pyopencl's own copy takes only 2D and 3D images
            place = (0, 0, 0), (0, 0, 0), region_of(source)
            return cast(Any, cl._cl)._enqueue_copy_image(self.queue, source, target, *place, waits)
        sides = [(m.memory, m.start) if isinstance(m, Window) else (m, 0) for m in (target, source)]
        starts = {"dst_offset": sides[0][1] + slot.offset, "src_offset": sides[1][1] + slot.offset}
        target, source = (self.as_buffer(memory) for memory, _ in sides)
        extent: dict[str, Any] = starts | {"byte_count": slot.nbytes}
        return cl.enqueue_copy(self.queue, target, source, wait_for=waits, **extent)

    def as_buffer(self, memory: Any) -> Any:
        """SVM as a buffer, which copies and fills take; any other memory as it is."""
        return memory.as_buffer(self.queue.context) if isinstance(memory, cl.SVMPointer) else memory
