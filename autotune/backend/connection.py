"""The one way to a device. Nothing on this side of it calls a driver."""

from __future__ import annotations

import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from enum import StrEnum
from typing import Any, NamedTuple

from autotune.backend import launchers
from autotune.backend.link import Link
from autotune.backend.protocol import Item, ListDevices, Open, Reply, Request, Task
from autotune.backend.relay import adb
from autotune.clock import Clock, Expired
from autotune.errors import DeviceError, Interrupted
from autotune.model.device import Device, Kind
from autotune.model.failure import Failure
from autotune.model.plan import Plan
from autotune.model.thermal import Heat, Reading

_MAX_BUILDERS = 14
_MAX_RELAYED_BUILDERS = 3
"""More would heat a phone, and half of its cores are slow."""
_BUILDER_BYTES = 1 << 30
_numbers = itertools.count()


class Pool(StrEnum):
    """Which workers take a request. Each pool takes its requests in order."""

    RUN = "run"
    """The one that times."""
    BUILD = "build"
    FRESH = "fresh"
    """One that builds from source as the runtime does, and has timed nothing."""
    REFERENCE = "reference"


class Deadlines(NamedTuple):
    """Seconds. These serve until the baseline has shown what to expect."""

    launch: float = 30.0
    build: float = 120.0
    open: float = 120.0


class LinkDown(DeviceError):
    """And there is no more time to wait for it."""


