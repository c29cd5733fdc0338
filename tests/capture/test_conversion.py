"""From the layer's files to specs, with a log that is made here."""

import errno
import os
import shutil

import numpy as np
import pytest

import autotune
from autotune.backend.bench.compare import Tolerance, mismatch
from autotune.capture import data
from autotune.capture.arguments import HEADER
from autotune.capture.log import Given, Launch, Log
from autotune.capture.outcomes import WAITING
from autotune.capture.places import Places
from autotune.capture.session import write_specs
from autotune.capture.table import UNTUNED, decide
from autotune.model.device import Device
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.tuning.folder import read_manifest

SOURCE = "kernel void k(global int *a, int n, int key) { a[get_global_id(0)] += key; }"
KEYS, DATUM = (710000003, 820000009), 5550123


def record(places, source=SOURCE, options="", kernel="k", keys=KEYS):
    """Two launches, whose recorded outputs are not the kernel's."""
    with places.recording(1, False):
        log = Log(places.raw, devices={"d": Device()})
        (places.raw / "main.text").write_text(source)
        build = {"text": "main", "headers": [], "options": options, "cwd": "/", "unseen": 0}
        log.builds["p"] = build
        for count, key in zip((16, 32), keys, strict=True):
            args = [Given("memory", "0", 4 * count, root=1, image=(0x10F0, 0, 0))]
            args += [Given("value", "1", 4, np.int32(n).tobytes().hex()) for n in (count, key)]
            facts = kernel, "saved", False, [0], [count], [4], args
            log.launches[str(count)] = Launch(str(count), "p", str(count), "d", *facts, count=1)
            for when, value in (("before", DATUM), ("after", DATUM + 1)):
                raw = bytes(HEADER) + np.full(count, value, "i4").tobytes()
                (places.raw / f"{count}.0.{when}").write_bytes(raw)
    return log


def convert(folder, *how, **more):
    return write_specs(places := Places(folder), record(places, *how, **more))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_launches_wait_for_room(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    log = record(places := Places(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(data, "write_functions", full)  # by then the arrays are in the spec's folder
        assert [row.reason for row in write_specs(places, log)] == [WAITING] * 2
    assert places.recordings() == [log.folder] and not (tmp_path / "k").exists()
    assert [row.spec for row in write_specs(places, log)] == ["k"] * 2 and not places.recordings()
    assert np.load(tmp_path / "k/1/a.after.npy").tolist() == [DATUM + 1] * 32


def test_capturing_again_puts_back_what_was_deleted(tmp_path):
    convert(tmp_path)
    (tmp_path / "k.yaml").write_text(edited := (tmp_path / "k.yaml").read_text() + "# mine\n")
    before = files(tmp_path / "k")
    for name in "k", "k/1", "k/0/a.after.npy", "k/k.cl":
        shutil.rmtree(path) if (path := tmp_path / name).is_dir() else path.unlink()
        assert [row.spec for row in convert(tmp_path)] == ["k"] * 2
        assert files(tmp_path / "k") == before and (tmp_path / "k.yaml").read_text() == edited

    shutil.rmtree(tmp_path / "k")
    assert [row.spec for row in convert(tmp_path, keys=(77, 88))] == ["k"] * 2
    assert "77 if" in (tmp_path / "k.yaml").read_text() and files(tmp_path / "k") == before
    assert (tmp_path / "k.yaml.old").read_text() == edited


def test_a_sources_own_names_do_not_become_the_local_size(tmp_path):
    source = """kernel void k(global int *a, int größe, int key) {
      int LOCAL_X = LOCAL_Y, LOCAL_X_ = 2; a[get_global_id(0)] += LOCAL_X - LOCAL_X_; }"""
    convert(tmp_path, source, "-DLOCAL_Y=3")
    assert not read_manifest(tmp_path)["k"].held and not read_spec(tmp_path / "k.yaml").build_params
    (tmp_path / "capture.json").unlink()
    assert all(result.best for result in autotune.tune(tmp_path / "k.yaml", trials=1))


def test_a_capture_from_before_these_checks_is_not_applied(tmp_path):
    convert(tmp_path)
    places = Places(tmp_path)
    assert {each.reason for each in decide(places)} == {UNTUNED}
    (index := places.sources / "index.json").write_text(index.read_text().replace("unseen", "_"))
    assert all("older autotune" in each.reason for each in decide(places))


def test_a_kernel_whose_name_a_spec_cannot_have_says_so(tmp_path):
    row, _ = convert(tmp_path, SOURCE.replace(" k(", " größe("), kernel="größe")
    assert row.reason == "a kernel's name in a spec has only A-Z, a-z, 0-9 and _; rename it"


@pytest.mark.parametrize(
    "body",
    [
        "atomic_add(a, n); atomic_xor(a, key);",
        "atomic_inc(a); a[1] = a[0];",
        "a[({ atomic_inc(a); })] = n;",
        "a[1] = __sync_fetch_and_add(a, 1);",
        "size_t _Z12get_local_idj(uint); a[0] = _Z12get_local_idj(0);",
    ],
)
def test_apply_holds_what_may_show_its_order_or_group(tmp_path, body):
    convert(tmp_path, SOURCE.replace("a[get_global_id(0)] += key;", body))
    assert read_manifest(tmp_path)["k"].held.startswith(("its atomics", "it may be able to tell"))


def test_no_captured_value_reaches_a_database(tmp_path):
    convert(tmp_path / "out")
    spec = read_spec(tmp_path / "out/k.yaml")
    assert [*spec.sizes] == [{"n": 16, "launch": 0}, {"n": 32, "launch": 1}]
    plans = (Planner(spec, Device()).plan(size, {"LOCAL_X": 4}) for size in spec.sizes)
    assert tuple(plan.slots[2].value for plan in plans) == KEYS

    (tmp_path / "out/capture.json").unlink()  # it names a device that is not here
    np.save(tmp_path / "out/k/1/a.after.npy", np.full(32, DATUM + KEYS[1], "i4"))
    wrong, right = autotune.tune(tmp_path / "out/k.yaml", trials=1)
    assert right.file and not wrong.best
    saved = str(files(tmp_path / "db") | files(tmp_path / "cache"))
    assert "a[0] is not as recorded" in saved
    secrets = *KEYS, DATUM, DATUM + 1, *(DATUM + key for key in KEYS)
    assert not [n for n in secrets if str(n) in saved]


@pytest.mark.parametrize("got", [0.0, 4321.0, np.inf, np.nan])
def test_a_private_mismatch_tells_no_value(got):
    found = mismatch("a", np.array([got]), np.array([8765.0]), Tolerance(0.01), private=True)
    assert found.message.startswith("a[0] is not as recorded (")
    assert not {*"876432"} & {*found.message}
