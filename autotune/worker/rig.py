"""One device, reached through its agent."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from autotune.clock import Expired
from autotune.errors import AutotuneError, DeviceError
from autotune.launch import Launch
from autotune.opencl.device import Device
from autotune.opencl.failure import Failure
from autotune.worker import start
from autotune.worker.link import Item, Link
from autotune.worker.wire import Header, Message

_MAX_BUILDERS = 14
_BUILDER_BYTES = 1 << 30


class Interrupted(AutotuneError):
    """A wait was given up, after a Ctrl-C or when the time was up."""


class Deadlines(NamedTuple):
    """Seconds. These serve until the baseline has shown what to expect."""

    launch: float = 30.0
    build: float = 120.0
    open: float = 120.0


class Task(NamedTuple):
    """A launch, and the keys under which workers keep its build and its source."""

    build: str
    source: str
    launch: Launch


class Rig:
    def __init__(self, link: Link, index: int, device: Device) -> None:
        self.link, self.index, self.device = link, index, device
        self.hints: Mapping[str, str] = {}
        self.deadlines = Deadlines()
        self.abort = threading.Event()
        """Ends every wait, in whichever thread."""
        self.built: set[str] = set()
        """The builds that need no builder again, whatever the size."""
        self._sources: dict[str, Item] = {}

    @property
    def builders(self) -> int:
        """A GPU leaves two cores to the command and the launches; a CPU builds only when idle."""
        cores, memory = int(self.link.machine["cores"]), int(self.link.machine["memory"])
        spare = cores if self.is_cpu or cores <= 2 else cores - 2
        return max(1, min(spare, memory // _BUILDER_BYTES, _MAX_BUILDERS))

    @property
    def is_cpu(self) -> bool:
        return self.device.kind in ("cpu", "simulator")

    def task(self, source: str, kernel: str, launch: Launch) -> Task:
        key = f"source:{kernel}:{hash(source)}"
        if key not in self._sources:
            self._sources[key] = Item(key, {"text": source, "kernel": kernel})
        digest = hashlib.sha256(repr((key, launch.options)).encode()).hexdigest()[:24]
        return Task(f"build:{digest}", key, launch)

    def request(
        self,
        op: str,
        pool: str = "run",
        *,
        deadlines: Deadlines | None = None,
        env: Mapping[str, str] | None = None,
        **arguments: Any,
    ) -> Future[Message]:
        """Have a worker of `pool` run `Server.op_<op>`, sending the items and tasks it needs."""
        values = [
            v for value in arguments.values() for v in (value if type(value) is list else [value])
        ]
        tasks = [value for value in values if isinstance(value, Task)]
        items = [value for value in values if isinstance(value, Item)]
        items += [self._sources[task.source] for task in tasks]
        # Only the timing worker takes the builders' binaries; a check builds as the runtime does.
        binaries = [task.build for task in tasks if pool == "run"]
        header: Header = {
            "op": op,
            "pool": pool,
            "width": self.builders if pool == "build" else 1,
            "env": dict(env or {}),
            "device": self.index,
            "hints": dict(self.hints),
            "deadlines": (deadlines or self.deadlines)._asdict(),
            "needs": [item.key for item in items] + binaries,
            "arguments": {k: v.key if isinstance(v, Item) else v for k, v in arguments.items()},
        }
        return self.link.request(header, items)

    def wait(self, futures: Collection[Future[Message]], expired: Expired | None = None) -> None:
        """Until one of them is done."""
        while not wait(futures, 0.1, FIRST_COMPLETED).done:
            if self.abort.is_set() or (expired and expired()):
                raise Interrupted

    def result(self, future: Future[Message], expired: Expired | None = None) -> Message:
        self.wait([future], expired)
        return future.result()

    def call(self, op: str, pool: str = "run", **keywords: Any) -> Header:
        return self.result(self.request(op, pool, **keywords))[0]


def list_devices(link: Link, env: Mapping[str, str] | None = None) -> list[Device]:
    try:
        found = Rig(link, 0, Device()).call("devices", env=env)["devices"]
    except Failure as failure:
        raise DeviceError(f"a driver failed while the devices were listed: {failure}") from None
    if not found:
        place = f"{link.remote} has" if link.remote else "there is"
        raise DeviceError(
            f"{place} no OpenCL device; install your GPU's driver, "
            f"or for the CPU {link.machine['advice']}"
        )
    return [Device.from_mapping(fields) for fields in found]


def _preference(device: Device) -> tuple[object, ...]:
    if device.kind == "gpu":
        return 0, device.shared_memory, -device.global_mem_size, -device.compute_units
    order = ("cpu", "other", "simulator").index(device.kind)
    return 1 + order, not device.is_embedded_pocl, device.platform_name == "rusticl"


def _matching(devices: list[Device], wanted: str | Device | None) -> list[int]:
    """The devices that fit, best first. The simulator has to be asked for by name."""
    order = sorted(range(len(devices)), key=lambda index: _preference(devices[index]))
    if isinstance(wanted, Device):
        return [index for index in order if devices[index].identity == wanted.identity]
    if wanted is None:
        return [index for index in order if devices[index].kind != "simulator"]
    if wanted.isdecimal() and len(wanted) < 3:
        return [index for index in order if index == int(wanted)]

    def names(device: Device) -> str:
        return "\n".join(
            (
                device.device_name,
                device.board_name,
                device.platform_name,
                device.hardware,
                device.driver,
                device.driver_version,
            )
        )

    word = wanted.lower()
    return [
        i
        for i in order
        if (
            devices[i].kind == word if word in ("gpu", "cpu") else word in names(devices[i]).lower()
        )
    ]


def choose(link: Link, wanted: str | Device | None, taken: Collection[int] = ()) -> Rig:
    """The best matching device that works."""
    devices, faults = list_devices(link), []
    for index in sorted(_matching(devices, wanted), key=lambda index: index in taken):
        rig = Rig(link, index, devices[index])
        try:
            rig.call("probe" if rig.is_cpu else "open")
        except Failure as failure:
            faults.append(f"\n  {index}: {rig.device.device_name}: {failure}")
        else:
            return rig
    if faults or wanted is None:
        raise DeviceError(
            f"no OpenCL device works:{''.join(faults) or ' there is only a simulator'}\n"
            f"Install your GPU's driver, or for the CPU {link.machine['advice']}"
        )
    known = "".join(f"\n  {at}: {d.device_name} ({d.driver})" for at, d in enumerate(devices))
    name = wanted.device_name if isinstance(wanted, Device) else wanted
    raise DeviceError(f"no device matches '{name}'; give an index or part of a name:{known}")


def connect(remote: str | None = None, python: str = "python3") -> Link:
    return Link(start.over_ssh(remote, python) if remote else start.local())


@contextmanager
def open_rigs(
    devices: Sequence[str | Device | None] = (),
    remotes: Sequence[str] = (),
    python: str = "python3",
) -> Iterator[list[Rig]]:
    """Each device on each board, or on this machine. No worker outlives the block."""
    rigs: list[Rig] = []
    with ExitStack() as stack:
        for remote in dict.fromkeys(remotes) or [None]:
            taken: list[int] = []
            for wanted in devices or [None]:
                rig = choose(stack.enter_context(closing(connect(remote, python))), wanted, taken)
                if rig.index not in taken:
                    taken.append(rig.index)
                    rigs.append(rig)
        yield rigs


@contextmanager
def open_rig(
    device: Any = None, remote: str | None = None, remote_python: str = "python3"
) -> Iterator[Rig]:
    with open_rigs([selector(device)], [remote] if remote else [], remote_python) as rigs:
        yield rigs[0]


def selector(device: Any) -> str | Device | None:
    """What `choose` takes, from an index, a name, or a pyopencl device, queue or context."""
    if device is None or isinstance(device, str | Device):
        return device
    if isinstance(device, int):
        return str(device)
    from autotune.opencl.discover import described

    return described(device)
