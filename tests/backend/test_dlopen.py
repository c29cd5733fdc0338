"""The exported header, in an app that loads OpenCL as Android apps must."""

import subprocess

import pytest

from autotune.backend.opencl.discover import all_devices, described
from autotune.db import merge
from tests.support import drivers
from tests.support.specs import checked_entry, cli, sheet, write_spec

APP = r"""
#include <dlfcn.h>
static void *opencl;
#define AUTOTUNE_OPENCL(name) dlsym(opencl, #name)
#include "tuned.h"

int main(void) {
    void *platform;
    cl_device_id device;
    autotune_launch launch;
    int (*platforms)(cl_uint, void **, cl_uint *);
    int (*devices)(void *, uint64_t, cl_uint, cl_device_id *, cl_uint *);
    if (autotune_scale(NULL, 20011, &launch) != -1 || !strstr(launch.error, "not loaded")) return 3;
    opencl = dlopen("libOpenCL.so.1", RTLD_NOW);
    *(void **)&platforms = dlsym(opencl, "clGetPlatformIDs");
    *(void **)&devices = dlsym(opencl, "clGetDeviceIDs");
    if (platforms(1, &platform, 0) || devices(platform, 0xFFFFFFFF, 1, &device, 0)) return 1;
    if (autotune_scale(device, 20011, &launch)) return 2;
    printf("%s %s %d\n", launch.match, launch.options, (int)launch.local_size[0]);
    return 0;
}
"""


@pytest.mark.parametrize("headers", [False, True])
def test_the_header_needs_no_opencl_to_link_with(tmp_path, db, other_driver, headers):
    if not drivers.CAN_COMPILE:
        pytest.skip(drivers.MISSING)
    spec = write_spec(tmp_path)
    stored = checked_entry(spec, {"n": 20011}, {"BAD": 1, "LOCAL_X": 32})
    for device in map(described, all_devices()):
        merge.save(db, sheet(stored, device=device), None)
    cli("db", "export", spec, "--format", "c", "-o", tmp_path / "tuned.h")
    (tmp_path / "app.c").write_text("#include <CL/cl.h>\n" * headers + APP)
    if not headers:
        (tmp_path / "CL").mkdir()
        (tmp_path / "CL" / "cl.h").write_text("#error there are no OpenCL headers\n")
    flags = "-std=c99 -pedantic -Wall -Wextra -Werror -DCL_TARGET_OPENCL_VERSION=120 -I."
    subprocess.run(["cc", *flags.split(), "app.c", "-lm", "-ldl"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "exact -DBAD=1 32\n"
