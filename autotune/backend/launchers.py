"""The commands that start an agent, here or on a board. A phone's agent runs here."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from typing import IO, NamedTuple

from autotune import paths
from autotune.backend.relay import adb
from autotune.errors import SpecError
from autotune.model.thermal import accepted_status

_IGNORING_CTRL_C = ("/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh")
_ONE_THREAD = "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'"  # the agent forks
_BOOT = "import sys; exec(sys.stdin.readline())"
_SENT = ("errors.py", "native.py", "paths.py", "model/*.py", "backend/**/*.py")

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
        module.__file__ = module.__name__
        exec(compile(SOURCES[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Sent())
"""


class Launcher(NamedTuple):
    command: tuple[str, ...]
    prelude: str
    """Python that makes the agent's modules importable where the command runs."""
    remote: str | None = None
    relay_by: tuple[str, ...] | None = None
    """For an agent that runs here: the ssh command to its relays, or nothing for adb."""
    otherwise: Launcher | None = None
    """For a board whose Python turns out to be missing, or to lack something."""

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
        relay = () if self.relay_by is None else (self.remote, self.relay_by)
        agent = f"from autotune.backend.agent import main; main(prelude, *{relay!a})"
        return f"prelude = {self.prelude!a}; exec(prelude); {agent}\n".encode()


def to(remote: str | None, python: str = "python3") -> Launcher:
    if remote:
        accepted_status()  # a wrong one is refused before anything starts
    if remote and remote.startswith(adb.SCHEME):  # named for good, so no other can take its place
        if python != "python3":
            raise SpecError("--remote-python: a phone runs no Python; leave it out with adb://")
        serial = adb.ready(remote.removeprefix(adb.SCHEME))
        return to(None)._replace(remote=adb.SCHEME + serial, relay_by=())
    if remote:
        return _over_ssh(remote, python)
    return Launcher((sys.executable, "-P", "-c", _BOOT), f"{_ONE_THREAD}\n{paths.import_prelude()}")


def _over_ssh(remote: str, python: str) -> Launcher:
    if not re.fullmatch(r"[^\s-]\S*", remote):
        raise SpecError(
            f"--remote: '{remote}' is not a host; write user@board, an ssh alias, or adb://"
        )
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
    ssh = "ssh", "-T", "-k", *(f"-o{setting}" for setting in settings)
    # Each worker logs in for its own relay, where no prompt could be answered.
    relayed = to(None)._replace(remote=remote, relay_by=(*ssh, "-oBatchMode=yes", "--", remote))
    command = *ssh, "--", remote, f"{program} -c '{_BOOT}'"
    return Launcher(command, prelude, remote, None, relayed if python == "python3" else None)
