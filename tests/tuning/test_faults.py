import numpy as np
import pytest

import autotune
from tests.support.faults import FAULTS, IN_PLACE
from tests.support.specs import ARGS, RIGHT, cli, write_quick_spec

pytestmark = pytest.mark.usefixtures("simulator")
LARGE = ("one wrong element", "overrun", "changes its input", "ignores what was there")


@pytest.mark.parametrize(
    ("name", "n"), [*((name, 20011) for name in FAULTS), *((name, 300007) for name in LARGE)]
)
def test_a_faulty_config_never_wins(tmp_path, name, n):
    """Large arrays are compared on the device, and small ones on the host."""
    body, status, message, keys = FAULTS[name]
    (result,) = autotune.tune(
        write_quick_spec(tmp_path, body, **keys), {"n": n}, strategy="exhaustive"
    )
    assert result.best.config["BAD"] == 0
    assert {t.status for t in result.trials if not t.config["BAD"]} == {"correct"}
    assert any(t.status == status and message in t.message for t in result.trials), result.trials
    assert (result.lend or {"BAD": 0})["BAD"] == 0


def test_the_same_config_wins_when_it_is_right(tmp_path):
    spec = write_quick_spec(tmp_path, "if (i < n) y[i] += triple(x[i]);", **IN_PLACE)
    (result,) = autotune.tune(spec)
    assert result.best.config["BAD"] == result.lend["BAD"] == 1
    assert result.interval[0] <= result.speedup <= result.interval[1]
    assert result.speedup > 1.5
    assert result.sanitizer.startswith("clean")
    assert not result.failures


def test_an_in_place_kernel_is_timed_on_restored_data(tmp_path):
    body = (
        "if (i < n) { while (fabs(((volatile global float *)y)[i]) > 1) {} y[i] = triple(y[i]); }"
    )
    spec = write_quick_spec(tmp_path, body, **IN_PLACE | {"returns": "3 * y"})
    assert not autotune.tune(spec)[0].failures


def test_a_config_that_suits_only_the_first_inputs_is_dropped(tmp_path):
    python = (
        "calls = []\ndef inputs(n):\n    calls.append(n)\n    return {'x': np.full(n, len(calls))}"
    )
    body = "if (i < n) y[i] = triple(BAD ? 1 : x[i]);"
    (result,) = autotune.tune(
        write_quick_spec(tmp_path, body, python=python, inputs="scale.py:inputs")
    )
    assert result.best.config["BAD"] == 0
    assert any("fresh worker" in trial.message for trial in result.trials)


def test_a_faulty_default_does_not_end_the_run(tmp_path):
    params = {"BAD": [1, 0], "LOCAL_X": [1, 2, 4, 8, 16, 32, 64, 128, 256]}
    spec = write_quick_spec(tmp_path, FAULTS["writes nothing"][0], params=params)
    (result,) = autotune.tune(spec, strategy="exhaustive")
    assert result.best.config["BAD"] == result.baseline.config["BAD"] == 0


def test_a_config_for_round_sizes_wins_there_but_is_not_lent(tmp_path, device):
    spec = write_quick_spec(
        tmp_path, "if (i < (BAD ? n & ~3 : n)) y[i] = triple(x[i]);", sizes=[{"n": 20480}]
    )
    autotune.tune(spec)
    exact, other = (autotune.lookup(spec, device, {"n": n}) for n in (20480, 20481))
    assert (exact.match, exact.config["BAD"], other.match, other.config["BAD"]) == (
        "exact",
        1,
        "size",
        0,
    )


def test_it_stops_early_when_all_fail_alike(tmp_path):
    spec = write_quick_spec(tmp_path, returns="2 * x", params={"BAD": [0, 1]})
    done = cli("run", spec, "--strategy", "random", status=1)
    assert "all failed the same way" in done.stdout
    assert "y[0] is" in done.stdout


def test_the_build_log_is_shown_when_nothing_compiles(tmp_path):
    assert "oops" in cli("run", write_quick_spec(tmp_path, "oops;"), status=1).stdout


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "kernel void scale(global float *y, global float *x, const float n) {}",
            r"\(n\).*int32.*float n",
        ),
        ("kernel void scale(global float *y, global float *x, long n) {}", "long n"),
        (
            (
                "#if 1\ntypedef float real;\n#else\ntypedef int real;\n#endif\nkernel void "
                "scale(global float *y, global float *x, real n) {}"
            ),
            "real n",
        ),
        ("kernel void scale(global float *y, int n, global float *x) {}", "is the order right"),
        ("kernel void scale(global float *y, global float *x) {}", r"takes 2 \(y, x\), not 3"),
        ("kernel void scales(global float *y) {}", "did you mean 'scales'"),
    ],
)
def test_mistakes_that_a_driver_accepts_are_errors(tmp_path, source, message):
    with pytest.raises(autotune.AutotuneError, match=message):
        autotune.tune(write_quick_spec(tmp_path, source=source))


