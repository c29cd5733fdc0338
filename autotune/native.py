"""Our few C files, built at first use and kept in the cache."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from autotune import paths
from autotune.errors import AutotuneError

ZIG_MEND = "pip install 'opencl-autotune[ziglang]'"


def zig() -> list[str]:
    """The command of PyPI's ziglang, which holds clang and lld; empty if it is not installed."""
    return [sys.executable, "-m", "ziglang"] if find_spec("ziglang") else []


def run_tool(command: Sequence[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise AutotuneError(f"{command[0]} failed:\n{done.stderr.strip()[-2000:]}")


def cached(name: str, sources: Sequence[Path], target: str, make: Callable[[Path], None]) -> Path:
    """`make` writes the file that it is given, in an empty folder, unless the cache has it."""
    key = hashlib.sha256(b"\0".join([target.encode(), *map(Path.read_bytes, sources)])).hexdigest()
    if not (path := paths.user_cache().absolute() / "native" / key[:16] / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            make(draft := Path(folder, name))
            os.replace(draft, path)
    return path
