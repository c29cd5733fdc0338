"""Qualcomm's context hints and Arm's scheduling controls, which pyopencl does not bind."""

import ctypes
from collections.abc import Mapping
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any, cast

import pyopencl as cl

from autotune.errors import DeviceError
from autotune.model.device import HINT_LEVELS

# A hint's levels are the three numbers after its own.
_HINTS = {
    "performance": ("cl_qcom_perf_hint", 0x40C2),
    "priority": ("cl_qcom_priority_hint", 0x40C9),
}
_SCHEDULING_CAPABILITIES = 0x41E4
_CAN_SET_BATCH_SIZE, _CAN_MODIFY_BATCH_SIZE = 1 << 1, 1 << 2
_BATCH_SETTINGS = {0x41E5: "batch size", 0x41E6: "batch size modifier"}
SPILL_BYTES = 0x4109


@cache
def _api() -> Any:
    """The ICD loader: through pyopencl where that shows it, or else the system's. None if neither."""
    from ctypes.util import find_library  # it is slow to import, and a lookup seldom needs it

    for name in (cl._cl.__file__, None):
        with suppress(OSError):
            api = ctypes.CDLL(name or find_library("OpenCL") or "OpenCL")
            if hasattr(api, "clGetDeviceInfo"):
                return api
    return None


def _query(function: str, what: int, *objects: Any) -> int | None:
    if number := getattr(objects[0], "number", None):  # a device behind a relay
        return cast(int | None, number(what))
    answer = ctypes.c_uint64()
    arguments = *(c_void_p(each.int_ptr) for each in objects), c_uint(what), c_size_t(8)
    failed = not _api() or getattr(_api(), function)(*arguments, byref(answer), None)
    return None if failed else answer.value


def hint_properties(extensions: str, hints: Mapping[str, str]) -> list[int]:
    properties: list[int] = []
    for name, level in hints.items():
        extension, key = _HINTS[name]
        if extension in extensions.split():
            properties += [key, key + 1 + HINT_LEVELS.index(level)]
    return properties


def context(device: cl.Device, hints: Mapping[str, str]) -> cl.Context:
    """A context on `device` with those of the Qualcomm hints that it supports."""
    if not ((properties := hint_properties(device.extensions, hints)) and _api()):
        return cl.Context([device])
    properties += [cl.context_properties.PLATFORM, device.platform.int_ptr, 0]
    create, status = _api().clCreateContext, c_int()
    create.restype = c_void_p
    array = (ctypes.c_ssize_t * len(properties))(*properties)
    handle = create(array, c_uint(1), byref(c_void_p(device.int_ptr)), None, None, byref(status))
    if status.value:
        raise DeviceError(f"{device.name} refused the hints {hints} with error {status.value}")
    return cl.Context.from_int_ptr(handle, retain=False)


def batch_controls(device: cl.Device) -> tuple[bool, bool]:
    """Whether the device takes a batch size, and whether it takes a modifier of it."""
    if "cl_arm_scheduling_controls" not in device.extensions.split():
        return False, False
    bits = _query("clGetDeviceInfo", _SCHEDULING_CAPABILITIES, device) or 0
    return bool(bits & _CAN_SET_BATCH_SIZE), bool(bits & _CAN_MODIFY_BATCH_SIZE)


def batch_settings(size: int | None, modifier: int | None) -> list[tuple[int, int]]:
    """For `clSetKernelExecInfo`. None leaves a setting as it is."""
    pairs = zip(_BATCH_SETTINGS, (size, modifier), strict=True)
    return [(code, value) for code, value in pairs if value is not None]


def set_batching(kernel: cl.Kernel, size: int | None, modifier: int | None) -> None:
    for code, value in batch_settings(size, modifier):
        setting = c_void_p(kernel.int_ptr), c_uint(code), c_size_t(4), byref(c_int(value))
        if status := _api().clSetKernelExecInfo(*setting):
            name = _BATCH_SETTINGS[code]
            raise DeviceError(f"the {name} {value} was refused with error {status}")


def tells_spills(extensions: str) -> bool:
    return "cl_intel_required_subgroup_size" in extensions


def intel_spill_bytes(kernel: cl.Kernel, device: cl.Device) -> int | None:
    if not tells_spills(device.extensions):
        return None
    return _query("clGetKernelWorkGroupInfo", SPILL_BYTES, kernel, device)
