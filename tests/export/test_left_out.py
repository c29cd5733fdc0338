"""What is known to be wrong stays out of a header."""

import shutil

import pytest

import autotune
from autotune.db import merge
from autotune.spec.read import read_spec
from tests.export.test_header import TYPED, in_c
from tests.support import drivers
from tests.support.specs import checked_entry, cli, entry, sheet, write_spec

pytestmark = pytest.mark.skipif(not drivers.CAN_COMPILE, reason=drivers.MISSING)


FAST, SAFE = {"BAD": 1, "LOCAL_X": 32}, {"BAD": 0, "LOCAL_X": 32}
FAST_IS_WRONG = "if (i < n) y[i] = triple(x[i]) + BAD;"


def builds(spec, device, *sizes):
    lines = in_c(spec, device, [(n, "float32") for n in (1, *sizes)])[1:]
    return [line.split("|")[:2][-1].split()[-1] for line in lines]


@pytest.mark.parametrize("finder", ["lookup", "verify", "run"])
def test_an_old_entry_that_was_found_wrong_is_left_out(tmp_path, db, other_driver, finder):
    device, on = other_driver, ("--device", other_driver.driver)
    spec = write_spec(tmp_path, FAST_IS_WRONG, **TYPED)
    old = [
        entry({"n": n}, FAST, read_spec(spec).version, date="2099-01-01T00:00:00Z")
        for n in (64, 999)
    ]
    merge.save(db, sheet(*old, device=device))
    assert builds(spec, device, 64, 999, 100) == ["-DBAD=1"] * 3
    if finder == "lookup":
        assert autotune.lookup(spec, device, {"n": 64}).match == "default"
    elif finder == "verify":
        cli("db", "verify", spec, *on, status=1)
    else:
        shutil.rmtree(db)
        autotune.tune(spec, {"n": 64}, device=device.driver)
    merge.save(db, sheet(*old, device=device))
    assert builds(spec, device, 64, 999, 100) == ["-DBAD=0"] * 3


@pytest.mark.parametrize("finder", ["lookup", "verify"])
def test_a_default_that_fails_a_corrected_reference_is_not_given(
    tmp_path, db, other_driver, finder
):
    device, on = other_driver, ("--device", other_driver.driver)
    spec = write_spec(tmp_path, **TYPED)
    merge.save(
        db,
        sheet(
            checked_entry(spec, {"n": 64}, FAST, baseline=SAFE, time_ms=1e3, interval=(0.1, 9.0)),
            device=device,
        ),
    )
    write_spec(tmp_path, returns="3 * x + 1", **TYPED)
    cli(
        *(["lookup", spec, "--size", "n=64"] if finder == "lookup" else ["db", "verify", spec]),
        *on,
        status=1,
    )
    assert builds(spec, device, 64) == ["none"]
    assert "autotune run scale.yaml" in (tmp_path / "tuned.h").read_text()
    write_spec(tmp_path, **TYPED)
    cli("db", "verify", spec, *on)
    assert builds(spec, device, 64, 1 << 20) == ["-DBAD=1", "-DBAD=0"]
