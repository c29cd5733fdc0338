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
    NULL = "null"
    ALIAS = "alias"
    """Another argument's buffer, or the rest of it from an offset on."""


INPUTS = (Role.IN, Role.INOUT)
OUTPUTS = (Role.OUT, Role.INOUT)
ARRAYS = (Role.IN, Role.OUT, Role.INOUT)
IMAGE_RANKS = {"1d": 1, "buffer": 1, "1d_array": 2, "2d": 2, "2d_array": 3, "3d": 3}
"""The kinds of image, and the axes of each before that of the channels."""
CHANNELS = {
    "r": (0x10B0, 1),
    "a": (0x10B1, 1),
    "rg": (0x10B2, 2),
    "ra": (0x10B3, 2),
    "rgba": (0x10B5, 4),
    "bgra": (0x10B6, 4),
    "argb": (0x10B7, 4),
    "intensity": (0x10B8, 1),
    "luminance": (0x10B9, 1),
    "depth": (0x10BD, 1),
    "srgba": (0x10C1, 4),
    "sbgra": (0x10C2, 4),
    "abgr": (0x10C3, 4),
}
"""An image's orders of channels: OpenCL's number for each, and how many channels it has."""
BATCH_SIZE = "ARM_BATCH_SIZE"
ARM_REGISTERS = "-fregister-allocation"
BINARY = "#error This is a program binary, in hexadecimal.\n"
"""The start of a source text that stands for a binary."""


class Slot(NamedTuple):
    """A named buffer, or another argument of a kernel."""

    name: str
    role: str
    """A `Role`."""
    dtype: str
    """The numpy name of one component."""
    shape: tuple[int, ...] = ()
    """In C order, with the lanes of a vector or the bytes of a struct as the last axis."""
    value: Any = None
    """A scalar's; a sampler's settings; an alias's array; 0 for scratch that starts as zeros."""
    image: str = ""
    """One of `IMAGE_RANKS`, or empty for a buffer."""
    normalized: bool = False
    """Whether the kernel sees an image's integers as fractions."""
    offset: int = 0
    """The bytes before an array in the buffer that the kernel gets, or before an alias in its array."""
    element: str = ""
    """The type that `dtype` stands for, if OpenCL C lacks it: complex64, complex128, bool, bfloat16."""
    channels: str = ""
    """One of `CHANNELS`. By default an image has the first so many of r, g, b and a."""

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
    global_offset: tuple[int, ...] | None = None
    own: tuple[Slot, ...] = ()
    """The scalars and `__local` arguments that differ from launch to launch."""
    stage: int = 0
    """Which of the spec's steps it is. One that is repeated gives several launches."""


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
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(step.kernel for step in self.steps))

    @property
    def local_sizes(self) -> tuple[tuple[int, ...] | None, ...]:
        return tuple(step.local_size for step in self.steps)

    def args_of(self, step: Step) -> list[Slot]:
        slots = {slot.name: slot for slot in (*self.slots, *step.own)}
        return [slots[name] for name in step.args]
