import os
import pty
import subprocess

from tests.support.specs import command, write_quick_spec


def test_a_terminal_shows_a_bar_with_the_stage_the_best_and_the_time_left(tmp_path):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    words = command("run", write_quick_spec(tmp_path), "--trials", 1)
    subprocess.run(["stty", "cols", "200", "rows", "50"], stdin=theirs, check=True)
    subprocess.run(words, stderr=theirs, check=True)
    lines = os.read(ours, 1 << 16).decode(errors="replace").split("\r")
    assert any("%|" in line and "final, best " in line and " left [scale" in line for line in lines)
