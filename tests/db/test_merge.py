import shlex
import subprocess

from hypothesis import given
from hypothesis import strategies as st

from autotune.db import merge, store
from tests.support.specs import cli, command, entry, sheet, write_quick_spec

entries = st.builds(
    lambda n, a, low, day, ms: entry(
        {"n": n}, {"A": a}, interval=(low, 9.0), date=f"2027-01-0{day}", time_ms=ms
    ),
    *(st.integers(1, 3) for _ in range(5)),
)
sheets = st.lists(entries, max_size=4).map(lambda some: sheet(*some))


def both(a, b):
    return merge.merge_sheets(a, b, [])


@given(sheets, sheets, sheets)
def test_merging_is_commutative_associative_and_idempotent(a, b, c):
    assert both(a, b) == both(b, a)
    assert both(both(a, b), c) == both(a, both(b, c))
    assert both(a, a) == a and both(both(a, b), b) == both(a, b)
    assert {e.key for e in both(a, b).entries} == {e.key for e in a.entries + b.entries}


def test_the_surer_gain_beats_the_faster_machine_and_the_conflict_is_reported(tmp_path, db):
    fast_machine = entry({"n": 1}, {"A": 1}, time_ms=0.1, interval=(1.5, 9.0))
    better_config = entry({"n": 1}, {"A": 2}, time_ms=5.0, interval=(2.0, 2.2))
    for name, one in (("a", fast_machine), ("b", better_config)):
        merge.save(tmp_path / name, sheet(one), None)
    assert (
        "at n=1: kept A=2"
        in cli("db", "merge", tmp_path / "a", tmp_path / "b", "--into", db).stdout
    )
    assert store.read_all(db) == [sheet(better_config)]
    assert "no differences" in cli("db", "diff", db, tmp_path / "b").stdout
    assert "A=1" in cli("db", "diff", db, tmp_path / "a").stdout
    cli("db", "merge", tmp_path / "missing", "--into", db, status=2)


def test_with_an_ancestor_a_change_or_removal_on_one_side_stays():
    old, gone = entry({"n": 1}, {"A": 1}), entry({"n": 2}, {"A": 1})
    slower, conflicts = old._replace(interval=(1.1, 1.2)), []
    assert merge.merge_sheets(
        sheet(old, gone), sheet(slower), conflicts, sheet(old, gone)
    ) == sheet(slower)
    assert not conflicts


def test_two_clones_tune_commit_and_merge(tmp_path, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_DB")
    driver = shlex.join(command("db", "merge-driver")) + " %O %A %B"
    settings = ("user.name=t", "user.email=t@example.invalid", f"merge.autotune.driver={driver}")

    def git(folder, *words):
        subprocess.run(
            ["git", *(w for s in settings for w in ("-c", s)), *words], cwd=folder, check=True
        )

    def commit(folder):
        git(folder, "add", ".")
        git(folder, "commit", "-qm", "Tune")

    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    (ours / "tuning_db").mkdir(parents=True)
    (ours / "tuning_db/.keep").touch()
    (ours / ".gitattributes").write_text("**/tuning_db/**/*.yaml merge=autotune\n")
    write_quick_spec(ours)
    git(ours, "init", "-q")
    commit(ours)
    git(tmp_path, "clone", "-q", "ours", "theirs")
    for clone, n in ((ours, 150), (theirs, 200)):
        cli("run", clone / "scale.yaml", "--size", f"n={n}", "--size", "n=300", "--trials", 1)
        commit(clone)
    git(ours, "pull", "-q", "--no-rebase", "--no-edit", str(theirs))
    (merged,) = store.read_all(ours / "tuning_db")
    assert [e.size["n"] for e in merged.entries] == [150, 200, 300]
    assert str(tmp_path) not in (ours / "tuning_db" / merged.path).read_text()
    assert "3 entries; 0 damaged files, 0 stale" in cli("db", "check", cwd=ours).stdout
