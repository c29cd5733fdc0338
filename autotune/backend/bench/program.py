"""Building kernels and setting their arguments. The tuner and the runtime both come through here."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from autotune.backend.codes import explain
from autotune.backend.driver import Driver, DriverError, Handle, Resources
from autotune.backend.features import lacking
from autotune.backend.images import form_of
from autotune.backend.logs import shortened
from autotune.backend.origins import in_users_terms
from autotune.model.device import Device
from autotune.model.failure import Failure, Status
from autotune.model.plan import ARM_REGISTERS, ARRAYS, BINARY, Plan, Role, Slot, Step

MAX_LOG = 4000
_WITH_MEMORY = (*ARRAYS, Role.SCRATCH, Role.ALIAS)


class Program:
    """The build of one source and set of options."""

    def __init__(
        self, driver: Driver, source: str, options: Sequence[str], binary: bytes = b""
    ) -> None:
        self.driver, self.compile_ms = driver, 0.0
        self.warm: set[object] = set()
        """The local sizes that it has been launched with."""
        self.known: dict[str, Resources] = {}
        """By kernel. A binary's build leaves no log to read the registers and spills from."""
        flags = [*options, *filter(None, [driver.device.profile.report_option])]
        if source.startswith(BINARY):
            binary = bytes.fromhex(source.removeprefix(BINARY))
        if binary:
            # Arm's driver refuses this option for a binary, whose registers are settled.
            kept = [flag for flag in flags if not flag.startswith(ARM_REGISTERS)]
            with suppress(DriverError):
                self.handle = driver.program(binary)
                driver.build(self.handle, " ".join(kept))
                return
        if source.startswith(BINARY):
            message = "this driver does not take the binary; run it on the driver that made it"
            raise Failure(Status.COMPILE, message, build_failed=True)
        self.handle = driver.program(source)
        try:
            driver.build(self.handle, " ".join(flags))
        except DriverError as error:
            log = driver.log(self.handle).strip() or explain(error.code)
            if len(log) > MAX_LOG and (first := re.search(r"(?m)^.*\berror\b", log)):
                log = log[first.start() :]  # warnings would crowd it out
            advice = lacking(driver.device, source, options, log)
            log = in_users_terms(shortened(log)[:MAX_LOG], source)
            raise Failure(Status.COMPILE, f"{advice}\n{log}".strip(), build_failed=True) from None

    def kernel(self, name: str) -> Handle:
        try:
            return self.driver.kernel(self.handle, name)
        except DriverError as error:
            message = f"{name}: {explain(error.code)}"
            raise Failure(Status.COMPILE, message, build_failed=True) from None

    def resources(self, name: str) -> Resources:
        if name not in self.known:
            # A new kernel object, as the local memory of a used one includes its last arguments.
            found = self.driver.resources(self.kernel(name))
            report = self.driver.log(self.handle).partition(f"entry function '{name}'")[2]
            if registers := re.search(r"Used (\d+) registers", report):
                found = found._replace(registers=int(registers[1]))
            if spills := re.search(r"(\d+) bytes spill stores", report):
                found = found._replace(spill_bytes=int(spills[1]))
            self.known[name] = found
        return self.known[name]

    def group(self, name: str, wish: int) -> int:
        """The largest power of two up to `wish` that the kernel takes as a 1D local size."""
        device = self.driver.device
        limits = self.resources(name).max_group, device.max_work_group_size
        return 1 << (min(wish, *limits, device.max_work_item_sizes[0]).bit_length() - 1)

    def check_limits(self, plan: Plan) -> None:
        for step in plan.steps:
            check_limits(plan, step, self.resources(step.kernel), self.driver.device)


def check_limits(plan: Plan, step: Step, resources: Resources, device: Device) -> None:
    """Refuse what the built kernel cannot run. Some drivers would launch it and crash."""
    local, limit = step.local_size, resources.max_group
    if device.profile.understates_group_limit:
        # A quarter of a multiprocessor has 16,384 registers, for warps of 32, in steps of 8 each.
        per_warp = math.ceil((resources.registers or 8) / 8) * 8 * 32
        limit = min(device.max_work_group_size, 16384 // per_warp * 4 * 32)
    if local and math.prod(local) > limit:
        message = f"the built kernel allows {limit} work items in a group, not {math.prod(local)}"
        raise Failure(Status.REFUSED, message, max_group=limit)
    if (required := resources.required_group) and (*(local or ()), 1, 1)[:3] != required:
        wanted = list(required[: len(step.global_size)])
        message = f"the kernel requires one local size; write 'local: {wanted}'"
        raise Failure(Status.REFUSED, message)
    fixed, room = resources.local_bytes, device.local_mem_size
    if (needed := fixed + sum(s.nbytes for s in plan.args_of(step) if s.role == Role.LOCAL)) > room:
        message = f"needs {needed} bytes of local memory; the device has {room}"
        raise Failure(Status.REFUSED, message, build_failed=fixed > room)


def allocate(driver: Driver, slot: Slot) -> Handle:
    return driver.image(form_of(slot)) if slot.image else driver.buffer(slot.offset + slot.nbytes)


def bind(
    driver: Driver, kernel: Handle, plan: Plan, step: Step, memory: Mapping[str, Handle]
) -> list[Handle]:
    """Set the kernel's arguments, but for memory that is not given. Keep the result alive."""
    values = []
    for index, slot in enumerate(plan.args_of(step)):
        if slot.name in memory or slot.role not in _WITH_MEMORY:
            values.append(memory[slot.name] if slot.name in memory else argument(driver, slot))
            driver.set_argument(kernel, index, values[-1])
    driver.set_batching(kernel, plan.batch_size, plan.batch_modifier)
    return values


def argument(driver: Driver, slot: Slot) -> Handle:
    """Of a slot that has no memory."""
    if slot.role == Role.SCALAR:
        return np.array(slot.value, slot.dtype).tobytes()
    if slot.role == Role.SAMPLER:
        return driver.sampler(*slot.value)
    return slot.nbytes if slot.role == Role.LOCAL else None
