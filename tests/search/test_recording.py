import csv
import gzip
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import SpecError
from autotune.model.trial import Trial
from autotune.search import recording
from autotune.search.recording import read_recording, write_recording
from autotune.search.replay import Replayer, replay
from autotune.search.study import Budget
from tests.search.devices import SMALL, measure

VALUES = st.none() | st.integers(-(2**64), 2**64) | st.floats(allow_nan=False, allow_infinity=False)
WORDS = st.sampled_from(["NULL", "", "12", "1e3", "'x", " x", "=1+1", "-x", "@A1", "a,b", "a\rb"])
WORDS |= st.sampled_from(["4,4", "1,024", "1 024", "a;time_ms"])


def trial_of(read, config):
    replayer = Replayer(read)
    replayer.submit([config])
    return replayer.collect()[0]


@given(st.lists(VALUES | WORDS | st.text(max_size=5), min_size=1, max_size=6, unique=True))
def test_any_value_round_trips(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("recording") / "r.csv.gz"
    trials = [
        Trial({"P": value}, "correct", 1 / 3 + index, compile_ms=2.5, bench_ms=0.5)
        for index, value in enumerate(values)
    ]
    write_recording(path, trials)
    assert [trial_of(read_recording(path), trial.config) for trial in trials] == trials


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    path = tmp_path / "r.csv"
    write_recording(path, [Trial({"=A": value}, "correct", 1.0) for value in ("=1+1", "+x", -3)])
    cells = [row[0] for row in csv.reader(path.read_text().splitlines())]
    assert cells == ["'=A", "'=1+1", "'+x", "-3"]
    assert read_recording(path).space.names == ("=A",)


def test_failures_gaps_repeats_and_a_spreadsheets_habits(tmp_path):
    path = tmp_path / "r.csv"
    path.write_bytes(b"\xef\xbb\xbfA, time_ms,B\r\n\r\n1,,x\r\n,,\r\n2, 3.5,y\r\n2,2.5,y\r\n")
    read = read_recording(path)
    assert len(read.space.rows) == 2
    assert trial_of(read, {"A": 1, "B": "x"}).status == "runtime"
    assert trial_of(read, {"A": 1, "B": "y"}).status == "constraints"
    assert trial_of(read, {"A": 2, "B": "y"}).time_ms == 2.5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "line 1: no time_ms column"),
        (b"\nA time_ms\n", "line 2: no time_ms column"),
        (b"1,2\nA,time_ms\n3,4\n", "line 1: no time_ms column"),
        (b"A;time_ms\n1,2\n", "line 2: has 1 cells"),
        (b"A;time_ms\n1.024;0,5\n", "line 2: A is '1.024'"),
        (b"A;time_ms\n1;0.5\n2;1,024\n", "line 3: time_ms is '1,024'"),
        (b"A;time_ms\n1;1.024,5\n", "line 2: time_ms is '1.024,5'"),
        (b"A\ttime_ms\n1,024\t3\n", "line 2: A is '1,024'"),
        (b"A,time_ms\n1 024,3\n", "line 2: A is '1 024'"),
        (b'A,time_ms\n1,"0,5"\n', "line 2: time_ms is '0,5'"),
        (b"A,A,time_ms\n", "line 1: a column's name"),
        (b"time_ms\n1\n", "line 1: no param columns"),
        (b"A,time_ms\n", "line 1: no configs"),
        (b"A,time_ms\n1,2\n\n3\n", "line 4: has 1 cells"),
        (b"A,time_ms\n1,fast\n", "line 2: time_ms is 'fast'"),
        (b"A,time_ms\n1,-2\n", "line 2: time_ms is '-2'"),
        (b"A,time_ms,bench_ms\n1,2,nan\n", "line 2: bench_ms is 'nan'"),
        (b"A,time_ms\n\xff,1\n", "line 2: is not UTF-8"),
        (b'A,time_ms\n"' + b"x" * 200_000, "line 2: field larger"),
        (gzip.compress(b"A,time_ms\n1,2\n")[:-9], "cannot read"),
        (None, "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_a_mend(tmp_path, data, message):
    path = tmp_path / "bad.csv"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SpecError, match=rf"bad\.csv: {message}.*; \w+"):
        read_recording(path)


def test_the_limit_is_on_the_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 1 << 20)
    path = tmp_path / "big.csv.gz"
    path.write_bytes(gzip.compress(b"A,time_ms\n" + b"1,2\n" * 300_000))
    with pytest.raises(SpecError, match="more than 1 MB"):
        read_recording(path)


def test_an_unwritable_path_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SpecError, match="cannot write"):
        write_recording(tmp_path / "file" / "r.csv", [Trial({"A": 1}, "compile")])


def test_a_replay_ignores_row_order_and_keeps_the_recorded_clock(tmp_path):
    configs = [SMALL.config(row) for row in SMALL.rows]
    trials = [
        Trial(c, "correct", measure(c).time_ms, compile_ms=900, bench_ms=100) for c in configs
    ]
    write_recording(tmp_path / "a.csv", trials)
    write_recording(tmp_path / "b.csv.gz", random.Random(0).sample(trials, len(trials)))
    replayed = replay(tmp_path / "a.csv", Budget(seconds=30))
    assert replayed == replay(tmp_path / "b.csv.gz", Budget(trials=30))
    assert all(trial in trials for trial in replayed)
    assert replay(tmp_path / "a.csv", Budget(trials=1), [[configs[7]]]) == [trials[7]]


@pytest.mark.parametrize(
    "text",
    [
        "A;B;time_ms\n0.5;x y;1.125\n",
        "A;B;time_ms\r\n0,5;x y;1,125\r\n",
        "A;B;time_ms\n0.5;x y;1,125E+00\n",
        "A\tB\ttime_ms\n0.5\tx y\t1.125\n",
        "time_ms\tA\tB\n1,125\t0,5\tx y\n",
        "\ufeffsep=;\r\nA;B;time_ms\r\n0,5;x y;1,125\r\n",
        "sep=,\nA,B,time_ms\n0.5,x y,1.125\n",
        "sep=|\nA|B|time_ms\n0.5|x y|1.125\n",
        'My runs;;\n\n"A"; "B"; "time_ms"\n"0,5"; "x y"; "1,125"\n',
    ],
)
def test_separators_and_decimal_marks(tmp_path, text):
    path = tmp_path / "r.csv"
    path.write_bytes(text.encode())
    read = read_recording(path)
    assert read.space.values == ((0.5,), ("x y",))
    assert trial_of(read, {"A": 0.5, "B": "x y"}).time_ms == 1.125


def test_a_failed_write_leaves_the_old_recording(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "r.csv"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SpecError, match="No space left"):
        write_recording(path, [Trial({"A": 1}, "compile")])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link.csv").symlink_to(tmp_path / "r.csv")
    write_recording(tmp_path / "link.csv", [Trial({"A": 1}, "compile")])
    assert read_recording(tmp_path / "r.csv").space.values == ((1,),)
