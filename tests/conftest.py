import os
from pathlib import Path

import pyopencl as cl
import pytest
from hypothesis import settings

import autotune
from autotune.backend.connection import connect
from autotune.backend.opencl.discover import all_devices, described
from tests.support import drivers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def checkout_on_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """No test sees or changes the user's data, or the checkout's database."""
    monkeypatch.setenv("AUTOTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "db"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def db(tmp_path):
    return tmp_path / "db"


@pytest.fixture(scope="session")
def device():
    """The default device, as plain data."""
    with connect() as connection:
        return connection.device


@pytest.fixture(scope="session")
def queue(device):
    return cl.CommandQueue(
        autotune.context(device), properties=cl.command_queue_properties.PROFILING_ENABLE
    )


@pytest.fixture(scope="session")
def other_driver(device):
    """The default device's hardware under a second driver."""
    for other in map(described, all_devices()):
        if other.hardware == device.hardware and other.driver != device.driver:
            return other
    pytest.skip("needs a second PoCL: install the package pocl-opencl-icd")


@pytest.fixture(scope="session")
def simulator():
    if not any(described(handle).kind == "simulator" for handle in all_devices()):
        pytest.skip("needs Oclgrind, which has a wheel for Linux x86-64")


@pytest.fixture(scope="session")
def standin_env(tmp_path_factory):
    if not (drivers.CAN_COMPILE and drivers.POCL_ICD.exists()):
        pytest.skip(drivers.MISSING)
    return drivers.build_standin(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def standin(standin_env, tmp_path, monkeypatch):
    """Makes the stand-in the default device of new workers. Call it for the lines of its log."""
    all_devices()  # this process keeps the real drivers
    log = tmp_path / "standin.log"
    log.touch()
    for name, value in (standin_env | {"STANDIN_LOG": str(log)}).items():
        monkeypatch.setenv(name, value)
    return lambda start: [line for line in log.read_text().splitlines() if line.startswith(start)]
