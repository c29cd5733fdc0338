import math
from random import Random

import numpy as np
import pytest

import autotune
from autotune import paths
from autotune.db import merge, store
from autotune.db.format import Coverage
from autotune.errors import DatabaseError, SpecError
from autotune.model.device import Device
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.tuning.ranges.rule import fit_rule, most_useful
from autotune.tuning.ranges.spread import Spread
from tests.support.specs import checked_entry, cli, run_json, sheet, write_spec

GPU = Device(compute_units=40)
# Each WAY drags on one side of 3000. WAY 2 never does, but is wrong where no probe looks.
TWO_WAYS = """
    volatile float drag = i;
    int rounds = WAY == 2 ? 0 : (WAY == 0) == (n > 3000) ? 40 + 200000 / n : 0;
    for (int j = 0; j < rounds; j++) drag *= 0.5f;
    if (i < n) y[i] = 3 * x[i] + (WAY == 2 && 91000 < n && n < 99000);
"""


def test_a_range_is_served_by_the_right_config_that_is_fastest_there(tmp_path, db, device):
    params = {"BAD": [1], "WAY": [0, 1, 2], "LOCAL_X": [32]}
    spec = write_spec(tmp_path, TWO_WAYS, params=params, sizes=[{"n": "100..100000"}])
    stale = checked_entry(spec, {"n": 200}, {"BAD": 1, "WAY": 1, "LOCAL_X": 32})
    merge.save(db, sheet(stale._replace(range={"n": (150, 900)}, cost="0"), device=device))
    (result,) = run_json("run", spec)["results"]
    assert result["range"]["size"] == {"n": "100..100000"}
    assert {choice["config"]["WAY"] for choice in result["range"]["choices"]} == {0, 1}
    for n, way in (100, 0), (333, 0), (1001, 0), (20001, 1), (99999, 1), (100000, 1):
        tuned = autotune.lookup(spec, device, {"n": n})
        assert (tuned.match, tuned.config["WAY"]) == ("size", way), n
    assert any("WAY=2" in note and " fails at n=9" in note for note in result["notes"])
    assert not (tmp_path / "cache" / "verdicts").exists(), "no size of it needs a check"
    (stored,) = store.read_all(db)
    assert {entry.range.get("n") for entry in stored.entries} == {None, (100, 100000)}
    assert "for n=100..100000" in cli("db", "list").stdout


@pytest.mark.parametrize(
    ("given", "typed"),
    [
        ({"m": "1..4096"}, {"m": "1..4096"}),
        ({"m": " 1 .. 2**12 ", "k": "1e3..1e4"}, {"m": "1..4096", "k": "1000..10000"}),
        ({"n": range(8, 65), "T": "float16"}, {"n": "8..64", "T": "float16"}),
        ({"n": "64..64"}, {"n": 64}),
    ],
)
def test_ways_to_write_a_range(given, typed):
    (span,) = read_spec("gemm").ranges_from([given, given])
    assert span.typed == {"m": 1024, "n": 1024, "k": 1024} | typed


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"m": "9..1"}, "swap the ends"),
        ({"m": "1.."}, "give both ends"),
        ({"m": "1...9"}, "give both ends"),
        ({"m": "1..4..9"}, "give both ends"),
        ({"m": "1..2.5"}, "whole number"),
        ({"T": "float32..float16"}, "has no range"),
    ],
)
def test_a_bad_range_is_named(given, why):
    with pytest.raises(SpecError, match=why):
        read_spec("gemm").ranges_from([given])


def test_names_left_out_keep_the_spec_s_range(tmp_path):
    spec = read_spec(write_spec(tmp_path, sizes=[{"n": "1..99", "k": "1..3"}]))
    assert [span.typed for span in spec.ranges_from([{"k": 5}])] == [{"n": "1..99", "k": 5}]


def test_only_tuning_takes_a_range(device):
    with pytest.raises(SpecError, match="only tuning takes a range"):
        autotune.lookup("gemm", device, {"m": "1..9"})


@pytest.mark.parametrize("seed", range(4))
def test_the_sizes_of_a_range_are_valid_and_reach_its_ends(tmp_path, seed):
    rng = Random(seed)
    rule = rng.choice(["n % 48 == 0", "n % 2 == 1", "n % 64 == 0 and m % 8 == 0", "m <= n"])
    ends = {"n": (rng.randint(0, 90), rng.randint(3000, 90000)), "m": (1, rng.randint(99, 999))}
    size = {name: f"{low}..{high}" for name, (low, high) in ends.items()}
    spec = read_spec(write_spec(tmp_path, sizes=[size], constraints=[rule]))
    spread = Spread(Planner(spec, GPU), spec.ranges[0])
    sizes = [spread.middle(), *spread.corners(), *spread.scattered(40, seed)]
    assert len({(size["n"], size["m"]) for size in sizes}) >= 40
    for size in sizes:
        assert eval(rule, {}, size) and all(a <= size[n] <= b for n, (a, b) in ends.items())
    assert max(size["n"] for size in sizes) > ends["n"][1] - 64


