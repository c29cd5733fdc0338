"""Launches whose fate and times are asked for together, with the batch that waits for them.

A trial may have hundreds, and the device is idle while they are prepared, so little is done for each.
"""

from __future__ import annotations

import struct
from functools import cache, lru_cache

from autotune.backend.codes import REFUSALS, explain
from autotune.backend.driver import DriverError, Extent
from autotune.backend.relay.memory import Owned, allocate
from autotune.backend.relay.session import Answer, Call, Out, Session, WordAt
from autotune.errors import DeviceError
from autotune.model.failure import Failure, Status

_LAUNCH = "clEnqueueNDRangeKernel"
_STATUS, _STAMPS, _CELLS, _INVALID_GLOBAL_SIZE = 0x11D3, range(0x1280, 0x1284), 1 << 14, -63
_REPORT = "<i4xi4x" + "i4xQ" * len(_STAMPS)
_REPORT_BYTES = struct.calcsize(_REPORT)


class Event:
    """Its handle stays in a cell on the other machine, so a launch need not be waited for."""

    __slots__ = "_dropped", "cell", "launched", "report", "waited"

    def __init__(self, dropped: list[tuple[int, Answer]], cell: int, launched: Answer) -> None:
        self._dropped, self.cell, self.launched = dropped, cell, launched
        self.waited: Answer | None = None
        self.report: tuple[int, ...] = 0, 1
        """The error and the value of its status, then of each stamp."""

    def __del__(self) -> None:
        self._dropped.append((self.cell, self.launched))


class Events:
    def __init__(self, session: Session, queue: int) -> None:
        self._session, self._queue = session, queue
        self._blocks: list[Owned] = []
        self._free: list[int] = []
        self._dropped: list[tuple[int, Answer]] = []
        self._running: list[Event] = []
        self._ended: list[Event] = []
        self._stopped_by: Exception | None = None
        self._calls, self._launch = cache(self._calls_about), lru_cache(256)(self._encode_launch)
        self._grow()
        session.send = self._send

    def _grow(self) -> None:
        self._blocks.append(block := allocate(self._session, 8 * _CELLS))
        self._free += range(block.address, block.address + 8 * _CELLS, 8)

    def _calls_about(self, cell: int) -> tuple[Call, Call, tuple[Call, ...]]:
        """To wait for its event, to release it, and for its report."""
        encode, event = self._session.encode, WordAt(cell)
        stamps = (encode("clGetEventProfilingInfo", event, what, 8, Out(8), 0) for what in _STAMPS)
        report = encode("clGetEventInfo", event, _STATUS, 4, Out(4), 0), *stamps
        return encode("clWaitForEvents", 1, cell), encode("clReleaseEvent", event), report

    def _encode_launch(self, kernel: int, *extents: Extent | None) -> tuple[bytes, bytes]:
        """The call, before and after its cell."""
        session, items = self._session, extents[1] or ()
        if max(items) >> 8 * session.target.word:
            raise DriverError(_LAUNCH, _INVALID_GLOBAL_SIZE)
        sizes = (session.words(*each) if each else 0 for each in extents)
        about = self._queue, kernel, len(items), *sizes, 0, 0
        return session.encode(_LAUNCH, *about, 0, checked=True).around(len(about))

    def launch(self, kernel: int, *extents: Extent | None) -> Event:
        """The extents are the offset, the global size and the local size."""
        before, after = self._launch(kernel, *extents)
        if not self._free:
            self._grow()
        code = before + (cell := self._free.pop()).to_bytes(8, "little") + after
        event = Event(self._dropped, cell, self._session.queue(Call(_LAUNCH, code, 8)))
        self._running.append(event)
        return event

    def wait(self, event: Event) -> None:
        if not (event.waited or event.launched.skipped) and event.report[1] > 0:
            event.waited = self._session.queue(self._calls(event.cell)[0])
            self._ended += self._leave(event)

    def _leave(self, event: Event) -> list[Event]:
        """The queue is in order, so those before it have ended too."""
        count = self._running.index(event) + 1 if event in self._running else 0
        ended, self._running = self._running[:count], self._running[count:]
        return ended

    def _send(self) -> None:
        """The batch, with questions about what it waits for. A refused launch shows only now."""
        asked, self._ended, session = self._ended, [], self._session
        reports = session.queue(*[call for each in asked for call in self._calls(each.cell)[2]])
        try:
            session.exchange()
        except DriverError as error:
            self._running, self._stopped_by = [], DeviceError(str(error))
            if error.routine == _LAUNCH and error.code in REFUSALS:
                message = f"the launch was refused: {explain(error.code)}"
                self._stopped_by = Failure(Status.REFUSED, message)
                raise self._stopped_by from None
            raise
        rows = struct.iter_unpack(_REPORT, reports.raw(_REPORT_BYTES * len(asked)))
        for event, row in zip(asked, rows, strict=True):
            event.report = row
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        session.queue(*[self._calls(cell)[1] for cell, launched in dropped if launched.made])
        self._free += [cell for cell, _ in dropped]

    def _report(self, event: Event) -> tuple[int, ...]:
        if event.report[1] > 0:
            if event.launched.skipped:
                raise self._stopped_by or DeviceError("a launch was not made")
            if event not in self._ended:
                self._ended.append(event)
            try:
                self._send()
            except DriverError as error:  # of an earlier call, and not the event's
                raise DeviceError(str(error)) from None
            if event.report[1] <= 0:
                self._leave(event)
        return event.report

    def status(self, event: Event) -> int:
        failed, status = self._report(event)[:2]
        if failed:
            raise DriverError("clGetEventInfo", failed)
        return min(0, status) or (event.waited and event.waited.status) or status

    def stamps(self, event: Event) -> tuple[int, ...]:
        report = self._report(event)
        if any(report[2::2]):
            raise DriverError("clGetEventProfilingInfo", min(report[2::2]))
        return report[3::2]
