import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.capture import layer, specs
from autotune.errors import SpecError
from autotune.spec import yamlio
from autotune.tuning.folder import read_manifest
from autotune.tuning.work import list_work

CAPTURE = "autotune", "capture", "-o"


def spec(path):
    return yaml.safe_load(Path(path).read_text())


def test_every_kind_of_argument_replays_and_tunes(run):
    program = sys.executable, Path(__file__).with_name("arguments.py")
    plain = run(*program, status=7, input="typed")
    done = run(*CAPTURE, "out", "--limit", "1", "--check", "--", *program, status=7, input="typed")
    assert done.stdout == plain.stdout
    assert "Of 11 launches, 9 have a spec, and 9 replay with equal outputs." in done.stderr
    assert re.search(r"shared +not captured: .*SVM", done.stderr)
    assert re.search(r"large +not captured: .*--limit", done.stderr)

    args = {arg.pop("name"): arg for arg in spec("out/mixed.yaml")["args"]}
    assert args["p"] == {"dtype": "Params", "value": {"gain": 2.0, "shift": [4, 5]}}
    assert args["points"] == {"role": "inout", "dtype": "Point", "shape": ["points_size"]}
    assert args["none"] == {"value": None} and args["tile"]["role"] == "local"
    assert spec("out/mixed.yaml")["local"] == [8]
    assert sorted(size["n"] for size in spec("out/add.yaml")["sizes"]) == [32, 48, 64]
    assert {"name": "a", "same_as": "out"} in spec("out/add-2.yaml")["args"]
    assert spec("out/add-2.yaml")["global_offset"] == [4]
    assert {"name": "b", "same_as": "out"} in spec("out/add-4.yaml")["args"], "one host array"
    # It waited for a write, which waited for a user event, and its output was then erased.
    assert (np.load("out/late/0/out.after.npy") == 8).all()
    assert not Path("out/.capture/raw").exists()

    work, errors = list_work(["out"], [])
    assert not errors and len(work) == 9
    assert [each.weight for each in work] == sorted((each.weight for each in work), reverse=True)
    results = autotune.tune(["out/mixed.yaml", "out/add-3.yaml"], trials=1)
    assert all(r.best and "debian" in r.device.driver_version for r in results) and results[1]


def test_binaries_are_traced_to_their_source_or_else_replayed(run, host, monkeypatch):
    monkeypatch.setenv("CACHE", "kernels.bin")
    monkeypatch.setenv("ITEMS", "256")
    Path("gain.h").write_text("#define GAIN 2\n")  # so that no other test has seen its binary
    plain = run(host).stdout
    done = run(*CAPTURE, "unknown", "--check", "--", host)
    assert "binary" in spec("unknown/plain.yaml") and done.stdout == plain
    assert "6 have a spec, and 6 replay" in done.stderr
    assert read_manifest(Path("unknown"))["plain"].held

    assert run(*CAPTURE, "first", "--refuse-binaries", "--", host).stdout == plain
    Path("gain.h").unlink()
    run(*CAPTURE, "second", "--", host)
    assert Path("second/plain/include/gain.h").read_text() == "#define GAIN 2\n"
    assert spec("second/plain.yaml") == spec("first/plain.yaml")

    edited = Path("second/plain.yaml").read_text() + "# mine\n"
    Path("second/plain.yaml").write_text(edited)
    run(*CAPTURE, "second", "--", "sh", "-c", f"{host}; ITEMS=512 {host}")
    assert Path("second/plain.yaml").read_text() == edited
    assert spec("second/plain-2.yaml")["sizes"] == [{"a_size": 512}]


def test_a_crash_a_signal_and_a_full_disk_keep_what_was_captured(run, host):
    run(*CAPTURE, "crashed", "--", host, status=-signal.SIGSEGV, CRASH="1")
    assert (np.load("crashed/plain/0/a.after.npy") == 5).all()

    command = [sys.executable, "-m", *CAPTURE, "ended", "--", host]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PAUSE": "1"}) as ours:
        plain = ours.stdout.readline().decode()
        ours.terminate()
    assert ours.returncode == -signal.SIGTERM and len(read_manifest(Path("ended"))) == 3

    small = f"ITEMS=64 {host} >/dev/null; ulimit -f 16000; ITEMS={1 << 22} {host}"
    done = run(*CAPTURE, "full", "--", "sh", "-c", small)
    assert len(done.stdout) == len(plain) and "not captured: the disk was full" in done.stderr
    assert spec("full/plain.yaml")["sizes"] == [{"a_size": 64}]


def test_a_failure_of_ours_keeps_the_programs_status_and_its_recording(run, host):
    def ending(first):
        return "--", "sh", "-c", f"ITEMS=64 {host}; {first}; exit 7"

    said = run(*CAPTURE, "out", *ending("mkdir out/.capture.json.tmp"), status=7).stderr
    assert "What was recorded is kept" in said
    Path("out/.capture.json.tmp").rmdir()
    assert "6 have a spec" in run(*CAPTURE, "out", "--", "true").stderr
    assert (np.load("out/plain/0/a.after.npy") == 5).all()

    assert (
        "not written" in run("autotune", "trace", "-o", "/dev/full", *ending(":"), status=7).stderr
    )
    Path("out/capture.json").write_text("")
    run("sh", "-c", '"$@" 2>/dev/full', "-", "autotune", "apply", "out", *ending(":"), status=7)


