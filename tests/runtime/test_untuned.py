"""Devices and sizes that the database lacks."""

import numpy as np
import pytest

import autotune
from autotune.db import find, merge, store
from autotune.db.format import Rejection
from autotune.errors import CallError
from autotune.model.device import Device
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.verify import recheck
from autotune.verify.sizes import Sizes
from tests.support.specs import checked_entry, sheet, write_spec

# BAD 0 drags and 3 drags more. The rest are fast: 2 is wrong, 4 at odd sizes, and 5 at a few.
WAYS = """
    volatile float drag = i;
    for (int j = 0; j < 600 * (BAD == 3); j++) drag *= 0.5f;
    if (i < n) y[i] = triple(x[i]) + (BAD == 2 || (BAD == 4 && n % 2) || (BAD == 5 && n / 9 == 800));
"""


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path, WAYS, params={"BAD": [0, 1, 2, 3, 4, 5]})


def tuned_elsewhere(db, spec, *ways):
    for at, way in enumerate(ways):
        entry = checked_entry(spec, {"n": 8000}, {"BAD": way, "LOCAL_X": 32})
        merge.save(db, sheet(entry, device=Device(f"Example GPU {at}", driver_version="1")))


def call(kernel, n):
    x = np.arange(n, dtype="f")
    np.testing.assert_array_equal(kernel(x=x), 3 * x)
    return kernel.match, kernel.config["BAD"]


def test_the_fastest_right_winner_of_other_devices_is_borrowed(spec, db, queue, monkeypatch):
    tuned_elsewhere(db, spec, 2, 3, 1)
    kernel = autotune.load(spec, queue)
    assert [call(kernel, n) for n in (8000, 9000, 9001)] == [("device", 1)] * 3
    monkeypatch.setattr(recheck, "_verdicts", {})
    monkeypatch.setattr(recheck, "_workers", None)  # the verdicts are kept
    assert [call(autotune.load(spec, queue), n) for n in (8000, 9002)] == [("device", 1)] * 2
    with pytest.raises(autotune.NotTunedError):
        call(autotune.load(spec, queue, strict=True), 8000)


def test_a_slower_winner_is_not_borrowed_and_the_default_is_told_once(spec, db, queue, caplog):
    tuned_elsewhere(db, spec, 3)
    kernel = autotune.load(spec, queue)
    assert [call(kernel, n) for n in (7000, 7001)] == [("default", 0)] * 2
    (told,) = caplog.messages
    assert f"autotune run {spec} --size n=7000 --device" in told


def test_a_borrowed_config_is_probed_here_before_it_meets_a_second_size(spec, db, queue):
    tuned_elsewhere(db, spec, 4)
    spec.with_suffix(".py").unlink()  # the default stands in for a reference that was not shipped
    kernel = autotune.load(spec, queue)
    assert [call(kernel, n) for n in (7000, 7001)] == [("device", 4), ("default", 0)]


@pytest.mark.parametrize(
    ("place", "local"),
    [({"device_name": "Another"}, 32), ({"driver_version": "older"}, 32), ({}, 16)],
    ids=["device", "driver", "local size"],
)
def test_code_that_was_wrong_at_one_size_is_checked_at_each(spec, db, device, queue, place, local):
    entry = checked_entry(spec, {"n": 8000}, {"BAD": 5, "LOCAL_X": 32})
    failed = {"n": 7200}, entry.source, {"BAD": 5, "LOCAL_X": local}, "correctness", entry.date
    stored = sheet(entry, device=device._replace(**place))
    merge.save(db, stored._replace(rejected=(Rejection(*failed, entry.checked, ""),)))
    kernel = autotune.load(spec, queue)
    assert [call(kernel, n)[1] for n in (7000, 7201)] == [5, 0]


def test_the_most_similar_hardware_comes_first(spec, db):
    qualcomm = {"device_version": "OpenCL 3.0", "driver_version": "Compiler E031.42"}
    for at, name in enumerate(("Adreno(TM) 530", "Mali-G57", "Adreno(TM) 730", "Adreno(TM) 650")):
        entry = checked_entry(spec, {"n": 8}, {"BAD": at, "LOCAL_X": 32})
        merge.save(db, sheet(entry, device=Device(name, compute_units=4, **qualcomm)))
    planner = Planner(read_spec(spec), Device("Adreno(TM) 740", compute_units=6, **qualcomm))
    assert [each[0].config["BAD"] for each in find.siblings(planner, [db])] == [2, 3, 0]


@pytest.mark.parametrize("size", [(4096, 4096, 4096), (1, 70001, 3002), (1001, 130, 999)])
def test_a_reduced_size_keeps_its_remainders(size):
    planner, size = Planner(read_spec("gemm"), Device()), dict(zip("mnk", size, strict=True))
    config = next(planner.defaults()) | {"VW": 4}
    smaller = Sizes(planner, size, config).reduced(lambda s: s["m"] * s["n"] * s["k"] < 1 << 24)
    assert smaller["m"] * smaller["n"] * smaller["k"] < 1 << 24
    assert all(smaller[name] and smaller[name] % 64 == size[name] % 64 for name in size)


def test_a_new_size_is_tuned_at_its_first_call(tmp_path, db, queue):
    kernel = autotune.load(write_spec(tmp_path), queue, tune={"trials": 4}, strict=True)
    with pytest.raises(CallError):
        kernel(x=np.ones(5000, "d"))
    assert not db.exists()
    assert call(kernel, 5000) == call(kernel, 5000) == ("exact", 1)
    assert [entry.size for each in store.read_all(db) for entry in each.entries] == [{"n": 5000}]
    with pytest.raises(CallError, match="did you mean 'trials'"):
        autotune.load("vecadd", queue, tune={"trails": 4})