class Connection(AbstractContextManager["Connection"]):
    """To one device. No worker outlives its `with` block."""

    def __init__(self, link: Link, index: int = 0, device: Device | None = None) -> None:
        self._link, self.index, self.device = link, index, device or Device()
        self.remote, self.machine = link.remote, link.machine
        self._routing = threading.RLock()
        self._aborted, self._sources = threading.Event(), dict[str, Item]()
        self.builds: set[str] = set()
        """Those that need no builder again, whatever the size."""
        self._environments: dict[str, dict[str, str]] = {}
        self.begin({})

    def __exit__(self, *_: object) -> None:
        self._link.close()

    @property
    def builders(self) -> int:
        """A GPU leaves two cores to the command and the launches; a CPU builds only when idle."""
        cores = self.machine.cores
        spare = cores if self.device.is_cpu or cores <= 2 else cores - 2
        most = _MAX_RELAYED_BUILDERS if self.machine.relayed else _MAX_BUILDERS
        return max(1, min(spare, self.machine.memory // _BUILDER_BYTES, most))

    @property
    def lost_at(self) -> float | None:
        """Since when the link to its board or phone is down, by `time.monotonic`."""
        return self._link.lost_at if self.remote else None

    @property
    def reading(self) -> Reading:
        """The latest."""
        readings = self._link.readings if self.machine.relayed else ()
        return readings[-1][1] if readings else Reading()

    def sense(self, expired: Expired | None = None) -> Reading | None:
        """How hot it is now, or was last if it is too slow to say. None unless behind a relay."""
        with self._routing:
            self._fail_over()
            if not self.machine.relayed:
                return None
            future = self._link.sense()
        self.wait([future], until=lambda: self._fail_over() or bool(expired and expired()))
        return future.result() if future.done() else self.reading

    def heat_since(self, began: float) -> Heat | None:
        """`began` is by `time.monotonic`."""
        if not (self.machine.relayed and (readings := list(self._link.readings))):
            return None
        first = max(0, sum(at <= began for at, _ in readings) - 1)
        since = [(max(0.0, at - began), reading) for at, reading in readings[first:]]
        return Heat.of(since, time.monotonic() - began)

    def begin(
        self,
        hints: Mapping[str, str],
        timeout: float | None = None,
        clock: Clock | None = None,
        twins: Sequence[Connection] = (),
    ) -> None:
        """For a new spec: its context hints, and the deadline of a launch if the user gave one.

        If the link is lost, one of `twins` takes its place. Else it is waited for while `clock` runs.
        """
        self._hints, self._timeout = dict(hints), timeout
        self._clock, self._twins = clock or Clock(), twins
        self._deadlines = Deadlines(timeout or Deadlines().launch)

    def expect(self, launch_s: float, build_s: float) -> None:
        """Let the deadlines follow what a correct config has taken."""
        self._deadlines = Deadlines(self._timeout or 1 + 20 * launch_s, 30 + 20 * build_s)

    def task(self, source: str, plan: Plan) -> Task:
        key = f"source:{hash(source)}"
        self._sources.setdefault(key, Item(key, source))
        facts = key, plan.options, plan.kernels
        return Task(f"build:{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}", key, plan)

    def note_built(self, task: Task) -> None:
        self.builds.add(task.build)

    def submit(
        self,
        request: Request[Reply],
        data: Item | None = None,
        pool: str = Pool.RUN,
        **deadlines: float,
    ) -> Future[Reply]:
        """`data` is the problem that it is about. Its future may raise `Failure`."""
        items = [*filter(None, [data]), *(self._sources[task.source] for task in request.tasks)]
        # Only the timing worker takes the builders' binaries; a check builds as the runtime does.
        binaries = [task.build for task in request.tasks if pool is Pool.RUN]
        header = {
            "pool": pool,
            "width": self.builders if pool is Pool.BUILD else 1,
            "env": self._environments.get(pool, {}),
            "times": pool is Pool.RUN,
            "hints": self._hints,
            "deadlines": self._deadlines._replace(**deadlines)._asdict(),
            "data": data and data.key,
            "needs": [item.key for item in items] + binaries,
        }
        with self._routing:
            self._fail_over()
            return self._link.request(request, header | {"device": self.index}, items)

    def _fail_over(self) -> bool:
        """Trade a lost link for a twin's. Says whether it did."""
        if not self.lost_at:
            return False
        with self._routing:
            twin = next((twin for twin in self._twins if not twin.lost_at), None)
            if not (twin and self.lost_at):
                return False
            self._link.hand_over(twin._link, twin.index)
            ours, theirs = vars(self), vars(twin)
            for name in ("_link", "index", "remote", "machine", "builds"):
                ours[name], theirs[name] = theirs[name], ours[name]
            return True

    def wait(
        self,
        futures: Collection[Future[Any]],
        expired: Expired | None = None,
        until: Callable[[], bool] = bool,
    ) -> None:
        """Until one of them is done, or `until` says so."""
        while not (wait(futures, 0.1, FIRST_COMPLETED).done or until()):
            if self._aborted.is_set() or (expired and expired()):
                raise Interrupted
            ctrl_c = self._clock.interrupted()
            if self.lost_at:
                hopeless = (ctrl_c or self._clock.left() <= 0) and not self._fail_over()
            else:
                hopeless = bool(ctrl_c and self.remote and self._link.is_silent())
            if hopeless:
                raise LinkDown(
                    f"{self.remote}: gave no answer by {'Ctrl-C' if ctrl_c else 'the time limit'}, so "
                    "no winner could be checked. Connect it and run this again; finished trials are kept"
                )

    def result(self, future: Future[Reply], expired: Expired | None = None) -> Reply:
        while not future.done():
            self.wait([future], expired, self._fail_over)
        return future.result()

    def call(
        self, request: Request[Reply], data: Item | None = None, pool: Pool = Pool.RUN
    ) -> Reply:
        return self.result(self.submit(request, data, pool))

    def call_once(
        self,
        request: Request[Reply],
        env: Mapping[str, str],
        data: Item | None = None,
        expired: Expired | None = None,
    ) -> Reply:
        """In a worker of its own, with these environment variables. An empty one is removed."""
        self._environments[pool := f"once:{next(_numbers)}"] = dict(env)
        try:
            return self.result(self.submit(request, data, pool, **Deadlines()._asdict()), expired)
        finally:
            self._link.stop(pool, idle=True)
            if data:
                self.release(data)

    def release(self, data: Item) -> None:
        """Free it in the workers. It is sent again if it is used again."""
        self._link.drop(data.key)

    def cancel(self, pool: Pool) -> None:
        """Forget a pool's requests, and kill the workers that are at them."""
        self._link.stop(pool, idle=False)

    def restart(self, pool: Pool) -> None:
        """The same, so that its next request gets a new worker."""
        self._link.stop(pool, idle=True)

    def abort(self) -> None:
        """End every wait, in whichever thread."""
        self._aborted.set()


def _mend(link: Link) -> str:
    if (link.remote or "").startswith(adb.SCHEME):
        return "use a phone whose maker ships an OpenCL driver, as none can be added to one"
    return f"install your GPU's driver, or for the CPU {link.machine.advice}"


def _list(link: Link, env: Mapping[str, str] | None = None) -> tuple[Device, ...]:
    try:
        lister = Connection(link)
        found = lister.call_once(ListDevices(), env) if env else lister.call(ListDevices())
    except Failure as failure:
        raise DeviceError(f"a driver failed while the devices were listed: {failure}") from None
    if not found:
        place = f"{link.remote} has" if link.remote else "there is"
        raise DeviceError(f"{place} no OpenCL device; {_mend(link)}")
    return found


def _preference(device: Device) -> tuple[object, ...]:
    power = device.shared_memory, -device.global_mem_size, -device.compute_units
    return list(Kind).index(device.kind), power if device.kind == Kind.GPU else device.profile.rank


def _fits(index: int, device: Device, wanted: str | Device | None) -> bool:
    """The simulator has to be asked for by name."""
    if wanted is None or isinstance(wanted, Device):
        return device.identity == wanted.identity if wanted else device.kind != Kind.SIMULATOR
    if wanted.isdecimal() and len(wanted) < 3:
        return index == int(wanted)
    if (word := wanted.lower()) in (Kind.GPU, Kind.CPU):
        return device.kind == word
    names = device.device_name, device.board_name, device.platform_name, device.driver_version
    return word in "\n".join((*names, device.hardware, device.driver)).lower()


def _choose(link: Link, wanted: str | Device | None, taken: Collection[int] = ()) -> Connection:
    """The best matching device that works."""
    devices, faults = list(enumerate(_list(link))), []
    fitting = (pair for pair in devices if _fits(*pair, wanted))
    for index, device in sorted(fitting, key=lambda pair: (pair[0] in taken, _preference(pair[1]))):
        try:
            (connection := Connection(link, index, device)).call(Open(prove=device.is_cpu))
        except Failure as failure:
            faults.append(f"\n  {index}: {device.device_name}: {failure}")
        else:
            return connection
    if faults or wanted is None:
        why = "".join(faults) or " there is only a simulator"
        raise DeviceError(f"no OpenCL device works:{why}\nTo get one, {_mend(link)}")
    known = "".join(f"\n  {at}: {d.device_name} ({d.driver})" for at, d in devices)
    name = wanted.device_name if isinstance(wanted, Device) else wanted
    raise DeviceError(f"no device matches '{name}'; give an index or part of a name:{known}")


def connect(
    device: Any = None,
    remote: str | None = None,
    remote_python: str = "python3",
    taken: Collection[int] = (),
) -> Connection:
    """`device` is an index, part of a name, or a pyopencl device, queue or context."""
    if not (device is None or isinstance(device, str | int | Device)):
        from autotune.backend.opencl.discover import described

        device = described(device)
    with ExitStack() as on_failure:
        link = on_failure.enter_context(closing(Link(launchers.to(remote, remote_python))))
        connection = _choose(link, str(device) if isinstance(device, int) else device, taken)
        on_failure.pop_all()
    return connection


@contextmanager
def connect_all(
    devices: Sequence[Any], remotes: Sequence[str], python: str
) -> Iterator[list[Connection]]:
    """To each device on each board, or on this machine."""
    found: dict[tuple[str | None, int], Connection] = {}
    places: Collection[str | None] = dict.fromkeys(remotes) or [None]
    boards = any(not remote.startswith(adb.SCHEME) for remote in remotes)
    with ExitStack() as stack:
        for remote, wanted in itertools.product(places, devices or [None]):
            own = python
            if remote and remote.startswith(adb.SCHEME):  # one phone may be named in two ways
                own = "python3" if boards else python
                remote = launchers.to(remote, own).remote
            taken = [index for place, index in found if place == remote]
            connection = stack.enter_context(connect(wanted, remote, own, taken))
            found.setdefault((remote, connection.index), connection)
        yield list(found.values())


def connect_to_simulator(env: Mapping[str, str]) -> Connection:
    """For `call_once`, with the same `env`."""
    with ExitStack() as on_failure:
        link = on_failure.enter_context(closing(Link(launchers.to(None))))
        for index, device in enumerate(_list(link, env)):
            if device.kind == Kind.SIMULATOR:
                on_failure.pop_all()
                return Connection(link, index, device)
    raise DeviceError("it is not installed")


def list_devices(remote: str | None, remote_python: str) -> tuple[Sequence[Device], int | None]:
    """All of them, and the index of the default one if any works."""
    with closing(Link(launchers.to(remote, remote_python))) as link:
        found = _list(link)
        with suppress(DeviceError):
            return found, _choose(link, None).index
    return found, None
