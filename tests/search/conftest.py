import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


class Postgres:
    """A private server on a loopback port."""

    password = "open/sesame"

    def __init__(self, binaries: Path, folder: Path) -> None:
        self._binaries, self._data = binaries, folder / "data"
        # The server refuses to run as root.
        self._options = {"cwd": folder, "user": "nobody" if os.geteuid() == 0 else None}
        (folder / "password").write_text(self.password)
        if self._options["user"]:
            shutil.chown(folder, "nobody")
            shutil.chown(folder / "password", "nobody")
        command = [binaries / "initdb", "-N", "-U", "tuner", "-A", "scram-sha-256", "-E", "UTF8"]
        command += ["--no-locale", "--pwfile", folder / "password", self._data]
        subprocess.run(command, check=True, capture_output=True, **self._options)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://tuner:open%2Fsesame@127.0.0.1:{self.port}/postgres"
        self._server: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._server is not None:
            return
        address = ["-h", "127.0.0.1", "-p", str(self.port)]
        command = [self._binaries / "postgres", "-D", self._data, "-F", "-k", "", *address]
        self._server = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._options)
        while subprocess.run([self._binaries / "pg_isready", "-q", *address]).returncode:
            assert self._server.poll() is None, "PostgreSQL did not start"
            time.sleep(0.05)

    def kill(self) -> None:
        """SIGQUIT ends every server process at once, as in a crash; the next start recovers."""
        if self._server is not None:
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()
            self._server = None


@pytest.fixture(scope="session")
def _postgres():
    pytest.importorskip("psycopg", reason="the postgres extra is not installed")
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        pytest.skip("PostgreSQL is not installed (apt install postgresql)")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(found[-1].parent, Path(folder))
        yield server
        server.kill()


@pytest.fixture
def postgres(_postgres):
    _postgres.start()
    return _postgres


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/study.db"
    return request.getfixturevalue("postgres").url
