"""The process that owns the workers, on this machine or on a board. It never calls the driver.

It reads requests from standard input, hands each to a worker of the named pool, and answers for
any worker that crashes or misses its deadline. It keeps the arrays and binaries that workers need,
so they cross a link once, and forks its workers, so a restart costs no imports. When its input
closes, however the command ended, it kills them all.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import socket
import sys
import tempfile
import time
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from autotune.opencl.install import advice
from autotune.worker import wire
from autotune.worker.deadline import PHASES, Deadline
from autotune.worker.serve import serve
from autotune.worker.wire import Header, Message

_POLL_S = 0.05
_PR_SET_PDEATHSIG = 1
_MAX_OUTPUT = 2000


class Worker:
    def __init__(self, request: Header, store: dict[str, Message], foreign: list[int]) -> None:
        """It starts with the items that its first request needs, shared by the fork."""
        self.socket, theirs = socket.socketpair()
        for end in (self.socket, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        self.deadline = Deadline()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.request: Header | None = None
        self.served = 0
        self.holds = store.keys() & request["needs"]
        self.pid = os.fork()
        if not self.pid:
            self._become_worker(
                theirs.fileno(), request["env"], store, [*foreign, self.socket.fileno()]
            )
        theirs.close()

    def _become_worker(
        self, fd: int, env: dict[str, str], store: dict[str, Message], foreign: list[int]
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)  # so that a linker which it starts is killed with it
            if sys.platform in ("linux", "android"):
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for other in foreign:
                os.close(other)
            # A kernel's printf must not crowd out what a driver has to say.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(self.output.fileno(), 2)
            os.environ.update(env)
            for name in (name for name in env if not env[name]):
                del os.environ[name]
            for key in store.keys() - self.holds:
                del store[key]
            serve(fd, store, self.deadline)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)  # never through a driver's exit handlers, which crash and hang

    def fileno(self) -> int:
        return self.socket.fileno()

    def take_output(self) -> str:
        """What it has printed since the last call."""
        if not self.output.seek(0, os.SEEK_END):
            return ""
        self.output.seek(0)
        text = self.output.read(_MAX_OUTPUT).decode(errors="replace").strip()
        self.output.seek(0)
        self.output.truncate()
        return text

    def kill(self) -> None:
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)

    def reap(self) -> str:
        """Wait for its end, and say what that was. A process stuck in the driver is left behind."""
        self.socket.close()
        self.output.close()
        for _ in range(2500):
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                return signal.strsignal(-code) or "a signal" if code < 0 else f"exit status {code}"
            time.sleep(0.002)
        return "it cannot be killed"


class Agent:
    def __init__(self, requests: int, replies: int) -> None:
        self._requests, self._replies = requests, replies
        self._store: dict[str, Message] = {}
        self._waiting: dict[str, deque[Header]] = defaultdict(deque)
        self._pools: dict[str, list[Worker]] = defaultdict(list)

    def _workers(self) -> list[Worker]:
        return [worker for pool in self._pools.values() for worker in pool]

    def run(self) -> None:
        try:
            while True:
                busy = [worker for worker in self._workers() if worker.request]
                sources: list[int | Worker] = [self._requests, *busy]
                ready, _, _ = select.select(sources, [], [], _POLL_S if busy else None)
                for worker in busy:
                    if worker in ready:
                        self._hear(worker)
                    elif late := worker.deadline.missed():
                        self._lose(worker, late)
                if self._requests in ready:
                    self._accept(*wire.receive(self._requests))
                self._dispatch()
        except (EOFError, ConnectionError):
            pass
        finally:
            self._retire(self._workers())

    def _accept(self, header: Header, blobs: list[object]) -> None:
        match header["op"]:
            case "put":
                self._store[header["key"]] = header, blobs
            case "drop":
                self._store.pop(header["key"], None)
            case "stop":
                self._waiting[header["pool"]].clear()
                pool = self._pools[header["pool"]]
                self._retire([worker for worker in pool if worker.request or header["idle"]])
            case _:
                self._waiting[header["pool"]].append(header)

    def _dispatch(self) -> None:
        for name, waiting in self._waiting.items():
            while waiting and (worker := self._idle_worker(name, waiting[0])):
                worker.request = request = waiting.popleft()
                worker.deadline.arm("open", request["deadlines"]["open"])
                dropped = worker.holds - self._store.keys()
                worker.holds -= dropped
                try:
                    for key in request["needs"]:
                        if key in self._store and key not in worker.holds:
                            worker.holds.add(key)
                            wire.send(worker.fileno(), *self._store[key])
                    wire.send(worker.fileno(), request | {"dropped": list(dropped)})
                except ConnectionError:
                    self._lose(worker, None)

    def _idle_worker(self, name: str, request: Header) -> Worker | None:
        pool = self._pools[name]
        idle = next((worker for worker in pool if not worker.request), None)
        if not idle and len(pool) < request["width"]:
            foreign = [self._requests, self._replies, *(w.fileno() for w in self._workers())]
            pool.append(idle := Worker(request, self._store, foreign))
        return idle

    def _hear(self, worker: Worker) -> None:
        try:
            reply, blobs = wire.receive(worker.fileno())
        except EOFError:
            self._lose(worker, None)
            return
        request, worker.request = worker.request or {}, None
        if (
            reply.get("fatal")
            and reply["failure"]["status"] == "runtime"
            and self._retry(worker, request)
        ):
            self._retire([worker])
            return
        worker.served += 1
        if key := reply.pop("keep", None):
            self._store[key] = {"op": "put", "key": key, **reply}, blobs
            blobs = []
        worker.take_output()  # it is no part of a later crash
        wire.send(self._replies, reply | {"id": request["id"]}, blobs)
        if reply.get("fatal"):
            self._retire([worker])

    def _retry(self, worker: Worker, request: Header) -> bool:
        """An earlier config, or a leak, may have done the damage: only a fresh worker can blame."""
        if worker.served:
            self._waiting[request["pool"]].appendleft(request)
        return bool(worker.served)

    def _lose(self, worker: Worker, late: str | None) -> None:
        """Answer for a worker that crashed, or that missed the deadline described by `late`."""
        request, phase, output = worker.request or {}, worker.deadline.phase, worker.take_output()
        (end,) = self._retire([worker])
        if not late and self._retry(worker, request):
            return
        failure = {
            "status": "timeout" if late else "compile" if phase == "build" else "runtime",
            "message": late or f"the worker died in {PHASES[phase]}: {end}\n{output}".strip(),
            "facts": {"build_failed": phase == "build"},
        }
        wire.send(self._replies, {"id": request["id"], "failure": failure})

    def _retire(self, workers: list[Worker]) -> list[str]:
        for pool in self._pools.values():
            pool[:] = [worker for worker in pool if worker not in workers]
        for worker in workers:
            worker.kill()
        return [worker.reap() for worker in workers]


def _machine() -> Header:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return {
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1,
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "boot": boot.read_text() if os.access(boot, os.R_OK) else "",
        "advice": advice("runtime"),
    }


def main() -> None:
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.write(replies, wire.GREETING)
    wire.send(replies, _machine())
    Agent(requests, replies).run()
    os._exit(0)
