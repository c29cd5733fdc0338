"""The stages of a job on a fake connection, where a fault can be put at any request."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune.backend import protocol as p
from autotune.backend.connection import Pool
from autotune.clock import Clock
from autotune.db import store
from autotune.errors import DeviceError, InternalError
from autotune.model.failure import Failure, Status
from autotune.spec.planner import Planner
from autotune.spec.read import read_spec
from autotune.tuning.explore import Settings
from autotune.tuning.job import Job, prepare, run_stages
from autotune.verify.sanitizer import Seen, Simulation
from tests.support.connection import FakeConnection
from tests.support.specs import write_spec

CLEAN = SimpleNamespace(
    examine=lambda *_: Simulation(Seen.ENOUGH, "clean"),
    stray=lambda *_: "",
    is_there=lambda: True,
)
PLACES = {
    "its trial": lambda request, pool: isinstance(request, p.Check) and request.timed,
    "the final": lambda request, pool: isinstance(request, p.Rounds),
    "another poison": lambda request, pool: getattr(request, "poison", None) is not None,
    "a fresh worker": lambda request, pool: pool is Pool.FRESH,
    "another size": lambda request, pool: request.tasks[0].plan.slots[0].shape == (77,),
}


@pytest.fixture
def job(tmp_path, db):
    def make(fault=lambda *_: None, times=(9, 5, 1)):
        spec = read_spec(write_spec(tmp_path, params={"MS": [*times]}, local=[32]))
        connection, settings = FakeConnection(fault), Settings("exhaustive")
        planner = Planner(spec, connection.device)
        return Job(planner, {"n": 640}, [connection], [db], settings, CLEAN, Clock(), print)

    return make


def failing(place, status, times=None):
    """The fastest config fails at this place, so many times or always."""
    failures = itertools.islice(iter(lambda: Failure(status, "on purpose"), None), times)

    def fault(request, options, pool):
        return (
            next(failures, None) if options["MS"] == "1" and PLACES[place](request, pool) else None
        )

    return fault


def test_a_second_job_is_prepared_with_the_first_one_s_winner(job, db):
    assert prepare(job())[2:4] == ({"MS": 9}, None)
    result = run_stages(job())
    (entry,) = store.read_all(db)[0].entries
    assert (result.speedup, entry.config, entry.lend) == (9, {"MS": 1}, {"MS": 1})
    assert prepare(job()).stored == {"MS": 1}


@pytest.mark.parametrize(("seconds", "interval"), [(None, (2000, 2000)), (12, (1000, 4000))])
def test_a_slow_baseline_leaves_a_time_limit_to_the_search(job, seconds, interval):
    timed = []

    def note(request, options, pool):
        timed.extend([options["MS"]] * isinstance(request, p.Rounds))

    made = job(note, [2000, 5, 1])
    result = run_stages(made.within(seconds) if seconds else made)
    assert (result.best.config, result.speedup) == ({"MS": 1}, 2000)
    assert result.interval == pytest.approx(interval)
    assert ("2000" in timed) == (not seconds)


def test_a_run_with_no_time_to_search_still_tries_what_was_lent(job):
    run_stages(job())
    result = run_stages(replace(job().within(1e-6), size={"n": 700}))
    assert [trial.config["MS"] for trial in result.trials] == [9, 1]
    assert result.best.config == {"MS": 1}


@pytest.mark.parametrize("place", PLACES)
def test_a_passing_timeout_costs_nothing(job, db, place):
    result = run_stages(job(failing(place, Status.TIMEOUT, times=1)))
    assert result.best.config == result.lend == {"MS": 1} and not result.failures
    assert not store.read_all(db)[0].rejected


@pytest.mark.parametrize("status", [Status.WRONG, Status.TIMEOUT])
@pytest.mark.parametrize("place", PLACES)
def test_a_lasting_fault_costs_the_win_or_at_another_size_the_loan(job, place, status):
    result = run_stages(job(failing(place, status)))
    assert result.lend == {"MS": 5}
    assert result.best.config == {"MS": 1 if place == "another size" else 5}


def test_a_final_that_no_config_fails_alone_blames_the_device(job, db):
    def fault(request, options, pool):
        together = isinstance(request, p.Rounds) and len(request.rivals) > 1
        return Failure(Status.CRASH, "lost") if together else None

    with pytest.raises(DeviceError, match="no config fails alone"):
        run_stages(job(fault))
    assert not store.read_all(db)


@pytest.mark.parametrize("place", PLACES)
def test_a_bug_of_ours_is_no_failed_config(job, db, place):
    def fault(request, options, pool):
        return InternalError("ours") if PLACES[place](request, pool) else None

    with pytest.raises(InternalError):
        run_stages(job(fault))
    assert not store.read_all(db)
