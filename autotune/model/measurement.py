"""What timing configs against each other gives."""

from dataclasses import dataclass

from autotune.model.failure import Word
from autotune.model.trial import Config, Size

MIN_GAIN = 1.02
"""Two builds of the same code can differ by about this much for as long as they are loaded."""


@dataclass(frozen=True)
class Ratio:
    """How many times faster one config is than another, with an interval of at least 95%."""

    value: float = 1.0
    low: float = 1.0
    high: float = 1.0

    @property
    def is_gain(self) -> bool:
        return self.low > MIN_GAIN

    @property
    def is_settled(self) -> bool:
        return self.is_gain or self.high < 1.04


@dataclass(frozen=True)
class Outcome:
    """In a final by energy, its times are joules."""

    config: Config
    time_ms: float
    spread: float
    baseline_ms: float
    ratio: Ratio

    @property
    def speedup(self) -> float:
        return self.ratio.value if self.ratio.is_gain else 1.0


class Standing(Word):
    OK = "ok"
    CARRIED = "carried"
    """Over from another driver."""
    REGRESSION = "regression"
    WRONG = "wrong"


@dataclass(frozen=True)
class Verdict:
    """On a stored entry that was measured again."""

    kernel: str
    size: Size
    status: Standing
    stored_ms: float
    time_ms: float | None = None
    detail: str = ""
    title: str = ""
    """Its size, and any range or objective."""
