import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.backend.bench.ceilings import real_clock_mhz
from autotune.diagnose.doctor import device_findings
from autotune.model.device import Device

ARM = Device(
    platform_name="ARM Platform",
    device_name="Mali-G76 r0p0",
    driver_version="2.1",
    compute_units=10,
)
ADRENO = Device(device_name="QUALCOMM Adreno(TM)", device_version="OpenCL 2.0 Adreno(TM) 618")
POCL = Device(platform_name="Portable Computing Language", device_name="pthread-Some CPU-9")
MESA = Device(
    platform_name="rusticl", device_name="Radeon (radeonsi, navi10, LLVM 17.0.1, DRM 3.5, 6.1.0)"
)


@pytest.mark.parametrize(
    ("device", "changes", "hardware"),
    [
        (
            ARM._replace(device_version="OpenCL 2.1 v1.r26p0-01eac0.aa"),
            {"device_version": "OpenCL 2.1 v1.r26p0-01eac0.bb"},
            "mali-g76-10cu",
        ),
        (ARM, {"device_name": "Mali-G76 (Panfrost)", "platform_name": "rusticl"}, "mali-g76-10cu"),
        (ADRENO, {"driver_version": "build: commit #1 Compiler E031.37"}, "adreno-618"),
        (POCL, {"device_name": "cpu-skylake-avx512-Some CPU-9"}, "some-cpu-9"),
        (
            MESA,
            {"device_name": MESA.device_name.replace("6.1.0", "6.2.0")},
            "radeon-radeonsi-navi10",
        ),
        (
            Device(device_name="Apple M2"),
            {"platform_version": "OpenCL 1.2 (Jan 1 2024)"},
            "apple-m2",
        ),
    ],
)
def test_two_drivers_share_the_hardware_and_nothing_else(device, changes, hardware):
    other = device._replace(**changes)
    assert device.hardware == other.hardware == hardware and device.driver != other.driver


def test_chips_of_one_name_are_told_apart():
    assert ARM.hardware != ARM._replace(compute_units=4).hardware
    assert ADRENO.hardware != ADRENO._replace(device_version="OpenCL 2.0 Adreno(TM) 640").hardware
    assert Device("gfx803", "RX 580").hardware != Device("gfx803", "R9 Nano").hardware
    assert ARM._replace(device_version="OpenCL 2.1 v1.r26p0-01eac0.aa").driver.startswith(
        "r26p0-01eac0-"
    )


@given(st.text(), st.text(), st.text())
def test_keys_are_safe_file_names(name, platform, version):
    device = Device(device_name=name, platform_name=platform, driver_version=version)
    assert re.fullmatch(r"([a-z0-9][a-z0-9.-]{0,99}/?){2}", f"{device.hardware}/{device.driver}")


def test_the_real_clock_is_read_from_sysfs_and_contradicts_the_driver(tmp_path):
    for name, hertz in (("dmc", 2112000000), ("fb000000.gpu", 300000000)):
        (folder := tmp_path / "class/devfreq" / name).mkdir(parents=True)
        (folder / "cur_freq").write_text(f"{hertz}\n")
    assert real_clock_mhz(ARM, tmp_path) == 300
    facts = {"real_clock_mhz": [300], "gflops": 90, "timer_honest": True, "slowdown": 1.0}
    assert not device_findings(300, 10, facts)
    assert "implausible" in device_findings(1000, 10, facts)[0]
