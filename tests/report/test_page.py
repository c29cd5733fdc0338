import json
import os
import re
import shutil
import subprocess

import pytest

from autotune.report import charts
from tests.support.faults import FAULTS
from tests.support.specs import cli, run_json, write_quick_spec

MARKUP = "<script>document.title = 'ran'</script>$x^{"


def test_the_page_shows_its_charts_and_keeps_text_as_text(tmp_path):
    spec = write_quick_spec(
        tmp_path, FAULTS["one NaN"][0], params={"BAD": [0, 1], "LOCAL_X": [8, 32]}, flops="n"
    )
    data = run_json("run", spec)
    cli("report", cwd=tmp_path)
    assert "y[11] is nan" in (tmp_path / "report.html").read_text()
    for trial in data["results"][0]["trials"]:
        trial |= {"message": MARKUP, "spill_bytes": 8}
        trial["config"][MARKUP] = trial["config"]["LOCAL_X"]
    (tmp_path / "run.json").write_text(json.dumps(data))
    cli("report", "run.json", cwd=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and not re.search("(src|href)=.(?!data:)", page)

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs the package chromium")
    count = (
        "onload = () => document.title += ' ' + [...document.images].filter(i => "
        "i.naturalWidth).length"
    )
    (tmp_path / "probe.html").write_text(f"{page}<script>{count}</script>")
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync dump-dom"
    )
    flags = [
        *flags.split(),
        f"user-data-dir={tmp_path / 'profile'}",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]
    shown = subprocess.run(
        [chromium, *(f"--{flag}" for flag in flags), (tmp_path / "probe.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "<title>autotune report 7</title>" in shown.stdout


def test_the_param_that_matters_comes_first():
    trials = [
        {"config": {"idle": a, "key": b}, "time_ms": 2.0**b} for a in range(5) for b in range(5)
    ]
    (first, share), _ = charts.importances({"trials": trials})
    assert first == "key" and share > 0.99
