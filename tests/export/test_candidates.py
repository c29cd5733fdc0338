"""What the header gives a device that it does not know, and how an app picks among that."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from autotune import paths
from autotune.db import merge, upkeep
from autotune.db.format import Coverage, Rejection
from autotune.export import header
from autotune.model.device import Device
from tests.support import drivers
from tests.support.specs import ARGS, checked_entry, sheet, write_spec

pytestmark = pytest.mark.skipif(not drivers.CAN_COMPILE, reason=drivers.MISSING)
HERE = Path(__file__).parent
STRICT = ("-pedantic", "-Wall", "-Wextra", "-Werror")


def export(db, spec):
    text = header.as_header([db], [str(spec)], upkeep.stored([db], [str(spec)], None))
    (db.parent / "tuned.h").write_text(text)


def build(folder, text, *flags):
    (folder / "app.c").write_text(text)
    command = ["cc", "-std=c99", *STRICT, "app.c", *flags, "-lOpenCL", "-lm"]
    subprocess.run(command, cwd=folder, check=True)


def output(folder, *words):
    return subprocess.check_output([folder / "a.out", *map(str, words)], cwd=folder, text=True)


def store(db, spec, device, configs, **fields):
    entries = (checked_entry(spec, {"n": n}, config, **fields) for n, config in configs.items())
    merge.save(db, sheet(*entries, device=device, kernel=spec.stem), None)


def stranger(number):
    return Device(device_name=f"Example {number}", device_vendor="Example", compute_units=number)


def picks(db, spec, device, *sizes, flags=()):
    """For each size the key, the verdict and the candidates, on a real driver."""
    export(db, spec)
    find = (HERE / "host.c").read_text().partition("static float")[0]
    build(db.parent, find + (HERE / "picker.c").read_text(), *flags)
    lines = output(db.parent, device.driver_version, *sizes).splitlines()
    return [line.split("|") for line in lines]


DEFAULT, FAST, WRONG, PARTIAL, SLOW = range(5)
SOURCE = """
kernel void scale(global float *y, global float *x, int n) {
    int i = get_global_id(0);
    volatile float drag = 1;
    for (int j = 0; j < (KIND == 0 ? 600 : KIND == 4 ? 6000 : 0); j++) drag = 1 - drag;
    if (i < n - (KIND == 3)) y[i] = 3 * x[i] * (KIND == 2 && i == 77 ? 1.01f : 1);
}
kernel void copy(global float *y, global float *x, int n) {
    if (get_global_id(0) < n) y[get_global_id(0)] = x[get_global_id(0)];
}
"""
KINDS = {"source": SOURCE, "params": {"KIND": [DEFAULT, FAST, WRONG, PARTIAL, SLOW]}}


def kind(number, local=32):
    return {"KIND": number, "LOCAL_X": local}


def test_only_a_right_and_faster_candidate_is_picked(tmp_path, db, device, other_driver):
    spec = write_spec(tmp_path, **KINDS)
    store(db, spec, device, {4000: kind(WRONG), 4001: kind(WRONG)}, lend=None)
    store(db, spec, stranger(1), {4000: kind(PARTIAL), 4001: kind(PARTIAL)}, lend=None)
    store(db, spec, stranger(2), {4000: kind(FAST), 4001: kind(SLOW)}, lend=None)
    store(db, spec, stranger(3), {4001: kind(FAST, 1 << 20)}, lend=None)
    won, lost = picks(db, spec, other_driver, 4000, 4001)
    assert won[2:4] == lost[2:4] == ["default -DKIND=0", "driver -DKIND=2"]
    assert sorted(won[4:]) == ["device -DKIND=1", "device -DKIND=3"]
    assert won[2 + int(won[1])] == "device -DKIND=1"
    assert (lost[1], sorted(lost[4:])) == ("0", ["device -DKIND=3", "device -DKIND=4"])
    assert won[0] != lost[0]


def test_a_pipeline_cannot_pass_on_leftover_scratch(tmp_path, db, device, other_driver):
    steps = [
        {"kernel": kernel, "args": [*args, "n"], "global": ["n"], "local": [32], "pad": True}
        for kernel, args in (("scale", "tx"), ("copy", "yt"))
    ]
    scratch = ARGS[0] | {"name": "t", "role": "scratch"}
    single = dict.fromkeys(["kernel", "global", "pad"])
    spec = write_spec(tmp_path, **KINDS, **single, steps=steps, args=[*ARGS, scratch])
    store(db, spec, device, {9000: {"KIND": PARTIAL}})
    store(db, spec, stranger(1), {9000: {"KIND": FAST}})
    [fields] = picks(db, spec, other_driver, 9000, flags=["-DPIPELINE"])
    assert fields[1:] == ["2", "default -DKIND=0", "driver -DKIND=3", "device -DKIND=1"]


def test_the_examples_of_the_docs_run(tmp_path, db):
    text = (HERE.parents[1] / "docs/header.md").read_text()
    plain, picking = (c for c in re.findall(r"```c\n(.*?)```", text, re.S) if "main(" in c)
    spec = paths.bundled_specs()["vecadd"]
    store(db, spec, stranger(1), {1 << 20: {"VW": 4, "ITEMS": 1, "STREAM": 0, "LOCAL_X": 64}})
    export(db, spec)
    build(tmp_path, plain)
    assert output(tmp_path).startswith("default: vecadd with ")
    build(tmp_path, picking)
    first = output(tmp_path)
    [file] = tmp_path.glob("*.verdict")
    assert first.startswith(("0 default", "1 device")) and file.read_text() == first[0]
    file.write_text("1")
    assert re.match("1 device: .*-DVW=4", output(tmp_path))
    file.unlink()
    build(tmp_path, picking.replace("if (trial->launch)", "if (trial->number) _Exit(9); else"))
    assert subprocess.run([tmp_path / "a.out"], cwd=tmp_path).returncode == 9
    assert output(tmp_path).startswith("0 default"), "a crash is not repeated"


MOCK = r"""
#include <stdint.h>
static char **said;
static uintptr_t mock;
#define AUTOTUNE_OPENCL(name) mock
#include "tuned.h"

