"""The command's end of the stream to one agent. A stream that breaks is opened again."""

from __future__ import annotations

import itertools
import logging
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from autotune.backend import protocol, wire
from autotune.backend.launchers import Launcher
from autotune.backend.protocol import Check, Item, Machine, Request, decoder, reply_type
from autotune.backend.wire import Header, Op
from autotune.errors import DeviceError, InternalError, Interrupted
from autotune.model.failure import Failure, Status
from autotune.model.thermal import Reading

RECONNECT_S = 600.0
_ANSWER_S = 3.0
_SSH_FAILED = 255
_NEEDS = "must work, and a Python that --remote-python names must have numpy and pyopencl"
log = logging.getLogger("autotune")
_ids = itertools.count()


class Sense(Request[Reading]):
    """For the agent itself."""


@dataclass(eq=False)
class _Pending:
    request: Request[Any]
    header: Header
    items: Sequence[Item]
    future: Future[Any] = field(default_factory=Future)
    sent: bool = False
    suspected: bool = False


class Link:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self.remote = launcher, launcher.remote
        self._pending: dict[int, _Pending] = {}
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self._broken: Exception | None = None
        self._sent: set[str] = set()
        self._asked: tuple[float, Future[Reading]] | None = None
        self.lost_at: float | None = None
        """Since when it is down. Meanwhile requests are kept, and no caller is blocked."""
        self.readings: list[tuple[float, Reading]] = []
        """Each change in a phone's temperature, with its time."""
        try:
            self._connect()
        except DeviceError:
            if not launcher.otherwise or self._process.returncode == _SSH_FAILED:
                raise
            self._launcher = launcher.otherwise
            self._connect()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _connect(self) -> None:
        with tempfile.TemporaryFile() as errors:
            self._process = process = self._launcher.start(errors)
            assert process.stdin and process.stdout
            self._out, self._in = process.stdin, process.stdout
            wire.widen(self._out.fileno()), wire.widen(self._in.fileno())
            try:
                if self._closed.is_set():
                    process.kill()
                wire.write(self._out.fileno(), memoryview(self._launcher.script))
                if not wire.skip_to(self._in, wire.GREETING):
                    raise EOFError
                hello = wire.receive(self._in.fileno())[0]
            except (EOFError, OSError):
                self._hang_up()
                message = f"cannot start a worker: {wire.last_words(errors)}"
                if self.remote and self._launcher.relay_by is None:
                    message = f"{self.remote}: {message}\n`ssh {self.remote}` {_NEEDS}"
                raise DeviceError(message) from None
        if "error" in hello:
            self._hang_up()
            raise DeviceError(str(hello["error"]))
        if (version := hello.get("version")) != protocol.VERSION:
            self._hang_up()
            raise DeviceError(f"the worker speaks protocol {version}; reinstall autotune")
        self.machine: Machine = decoder(Machine)(hello["machine"])

    def _hang_up(self) -> None:
        self._out.close()
        self._in.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def request(self, request: Request[Any], route: Header, items: Sequence[Item]) -> Future[Any]:
        """Send a request, after those of its items that the agent lacks."""
        header = {"id": next(_ids), "op": type(request).__name__, "request": vars(request)}
        pending = _Pending(request, header | route, items)
        with self._sending:
            if self._broken or self._closed.is_set():
                raise self._broken or DeviceError("the link is closed")
            self._post(pending)
        return pending.future

    def _post(self, pending: _Pending) -> None:
        self._pending[pending.header["id"]], pending.sent = pending, not self.lost_at
        self._send(pending.header, pending.items)

    def hand_over(self, other: Link, device: int) -> None:
        """Have an identical device answer the requests of this link, which is down."""
        with self._sending:
            orphans = self._take_unblamed(rebooted=False)
        with other._sending:
            for pending in orphans:
                pending.header["device"] = device
                other._post(pending)

    def sense(self) -> Future[Reading]:
        """A new reading. Only one from behind a relay tells anything."""
        return self.request(Sense(), {"op": Op.SENSE, "pool": "", "width": 0, "needs": []}, ())

    def is_silent(self) -> bool:
        """For one who asks again and again, and cannot wait until the link is known to be lost."""
        if self._asked and time.monotonic() < self._asked[0] + _ANSWER_S:
            return False
        if self._asked and not self._asked[1].done():
            return True
        self._asked = time.monotonic(), self.sense()
        return False

    def _send(self, header: Header, items: Sequence[Item] = ()) -> None:
        if self.lost_at:
            return
        with suppress(OSError, ValueError):  # the reader will notice too, and send it again
            for item in items:
                if item.key not in self._sent:
                    self._sent.add(item.key)
                    put = {"op": Op.PUT, "key": item.key, "value": item.value}
                    wire.send(self._out.fileno(), put, item.blobs)
            wire.send(self._out.fileno(), header)

    def drop(self, key: str) -> None:
        with self._sending:
            if not any(key in pending.header["needs"] for pending in list(self._pending.values())):
                self._sent.discard(key)
                self._send({"op": Op.DROP, "key": key})

    def stop(self, pool: str, idle: bool) -> None:
        """Forget a pool's requests, and kill its busy workers, or with `idle` all of them."""
        with self._sending:
            for number, pending in list(self._pending.items()):
                if pending.header["pool"] == pool and self._pending.pop(number, None):
                    pending.future.set_exception(Interrupted())
            self._send({"op": Op.STOP, "pool": pool, "idle": idle})

    def _read(self) -> None:
        try:
            while not self._closed.is_set():
                try:
                    self._deliver(*wire.receive(self._in.fileno()))
                except (EOFError, OSError, ValueError):
                    if not self._closed.is_set():
                        self._process.kill()  # which frees a thread that is stuck in sending
                    with self._sending:
                        self.lost_at = time.monotonic()
                        self._hang_up()
                    self._reconnect()
        except (DeviceError, InternalError) as error:
            with self._sending:
                self._broken = error
                while self._pending:
                    self._pending.popitem()[1].future.set_exception(error)

    def _deliver(self, reply: Header, blobs: list[Any]) -> None:
        """A bug ends every request, so it shows even if nobody waits for the one that met it."""
        if "bug" in reply:
            raise InternalError(f"in a worker:\n{reply['bug']}")
        try:
            if "thermal" in reply and self.machine.relayed:
                self._note(decoder(Reading)(reply["thermal"]))
                return
            if not (pending := self._pending.get(reply["id"])):
                return
            failed = "failure" in reply
            kind = Failure if failed else reply_type(pending.request)
            value = decoder(kind)(reply["failure" if failed else "reply"])
            value = value._replace(blobs=blobs) if blobs else value
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InternalError(f"a worker's reply breaks the protocol: {error!r}") from error
        if self._pending.pop(reply["id"], None):
            (pending.future.set_exception if failed else pending.future.set_result)(value)

    def _note(self, reading: Reading) -> None:
        last = self.readings[-1][1] if self.readings else None
        if reading.throttled and not (last and last.throttled):
            log.warning("%s is hot (%s); waiting for it to cool", self.remote, reading)
        if reading != last:
            self.readings.append((time.monotonic(), reading))

    def _reconnect(self) -> None:
        boot, give_up = self.machine.boot, time.monotonic() + RECONNECT_S * bool(self.remote)
        if self.remote and not self._closed.is_set():
            limit = f"for up to {RECONNECT_S / 60:.0f} minutes, or until --time or Ctrl-C"
            log.warning("%s: the link dropped; waiting for it %s", self.remote, limit)
        while not self._closed.is_set():
            try:
                self._connect()
            except DeviceError:
                if time.monotonic() > give_up:
                    raise
                self._closed.wait(1.0)
            else:
                if self.remote:
                    log.warning("%s: the link is back", self.remote)
                with self._sending:
                    self.lost_at, self._sent = None, set()
                    for pending in self._take_unblamed(rebooted=self.machine.boot != boot):
                        self._post(pending)
                return

    def _take_unblamed(self, rebooted: bool) -> list[_Pending]:
        """What was running is blamed for a reboot or a second dropped link. The rest goes on."""
        running, rest = Counter[str](), []
        for pending in map(self._pending.pop, sorted(self._pending)):
            running[pool := pending.header["pool"]] += 1
            if pending.sent and running[pool] <= pending.header["width"]:
                if pending.suspected or (rebooted and isinstance(pending.request, Check)):
                    what = "the machine rebooted" if rebooted else "the link dropped twice"
                    pending.future.set_exception(Failure(Status.CRASH, f"{what} while this ran"))
                    continue
                pending.suspected = True
            rest.append(pending)
        return rest

    def close(self) -> None:
        """Returns once the agent has killed its workers. A board's does so when ssh ends, too."""
        self._closed.set()
        patience = 3 if self.remote and not self.machine.relayed else 15
        if not self.lost_at and self._sending.acquire(timeout=patience / 3):
            self._send({"op": Op.QUIT})
            self._sending.release()
            self._reader.join(patience)
        if self._reader.is_alive():
            self._process.kill()
            self._reader.join(1)
        self._hang_up()
