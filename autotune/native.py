"""Our few C files, built at first use and kept in the cache."""

import hashlib
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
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
    """`make` writes the file that it is given, in an empty folder, unless the cache has it whole.

    If the cache cannot be written, a private folder among the temporary files stands in for it.
    """
    key = hashlib.sha256(b"\0".join([target.encode(), *map(Path.read_bytes, sources)])).hexdigest()
    with suppress(OSError):
        return _kept(paths.user_cache().absolute() / "native" / key[:16] / name, make)
    return _kept(_private_folder() / key[:16] / name, make)


def _private_folder() -> Path:
    """The same one each time, as a program may load from it after we have ended."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    with suppress(FileExistsError):
        (folder := Path(tempfile.gettempdir(), f"autotune-native-{user}")).mkdir(0o700)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == user and not found.st_mode & 0o77:
        return folder
    return Path(tempfile.mkdtemp(prefix=folder.name))  # code that others can change is never run


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _kept(path: Path, make: Callable[[Path], None]) -> Path:
    seal = path.with_name("sha256")
    with suppress(OSError):
        if seal.read_bytes() == _digest(path):
            return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        make(draft := Path(folder, path.name))
        draft.with_name(seal.name).write_bytes(_digest(draft))
        for file in path, seal:
            os.replace(draft.with_name(file.name), file)
    return path
