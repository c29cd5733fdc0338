"""Where the memory of a call's arguments lies, and whether it overlaps."""

from copy import copy
from typing import Any

import numpy as np
import pyopencl as cl

from autotune.model.plan import Slot


class Window:
    """Memory from a byte on at which no sub-buffer can start. A launch gets a copy of it."""

    def __init__(self, memory: Any, start: int) -> None:
        self.memory, self.start = memory, start
        self._autotune_place = place = copy(place_of(memory))
        place.address, place.start = 1, place.start + start


class Place:
    """Where a buffer, an image or SVM lies, and what is under way on it."""

    __slots__ = ("address", "reads", "start", "stop", "writes")

    def __init__(self, memory: Any) -> None:
        self.address, self.start = _locate(memory)
        pitched = memory.row_pitch * memory.height if isinstance(memory, cl.Image) else 0
        self.stop = self.start + max(memory.size, pitched)
        self.reads: dict[int, cl.Event] = {}
        """The last by each queue. In an array's `events` they would make readers take turns."""
        self.writes: list[cl.Event] = []
        """The `events` that an image lacks."""

    def forget_finished_reads(self) -> None:
        for queue, event in list(self.reads.items()):
            if event.command_execution_status <= cl.command_execution_status.COMPLETE:
                self.reads.pop(queue, None)


def _locate(memory: Any) -> tuple[int, int]:
    """The host address, or 0; and the start on a line that has room for every buffer."""
    if isinstance(memory, cl.SVMPointer):
        return memory.svm_ptr, memory.svm_ptr
    if (parent := memory.associated_memobject) is not None:
        address, start = _locate(parent)
        return address and address + memory.offset, start + memory.offset
    if memory.flags & cl.mem_flags.USE_HOST_PTR:
        address = memory.get_host_array((1,), np.uint8).ctypes.data
        return address, address
    return 0, memory.int_ptr << 64


def place_of(memory: Any) -> Place:
    # On the object itself: the driver is slow to ask, and pyopencl allows no weak references.
    try:
        place: Place = memory._autotune_place
    except AttributeError:
        place = memory._autotune_place = Place(memory)
    return place


def _span(slot: Slot, value: Any) -> range:
    """The bytes from the first to the last of a numpy array or of device memory."""
    if isinstance(value, np.ndarray):
        reach = [step * (count - 1) for step, count in zip(value.strides, value.shape, strict=True)]
        start = value.ctypes.data + sum(step for step in reach if step < 0)
        return range(start, start + sum(map(abs, reach)) + value.itemsize)
    place = place_of(value)
    start = place.start + slot.offset
    return range(start, place.stop if slot.image else start + slot.nbytes)


def overlap(slot: Slot, value: Any, other_slot: Slot, other: Any) -> bool:
    if isinstance(value, np.ndarray) and isinstance(other, np.ndarray):
        return bool(np.shares_memory(value, other))  # they may interleave
    ours, theirs = _span(slot, value), _span(other_slot, other)
    return ours.start < theirs.stop and theirs.start < ours.stop


def overlaps_itself(array: Any) -> bool:
    reach = array.itemsize
    for step, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and step < reach:
            return True
        reach += step * (count - 1)
    return False
