"""A user's Python function: a reference, an `inputs` or a `finish`."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.errors import SpecError, suggest


class Function:
    """A user's Python function. Its file is run only when it is first called."""

    def __init__(self, where: str, target: tuple[Path, str] | Callable[..., Any]) -> None:
        self.where, self._target = where, target
        self._function = target if callable(target) else None

    def fingerprint(self) -> str | None:
        """Changes when the function does. None for one in memory, whose inputs we cannot see."""
        if callable(self._target):
            return None
        self._load()
        return hashlib.sha256(self._target[0].read_bytes()).hexdigest() + self._target[1]

    def __call__(self, given: Mapping[str, Any], extra: Mapping[str, Any]) -> Any:
        """Call it with the values that it names; `**kwargs` takes all of `given`."""
        import inspect

        function, offered = self._load(), {**extra, **given}
        keywords: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                keywords |= given
            elif name in offered:
                keywords[name] = offered[name]
            elif (
                parameter.default is parameter.empty and parameter.kind != parameter.VAR_POSITIONAL
            ):
                raise SpecError(
                    f"{self.where}: takes the unknown '{name}'; {suggest(name, offered)}"
                )
        try:
            return function(**keywords)
        except Exception as problem:
            raise SpecError(
                f"{self.where}: raised {type(problem).__name__}: {problem}"
            ) from problem

    def _load(self) -> Callable[..., Any]:
        if self._function is None and not callable(self._target):
            path, name = self._target
            module = ModuleType(f"autotune_user_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
            module.__file__ = str(path)
            sys.modules[module.__name__] = module
            sys.path.append(str(path.parent))
            try:
                # Not imported, as cached bytecode can miss an edit made within the same second.
                exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
            except Exception as problem:
                cause = f"{type(problem).__name__}: {problem}"
                raise SpecError(f"{self.where}: cannot load {path}: {cause}") from problem
            finally:
                sys.path.remove(str(path.parent))
            found = {word: value for word, value in vars(module).items() if callable(value)}
            if name not in found:
                raise SpecError(f"{self.where}: {path} has no '{name}'; {suggest(name, found)}")
            self._function = found[name]
        assert self._function is not None
        return self._function
