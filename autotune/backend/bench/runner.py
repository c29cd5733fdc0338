"""A plan with its kernels and arrays, ready to launch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from autotune.backend.bench.arrays import Plain
from autotune.backend.bench.program import Program, bind
from autotune.backend.codes import REFUSALS, explain
from autotune.backend.driver import Driver, DriverError, Handle
from autotune.model.failure import Failure, Status
from autotune.model.plan import Plan, Role


class Runner:
    def __init__(self, program: Program, plan: Plan, arrays: Sequence[Plain]) -> None:
        self.program, self.driver, self.plan, self.arrays = program, program.driver, plan, arrays
        self.in_place = [array for array in arrays if array.slot.role == Role.INOUT]
        self._kernels = [program.kernel(step.kernel) for step in plan.steps]
        memory, steps = {array.slot.name: array.memory for array in arrays}, enumerate(plan.steps)
        self._values = [bind(self.driver, self._kernels[at], plan, s, memory) for at, s in steps]

    def restore(self) -> None:
        """Keep an in-place kernel from running on its own growing, and at last infinite, output."""
        for array in self.in_place:
            array.restore()

    def enqueue(self) -> list[Handle]:
        """An event for each step."""
        try:
            return [
                self.driver.launch(self._kernels[at], *s[2:])
                for at, s in enumerate(self.plan.steps)
            ]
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
