import itertools
import logging
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import pytest
from optuna.samplers import RandomSampler
from optuna.trial import TrialState

from autotune.errors import AutotuneError
from autotune.model.trial import Trial, key_of
from autotune.search import STRATEGIES, Stop, shared, storage
from autotune.search.study import Budget, Search
from tests.search.devices import SMALL, Device, distinct, measure

EVERYTHING = Budget("exhaustive")


@pytest.fixture
def join(request):
    def join(url, budget=EVERYTHING, run=measure, builders=4, **keywords):
        device = Device(SMALL, run, builders)
        return Search(SMALL, device, budget, storage=url, name=request.node.name, **keywords)

    return join


@pytest.fixture
def stored(request):
    """The study's trials as plain Optuna reads them."""

    def stored(url):
        database = optuna.storages.RDBStorage(url.replace("postgresql:", "postgresql+psycopg:"))
        trials = optuna.load_study(study_name=request.node.name, storage=database).trials
        database.remove_session()
        database.engine.dispose()
        return trials

    return stored


@pytest.fixture
def quick_hearts(monkeypatch):
    monkeypatch.setattr(storage, "HEARTBEAT_S", 0.1)
    monkeypatch.setattr(storage, "GRACE_S", 1)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "a sampler"])
def test_workers_that_start_together_with_one_seed_repeat_nothing(url, join, stored, strategy):
    warm_starts = [[SMALL.config(SMALL.rows[5])]]
    strategies = [strategy if strategy in STRATEGIES else RandomSampler(0) for _ in range(3)]
    searches = [join(url, Budget(one, trials=16), warm_starts=warm_starts) for one in strategies]
    with ThreadPoolExecutor(3) as pool:
        trials = [t for some in pool.map(lambda s: list(s.run()), searches) for t in some]
    assert distinct(trials) == len(trials) == 48
    assert [trial.number for trial in stored(url)] == list(range(48))
    assert max(len(search.others()) for search in searches) == 32


def worker(url, name, code):
    """A process that has `search`, an exhaustive search of a shared study."""
    setup = (
        "import os, sys; from tests.search.devices import *; from autotune.search.study import *;"
        "search = Search(SMALL, Device(SMALL, builders=4), Budget('exhaustive'),"
        " storage=sys.argv[1], name=sys.argv[2])\n"
    )
    command = [sys.executable, "-c", setup + code, url, name]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)


def test_processes_share_an_empty_database_and_cover_the_space(url):
    workers = [worker(url, "race", "print(len(list(search.run())))") for _ in range(3)]
    assert sum(int(process.communicate()[0]) for process in workers) == len(SMALL.rows)


def test_plain_optuna_reads_the_study_and_may_add_to_it(url, join, stored, request):
    def run(config):
        return Trial(config, "timeout") if config["VW"] == 1 else measure(config)

    earlier = measure(SMALL.config(SMALL.rows[0]))
    trials = [earlier, *join(url, Budget("random", 12), run, earlier=[earlier]).run()]
    values = {key_of(trial.params): trial.value for trial in stored(url)}
    assert values == {key_of(trial.config): trial.time_ms for trial in trials}
    study, claims = storage.join(url, request.node.name)
    study.add_trial(optuna.trial.create_trial(value=0.1, user_attrs={"config": [1]}))
    claims.engine.dispose()
    late = join(url, Budget(trials=1))
    list(late.run())
    assert len(late.others()) == len(trials)
    assert all(trial in trials for trial in late.others())
    assert [trial.number for trial in stored(url)] == list(range(15))


def test_a_deleted_study_starts_afresh_and_a_copied_one_goes_on(tmp_path, join, request):
    url, copy, name = f"sqlite:///{tmp_path}/a.db", f"sqlite:///{tmp_path}/b.db", request.node.name
    trials = list(join(url, Budget("random", 5)).run())
    optuna.copy_study(from_study_name=name, from_storage=url, to_storage=copy)
    optuna.delete_study(study_name=name, storage=url)
    assert list(join(url, Budget("random", 5)).run()) == trials
    resumed = join(copy, Budget("random", 5))
    assert distinct([*trials, *resumed.run()]) == len(resumed.study.trials) == 10
    assert resumed.others() == trials


def test_an_abandoned_run_hands_its_configs_back(url, join, stored):
    device = Device(SMALL, builders=4, depth=4)
    first = Search(SMALL, device, EVERYTHING, storage=url, name="abandoned").run()
    done = list(itertools.islice(first, 6))
    first.close()
    left = [config for config in device.submitted if config not in [t.config for t in done]]
    budget = Budget("random", len(left))
    second = Search(SMALL, Device(SMALL), budget, storage=url, name="abandoned")
    assert left
    assert all(trial.config in left for trial in second.run())


def test_a_dead_workers_trials_are_taken_up(url, join, stored, quick_hearts, request):
    worker(url, request.node.name, "for _ in search.run(): os._exit(1)").communicate()
    assert distinct(list(join(url, builders=32).run())) == len(SMALL.rows)
    states = Counter(trial.state for trial in stored(url))
    assert states == {TrialState.FAIL: 4, TrialState.COMPLETE: len(SMALL.rows)}


