import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune import paths
from autotune.db import merge, store
from autotune.db.format import dump_sheet, read_sheet
from autotune.errors import DatabaseError
from autotune.model.device import Device
from tests.support.processes import wait_until
from tests.support.specs import entry, sheet

words = st.sampled_from(
    ["535.10", "1e6", "12e45", "null", "no", "", "a: b", "0x1F", "- #", "ü"]
) | st.text(st.characters(categories=["L", "N", "P"]))


@given(
    text=words,
    value=st.one_of(
        words,
        st.none(),
        st.integers(-(2**63), 2**64),
        st.floats(allow_nan=False, allow_infinity=False),
    ),
)
def test_any_text_and_number_survives_a_file(tmp_path_factory, text, value):
    stored = entry(
        {"n": 4},
        {"A": value, "B": 1},
        text,
        lend={"A": 2, "B": 1},
        runners_up=({"A": value, "B": 2},),
    )
    written = sheet(stored, device=Device(device_name="x", driver_version=text))
    (path := tmp_path_factory.getbasetemp() / "sheet.yaml").write_text(dump_sheet(written), "utf-8")
    assert read_sheet(path) == written
    assert yaml.safe_load(path.read_bytes())["device"].get("driver_version", "") == text


def test_the_format_1_fixture_opens_whole_and_is_written_back_unchanged():
    root = Path(__file__).with_name("format1")
    (found,) = store.read_all(root)
    assert found.device.driver_version == "535.10" and [e.size["n"] for e in found.entries] == [
        1000,
        4096,
    ]
    assert found.entries[1].lend == {"VW": 1, "MATH": "-cl-mad-enable", "LOCAL_X": 96}
    assert dump_sheet(found) == (root / found.path).read_text()


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "scale.yaml"),
        (lambda text: "", "no format version"),
        (lambda text: text.replace("format: 1", "format: 3"), "newer format 3"),
        (lambda text: f"<<<<<<< ours\n{text}=======\n{text}>>>>>>> theirs\n", "conflict markers"),
        (lambda text: text.replace("1.0", "!!python/name:os.getcwd"), "tag"),
        (lambda text: text.replace("'535.10'", "535.10"), "quoted"),
        (lambda text: text.replace("kernel: scale", "kernel: ../../out"), "not a plain name"),
        (lambda text: text.replace("Example", "Other"), "belongs at other-gpu"),
        (lambda text: text.replace("time_ms: 1.0", "time_ms: -1"), "time_ms"),
        (lambda text: text + BOMB, "aliases expand"),
        (lambda text: "[" * 100_000, "nest"),
        (lambda text: text + "#" * (33 << 20), "larger than"),
    ],
)
def test_a_bad_file_is_named_and_never_overwritten(db, spoil, message):
    path = merge.save(db, sheet(entry({"n": 1}, {"A": 1})), None)
    path.write_text(spoiled := spoil(path.read_text()))
    with pytest.raises(DatabaseError, match=message) as caught:
        merge.save(db, sheet(entry({"n": 2}, {"A": 1})), None)
    assert str(path) in str(caught.value) and path.read_text() == spoiled


def test_a_link_is_no_way_out(tmp_path, db):
    one = sheet(entry({"n": 1}, {"A": 1}))
    (outside := tmp_path / "outside").mkdir()
    db.mkdir()
    (db / one.device.hardware).symlink_to(outside)
    with pytest.raises(DatabaseError, match="symbolic link"):
        merge.save(db, one, None)
    assert not list(outside.iterdir())


def write_many(db, numbers, done):
    for number in numbers:
        merge.save(db, sheet(entry({"n": number}, {"A": 1})), None)
        done.value = number


def test_concurrent_and_killed_writers_lose_nothing(db):
    fork = multiprocessing.get_context("fork")
    done = [fork.Value("i", 0, lock=False) for _ in range(4)]
    jobs = [range(0, 15), range(15, 30), range(30, 45), range(1000, 9999)]
    writers = [
        fork.Process(target=write_many, args=(db, *pair)) for pair in zip(jobs, done, strict=True)
    ]
    for writer in writers:
        writer.start()
    wait_until(lambda: done[3].value > 1005)
    os.kill(writers[3].pid, signal.SIGKILL)
    for writer in writers:
        writer.join()
    (found,) = store.read_all(db)
    assert {e.size["n"] for e in found.entries} >= {*range(45), *range(1000, done[3].value + 1)}


def test_where_the_database_is(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "INSTALLED", False)
    (specs := tmp_path / "project/a/b").mkdir(parents=True)
    monkeypatch.setenv("AUTOTUNE_DB", f"{tmp_path}/one{os.pathsep}{tmp_path}/two")
    assert store.locate(tmp_path, specs) == [tmp_path]
    assert store.locate(None, specs) == [tmp_path / "one", tmp_path / "two"]
    monkeypatch.delenv("AUTOTUNE_DB")
    assert store.locate(None, specs) == [paths.user_data() / "tuning_db"]
    (tmp_path / "project/tuning_db").mkdir()
    assert store.locate(None, specs) == [tmp_path / "project/tuning_db"]
