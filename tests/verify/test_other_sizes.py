"""What is lent to other sizes, and what the runtime refuses."""

import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.db import merge, store
from autotune.db.format import Coverage
from autotune.model.failure import Failure, Status
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.verify.problem import Problem
from autotune.verify.sizes import Sizes
from tests.support import drivers
from tests.support.specs import ARGS, checked_entry, cli, sheet, write_spec

Y, X, N = ARGS
FAST = {"BAD": 1, "LOCAL_X": 32}


def tune(tmp_path, body, **keys):
    keys = {"params": {"BAD": [0, 1]}, "local": [32], "sizes": [{"n": 20480}]} | keys
    spec = write_spec(tmp_path, body, **keys)
    return spec, autotune.tune(spec)[0]


@pytest.mark.parametrize(
    "wrong",
    [
        "n % 4 == 2",
        "n % 32 == 21",
        "n % 128 == 77",
        "i > 65535",
        "n > 512 && n % 16 == 4",
        "n > 512 && n % 256 == 255",
        "n > 999 && i >= (n & ~3) && x[i] == 0",
        "i >= (n & ~3) && y[i] > 1e30f",
    ],
)
def test_a_config_that_fails_somewhere_wins_but_is_not_lent(tmp_path, wrong):
    _, result = tune(tmp_path, f"if (i < n) y[i] = triple(x[i]) + (BAD && {wrong});")
    assert (result.best.config, result.lend) == ({"BAD": 1}, {"BAD": 0})
    assert result.notes[0].startswith("not lent: BAD=1 fails at n=")


def test_a_winner_with_null_lends_its_params_with_a_real_local_size(tmp_path, db, device):
    spec = write_spec(tmp_path)
    merge.save(
        db, sheet(checked_entry(spec, {"n": 20011}, FAST | {"LOCAL_X": None}), device=device)
    )
    (result,) = autotune.tune(spec, trials=2)
    assert (result.best.config, result.lend) == (FAST | {"LOCAL_X": None}, FAST)


def test_every_corner_of_a_small_tile_is_probed(tmp_path, device):
    grid = {"shape": ["m", "n"]}
    keys = {"args": [Y | grid, X | grid, N], "global": ["n", "m"], "local": [16, 8]}
    spec = read_spec(write_spec(tmp_path, sizes=[{"m": 128, "n": 128}], params={}, **keys))
    sizes = Sizes(Planner(spec, device), spec.sizes[0], {})
    corners = {(s["m"] % 8, s["n"] % 16) for s in sizes.corners(sizes.ragged(), ["m", "n"])}
    assert len(corners) == 128


@pytest.mark.parametrize(("limit", "found"), [(5000, ("default", 0)), (20_000, ("size", 1))])
def test_beyond_what_was_probed_a_config_is_checked(tmp_path, db, device, limit, found):
    spec = write_spec(tmp_path, f"if (i < n) y[i] = 3 * x[i] + (BAD && i > {limit});")
    stored = checked_entry(spec, {"n": 100}, FAST, probed=Coverage({"n": (0, 999)}, (9999, 9999)))
    merge.save(db, sheet(stored, device=device))
    tuned = autotune.lookup(spec, device, {"n": 10_000})
    assert (tuned.match, tuned.config["BAD"]) == found


def header_result(tmp_path, spec, device, n):
    if not drivers.CAN_COMPILE:
        pytest.skip(drivers.MISSING)
    cli("db", "export", spec, "--format", "c", "-o", tmp_path / "tuned.h")
    (tmp_path / "ask.c").write_text(f"""#define CL_TARGET_OPENCL_VERSION 120
    #include "tuned.h"
    int main(void) {{
        cl_platform_id platforms[9]; cl_device_id device; cl_uint count, i; char text[99];
        autotune_launch launch;
        clGetPlatformIDs(9, platforms, &count);
        for (i = 0; i < count; i++)
            if (!clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &device, NULL) &&
                !clGetDeviceInfo(device, CL_DRIVER_VERSION, 99, text, NULL) &&
                !strcmp(text, "{device.driver_version}"))
                puts(autotune_scale(device, {n}, &launch) ? launch.error : launch.match);
    }}""")
    subprocess.run(["cc", "ask.c", "-o", "ask", "-lOpenCL", "-lm"], cwd=tmp_path, check=True)
    return subprocess.check_output([tmp_path / "ask"], text=True).strip()


