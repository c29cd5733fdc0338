import os
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

from tests.support.drivers import POCL_ICD

SCRIPT = """
import os, sys
sys.path += sys.argv[1:]
from autotune.backend.opencl.discover import all_devices
import pyopencl as cl
all_devices()
print(len(cl.get_platforms()), "OCL_ICD_FILENAMES" in os.environ)
"""


def test_a_runtime_from_pypi_is_added_to_the_others(tmp_path):
    """The system's PoCL stands where that wheel puts its library, and is hidden elsewhere."""
    libraries = sorted(Path("/usr/lib").glob(f"*/{find_library('pocl')}"))
    if not (POCL_ICD.exists() and libraries):
        pytest.skip("needs the package pocl-opencl-icd")
    (site := tmp_path / "lib" / "python3" / "site-packages").mkdir(parents=True)
    (tmp_path / "lib" / "libintelocl.so").symlink_to(libraries[0])

    def listed(*folders):
        command, env = [sys.executable, "-c", SCRIPT, *folders], os.environ.copy()
        env.pop("OCL_ICD_VENDORS", None)
        output = subprocess.check_output(command, env=env | {"OPENCL_VENDOR_PATH": str(site)})
        return output.split()

    (before, _), (after, leaked) = listed(), listed(site)
    assert int(after) == int(before) + 1 and leaked == b"False"
