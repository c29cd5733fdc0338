"""What a kernel that does not build may need from another device or another OpenCL C."""

import re
from collections.abc import Sequence

from autotune.model.device import Device

_INTEL = "intel-opencl-rt", "intel-cmplr-lib-rt"
_EXTENSIONS = (
    ("fp16 arithmetic", r"\bhalf\d*\b|_imageh\b|cl_khr_fp16", ("cl_khr_fp16",)),
    ("fp64", r"\bdouble\d*\b|cl_khr_fp64", ("cl_khr_fp64", "cl_amd_fp64")),
    ("subgroups", r"sub_?group", ("cl_khr_subgroups", "cl_intel_subgroups")),
)
_NEWER_C = (
    r"(?<!async_)work_group_(reduce|scan|broadcast|all|any|barrier)|memory_(order|scope)|"
    r"atomic_(u?int|u?long|flag|load|store|fetch|exchange|compare)|get_(enqueued|\w+_linear)_|"
    r"\bto_(global|local|private)|__generic|\bread_write\b|enqueue_kernel|-cl-std"
)


def _on_intel() -> str:
    from importlib.metadata import distributions

    missing = [name for name in _INTEL if not list(distributions(name=name))]
    install = f"pip install {' '.join(missing)}, then " * bool(missing)
    return f"Intel's runtime for x86 CPUs has that: {install}pass --device 'Intel(R) OpenCL'"


def lacking(device: Device, source: str, options: Sequence[str], log: str) -> str:
    """Advice, by the names that the log's errors quote; empty if the device lacks none of them."""
    said = "\n".join(line for line in log.splitlines() if "warning" not in line)
    needs = [
        f"{name} ({extensions[0]})"
        for name, sign, extensions in _EXTENSIONS
        if re.search(sign, said) and not any(map(device.has, extensions))
    ]
    needs += ["images"] * bool(not device.images and re.search(r"\bimage\dd\w*_t\b", source))
    advice = []
    if re.search(_NEWER_C, said) or ("sub_group" in said and not needs):
        if any(re.match("-cl-std=CL[23]", option) for option in options):
            needs.append("these parts of OpenCL C 2.0 or 3.0")
        elif device.device_version.startswith("OpenCL 1"):
            needs.append("OpenCL C 2.0")
        else:
            advice.append("the kernel uses OpenCL C 2.0; add 'options: [-cl-std=CL2.0]' or CL3.0")
    if needs:
        elsewhere = "" if device.platform_name.startswith("Intel") else f". {_on_intel()}"
        advice.insert(
            0, f"the kernel needs {' and '.join(needs)}, which this device lacks{elsewhere}"
        )
    return "\n".join(advice)
