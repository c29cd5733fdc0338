"""Specs with `steps`."""

import json
import subprocess

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.errors import SpecError
from autotune.model.device import Device
from autotune.spec.parts import split
from autotune.spec.planner import Planner
from autotune.spec.read import make_spec
from autotune.spec.space import default_config, make_space
from tests.support import drivers
from tests.support.specs import cli, write_spec

SORT = """
kernel void start(global int *keys, global const int *x, global int *count) {
    keys[get_global_id(0)] = x[get_global_id(0)];
    atomic_inc(count);
}
kernel void swap(global int *keys, int run, int gap) {
    int id = get_global_id(0), i = id / gap * 2 * gap + id % gap;
    int a = keys[i], b = keys[i + gap];
    if ((a > b) == !(i & run) && !(BAD && gap == 4)) keys[i] = b, keys[i + gap] = a;
}
kernel void end(global int *y, global const int *keys, global const int *count, int n) {
    y[get_global_id(0)] = keys[get_global_id(0)] + (*count - n);
}"""
SPEC = yaml.safe_load("""
sizes: [{n: 256}]
params: {BAD: [0, 1], LOCAL_X: [2, 16]}
constraints: [n & (n - 1) == 0]
args:
  - {name: y, role: out, dtype: int32, shape: [n]}
  - {name: x, role: in, dtype: int32, shape: [n]}
  - {name: keys, role: scratch, dtype: int32, shape: [n]}
  - {name: count, role: scratch, dtype: int32, shape: [1], fill: 0}
  - {name: run, dtype: int32, value: 2 << stage}
  - {name: gap, dtype: int32, value: 1 << (stage - turn)}
  - {name: n, dtype: int32, value: n}
steps:
  - {kernel: start, args: [keys, x, count], global: [n]}
  - {kernel: swap, args: [keys, run, gap], global: [n / 2], repeat: {stage: log2(n), turn: stage + 1}}
  - {kernel: end, args: [y, keys, count, n], global: [n]}
""")
HOST = r"""
#define CL_TARGET_OPENCL_VERSION 120
#include "tuned.h"
#include <stdlib.h>
int main(int count, char **words) {
    cl_platform_id platform;
    cl_device_id device;
    autotune_launch l;
    cl_uint step = 0, i;
    clGetPlatformIDs(1, &platform, NULL);
    clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    while (!autotune_scale(device, atoll(words[count - 1]), step, &l) && step++ < l.steps) {
        printf("%s %zu %zu", l.kernel, l.global_size[0], l.local_size[0]);
        for (i = 0; i < l.arg_count; i++)
            printf(" %s:%zu:%g:%d", l.arg_name[i], l.arg_bytes[i], l.arg_value[i], l.arg_cleared[i]);
        puts("");
    }
    return 0;
}"""


def sorter(folder):
    single = dict.fromkeys(["kernel", "global", "pad"])
    return write_spec(folder, source=SORT, returns="np.sort(x)", **single | SPEC)


def test_a_sort_is_tuned_loaded_traced_and_reported(tmp_path, queue):
    (result,) = autotune.tune(spec := sorter(tmp_path), strategy="exhaustive")
    assert [*result.best.config] == ["BAD", "start_LOCAL_X", "swap_LOCAL_X", "end_LOCAL_X"]
    assert all((trial.status == "correct") != trial.config["BAD"] for trial in result.trials)
    assert all(len(t.shares) == 3 and t.shares[1] > t.shares[0] for t in result.trials if t.time_ms)
    assert len(result.trials) <= 3 + 2 * 3 + 3 and result.lend

    kernel, path = autotune.load(spec, queue), tmp_path / "trace.json"
    for n in (256, 1, 1024, 1024):
        x = np.random.default_rng(n).integers(-999, 999, n, "i4")
        assert (kernel(x=x) == np.sort(x)).all()
    with autotune.trace(path):
        kernel(x=x[:4])
    events = [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]
    assert [event["name"] for event in events] == ["start", "swap", "swap", "swap", "end"]
    assert [event["args"]["global_size"] for event in events] == [[4], [2], [2], [2], [4]]

    looked_up = json.loads(cli("lookup", spec, "--json").stdout)
    assert len(looked_up["steps"]) == 38 and looked_up["cleared"] == ["count"]
    assert looked_up["steps"][2]["values"] == {"run": 4, "gap": 2}
    cli("trace", spec, "--launches", 1, "-o", path)
    assert path.read_text().count('"name": "swap"') in (36, 72)
    cli("report", "-o", page := tmp_path / "report.html")
    assert "Time by step" in page.read_text()


@pytest.mark.skipif(not drivers.CAN_COMPILE, reason=drivers.MISSING)
def test_the_header_gives_the_launches_that_lookup_does(tmp_path, device):
    cli("db", "export", spec := sorter(tmp_path), "--format", "c", "-o", tmp_path / "tuned.h")
    (tmp_path / "host.c").write_text(HOST)
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", "-o", "host", "-lOpenCL", "-lm"
    subprocess.run(["cc", "host.c", *flags], cwd=tmp_path, check=True)
    for n in (1, 2, 64):
        tuned, lines = autotune.lookup(spec, device, {"n": n}), []
        for at, step in enumerate(tuned.steps):
            lines.append(f"{step.kernel} {step.global_size[0]} {(step.local_size or [0])[0]}")
            for slot in tuned.launch.args_of(step):
                nbytes, cleared = slot.nbytes * bool(slot.shape), slot.name == "count" and not at
                lines[-1] += f" {slot.name}:{nbytes}:{slot.value or 0}:{cleared:d}"
        assert subprocess.check_output([tmp_path / "host", str(n)], text=True).splitlines() == lines
    assert not subprocess.check_output([tmp_path / "host", "3"])


