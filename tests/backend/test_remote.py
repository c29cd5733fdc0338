import json
import os
import subprocess

import numpy as np
import pytest

import autotune
from autotune.backend import launchers, wire
from tests.support.faults import FAULTS
from tests.support.processes import journal_of, marked_with, wait_until
from tests.support.specs import cli, command, run_json, write_quick_spec
from tests.support.sshd import SSHD, Board


@pytest.fixture
def board(tmp_path, monkeypatch):
    if not SSHD:
        pytest.skip("needs the package openssh-server")
    board = Board(tmp_path / "board")
    board.words = ("--remote", "board", "--remote-python", board.python)
    board.workers = lambda: marked_with(board.folder / "lacking")
    monkeypatch.setenv("PATH", board.path)
    board.start()
    yield board
    board.kill()


def test_a_board_is_tuned_benched_and_verified(tmp_path, board, device):
    spec = write_quick_spec(tmp_path, FAULTS["crashes"][0])
    (result,) = run_json("run", spec, *board.words)["results"]
    assert result["best"]["config"]["BAD"] == 0 and "runtime" in result["failures"]
    assert autotune.lookup(spec, device).match == "exact"
    assert run_json("bench", spec, *board.words)["results"][0]["bandwidth_share"] > 0
    assert run_json("doctor", spec, *board.words)["kernel_ms"] > 0
    done = subprocess.run(command("db", "verify", "--json", *board.words), capture_output=True)
    assert json.loads(done.stdout)["results"][0]["time_ms"] > 0
    wait_until(lambda: not board.workers())


def test_arrays_cross_once_however_often_workers_die(tmp_path, board, monkeypatch):
    sent, send = [], wire.send
    monkeypatch.setattr(
        wire,
        "send",
        lambda fd, header, blobs=(): (
            sent.extend([header["key"]] if blobs else ()),
            send(fd, header, blobs),
        ),
    )
    spec = write_quick_spec(tmp_path, FAULTS["crashes"][0])
    (result,) = autotune.tune(
        spec, remote="board", remote_python=board.python, strategy="exhaustive"
    )
    assert result.failures == {"runtime": 2}
    searched = min(sent, key=lambda key: int(key.partition(":")[2]) if "problem" in key else 1e9)
    assert sent.count(searched) == 1


def test_a_dropped_link_is_waited_out_without_its_cause(tmp_path, board):
    spec = write_quick_spec(tmp_path, FAULTS["hangs"][0], params={"BAD": [0, 1]}, local=[32])
    words = command("run", spec, "--timeout", 600, "--json", *board.words)
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        wait_until(lambda: '"launching": [{"BAD": 1}]' in journal_of(tmp_path))
        for _ in range(2):
            wait_until(lambda: len(board.workers()) >= 2)
            board.kill()
            wait_until(lambda: not board.workers())
            board.start()
        output, errors = process.communicate(timeout=120)
    (result,) = json.loads(output)["results"]
    assert result["best"]["config"] == {"BAD": 0} and result["failures"] == {"runtime": 1}
    assert "waiting for it" in errors


def test_identical_boards_share_one_search(tmp_path, board):
    spec = write_quick_spec(tmp_path, params={"BAD": [0, 1], "LOCAL_X": [8, 16, 32]})
    (result,) = run_json(
        "run", spec, *board.words, "--remote", "board2", "--strategy", "exhaustive"
    )["results"]
    assert len({str(trial["config"]) for trial in result["trials"]}) == len(result["trials"]) == 8


def test_nothing_is_forwarded_whatever_the_ssh_config_says(board, tmp_path):
    wishes = ("ForwardAgent", "ForwardX11", "Tunnel", "GSSAPIDelegateCredentials")
    with (board.folder / "config").open("a") as config:
        config.writelines(f"{wish} yes\n" for wish in wishes)
        config.write(f"ControlMaster auto\nControlPath {tmp_path}/shared\n")
    words = launchers.to("board").command[:-1]
    ssh = words[words.index("ssh") :]
    settings = subprocess.check_output(["ssh", "-G", *ssh[1:]], text=True)
    settings = dict(line.partition(" ")[::2] for line in settings.splitlines())
    assert {settings.get(wish.lower(), "no") for wish in wishes} <= {"no", "false"}
    assert "controlpath" not in settings
    # An agent of the test's own, which lives as long as the command.
    shown = subprocess.check_output(["ssh-agent", *ssh, 'echo "[$SSH_AUTH_SOCK]"'], text=True)
    assert shown == "[]\n"


def test_a_board_without_python_is_explained(board):
    assert (
        "numpy and pyopencl"
        in cli("doctor", "--remote", "board", "--remote-python", "no such", status=2).stderr
    )


def test_a_host_is_never_an_option_of_ssh():
    assert "is not a host" in cli("doctor", "--remote=-V", status=2).stderr


def test_the_wire_carries_data_and_refuses_garbage():
    reading, writing = os.pipe()
    wire.send(writing, {"a": [1, None]}, [np.arange(6, dtype=np.int16).reshape(2, 3), b""])
    header, blobs = wire.receive(reading)
    assert header == {"a": [1, None]} and blobs[0].view(np.int16).tolist() == [0, 1, 2, 3, 4, 5]
    for garbage in (b"\x04\0\0\0\x80\x04N.", b"\xff\xff\xff\xff"):
        os.write(writing, garbage)
        with pytest.raises(EOFError, match="garbled"):
            wire.receive(reading)
