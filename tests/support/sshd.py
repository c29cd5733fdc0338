"""A real sshd on loopback, and an `ssh` on PATH that knows it as `board` and `board2`."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.processes import wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


class Board:
    def __init__(self, folder):
        self.folder, self.server = folder, None
        folder.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        for key in ("host", "user"):
            subprocess.run(
                ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
        )
        (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(
            f"Host board board2\nHostName 127.0.0.1\nPort {self.port}\nIdentityFile {folder}/user\n"
            "IdentitiesOnly yes\nBatchMode yes\nHostKeyAlias board\nUserKnownHostsFile "
            f"{folder}/known\n"
        )
        self._script("ssh", f'exec {shutil.which("ssh")} -F {folder}/config "$@"')
        # The board's Python prints a banner, as login scripts do, and cannot import what boards
        # lack.
        lacking = folder / "lacking"
        lacking.mkdir()
        for name in ("autotune", "yaml", "optuna", "click"):
            (lacking / f"{name}.py").write_text("raise ImportError('not on the board')")
        self.python = self._script(
            "python", f'echo Welcome; PYTHONPATH={lacking} exec {sys.executable} "$@"'
        )
        self.path = f"{folder}{os.pathsep}{os.environ['PATH']}"

    def _script(self, name, line):
        (path := self.folder / name).write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)
        return str(path)

    def _listening(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    def start(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self.server = subprocess.Popen([SSHD, "-D", "-f", self.folder / "sshd_config"])
        wait_until(self._listening)

    def kill(self):
        """The server and its connections, at once."""

        def family(pid):
            with suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text().startswith("sshd"):
                    listed = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout
                    return [pid, *(kin for child in listed.split() for kin in family(int(child)))]
            return []

        for pid in family(self.server.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.server.wait()
