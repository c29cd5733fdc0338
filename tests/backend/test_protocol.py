import json

import pytest

import autotune
from autotune.backend import launchers
from autotune.backend import protocol as p
from autotune.backend.bench.ceilings import Ceilings
from autotune.backend.connection import connect
from autotune.backend.driver import Resources
from autotune.errors import DeviceError, InternalError
from autotune.model.device import Device, Kind
from autotune.model.failure import Failure, Mismatch, Status
from autotune.model.plan import Plan, Role, Slot, Step
from tests.support.specs import write_spec

SLOTS = Slot("y", Role.OUT, "float32", (8, 2)), Slot("n", Role.SCALAR, "int32", (), 8)
STEPS = Step("first", ("y", "n"), (8, 2), None), Step("second", ("y",), (16,), (4,))
TASK = p.Task("build:1", "source:1", Plan(("-DA=1",), SLOTS, STEPS, batch_size=2))
EXCHANGES = [
    (p.ListDevices(), (Device("one"), Device("two", kind=Kind.CPU))),
    (p.Open(prove=True), None),
    (p.MeasureCeilings(full=True), Ceilings(1.5, 2.5, real_clock_mhz=(300.0,))),
    (p.Build(TASK, share=True), p.Built((Resources(64, (8, 1, 1), 0, 16),), 2.0)),
    (
        p.Check(TASK, True, p.Anchor(TASK, 2.0, 1.0), poison=1),
        p.Checked(1.0, 2.0, None, 0.5, 1.0, (0.25, 0.75), []),
    ),
    (p.Rounds((TASK, TASK), 2, 7), ((1.0, 2.0), (3.0, 4.0))),
    (p.MeasureOverhead(TASK, 3), p.Overhead(0.1, True)),
    (p.Trace(TASK, 1), ((2**62, 2**62 + 1),)),
    (p.Simulate(TASK), None),
    (p.OpenMeter(""), p.Metered("NVML", 0.5)),
    (p.Sustain((TASK,), 2, "power"), ((0.25, 0.5),)),
]
# Each is run in the agent before it starts, and in each worker that is not forked.
BUGS = {
    "a misspelt keyword": (
        "from autotune.backend.bench.stopwatch import Stopwatch as S\n"
        "S.steady_ms = lambda self, runner, count: self.sample(runner, cuont=count)",
        "cuont",
    ),
    "a reply that JSON cannot hold": (
        "from autotune.backend import protocol\nprotocol.Checked = lambda *fields: {1j}",
        "not JSON serializable",
    ),
    "a reply of another type": (
        "from autotune.backend import protocol\nprotocol.Checked = lambda *fields: [1]",
        "breaks the protocol",
    ),
    "in the agent": (
        "from autotune.backend.agent import Agent\nhear = Agent._hear\n"
        "Agent._hear = lambda s, w, *m: s.misspelt if w.request['op'] == 'Check' else hear(s, w, *m)",
        "misspelt",
    ),
}


def crossed(kind, value):
    return p.decoder(kind)(json.loads(json.dumps(value)))


def start_agents_with(monkeypatch, code):
    plain = launchers.to(None)
    changed = plain._replace(prelude=f"{plain.prelude}\n{code}")
    monkeypatch.setattr(launchers, "to", lambda *_: changed)


def test_every_request_and_reply_crosses_unchanged():
    assert {type(request) for request, _ in EXCHANGES} == set(p.REQUESTS.values())
    for request, reply in EXCHANGES:
        assert crossed(type(request), vars(request)) == request
        back = crossed(p.reply_type(request), reply)
        assert back == reply and type(back) is type(reply)


def test_a_failure_crosses_with_its_facts():
    mismatch = Mismatch("y[1] is 2", "y", 1, 2.0, 0.5)
    failure = Failure(Status.WRONG, "y[1] is 2", fatal=True, max_group=8, mismatch=mismatch)
    back = crossed(Failure, vars(failure))
    assert vars(back) == vars(failure) and back.status is Status.WRONG


@pytest.mark.parametrize("fields", [[0.1], [0.1, "yes"], [None, True], {"honest": True}])
def test_a_value_of_another_shape_is_refused(fields):
    with pytest.raises((TypeError, ValueError)):
        crossed(p.Overhead, fields)


def test_another_version_is_refused(monkeypatch):
    start_agents_with(monkeypatch, "from autotune.backend import protocol; protocol.VERSION = 99")
    with pytest.raises(DeviceError, match="speaks protocol 99"):
        connect()


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_of_ours_is_never_a_config_s_fault(tmp_path, db, monkeypatch, bug):
    code, message = BUGS[bug]
    start_agents_with(monkeypatch, code)
    with pytest.raises(InternalError, match=message):
        autotune.tune(write_spec(tmp_path), trials=2)
    journal = "".join(path.read_text() for path in tmp_path.glob("cache/trials/*"))
    assert not list(db.rglob("*.yaml")) and not any(
        f'"{s}"' in journal for s in ("runtime", "compile")
    )
