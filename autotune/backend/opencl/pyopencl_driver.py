"""A driver's primitives, through pyopencl."""

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from time import perf_counter_ns
from typing import Any, TypeVar, cast

import pyopencl as cl

from autotune.backend.driver import Bytes, DriverError, Extent, Handle, Resources
from autotune.backend.images import KINDS, ImageForm
from autotune.backend.opencl import pocl, vendor
from autotune.backend.opencl.discover import described
from autotune.model.plan import IMAGE_RANKS

T = TypeVar("T", bound=Callable[..., Any])
_STAMPS = [getattr(cl.profiling_info, name) for name in ("QUEUED", "SUBMIT", "START", "END")]
HEADERS = Path(cl.__file__).parent / "cl"


def needs_headers(source: str) -> bool:
    return "<pyopencl-" in source


def sampler_modes(addressing: str, filtering: str) -> tuple[Any, Any]:
    edge = getattr(cl.addressing_mode, addressing.upper())
    return edge, getattr(cl.filter_mode, filtering.upper())


def _translated(function: T) -> T:
    @wraps(function, updated=())
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except cl.Error as error:
            raise DriverError(error.routine, error.code) from None

    return cast(T, call)


def _raising_driver_errors(cls: T) -> T:
    for name, method in vars(cls).items():
        if callable(method):
            setattr(cls, name, _translated(method))
    return cls


@_raising_driver_errors
class PyOpenCL:
    latency_ms = 0.0

    def __init__(self, queue: cl.CommandQueue) -> None:
        # The context is held, as Intel's runtime disowns one that only a queue refers to.
        self._queue, self._context, self.device = queue, queue.context, described(queue)
        pocl.prepare(self.device)

    def program(self, source: str | bytes) -> Handle:
        pocl.require_linker(self.device)
        # pyopencl's own Program would add a second cache, warnings, and lose a failed build's log.
        create: Any = cl._cl._Program
        if isinstance(source, bytes):
            return create(self._context, [self._queue.device], [source]), ""
        return create(self._context, source), f" -I{HEADERS}" * needs_headers(source)

    def build(self, program: Handle, options: str) -> None:
        program[0]._build((options + program[1]).encode(), [self._queue.device])

    def log(self, program: Handle) -> str:
        return str(program[0].get_build_info(self._queue.device, cl.program_build_info.LOG))

    def binary(self, program: Handle) -> bytes:
        return bytes(program[0].get_info(cl.program_info.BINARIES)[0])

    def kernel(self, program: Handle, name: str) -> Handle:
        return cl.Kernel(program[0], name)

    def resources(self, kernel: Handle) -> Resources:
        device, info = self._queue.device, cl.kernel_work_group_info
        names = "WORK_GROUP_SIZE", "COMPILE_WORK_GROUP_SIZE", "LOCAL_MEM_SIZE", "PRIVATE_MEM_SIZE"
        told = (kernel.get_work_group_info(getattr(info, name), device) for name in names)
        (group, fixed, local, private), spilled = told, vendor.intel_spill_bytes(kernel, device)
        return Resources(group, tuple(fixed) if all(fixed) else None, local, private, spilled)

    def buffer(self, nbytes: int) -> Handle:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def part(self, buffer: Handle, offset: int, nbytes: int) -> Handle:
        return buffer.get_sub_region(offset, nbytes)

    def image(self, form: ImageForm) -> Handle:
        descriptor: Any = cl.ImageDescriptor()
        descriptor.shape, descriptor.pitches = (form.width, form.height, form.depth), (0, 0)
        descriptor.image_type, descriptor.array_size = form.kind, form.layers  # the shape resets it
        descriptor.num_mip_levels = descriptor.num_samples = 0
        descriptor.buffer = under = (
            self.buffer(form.nbytes) if form.kind == KINDS["buffer"] else None
        )
        create: Any = cl.Image
        image = create.__new__(create)
        layout = cl.ImageFormat(*cast(Any, form[2:4]))
        create._custom_init(image, self._context, form.flags, layout, descriptor, None)
        image._autotune_buffer = under  # PoCL does not keep it alive
        return image

    def sampler(self, normalized: bool, addressing: str, filtering: str) -> Handle:
        return cl.Sampler(self._context, normalized, *sampler_modes(addressing, filtering))

    def write(self, memory: Handle, data: Bytes, offset: int = 0) -> None:
        copy(self._queue, memory, data, **({"dst_offset": offset} if offset else {}))

    def read(self, memory: Handle, into: Bytes, offset: int = 0) -> None:
        copy(self._queue, into, memory, **({"src_offset": offset} if offset else {}))

    def fill(self, buffer: Handle, pattern: Bytes, offset: int, nbytes: int) -> None:
        cl.enqueue_fill_buffer(self._queue, buffer, pattern, offset, nbytes)

    def copy(self, target: Handle, source: Handle, offset: int, nbytes: int) -> None:
        cl.enqueue_copy(self._queue, target, source, src_offset=offset, byte_count=nbytes)

    def set_argument(self, kernel: Handle, index: int, value: Handle | bytes | int | None) -> None:
        kernel.set_arg(index, cl.LocalMemory(value) if type(value) is int else value)

    def set_batching(self, kernel: Handle, size: int | None, modifier: int | None) -> None:
        vendor.set_batching(kernel, size, modifier)

    def launch(
        self, kernel: Handle, items: Extent, group: Extent | None, offset: Extent | None = None
    ) -> Handle:
        return cl.enqueue_nd_range_kernel(self._queue, kernel, items, group, offset)

    def flush(self) -> None:
        self._queue.flush()

    def finish(self) -> None:
        self._queue.finish()

    def wait(self, event: Handle) -> None:
        event.wait()

    def status(self, event: Handle) -> int:
        return int(event.command_execution_status)

    def stamps(self, event: Handle) -> tuple[int, ...]:
        return stamps_of(event)

    def now(self) -> Callable[[], int]:
        return perf_counter_ns().__int__


