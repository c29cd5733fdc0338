"""Whether a device and its machine can hold a problem."""

from __future__ import annotations

from autotune.errors import SpecError
from autotune.launch import ARRAYS
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, show
from autotune.worker.rig import Rig

_COPIES = 3
"""Of the buffers, at the peak, in each of the command, the workers and the device."""


def check_room(rig: Rig, planner: Planner, size: Size, config: Config) -> None:
    """Refuse, before anything is allocated, buffers that the device or its machine cannot hold."""
    device, where = planner.device, f"{planner.spec.where}: the size {show(size)} is too large"
    arrays = [slot for slot in planner.launch(size, config).slots if slot.role in ARRAYS]
    largest, total = max(arrays, key=lambda slot: slot.nbytes), sum(slot.nbytes for slot in arrays)
    copies = _COPIES * (1 + (not rig.link.remote) + (rig.is_cpu or device.shared_memory))
    for what, needed, owner, room in (
        (
            f"the buffer {largest.name} takes",
            largest.nbytes,
            device.device_name,
            device.max_alloc_size,
        ),
        ("the buffers take", total, device.device_name, device.global_mem_size),
        (
            f"checking takes {copies} times the buffers,",
            copies * total,
            "the machine",
            rig.link.machine["memory"],
        ),
    ):
        if needed > room:
            raise SpecError(
                f"{where}: {what} {needed >> 20:,} MiB, and {owner} allows {room >> 20:,} MiB of "
                "memory; use a smaller one in 'sizes' or --size"
            )
    if not device.images and any(slot.image for slot in arrays):
        raise SpecError(
            f"{planner.spec.where}: args: {device.device_name} has no images; "
            "choose another --device"
        )
