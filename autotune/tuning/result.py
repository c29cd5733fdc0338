"""What a job found."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.model.device import Device
from autotune.model.failure import Status
from autotune.model.thermal import Heat
from autotune.model.trial import Config, Size, Trial
from autotune.search import Stop

if TYPE_CHECKING:
    import optuna


@dataclass(frozen=True)
class Timed:
    config: Config
    time_ms: float


@dataclass(frozen=True)
class Energy:
    """Of one launch, in a sustained run."""

    meter: str
    joules: float
    baseline_joules: float
    saving: float
    """The baseline's joules over the best config's; exactly 1.0 unless that is beyond noise."""
    interval: tuple[float, float]


@dataclass(frozen=True)
class Choice:
    config: Config
    share: float
    """Of the timed sizes at which it is chosen."""
    cost: str


@dataclass(frozen=True)
class Ranged:
    """What is stored for a range of sizes."""

    size: Size
    """As it is typed."""
    choices: list[Choice]
    sizes: int
    searches: int
    trials: int
    seconds: float
    mean: float
    worst: float
    """Over the timed sizes: the chosen config's time, in those of the fastest leader there."""


@dataclass(frozen=True)
class Result:
    """One spec at one size on one device. `best` is None if no config was correct."""

    kernel: str
    device: Device
    size: Size
    trials: list[Trial]
    resumed: int = 0
    """How many of the trials, from the first, are from earlier runs."""
    stopped: Stop = Stop.INTERRUPTED
    strategy: Any = field(default="auto", repr=False)
    seconds: float = 0.0
    best: Timed | None = None
    baseline: Timed | None = None
    speedup: float = 1.0
    """Exactly 1.0 unless the gain is beyond noise."""
    interval: tuple[float, float] = (1.0, 1.0)
    gbs: float | None = None
    gflops: float | None = None
    overhead_ms: float | None = None
    """What the driver adds to one launch, as the host sees it."""
    timer: str = ""
    sanitizer: str = "not run"
    lend: Config | None = None
    notes: list[str] = field(default_factory=list)
    file: Path | None = None
    error: str | None = None
    """Why the result could not be stored."""
    steps: tuple[str, ...] = ()
    """The names of a pipeline's steps, in the order of each trial's `shares`."""
    heat: Heat | None = None
    """How hot a phone was."""
    energy: Energy | None = None
    range: Ranged | None = None
    """If this size stands in the middle of one."""

    @cached_property
    def study(self) -> optuna.Study:
        """The trials, with each that was later found wrong as failed."""
        from autotune.search.study import make_study

        return make_study(self.trials, self.strategy)

    @property
    def failures(self) -> dict[str, int]:
        return dict(Counter(t.status for t in self.trials if t.status != Status.CORRECT))

    def as_json(self) -> dict[str, Any]:
        data = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        trials, device = list(map(trial_json, self.trials)), self.device
        for trial in trials[: self.resumed]:
            trial["resumed"] = True
        return data | {
            "device": {"hardware": device.hardware, "driver": device.driver} | device.identity,
            "trials": trials,
            "best": self.best and vars(self.best),
            "baseline": self.baseline and vars(self.baseline),
            "heat": self.heat and self.heat.as_json(),
            "energy": self.energy and vars(self.energy),
            "range": self.range and asdict(self.range),
            "failures": self.failures,
            "file": self.file and str(self.file),
        }


def trial_json(trial: Trial) -> dict[str, Any]:
    always = ("config", "status", "time_ms")
    return {
        name: value
        for name, value in vars(trial).items()
        if name in always
        or (value not in (None, "", (), []) and name not in ("build_failed", "max_group"))
    }
