"""The relay without adb: on a board over ssh, on Arm, and against a machine that lies."""

import platform
import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.backend.deadline import Deadline, Phase
from autotune.backend.driver import DriverError
from autotune.backend.images import form_of
from autotune.backend.opencl.discover import all_devices, described
from autotune.backend.relay import build, keeper, sensors
from autotune.backend.relay.build import TARGETS, relay_for
from autotune.backend.relay.devices import info
from autotune.backend.relay.host import RelayHost
from autotune.backend.relay.session import LinkLost, Out, RelayDied, Session, Wide
from autotune.errors import DeviceError
from autotune.model.failure import Failure
from autotune.model.plan import IMAGE_RANKS, Slot
from autotune.model.thermal import Heat, Reading
from tests.support import drivers
from tests.support.processes import marked_with, wait_until
from tests.support.sshd import SSHD, Board

BY_NAME = {target.triple: target for target in TARGETS}
needs_pocl = pytest.mark.skipif(not drivers.POCL_ICD.exists(), reason=drivers.MISSING)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """The target of this machine, and its relay."""
    if not (target := BY_NAME.get(f"{platform.machine()}-linux-gnu")):
        pytest.skip("needs x86-64 or arm64 Linux")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        return target, relay_for(target)


def started(*command):
    return subprocess.Popen(command, 0, None, subprocess.PIPE, subprocess.PIPE)


@needs_pocl
def test_a_board_without_pyopencl_runs_a_pipeline_through_the_relay(tmp_path, monkeypatch):
    if not SSHD:
        pytest.skip("needs the package openssh-server")
    board = Board(tmp_path / "board")
    (there := tmp_path / "it's $there").mkdir()
    with (board.folder / "sshd_config").open("a") as config:
        config.write(f'SetEnv "TMPDIR={there}" PYTHONHOME={tmp_path}/no-python\n')
    monkeypatch.setenv("PATH", board.path)
    board.start()
    try:
        size = {"height": 64, "width": 96, "k": 3}
        (result,) = autotune.tune("blur", size, remote="board", trials=2)
        assert result.best and result.heat and not result.failures
        assert result.device in map(described, all_devices())
        assert all(len(trial.shares) == 2 for trial in result.trials)
        wait_until(lambda: not marked_with(there) and not list(there.iterdir()), 10)
    finally:
        board.kill()


@needs_pocl
def test_the_primitives_give_what_pyopencl_s_would(native):
    target, relay = native
    place = keeper.Place(("sh", "-c"), str(relay.parent), target, ("none.so", "libOpenCL.so.1"))
    driver = RelayHost(place, {}, Deadline()).open(0, {})
    assert driver.device in map(described, all_devices())
    rng = np.random.default_rng(0)
    for kind, rank in IMAGE_RANKS.items():
        slot = Slot("a", "in", "float32", (*(2, 3, 300)[-rank:], 4), image=kind)
        image, back = driver.image(form_of(slot)), np.zeros(slot.shape, "f")
        pixels = rng.random(slot.shape, "f")
        for change in (0, 0, 1):  # what has been read before must not hide a change
            pixels.flat[-1] += change
            driver.write(image, pixels)
            driver.read(image, back)
            assert (back == pixels).all()

    source = "#include <pyopencl-complex.h>\nkernel void k(global cfloat_t *y) { y->imag += 1; }"
    driver.build(program := driver.program(source), "")
    driver.build(program := driver.program(driver.binary(program)), "")
    kernel, buffer, back = driver.kernel(program, "k"), driver.buffer(8), np.ones(2, "f")
    driver.fill(buffer, np.zeros(1, "f"), 0, 8)
    driver.set_argument(kernel, 0, buffer)
    with pytest.raises(Failure, match="the launch was refused"):
        driver.status(driver.launch(kernel, (3,), (2,)))
    large = driver.buffer(1 << 16)
    event = driver.launch(kernel, (3,), (2,))
    for ask in partial(driver.read, large, np.empty(1 << 16, "u1")), partial(driver.status, event):
        with pytest.raises(Failure, match="the launch was refused"):  # whatever sends its batch
            ask()
    for count in (1, 2):
        driver.wait(event := driver.launch(kernel, (1,), None))
        driver.read(buffer, back)
        assert back.tolist() == [0, count] and driver.status(event) == 0
        assert driver.stamps(event)[3] > driver.stamps(event)[2] > 0
    with pytest.raises(DriverError, match="CL_INVALID_KERNEL_NAME"):
        driver.kernel(program, "other")


