import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import autotune
from autotune.db import merge
from autotune.errors import CallError, SpecError
from autotune.spec.read import read_spec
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

    merge.save(db, sheet(entry({"n": 1000}, FAST, "an older source"), device=device), None)
    assert found(1000) == ("default", None)
    store(db, spec, device._replace(device_name="Another GPU"), 1000)
    assert found(1000) == ("device", 32)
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
    damage, fallback = caplog.messages
    assert "newer format" in damage and "runs its default config" in fallback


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


def with_a_scalar(folder, factor, takes="x, a", returns="a * x"):
    source = f"""kernel void scale(global float *y, global float *x, int n, float a) {{
        int i = get_global_id(0); if (i < n) y[i] = ({factor}) * x[i]; }}"""
    args = [*ARGS, {"name": "a", "dtype": "float32", "value": 2.0}]
    return write_spec(folder, source=source, args=args, takes=takes, returns=returns)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("n", [64, 20000])
def test_a_value_that_nothing_vouches_for_is_checked(tmp_path, db, queue, device, strict, n):
    store(db, spec := with_a_scalar(tmp_path, "fabs(a)"), device, n if strict else 64, lend=None)
    kernel, x = autotune.load(spec, queue, strict=strict), np.ones(n, "f")
    assert (kernel(x=x, a=3.0) == 3).all()
    with pytest.raises(autotune.NotTunedError, match=r"with a=-3\.0.*mend the kernel"):
        kernel(x=x, a=-3.0)
    assert (kernel(x=x) == 2).all()


def test_values_that_keep_changing_share_workers(tmp_path, db, queue, device, monkeypatch, caplog):
    store(db, spec := with_a_scalar(tmp_path, "BAD ? fabs(a) : a"), device, 64, lend=None)
    kernel, x, connections = autotune.load(spec, queue), np.ones(64, "f"), []
    connect = recheck.connect
    monkeypatch.setattr(recheck, "connect", lambda d: connections.append(d) or connect(d))
    monkeypatch.setattr(recheck, "_verdicts", {})
    monkeypatch.setattr(recheck, "_MAX_VERDICTS", 4)
    for a in range(-10, 10):
        assert (kernel(x=x, a=a) == a).all() and kernel.match == ("default" if a < 0 else "exact")
    assert len(connections) == 2 and len([*(tmp_path / "cache/verdicts").iterdir()]) == 4
    assert "set the 'range' of a" in caplog.text
    monkeypatch.setattr(recheck, "recheck", None)
    assert (kernel(x=x, a=-5) == -5).all()


def test_a_scalar_that_the_reference_lacks_runs_the_default(
    tmp_path, db, queue, device, monkeypatch
):
    store(db, spec := with_a_scalar(tmp_path, "BAD ? 2 : a", "x", "2 * x"), device, 64)
    kernel, x = autotune.load(spec, queue), np.ones(64, "f")
    with pytest.raises(autotune.NotTunedError, match="have the reference take 'a'"):
        autotune.load(spec, queue, strict=True)(x=x, a=3.0)
    for a in 3, 4:
        assert (kernel(x=x, a=a) == a).all() and kernel.match == "default"
        monkeypatch.setattr(recheck, "recheck", None)


@pytest.mark.parametrize(("n", "match"), [(64, "exact"), (65, "size")])
def test_a_hanging_reference_costs_a_warning(tmp_path, db, device, monkeypatch, caplog, n, match):
    monkeypatch.setattr(recheck, "_HASTE_S", 0.2)
    spec = write_spec(tmp_path, python="import time", returns="time.sleep(9999)")
    merge.save(db, sheet(entry({"n": 64}, FAST, read_spec(spec).version), device=device))
    assert autotune.lookup(spec, device, {"n": n}).match == match
    assert "had not returned" in caplog.text


def test_the_advice_can_be_followed(tmp_path, device):
    spec, elsewhere = write_spec(tmp_path), tmp_path / "another db"
    with pytest.raises(autotune.NotTunedError) as caught:
        autotune.lookup(spec, device, {"n": 99}, db=elsewhere, strict=True)
    cli(*shlex.split(str(caught.value).partition("run: autotune")[2]), "--trials", 1)
    assert autotune.lookup(spec, device, {"n": 99}, db=elsewhere, strict=True).match == "exact"


def test_the_advice_names_no_file_or_size_that_cannot_be_run(tmp_path, db, device):
    source = "kernel void k(global float *y) { y[get_global_id(0)] = 1; }"
    inline = autotune.from_source(
        source, args=[np.ones(8, "f")], reference=lambda: np.ones(8), global_size=8
    )
    with pytest.raises(autotune.NotTunedError, match=r"autotune\.tune"):
        autotune.lookup(inline, device, strict=True)
    store(db, spec := write_spec(tmp_path), device, 64)
    write_spec(tmp_path, returns="4 * x")
    for n, advised in (64, True), (2**31 - 1, False):
        with pytest.raises(autotune.NotTunedError) as caught:
            autotune.lookup(spec, device, {"n": n})
        assert ("--size" in str(caught.value).partition("run: ")[2]) == advised
    with pytest.raises(SpecError, match="n=0 breaks the need for the array 'a' to have elements"):
        autotune.lookup("vecadd", device, {"n": 0})