static int info(void *of, uint32_t what, size_t room, void *into, size_t *bytes) {
    const uint32_t texts[] = {autotuner_NAME, autotuner_VENDOR, autotuner_VERSION, autotuner_DRIVER_VERSION};
    size_t i, limits[] = {256, 256, 256};
    (void)of, (void)bytes;
    memset(into, 0, room);
    for (i = 0; i < 4; i++)
        if (what == texts[i]) strcpy((char *)into, said[i]);
    if (what == autotuner_MAX_COMPUTE_UNITS) *(uint32_t *)into = atoi(said[4]);
    if (what == autotuner_MAX_WORK_GROUP_SIZE) *(size_t *)into = 256;
    if (what == autotuner_MAX_WORK_ITEM_SIZES) memcpy(into, limits, sizeof limits);
    return 0;
}

int main(int count, char **words) {
    autotune_launch launch;
    int n = atoi(words[count - 1]), number;
    said = words + 1, mock = (uintptr_t)info;
    printf("%llx\n", AUTOTUNE_KEY(scale, NULL, n));
    for (number = -1; number < 9; number++)
        if (!AUTOTUNE_CANDIDATE(scale, NULL, n, number, &launch))
            printf("%d %s %d\n", number, launch.match, (int)launch.local_size[0]);
        else if (!launch.error) return 1;
    return 0;
}
"""


def phone(name, vendor, version, driver, units):
    texts = {"device_vendor": vendor, "device_version": version, "driver_version": driver}
    return Device(device_name=name, compute_units=units, **texts)


def mali(model, release, units=4):
    return phone(f"Mali-{model} r{release % 2}p0", "ARM", f"OpenCL 1.2 r{release}p0", "3.0", units)


def adreno(model, build):
    version = f"OpenCL 1.2 Adreno(TM) {model}"
    return phone("QUALCOMM Adreno(TM)", "QUALCOMM", version, f"Compiler E031.{build}", 2)


def asked(folder, device, n):
    """The key and the candidates, each with its local size, of a mock device."""
    texts = device.device_name, device.device_vendor, device.device_version, device.driver_version
    key, *lines = output(folder, *texts, device.compute_units, n).splitlines()
    return key, lines


def mocked(db, spec):
    export(db, spec)
    build(db.parent, MOCK)


def test_the_nearest_devices_come_first(tmp_path, db):
    spec = write_spec(tmp_path, params={"BAD": [0]})
    tuned = [adreno(640, 1), adreno(730, 1), mali("G710", 1), mali("G71", 1, 8), mali("G71", 1)]
    for local, device in enumerate(tuned, 1):
        store(db, spec, device, {64: {"BAD": 0, "LOCAL_X": local}})
    store(db, spec, mali("G71", 2), {64: {"BAD": 0, "LOCAL_X": 6}}, date="2027-02-01T00:00:00Z")
    mocked(db, spec)
    first, lines = asked(tmp_path, mali("G71", 4), 64)
    assert lines == ["0 default 0", "1 driver 6", "2 driver 5", "3 device 4", "4 device 3"]
    assert asked(tmp_path, adreno(730, 2), 64)[1][1:3] == ["1 driver 2", "2 device 1"]
    assert asked(tmp_path, mali("G71", 1), 64)[1] == ["0 exact 5"]
    assert asked(tmp_path, mali("G71", 1), 65)[1] == ["0 size 5"]
    assert asked(tmp_path, mali("G71", 4), -1)[1] == []
    keys = [asked(tmp_path, mali("G71", r), n)[0] for r, n in ((4, 64), (6, 64), (4, 65))]
    store(db, spec, mali("G52", 1), {64: {"BAD": 0, "LOCAL_X": 7}})
    mocked(db, spec)
    assert keys[0] == first and len({*keys, asked(tmp_path, mali("G71", 4), 64)[0]}) == 4


def test_candidates_are_distinct_probed_and_not_known_to_fail(tmp_path, db):
    spec = write_spec(tmp_path, params={"BAD": [0]})
    plain, own = {"BAD": 0, "LOCAL_X": 8}, mali("G71", 9)
    store(db, spec, stranger(5), {64: plain})
    store(db, spec, stranger(6), {64: plain | {"ARM_BATCH_SIZE": 4}})
    store(db, spec, stranger(7), {64: plain | {"LOCAL_X": None}})
    store(db, spec, stranger(8), {64: plain | {"LOCAL_X": 512}, 99: plain | {"LOCAL_X": 16}})
    far = Coverage({"n": (0, 30000)}, (1 << 20,) * 2)
    store(db, spec, stranger(9), {64: plain | {"LOCAL_X": 32}}, probed=far)
    one = checked_entry(spec, {"n": 7}, plain | {"LOCAL_X": 16})
    failed = Rejection(one.size, one.source, one.config, "runtime", one.date, one.checked, "")
    merge.save(db, sheet(device=own)._replace(rejected=(failed,)), None)
    mocked(db, spec)
    new = mali("G71", 10)
    assert asked(tmp_path, new, 64)[1][1:] == ["1 device 8", "2 device 16", "3 device 32"]
    assert asked(tmp_path, new, 20000)[1][1:] == ["1 device 32"]
    # The failure puts the default in doubt too, so there is no number 0 to repeat.
    assert asked(tmp_path, own, 64)[1] == ["1 device 8", "2 device 0", "3 device 32"]


def test_it_compiles_as_c_plus_plus_beside_an_earlier_header(tmp_path, db):
    names = ("max", "pick", "key", "candidate", "peer")
    specs = [str(write_spec(tmp_path, name=name)) for name in names]
    (tmp_path / "tuned.h").write_text(header.as_header([db], specs, []))
    calls = (f"AUTOTUNE_CANDIDATE({n}, 0, 1, 1, l) + (AUTOTUNE_KEY({n}, 0, 1) > 0)" for n in names)
    text = f"""#include "{Path(header.__file__).with_name("prelude.h")}"
    #include "tuned.h"
    #define max 7
    int f(autotune_launch *l) {{ return {" + ".join(calls)}; }}"""
    check = ["cc", "-xc++", "-fsyntax-only", "-DCL_TARGET_OPENCL_VERSION=120", *STRICT, "-I.", "-"]
    subprocess.run(check, input=text, text=True, cwd=tmp_path, check=True)


class Trial(ctypes.Structure):
    _fields_ = (
        ("number", ctypes.c_int),
        ("poison", ctypes.c_ubyte),
        ("launch", ctypes.c_int),
        ("output", ctypes.c_void_p),
    )


class Output(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("type", ctypes.c_int), ("tolerance", ctypes.c_double))


TYPES = {"float16": 1, "uint16": 2, "float32": 3, "float64": 4}
"""uint16 holds the bits of a bfloat16."""


@pytest.fixture(scope="module")
def pick(tmp_path_factory):
    """AUTOTUNE_PICK over candidates that are each a list of outputs and its times."""
    folder = tmp_path_factory.mktemp("pick")
    text = f"""#define CL_TARGET_OPENCL_VERSION 120\n{header.as_header([folder], [], [])}
    int pick(double (*run)(void *, const AUTOTUNE_TRIAL *), AUTOTUNE_OUTPUT *outputs, int count) {{
        return AUTOTUNE_PICK(run, NULL, outputs, count);
    }}\n"""
    build(folder, text, "-shared", "-fPIC", "-O2")
    library = ctypes.CDLL(str(folder / "a.out"))

    def call(*candidates, tolerance=0.0, poisons=True):
        memory = bytearray(sum(array.nbytes for array in candidates[0][0]))
        times = [iter(np.resize(time, 10)) for _, time in candidates]

        @ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.POINTER(Trial))
        def run(_, pointer):
            if (trial := pointer.contents).number >= len(candidates):
                return -1
            if poisons:
                memory[:] = bytes([trial.poison]) * len(memory)
            written = b"".join(array.tobytes() for array in candidates[trial.number][0])
            memory[: len(written) * trial.launch] = written * trial.launch
            ctypes.memmove(trial.output, bytes(memory), len(memory))
            return next(times[trial.number]) if trial.launch else 0

        outputs = [(a.nbytes, TYPES.get(a.dtype.name, 0), tolerance) for a in candidates[0][0]]
        return library.pick(run, (Output * len(outputs))(*outputs), len(outputs))

    return call


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float16", 3e-3), ("float32", 1e-4), ("float64", 1e-10)]
)
def test_floats_are_compared_with_a_tolerance(pick, dtype, rtol):
    want = np.array([-1, 1, 1, 1, 0, 60000, np.inf, np.nan], dtype)

    def passes(at, value, **options):
        (got := want.copy())[at] = value
        return pick(([want], 9), ([got], 1), **options) == 1

    assert passes(0, -1 - rtol) and passes(4, rtol / 2) and passes(7, -np.nan)
    assert not passes(0, -1 - 3 * rtol) and not passes(4, 2 * rtol) and not passes(0, 1)
    assert not any(passes(*pair) for pair in [(1, np.nan), (6, 60000), (6, -np.inf), (7, 0)])
    assert passes(1, 1.1, tolerance=0.1)
    assert pick(([want], 9), ([want[:-1]], 1)) == 0, "one poison is a NaN"


def test_each_output_is_compared_in_its_own_type(pick):
    whole, brain = np.array([1 << 30, 5, -1], "int32"), np.array([0x3F80] * 3, "uint16")
    others = [whole + 1, brain], [whole, brain + 9], [whole, brain + 1]
    assert pick(([whole, brain], 9), *((arrays, at + 1) for at, arrays in enumerate(others))) == 3
    assert pick(([whole], 9), ([whole[:-1]], 1)) == 0


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ((100, 96), 0),
        ((100, 90, 50, 70), 2),
        ((100, [999, 50, 50, 999, *[50] * 6]), 1),  # a build, and one disturbance
        ((100, [50, 50, 101]), 0),
        ((100, -1, 50), 2),
        ((100, [*[50] * 9, -1]), 0),
        ((0, 0), 0),
        ((100,), 0),
        ((-1, 50), -1),
        ((np.nan, 50), -1),
    ],
)
def test_a_candidate_must_win_beyond_noise(pick, times, verdict):
    assert pick(*(([np.ones(4, "float32")], time) for time in times)) == verdict


def test_an_app_that_keeps_leftovers_gets_no_verdict(pick):
    assert pick(([np.ones(4, "float32")], 9), ([], 1), poisons=False) == -1
