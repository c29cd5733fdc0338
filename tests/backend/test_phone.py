"""Starts `on_a_phone.py` where adbd may run."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import confined, drivers, phone


@pytest.mark.parametrize("which", ["link", "not link"])
def test_a_phone_over_adb(tmp_path, which):
    if not (phone.TOOLS / "adbd").exists():
        pytest.skip(phone.MISSING)
    if not (drivers.CAN_COMPILE and drivers.POCL_ICD.exists()):
        pytest.skip(drivers.MISSING)
    options = "-k", which, "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"
    cases = Path(__file__).with_name("on_a_phone.py")
    command = phone.confining(sys.executable, "-m", "pytest", cases, *options)
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if done.returncode == confined.UNAVAILABLE:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
