"""Whether a device and its machine can hold a problem."""

from __future__ import annotations

from autotune.backend.connection import Connection
from autotune.errors import SpecError
from autotune.model.plan import Plan
from autotune.model.trial import Size, show
from autotune.spec.planner import Planner

_COPIES = 3
"""Of the buffers, at the peak, in each of the command, the workers and the device."""


def check_room(connection: Connection, planner: Planner, size: Size, plan: Plan) -> None:
    """Refuse, before anything is allocated, buffers that the device or its machine cannot hold."""
    device, where = planner.device, f"{planner.spec.where}: the size {show(size)} is too large"
    arrays = plan.arrays
    largest, total = max(arrays, key=lambda slot: slot.nbytes), sum(slot.nbytes for slot in arrays)
    copies = _COPIES * (1 + (not connection.remote) + (device.is_cpu or device.shared_memory))
    name, memory = device.device_name, connection.machine.memory
    for what, needed, owner, room in (
        (f"the buffer {largest.name} takes", largest.nbytes, name, device.max_alloc_size),
        ("the buffers take", total, name, device.global_mem_size),
        (f"checking takes {copies} times the buffers,", copies * total, "the machine", memory),
    ):
        if needed > room:
            raise SpecError(
                f"{where}: {what} {needed >> 20:,} MiB, and {owner} allows {room >> 20:,} MiB of "
                "memory; use a smaller one in 'sizes' or --size"
            )
    if not device.images and any(slot.image for slot in arrays):
        raise SpecError(
            f"{planner.spec.where}: args: {name} has no images; choose another --device"
        )
