import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import autotune
from autotune.db import merge
from autotune.errors import CallError
from autotune.verify import recheck
from tests.support.specs import ARGS, checked_entry, cli, entry, run_json, sheet, write_spec

FAST, SAFE = {"BAD": 1, "LOCAL_X": 32}, {"BAD": 0, "LOCAL_X": 32}


def store(db, spec, device, n, config=FAST, **fields):
    return merge.save(
        db, sheet(checked_entry(spec, {"n": n}, config, **fields), device=device), None
    )


def test_the_order_of_matches(tmp_path, db, device):
    spec = write_spec(tmp_path, params={"BAD": [0, 1]}, constraints=["not BAD or n != 999"])

    def found(n):
        tuned = autotune.lookup(spec, device, {"n": n})
        return tuned.match, tuned.config["LOCAL_X"]

    store(db, spec, device._replace(device_name="Another GPU"), 1000)
    merge.save(db, sheet(entry({"n": 1000}, FAST, "an older source"), device=device), None)
    assert found(1000) == ("default", None)
    store(db, spec, device._replace(driver_version="older"), 1000, FAST | {"LOCAL_X": 2})
    assert found(1000) == found(1001) == ("driver", 2)
    store(db, spec, device, 100, lend=SAFE | {"LOCAL_X": 4})
    store(db, spec, device, 2000, lend=FAST | {"LOCAL_X": 8})
    store(db, spec, device, 1100, lend=None)
    assert [found(n) for n in (100, 120, 1000, 999)] == [
        ("exact", 32),
        ("size", 4),
        ("size", 8),
        ("size", 4),
    ]
    with pytest.raises(autotune.NotTunedError):
        autotune.lookup(spec, device, {"n": 120}, strict=True)
    assert run_json("lookup", spec, "--size", "n=100") == {
        "config": FAST,
        "options": ["-DBAD=1"],
        "global_size": [128],
        "local_size": [32],
        "match": "exact",
    }
    cli("lookup", spec, "--strict", status=1)


def test_another_driver_s_config_is_checked_once(tmp_path, db, device, monkeypatch):
    spec = write_spec(
        tmp_path, "if (BAD) y[((long)n << 26) + i] = 0; else if (i < n) y[i] = triple(x[i]);"
    )
    for n, config in ((100, FAST), (200, SAFE)):
        store(db, spec, device._replace(driver_version="older"), n, config, lend=None)
    for _ in range(2):
        assert [autotune.lookup(spec, device, {"n": n}).match for n in (100, 200)] == [
            "default",
            "driver",
        ]
        monkeypatch.setattr(recheck, "_verdicts", {})
        monkeypatch.setattr(recheck, "connect", None)


@pytest.mark.parametrize(
    "config", [{"BAD": "1 -I/etc"}, {"BAD": 7}, {"LOCAL_X": 64}, {"LOCAL_X": "32"}]
)
def test_only_the_spec_s_values_reach_a_compiler(tmp_path, db, device, config):
    store(db, spec := write_spec(tmp_path), device, 100, FAST | config)
    assert autotune.lookup(spec, device, {"n": 100}).match == "default"


def test_a_damaged_database_costs_one_warning(tmp_path, db, queue, device, caplog):
    store(db, spec := write_spec(tmp_path), device, 100).write_text("format: 99")
    kernel = autotune.load(spec, queue)
    for n in (100, 101):
        assert (kernel(x=np.ones(n, "f")) == 3).all() and kernel.match == "default"
    assert [
        "newer format" in record.message
        for record in caplog.records
        if record.levelname == "WARNING"
    ] == [True]


def test_a_borrowed_config_that_the_built_kernel_cannot_run_gives_way(tmp_path, db, queue, device):
    body = (
        "local volatile float room[BAD * N + 1]; if (n < 0) y[0] = room[-n]; "
        "if (i < n) y[i] = 3 * x[i];"
    )
    store(db, spec := write_spec(tmp_path, body, defines={"N": "n + 0"}), device, 100)
    kernel = autotune.load(spec, queue)
    for n, match in ((101, "size"), (device.local_mem_size, "default")):
        assert (kernel(x=np.ones(n, "f")) == 3).all() and kernel.match == match


