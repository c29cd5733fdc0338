"""The process that owns the workers, on this machine or on a board. It never calls the driver.

It reads requests from standard input, hands each to a worker of the named pool, and answers for
any worker that crashes or misses its deadline. It keeps the arrays and binaries that workers need,
so they cross a link once. When its input closes, however the command ended, it kills them all.

For a phone, or a board without pyopencl, it runs on this machine, and each worker starts a relay.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from autotune.backend import protocol, wire
from autotune.backend.deadline import Phase
from autotune.backend.install import advice
from autotune.backend.process import Process
from autotune.backend.relay.keeper import Keeper
from autotune.backend.relay.watch import Watch
from autotune.backend.wire import Header, Message, Op
from autotune.errors import AutotuneError
from autotune.model.failure import Failure, Status
from autotune.model.thermal import Reading

_POLL_S, _DYING_S, _PARTING_S = 0.05, 5.0, 0.2


class Agent:
    def __init__(self, requests: int, replies: int, prelude: str, keeper: Keeper | None) -> None:
        self._replies, self._prelude, self._place = replies, prelude, keeper and keeper.place
        self._store: dict[str, Message] = {}
        self._waiting: dict[str, deque[Header]] = defaultdict(deque)
        self._pools: dict[str, list[Process]] = defaultdict(list)
        self._news: SimpleQueue[tuple[Process | None, Message | None]] = SimpleQueue()
        self._listen(None, requests)
        self._watch = keeper and Watch(keeper, self._pass_on)

    def _pass_on(self, news: Header | None) -> None:
        """From the watch. When the link to a relay is lost the agent ends, as one on a board would."""
        self._news.put((None, ({"op": Op.NEWS, "news": news}, []) if news else None))

    def _listen(self, worker: Process | None, stream: int) -> None:
        """A thread for each stream, as Windows cannot wait on several pipes."""

        def read() -> None:
            with suppress(EOFError):
                while True:
                    self._news.put((worker, wire.receive(stream)))
            os.close(stream)
            self._news.put((worker, None))

        threading.Thread(target=read, daemon=True).start()

    def _workers(self) -> list[Process]:
        return [worker for pool in self._pools.values() for worker in pool]

    def run(self) -> None:
        try:
            while self._step():
                for worker in self._workers():
                    if worker.request and self._news.empty() and (late := worker.deadline.missed()):
                        self._lose(worker, late)
                self._dispatch()
        except OSError:
            pass
        except Exception:
            wire.send(self._replies, {"bug": traceback.format_exc()})
        finally:
            self._retire(self._workers(), _PARTING_S)

    def _step(self) -> bool:
        """Take in one message. Says whether the command is still there."""
        try:
            busy = any(worker.request for worker in self._workers())
            worker, message = self._news.get(timeout=_POLL_S if busy else None)
        except Empty:
            return True
        if worker is None:
            return message is not None and self._accept(*message)
        if message and "lost" in message[0] and worker in self._workers():
            return False
        if worker in self._workers():
            self._hear(worker, *message) if message else self._lose(worker, None)
        return True

    def _accept(self, header: Header, blobs: list[object]) -> bool:
        match header["op"]:
            case Op.PUT:
                self._store[header["key"]] = header, blobs
            case Op.DROP:
                self._store.pop(header["key"], None)
                if self._watch:
                    self._watch.order(header)
            case Op.SENSE if self._watch:
                self._watch.order(header)
            case Op.SENSE:
                wire.send(self._replies, {"id": header["id"], "reply": Reading()})
            case Op.NEWS:
                wire.send(self._replies, header["news"])
            case Op.STOP:
                self._waiting[header["pool"]].clear()
                pool = self._pools[header["pool"]]
                self._retire([worker for worker in pool if worker.request or header["idle"]])
            case Op.QUIT:
                return False
            case _:
                self._waiting[header["pool"]].append(header)
        return True

    def _dispatch(self) -> None:
        for name, waiting in self._waiting.items():
            while waiting and (worker := self._idle_worker(name, waiting[0])):
                if self._watch and self._watch.holds and waiting[0]["request"].get("timed"):
                    break  # until a reading says that the phone has cooled
                worker.request = request = waiting.popleft()
                worker.deadline.arm(Phase.OPEN, request["deadlines"]["open"])
                dropped = worker.holds - self._store.keys()
                worker.holds -= dropped
                with suppress(OSError):  # it has died, which its stream will tell
                    for key in request["needs"]:
                        if key in self._store and key not in worker.holds:
                            worker.holds.add(key)
                            wire.send(worker.requests, *self._store[key])
                    wire.send(
                        worker.requests, request | {"dropped": list(dropped), "place": self._place}
                    )

    def _idle_worker(self, name: str, request: Header) -> Process | None:
        pool = self._pools[name]
        idle = next((worker for worker in pool if not worker.request), None)
        if not idle and len(pool) < request["width"]:
            pool.append(idle := Process(request, self._store, self._prelude))
            self._listen(idle, idle.replies)
        return idle

    def _hear(self, worker: Process, reply: Header, blobs: list[object]) -> None:
        if "died" in reply:
            self._lose(worker, worker.deadline.overrun if reply["late"] else None, reply["died"])
            return
        request, worker.request, failure = worker.request or {}, None, reply.get("failure", {})
        worker.take_output()  # it is no part of a later crash
        if failure.get("fatal"):
            self._retire([worker])
            if failure["status"] == Status.CRASH and self._retry(worker, request):
                return
        worker.served += 1
        if key := reply.pop("keep", None):
            self._store[key], blobs = ({"op": Op.PUT, "key": key, **reply}, blobs), []
        wire.send(self._replies, reply | {"id": request["id"]}, blobs)

    def _retry(self, worker: Process, request: Header) -> bool:
        """An earlier config, or a leak, may have done the damage: only a fresh worker can blame."""
        if worker.served:
            self._waiting[request["pool"]].appendleft(request)
        return bool(worker.served)

    def _lose(self, worker: Process, late: str | None, relay_s_end: str = "") -> None:
        """Answer for a worker that crashed, or that missed the deadline described by `late`."""
        request, phase, output = worker.request, worker.deadline.phase, worker.take_output()
        (end,) = self._retire([worker])
        if not request or (not late and self._retry(worker, request)):
            return
        building = phase is Phase.BUILD
        status = Status.TIMEOUT if late else Status.COMPILE if building else Status.CRASH
        message = (
            late or f"the worker died in {phase.words}: {relay_s_end or end}\n{output}".strip()
        )
        failure = Failure(status, message, build_failed=building)
        wire.send(self._replies, {"id": request["id"], "failure": vars(failure)})

    def _retire(self, workers: list[Process], seconds: float = _DYING_S) -> list[str]:
        """A GPU's driver takes a second to clear up after killed workers."""
        for pool in self._pools.values():
            pool[:] = [worker for worker in pool if worker not in workers]
        for worker in workers:
            worker.kill()
        end = time.monotonic() + seconds
        return [worker.reap(end) for worker in workers]


def _memory() -> int:
    if sys.platform == "win32":
        kib = ctypes.c_uint64()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kib))
        return kib.value << 10
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _machine() -> protocol.Machine:
    boot = Path("/proc/sys/kernel/random/boot_id")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    booted = boot.read_text() if os.access(boot, os.R_OK) else ""
    return protocol.Machine(cores or 1, _memory(), booted, advice())


def main(prelude: str, relayed: str | None = None, ssh: Sequence[str] = ()) -> None:
    """`relayed` names the machine to put a relay on, and `ssh` reaches it unless it is a phone."""
    requests, replies = wire.take_stdio()
    os.write(replies, wire.GREETING)
    try:
        keeper = Keeper(relayed, ssh) if relayed else None
    except (AutotuneError, OSError) as error:
        wire.send(replies, {"error": str(error)})
        return
    machine = keeper.machine if keeper else _machine()
    wire.send(replies, {"version": protocol.VERSION, "machine": machine})
    Agent(requests, replies, prelude, keeper).run()
    if keeper:
        keeper.close()
    os._exit(0)
