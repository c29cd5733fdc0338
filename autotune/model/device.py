"""What a device says about itself, and the database keys that follow from it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.model.failure import Word
from autotune.model.profiles import POCL, Profile, profile_of

IDENTITY = (
    "device_name",
    "board_name",
    "device_vendor",
    "compute_units",
    "platform_name",
    "platform_version",
    "device_version",
    "opencl_c_version",
    "driver_version",
)
HINT_LEVELS = ("high", "normal", "low")
"""Of Qualcomm's context hints, in the order of their codes."""
ARM_NONUNIFORM = "-cl-arm-non-uniform-work-group-size"


class Kind(Word):
    """In the order in which a default is chosen."""

    GPU = "gpu"
    CPU = "cpu"
    OTHER = "other"
    SIMULATOR = "simulator"


class Device(NamedTuple):
    """A device as plain data. Its keys leave out clocks and UUIDs, which drivers fake."""

    device_name: str = ""
    board_name: str = ""
    device_vendor: str = ""
    compute_units: int = 0
    platform_name: str = ""
    platform_version: str = ""
    device_version: str = ""
    opencl_c_version: str = ""
    driver_version: str = ""
    kind: Kind = Kind.GPU
    max_clock_mhz: int = 0
    max_work_group_size: int = 256
    max_work_item_sizes: tuple[int, ...] = (256, 256, 256)
    local_mem_size: int = 32768
    global_mem_size: int = 1 << 30
    max_alloc_size: int = 1 << 28
    preferred_vector_width: int = 1
    native_vector_width: int = 1
    timer_resolution_ns: int = 1000
    extensions: str = ""
    shared_memory: bool = False
    images: bool = False
    nonuniform: str = ""
    """The build option that allows non-uniform work groups, on devices that have them."""
    batch_modifier: bool = False
    """Whether it takes Arm's work-group batch size modifier."""
    batch_size: bool = False
    """Whether it takes Arm's work-group batch size."""

    @classmethod
    def from_mapping(cls, fields: Mapping[str, Any]) -> Device:
        device = cls(**{name: fields[name] for name in cls._fields if name in fields})
        return device._replace(max_work_item_sizes=tuple(device.max_work_item_sizes))

    def has(self, extension: str) -> bool:
        return extension in self.extensions.split()

    @property
    def identity(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in IDENTITY if getattr(self, name)}

    @property
    def fingerprint(self) -> str:
        return "\n".join(str(getattr(self, name)).strip() for name in IDENTITY)

    @property
    def profile(self) -> Profile:
        return profile_of(self.platform_name, self.driver_version)

    @property
    def is_cpu(self) -> bool:
        """Whether it runs on the cores of its machine."""
        return self.kind in (Kind.CPU, Kind.SIMULATOR)

    @property
    def arm_nonuniform(self) -> str:
        """The build option that allows non-uniform work groups even in OpenCL C 1.2, if any."""
        return ARM_NONUNIFORM if self.has("cl_arm_non_uniform_work_group_size") else ""

    @property
    def hardware(self) -> str:
        """The chip, without whatever a driver adds to its name."""
        name, units = self.device_name, self.compute_units
        if self.profile.name == POCL.name:  # pthread-skylake-avx512-AMD EPYC, cpu-znver3-AMD EPYC
            name = re.sub(r"^(pthread|basic|cpu)-(([a-z\d_]+-)*(?=[A-Z\d]))?", "", name)
        elif name.startswith("Mali"):  # Mali-G610 MC6 r0p0, Mali-G610 (Panfrost)
            if not units and (cores := re.search(r" MC(\d+)", name)):
                units = int(cores[1])
            name = name.split()[0]
        elif "Adreno" in name:  # older ones keep the model in the device version
            model = re.search(r"Adreno\S* (\S+)", f"{name}\n{self.device_version}")
            name = f"Adreno {model[1] if model else ''}"
        else:  # Mesa appends the versions of LLVM and Linux
            name = re.sub(r",? \(?(LLVM|DRM) \d.*", "", name)
        model_name = _slug(f"{self.board_name} {name}")[:80] or "device"
        return f"{model_name}-{units}cu" if units else model_name

    @property
    def driver(self) -> str:
        """The release in words, then a hash of every string that may tell two builds apart."""
        if self.platform_name == "ARM Platform" or self.device_vendor == "ARM":
            # The driver version is only the API level here.
            version = self.device_version or self.opencl_c_version
            release = re.search(r"[rg]\d+p\d+(-\w+)?|git\.\w+", version)
            words = release[0] if release else self.driver_version
        elif compiler := re.search(r"Compiler (\S+)", self.driver_version):
            words = compiler[1]
        else:
            platform = self.profile.name or self.platform_name.split(" ")[0]
            words = f"{platform} {self.driver_version.removeprefix('OpenCL ')}"
        digest = hashlib.sha256(self.fingerprint.encode()).hexdigest()[:8]
        return f"{_slug(words)[:48] or 'driver'}-{digest}"

    @property
    def limits(self) -> dict[str, float]:
        """The names that a spec's expressions may use."""
        return {
            "max_work_group_size": float(self.max_work_group_size),
            "local_mem_size": float(self.local_mem_size),
            "compute_units": float(self.compute_units),
            "preferred_vector_width": float(self.preferred_vector_width),
            "is_cpu": float(self.kind == Kind.CPU),
            "is_gpu": float(self.kind == Kind.GPU),
        }


def _slug(text: str) -> str:
    text = re.sub(r"\((tm|r)\)", "", text.lower())
    return "-".join(re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", text))
