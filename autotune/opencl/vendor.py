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
_CAN_MODIFY_BATCH_SIZE = 1 << 2
_BATCH_SIZE_MODIFIER = 0x41E6
_INTEL_SPILL_BYTES = 0x4109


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


def takes_batch_modifier(device: cl.Device) -> bool:
    bits = _query("clGetDeviceInfo", c_void_p(device.int_ptr), c_uint(_SCHEDULING_CAPABILITIES))
    return bool(bits and bits & _CAN_MODIFY_BATCH_SIZE)


def set_batch_modifier(kernel: cl.Kernel, modifier: int) -> None:
    status = _api().clSetKernelExecInfo(
        c_void_p(kernel.int_ptr), c_uint(_BATCH_SIZE_MODIFIER), c_size_t(4), byref(c_int(modifier))
    )
    if status:
        raise DeviceError(f"the batch size modifier {modifier} was refused with error {status}")


def intel_spill_bytes(kernel: cl.Kernel, device: cl.Device) -> int | None:
    handles = c_void_p(kernel.int_ptr), c_void_p(device.int_ptr)
    return _query("clGetKernelWorkGroupInfo", *handles, c_uint(_INTEL_SPILL_BYTES))
