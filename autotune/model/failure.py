"""How a config can end."""

from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import NamedTuple

from autotune.errors import AutotuneError


class Word(StrEnum):
    """An enum that users see, print and compare as plain text."""

    __repr__ = str.__repr__


class Status(Word):
    """Those of the T4 format."""

    CORRECT = "correct"
    WRONG = "correctness"
    COMPILE = "compile"
    CRASH = "runtime"
    TIMEOUT = "timeout"
    REFUSED = "constraints"


class Mismatch(NamedTuple):
    """The first wrong element of an array."""

    message: str
    name: str
    at: int
    got: float
    share: float
    """Of the elements that were compared, how many are wrong."""


@dataclass(eq=False)
class Failure(AutotuneError):
    status: Status
    message: str
    _: KW_ONLY
    fatal: bool = False
    """The worker can no longer be trusted."""
    build_failed: bool = False
    """Every config of this build would fail too."""
    family: bool = False
    """The fault is in the code, so no other local size would mend it."""
    max_group: int | None = None
    mismatch: Mismatch | None = None

    def __str__(self) -> str:
        return self.message

    @property
    def will_recur(self) -> bool:
        """False where a busy machine or an unsteady driver may be to blame, and not the config."""
        return self.status not in (Status.TIMEOUT, Status.CRASH)
