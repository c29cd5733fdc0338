"""What can be asked of a worker, and what it answers. All of it crosses as JSON and raw bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType
from typing import Any, Generic, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from autotune.backend.bench.ceilings import Ceilings
from autotune.backend.bench.compare import Tolerance
from autotune.backend.driver import Resources
from autotune.model.device import Device
from autotune.model.plan import Plan

VERSION = 6
Reply = TypeVar("Reply")


class Machine(NamedTuple):
    """What an agent says first."""

    cores: int
    memory: int
    boot: str
    """Changes with each reboot."""
    advice: str
    """How to install a runtime there."""
    relayed: bool = False
    """Whether the agent is here, and reaches it through a relay."""


class Item(NamedTuple):
    """Data that the agent keeps for its workers, so that it crosses once."""

    key: str
    value: Any
    blobs: Sequence[Any] = ()


class Held(NamedTuple):
    """One array of a problem. `initial` and `expected` are places among the item's blobs."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    initial: int | None
    expected: int | None = None
    tolerance: Tolerance = Tolerance()
    poison: int = 0xFF


class Arrays(NamedTuple):
    """The value of a problem's item."""

    held: tuple[Held, ...]
    resident: bool = False
    """Whether large ones are worth comparing on the device."""
    private: bool = False
    """Whether messages must leave their values out."""


class Task(NamedTuple):
    """A plan, and the keys under which workers keep its build and its source."""

    build: str
    source: str
    plan: Plan


class Anchor(NamedTuple):
    """A config whose time is known, to be timed beside another."""

    task: Task
    time_ms: float
    best_ms: float


class Built(NamedTuple):
    resources: tuple[Resources, ...]
    """Of each of the plan's `kernels`."""
    compile_ms: float
    jit_ms: float = 0.0


class Checked(NamedTuple):
    compile_ms: float
    bench_ms: float
    spill_bytes: int | None
    time_ms: float | None
    drift: float
    shares: tuple[float, ...] = ()
    """Of the time, for each of the spec's steps up to the last that ran. Empty for one launch."""
    blobs: Any = ()
    """The outputs, if they were asked for."""


class Overhead(NamedTuple):
    overhead_ms: float
    honest: bool
    """Whether event times agree with the host's clock."""

    @property
    def timer(self) -> str:
        return "events" if self.honest else "host clock"


class Metered(NamedTuple):
    meter: str
    run_s: float
    """What one sustained run takes."""


class Request(Generic[Reply]):
    @property
    def tasks(self) -> list[Task]:
        """Those among its fields, and in its anchor or its rivals."""
        values = vars(self).values()
        parts = (part for value in values if isinstance(value, tuple) for part in value)
        return [value for value in (*values, *parts) if isinstance(value, Task)]


@dataclass(frozen=True)
class ListDevices(Request[tuple[Device, ...]]):
    pass


@dataclass(frozen=True)
class Open(Request[None]):
    prove: bool = False
    """Whether to build and run a trivial kernel too."""


@dataclass(frozen=True)
class MeasureCeilings(Request[Ceilings]):
    full: bool


@dataclass(frozen=True)
class Build(Request[Built]):
    task: Task
    share: bool = False
    """Whether to leave the result where the worker that launches will find it."""


@dataclass(frozen=True)
class Check(Request[Checked]):
    """Launch on restored arrays, and fail unless all is as expected."""

    task: Task
    timed: bool = False
    anchor: Anchor | None = None
    outputs: bool = False
    """Whether to send the outputs back, in place of comparing them."""
    poison: int | None = None
    """Which of `other_poisons` to use."""


@dataclass(frozen=True)
class Rounds(Request[tuple[tuple[float, ...], ...]]):
    """Time checked configs in turn, in a new order each round."""

    rivals: tuple[Task, ...]
    count: int
    seed: int


@dataclass(frozen=True)
class OpenMeter(Request[Metered]):
    named: str
    """The file that the user has chosen, if any."""


@dataclass(frozen=True)
class Sustain(Request[tuple[tuple[float, ...], ...]]):
    """Run checked configs in turn, each for a while, for the joules of a launch."""

    rivals: tuple[Task, ...]
    count: int
    meter: str


@dataclass(frozen=True)
class MeasureOverhead(Request[Overhead]):
    task: Task
    count: int


@dataclass(frozen=True)
class Trace(Request[tuple[tuple[int, ...], ...]]):
    """For each launch of each step, the host's clock around it, then the event's if that is honest."""

    task: Task
    count: int


@dataclass(frozen=True)
class Simulate(Request[None]):
    """One launch on bare buffers, for a simulator that watches it."""

    task: Task


REQUESTS: dict[str, Any] = {kind.__name__: kind for kind in Request.__subclasses__()}


def reply_type(request: Request[Any]) -> Any:
    return get_args(type(request).__orig_bases__[0])[0]  # type: ignore[attr-defined]


@cache
def decoder(kind: Any) -> Callable[[Any], Any]:
    """From JSON to a value of this type. It raises TypeError or ValueError for anything else."""
    kind = NoneType if kind is None else kind
    parts = [decoder(part) for part in get_args(kind) if part not in (..., NoneType)]
    if get_origin(kind) is tuple:
        return lambda data: tuple(map(parts[0], data))
    if parts:  # or None
        return lambda data: None if data is None else parts[0](data)
    if kind is Any or issubclass(kind, Enum):
        return (lambda data: data) if kind is Any else kind
    if hasattr(kind, "_fields") or is_dataclass(kind):
        names = getattr(kind, "_fields", None) or [field.name for field in fields(kind)]
        each = {name: decoder(get_type_hints(kind)[name]) for name in names}
        return lambda data: kind(**{n: each[n](value) for n, value in _named(names, data)})

    def plain(data: Any) -> Any:
        if type(data) is not kind and (kind, type(data)) != (float, int):
            raise TypeError(f"expected {kind.__name__}, not {type(data).__name__}")
        return data

    return plain


def _named(names: Any, data: Any) -> Any:
    return data.items() if isinstance(data, dict) else zip(names, data, strict=True)
