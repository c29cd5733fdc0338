"""From the layer's files to specs, with a log that is made here."""

import numpy as np
import pytest

import autotune
from autotune.backend.bench.compare import Tolerance, mismatch
from autotune.capture.arguments import HEADER
from autotune.capture.log import Given, Launch, Log
from autotune.capture.places import Places
from autotune.capture.session import write_specs
from autotune.model.device import Device
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec

SOURCE = "kernel void k(global int *a, int n, int key) { a[get_global_id(0)] += key; }"
KEYS, DATUM = (710000003, 820000009), 5550123


def convert(folder, source=SOURCE, options="", kernel="k", headers=()):
    """Two launches, whose recorded outputs are not the kernel's."""
    places = Places(folder)
    with places.recording(1, False):
        log = Log(places.raw, devices={"d": Device()})
        for name, text in {"main": source, **dict(headers)}.items():
            (places.raw / f"{name}.text").write_text(text)
        named = [[name, name] for name in dict(headers)]
        log.builds["p"] = {"text": "main", "headers": named, "options": options, "cwd": str(folder)}
        for count, key in zip((16, 32), KEYS, strict=True):
            args = [Given("memory", "0", 4 * count, root=1, image=(0x10F0, 0, 0))]
            args += [Given("value", "1", 4, np.int32(n).tobytes().hex()) for n in (count, key)]
            facts = kernel, "saved", False, [0], [count], [4], args
            log.launches[str(count)] = Launch(str(count), "p", str(count), "d", *facts, count=1)
            for when, value in (("before", DATUM), ("after", DATUM + 1)):
                data = bytes(HEADER) + np.full(count, value, "i4").tobytes()
                (places.raw / f"{count}.0.{when}").write_bytes(data)
        return write_specs(places, log)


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
    files = (path for top in ("db", "cache") for path in (tmp_path / top).rglob("*"))
    saved = "".join(path.read_text("latin-1") for path in files if path.is_file())
    assert "a[0] is not as recorded" in saved
    secrets = *KEYS, DATUM, DATUM + 1, *(DATUM + key for key in KEYS)
    assert not [n for n in secrets if str(n) in saved]


@pytest.mark.parametrize("got", [0.0, 4321.0, np.inf, np.nan])
def test_a_private_mismatch_tells_no_value(got):
    found = mismatch("a", np.array([got]), np.array([8765.0]), Tolerance(0.01), private=True)
    assert found.message.startswith("a[0] is not as recorded (")
    assert not {*"876432"} & {*found.message}
