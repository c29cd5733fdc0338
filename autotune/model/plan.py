"""What to run for one config at one size. The tuner and the runtime both launch from this."""

import math
from typing import Any, NamedTuple

import numpy as np

from autotune.model.failure import Word


class Role(Word):
    IN = "in"
    OUT = "out"
    INOUT = "inout"
    SCRATCH = "scratch"
    """Carries data from one step to the next."""
    LOCAL = "local"
    SCALAR = "scalar"
    SAMPLER = "sampler"


INPUTS = (Role.IN, Role.INOUT)
OUTPUTS = (Role.OUT, Role.INOUT)
ARRAYS = (Role.IN, Role.OUT, Role.INOUT)
BATCH_SIZE = "ARM_BATCH_SIZE"
ARM_REGISTERS = "-fregister-allocation"


class Slot(NamedTuple):
    """A named buffer, or another argument of a kernel."""

    name: str
    role: str
    """A `Role`."""
    dtype: str
    """The numpy name of one component."""
    shape: tuple[int, ...] = ()
    """As numpy sees it, so the lanes of a vector are the last axis."""
    value: Any = None
    image: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Step(NamedTuple):
    """One launch."""

    kernel: str
    args: tuple[str, ...]
    """The names of its slots, in the kernel's order."""
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None


class Plan(NamedTuple):
    """Steps that run in order, on kernels from one build."""

    options: tuple[str, ...]
    slots: tuple[Slot, ...]
    steps: tuple[Step, ...]
    batch_modifier: int | None = None
    """Arm's work-group batch size modifier, on devices that have it."""
    batch_size: int | None = None
    """Arm's number of work groups in a batch, on devices that have it. 0 leaves it to the driver."""

    @property
    def arrays(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.role in (*ARRAYS, Role.SCRATCH)]

    @property
    def local_sizes(self) -> tuple[tuple[int, ...] | None, ...]:
        return tuple(step.local_size for step in self.steps)

    def args_of(self, step: Step) -> list[Slot]:
        slots = {slot.name: slot for slot in self.slots}
        return [slots[name] for name in step.args]
