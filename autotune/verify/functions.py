"""Calling a spec's Python functions, so that one which hangs, prints or exits does no harm.

Functions in files run in a child process, which also sees what they import and read. Functions in
memory run in a thread.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from typing import Any

from autotune import paths
from autotune.backend.wire import widen
from autotune.clock import Expired
from autotune.errors import SpecError
from autotune.spec.function import Function
from autotune.spec.model import Spec
from autotune.verify.child import Unusual, evaluate

_MAIN = "from autotune.verify.child import main; main()"


class TooSlowError(SpecError):
    """A function was given up before it returned."""


class Functions:
    def __init__(self, spec: Spec) -> None:
        self.files: set[str] = set()
        """The user's own files that the calls have imported or read."""
        self._lock = threading.Lock()
        """A function in memory may not be safe to call twice at once."""
        in_files = any(
            f and not callable(f.target) for f in (spec.reference, spec.inputs, spec.finish)
        )
        self._idle = [_start() for _ in range(in_files)]

    def call(
        self,
        function: Function,
        given: Mapping[str, Any],
        extra: Mapping[str, Any],
        expired: Expired,
        unusual: Unusual | None = None,
    ) -> Any:
        """Raises `SpecError`, whatever goes wrong in it."""

        child = None
        if not callable(function.target):
            with self._lock:
                child = self._idle.pop() if self._idle else _start()

        def work() -> Any:
            if child:
                return self._ask(child, function, (given, extra, unusual))
            return evaluate(function, {k: _copy(v) for k, v in given.items()}, extra)

        with nullcontext() if child else self._lock:
            thread, future = _in_thread(work)
            try:
                while not wait([future], 0.05).done:
                    if expired():
                        why = (
                            "had not returned when the time was up; mend it, or try a smaller size"
                        )
                        raise TooSlowError(f"{function.where}: {why}")
            except BaseException:
                if child:
                    _end(child)
                else:  # this ends a loop in Python, though no call into C
                    ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
                raise
        self._idle += [child] if child and child.returncode is None else []
        return future.result()

    def _ask(
        self, child: subprocess.Popen[bytes], function: Function, call: tuple[Any, ...]
    ) -> Any:
        assert child.stdin and child.stdout
        try:
            pickle.dump((function.where, function.target, *call), child.stdin, protocol=5)
            child.stdin.flush()
            error, result, files = pickle.load(child.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            code = child.wait()
            _end(child)
            end = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            why = f"ended its process ({end}); it must return a result"
            raise SpecError(f"{function.where}: {why}") from None
        self.files.update(files)
        if error:
            raise SpecError(error)
        return result

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())


def _start() -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", f"{paths.import_prelude()}; {_MAIN}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # out of Ctrl-C's reach: the best so far has yet to be checked
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    for pipe in filter(None, (child.stdin, child.stdout)):
        widen(pipe.fileno())
    return child


def _end(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError, AttributeError):
        os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()
    for pipe in filter(None, (child.stdin, child.stdout)):
        with suppress(OSError):
            pipe.close()


def _copy(value: Any) -> Any:
    """A function may work in place."""
    return value.copy() if hasattr(value, "copy") else value


def _in_thread(work: Callable[[], Any]) -> tuple[threading.Thread, Future[Any]]:
    """A pool's threads would keep the program from ending."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as problem:
            future.set_exception(problem)

    (thread := threading.Thread(target=run, daemon=True)).start()
    return thread, future