ARGS = [{"name": "y", "role": "out", "dtype": "float", "shape": ["n"]}]


def planner_of(steps, args=(), text="kernel", **keys):
    steps = [
        {"kernel": "k", "args": ["y"], "global": ["n"]} | s if "steps" not in s else s
        for s in steps
    ]
    data = {"sizes": [{"n": 96}], "args": [*ARGS, *args], "steps": steps} | keys
    return Planner(make_spec(data, "p", "p.yaml", None, text), Device())


def test_steps_take_turns_within_a_group_and_may_be_left_out():
    one = {"args": ["y"], "global": ["n"]}
    pair = [one | {"kernel": "even", "when": "i % 2 == 0"}, one | {"kernel": "any"}]
    planner = planner_of([{"repeat": {"i": 3}, "steps": pair}, {"when": "n > 99"}, {"repeat": 2}])
    plan = planner.plan(size := {"n": 96}, default_config(planner, size))
    assert [step.kernel for step in plan.steps] == ["even", "any", "any", "even", "any", "k", "k"]
    assert planner.locals == ("even_LOCAL_X", "any_LOCAL_X", "k_LOCAL_X", "k_2_LOCAL_X")
    space = make_space(planner, size)
    assert not space.rows[:, space.names.index("k_LOCAL_X")].any()


def test_a_step_that_is_left_out_keeps_a_local_size_that_a_constraint_asks_for():
    planner = planner_of([{}, {"when": "n > 99"}], constraints=["LOCAL_X >= 32"])
    space = make_space(planner, {"n": 96})
    assert min(space.config(row)["k_2_LOCAL_X"] for row in space.rows) == 32


@given(st.integers(1, 200), st.lists(st.integers(0, 4), min_size=1, max_size=3, unique=True))
def test_a_local_size_must_suit_every_round(n, counts):
    step = {"global": ["n * 3 ** (4 - i)"], "repeat": {"i": "COUNT"}}
    planner = planner_of([step, {"local": [1]}], params={"COUNT": counts})
    space = make_space(planner, {"n": n})
    found = {tuple(space.config(row).values()) for row in space.rows}
    for count in counts:
        for group in filter(None, space.values[1]):
            fits = all(n * 3 ** (4 - i) % group == 0 for i in range(count))
            broken = planner.broken_rule({"n": n}, {"COUNT": count, "k_LOCAL_X": group})
            assert ((count, group) in found) == fits == (not broken)


def test_a_local_size_is_shared_only_where_one_value_must_serve():
    tile = {"name": "tile", "role": "local", "dtype": "float", "shape": ["LOCAL_X"]}
    steps, keys = [{"args": ["y", "tile"]}] * 2, {"constraints": ["LOCAL_X >= 4"]}
    planner = planner_of(steps, [tile], **keys)
    config = {"k_LOCAL_X": 4, "k_2_LOCAL_X": 8}
    plan = planner.plan({"n": 96}, config)
    assert [plan.args_of(step)[1].nbytes for step in plan.steps] == [16, 32]
    assert planner.broken_rule({"n": 96}, config | {"k_2_LOCAL_X": 2})
    assert planner_of(steps, [tile], "float t[LOCAL_X];").locals == ("LOCAL_X",)
    assert planner_of(steps, [tile | {"role": "scratch"}]).locals == ("LOCAL_X",)


@pytest.mark.parametrize(
    ("keys", "stages"),
    [
        ({}, [(0,), (1,), (2,)]),
        ({"constraints": ["A <= B"]}, [(0, 1), (2,)]),
        ({"defines": {"C": "B + 1"}}, [(0,), (1, 2)]),
        ({"params": {"A": [1, 2], "B": [1, 2], "UNSEEN": [1, 2]}}, [(0, 1, 2)]),
        ({"params": {"A": [1, 2], "B": [1, 2], "FAST": ["", "-cl-mad-enable"]}}, [(0, 1, 2)]),
    ],
)
def test_steps_that_share_a_param_are_one_part(keys, stages):
    keys = {"params": {"A": [1, 2], "B": [1, 2]}} | keys
    planner = planner_of([{"kernel": name} for name in "abc"], text="A B C", **keys)
    default, macros = default_config(planner, {"n": 96}), {name: {name.upper()} for name in "abc"}
    assert [part.stages for part in split(planner, {"n": 96}, default, macros, 0)] == stages


@pytest.mark.parametrize(
    ("steps", "keys", "message"),
    [
        ([{"args": ["yy"]}], {}, r"steps\[0\].args: 'yy' is not among the args; did you mean 'y'"),
        ([{}], {"kernel": "k"}, "kernel: belongs in a step"),
        ([], {}, "steps: list at least one"),
        ([{"repeat": {"n": 2}}], {}, "'n' names something else too"),
        ([{"repeat": {"i": 2}}, {"global": ["i"]}], {}, "unknown name 'i'"),
        ([{"local": [1, 1]}], {}, r"steps\[0\].local: give 1 expression"),
        ([{"glbal": [1]}], {}, "did you mean 'global'"),
        ([{"args": []}], {}, r"\(y\): no step takes it"),
        ([{"repeat": {"i": 200, "j": 200}}], {}, "more than 20,000 turns"),
        ([{"repeat": "1e9"}], {}, "limit of 20,000 rounds"),
    ],
)
def test_a_slip_is_named(steps, keys, message):
    with pytest.raises(SpecError, match=message):
        planner = planner_of(steps, **keys)
        planner.plan({"n": 96}, default_config(planner, {"n": 96}))
