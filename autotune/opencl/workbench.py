"""One problem on the device: its arrays, and the checked launch of any config on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

import pyopencl as cl

from autotune.launch import ARRAYS, OUTPUTS, Launch, Slot
from autotune.opencl.arrays import Data, Guarded, Plain, Resident
from autotune.opencl.compare import Array, other_poisons
from autotune.opencl.device import Device
from autotune.opencl.failure import Failure, explain
from autotune.opencl.program import REFUSALS, bind
from autotune.opencl.scan import CLEAN, Scanner

_RESIDENT_FROM = 1 << 20
"""Smaller arrays are read back sooner than a comparing kernel is built."""
_GUARD_ROOM = 3 << 20


class Workbench:
    """`mode` is where results are compared: "device" or "host"."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        device: Device,
        data: Mapping[str, Data],
        mode: str,
        scanner: Scanner,
    ) -> None:
        self.queue, self._device, self._data, self._mode = queue, device, data, mode
        self._scanner = scanner
        self._arrays: dict[str, Plain] = {}
        held = sum(
            array.nbytes for item in data.values() for array in item[:2] if array is not None
        )
        if 3 * held > device.global_mem_size and mode == "device":
            self._mode = "host"

    def _array(self, slot: Slot) -> Plain:
        array = self._arrays.get(slot.name)
        if array is None or array.slot != slot:
            array = self._arrays[slot.name] = self._make(slot, self._data.get(slot.name, Data()))
        return array

    def _make(self, slot: Slot, data: Data) -> Plain:
        if slot.image or slot.nbytes + _GUARD_ROOM > self._device.max_alloc_size:
            return Plain(self.queue, slot, data)
        exact_or_float = slot.dtype.startswith("float") or not any(data.tolerance)
        comparable = slot.role == "in" or (data.expected is not None and exact_or_float)
        if self._mode == "device" and comparable and slot.nbytes >= _RESIDENT_FROM:
            with suppress(cl.Error, Failure):
                if self._scan_works(array := Resident(self.queue, slot, data)):
                    return array
        return Guarded(self.queue, slot, data)

    def _scan_works(self, array: Resident) -> bool:
        """The scan is at the driver's mercy too, so it must first tell poison from a result."""
        array.scan(self._scanner)
        return (self._scanner.results() == [CLEAN]) == (array.slot.role == "in")

    def job(self, kernel: cl.Kernel, launch: Launch) -> Job:
        arrays = [self._array(slot) for slot in launch.slots if slot.role in ARRAYS]
        return Job(self.queue, kernel, launch, arrays)

    def check(
        self, job: Job, wait: Callable[[cl.Event], None], compare: bool, poison: int | None
    ) -> cl.Event:
        """Launch once on restored arrays, and raise unless all is as expected.

        Without `compare`, the outputs' values are left to the caller. `poison` picks one of
        `other_poisons`.
        """
        outputs = [array for array in job.arrays if array.slot.role in OUTPUTS]
        for array in outputs:
            array.restore(None if poison is None else other_poisons(array.slot.dtype)[poison])
        job.bind()
        wait(event := job.enqueue())
        for array in () if compare else outputs:
            array.inspect_guards()
        self.inspect([array for array in job.arrays if compare or array not in outputs])
        return event

    def inspect(self, arrays: list[Plain]) -> None:
        resident = [array for array in arrays if isinstance(array, Resident)]
        for array in resident:
            array.scan(self._scanner)
        chunks = dict(zip(resident, self._scanner.results(), strict=True))
        failures: list[tuple[bool, bool, int, Failure]] = []
        # Each array is looked at, so that all damage is mended before the next config runs.
        for each in arrays:
            try:
                each.explain(chunks[each]) if isinstance(each, Resident) else each.inspect()
            except Failure as failure:
                failures.append((not failure.fatal, each.slot.role != "in", len(failures), failure))
        if failures:
            raise min(failures)[-1]


class Job:
    """One config, ready to launch."""

    def __init__(
        self, queue: cl.CommandQueue, kernel: cl.Kernel, launch: Launch, arrays: list[Plain]
    ) -> None:
        self.queue, self.kernel, self.launch, self.arrays = queue, kernel, launch, arrays
        self.in_place = [array for array in arrays if array.slot.role == "inout"]

    def bind(self) -> None:
        self._values = bind(self.kernel, self.launch, {a.slot.name: a.memory for a in self.arrays})

    def restore(self) -> None:
        """Keep an in-place kernel from running on its own growing, and at last infinite, output."""
        for array in self.in_place:
            array.restore()

    def enqueue(self) -> cl.Event:
        try:
            return cl.enqueue_nd_range_kernel(
                self.queue, self.kernel, self.launch.global_size, self.launch.local_size
            )
        except cl.Error as error:
            if error.code in REFUSALS:
                raise Failure(
                    "constraints", f"the launch was refused: {explain(error.code)}"
                ) from None
            raise

    def outputs(self) -> dict[str, Array]:
        return {
            array.slot.name: array.read() for array in self.arrays if array.slot.role in OUTPUTS
        }


def finish(event: cl.Event) -> None:
    """Wait for an event. A launch that failed while it ran may show it only in the status."""
    try:
        event.wait()
        status = min(0, event.command_execution_status)
    except cl.Error as error:
        status = error.code
        with suppress(cl.Error):
            status = min(0, event.command_execution_status) or status
    if status:
        raise Failure("runtime", f"the event's status is {explain(status)}", fatal=True)