@pytest.mark.parametrize(
    ("triple", "qemu", "root"),
    [
        ("aarch64-linux-gnu", "qemu-aarch64", "/usr/aarch64-linux-gnu"),
        ("armv7a-linux-gnueabihf", "qemu-arm", "/usr/arm-linux-gnueabihf"),
    ],
)
def test_it_makes_calls_and_keeps_deadlines_on_arm(triple, qemu, root):
    target = BY_NAME[triple]
    if not (shutil.which(qemu) and Path(root + target.loader).exists()):
        pytest.skip("needs the packages qemu-user, libc6-arm64-cross and libc6-armhf-cross")
    session = Session(started(qemu, "-L", root, relay_for(target)), target)
    session.find(session.load("libc.so.6"), ["snprintf", "pause"])
    values = 1, Wide(2**40 + 2), 3, Wide(2**41), "five"
    text = session.call("snprintf", Out(64), 64, "%d %lld %d %lld %s", *values)
    assert bytes(text.data(text.status)).decode() == f"1 {2**40 + 2} 3 {2**41} five"
    session.arm(Phase.LAUNCH, 0.1)
    with pytest.raises(RelayDied) as caught:
        session.call("pause").data(0)
    assert caught.value.late


def test_it_is_built_for_android_and_chosen_by_what_the_phone_has(monkeypatch):
    both = {"/system/bin/linker64", "/system/bin/linker"}
    for driver, word in ("/vendor/lib64/egl/libGLES_mali.so", 8), ("/vendor/lib/libOpenCL.so", 4):
        target, libraries = keeper.choose("phone", "aarch64", both | {driver})
        assert target.android and libraries == ("libOpenCL.so", driver)
        program = relay_for(target).read_bytes()
        assert program[4] * 4 == word and f"{target.loader}\0".encode() in program
    with pytest.raises(DeviceError, match="no relay for this system"):
        keeper.choose("board", "riscv64", both)
    monkeypatch.setattr(build.native, "zig", list)
    monkeypatch.setattr(build, "_ndk_folders", list)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DeviceError, match=r"\[ziglang\]"):
        relay_for(BY_NAME["x86_64-linux-android24"])


def test_it_ends_when_it_hears_nothing(native):
    session = Session(process := started(native[1]), native[0], idle_s=1)
    assert process.wait(30) == 0
    with pytest.raises(RelayDied):
        session.send()


def test_a_garbled_or_huge_answer_is_refused(native, tmp_path):
    hello = b"\nautotune relay ready\n" + struct.pack("<3Q", 1, 2, 3)
    for stream in b"x" * 70_000, hello + b"x" * 99, hello + struct.pack("<4I", 0x52454C41, 9, 0, 0):
        (tmp_path / "stream").write_bytes(stream)
        with pytest.raises(LinkLost):
            Session(started("cat", tmp_path / "stream"), native[0])
    (tmp_path / "liar.c").write_text(
        "int ask(long n, void *p, long *size) { if (size) *size = -1; return 0; }"
    )
    subprocess.run(["cc", "-shared", "-o", tmp_path / "liar.so", tmp_path / "liar.c"], check=True)
    session = Session(started(native[1]), native[0])
    session.find(session.load(str(tmp_path / "liar.so")), ["ask"])
    with pytest.raises(DeviceError, match="1,024 are taken"):
        info(session, "ask", limit=1024)
    session.close()


def test_the_sensors_are_read():
    text = (
        "/sys/class/devfreq/dmc/cur_freq:2000000000\n"
        "/sys/class/devfreq/13000000.mali/cur_freq:390000000\n"
        "/sys/class/thermal/cooling_device0/type:cpufreq-cpu0\n"
        "/sys/class/thermal/cooling_device7/type:devfreq-13000000.mali\n"
        "/sys/class/thermal/cooling_device0/cur_state:3\n"
        "/sys/class/thermal/cooling_device7/cur_state:0\n"
        "  temperature: 445\r\n"
    )
    assert sensors.parse(text) == Reading(None, 44.5, 390.0) and sensors.parse(text).throttled
    assert not (cool := sensors.parse(text + "Thermal Status: 0\n")).throttled
    assert (hot := sensors.parse(text.replace("state:0", "state:2"))).capped
    assert sensors.clock_mhz("/sys/class/kgsl/kgsl-3d0/gpuclk:680000000") == 680
    assert Heat.of([(0, cool), (2, hot), (7, cool)], 9).throttled_s == 5


@given(
    st.lists(st.sampled_from(["Thermal Status: ", " temperature: ", "\n", "9" * 5000]) | st.text())
)
def test_no_text_breaks_a_reading(parts):
    assert str(sensors.parse("".join(parts)))
