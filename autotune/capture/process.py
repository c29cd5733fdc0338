"""Running a user's program so that its streams, signals and exit status are its own."""

from __future__ import annotations

import io
import os
import resource
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from autotune.errors import AutotuneError

_PASSED = {
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")
}
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ


def _cannot_run(command: Sequence[str], problem: OSError) -> AutotuneError:
    return AutotuneError(f"{command[0]}: cannot be run: {problem.strerror}")


def _uncoerced(variables: Mapping[str, str]) -> dict[str, str]:
    """In the C locale, Python sets LC_CTYPE for itself as it starts. The program gets the caller's."""
    given = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    pairs = (entry.partition("=")[::2] for entry in given if entry.startswith("LC_CTYPE="))
    return {name: value for name, value in variables.items() if name != "LC_CTYPE"} | dict(pairs)


def run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Its exit status, or minus the signal that ended it. Call it before any thread is started."""
    watched = {*_PASSED, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    try:
        child = os.posix_spawnp(
            command[0],
            [*command],
            _uncoerced({**os.environ, **variables}),
            setsigmask=mask,
            setsigdef=_IGNORED_BY_PYTHON,
        )
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            got = signal.sigtimedwait(watched, 0.5)
            # What a terminal sends has a positive code, and has reached the program as well.
            if got and got.si_signo in _PASSED and got.si_code <= 0 and got.si_pid != child:
                os.kill(child, got.si_signo)
        while signal.sigtimedwait(_PASSED, 0):
            pass
        return os.waitstatus_to_exitcode(ended[1])
    except OSError as problem:
        raise _cannot_run(command, problem) from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _flush() -> None:
    try:
        sys.stderr.flush()
    except OSError:  # it is on a full disk. Python would try again at its end, and exit with 120
        sys.stderr = io.StringIO()


def end_as(status: int) -> NoReturn:
    """As the program has ended."""
    _flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    _flush()
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], [*command], _uncoerced(variables))
    except OSError as problem:
        raise _cannot_run(command, problem) from None
