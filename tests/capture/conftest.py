import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import drivers


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    if not (drivers.CAN_COMPILE and drivers.POCL_ICD.exists()):
        pytest.skip(drivers.MISSING)
    program = tmp_path_factory.mktemp("host") / "host"
    subprocess.run(
        ["cc", Path(__file__).with_name("host.c"), "-o", program, "-lOpenCL"], check=True
    )
    return program


@pytest.fixture
def run(host, tmp_path, monkeypatch):
    """Runs a command, in which `autotune` is ours. The tests share one build of the layer."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_CACHE", str(host.parent / "cache"))
    Path("gain.h").write_text("#define GAIN 3\n")

    def call(*words, status=0, input="", **env):
        ours = [sys.executable, "-m", "autotune"]
        command = [part for word in words for part in (ours if word == "autotune" else [word])]
        options = {"capture_output": True, "text": True, "timeout": 200, "input": input}
        done = subprocess.run(command, env=os.environ | env, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return call
