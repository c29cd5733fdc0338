"""A worker's process: forked where that is safe, as a restart then costs no imports, or else run anew."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from autotune.backend import deadline, wire
from autotune.backend.deadline import Deadline
from autotune.backend.wire import Header, Message
from autotune.backend.worker import serve

_LINUX = sys.platform in ("linux", "android")
_PR_SET_PDEATHSIG = 1
_MAX_OUTPUT = 2000
_MAX_FILES = 1024
_RESUME = "from autotune.backend.process import resume; resume()"


class Process:
    """`prelude` is Python that makes autotune importable."""

    def __init__(self, first: Header, store: dict[str, Message], prelude: str) -> None:
        self.request: Header | None = None
        self.served = 0
        self._files = ExitStack()
        self._output = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        (requests, self.requests), (self.replies, replies) = os.pipe(), os.pipe()
        streams = wire.widen(requests), wire.widen(replies), self._output.fileno()
        self._child: subprocess.Popen[bytes] | None = None
        self.holds: set[str] = set()
        # Apple's frameworks do not survive a fork.
        if _LINUX and hasattr(os, "fork") and os.environ.get("AUTOTUNE_WORKERS") != "exec":
            self.holds, self.deadline = store.keys() & first["needs"], Deadline()
            with warnings.catch_warnings(action="ignore"):  # the other threads only read pipes
                self._pid = os.fork()
            if not self._pid:
                for standard, stream in enumerate(streams):
                    os.dup2(stream, standard)
                os.closerange(len(streams), _MAX_FILES)  # or the agent's pipes would never close
                for key in store.keys() - self.holds:
                    del store[key]
                _work(store, self.deadline)
        else:
            self._run(prelude, streams)
        os.close(requests)
        os.close(replies)

    def _run(self, prelude: str, streams: tuple[int, int, int]) -> None:
        temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        folder = Path(self._files.enter_context(temporary))
        (script := folder / "worker.py").write_text(f"{prelude}\n{_RESUME}")
        (shared := folder / "deadline").write_bytes(bytes(deadline.SIZE))
        self.deadline = Deadline(self._files.enter_context(shared.open("r+b")).fileno())
        command = [sys.executable, "-P", str(script), str(shared)]
        self._child = subprocess.Popen(command, 0, None, *streams)
        self._pid = self._child.pid

    def take_output(self) -> str:
        """What it has printed since the last call."""
        if not self._output.seek(0, os.SEEK_END):
            return ""
        self._output.seek(0)
        text = self._output.read(_MAX_OUTPUT).decode(errors="replace").strip()
        self._output.seek(0)
        self._output.truncate()
        return text

    def kill(self) -> None:
        with suppress(OSError, AttributeError):
            os.killpg(self._pid, signal.SIGKILL)
        self._child.kill() if self._child else os.kill(self._pid, signal.SIGKILL)

    def reap(self, end: float) -> str:
        """Wait for its end, and say what that was. A process stuck in the driver is left behind."""
        os.close(self.requests)
        with self._files:
            while (code := self._poll()) is None:
                if time.monotonic() > end:
                    return "it cannot be killed"
                time.sleep(0.002)
        return f"exit status {code}" if code >= 0 else f"{signal.strsignal(-code)}"

    def _poll(self) -> int | None:
        if self._child:
            return self._child.poll()
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None


def resume() -> None:
    """The start of a worker that was not forked."""
    _work({}, Deadline(os.open(sys.argv[1], os.O_RDWR)))


def _work(store: dict[str, Message], shared: Deadline) -> NoReturn:
    try:
        with suppress(AttributeError):
            os.setpgid(0, 0)  # so that a linker which it starts is killed with it
        if _LINUX:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 9)
        serve(*wire.take_stdio(), store, shared)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)  # never through a driver's exit handlers, which crash and hang