@pytest.mark.parametrize("name", paths.bundled_specs())
def test_every_bundled_kernel_takes_a_range(name):
    spec = read_spec(name)
    (span,) = spec.ranges_from([{n: f"1..{spec.sizes[0][n]}" for n in spec.size_names}])
    for part in Spread(planner := Planner(spec, GPU), span).parts():
        size = Spread(planner, part).middle()
        assert not planner.broken_rule(size, {}) and size != part.low


def test_each_value_of_a_compiled_number_is_a_range_of_its_own():
    spec = read_spec("conv3d")
    (span,) = spec.ranges_from([{"depth": "8..64", "k": "2..7"}])
    parts = Spread(Planner(spec, GPU), span).parts()
    assert [(part.high["k"], part.ends) for part in parts] == [
        (k, {"depth": (8, 64)}) for k in (3, 5, 7)
    ]


def test_the_rule_holds_at_sizes_that_it_was_not_fitted_to():
    spec, rng = read_spec("gemm"), np.random.default_rng(0)
    planner = Planner(spec, GPU)
    (span,) = spec.ranges_from([dict.fromkeys("mnk", "1..4096")])
    plain = {"VW": 4, "TILE_K": 8, "GROUP_M": 8, "GROUP_N": 8, "SPLIT": 1}
    configs = [plain | {"WM": rows, "WN": vectors} for rows, vectors in ((4, 1), (8, 2), (16, 2))]
    configs.append(configs[0] | {"TILE_K": 16})  # which is never faster

    def times(sizes):
        def one(m, n, k, WM, WN, TILE_K, **_):
            waves = math.ceil(math.ceil(m / WM / 8) * math.ceil(n / WN / 32) / 40)
            each = (WM * WN + 6) * (1.5 if n % 4 and WN > 1 else 1) * (1.2 if TILE_K > 8 else 1)
            return 0.003 + 2e-6 * waves * k * each

        return np.array([[one(**size, **config) for config in configs] for size in sizes])

    seen, unseen = (Spread(planner, span).scattered(120, seed) for seed in (0, 1))
    table, members = times(seen) * rng.lognormal(0, 0.02, (120, 4)), []
    while (at := most_useful(table, members, range(4))) is not None:
        members.append(at)
    assert 3 not in members
    costs = fit_rule(planner, span, seen, configs, table, members).costs
    forecasts = {at: planner.expr(cost) for at, cost in costs.items()}
    picks = [min(costs, key=lambda at: forecasts[at](planner.scope(s, {}))) for s in unseen]
    regrets = times(unseen)[range(120), picks] / times(unseen).min(axis=1)
    assert regrets.mean() < 1.02 and regrets.max() < 1.3


def test_a_ranges_entries_leave_a_tuned_size_alone_and_merge_whole(tmp_path, db, device):
    spec = write_spec(tmp_path, params={"BAD": [0, 1]})

    def member(local, cost, **fields):
        config = {"BAD": 1, "LOCAL_X": local}
        return checked_entry(spec, {"n": 500}, config, range={"n": (10, 999)}, cost=cost, **fields)

    small = member(8, "0.001", probed=Coverage({"n": (0, 50)}, (200, 200)))
    merge.save(db, sheet(member(2, "n"), member(4, "300"), device=device))
    merge.save(db, sheet(small, member(16, "unknown"), device=device))
    merge.save(db, sheet(checked_entry(spec, {"n": 20}, {"BAD": 0, "LOCAL_X": 1}), device=device))
    found = [autotune.lookup(spec, device, {"n": n}) for n in (20, 21, 100, 500, 5000)]
    assert [tuned.config["LOCAL_X"] for tuned in found] == [1, 8, 2, 4, 4]
    assert [tuned.match for tuned in found] == ["exact", *["size"] * 4]
    (path,) = db.glob("*/*/*.yaml")
    path.write_text(path.read_text().replace("cost: unknown", "cost: \"'*/ evil'\""))
    with pytest.raises(DatabaseError, match="bad value for 'cost'"):
        store.read_all(db)