def test_a_config_that_two_workers_died_on_counts_as_failed(tmp_path, join, request):
    url = f"sqlite:///{tmp_path}/study.db"
    _, claims = storage.join(url, request.node.name)
    fatal = SMALL.config(SMALL.rows[3])
    with claims.locked() as link:
        claims.write(link, [("claimed", fatal, None), ("died", fatal, Trial(fatal, "runtime"))] * 2)
    claims.engine.dispose()
    search = join(url, builders=32)
    assert len(list(search.run())) == len(SMALL.rows) - 1
    assert [(trial.config, trial.status) for trial in search.others()] == [(fatal, "runtime")]


def test_a_wait_for_other_workers_can_be_cancelled(tmp_path):
    url, stop = f"sqlite:///{tmp_path}/study.db", threading.Event()
    device = Device(SMALL, builders=4, depth=4)
    busy = Search(SMALL, device, EVERYTHING, storage=url, name="wait").run()
    next(busy)
    search = Search(
        SMALL,
        Device(SMALL, builders=32),
        EVERYTHING,
        storage=url,
        name="wait",
        cancelled=stop.is_set,
    )
    for count, _ in enumerate(search.run(), 1):
        if count == len(SMALL.rows) - len(device.submitted):
            threading.Timer(0.3, stop.set).start()
    busy.close()
    assert search.stopped is Stop.INTERRUPTED


def test_a_slow_worker_is_not_taken_for_dead(tmp_path, join, quick_hearts):
    def slow(config):
        time.sleep(2.5)
        return measure(config)

    url = f"sqlite:///{tmp_path}/study.db"
    searches = [join(url, Budget("random", 1), slow), join(url, builders=32)]
    with ThreadPoolExecutor(2) as pool:
        trials = [t for some in pool.map(lambda s: list(s.run()), searches) for t in some]
    assert distinct(trials) == len(trials) == len(SMALL.rows)


def test_a_server_that_restarts_is_waited_out(postgres, join, stored):
    run = join(postgres.url, Budget("random", 40)).run()
    trials = list(itertools.islice(run, 10))
    postgres.kill()
    restart = threading.Timer(0.3, postgres.start)
    restart.start()
    trials += run
    restart.join()
    assert sorted(t.value for t in stored(postgres.url)) == sorted(t.time_ms for t in trials)
    assert len(trials) == 40


def test_a_server_that_stays_away_is_done_without(postgres, join, monkeypatch):
    monkeypatch.setattr(shared, "OUTAGE_S", 0.3)
    search = join(postgres.url)
    run = search.run()
    trials = list(itertools.islice(run, 10))
    postgres.kill()
    trials += run
    assert distinct(trials) == len(trials) == len(SMALL.rows)
    assert (search.stopped, search.out_of_reach) == (Stop.ALL_TRIED, True)


def test_trials_made_alone_are_sent_when_the_server_is_back(postgres, join, stored, monkeypatch):
    monkeypatch.setattr(shared, "OUTAGE_S", 0)
    run = join(postgres.url, Budget("random", 40)).run()
    trials = list(itertools.islice(run, 10))
    postgres.kill()
    trials += itertools.islice(run, 20)
    postgres.start()
    trials += run
    assert sorted(t.value for t in stored(postgres.url)) == sorted(t.time_ms for t in trials)


def refusal(join, url):
    with pytest.raises(AutotuneError) as caught:
        join(url)
    assert caught.value.__context__ is None
    assert "hunter" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "cannot open postgresql://me@127.0.0.1"),
        ("postgres://me@127.0.0.1:{port}/db?password=hunter2", "cannot open"),
        ("postgresql://me:a@hunter2@127.0.0.1:{port}/db", "stray @"),
        ("postgresql://me:hunter2/db", "not understood"),
        ("me:hunter2@127.0.0.1", "not understood"),
        ("mysql://me:hunter2@127.0.0.1:{port}/db", "not understood"),
        ("sqlite://", "names no file"),
        ("sqlite:///{folder}/no/study.db", "unable to open"),
        ("sqlite:///{folder}/notes.txt", "not a database"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(join, tmp_path, text, message):
    if text.startswith("postgres"):
        pytest.importorskip("psycopg", reason="the postgres extra is not installed")
    (tmp_path / "notes.txt").write_text("notes " * 100)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = text.format(port=closed.getsockname()[1], folder=tmp_path)
        assert message in refusal(join, url)


def test_a_missing_extra_is_named(join, monkeypatch):
    monkeypatch.setattr(storage, "find_spec", lambda name: None)
    assert "opencl-autotune[postgres]" in refusal(join, "postgresql://me:hunter2@127.0.0.1/db")


def test_the_password_is_neither_logged_nor_stored(postgres, join, stored, caplog):
    wrong = postgres.url.replace("open%2Fsesame", "hunter2")
    assert "authentication failed" in refusal(join, wrong)
    with caplog.at_level(logging.DEBUG), caplog.at_level(logging.DEBUG, "sqlalchemy"):
        list(join(postgres.url, Budget(trials=4)).run())
    assert "INSERT" in caplog.text
    assert "sesame" not in caplog.text + repr(stored(postgres.url))


def test_every_connection_keeps_its_timeouts_through_a_rollback(postgres):
    engine = storage.join(postgres.url, "timeouts")[1].engine
    with engine.connect() as first, engine.connect() as second:
        for link in (first, second):
            for limit in ("lock_timeout", "idle_in_transaction_session_timeout"):
                link.rollback()
                assert link.exec_driver_sql(f"SHOW {limit}").scalar() == "10s"
    engine.dispose()
