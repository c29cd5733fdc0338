"""What a capture and `apply` tell their users."""

from typing import NamedTuple

from autotune.capture.log import Launch
from autotune.tuning.folder import Captured, Site

WAITING = "it is recorded, but there was no room for its spec"


class Row(NamedTuple):
    """What became of the launches of one shape."""

    launch: Launch
    spec: str
    reason: str
    """Why it has no spec."""


class Decision(NamedTuple):
    spec: str
    captured: Captured
    site: Site
    local: tuple[int, ...] = ()
    """Empty if the launch stays as it is."""
    gain: float = 1.0
    reason: str = ""
