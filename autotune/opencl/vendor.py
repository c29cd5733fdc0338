"""Qualcomm's context hints and Arm's scheduling controls, which pyopencl does not bind."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import pyopencl as cl

from autotune.errors import DeviceError
from autotune.opencl.device import HINT_LEVELS

# A hint's levels are the three numbers after its own.
_HINTS = {
    "performance": ("cl_qcom_perf_hint", 0x40C2),
    "priority": ("cl_qcom_priority_hint", 0x40C9),
}
_SCHEDULING_CAPABILITIES = 0x41E4
_CAN_SET_BATCH_SIZE, _CAN_MODIFY_BATCH_SIZE = 1 << 1, 1 << 2
_BATCH_SETTINGS = {"batch size": 0x41E5, "batch size modifier": 0x41E6}
_INTEL_SPILL_BYTES = 0x4109

_changed: set[tuple[int, str]] = set()
"""The kernels' batch settings that are not 0. A kernel keeps them from one launch to the next."""


@cache
def _api() -> ctypes.CDLL:
    """The ICD loader that pyopencl itself is linked to."""
    return ctypes.CDLL(cl._cl.__file__)


def _query(function: str, *arguments: object) -> int | None:
    answer = ctypes.c_uint64()
    failed = getattr(_api(), function)(*arguments, c_size_t(8), byref(answer), None)
    return None if failed else answer.value


def context(device: cl.Device, hints: Mapping[str, str]) -> cl.Context:
    """A context on `device` with those of the Qualcomm hints that it supports."""
    properties: list[int] = []
    for name, level in hints.items():
        extension, key = _HINTS[name]
        if extension in device.extensions.split():
            properties += [key, key + 1 + HINT_LEVELS.index(level)]
    if not properties:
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
    bits = (
        _query("clGetDeviceInfo", c_void_p(device.int_ptr), c_uint(_SCHEDULING_CAPABILITIES)) or 0
    )
    return bool(bits & _CAN_SET_BATCH_SIZE), bool(bits & _CAN_MODIFY_BATCH_SIZE)


def set_batching(kernel: cl.Kernel, size: int | None, modifier: int | None) -> None:
    """None stands for the driver's default, and asks nothing of a driver that is still at it."""
    for (name, code), value in zip(_BATCH_SETTINGS.items(), (size, modifier), strict=True):
        if value is None and (kernel.int_ptr, name) not in _changed:
            continue
        status = _api().clSetKernelExecInfo(
            c_void_p(kernel.int_ptr), c_uint(code), c_size_t(4), byref(c_int(value or 0))
        )
        if status and value is not None:
            raise DeviceError(f"the {name} {value} was refused with error {status}")
        (_changed.add if value else _changed.discard)((kernel.int_ptr, name))


def intel_spill_bytes(kernel: cl.Kernel, device: cl.Device) -> int | None:
    handles = c_void_p(kernel.int_ptr), c_void_p(device.int_ptr)
    return _query("clGetKernelWorkGroupInfo", *handles, c_uint(_INTEL_SPILL_BYTES))
