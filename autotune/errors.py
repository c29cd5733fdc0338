"""Every error that autotune raises on purpose."""

from collections.abc import Iterable, Sequence
from typing import Any


class AutotuneError(Exception):
    """The root. Its message names the file, the field and the mend."""

    results: Sequence[Any] = ()
    """From `tune`: what it found all the same."""


class SpecError(AutotuneError, ValueError):
    """A spec, size, recording or other input is wrong."""


class DeviceError(AutotuneError):
    """No usable device, or no way to reach it."""


class DatabaseError(AutotuneError):
    """A database cannot be read or written."""


class CallError(AutotuneError, ValueError, TypeError):
    """The arguments of a call do not fit the spec."""


class NotTunedError(AutotuneError, LookupError):
    """No config is known to be right, or a strict lookup found no exact entry."""


class Interrupted(AutotuneError):
    """A wait was given up: after a Ctrl-C, when the time was up, or as its request was cancelled."""


class InternalError(RuntimeError):
    """A bug in autotune. It is no `AutotuneError`, so that nothing takes it for a config's fault."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The mend for an unknown word: the nearest known one, or else all of them."""
    from difflib import get_close_matches

    words = {name.lower(): name for name in known}
    if close := get_close_matches(word.lower(), words, n=1):
        return f"did you mean '{words[close[0]]}'?"
    return f"use one of: {', '.join(words.values())}" if words else "none is defined"
