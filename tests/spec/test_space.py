import itertools
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from autotune.errors import SpecError
from autotune.model.device import Device
from autotune.spec import listing
from autotune.spec.planner import Planner
from autotune.spec.read import make_spec
from autotune.spec.space import default_config, make_space
from tests.support.specs import ARGS

MALI = Device(max_work_group_size=384, max_work_item_sizes=(256, 256, 256))


def planner_of(source="kernel", **keys):
    data = {"kernel": "k", "global": ["n"], "args": ARGS, "sizes": [{"n": 1}]} | keys
    return Planner(make_spec(data, "k", "k", None, source), MALI)


def configs(planner, n):
    space = make_space(planner, {"n": n})
    return [space.config(row) for row in space.rows]


@given(n=st.integers(1, 3000), pad=st.booleans(), cap=st.integers(1, 40))
def test_the_space_is_exactly_the_valid_configs(n, pad, cap):
    keys = {
        "params": {"A": [1, 2, 3], "B": [1, 5], "LOCAL_Y": [1, 2, 200, 300]},
        "global": ["n / A", 600],
    }
    planner = planner_of(**keys, pad=pad, constraints=[f"A * B <= {cap}"])
    space = make_space(planner, {"n": n})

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
        config["LOCAL_X"] for config in configs(planner_of(pad=True), 10**6)
    }
    assert {config["LOCAL_X"] for config in configs(planner_of(), 7 * 13)} == {None, 1, 7, 13, 91}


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
    planner = planner_of(source, **keys)
    config = default_config(planner, {"n": 768})
    assert (config["LOCAL_X"], planner.plan({"n": 768}, config).options) == (baseline, options)


def test_local_memory_limits_the_space():
    scratch = {"name": "t", "role": "local", "dtype": "float4", "shape": ["LOCAL_X * 32"]}
    assert (
        max(c["LOCAL_X"] for c in configs(planner_of(args=[*ARGS, scratch], pad=True), 999)) == 64
    )


def test_a_vast_space_is_sampled():
    params = {f"P{index}": list(range(10)) for index in range(12)}
    planner = planner_of(params=params, constraints=["P0 + P5 + P11 == 4"], local=[1])
    space = make_space(planner, {"n": 8})
    assert len(space.rows) > 10_000 and (space.rows[:, [0, 5, 11]].sum(axis=1) == 4).all()
    other = space.rows[:2].copy()
    other[0, 1], other[1, 0] = 9, 9
    assert space.allows(other).tolist() == [True, False]


def numbered(count, values):
    return {f"P{index}": list(values) for index in range(count)}


def over(count, operator):
    return operator.join(f"P{index}" for index in range(count))


@pytest.mark.parametrize(
    ("params", "constraint", "count"),
    [
        (numbered(11, range(16)), over(11, " < "), math.comb(16, 11)),
        (numbered(3, range(1, 3001)), "P0 * P1 * P2 == 2048", math.comb(13, 2)),
        (numbered(20, range(16)), over(20, " + ") + " == 4", math.comb(23, 4)),
        (numbered(12, range(1, 17)), over(12, " * ") + " == 11 * 13 * 7", 12 * 11 * 10),
        (numbered(10, range(16)), " and ".join(f"P{i} == P{i + 1}" for i in range(9)), 16),
        (numbered(12, range(16)), f"({over(12, ' == ')}) or max({over(12, ', ')}) < 2", 2**12 + 14),
        (numbered(8, range(32)), " + ".join(f"P{i} * 32**{i}" for i in range(8)) + " == 9**12", 1),
    ],
)
def test_a_sparse_space_is_listed_whole(params, constraint, count):
    space = make_space(planner_of(params=params, constraints=[constraint], local=[1]), {"n": 8})
    assert space.allows is None and len({row.tobytes() for row in space.rows}) == count


def test_a_vast_sparse_space_is_sampled_evenly():
    planner = planner_of(
        params=numbered(24, range(16)), constraints=[over(24, "+") + "==12"], local=[1]
    )
    rows = make_space(planner, {"n": 8}).rows
    assert (rows.sum(axis=1) == 12).all() and np.allclose(rows.mean(axis=0), 0.5, atol=0.02)


def test_only_a_space_that_is_empty_is_called_so(monkeypatch):
    rule = f"({over(12, ' + ')}) * 2 == 91"
    planner = planner_of(params=numbered(12, range(16)), constraints=[rule], local=[1])
    with pytest.raises(SpecError, match="no config is left"):
        make_space(planner, {"n": 8})
    monkeypatch.setattr(listing, "_WIDTHS", (16,))
    with pytest.raises(SpecError, match="too large to list"):
        make_space(planner, {"n": 8})


def combined(parts, *operators):
    return st.builds("({} {} {})".format, parts, st.sampled_from(operators), parts)


NUMBERS = st.recursive(
    st.sampled_from(["A", "B", "C", "-A", "LOCAL_X", "n", "2", "(W == 'a')"]),
    lambda parts: (
        combined(parts, "+", "-", "*", "//", "%", "**", "and", "or")
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max", "cdiv"]), parts, parts)
        | st.builds("({} if {} else {})".format, parts, parts, parts)
    ),
    max_leaves=4,
)
RULES = st.recursive(
    combined(NUMBERS, "<", "<=", ">", ">=", "==", "!=", "< B <=")
    | NUMBERS.map("{} in [1, 2]".format),
    lambda parts: combined(parts, "and", "or", "and not"),
    max_leaves=3,
)


@given(rule=RULES)
@example(rule="(A or B) * C == 6")
def test_the_diagram_finds_what_testing_every_row_does(rule):
    params = {"A": [-2, 0, 1, 3], "B": [1, 2, 4], "C": [0.5, 2], "W": ["a", "b"]}
    planner = planner_of(params=params, constraints=[rule])

    def found():
        try:
            return sorted(map(str, configs(planner, 4)))
        except SpecError:
            return []

    with mock.patch("autotune.spec.listing.list_all", return_value=None):
        explored = found()
    assert explored == found()
