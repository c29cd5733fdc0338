"""The commands that start an agent, here or on a board."""

from __future__ import annotations

import json
import re
import shlex
import sys
from typing import NamedTuple

from autotune import paths
from autotune.errors import SpecError

# Ctrl-C reaches the whole process group, yet the workers are needed to check the best so far.
_IGNORING_CTRL_C = ("/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh")
_MAIN = "from autotune.worker.agent import main; main()"
_ONE_THREAD = "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'"  # the agent forks
_SENT = (
    "errors.py",
    "launch.py",
    "opencl/*.py",
    "worker/agent.py",
    "worker/deadline.py",
    "worker/serve.py",
    "worker/wire.py",
)

# Runs on the board, and imports the modules in SOURCES without writing them anywhere.
_IMPORTER = """
import importlib.machinery, sys
class Sent:
    def find_spec(self, name, path=None, target=None):
        if name in SOURCES:
            return importlib.machinery.ModuleSpec(name, self, is_package=not SOURCES[name])
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        exec(compile(SOURCES[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Sent())
"""


class Start(NamedTuple):
    command: tuple[str, ...]
    script: bytes = b""
    """What the command reads first."""
    remote: str | None = None


def local() -> Start:
    search = json.dumps([*filter(None, map(str, sys.path)), str(paths.PACKAGE.parent)])
    code = f"{_ONE_THREAD}; import sys, json; sys.path[:] = json.loads(sys.argv[1]); {_MAIN}"
    return Start((*_IGNORING_CTRL_C, sys.executable, "-P", "-c", code, search))


def over_ssh(remote: str, python: str) -> Start:
    if not re.fullmatch(r"[^\s-]\S*", remote):
        raise SpecError(f"--remote: '{remote}' is not a host; write user@board or an ssh alias")
    sources = {
        ".".join(path.relative_to(paths.PACKAGE.parent).with_suffix("").parts): path.read_text()
        for pattern in _SENT
        for path in paths.PACKAGE.glob(pattern)
    }
    sources |= dict.fromkeys(("autotune", "autotune.opencl", "autotune.worker"), "")
    script = f"{_ONE_THREAD}\nSOURCES = {sources!a}\n{_IMPORTER}\n{_MAIN}"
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
    return Start(
        (*_IGNORING_CTRL_C, *ssh, f"{program} -c 'import sys; exec(sys.stdin.readline())'"),
        f"exec({script!a})\n".encode(),
        remote,
    )
