"""A plan of two steps, with a scratch buffer between them, through a connection."""

import numpy as np
import pytest

from autotune.backend.connection import Pool, connect
from autotune.backend.protocol import Arrays, Build, Check, Held, Item, Rounds, Trace
from autotune.model.failure import Failure, Status
from autotune.model.plan import Plan, Role, Slot, Step

SOURCE = """
kernel void twice(global int *between, global const int *x) {
    int i = get_global_id(0);
    if (FAULT != 1) between[i + (FAULT == 2)] = 2 * x[i];
}
kernel void pairs(global int *y, global const int *between) {
    int i = get_global_id(0);
    y[i] = between[2 * i] + between[2 * i + 1];
}
"""
X = np.arange(4096, dtype="int32")
Y = 2 * X.reshape(-1, 2).sum(axis=1, dtype="int32")
SLOTS = (
    Slot("x", Role.IN, "int32", X.shape),
    Slot("between", Role.SCRATCH, "int32", X.shape),
    Slot("y", Role.OUT, "int32", Y.shape),
)
HELD = Held("x", "int32", X.shape, 0), Held("y", "int32", Y.shape, None, 1)
DATA = Item("problem:steps", Arrays(HELD), [X, Y])


@pytest.fixture(scope="module")
def connection():
    with connect() as opened:
        yield opened


def task(connection, fault=0, groups=((64,), None)):
    first = Step("twice", ("between", "x"), X.shape, groups[0])
    second = Step("pairs", ("y", "between"), Y.shape, groups[1])
    return connection.task(SOURCE, Plan((f"-DFAULT={fault}",), SLOTS, (first, second)))


def test_it_is_built_checked_and_timed(connection):
    rivals = task(connection), task(connection, groups=((8,), (32,)))
    assert len(connection.call(Build(rivals[1], share=True), pool=Pool.BUILD).resources) == 2
    assert all(connection.call(Check(rival, timed=True), DATA).time_ms > 0 for rival in rivals)
    (output,) = connection.call(Check(rivals[0], outputs=True), DATA).blobs
    assert output.tobytes() == Y.tobytes()
    times = np.array(connection.call(Rounds(rivals, 3, 0), DATA))
    assert times.shape == (2, 3) and times.min() > 0
    first, second = connection.call(Trace(rivals[0], 1), DATA)
    assert [*first[2:], *second[2:]] == sorted(first[2:] + second[2:])


@pytest.mark.parametrize(("fault", "message"), [(1, r"y\[0\]"), (2, r"bounds: between\[4096\]")])
def test_a_wrong_first_step_is_caught_after_a_right_one(connection, fault, message):
    connection.call(Check(task(connection)), DATA)
    with pytest.raises(Failure, match=message) as caught:
        connection.call(Check(task(connection, fault)), DATA)
    assert caught.value.status is Status.WRONG


def test_each_step_keeps_to_the_group_limit(connection):
    too_large = (2 * connection.device.max_work_group_size,)
    with pytest.raises(Failure, match="work items in a group"):
        connection.call(Check(task(connection, groups=((64,), too_large))), DATA)