def test_a_guarded_define_and_a_fitting_typedef_are_fine(tmp_path):
    source = """
    #if !defined(TUNING) && !defined(BAD)
    #define BAD 0
    #endif
    typedef unsigned count;
    kernel void scale(global float *y, global float *x, count n) {
        uint i = get_global_id(0);
        if (i < n) y[i] = 3 * x[i];
    }"""
    assert autotune.tune(write_quick_spec(tmp_path, source=source), trials=1)[0].best


def test_inputs_can_come_from_a_file(tmp_path):
    np.save(tmp_path / "x.npy", np.full(100, 5))
    args = [ARGS[0], ARGS[1] | {"file": "x.npy"}, ARGS[2]]
    spec = write_quick_spec(
        tmp_path, RIGHT, args=args, returns="np.full(100, 15)", sizes=[{"n": 100}]
    )
    assert not autotune.tune(spec, trials=2)[0].failures


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_long_sum_passes(tmp_path, dtype):
    load, store = (
        ("vload_half(j, x)", "vstore_half(sum, i, y)")
        if dtype == "float16"
        else ("x[j]", "y[i] = sum")
    )
    source = f"""kernel void scale(global T *y, global const T *x, int n) {{
        int i = get_global_id(0); float sum = 0;
        for (int j = i; j < n * 5000; j += n) sum += {load};
        {store};
    }}"""
    args = [ARGS[0] | {"dtype": "T"}, ARGS[1] | {"dtype": "T", "shape": [5000, "n"]}, ARGS[2]]
    keys = {
        "args": args,
        "types": {"T": [dtype]},
        "sizes": [{"n": 512}],
        "params": None,
        "pad": False,
    }
    assert autotune.tune(
        write_quick_spec(tmp_path, source=source, returns="x.sum(axis=0)", **keys), trials=1
    )[0].best


def test_a_race_is_found_at_a_prime_size_with_the_driver_s_own_groups(tmp_path):
    body = FAULTS["race"][0]
    spec = write_quick_spec(tmp_path, body, sizes=[{"n": 20483}], constraints=["not LOCAL_X > 0"])
    (result,) = autotune.tune(spec)
    assert result.best.config == {"BAD": 0, "LOCAL_X": None}


def test_a_reference_that_is_nan_for_negative_inputs_still_checks(tmp_path):
    body = "if (i < n) y[i] = BAD ? NAN : triple(sqrt(x[i]) + sqrt(x[0] * x[1] * x[n - 1]));"
    spec = write_quick_spec(
        tmp_path,
        body,
        returns="3 * (x**0.5 + (x[0] * x[1] * x[-1]) ** 0.5) + 0 * np.log(x).sum()",
        sizes=[{"n": 999}],
    )
    assert autotune.tune(spec)[0].best.config["BAD"] == 0
    with pytest.raises(autotune.AutotuneError, match="only NaN"):
        autotune.tune(write_quick_spec(tmp_path, returns="x * np.nan"))


def test_an_overrun_that_only_padding_shows_still_costs_its_family_the_win(tmp_path):
    spec = write_quick_spec(tmp_path, "if (BAD || i < n) y[i] = triple(x[min(i, n - 1)]);")
    assert autotune.tune(spec)[0].best.config["BAD"] == 0


def test_nothing_wins_when_every_config_races(tmp_path):
    spec = write_quick_spec(tmp_path, FAULTS["race"][0], params={"BAD": [1], "LOCAL_X": [8, 32]})
    assert "data race" in cli("run", spec, status=1).stdout


def test_the_driver_s_own_local_size_may_win_but_is_not_lent(tmp_path):
    body = "if (i < n) y[i] = triple(x[i]); if (get_local_size(0) == 7) for (volatile int j = 0; j < 99; j++);"
    (result,) = autotune.tune(
        write_quick_spec(tmp_path, body, params={"BAD": [0, 1], "LOCAL_X": [7]}), {"n": 1 << 16}
    )
    assert result.best.config == {"BAD": 1, "LOCAL_X": None}
    assert result.lend in ({"BAD": 1, "LOCAL_X": 7}, {"BAD": 0, "LOCAL_X": None})


def test_a_kernel_that_prints_cannot_hide_its_race(tmp_path):
    body = 'if (i < 60) printf("%080d", i);' + FAULTS["race"][0]
    (result,) = autotune.tune(write_quick_spec(tmp_path, body, params={"BAD": [1]}, local=[32]))
    assert not result.best and "data race" in result.trials[0].message
