"""Calls on memory that overlaps, is misaligned or is empty, and on queues that keep no order."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from pyopencl.tools import ImmediateAllocator, MemoryPool

import autotune
from autotune.errors import CallError
from autotune.runtime import kernel as kernel_module
from autotune.spec.read import read_spec
from tests.kernels.memory import over_host, skewed
from tests.support.specs import ARGS, write_spec

N = 1024
RAMP = np.arange(N, dtype="f")
Y, X, COUNT = ARGS
REVERSE = "if (i < n) y[i] = x[n - 1 - i];"


@pytest.fixture(params=["in order", "out of order"])
def any_queue(request, queue):
    return queue if request.param == "in order" else unordered(queue)


def unordered(queue):
    flag = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    return cl.CommandQueue(queue.context, properties=flag)


def full(queue, value):
    return cla.to_device(queue, np.full(N, value, "f"))


def on(queue, memory):
    return cla.Array(queue, (N,), "f", data=memory)


def read(array):
    return array if isinstance(array, np.ndarray) else array.get()


def opened_soon(queue):
    """An event that holds commands back until those that do not wait for it have run."""
    gate = cl.UserEvent(queue.context)
    threading.Timer(0.1, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
    return gate


def overlapping(kind, queue):
    """Two arrays with memory in common, of which the first holds RAMP."""
    host = skewed(np.resize(RAMP, 2 * N), 0)
    whole = cla.to_device(queue, host)
    match kind:
        case "same":
            return (cla.to_device(queue, RAMP),) * 2
        case "views":
            return whole[:N], whole.reshape(2, N)[0]
        case "handles":
            return whole[:N], on(queue, cl.Buffer.from_int_ptr(whole.data.int_ptr))
        case "pooled":
            pool = MemoryPool(ImmediateAllocator(queue))
            return (cla.to_device(queue, RAMP, allocator=pool),) * 2
        case "sub-buffers":
            return tuple(on(queue, whole.data.get_sub_region(at, 4 * N)) for at in (0, N))
        case "parent":
            return whole[:N], on(queue, whole.data.get_sub_region(N, 4 * N))
        case "host pointers":
            return over_host(queue, host[:N]), over_host(queue, host[N // 4 :][:N])
        case "svm":
            shared = cl.csvm_empty(queue.context, 2 * N, "f", alignment=128)
            cl.enqueue_copy(queue, cl.SVM(shared), host)
            return tuple(on(queue, cl.SVM(shared[at : at + N])) for at in (0, N // 4))
        case "numpy":
            return host[:N], host[N // 4 :][:N][::-1]
        case "numpy and host pointer":
            return host[:N], over_host(queue, host[N // 4 :][:N])
        case "host pointer and numpy":
            return over_host(queue, host[:N]), host[N // 4 :][:N][::-1]


KINDS = [
    *("same", "views", "handles", "pooled", "sub-buffers", "parent", "host pointers", "svm"),
    *("numpy", "numpy and host pointer", "host pointer and numpy"),
]


@pytest.mark.parametrize("kind", KINDS)
def test_an_output_may_overlap_an_input(tmp_path, any_queue, kind):
    reverse = autotune.load(write_spec(tmp_path, REVERSE), any_queue)
    reverse(x=full(any_queue, 0), y=full(any_queue, 0)).wait()
    for _ in range(2):
        x, y = overlapping(kind, any_queue)
        reverse(x=x, y=y)
        assert (read(y) == RAMP[::-1]).all()


@pytest.fixture
def split(tmp_path, queue):
    source = """kernel void scale(global float *y, global float *x, int n, global float *z) {
        int i = get_global_id(0); if (i < n) { y[i] = x[i]; z[i] = -x[i]; } }"""
    spec = write_spec(tmp_path, source=source, args=[*ARGS, Y | {"name": "z"}])
    return autotune.load(spec, queue)


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_may_not_overlap(split, queue, kind):
    split(x=full(queue, 1), y=full(queue, 0), z=full(queue, 0)).wait()
    y, z = overlapping(kind, queue)
    with pytest.raises(CallError, match="outputs y and z overlap"):
        split(x=full(queue, 1), y=y, z=z)
    assert (read(y) == RAMP).all()


def test_outputs_may_be_neighbours(split, queue):
    host, whole = skewed(np.zeros(2 * N, "f"), 0), cla.zeros(queue, 2 * N, "f")
    for y, z in (
        (host[::2], host[1::2]),
        (over_host(queue, host[:N]), over_host(queue, host[N:])),
        (whole[:N], on(queue, whole.data.get_sub_region(4 * N, 4 * N))),
    ):
        split(x=RAMP, y=y, z=z)
        assert (read(y) == RAMP).all() and (read(z) == -RAMP).all()


def test_an_output_may_not_overlap_itself(split):
    with pytest.raises(CallError, match="y overlaps itself"):
        split(x=RAMP, y=np.lib.stride_tricks.as_strided(RAMP.copy(), (N,), (0,)))


def test_sums_in_place_from_several_threads(any_queue):
    add, one = autotune.load("vecadd", any_queue), full(any_queue, 1)

    def count(start):
        total = full(any_queue, start)
        for _ in range(50):
            add(a=total, b=one, c=total)
        add(a=total, b=total, c=total)
        return set(total.get())

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, range(3))) == [{100}, {102}, {104}]


@pytest.fixture
def flip(tmp_path):
    source = """kernel void scale(write_only image2d_t y, read_only image2d_t x, int n) {
        int i = get_global_id(0);
        for (int j = 0; j < 32 && i < n; j++)
            write_imagef(y, (int2)(i, j), read_imagef(x, (int2)(n - 1 - i, j))); }"""
    image = {"image": True, "dtype": "float4", "shape": [32, "n"]}
    return write_spec(tmp_path, source=source, args=[Y | image, X | image, COUNT])


@pytest.mark.parametrize("kind", ["same", "host pointers", "misaligned", "numpy"])
def test_images(flip, any_queue, kind):
    pixels = RAMP.reshape(32, 8, 4)
    host = skewed(pixels, 4 * (kind == "misaligned"))
    layout = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    flags = cl.mem_flags.COPY_HOST_PTR if kind == "same" else cl.mem_flags.USE_HOST_PTR
    x, y = (cl.create_image(any_queue.context, flags, layout, (8, 32), None, host) for _ in "xy")
    x, y = {"same": (y, y), "numpy": (host, host)}.get(kind, (x, y))
    autotune.load(flip, any_queue)(x=x, y=y)
    if kind != "numpy":
        cl.enqueue_copy(any_queue, host := np.empty_like(host), y, origin=(0, 0), region=(8, 32))
    assert (host == pixels[:, ::-1]).all()


@pytest.mark.parametrize("skew", [4, 16, 64])
def test_a_kernel_gets_the_alignment_that_the_device_promises(tmp_path, any_queue, skew):
    body = "if (i < n / 32) ((global float16 *)y)[i] = 3 * ((global float16 *)x)[i];"
    x, y = (over_host(any_queue, skewed(RAMP, skew)) for _ in "xy")
    autotune.load(write_spec(tmp_path, body), any_queue)(x=x, y=y)
    assert (y.get() == np.where(RAMP < N // 2, 3 * RAMP, RAMP)).all()


@pytest.mark.parametrize(("skew", "copied"), [(4, True), (16, False)])
def test_a_bundled_kernel_runs_on_host_memory_itself_if_it_can(queue, skew, copied):
    a, c = (over_host(queue, skewed(RAMP, skew)) for _ in "ac")
    event = autotune.load("vecadd", queue)(a=a, b=a, c=c)
    assert (c.get() == 2 * RAMP).all()
    assert (event.command_type != cl.command_type.NDRANGE_KERNEL) == copied


@pytest.mark.parametrize("write", ["fill", "set", "add", "call"])
def test_a_later_write_waits_for_the_call(queue, write):
    queue = unordered(queue)
    add, other = (autotune.load("vecadd", queue) for _ in range(2))
    a, c, five = full(queue, 1), full(queue, 0), full(queue, 5)
    overwrite = {
        "fill": lambda: a.fill(5),
        "set": lambda: a.set(np.full(N, 5, "f")),
        "add": lambda: a.__iadd__(five),
        "call": lambda: other(a=five, b=five, c=a),
    }[write]
    overwrite()  # builds
    add(a=five, b=five, c=a).wait()
    add(a=a, b=a, c=c, wait_for=[opened_soon(queue)])
    overwrite()
    assert (c.get() == 20).all()


def test_the_call_waits_for_commands_that_left_no_event(queue):
    queue = unordered(queue)
    add = autotune.load("vecadd", queue)
    a, c, old, host = full(queue, 1), full(queue, 0), full(queue, 0), np.zeros(N, "f")
    add(a=a, b=a, c=c).wait()
    cl.enqueue_copy(queue, old.data, c.data, wait_for=[opened_soon(queue)])
    add(a=c, b=a, c=c)
    queue.finish()
    assert (old.get() == 2).all() and (c.get() == 3).all()
    gate = opened_soon(queue)
    filling = cl.enqueue_copy(queue, host, a.data, wait_for=[gate], is_blocking=False)
    assert (add(a=host, b=host) == 2).all()
    filling.wait()


def test_calls_on_two_queues_are_ordered(any_queue):
    second = cl.CommandQueue(any_queue.context)
    add, other = autotune.load("vecadd", any_queue), autotune.load("vecadd", second)
    a, c, five, host = full(second, 1), full(second, 0), full(second, 5), np.zeros(N, "f")
    for kernel in add, other:
        kernel(a=a, b=a, c=c).wait()
    add(a=a, b=a, c=c, wait_for=[opened_soon(second)])
    other(a=five, b=five, c=a)
    assert (c.get() == 2).all() and (a.get() == 10).all()
    gate = opened_soon(second)
    filling = cl.enqueue_copy(second, host, a.data, wait_for=[gate], is_blocking=False)
    assert (add(a=host, b=host, wait_for=[filling]) == 20).all()


def test_events_do_not_pile_up(any_queue):
    add, a, c = autotune.load("vecadd", any_queue), full(any_queue, 1), full(any_queue, 0)
    for _ in range(100):
        event = add(a=a, b=a, c=c)
    assert c.events == [event] and len(a.events) <= 1
    event.wait()


EMPTY = [
    ("vecadd", {"a": (0,), "b": (0,)}, (0,)),
    ("transpose", {"matrix": (0, 3)}, (3, 0)),
    ("gemm", {"a": (0, 2), "b": (2, 3)}, (0, 3)),
    ("gemm", {"a": (2, 0), "b": (0, 3)}, (2, 3)),
    ("conv2d", {"image": (4, 0), "weights": (3, 3)}, (4, 0)),
    ("conv3d", {"volume": (2, 0, 2), "weights": (3, 3, 3)}, (2, 0, 2)),
    ("conv3d_layer", {"volume": (1, 0, 2, 2, 2), "weights": (4, 0, 3, 3, 3)}, (1, 4, 2, 2, 2)),
]


@pytest.fixture
def no_builds(monkeypatch):
    monkeypatch.setattr(kernel_module, "Program", None)
    monkeypatch.setattr(kernel_module, "Chooser", None)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("name", "inputs", "shape"), EMPTY)
def test_empty_arrays(any_queue, no_builds, name, inputs, shape, on_device):
    def ones(shape):
        return cla.to_device(any_queue, np.ones(shape, "f")) if on_device else np.ones(shape, "f")

    kernel, given = autotune.load(name, any_queue, strict=True), ones(shape)
    arrays = {key: ones(value) for key, value in inputs.items()}
    made = kernel(**arrays)
    kernel(**arrays, **{read_spec(name).arrays[-1].name: given}).wait()
    assert type(made) is type(given)
    for result in made, given:
        np.testing.assert_array_equal(read(result), np.zeros(shape, "f"), strict=True)


def test_the_sum_of_nothing_is_zero(queue, no_builds):
    total = autotune.load("reduce", queue)
    assert total(x=RAMP[:0]) == total(x=full(queue, 1)[3:3]) == 0


def test_an_empty_call_is_checked_and_waits(queue, no_builds):
    add, gate = autotune.load("vecadd", queue), cl.UserEvent(queue.context)
    with pytest.raises(CallError, match="b has shape"):
        add(a=RAMP[:0], b=RAMP)
    nothing = cla.empty(queue, 0, "f")
    event = add(a=nothing, b=nothing, c=nothing, wait_for=[gate])
    status = event.command_execution_status
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert status != cl.command_execution_status.COMPLETE


@pytest.mark.parametrize(
    ("x", "y", "length", "refusal"),
    [
        ("n", "n", 0, None),
        ("2 * n", "n", 0, None),
        ("n + 1", "n", 1, None),
        ("n", "n - 2", 2, None),
        ("n", "n - 2", 0, "y has no shape"),
        ("n", 1, 0, "set y yourself"),
    ],
)
def test_nothing_is_guessed_of_other_kernels(tmp_path, queue, no_builds, x, y, length, refusal):
    spec = write_spec(tmp_path, args=[Y | {"shape": [y]}, X | {"shape": [x]}, COUNT])
    kernel = autotune.load(spec, queue)
    if refusal:
        with pytest.raises(CallError, match=f"x is empty.*{refusal}"):
            kernel(x=RAMP[:length])
    else:
        assert kernel(x=RAMP[:length]).shape == (0,)


def test_the_steps_of_a_plan_run_in_order(tmp_path, any_queue):
    source = """kernel void scale(global float *t, global float *x) {
        t[get_global_id(0)] = 3 * x[get_global_id(0)]; }
    kernel void shift(int n, global float *y, global float *t) {
        int i = 2 * get_global_id(0); y[i] = t[i] + n; y[i + 1] = t[i + 1]; }"""
    steps = [
        {"kernel": "scale", "args": ["t", "x"], "global": ["n"], "local": [32]},
        {"kernel": "shift", "args": ["n", "y", "t"], "global": ["n / 2"], "local": [8]},
    ]
    keys = dict.fromkeys(["kernel", "global", "pad", "params"]) | {"steps": steps}
    args = [Y, X, COUNT, Y | {"name": "t", "role": "scratch"}]
    kernel = autotune.load(write_spec(tmp_path, source=source, args=args, **keys), any_queue)
    x, y = cla.to_device(any_queue, RAMP), full(any_queue, 0)
    kernel(x=x, y=y, wait_for=[opened_soon(any_queue)])
    for result in y.get(), kernel(x=RAMP):
        assert (result == 3 * RAMP + np.resize([N, 0], N)).all()


def test_load_needs_no_symbols_of_pyopencl():
    """On Windows its extension exports no `cl*` function."""
    code = """import ctypes, numpy as np, pyopencl as cl
class Bare(ctypes.CDLL):
    def __getattr__(self, name):
        if name.startswith("cl"):
            raise AttributeError(name)
        return super().__getattr__(name)
ctypes.CDLL = Bare
import autotune
from autotune.backend.opencl import vendor
add = autotune.load("vecadd", cl.CommandQueue(autotune.context()))
print(vendor._api(), add(a=np.ones(2, "f"), b=np.ones(2, "f")))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None [2. 2.]\n"
