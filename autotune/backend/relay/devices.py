"""Finding the vendor's driver through a relay, and asking about its devices."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import pyopencl as cl

from autotune.backend.driver import DriverError
from autotune.backend.opencl.discover import _describe
from autotune.backend.relay.session import Out, Session, Wide, text_of
from autotune.errors import DeviceError
from autotune.model.device import Device

_FUNCTIONS = """
    BuildProgram CreateBuffer CreateCommandQueue CreateContext CreateImage CreateKernel
    CreateProgramWithBinary CreateProgramWithSource CreateSampler CreateSubBuffer EnqueueCopyBuffer
    EnqueueFillBuffer EnqueueNDRangeKernel EnqueueReadBuffer EnqueueReadImage EnqueueWriteBuffer
    EnqueueWriteImage Finish Flush GetDeviceIDs GetDeviceInfo GetEventInfo GetEventProfilingInfo
    GetKernelWorkGroupInfo GetPlatformIDs GetPlatformInfo GetProgramBuildInfo GetProgramInfo
    ReleaseCommandQueue ReleaseContext ReleaseEvent ReleaseKernel ReleaseMemObject ReleaseProgram
    ReleaseSampler SetKernelArg SetKernelExecInfo WaitForEvents
"""
_MAX_LISTED, _MAX_NAME, _MAX_EXTENSIONS, _USUAL = 32, 1 << 10, 1 << 16, 256
_ALL_TYPES = 0xFFFFFFFF
_TEXTS = "name vendor version driver_version opencl_c_version board_name_amd extensions profile"


def info(session: Session, function: str, *about: int, limit: int) -> bytes:
    """The answer of one of the clGet...Info functions. A longer one than `limit` is refused."""
    room = min(limit, _USUAL)
    needed = session.call(function, *about, 0, 0, Out(8))
    answer = session.call(function, *about, room, Out(room), 0)
    if (size := needed.unpack("<QQ")[1]) > limit:
        raise DeviceError(
            f"{function}: the driver's answer has {size:,} bytes; {limit:,} are taken"
        )
    if size > room:
        answer = session.call(function, *about, size, Out(size), 0)
    if status := answer.status:
        raise DriverError(function, status)
    return bytes(answer.data(size or room))  # some give the size only together with the answer


class Described:
    """A platform or a device with pyopencl's attributes, so that both are described by one code."""

    def __init__(self, session: Session, address: int, platform: Described | None = None) -> None:
        self.session, self.address, self.platform = session, address, platform

    def _ask(self, what: int, limit: int) -> bytes:
        function = "clGetDeviceInfo" if self.platform else "clGetPlatformInfo"
        return info(self.session, function, self.address, what, limit=limit)

    def number(self, what: int) -> int | None:
        try:
            return int.from_bytes(self._ask(what, 8), "little")
        except DriverError:
            return None

    def __getattr__(self, name: str) -> Any:
        what = getattr(cl.device_info if self.platform else cl.platform_info, name.upper())
        try:
            data = self._ask(what, _MAX_EXTENSIONS if name == "extensions" else _MAX_NAME)
        except DriverError as error:
            raise AttributeError(f"{name}: {error}") from None
        if name in _TEXTS.split():
            return text_of(data)
        if name == "max_work_item_sizes":
            return [size for (size,) in _rows(f"<{self.session.letter}", data)][:3]
        if name == "opencl_c_all_versions":
            return [SimpleNamespace(version=version) for version, _ in _rows("<I64s", data)]
        return int.from_bytes(data[:8], "little")

    def describe(self) -> Device:
        try:
            device = _describe(self)
        except AttributeError as error:
            raise DeviceError(f"the driver does not tell a device's {error}") from None
        sizes = device.max_work_group_size, device.global_mem_size, device.max_alloc_size
        if len(device.max_work_item_sizes) < 3 or not all((*sizes, *device.max_work_item_sizes)):
            raise DeviceError(f"{device.device_name} reports a limit of 0")
        return device


def _rows(layout: str, data: bytes) -> list[tuple[Any, ...]]:
    return list(struct.iter_unpack(layout, data[: len(data) - len(data) % struct.calcsize(layout)]))


def _listed(session: Session, function: str, *about: int | Wide) -> list[int]:
    answer = session.call(function, *about, _MAX_LISTED, Out(8 * _MAX_LISTED), Out(4))
    count = 0 if answer.status else answer.unpack(f"<Q{8 * _MAX_LISTED}xI")[1]
    return list(answer.unpack(f"<8x{min(count, _MAX_LISTED)}{session.letter}"))


def find_devices(session: Session, libraries: Sequence[str]) -> list[Described]:
    """Those of the first library that has any."""
    names, faults = [f"cl{name}" for name in _FUNCTIONS.split()], []
    for name in libraries:
        if not (library := session.load(name)):
            if name.startswith("/") and (why := session.call("dlerror").word):
                faults.append(text_of(session.call("strncpy", Out(500), why, 500).data(500)))
            continue
        session.find(library, ["enableOpenCL", "loadOpenCLPointer", *names])
        if session.functions["enableOpenCL"] and session.functions["loadOpenCLPointer"]:  # a Pixel
            session.call("enableOpenCL")
            session.find(library, names, "loadOpenCLPointer")
        if session.functions["clGetPlatformIDs"] and (
            devices := [
                Described(session, device, Described(session, platform))
                for platform in _listed(session, "clGetPlatformIDs")
                for device in _listed(session, "clGetDeviceIDs", platform, Wide(_ALL_TYPES))
            ]
        ):
            return devices
    if faults:
        raise DeviceError(f"it cannot be loaded: {faults[0]}")
    return []
