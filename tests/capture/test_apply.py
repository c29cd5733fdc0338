import json
import re
from pathlib import Path

import numpy as np

from autotune.capture.places import Places
from autotune.capture.table import decide

CHANGED = "autotune: plain runs with the local size"


def test_only_the_very_launch_that_was_tuned_is_changed(run, host, monkeypatch):
    """Groups of one work item are several times slower than any other, on a busy machine too."""
    monkeypatch.setenv("CACHE", "kernels.bin")
    plain = run("autotune", "capture", "-o", "out", "--", host).stdout
    assert "nothing is tuned yet" in run("autotune", "apply", "out", "--", "true").stderr
    spec = Path("out/plain.yaml")
    spec.write_text(re.sub(r"LOCAL_X: .*", "LOCAL_X: [1, 1024]", spec.read_text()))
    shown = run("autotune", "run", "out", "--trials", "2").stdout
    assert re.search(r"plain .* 1 -> 1024", shown), shown
    assert re.search(r"grouped .* unchanged: .* tell its local size", shown)
    assert re.search(r"ordered .* unchanged: its atomics", shown)

    traced = run("autotune", "trace", "--", "autotune", "apply", "out", "--", host)
    assert traced.stdout == plain
    events = [e for e in json.loads(Path("trace.json").read_text())["traceEvents"] if "dur" in e]
    assert [e["args"]["local_size"] for e in events] == [[1024]] * 2 + [[4]] * 4

    exports = run("autotune", "apply", "out", "--env", "--verbose").stdout

    def changed(**env):
        done = run("sh", "-c", f"{exports} exec {host}", **env)
        assert done.stdout == run(host, **env).stdout
        return CHANGED in done.stderr

    assert changed()
    monkeypatch.delenv("CACHE")
    assert changed()
    assert not changed(ITEMS=str(1 << 17))
    assert not changed(VALUE="6")
    assert not changed(OPTIONS="-I . -DOTHER")
    assert not changed(POCL_DEVICES="basic")
    assert changed(POCL_EXTRA_BUILD_FLAGS="")
    said = run("sh", "-c", f"{exports} exec {host}", AMD_OCL_BUILD_OPTIONS="-DOTHER").stderr
    assert CHANGED not in said and said.count("AMD_OCL_BUILD_OPTIONS adds build options") == 1
    assert not changed(AUTOTUNE_RECORD=".", AUTOTUNE_RECORD_LIMITS="1 1 0"), "during a capture"
    Path("gain.h").write_text("#define GAIN 4\n")
    assert not changed()
    Path("gain.h").write_text("#define GAIN 3\n")

    places = Places(Path("out"))
    rows = places.table.read_text()
    said = run("autotune", "apply", "out", "--db", "empty", "-v", "--", host).stderr
    assert "nothing is tuned" in said and CHANGED not in said and places.table.read_text() == rows

    places.table.write_text("")
    Path("out/.local-sizes.txt.tmp").mkdir()  # so that it cannot be written, as on a full disk
    done = run("autotune", "apply", "out", "-v", "--", host)
    assert done.stdout == plain and CHANGED in done.stderr and not places.table.read_text()
    Path("out/.local-sizes.txt.tmp").rmdir()
    places.table.write_text(rows)
    places.table.write_text(places.table.read_text().replace(" 1024 1 1", " 1000 1 1"))
    assert not changed(), "the driver refuses it, so the program's own is launched"

    places.verdicts.unlink()
    np.save("out/plain/0/a.after.npy", np.load("out/plain/0/a.after.npy") + 1)
    (decision,) = (each for each in decide(places) if each.spec == "plain")
    assert not decision.local and "not equal" in decision.reason
    assert "plain" not in places.table.read_text()
