"""Listing the devices, and reading what they say about themselves."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import pyopencl as cl

from autotune.backend.opencl import vendor
from autotune.errors import CallError
from autotune.model.device import Device, Kind
from autotune.model.profiles import profile_of

T = TypeVar("T")
_MORE_DRIVERS = "OCL_ICD_FILENAMES"


def ask(query: Callable[[], T], otherwise: T) -> T:
    """The answer to a query that a driver may not support."""
    try:
        return query()
    except (cl.Error, AttributeError):
        return otherwise


@cache
def _pypi_runtime() -> str:
    """Intel's wheel registers a path that does not exist. Whoever sets the vendors has chosen."""
    places = (os.path.join(folder, "..", "..", "libintelocl.so") for folder in sys.path if folder)
    found = next(filter(os.path.isfile, places), "")
    return "" if "OCL_ICD_VENDORS" in os.environ else found and os.path.abspath(found)


@cache
def _start_loader() -> None:
    """It reads its settings once. They are put back, as programs that we start would inherit them."""
    before = os.environ.get(_MORE_DRIVERS)
    os.environ[_MORE_DRIVERS] = ":".join(filter(None, [before, _pypi_runtime()]))
    ask(cl.get_platforms, list[Any]())
    if before is None:
        del os.environ[_MORE_DRIVERS]
    else:
        os.environ[_MORE_DRIVERS] = before


def all_devices() -> list[cl.Device]:
    if added := bool(_pypi_runtime()):
        _start_loader()
    platforms: list[Any] = ask(cl.get_platforms, list[Any]())
    # Last, so that the other devices keep their numbers, and the default stays.
    platforms.sort(key=lambda platform: added and platform.name == "Intel(R) OpenCL")
    return [device for platform in platforms for device in ask(platform.get_devices, list[Any]())]


@cache
def _describe(device: Any) -> Device:
    platform, extensions = device.platform, device.extensions.split()
    kinds = {cl.device_type.GPU: Kind.GPU, cl.device_type.CPU: Kind.CPU}
    kind = next((kind for bit, kind in kinds.items() if device.type & bit), Kind.OTHER)
    amd = "cl_amd_device_attribute_query" in extensions
    batch_size, batch_modifier = vendor.batch_controls(device)
    found = Device(
        device_name=device.name,
        board_name=ask(lambda: device.board_name_amd, "") if amd else "",
        device_vendor=device.vendor,
        compute_units=device.max_compute_units,
        platform_name=platform.name,
        platform_version=platform.version,
        device_version=device.version,
        opencl_c_version=ask(lambda: device.opencl_c_version, ""),
        driver_version=device.driver_version,
        kind=Kind.SIMULATOR if profile_of(platform.name, "").simulates else kind,
        max_clock_mhz=device.max_clock_frequency,
        max_work_group_size=device.max_work_group_size,
        max_work_item_sizes=tuple(device.max_work_item_sizes),
        local_mem_size=device.local_mem_size,
        global_mem_size=device.global_mem_size,
        max_alloc_size=device.max_mem_alloc_size,
        preferred_vector_width=device.preferred_vector_width_float,
        native_vector_width=device.native_vector_width_float,
        timer_resolution_ns=device.profiling_timer_resolution,
        extensions=" ".join(extensions),
        shared_memory=bool(ask(lambda: device.host_unified_memory, 0)),
        images=bool(device.image_support),
        batch_modifier=batch_modifier,
        batch_size=batch_size,
    )
    return found._replace(nonuniform=_nonuniform_standard(device, found) or found.arm_nonuniform)


def _nonuniform_standard(handle: Any, device: Device) -> str:
    """The option for an OpenCL C with non-uniform groups. A compiler may be older than its API."""
    if device.device_version.startswith("OpenCL 2"):
        return "" if device.opencl_c_version.startswith("OpenCL C 1") else "-cl-std=CL2.0"
    # From OpenCL 3 on, the plain OpenCL C version may say 1.2 of a compiler that has 3.0.
    with suppress(cl.Error, AttributeError):
        if device.device_version.startswith("OpenCL 3") and handle.non_uniform_work_group_support:
            return "-cl-std=CL3.0" * any(c.version >> 22 == 3 for c in handle.opencl_c_all_versions)
    return ""


def described(handle: Any) -> Device:
    """The device that a pyopencl device, queue or context stands for."""
    if isinstance(handle, cl.Context):
        handle = handle.devices[0]
    if not isinstance(handle := getattr(handle, "device", handle), cl.Device):
        given = type(handle).__name__
        raise CallError(f"expected a pyopencl device, queue or context, not {given}")
    return _describe(handle)
