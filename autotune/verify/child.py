"""The process in which the functions in a spec's files run. See `functions.py`."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from autotune import paths
from autotune.errors import SpecError
from autotune.spec.function import Function

_UNUSUAL_BYTES = 2 << 30


class Unusual(Enum):
    """What a function gets that it may not have been written for. Its memory is then limited."""

    SIZE = auto()
    DATA = auto()


def evaluate(
    function: Function, given: Mapping[str, Any], extra: Mapping[str, Any], strict: bool = False
) -> Any:
    """Its result, as arrays: one, a tuple, or a dict."""

    def array(value: Any) -> Any:
        with suppress(ValueError, TypeError, RuntimeError):
            if value is None or not (made := np.asanyarray(value)).dtype.hasobject:
                return value if value is None else made
        raise SpecError(
            f"{function.where}: returned a {type(value).__name__} that is no array of numbers"
        )

    with np.errstate(all="ignore", invalid="warn" if strict else "ignore"):
        result = function(given, extra)
    if isinstance(result, Mapping):
        return {str(name): array(value) for name, value in result.items()}
    return tuple(map(array, result)) if isinstance(result, tuple) else array(result)


class _Watch:
    """The user's own files that this process uses: not Python's, and no installed package's."""

    def __init__(self) -> None:
        libraries = [Path(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
        libraries += [paths.PACKAGE]
        self._foreign = tuple(f"{path}{os.sep}" for path in libraries)
        self.folders = {os.getcwd()}
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._modules = set(sys.modules)
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(details[0], str | os.PathLike):
            writes = details[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if writes else self._read).add(os.path.abspath(details[0]))

    def news(self) -> list[str]:
        near = tuple(os.path.join(folder, "") for folder in self.folders if folder != os.sep)
        found = {path for path in self._read - self._written if path.startswith(near)}
        names, self._modules = sys.modules.keys() - self._modules, set(sys.modules)
        found |= {
            str(vars(sys.modules[name]).get("__file__")) for name in names if sys.modules[name]
        }
        self._read.clear()
        return [
            path
            for path in found
            if not path.startswith(self._foreign)
            and not {"site-packages", "dist-packages", "__pycache__"} & {*Path(path).parts}
            and os.path.isfile(path)
        ]


@contextmanager
def _memory_limit(limited: bool) -> Iterator[None]:
    if not limited or sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(OSError, ValueError):
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + _UNUSUAL_BYTES, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    sys.dont_write_bytecode = True  # it can miss an edit made within the same second
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    # A float beyond an integer's range has no right conversion, so such data proves nothing.
    warnings.filterwarnings("ignore", ".* encountered in ")
    warnings.filterwarnings("error", "invalid value encountered in cast")
    watch, functions = _Watch(), dict[str, Function]()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            where, target, given, extra, unusual = pickle.load(requests)
            if where not in functions:
                functions[where] = Function(where, target)
                sys.argv[:] = [str(target[0])]
                sys.path.append(str(target[0].parent))  # for imports within a function
                watch.folders.add(str(target[0].parent))
            error = result = None
            try:
                with _memory_limit(unusual is not None):
                    result = evaluate(functions[where], given, extra, unusual is Unusual.DATA)
            except SpecError as problem:
                error = str(problem)
            pickle.dump((error, result, watch.news()), replies, protocol=5)
            replies.flush()
            del given, result
    os._exit(0)
