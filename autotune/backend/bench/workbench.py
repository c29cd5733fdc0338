"""One problem on the device: its arrays, and the checked launch of any config on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from copy import copy

from autotune.backend.bench.arrays import Data, Guarded, Plain, Resident
from autotune.backend.bench.compare import other_poisons
from autotune.backend.bench.program import Program
from autotune.backend.bench.runner import Runner
from autotune.backend.bench.scan import CLEAN, Scanner
from autotune.backend.driver import Driver, DriverError
from autotune.model.failure import Failure
from autotune.model.plan import OUTPUTS, Plan, Role, Slot

_RESIDENT_FROM = 1 << 20
"""Smaller arrays are read back sooner than a comparing kernel is built."""
_GUARD_ROOM, _RECENT = 3 << 20, 32


class Workbench:
    """With a `scanner`, large arrays are compared on the device, if it has room for them."""

    def __init__(self, driver: Driver, data: Mapping[str, Data], scanner: Scanner | None) -> None:
        self._driver, self._data = driver, data
        self._arrays: dict[str, Plain] = {}
        self._recent = deque[tuple[object, Runner]](maxlen=_RECENT)
        held = sum(a.nbytes for item in data.values() for a in item[:2] if a is not None)
        self._scanner = scanner if 3 * held <= driver.device.global_mem_size else None

    def runner(self, program: Program, plan: Plan) -> Runner:
        for slot in plan.arrays:
            if slot.name not in self._arrays or self._arrays[slot.name].slot != slot:
                self._arrays[slot.name] = self._make(slot, self._data.get(slot.name, Data()))
                self._recent.clear()
        # Making a kernel takes longer than a short trial, so other local sizes use the same one.
        bare = program, plan._replace(steps=()), {step[:2] for step in plan.steps}
        if not (known := next((runner for key, runner in self._recent if key == bare), None)):
            known = Runner(program, plan, [self._arrays[slot.name] for slot in plan.arrays])
            self._recent.appendleft((bare, known))
        runner = copy(known)
        runner.plan, runner.spans = plan, []
        return runner

    def _make(self, slot: Slot, data: Data) -> Plain:
        if (
            slot.image
            or slot.offset + slot.nbytes + _GUARD_ROOM > self._driver.device.max_alloc_size
        ):
            return Plain(self._driver, slot, data)
        exact_or_float = slot.dtype.startswith("float") or not any(data.tolerance)
        comparable = slot.role == Role.IN or (data.expected is not None and exact_or_float)
        dear_to_read = slot.nbytes >= _RESIDENT_FROM or self._driver.latency_ms
        if self._scanner and comparable and dear_to_read and not slot.offset:
            with suppress(DriverError, Failure):
                # The scan is at the driver's mercy too, so it must first tell poison from a result.
                (array := Resident(self._driver, slot, data)).scan(self._scanner)
                if (self._scanner.results() == [CLEAN]) == (slot.role == Role.IN):
                    return array
        return Guarded(self._driver, slot, data)

    def reset(self, runner: Runner, poison: int | None) -> None:
        """Before a launch that is to be inspected. `poison` picks one of `other_poisons`."""
        for array in (array for array in runner.arrays if array.slot.role != Role.IN):
            array.restore(None if poison is None else other_poisons(array.slot.dtype)[poison])

    def inspect(self, runner: Runner, compare: bool) -> None:
        """Raise unless all is as expected. Without `compare`, the outputs may hold anything."""
        whole = [array for array in runner.arrays if compare or array.slot.role not in OUTPUTS]
        chunks: dict[Plain, int] = {}
        if scanner := self._scanner:
            resident = [array for array in whole if isinstance(array, Resident)]
            for array in resident:
                array.scan(scanner)
            chunks = dict(zip(resident, scanner.results(), strict=True))
        failures: list[Failure] = []
        # Each array is looked at, so that all damage is mended before the next config runs.
        for each in sorted(runner.arrays, key=lambda array: array.slot.role != Role.IN):
            try:
                if isinstance(each, Resident) and each in chunks:
                    each.explain(chunks[each])
                else:
                    each.inspect() if each in whole else each.inspect_guards()
            except Failure as failure:
                failures.append(failure)
        if failures:
            raise max(failures, key=lambda failure: failure.fatal)
