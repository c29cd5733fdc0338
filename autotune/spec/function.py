"""A user's Python function: a reference, an `inputs` or a `finish`."""

import hashlib
import keyword
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.errors import SpecError, suggest


class Function:
    """Its file is run only when it is first called."""

    def __init__(self, where: str, target: tuple[Path, str] | Callable[..., Any]) -> None:
        self.where, self.target = where, target

    def __call__(self, given: Mapping[str, Any], extra: Mapping[str, Any]) -> Any:
        """Call it with the values that it names; `**kwargs` takes all of `given`."""
        import inspect

        function, offered = self._function, {**extra, **given}
        offered |= {f"{name}_": offered[name] for name in filter(keyword.iskeyword, offered)}
        keywords: dict[str, Any] = {}
        for name, taken in inspect.signature(function).parameters.items():
            if taken.kind is taken.VAR_KEYWORD:
                keywords |= given
            elif name in offered:
                keywords[name] = offered[name]
            elif taken.default is taken.empty and taken.kind != taken.VAR_POSITIONAL:
                mend = suggest(name, offered)
                raise SpecError(f"{self.where}: takes the unknown '{name}'; {mend}")
        try:
            return function(**keywords)
        except (Exception, SystemExit) as problem:
            raise SpecError(f"{self.where}: {self._cause(problem)}") from problem

    def _cause(self, problem: BaseException) -> str:
        from traceback import extract_tb

        own = "" if callable(self.target) else str(self.target[0])
        lines = [at.lineno for at in extract_tb(problem.__traceback__) if at.filename == own]
        place = f" (line {lines[-1]})" if lines else ""
        if isinstance(problem, SystemExit):
            return (
                f"called exit({problem.code!r}){place}; return a result, and put a script's own "
                'work under `if __name__ == "__main__":`'
            )
        return f"raised {type(problem).__name__}: {problem}{place}"

    @cached_property
    def _function(self) -> Callable[..., Any]:
        if callable(self.target):
            return self.target
        path, name = self.target
        module = ModuleType(f"autotune_user_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        sys.path.append(str(path.parent))
        try:
            # Not imported, as cached bytecode can miss an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as problem:
            cause = self._cause(problem)
            raise SpecError(f"{self.where}: cannot load {path}: it {cause}") from problem
        finally:
            sys.path.remove(str(path.parent))
        found: dict[str, Callable[..., Any]] = {
            k: v for k, v in vars(module).items() if callable(v)
        }
        if name not in found:
            raise SpecError(f"{self.where}: {path} has no '{name}'; {suggest(name, found)}")
        return found[name]
