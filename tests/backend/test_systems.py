"""Systems unlike this one: without fork and the rest of POSIX, or with a read-only home."""

import os
import subprocess
import sys

import pytest

from tests.support.faults import FAULTS
from tests.support.processes import marked_with, wait_until
from tests.support.specs import cli, run_json, write_quick_spec

# Every Python that the command starts runs this first.
WITHOUT_POSIX = """
import os, select, signal, sys, sysconfig, types
import filelock, platformdirs  # they have their own ways on Windows, chosen by sys.platform
for name, module in list(sys.modules.items()):
    if name.startswith("filelock") and hasattr(module, "os"):
        module.os = types.SimpleNamespace(**vars(os))
for module, names in {
    os: "fork forkpty register_at_fork killpg setpgid setsid getpgid getuid geteuid getgid fchmod "
        "chown fchown lockf pread pwrite sched_getaffinity sched_setaffinity getloadavg nice wait4 "
        "memfd_create mkfifo statvfs O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_CLOEXEC",
    signal: "SIGHUP SIGALRM SIGPIPE SIGUSR1 SIGSTOP SIGCHLD alarm setitimer pthread_sigmask",
    select: "poll epoll",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
sysconfig.get_config_vars()
sys.platform = "other"
"""


@pytest.fixture(params=["exec", "without POSIX"])
def system(request, tmp_path, monkeypatch):
    if request.param == "exec":
        monkeypatch.setenv("AUTOTUNE_WORKERS", "exec")
    else:
        (site := tmp_path / "site").mkdir()
        (site / "sitecustomize.py").write_text(WITHOUT_POSIX)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


@pytest.mark.parametrize("fault", ["crashes", "hangs"])
def test_workers_that_are_not_forked_tune_and_store(tmp_path, db, system, fault):
    body, status, *_ = FAULTS[fault]
    spec = write_quick_spec(tmp_path, body, params={"BAD": [0, 1]}, local=[32])
    (result,) = run_json("run", spec)["results"]
    assert result["best"]["config"] == {"BAD": 0} and result["failures"] == {status: 1}
    assert len(list(db.glob("*/*/scale.yaml"))) == 1
    assert run_json("lookup", spec)["match"] == "exact"
    wait_until(lambda: not marked_with(db))


@pytest.mark.parametrize("pocl_has_a_cache", [False, True])
def test_a_read_only_home(tmp_path, db, device, pocl_has_a_cache):
    (tmp_path / "file").touch()  # not even root can make a folder in it
    (temporary := tmp_path / "tmp").mkdir()
    ours = "XDG_", "AUTOTUNE_", "POCL_"
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env |= {"HOME": str(tmp_path / "file" / "home"), "TMPDIR": str(temporary)}
    if pocl_has_a_cache:
        env["POCL_CACHE_DIR"] = str(tmp_path / "pocl")
    spec = write_quick_spec(tmp_path)
    cli("run", spec, "--db", db, "--trials", 2, env=env)
    assert run_json("lookup", spec, "--db", db, env=env)["match"] == "exact"
    assert run_json("doctor", spec, "--db", db, env=env)["device"] == device.identity
    code = f"""import autotune, numpy as np, pyopencl as cl
kernel = autotune.load({str(spec)!r}, cl.CommandQueue(autotune.context()), {str(db)!r})
print(kernel(x=np.ones(20011, 'f'))[0], kernel.match)"""
    shown = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert shown == "3.0 exact\n"


def test_a_spare_cache_that_others_can_write_to_is_not_used(tmp_path):
    (tmp_path / "file").touch()
    (shared := tmp_path / f"autotune-cache-{os.getuid()}").mkdir()
    shared.chmod(0o777)
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "file"), "TMPDIR": str(tmp_path)}
    assert run_json("doctor", write_quick_spec(tmp_path), env=env)["kernel_ms"] > 0
    assert not list(shared.iterdir())