def test_a_build_with_a_drivers_hidden_options_is_captured_as_its_binary(run, host):
    Path("gain.h").write_text("#ifndef GAIN\n#define GAIN 3\n#endif\n")
    hidden = "env", "ITEMS=64", "POCL_EXTRA_BUILD_FLAGS=-DGAIN=get_local_id(0)", host
    assert "and 6 replay" in run(*CAPTURE, "out", "--check", "--", *hidden).stderr
    assert "binary" in spec("out/plain.yaml") and read_manifest(Path("out"))["plain"].held


def test_every_spelling_of_an_include_is_hashed_and_copied(run, host):
    spellings = [
        '#import "0.h"\n#import "0.h"',
        '%:include "1.h"',
        '#inc\\\nlude \\\r\n"2.h"',
        '/**/ # /**/ include /**/ "3.h"',
        "#include <4.h>",
    ]
    Path("gain.h").write_text("\n".join([*spellings, "#define GAIN (n0 + n1 + n2 + n3 + n4)\n"]))
    for folder in "ab":
        Path(folder).mkdir()
    Path("a/4.h").write_text("#include_next <4.h>\n")
    for at in range(5):
        Path(f"b/{at}.h").write_text(f"enum {{ n{at} = {at} }};\n")
    env = {"ITEMS": "64", "OPTIONS": "-I . -I a -I b"}
    assert "and 6 replay" in run(*CAPTURE, "out", "--check", "--", host, **env).stderr
    assert not read_manifest(Path("out"))["plain"].held
    (build,) = json.loads(Path("out/.capture/sources/index.json").read_text())["builds"].values()
    hashed = {os.path.normpath(path) for path, _ in build["headers"]}
    assert hashed == {"gain.h", "a/4.h", *(f"b/{at}.h" for at in range(5))}

    Path("gain.h").write_text('#define NAME "b/1.h"\n%:include/**/NAME\n#define GAIN n1\n')
    run(*CAPTURE, "named", "--", host, **env)
    assert read_manifest(Path("named"))["plain"].held


@pytest.mark.parametrize("route", ["layers", "both", "linked", "opened"])
def test_each_route_gives_a_trace_with_each_launch_once(run, host, route):
    env, flags = {}, ["--preload"] * (route == "both")
    if route in ("linked", "opened"):  # the system's loader, made deaf to layers as CUDA's is
        real = Path(*layer._linked_to(str(host))).read_bytes()
        (host.parent / "libOpenCL.so.1").write_bytes(real.replace(b"_LAYERS", b"_UNUSED"))
        env = {"LD_LIBRARY_PATH": str(host.parent)}
    opening = (
        "import ctypes as c; c.CDLL('libOpenCL.so.1', c.RTLD_GLOBAL); c.CDLL('./host.so').main()"
    )
    if route == "opened":
        run("cc", "-shared", "-fPIC", Path(__file__).with_name("host.c"), "-o", "host.so")
    program = [sys.executable, "-c", opening] if route == "opened" else [host]
    done = run("autotune", "trace", "-o", "t.json", *flags, "--", *program, **env)
    assert done.stderr.startswith("Wrote 6 launches")
    if route == "opened":  # by its other name a program gets the system's loader, and still does
        which = "import ctypes; ctypes.CDLL('libOpenCL.so'); print(open('/proc/self/maps').read())"
        maps = run("autotune", "trace", "--", sys.executable, "-c", which, **env).stdout
        assert "libOpenCL" in maps and str(host.parent) not in maps
    events = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert [e["name"] for e in events] == ["plain"] * 2 + ["grouped"] * 2 + ["ordered"] * 2
    assert all(e["dur"] > 0 and e["args"]["clock"] == "device" for e in events)
    assert events[2]["args"]["global_size"] == [64] and events[2]["args"]["local_size"] == [4]


def test_a_run_without_launches_and_bad_calls_say_why(run):
    assert "never loaded the layer" in run(*CAPTURE, "none", "--", "false", status=1).stderr
    assert "cannot be run" in run(*CAPTURE, "none", "--", "./missing", status=2).stderr
    assert "is no capture" in run("autotune", "apply", ".", "--", "true", status=2).stderr
    with pytest.raises(SpecError, match="has no spec"):
        autotune.tune("none")


TEXTS = st.sampled_from(["1e5", "0000803f", "00001e50", "null", "on", "-DA=b c", "a:b", "#", "é"])
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["n", "y", "on"]), inner),
    max_leaves=6,
)


@given(value=VALUES)
def test_a_written_spec_reads_back_the_same(tmp_path_factory, value):
    file = tmp_path_factory.getbasetemp() / "written.yaml"
    file.write_text(specs.as_yaml({"args": [value]}, {}))
    assert yamlio.read(file, SpecError) == {"args": [value]}
