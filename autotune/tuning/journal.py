"""The trials of one job on disk, one JSON line each, so that a killed run can go on."""

from __future__ import annotations

import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

from autotune import paths
from autotune.db.store import sync_folder
from autotune.model.failure import Status
from autotune.model.trial import Config, Size, Trial, key_of, show
from autotune.spec.criteria import criteria_of, digest
from autotune.spec.planner import Planner

STRIKES = 2
"""One unfinished launch may be bad luck, such as a kill -9. A second, alone, is the config."""
Key = tuple[tuple[str, object], ...]


def job_key(planner: Planner, size: Size) -> str:
    """The same for any two jobs, on any machine, whose trials mean the same."""
    spec, device = planner.spec, planner.device
    return digest((device.hardware, device.driver, spec.version, key_of(size), criteria_of(spec)))


def study_name(planner: Planner, size: Size) -> str:
    return f"{planner.spec.name} {show(size)} {planner.device.hardware} {job_key(planner, size)}"


def journal_path(planner: Planner, size: Size, db: Path) -> Path | None:
    """None for a spec made in Python, whose functions may depend on anything."""
    name = f"{planner.spec.name}-{digest((job_key(planner, size), str(db)))}.jsonl"
    return planner.spec.path and paths.user_cache() / "trials" / name


class Journal:
    """Keeps nothing if `path` is None. Runs that are alive at the same time get a file each."""

    def __init__(self, path: Path | None, timeout: float | None) -> None:
        self._timeout, self._run = timeout, os.urandom(4).hex()
        self._file: BinaryIO | None = None
        self._reset()
        try:
            if path:
                self._lock, self._file = _claim(path)
            for line in self._file or ():
                with suppress(ValueError, TypeError, KeyError, AttributeError):  # a torn record
                    self._replay(json.loads(line))
        except OSError as problem:
            self._give_up(problem)

    def _reset(self) -> None:
        self.trials: dict[Key, Trial] = {}
        self.unfinished: set[Key] = set()
        """The trials since the last run that came to an end."""
        self.ended = False
        self._deaths: dict[tuple[str, Key], set[str]] = {}
        """For each step and config, the runs that launched it and said no more."""

    def _replay(self, record: dict[str, Any]) -> None:
        if "launching" in record:
            for config in record["launching"]:
                self._deaths.setdefault((record["step"], key_of(config)), set()).add(record["run"])
        elif "landed" in record:
            self._deaths = {
                k: runs for k, runs in self._deaths.items() if record["landed"] not in runs
            }
        elif "trial" in record:
            trial = Trial(**record["trial"] | {"status": Status(record["trial"]["status"])})
            key = key_of(trial.config)
            self._deaths.pop(("trial", key), None)
            if trial.status != Status.TIMEOUT or record["timeout"] == self._timeout:
                self.trials[key] = trial
                self.unfinished.add(key)
            self.ended = False
        elif record["ended"]:
            self.unfinished.clear()
            self.ended = True

    def suspects(self) -> list[Config]:
        """The configs that were in flight when a run died."""
        return [dict(key) for step, key in self._deaths if step == "trial"]  # type: ignore[arg-type]

    def condemned(self, config: Config, step: str = "trial") -> bool:
        return len(self._deaths.get((step, key_of(config)), ())) >= STRIKES

    def forget(self) -> None:
        self._reset()
        if self._file:
            self._file.truncate(0)

    def launching(self, configs: Sequence[Config], step: str = "trial") -> None:
        """Returns once this is on the disk: the launch may take the machine down."""
        self._append({"launching": configs, "step": step, "run": self._run}, sync=True)

    def landed(self) -> None:
        """Nothing that this run has launched so far took the machine down."""
        self._append({"landed": self._run})

    @contextmanager
    def probing(self, config: Config) -> Iterator[None]:
        self.launching([config], "probe")
        try:
            yield
        finally:
            self.landed()

    def add(self, trial: Trial) -> None:
        self._append({"trial": vars(trial), "timeout": self._timeout})

    def end(self) -> None:
        self._append({"ended": True})

    def _append(self, record: dict[str, Any], sync: bool = False) -> None:
        if self._file:
            try:
                # The newline comes first, so that a torn record spoils no other.
                os.write(self._file.fileno(), b"\n" + json.dumps(record).encode())
                if sync:
                    os.fsync(self._file.fileno())
            except OSError as problem:
                self._give_up(problem)

    def _give_up(self, problem: OSError) -> None:
        message = "%s: cannot be written (%s), so this run cannot be resumed"
        logging.getLogger("autotune").warning(message, paths.user_cache(), problem.strerror)
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._lock.release()
        self._file = None


def _claim(path: Path) -> tuple[BaseFileLock, BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with suppress(Timeout):
            own = path.with_suffix(f".{number}.jsonl")
            (lock := FileLock(own.with_name(f".{own.stem}.lock"), thread_local=False)).acquire(
                timeout=0
            )
            break
    file = own.open("a+b")
    sync_folder(path.parent)  # or a new file may not outlive a reboot
    file.seek(0)
    return lock, file
