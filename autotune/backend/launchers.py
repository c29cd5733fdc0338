"""The commands that start an agent, here or on a board."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from typing import IO, NamedTuple

from autotune import paths
from autotune.errors import SpecError

_IGNORING_CTRL_C = ("/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh")
_ONE_THREAD = "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'"  # the agent forks
_BOOT = "import sys; exec(sys.stdin.readline())"
_SENT = ("errors.py", "model/*.py", "backend/**/*.py")

# Runs on the board, and imports the modules in SOURCES without writing them anywhere.
_IMPORTER = """
import importlib.machinery, sys
class Sent:
    def find_spec(self, name, path=None, target=None):
        if name in SOURCES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        exec(compile(SOURCES[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Sent())
"""


class Launcher(NamedTuple):
    command: tuple[str, ...]
    prelude: str
    """Python that makes the agent's modules importable where the command runs."""
    remote: str | None = None

    def start(self, errors: IO[bytes]) -> subprocess.Popen[bytes]:
        """Out of Ctrl-C's reach, as the workers are needed to check the best so far."""
        shield = _IGNORING_CTRL_C if os.name == "posix" else ()
        group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        pipe = subprocess.PIPE
        command = *shield, *self.command
        return subprocess.Popen(command, 0, None, pipe, pipe, errors, creationflags=group)

    @property
    def script(self) -> bytes:
        """What the command reads first."""
        agent = "from autotune.backend.agent import main; main(prelude)"
        return f"prelude = {self.prelude!a}; exec(prelude); {agent}\n".encode()


def to(remote: str | None, python: str = "python3") -> Launcher:
    if remote:
        return _over_ssh(remote, python)
    return Launcher((sys.executable, "-P", "-c", _BOOT), f"{_ONE_THREAD}\n{paths.import_prelude()}")


def _over_ssh(remote: str, python: str) -> Launcher:
    if not re.fullmatch(r"[^\s-]\S*", remote):
        raise SpecError(f"--remote: '{remote}' is not a host; write user@board or an ssh alias")
    sources = {"autotune": ""}
    for path in (path for pattern in _SENT for path in paths.PACKAGE.glob(pattern)):
        name = ".".join(path.relative_to(paths.PACKAGE.parent).with_suffix("").parts)
        sources[name.removesuffix(".__init__")] = path.read_text("utf-8")
    prelude = f"{_ONE_THREAD}\nSOURCES = {sources!a}\n{_IMPORTER}"
    program = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    settings = (
        "ClearAllForwardings=yes",  # of ports only
        "ForwardAgent=no",
        "ForwardX11=no",
        "Tunnel=no",
        "ControlPath=none",  # a shared connection brings whatever it already forwards
        "RemoteCommand=none",
        "ServerAliveInterval=5",
        "ConnectTimeout=15",
    )
    # -k keeps GSSAPI credentials here. An ssh built without GSSAPI complains of the long form.
    ssh = ("ssh", "-T", "-k", *(f"-o{setting}" for setting in settings), "--", remote)
    return Launcher((*ssh, f"{program} -c '{_BOOT}'"), prelude, remote)