def test_calls_are_checked(tmp_path, queue):
    kernel = autotune.load(write_spec(tmp_path), queue)
    x, y = (cla.to_device(queue, np.ones(64, "f")) for _ in range(2))
    kernel(x=x, y=y).wait()
    foreign = cla.empty(cl.CommandQueue(cl.Context([queue.device])), 64, "f")
    for arguments, message in (
        ({"y": y[:32]}, "shape"),
        ({"y": cla.empty(queue, 64, "d")}, "dtype float64"),
        ({"x": x.reshape(8, 8)}, "axes"),
        ({"x": x[::2], "y": y[:32]}, "contiguous"),
        ({"x": x[32:], "y": y[:32]}, "offset"),
        ({"y": foreign}, "another context"),
        ({"x": [1.0]}, "not list"),
        ({"n": 65}, "at n=65"),
        ({"z": y}, "unknown argument 'z'"),
    ):
        with pytest.raises(CallError, match=message):
            kernel(**{"x": x, "y": y} | arguments)
    with pytest.raises(CallError, match="'x' is missing"):
        kernel(y=y)


def test_numpy_arrays_scalars_and_sizes_from_expressions(tmp_path, queue):
    source = (
        "kernel void scale(global float *y, global float *x, int n, "
        "int a) { int i = get_global_id(0); if (i < n) y[i] = a * x[2 * i + 1]; }"
    )
    args = [
        ARGS[0],
        ARGS[1] | {"shape": ["2 * n + 1"]},
        ARGS[2],
        {"name": "a", "dtype": "int", "value": 3},
    ]
    kernel = autotune.load(write_spec(tmp_path, source=source, args=args), queue)
    x, y = np.arange(22, dtype="f")[::2], np.zeros(10, "f")
    kernel(x=x, y=y[::2], a=2)
    assert y[::2].tolist() == (2 * x[1::2]).tolist() and not y[1::2].any()
    assert kernel(x=cla.to_device(queue, x.copy())).get().tolist() == (3 * x[1::2]).tolist()
    with pytest.raises(CallError, match="no int32"):
        kernel(x=x, a=2.5)


def test_it_waits_for_events(tmp_path, queue):
    kernel = autotune.load(write_spec(tmp_path), queue)
    x, y = (cla.to_device(queue, np.ones(64, "f")) for _ in range(2))
    kernel(x=x, y=y).wait()
    gate = cl.UserEvent(queue.context)
    event = kernel(x=x, y=y, wait_for=[gate])
    cl.enqueue_copy(cl.CommandQueue(queue.context), x.data, np.full(64, 5, "f"))
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert y.events == [event] and (y.get() == 15).all()


def test_threads_share_a_kernel(tmp_path, queue):
    kernel = autotune.load(write_spec(tmp_path), queue)

    def work(number):
        x = cla.to_device(queue, np.full(64 << number % 2, number, "f"))
        return all((kernel(x=x).get() == 3 * number).all() for _ in range(100))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)


def test_a_lookup_imports_neither_optuna_nor_click(tmp_path, db, device):
    store(db, spec := write_spec(tmp_path), device._replace(driver_version="older"), 20011)
    code = (
        f"import autotune, sys; print(autotune.lookup({str(spec)!r}).match, {{'optuna', "
        f"'click'}} & {{*sys.modules}})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "driver set()\n"


@pytest.mark.parametrize("clock", ["device", "host"])
def test_a_trace_of_runtime_calls(tmp_path, queue, clock):
    kernel = autotune.load(
        write_spec(tmp_path), queue if clock == "device" else cl.CommandQueue(queue.context)
    )
    kernel(x=(x := np.ones(100_000, "f")))
    with autotune.trace(tmp_path / "trace.json"):
        for _ in range(3):
            kernel(x=x)
    spans = [
        event
        for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        if event["ph"] == "X"
    ]
    assert [
        (span["name"], span["args"]["config"]["BAD"], span["args"]["clock"]) for span in spans
    ] == [("scale", 0, clock)] * 3
    for span in spans:
        stamps = [span["args"][f"{name}_us"] for name in ("queued", "submitted", "start", "end")]
        assert stamps == sorted(stamps) and span["dur"] > 0


def test_a_size_that_is_compiled_in_is_lent_only_as_far_as_it_was_tried(tmp_path, db, device):
    store(db, spec := write_spec(tmp_path, defines={"N": "n"}), device, 100)
    assert [autotune.lookup(spec, device, {"n": n}).match for n in (1, 201, 202)] == [
        "size",
        "size",
        "default",
    ]
