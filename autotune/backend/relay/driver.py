"""A driver's primitives, through a relay.

Only a primitive that gives something back waits for the other machine. The error of any other is
raised by the next one that does.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import ref

import numpy as np
import pyopencl as cl

from autotune.backend.driver import Bytes, DriverError, Extent, Handle, Resources
from autotune.backend.images import KINDS, READ_WRITE, ImageForm
from autotune.backend.opencl import vendor
from autotune.backend.opencl.pyopencl_driver import (
    HEADERS,
    needs_headers,
    profiling_queue,
    sampler_modes,
)
from autotune.backend.relay.devices import Described, info
from autotune.backend.relay.events import Events
from autotune.backend.relay.memory import SMALL, Owned, Stash, Window, allocate, download, upload
from autotune.backend.relay.session import Answer, Argument, Out, Wide, text_of

_MAX_LOG, _MAX_BINARY = 16 << 20, 256 << 20
_MONOTONIC, _INVALID_BUFFER_SIZE = 1, -61


class Memory(Owned):
    """A buffer or an image."""

    region: Extent | None = None
    under: Memory | None = None
    windows: dict[tuple[int, int], Window]
    written: dict[tuple[int, int], Any]
    """By offset and size, with the mirror of the array that was written there, if any."""


class Relayed:
    def __init__(
        self, device: Described, hints: Mapping[str, str], stash: Stash, folder: str
    ) -> None:
        assert device.platform
        self._session = session = device.session
        self._id, self.device, self._stash = device.address, device.describe(), stash
        self._folder, self._with_headers = folder, False
        properties = vendor.hint_properties(self.device.extensions, hints)
        properties += [cl.context_properties.PLATFORM, device.platform.address, 0]
        listed = session.words(*properties), 1, session.words(self._id)
        self._clock = session.encode("clock_gettime", _MONOTONIC, Out(16))
        self._context = self._create("Context", "Context", *listed, 0, 0)
        make = partial(self._make, "CommandQueue", "CommandQueue", self._id)
        self._queue = profiling_queue(lambda properties: make(Wide(properties)))
        self._events = Events(session, self._queue.address)
        self._reads: list[ref[Window]] = []
        """Those since the device last had work."""
        self._usual: list[ref[Window]] = []
        """Those that followed each other the last time, and so are asked for together."""
        self._asked: list[Window] = []
        self.latency_ms = min(self._round_trip_ms() for _ in range(5))

    def _round_trip_ms(self) -> float:
        start = time.perf_counter()
        self._session.send()
        return (time.perf_counter() - start) * 1e3

    def _create(self, what: str, kind: str, *arguments: Argument) -> Any:
        answer = self._session.call(routine := f"clCreate{what}", *arguments, Out(4))
        self._session.send()
        address, status = answer.unpack("<Qi")
        if status or not address:
            raise DriverError(routine, status)
        if kind != "MemObject":
            return Owned(self._session, address, f"clRelease{kind}")
        memory = Memory(self._session, address, "clReleaseMemObject")
        memory.windows, memory.written = {}, {}
        return memory

    def _make(self, what: str, kind: str, *arguments: Argument) -> Any:
        return self._create(what, kind, self._context.address, *arguments)

    def _enqueue(self, what: str, *arguments: Argument) -> Answer:
        about = self._queue.address, *arguments, 0, 0, 0
        return self._session.call(f"clEnqueue{what}", *about, checked=True)

    def program(self, source: str | bytes) -> Handle:
        words, data = self._session.words, source.encode() if isinstance(source, str) else source
        block = upload(self._session, data + b"\0")
        place, length = words(block.address), words(len(data))
        if isinstance(source, bytes):
            return self._make(
                "ProgramWithBinary", "Program", 1, words(self._id), length, place, 0
            ), ""
        if (needed := needs_headers(source)) and not self._with_headers:
            for path in HEADERS.rglob("*.*"):
                name = f"{self._folder}/{path.relative_to(HEADERS).as_posix()}"
                self._session.call("mkdir", name.rpartition("/")[0], 0o700)
                there = upload(self._session, text := path.read_bytes())
                self._stash.save(name, there, len(text))
            self._with_headers = True
        program = self._make("ProgramWithSource", "Program", 1, place, length)
        return program, f" -I{self._folder}" * needed

    def build(self, program: Handle, options: str) -> None:
        about = program[0].address, 1, self._session.words(self._id), options + program[1], 0, 0
        self._session.call("clBuildProgram", *about, checked=True)
        self._session.send()

    def log(self, program: Handle) -> str:
        about = program[0].address, self._id, cl.program_build_info.LOG
        return text_of(info(self._session, "clGetProgramBuildInfo", *about, limit=_MAX_LOG))

    def binary(self, program: Handle) -> bytes:
        session, about = self._session, ("clGetProgramInfo", program[0].address)
        sizes = info(session, *about, cl.program_info.BINARY_SIZES, limit=session.target.word)
        if not 0 < (size := int.from_bytes(sizes, "little")) <= _MAX_BINARY:
            return b""  # so it is built from source again
        block, into = allocate(session, size), np.empty(size, np.uint8)
        place = session.words(block.address)
        session.call(*about, cl.program_info.BINARIES, len(place), place, 0, checked=True)
        download(session, block.address, into)
        return into.tobytes()

    def kernel(self, program: Handle, name: str) -> Handle:
        return self._create("Kernel", "Kernel", program[0].address, name)

    def resources(self, kernel: Handle) -> Resources:
        session, names = self._session, cl.kernel_work_group_info

        def ask(what: int, size: int, checked: bool = True) -> Answer:
            about = kernel.address, self._id, what, size, Out(size), 0
            return session.call("clGetKernelWorkGroupInfo", *about, checked=checked)

        fixed = ask(names.COMPILE_WORK_GROUP_SIZE, 3 * session.target.word)
        answers = [ask(names.WORK_GROUP_SIZE, session.target.word)]
        answers += [ask(names.LOCAL_MEM_SIZE, 8), ask(names.PRIVATE_MEM_SIZE, 8)]
        spills = vendor.tells_spills(self.device.extensions) and ask(vendor.SPILL_BYTES, 8, False)
        self._session.send()
        group, local, private = (answer.unpack("<8xQ")[0] for answer in answers)
        required = fixed.unpack(f"<8x3{session.letter}")
        spilled = spills.unpack("<8xQ")[0] if spills and not spills.status else None
        return Resources(
            max(1, group), required if all(required) else None, local, private, spilled
        )

    def buffer(self, nbytes: int) -> Handle:
        if nbytes >> 8 * self._session.target.word:
            raise DriverError("clCreateBuffer", _INVALID_BUFFER_SIZE)
        if self._session.dropped:  # their room may be needed
            self._session.send()
        return self._make("Buffer", "MemObject", Wide(READ_WRITE), nbytes, 0)

    def part(self, buffer: Handle, offset: int, nbytes: int) -> Handle:
        region = 0x1220, self._session.words(offset, nbytes)
        part = self._create("SubBuffer", "MemObject", buffer.address, Wide(READ_WRITE), *region)
        part.under = buffer
        return part

    def image(self, form: ImageForm) -> Handle:
        under = self.buffer(form.nbytes) if form.kind == KINDS["buffer"] else None
        words = self._session.words
        described = (
            words(form.kind, *form[4:8], 0, 0) + bytes(8) + words(under.address if under else 0)
        )
        layout = struct.pack("<2I", form.order, form.channel_type)
        image = self._make("Image", "MemObject", Wide(form.flags), layout, described, 0)
        image.region, image.under = form.region, under
        return image

    def sampler(self, normalized: bool, addressing: str, filtering: str) -> Handle:
        return self._make(
            "Sampler", "Sampler", int(normalized), *sampler_modes(addressing, filtering)
        )

    def _copier(
        self, way: str, memory: Memory, offset: int, nbytes: int
    ) -> Callable[[Argument], Answer]:
        words, about = self._session.words, (memory.address, 1)
        if memory.region:
            whole = words(0, 0, 0), words(*memory.region), 0, 0
            return lambda host: self._enqueue(f"{way}Image", *about, *whole, host)
        return lambda host: self._enqueue(f"{way}Buffer", *about, offset, nbytes, host)

    def _changed(self, memory: Memory, offset: int, nbytes: int, mirror: Any = None) -> None:
        self._end_reads()
        first = (offset, nbytes) not in memory.written
        memory.written[offset, nbytes] = mirror
        if first:  # a driver may allocate only now, and its refusal must reach who asked
            self._session.send()

    def _end_reads(self) -> None:
        if self._reads:
            self._usual, self._reads, self._asked = self._reads, [], []

    def write(self, memory: Handle, data: Bytes, offset: int = 0) -> None:
        flat = np.frombuffer(data, np.uint8)
        write, mirror = self._copier("Write", memory, offset, flat.size), None
        if flat.size <= SMALL:
            write(flat.tobytes())
        else:
            mirror = self._stash.mirror(flat)
            block = mirror.there if mirror else upload(self._session, flat)
            write(block.address)
        self._changed(memory, offset, flat.size, mirror)

    def read(self, memory: Handle, into: Bytes, offset: int = 0) -> None:
        flat = into.reshape(-1).view(np.uint8)
        if not (window := memory.windows.get(span := (offset, flat.size))):
            read, known = self._copier("Read", memory, *span), memory.written.get(span)
            memory.windows[span] = window = Window(self._session, flat.size, read, known)
        if window not in self._asked:
            self._asked = []
            usual = self._usual if self._usual[:1] == [ref(window)] else [ref(window)]
            asked = list(dict.fromkeys(filter(None, (each() for each in usual))))
            for each in asked:
                each.ask()
            self._session.send()
            self._asked = asked
        self._asked.remove(window)
        self._reads.append(ref(window))
        window.take(flat)

    def fill(self, buffer: Handle, pattern: Bytes, offset: int, nbytes: int) -> None:
        self._enqueue("FillBuffer", buffer.address, bytes(pattern), pattern.nbytes, offset, nbytes)
        self._changed(buffer, offset, nbytes)

    def copy(self, target: Handle, source: Handle, offset: int, nbytes: int) -> None:
        self._enqueue("CopyBuffer", source.address, target.address, offset, 0, nbytes)
        self._changed(target, 0, nbytes)

    def set_argument(self, kernel: Handle, index: int, value: Handle | bytes | int | None) -> None:
        if not isinstance(value, bytes | int):
            value = self._session.words(value.address if value else 0)
        given = (value, 0) if isinstance(value, int) else (len(value), value)
        self._session.call("clSetKernelArg", kernel.address, index, *given, checked=True)

    def set_batching(self, kernel: Handle, size: int | None, modifier: int | None) -> None:
        for code, value in vendor.batch_settings(size, modifier):
            setting = code, 4, struct.pack("<i", value)
            self._session.call("clSetKernelExecInfo", kernel.address, *setting, checked=True)

    def launch(
        self, kernel: Handle, items: Extent, group: Extent | None, offset: Extent | None = None
    ) -> Handle:
        self._end_reads()
        return self._events.launch(kernel.address, offset, items, group)

    def flush(self) -> None:
        self._session.call("clFlush", self._queue.address, checked=True)

    def finish(self) -> None:
        self._session.call("clFinish", self._queue.address, checked=True)

    def wait(self, event: Handle) -> None:
        self._events.wait(event)

    def status(self, event: Handle) -> int:
        return self._events.status(event)

    def stamps(self, event: Handle) -> tuple[int, ...]:
        return self._events.stamps(event)

    def now(self) -> Callable[[], int]:
        answer = self._session.queue(self._clock)

        def read() -> int:
            seconds, nanoseconds = answer.unpack(f"<8x2{self._session.letter}")
            return int(seconds * 10**9 + nanoseconds)

        return read
