"""One launch, fully worked out. It is plain data, so it can cross to a worker as JSON."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

INPUTS = ("in", "inout")
OUTPUTS = ("out", "inout")
ARRAYS = ("in", "out", "inout")
BATCH_SIZE = "ARM_BATCH_SIZE"
ARM_REGISTERS = "-fregister-allocation"


class Slot(NamedTuple):
    """One kernel argument."""

    name: str
    role: str
    """in, out, inout, local, scalar or sampler."""
    dtype: str
    """The numpy name of one component."""
    shape: tuple[int, ...] = ()
    """As numpy sees it, so the lanes of a vector are the last axis."""
    value: Any = None
    image: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Launch(NamedTuple):
    options: tuple[str, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    slots: tuple[Slot, ...]
    batch_modifier: int | None = None
    """Arm's work-group batch size modifier, on devices that have it."""
    batch_size: int | None = None
    """Arm's number of work groups in a batch, on devices that have it. 0 leaves it to the driver."""

    def without_arm(self) -> Launch:
        """The launch for a device that knows none of Arm's settings and build options."""
        options = tuple(o for o in self.options if not o.startswith((ARM_REGISTERS, "-cl-arm-")))
        return self._replace(options=options, batch_modifier=None, batch_size=None)

    @classmethod
    def from_json(cls, data: list[Any]) -> Launch:
        options, global_size, local_size, slots, *batching = data
        return cls(
            tuple(options),
            tuple(global_size),
            local_size and tuple(local_size),
            tuple(Slot(*slot)._replace(shape=tuple(slot[3])) for slot in slots),
            *batching,
        )
