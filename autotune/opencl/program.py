"""Building a kernel and launching it. The tuner and the runtime both come through here."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from autotune.launch import ARM_REGISTERS, Launch, Slot
from autotune.opencl import pocl, vendor
from autotune.opencl.device import Device
from autotune.opencl.failure import Failure, explain

MAX_LOG = 4000
REFUSALS = (-5, -54, -55)
"""The codes with which a launch is refused for its local size, before anything runs."""


class Resources(NamedTuple):
    """What the driver tells of a built kernel."""

    max_group: int
    required_group: tuple[int, ...] | None
    local_bytes: int
    private_bytes: int
    registers: int | None
    spill_bytes: int | None


class Program:
    """The build of one source and set of options for a queue's device."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        device: Device,
        source: str,
        options: Sequence[str],
        binary: bytes | None = None,
    ) -> None:
        self._handle, self.device = queue.device, device
        pocl.require_linker(device)
        # pyopencl's own Program would add a second cache, warnings, and lose a failed build's log.
        create: Any = cl._cl._Program
        flags = [*options, *["-cl-nv-verbose"] * device.has("cl_nv_compiler_options")]
        if "<pyopencl-" in source:
            flags.append(f"-I{Path(cl.__file__).parent / 'cl'}")
        if binary:
            with suppress(cl.Error):
                self._program = create(queue.context, [self._handle], [binary])
                # Arm's driver refuses this option for a binary, whose registers are settled.
                kept = (flag for flag in flags if not flag.startswith(ARM_REGISTERS))
                self._program._build(" ".join(kept).encode(), [self._handle])
                return
        self._program = create(queue.context, source)
        try:
            self._program._build(" ".join(flags).encode(), [self._handle])
        except cl.Error as error:
            log = self.log[:MAX_LOG] or explain(error.code)
            raise Failure("compile", log, build_failed=True) from None

    @property
    def log(self) -> str:
        return str(self._program.get_build_info(self._handle, cl.program_build_info.LOG)).strip()

    def binary(self) -> bytes:
        return bytes(self._program.get_info(cl.program_info.BINARIES)[0])

    def kernel(self, name: str) -> cl.Kernel:
        try:
            return cl.Kernel(self._program, name)
        except cl.Error as error:
            raise Failure("compile", f"{name}: {explain(error.code)}", build_failed=True) from None

    def group(self, name: str, wish: int) -> int:
        """The largest power of two up to `wish` that the kernel takes as a 1D local size."""
        device = self.device
        limits = self.resources(name).max_group, device.max_work_group_size
        return 1 << (min(wish, *limits, device.max_work_item_sizes[0]).bit_length() - 1)

    def resources(self, name: str) -> Resources:
        # A new kernel object, as the local memory of a used one includes its last arguments.
        kernel, info = self.kernel(name), cl.kernel_work_group_info

        def query(what: Any) -> Any:
            return kernel.get_work_group_info(what, self._handle)

        report = self.log.partition(f"entry function '{name}'")[2]
        registers = re.search(r"Used (\d+) registers", report)
        stores = re.search(r"(\d+) bytes spill stores", report)
        spilled = int(stores[1]) if stores else None
        if self.device.has("cl_intel_required_subgroup_size"):
            spilled = vendor.intel_spill_bytes(kernel, self._handle)
        required = tuple(query(info.COMPILE_WORK_GROUP_SIZE))
        return Resources(
            query(info.WORK_GROUP_SIZE),
            required if all(required) else None,
            query(info.LOCAL_MEM_SIZE),
            query(info.PRIVATE_MEM_SIZE),
            int(registers[1]) if registers else None,
            spilled,
        )


def group_limit(resources: Resources, device: Device) -> int:
    """The largest work group worth launching."""
    if not device.is_nvidia:
        return resources.max_group
    # NVIDIA says 256 for kernels that run, and run best, with more. Registers set the real limit:
    # each quarter of a multiprocessor has 16,384, given to warps of 32 in steps of 8 per thread.
    per_warp = math.ceil((resources.registers or 8) / 8) * 8 * 32
    return min(device.max_work_group_size, 16384 // per_warp * 4 * 32)


def check_limits(launch: Launch, resources: Resources, device: Device) -> None:
    """Refuse what the built kernel cannot run. Some drivers would launch it and crash."""
    local, limit = launch.local_size, group_limit(resources, device)
    if local and math.prod(local) > limit:
        message = f"the built kernel allows {limit} work items in a group, not {math.prod(local)}"
        raise Failure("constraints", message, max_group=limit)
    if (required := resources.required_group) and (*(local or ()), 1, 1)[:3] != required:
        wanted = list(required[: len(launch.global_size)])
        raise Failure("constraints", f"the kernel requires one local size; write 'local: {wanted}'")
    needed = resources.local_bytes + sum(s.nbytes for s in launch.slots if s.role == "local")
    if needed > device.local_mem_size:
        raise Failure(
            "constraints",
            f"needs {needed} bytes of local memory; the device has {device.local_mem_size}",
            build_failed=resources.local_bytes > device.local_mem_size,
        )


def bind(kernel: cl.Kernel, launch: Launch, memory: Mapping[str, Any]) -> list[Any]:
    """Set the kernel's arguments, but for arrays not in `memory`. Keep the result alive."""
    values = [memory.get(slot.name, _argument(kernel, slot)) for slot in launch.slots]
    for index, value in enumerate(values):
        if value is not None:
            kernel.set_arg(index, value)
    vendor.set_batching(kernel, launch.batch_size, launch.batch_modifier)
    return values


def _argument(kernel: cl.Kernel, slot: Slot) -> Any:
    if slot.role == "scalar":
        return np.array(slot.value, slot.dtype).tobytes()
    if slot.role == "local":
        return cl.LocalMemory(slot.nbytes)
    if slot.role == "sampler":
        normalized, addressing, filtering = slot.value
        return cl.Sampler(
            kernel.context,
            normalized,
            getattr(cl.addressing_mode, addressing.upper()),
            getattr(cl.filter_mode, filtering.upper()),
        )
    return None


def make_image(context: cl.Context, slot: Slot) -> cl.Image:
    """An empty image whose pixels lie in memory as the slot's array does."""
    dtype = np.dtype(slot.dtype)
    floats = "HALF_FLOAT" if dtype.itemsize == 2 else "FLOAT"
    kind = {"f": floats, "i": "SIGNED_INT{}", "u": "UNSIGNED_INT{}"}[dtype.kind]
    order = {(): "R", (2,): "RG", (4,): "RGBA"}[slot.shape[2:]]
    layout = cl.ImageFormat(
        getattr(cl.channel_order, order), getattr(cl.channel_type, kind.format(dtype.itemsize * 8))
    )
    access = {"in": cl.mem_flags.READ_ONLY, "out": cl.mem_flags.WRITE_ONLY}
    flags = access.get(slot.role, cl.mem_flags.READ_WRITE)
    return cl.create_image(context, flags, layout, shape=slot.shape[1::-1])


def copy(queue: cl.CommandQueue, target: Any, source: Any, **keywords: Any) -> cl.Event:
    """Copy between a host array and a buffer or a whole image."""
    for side in (target, source):
        if isinstance(side, cl.Image):
            keywords |= {"origin": (0, 0), "region": (side.width, side.height)}
    event: cl.Event = cl.enqueue_copy(queue, target, source, **keywords)
    return event
