"""A plan with its kernels and arrays, ready to launch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from autotune.backend.bench.arrays import Plain
from autotune.backend.bench.program import Program, argument, bind
from autotune.backend.codes import REFUSALS, explain
from autotune.backend.driver import Driver, DriverError, Handle
from autotune.model.failure import Failure, Status
from autotune.model.plan import Plan, Role, Step


class Runner:
    """It serves any plan that differs from its own only in sizes and in the steps' own slots."""

    def __init__(self, program: Program, plan: Plan, arrays: Sequence[Plain]) -> None:
        self.program, self.driver, self.plan, self.arrays = program, program.driver, plan, arrays
        self.in_place = [a for a in arrays if a.slot.role == Role.INOUT or a.slot.value == 0]
        self.spans: list[list[float]] = []
        """Of a pipeline's samples so far: the milliseconds of each launch, then of the whole."""
        named = {array.slot.name: array for array in arrays}
        memory = {name: array.memory for name, array in named.items()}
        for slot in (slot for slot in plan.slots if slot.role == Role.ALIAS):
            memory[slot.name] = named[slot.value].rest(slot.offset)
        steps = {step[:2]: step for step in plan.steps}
        self._kernels = {key: program.kernel(step.kernel) for key, step in steps.items()}
        self._values = [bind(self.driver, self._kernels[k], plan, steps[k], memory) for k in steps]

    def restore(self) -> None:
        """Keep an in-place kernel from running on its own growing, and at last infinite, output."""
        for array in self.in_place:
            array.restore()

    def enqueue(self) -> list[Handle]:
        """An event for each step."""
        return list(map(self.launch, self.plan.steps))

    def launch(self, step: Step) -> Handle:
        kernel = self._kernels[step[:2]]
        for slot in step.own:
            for index in (at for at, name in enumerate(step.args) if name == slot.name):
                self.driver.set_argument(kernel, index, argument(self.driver, slot))
        try:
            return self.driver.launch(kernel, *step[2:5])
        except DriverError as error:
            if error.code not in REFUSALS:
                raise
            message = f"the launch was refused: {explain(error.code)}"
            raise Failure(Status.REFUSED, message) from None


def finish(driver: Driver, event: Handle) -> None:
    """Wait for an event. A launch that failed while it ran may show it only in the status."""
    try:
        driver.wait(event)
        status = min(0, driver.status(event))
    except DriverError as error:
        status = error.code
        with suppress(DriverError):
            status = min(0, driver.status(event)) or status
    if status:
        raise Failure(Status.CRASH, f"the event's status is {explain(status)}", fatal=True)
