"""A run ends clearly, whatever the reference or the device does."""

import json
import os
import signal
import subprocess

import pytest

import autotune
from tests.support.processes import marked_with, wait_until
from tests.support.specs import cli, command, write_quick_spec

ONE = {"params": {"BAD": [0, 1]}, "local": [32]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"python": "import sys; sys.exit(0)"}, "called exit(0)"),
        ({"returns": "exit()"}, "called exit"),
        ({"returns": "__import__('os')._exit(0)"}, "ended its process"),
        ({"returns": "__import__('ctypes').string_at(0)"}, "Segmentation fault"),
        ({"returns": "3 * x, x.max()"}, "returned a tuple of 2"),
        ({"returns": "3 * x, x"}, "returned a tuple of 2"),
        ({"returns": "[x, None]"}, "no array of numbers"),
        ({"returns": "input()"}, "EOFError"),
    ],
)
def test_a_broken_reference_gets_a_true_message(tmp_path, keys, message):
    assert message in cli("run", write_quick_spec(tmp_path, **keys), status=2).stderr


def test_a_reference_may_print_and_return_a_tuple_of_one(tmp_path):
    python = "import os, argparse; argparse.ArgumentParser().parse_args(); os.system('echo hi')"
    done = cli(
        "run", write_quick_spec(tmp_path, python=python, returns="(3 * x,)", **ONE), "--json"
    )
    assert json.loads(done.stdout)["results"][0]["best"] and "hi" in done.stderr


HANG = "open(__file__ + '.began', 'w').close() or sum(range(10 ** 15))"


def test_the_time_limit_ends_a_hanging_reference(tmp_path):
    done = cli("run", write_quick_spec(tmp_path, returns=HANG), "--time", 1, status=2)
    assert "had not returned" in done.stderr and not marked_with(tmp_path / "cache")


def test_ctrl_c_ends_a_hanging_reference(tmp_path):
    process = subprocess.Popen(
        command("run", write_quick_spec(tmp_path, returns=HANG)), start_new_session=True
    )
    wait_until((tmp_path / "scale.py.began").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 130 and not marked_with(tmp_path / "cache")


def test_a_reference_that_hangs_on_wider_data_costs_only_that_data(tmp_path):
    returns = f"3 * x if abs(x).max() < 2 else {HANG}"
    assert autotune.tune(write_quick_spec(tmp_path, returns=returns, **ONE))[0].best.config == {
        "BAD": 1
    }


def test_an_error_in_one_spec_keeps_the_results_of_the_others(tmp_path):
    specs = [
        write_quick_spec(tmp_path, name=n, returns=r, **ONE)
        for n, r in (("a", "3 * x"), ("b", "oops"), ("c", "3 * x"))
    ]
    specs.append(tmp_path / "unreadable.yaml")
    specs[-1].write_text("kernel: [")
    done = cli("run", *specs, "--json", "--record", tmp_path / "r.csv", "--trials", 1, status=2)
    assert [result["kernel"] for result in json.loads(done.stdout)["results"]] == ["a", "c"]
    assert "oops" in done.stderr and (tmp_path / "r-2.csv").exists()
    assert "unreadable.yaml" in done.stderr


def test_a_timeout_in_a_trial_is_tried_again(tmp_path, standin, monkeypatch):
    monkeypatch.setenv("STANDIN_STALL", str(tmp_path / "stalled"))
    params = {"BAD": [1], "FAULT": [0, 5], "ARM_BATCH_MODIFIER": [0]}
    (result,) = autotune.tune(write_quick_spec(tmp_path, params=params, local=[32]))
    assert (tmp_path / "stalled").exists() and not result.failures
