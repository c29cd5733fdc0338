import re
import subprocess
import sys
from pathlib import Path

from tests.support.specs import command


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
    monkeypatch.delenv("AUTOTUNE_DB")
    shell = f'set -e; autotune() {{ {subprocess.list2cmdline(command())} "$@"; }}\n'
    output = ""
    for language, title, code in re.findall(
        r'```(\w+)(?: title="(.*?)")?\n(.*?)```', text, re.DOTALL
    ):
        if title:
            (tmp_path / title).write_text(code)
        else:
            words = ["sh", "-c", shell + code] if language == "sh" else [sys.executable, "-c", code]
            output += subprocess.check_output(words, cwd=tmp_path, text=True)
    assert re.search(r"match +size", output) and "size {'ITEMS'" in output
    assert (tmp_path / "report.html").exists() and list(tmp_path.glob("tuning_db/*/*/saxpy.yaml"))
