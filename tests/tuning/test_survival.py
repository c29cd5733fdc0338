import json
import os
import resource
import signal
import subprocess

import pytest

import autotune
from tests.support.faults import FAULTS
from tests.support.processes import journal_of, marked_with, wait_until
from tests.support.specs import cli, command, run_json, write_quick_spec


def start_hanging(tmp_path, launches=1):
    """A run that is stuck in BAD=1, which it has launched so many times in all."""
    spec = write_quick_spec(
        tmp_path, FAULTS["hangs"][0], source=None, params={"BAD": [0, 1]}, local=[32]
    )
    words = ("run", spec, "--timeout", 600, "--json")
    process = subprocess.Popen(command(*words), stdout=subprocess.PIPE, start_new_session=True)
    wait_until(lambda: journal_of(tmp_path).count('"launching": [{"BAD": 1}]') >= launches)
    return process, words


def test_ctrl_c_keeps_the_best_so_far(tmp_path, device):
    process, words = start_hanging(tmp_path)
    os.killpg(process.pid, signal.SIGINT)
    (result,) = json.loads(process.communicate(timeout=90)[0])["results"]
    assert (process.returncode, result["stopped"], result["best"]["config"]) == (
        0,
        "interrupted",
        {"BAD": 0},
    )
    assert autotune.lookup(words[1], device).match == "exact"
    assert not marked_with(tmp_path / "cache")


def test_a_config_that_takes_the_run_down_is_given_up(tmp_path):
    for attempt, kill in enumerate((os.kill, os.killpg), 1):
        process, words = start_hanging(tmp_path, attempt)
        kill(process.pid, signal.SIGKILL)
        process.communicate()
        wait_until(lambda: not marked_with(tmp_path / "cache"))
        with next(tmp_path.glob("cache/trials/*")).open("a") as journal:
            journal.write('\n{"trial": {"config": {"BA')
    (result,) = json.loads(cli(*words).stdout)["results"]
    assert [(t["config"]["BAD"], t["status"], "resumed" in t) for t in result["trials"]] == [
        (0, "correct", True),
        (1, "runtime", False),
    ]


def test_new_values_keep_earlier_trials_and_other_changes_do_not(tmp_path):
    def run(**keys):
        (result,) = autotune.tune(write_quick_spec(tmp_path, **keys), strategy="exhaustive")
        return result.resumed, len(result.trials)

    more = {"BAD": [0, 1], "LOCAL_X": [32, 64]}
    assert run() == (0, 4)
    assert run(params=more) == (4, 6)
    assert run(params=more, returns="x * 3") == (0, 6)
    assert run(body="if (i < n) y[i] = triple(x[i]); // changed") == (0, 4)


def test_a_database_that_cannot_be_written_still_gives_the_result(tmp_path):
    (tmp_path / "file").write_text("not a folder")
    done = cli(
        "run", write_quick_spec(tmp_path), "--db", tmp_path / "file/db", "--trials", 1, status=2
    )
    assert "BAD=0" in done.stdout and "cannot be written" in done.stderr


def test_a_full_disk_damages_nothing(db):
    from autotune.db import merge
    from tests.support.specs import entry, sheet

    path = merge.save(db, sheet(entry({"n": 1}, {"A": 1})), None)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(autotune.AutotuneError, match="database is unchanged"):
            merge.save(db, sheet(entry({"n": 2}, {"A": 1})), None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


def test_a_damaged_file_is_named_and_kept(tmp_path):
    spec = write_quick_spec(tmp_path)
    path = tmp_path / run_json("run", spec, "--trials", 1)["results"][0]["file"]
    path.write_text(damaged := "<<<<<<< HEAD\n" + path.read_text())
    done = cli("run", spec, "--trials", 1, status=2)
    assert f"{path}: holds merge conflict markers" in done.stderr and path.read_text() == damaged


def test_several_sizes_and_the_trial_limit(tmp_path):
    results = run_json(
        "run", write_quick_spec(tmp_path), "--size", "n=1e3", "--size", "n=177", "--trials", 3
    )["results"]
    assert [(result["size"], len(result["trials"])) for result in results] == [
        ({"n": 1000}, 3),
        ({"n": 177}, 3),
    ]
    assert results[0]["trials"][0]["config"] == {"BAD": 0, "LOCAL_X": None}


def test_ctrl_c_in_the_final_still_stores_the_winner(tmp_path):
    def press(title, step, trials, best_ms, left):
        if step == "final":
            signal.raise_signal(signal.SIGINT)

    (result,) = autotune.tune(
        write_quick_spec(tmp_path), [{"n": 5000}, {"n": 6000}], progress=press
    )
    assert result.file and result.size == {"n": 5000}


def test_two_commands_share_a_study(tmp_path):
    spec = write_quick_spec(tmp_path, params={"BAD": [0, 1], "LOCAL_X": [4, 8, 16, 32, 64]})
    words = command(
        "run",
        spec,
        "--strategy",
        "exhaustive",
        "--json",
        "--storage",
        f"sqlite:///{tmp_path}/study.db",
    )
    runs = [subprocess.Popen(words, stdout=subprocess.PIPE) for _ in range(2)]
    results = [json.loads(run.communicate()[0])["results"][0] for run in runs]
    tried = [str(trial["config"]) for result in results for trial in result["trials"]]
    assert len(set(tried)) == 12 and len(tried) <= 14  # each runs the baseline and the stored best
    assert all(result["best"]["config"]["BAD"] == 1 for result in results)
