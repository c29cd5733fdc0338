import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.opencl.device import Device
from autotune.spec.plan import Planner
from autotune.spec.read import make_spec
from autotune.spec.space import make_space
from tests.support.specs import ARGS

MALI = Device(max_work_group_size=384, max_work_item_sizes=(256, 256, 256))


def planner(source="kernel", **keys):
    data = {"kernel": "k", "global": ["n"], "args": ARGS, "sizes": [{"n": 1}]} | keys
    return Planner(make_spec(data, "k", "k", None, source, required=()), MALI)


def configs(plan, n):
    space = make_space(plan, {"n": n})
    return [space.config(row) for row in space.rows]


@given(n=st.integers(1, 3000), pad=st.booleans(), cap=st.integers(1, 40))
def test_the_space_is_exactly_the_valid_configs(n, pad, cap):
    keys = {
        "params": {"A": [1, 2, 3], "B": [1, 5], "LOCAL_Y": [1, 2, 200, 300]},
        "global": ["n / A", 600],
    }
    plan = planner(**keys, pad=pad, constraints=[f"A * B <= {cap}"])
    space = make_space(plan, {"n": n})

    def valid(a, b, x, y):
        if x is None or y is None:
            return x is y and a * b <= cap
        divides = math.ceil(n / a) % x == 0 and 600 % y == 0
        return a * b <= cap and x * y <= 384 and max(x, y) <= 256 and (pad or divides)

    found = [tuple(space.config(row).values()) for row in space.rows]
    assert len(found) == len(set(found))
    assert set(found) == {values for values in itertools.product(*space.values) if valid(*values)}


def test_odd_local_sizes_and_null_are_candidates():
    assert {None, 24, 96, 256} <= {
        config["LOCAL_X"] for config in configs(planner(pad=True), 10**6)
    }
    assert {config["LOCAL_X"] for config in configs(planner(), 7 * 13)} == {None, 1, 7, 13, 91}


@pytest.mark.parametrize(
    ("source", "keys", "baseline", "options"),
    [
        ("kernel // LOCAL_X", {}, None, ()),
        ("kernel LOCAL_X", {}, 64, ("-DLOCAL_X=64",)),
        ("kernel LOCAL_X", {"params": {"LOCAL_X": [7, 16, 32]}}, 16, ("-DLOCAL_X=16",)),
        ("kernel", {"constraints": ["LOCAL_X % 192 == 0"]}, 192, ()),
    ],
)
def test_the_baseline_s_local_size(source, keys, baseline, options):
    plan = planner(source, **keys)
    config = plan.default({"n": 768})
    assert (config["LOCAL_X"], plan.launch({"n": 768}, config).options) == (baseline, options)


def test_local_memory_limits_the_space():
    scratch = {"name": "t", "role": "local", "dtype": "float4", "shape": ["LOCAL_X * 32"]}
    assert max(c["LOCAL_X"] for c in configs(planner(args=[*ARGS, scratch], pad=True), 999)) == 64


def test_a_vast_space_is_sampled():
    params = {f"P{index}": list(range(10)) for index in range(12)}
    plan = planner(params=params, constraints=["P0 + P5 + P11 == 4"], local=[1])
    space = make_space(plan, {"n": 8})
    assert len(space.rows) > 10_000 and (space.rows[:, [0, 5, 11]].sum(axis=1) == 4).all()
    other = space.rows[:2].copy()
    other[0, 1], other[1, 0] = 9, 9
    assert space.allows(other).tolist() == [True, False]
