"""What each driver does differently. Other code asks which driver it has only to name it."""

from typing import NamedTuple


class Profile(NamedTuple):
    """By default, a driver that does what the standard says."""

    name: str = ""
    rank: int = 0
    """Of two runtimes for one CPU, the lower is the default."""
    compiles_each_group: bool = False
    """It compiles again at the first launch of each local size, before the event starts."""
    small_grid: int = 0
    """Launches of fewer work items than this in each dimension get code of their own."""
    needs_linker: bool = False
    """Without `ld` on PATH, a build aborts the process."""
    needs_cpu_name: bool = False
    """Its LLVM fails every build on a CPU that it does not know. See `backend/opencl/pocl.py`."""
    understates_group_limit: bool = False
    """It reports 256 for kernels that run, and run best, with more. Registers set the real limit."""
    report_option: str = ""
    """Puts registers and spills in the log of a build that the driver's cache does not have."""
    quotes_whole_option: bool = False
    """It crashes on -DX="a b", and takes "-DX=a b". PoCL takes only the former."""
    simulates: bool = False
    """It claims to be a GPU and a CPU, and interprets kernels."""


POCL = Profile("pocl", compiles_each_group=True, small_grid=65535)
PYPI_POCL = POCL._replace(rank=-1, needs_linker=True, needs_cpu_name=True)
_BY_PLATFORM = {
    "Portable Computing Language": POCL,
    "AMD Accelerated Parallel Processing": Profile("amd"),
    "NVIDIA CUDA": Profile(understates_group_limit=True, report_option="-cl-nv-verbose"),
    "Oclgrind": Profile(simulates=True),
    "rusticl": Profile(rank=1, quotes_whole_option=True),
}


def profile_of(platform: str, driver_version: str) -> Profile:
    profile = _BY_PLATFORM.get(platform, Profile())
    return PYPI_POCL if (profile, driver_version) == (POCL, "3.0-rc2") else profile