def profiling_queue(make: Callable[[int], Handle]) -> Handle:
    """Mesa's Panfrost lists profiling and refuses it. Its launches are timed by the host's clock."""
    try:
        return make(cl.command_queue_properties.PROFILING_ENABLE)
    except DriverError as error:
        if error.code != cl.status_code.INVALID_QUEUE_PROPERTIES:
            raise
        return make(0)


def stamps_of(event: cl.Event) -> tuple[int, ...]:
    return cast(tuple[int, ...], tuple(map(event.get_profiling_info, _STAMPS)))


def region_of(image: Any) -> Extent:
    """The whole image. An extent that it lacks is 0, or on some drivers 1."""
    kind = next(name for name, code in KINDS.items() if code == image.type)
    extents = [image.width, image.height, image.depth][: IMAGE_RANKS[kind]]
    if kind.endswith("array"):
        extents[-1] = image.array_size
    return (*extents, 1, 1)[:3]


def copy(queue: cl.CommandQueue, target: Any, source: Any, **keywords: Any) -> cl.Event:
    """Copy between a host array and a buffer or a whole image."""
    inner: Any = cl._cl  # enqueue_copy refuses 1D, buffer and array images
    ways = (target, source, inner._enqueue_write_image), (source, target, inner._enqueue_read_image)
    for image, host, enqueue in ways:
        if isinstance(image, cl.Image):
            whole = (0, 0, 0), region_of(image)
            done = enqueue(queue, image, *whole, host, 0, 0, keywords.get("wait_for"), True)
            return cast(cl.Event, done)
    event: cl.Event = cl.enqueue_copy(queue, target, source, **keywords)
    return event


@_translated
def open_driver(handle: cl.Device, hints: dict[str, str]) -> PyOpenCL:
    make = partial(_translated(cl.CommandQueue), vendor.context(handle, hints), handle)
    return PyOpenCL(profiling_queue(make))
