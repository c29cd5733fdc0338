"""The system's OpenCL pieces, and the stand-in driver built from them."""

import shutil
import subprocess
from pathlib import Path

POCL_ICD = Path("/etc/OpenCL/vendors/pocl.icd")
CAN_COMPILE = bool(shutil.which("cc")) and Path("/usr/include/CL/cl_icd.h").exists()
MISSING = "needs a C compiler and the packages pocl-opencl-icd and ocl-icd-opencl-dev"


def build_standin(folder):
    """Returns the environment under which the stand-in takes the system drivers' place."""
    library, source = folder / "libstandin.so", Path(__file__).with_name("standin.c")
    pocl = POCL_ICD.read_text().strip()
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-O1",
        "-Wl,-Bsymbolic",
        f'-DPOCL="{pocl}"',
        source,
        "-o",
        library,
        "-ldl",
    ]
    subprocess.run(command, check=True)
    (folder / "standin.icd").write_text(str(library))
    return {"OCL_ICD_VENDORS": str(folder)}
