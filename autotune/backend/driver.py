"""The primitives of a device: all that checking and timing need, and no decision.

Each is one or two OpenCL calls on numbers, text, bytes and opaque handles, so a relay in C can
serve them. A handle is released when Python drops it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from autotune.backend.codes import explain
from autotune.backend.images import ImageForm
from autotune.errors import AutotuneError
from autotune.model.device import Device

Handle = Any
Extent = tuple[int, ...]
Bytes = Any
"""A contiguous numpy array, or bytes."""


class DriverError(AutotuneError):
    def __init__(self, routine: str, code: int) -> None:
        super().__init__(f"{routine}: {explain(code)}")
        self.routine, self.code = routine, code


class Resources(NamedTuple):
    """What the driver tells of a built kernel."""

    max_group: int
    required_group: tuple[int, ...] | None
    local_bytes: int
    private_bytes: int
    spill_bytes: int | None = None
    registers: int | None = None


class Driver(Protocol):
    """One device, and an in-order queue on it. Any call may raise `DriverError`.

    An image is written and read whole.
    """

    device: Device
    latency_ms: float
    """What it costs to wait for an answer, if the device is behind a relay. Otherwise 0."""

    def program(self, source: str | bytes) -> Handle: ...
    def build(self, program: Handle, options: str) -> None: ...
    def log(self, program: Handle) -> str: ...
    def binary(self, program: Handle) -> bytes: ...
    def kernel(self, program: Handle, name: str) -> Handle: ...
    def resources(self, kernel: Handle) -> Resources: ...

    def buffer(self, nbytes: int) -> Handle: ...
    def part(self, buffer: Handle, offset: int, nbytes: int) -> Handle: ...
    def image(self, form: ImageForm) -> Handle: ...
    def sampler(self, normalized: bool, addressing: str, filtering: str) -> Handle: ...
    def write(self, memory: Handle, data: Bytes, offset: int = 0) -> None: ...
    def read(self, memory: Handle, into: Bytes, offset: int = 0) -> None: ...
    def fill(self, buffer: Handle, pattern: Bytes, offset: int, nbytes: int) -> None: ...
    def copy(self, target: Handle, source: Handle, offset: int, nbytes: int) -> None: ...

    def set_argument(self, kernel: Handle, index: int, value: Handle | bytes | int | None) -> None:
        """An int is the size of a `__local` argument, and None a NULL pointer."""

    def set_batching(self, kernel: Handle, size: int | None, modifier: int | None) -> None: ...
    def launch(
        self, kernel: Handle, items: Extent, group: Extent | None, offset: Extent | None = None
    ) -> Handle: ...
    def flush(self) -> None: ...
    def finish(self) -> None: ...
    def wait(self, event: Handle) -> None: ...
    def status(self, event: Handle) -> int: ...
    def stamps(self, event: Handle) -> tuple[int, ...]:
        """When it was queued, submitted, started and ended, in the device's nanoseconds."""

    def now(self) -> Callable[[], int]:
        """The nanoseconds on the device's machine when it gets here. Reading them may wait."""
