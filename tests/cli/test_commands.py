import os
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from autotune.cli import main
from tests.support.specs import cli, run_json, write_quick_spec


def commands(group, path=()):
    for name, command in group.commands.items():
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def test_each_command_and_option_has_help():
    for path, command in commands(main):
        assert command.help and all(p.help for p in command.params if isinstance(p, click.Option))
        assert CliRunner().invoke(main, [*path, "--help"]).exit_code == 0


def test_help_imports_nothing_heavy():
    code = (
        "import sys, autotune.cli; print({'numpy', 'optuna', 'pyopencl', 'yaml'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_shell_completes_kernels():
    env = {
        "_AUTOTUNE_COMPLETE": "bash_complete",
        "COMP_WORDS": "autotune run conv3",
        "COMP_CWORD": "2",
    }
    assert cli(env=os.environ | env).stdout.split() == ["plain,conv3d", "plain,conv3d_layer"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "name a SPEC"),
        ("run conv4d", "did you mean"),
        ("run conv3d --size k=4", "k % 2 == 1"),
        ("run conv3d --size q=4", "unknown name 'q'"),
        ("run conv3d --size 64", "as in n=4096"),
        ("run conv3d --size depth=0", "depth=0"),
        ("run conv3d --time nan", "positive number"),
        ("replay missing.csv", "missing.csv"),
        ("report", "no run"),
        ("db list --db missing", "no such database"),
    ],
)
def test_a_bad_call(words, message):
    assert message in cli(*words.split(), status=2).stderr


def test_the_main_job_at_a_small_size():
    done = cli("run", "conv3d", "--size", "depth=20,height=33,width=47", "--trials", 4)
    for word in (
        "device",
        "driver",
        "best",
        "speed-up",
        "GB/s",
        "GFLOP/s",
        "failures",
        "conv3d.yaml",
    ):
        assert word in done.stdout
    assert "searching" in done.stderr and "conv3d" in cli("list").stdout


def test_a_run_is_recorded_and_replayed(tmp_path):
    recording = tmp_path / "scale.csv.gz"
    (run,) = run_json(
        "run", write_quick_spec(tmp_path), "--strategy", "exhaustive", "--record", recording
    )["results"]
    (replayed,) = run_json("replay", recording)["results"]
    assert len(replayed["trials"]) == len(run["trials"]) == 4
    assert replayed["best"]["time_ms"] == pytest.approx(
        min(t["time_ms"] for t in run["trials"]), 1e-4
    )