def test_a_default_that_fails_is_never_served(tmp_path, queue, other_driver):
    body = "if (i < n) y[i] = triple(x[i]) + (BAD && n % 4) + !BAD * (n > 9);"
    spec, result = tune(tmp_path, body, constraints=["not BAD or n % 4 == 0"])
    assert result.lend == {"BAD": 1}
    kernel = autotune.load(spec, queue)
    assert (kernel(x=np.ones(5000, "f")) == 3).all() and (kernel(x=np.ones(7, "f")) == 3).all()
    with pytest.raises(autotune.NotTunedError, match=r"autotune run .* --size n=5001"):
        kernel(x=np.ones(5001, "f"))
    # Nor on a device that was never tuned.
    assert "autotune run scale" in header_result(tmp_path, spec, other_driver, 5001)


def test_the_header_lends_only_within_what_was_probed(tmp_path, db, other_driver):
    spec = write_spec(tmp_path)
    stored = checked_entry(spec, {"n": 100}, FAST, probed=Coverage({"n": (0, 999)}, (3600, 9999)))
    merge.save(db, sheet(stored, device=other_driver))
    found = [header_result(tmp_path, spec, other_driver, n) for n in (100, 900, 901)]
    assert found == ["exact", "size", "default"]


def test_a_default_with_a_bad_tail_is_checked_at_each_size(tmp_path, queue):
    spec, result = tune(tmp_path, "if (i < (n & ~3)) y[i] = triple(x[i]);")
    assert result.lend is None and "default config fails at" in result.notes[0]
    kernel = autotune.load(spec, queue)
    assert (kernel(x=np.ones(8, "f")) == 3).all()
    with pytest.raises(autotune.NotTunedError):
        kernel(x=np.ones(7, "f"))


def test_a_timeout_is_not_remembered_as_wrong(tmp_path, db, device, monkeypatch):
    merge.save(
        db,
        sheet(
            checked_entry(spec := write_spec(tmp_path), {"n": 100}, FAST),
            device=device._replace(driver_version="older"),
        ),
    )

    def stall(*_, **__):
        raise Failure(Status.TIMEOUT, "the launch took longer than 1 s")

    with monkeypatch.context() as patch:
        patch.setattr(Problem, "check", stall)
        assert autotune.lookup(spec, device, {"n": 100}).match == "default"
    assert autotune.lookup(spec, device, {"n": 100}).match == "driver"


def test_the_probes_of_a_cube_stay_small(tmp_path, db):
    cube = {"shape": ["n", "n", "n"]}
    body = "int j = get_global_id(1) + n * get_global_id(2); if (i < n) y[j * n + i] = 3 * x[j * n + i];"
    keys = {"args": [Y | cube, X | cube, N], "global": ["n", "n", "n"], "sizes": [{"n": 32}]}
    _, result = tune(tmp_path, body, **keys | {"local": [8, 1, 1], "params": {"BAD": [1]}})
    (stored,) = store.read_all(db)[0].entries
    assert result.lend == {"BAD": 1} and 40 < stored.probed.reach["n"][1] < 330


@given(st.sampled_from([1, 2, 3, 8, 48, 200]), st.sampled_from([1, 8, 96]))
def test_every_remainder_of_a_work_item_s_share_is_probed(tmp_path_factory, device, width, group):
    folder = tmp_path_factory.mktemp("spec")
    spec = read_spec(write_spec(folder, **{"global": [f"n / {width}"], "local": [group]}))
    sizes = Sizes(Planner(spec, device), spec.sizes[0], {"BAD": 0, "LOCAL_X": 32})
    probes = [size["n"] for size in sizes.remainders("n", sizes.ragged(), ["n"])]
    assert {n % width for n in probes if n > width} == set(range(width))
    assert max(probes) > width * group
