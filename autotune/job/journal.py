"""The trials of one job on disk, one JSON line each, so that a killed run can go on."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, Trial, key_of, show

STRIKES = 2
"""One unfinished launch may be bad luck, such as a kill -9. A second one, alone, is the config."""
Key = tuple[tuple[str, object], ...]


def job_key(planner: Planner, size: Size) -> str:
    """The same for any two jobs, on any machine, whose trials mean the same."""
    spec, device = planner.spec, planner.device
    facts = (device.hardware, device.driver, spec.version, sorted(size.items()))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def study_name(planner: Planner, size: Size) -> str:
    return f"{planner.spec.name} {show(size)} {planner.device.hardware} {job_key(planner, size)}"


def checks_key(planner: Planner) -> str | None:
    """Changes with anything that decides whether a config is right. None if that cannot be seen."""
    spec = planner.spec
    parts: list[object] = [f.fingerprint() for f in (spec.reference, spec.inputs, spec.finish) if f]
    if None in parts:
        return None
    for arg in spec.args:
        parts += [part.canonical for part in (*arg.range, arg.fill) if part]
        if arg.file and arg.file.is_file():
            with arg.file.open("rb") as file:
                parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(repr((parts, sorted(spec.tolerance.items()))).encode()).hexdigest()[:16]


def journal_path(planner: Planner, size: Size, db: Path) -> Path | None:
    if not (checks := checks_key(planner)):
        return None
    name = hashlib.sha256(repr((job_key(planner, size), checks, str(db))).encode()).hexdigest()[:20]
    return paths.user_cache() / "trials" / f"{planner.spec.name}-{name}.jsonl"


class Journal:
    def __init__(self, path: Path | None, timeout: float | None) -> None:
        self._path, self._timeout = path, timeout
        self._fd: int | None = None
        self._reset()
        if path:
            with suppress(OSError), path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, TypeError, KeyError, AttributeError):  # a torn record
                        self._replay(json.loads(line))

    def _reset(self) -> None:
        self.trials: dict[Key, Trial] = {}
        self.unfinished: set[Key] = set()
        """The trials since the last run that came to an end."""
        self.ended = False
        self._strikes: Counter[tuple[str, Key]] = Counter()

    def _replay(self, record: dict[str, Any]) -> None:
        if "launching" in record:
            for config in record["launching"]:
                mark = record["step"], key_of(config)
                alone = len(record["launching"]) == 1
                self._strikes[mark] = (
                    self._strikes[mark] + 1 if alone else max(1, self._strikes[mark])
                )
        elif "survived" in record:
            self._strikes = Counter(
                {
                    k: n
                    for k, n in self._strikes.items()
                    if n >= STRIKES and k[1] != key_of(record["survived"])
                }
            )
        elif "trial" in record:
            trial = Trial(**record["trial"])
            key = key_of(trial.config)
            del self._strikes["trial", key]
            if trial.status != "timeout" or record["timeout"] == self._timeout:
                self.trials[key] = trial
                self.unfinished.add(key)
            self.ended = False
        elif record["ended"]:
            self.unfinished.clear()
            self.ended = True

    def suspects(self) -> list[Config]:
        """The configs that were in flight when a run died."""
        return [dict(key) for step, key in self._strikes if step == "trial"]  # type: ignore[arg-type]

    def condemned(self, config: Config, step: str = "trial") -> bool:
        return self._strikes[step, key_of(config)] >= STRIKES

    def forget(self) -> None:
        self._reset()
        if self._path:
            with suppress(OSError):
                self._path.unlink()

    def launching(self, configs: Sequence[Config], step: str = "trial") -> None:
        """Returns once this is on the disk: the launch may take the machine down."""
        self._append({"launching": configs, "step": step}, sync=True)

    def survived(self, config: Config) -> None:
        """Nothing that is in flight took the machine down."""
        self._append({"survived": config})

    def add(self, trial: Trial) -> None:
        self._append({"trial": vars(trial), "timeout": self._timeout})

    def end(self) -> None:
        self._append({"ended": True})

    def _append(self, record: dict[str, Any], sync: bool = False) -> None:
        if not self._path:
            return
        try:
            if self._fd is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            # The newline comes first, so that a torn record spoils no other.
            os.write(self._fd, b"\n" + json.dumps(record).encode())
            if sync:
                os.fsync(self._fd)
        except OSError as problem:
            message = "%s: cannot be written (%s), so this run cannot be resumed"
            logging.getLogger("autotune").warning(message, self._path, problem.strerror)
            self._path = None

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
