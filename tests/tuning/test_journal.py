from autotune.model.trial import Trial
from autotune.tuning.journal import Journal

A, B = {"X": 1}, {"X": 2}


def after(path, *steps):
    """What the next run sees, after a run that takes these steps and dies."""
    journal = Journal(path, None)
    for name, *arguments in steps:
        getattr(journal, name)(*arguments)
    journal.close()
    (journal := Journal(path, None)).close()
    return journal


def test_a_config_is_given_up_only_after_two_runs_died_on_it(tmp_path):
    path = tmp_path / "job"
    seen = after(path, ("launching", [A, B]), ("launching", [A]))
    assert seen.suspects() == [A, B] and not seen.condemned(A)
    seen = after(path, ("launching", [A]), ("add", Trial(A, "correct", 1.0)), ("launching", [B]))
    assert seen.suspects() == [B] and seen.condemned(B) and len(seen.trials) == 1


def test_an_orderly_stop_blames_nothing(tmp_path):
    assert not after(tmp_path / "job", ("launching", [A]), ("landed",)).suspects()


def test_a_live_run_s_launches_are_not_taken_for_deaths(tmp_path):
    live = Journal(tmp_path / "job", None)
    live.launching([A])
    assert not after(tmp_path / "job").suspects()
    live.close()
