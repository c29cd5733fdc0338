"""Configs, trials, and the one seam between the search and whatever runs configs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from autotune.model.failure import Failure, Status

Value = int | float | str | None
Config = dict[str, Value]
Size = dict[str, int | str]


def show(values: Mapping[str, object]) -> str:
    """A size or config as people type it: `n=4096,k=3`."""
    return ",".join(f"{name}={'NULL' if v is None else v}" for name, v in values.items())


def key_of(values: Mapping[str, object]) -> tuple[tuple[str, object], ...]:
    """A hashable form of a size or config that ignores the order of its names."""
    return tuple(sorted(values.items()))


class Race(NamedTuple):
    """Other devices' configs, to be timed against the default."""

    rivals: tuple[Config, ...]
    sound: tuple[bool, ...]
    """For each, whether its own device would run it at this size with no check."""
    exact: bool
    """Whether any was tuned at this very size."""


@dataclass(frozen=True)
class Trial:
    """What became of one config."""

    config: Config
    status: Status
    time_ms: float | None = None
    message: str = ""
    compile_ms: float = 0.0
    """What its build cost; 0 if an earlier trial paid for it."""
    bench_ms: float = 0.0
    """What the rest cost: checking, timing, and any compile at launch."""
    drift: float = 1.0
    """How much slower than at first the anchor ran; `time_ms` is corrected for it."""
    spill_bytes: int | None = None
    build_failed: bool = False
    """The failure belongs to the build, so every config that shares the build would fail too."""
    max_group: int | None = None
    """The largest work group that its build allows, where that is below the device's limit."""
    shares: Sequence[float] = ()
    """Of a pipeline's time, for each of the spec's steps up to the last that ran."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shares", tuple(self.shares))  # JSON gives a list

    @classmethod
    def failed(cls, config: Config, failure: Failure) -> Trial:
        facts: Any = {"build_failed": failure.build_failed, "max_group": failure.max_group}
        return cls(config, failure.status, message=failure.message, **facts)


class Evaluator(Protocol):
    """Turns configs into trials. Local devices, boards and replays all fit."""

    @property
    def builders(self) -> int:
        """How many builds are worth having in flight."""

    @property
    def depth(self) -> int:
        """How many configs of finished builds are worth having in flight; 0 if launches must wait
        for builds, so that each config takes a builder's place."""

    def submit(self, configs: Sequence[Config]) -> None:
        """Start on these configs, without waiting."""

    def collect(self) -> list[Trial]:
        """Wait until at least one submitted config is done, and return all that are."""

    def elapsed(self) -> float:
        """Seconds since the evaluator was made. A replay's clock is simulated."""
