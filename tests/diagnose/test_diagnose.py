import json

from tests.support.faults import FAULTS
from tests.support.specs import cli, run_json, write_quick_spec


def test_bench_doctor_and_trace_of_a_tuned_kernel(tmp_path):
    spec = write_quick_spec(tmp_path, flops="n")
    cli("run", spec)
    assert "of the peak" in cli("bench", spec).stdout
    assert "wall time" in cli("doctor", spec).stdout
    cli("trace", spec, "--launches", 2, cwd=tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    launches = [event for event in events if event["ph"] == "X"]
    assert [launch["args"]["config"]["BAD"] for launch in launches] == [1, 1, 0, 0]


def test_a_wrong_config_is_shown_with_its_failure(tmp_path):
    spec = write_quick_spec(tmp_path, FAULTS["one NaN"][0], params={"BAD": [1]})
    for command in ("bench", "doctor"):
        assert "correctness: y[11] is nan" in cli(command, spec, status=1).stdout


def test_doctor_measures_the_device():
    facts = run_json("doctor")
    names = "bandwidth_gbs", "gflops", "launch_us", "build_ms", "slowdown"
    assert all(facts[name] > 0 for name in names)


def test_an_error_is_explained_by_number_or_name():
    for code in ("-54", "54", "invalid_work_group_size"):
        assert "kernel's own limit" in cli("doctor", "--explain", code).stdout
    assert "did you mean" in cli("doctor", "--explain", "INVALID_KERNEL_ARG", status=2).stderr
