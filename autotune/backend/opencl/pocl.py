"""What PoCL needs to run steadily, and what PyPI's build of it needs to compile at all."""

import ctypes
import os
import shutil
from functools import cache
from pathlib import Path

from autotune.backend.install import advice
from autotune.backend.opencl.discover import all_devices, described
from autotune.errors import DeviceError
from autotune.model.device import Device

# Where that build's device record points to its LLVM target triple and CPU name, in words.
_TRIPLE, _CPU = 79, 80
_MODELS = {
    "avx512vl": b"skylake-avx512",
    "avx2": b"haswell",
    "avx": b"sandybridge",
    "sse2": b"x86-64",
}


def require_linker(device: Device) -> None:
    """Before a build. Without a linker, it would abort the process."""
    if device.profile.needs_linker and not shutil.which("ld"):
        raise DeviceError(f"PoCL needs the linker 'ld' on PATH; {advice('binutils')}")


@cache
def prepare(device: Device) -> None:
    """Before this process builds.

    LLVM 14 calls a newer CPU "generic", and then fails each build with "unknown target CPU".

    That PoCL has no setting for the name, so we point its device record at a model that it knows.
    """
    if not (device.profile.needs_cpu_name and device.device_version.endswith("linux-gnu-generic")):
        return
    handles = [handle for handle in all_devices() if described(handle) == device]  # loads it
    if b"/libpocl-21062cec.so" not in Path("/proc/self/maps").read_bytes():
        return  # another build, whose record may be laid out differently
    for handle in handles:
        record = (ctypes.c_char_p * (_CPU + 1)).from_address(handle.int_ptr)
        if (record[_TRIPLE], record[_CPU]) == (b"x86_64-unknown-linux-gnu", b"generic"):
            flags = Path("/proc/cpuinfo").read_text().split()
            record[_CPU] = next(model for flag, model in _MODELS.items() if flag in flags)


def pin_threads() -> None:
    """Before PoCL starts. Left free, two of its threads often share a core, and a launch takes double."""
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count():
        os.environ.setdefault("POCL_AFFINITY", "1")
