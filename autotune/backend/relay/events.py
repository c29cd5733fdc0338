"""Launches whose fate and times are asked for together, when the first of them is needed."""

from __future__ import annotations

from functools import cache

from autotune.backend.codes import REFUSALS, explain
from autotune.backend.driver import DriverError, Extent
from autotune.backend.relay.memory import Owned, allocate
from autotune.backend.relay.session import Answer, Call, Out, Session, WordAt
from autotune.errors import DeviceError
from autotune.model.failure import Failure, Status

LAUNCH = "clEnqueueNDRangeKernel"
_STATUS, _STAMPS, _CELLS, _INVALID_GLOBAL_SIZE = 0x11D3, range(0x1280, 0x1284), 1 << 14, -63
_REPORT = "<i4xi4x" + "i4xQ" * len(_STAMPS)


class Event:
    """Its handle stays in a cell on the other machine, so a launch need not be waited for."""

    def __init__(self, owner: Events, cell: int, launched: Answer) -> None:
        self._owner, self.cell, self.launched = owner, cell, launched
        self.waited: Answer | None = None
        self.report: Answer | None = None

    def __del__(self) -> None:
        owner, cell, launched = self._owner, self.cell, self.launched
        owner.session.dropped.append(lambda: owner.release(cell, launched))


class Events:
    def __init__(self, session: Session, queue: int) -> None:
        self.session, self._queue = session, queue
        self._blocks: list[Owned] = []
        self._free: list[int] = []
        self._running: list[Event] = []
        self._ended: list[Event] = []
        self._questions = cache(self._questions_about)
        self._grow()

    def _grow(self) -> None:
        self._blocks.append(block := allocate(self.session, 8 * _CELLS))
        self._free += range(block.address, block.address + 8 * _CELLS, 8)

    def release(self, cell: int, launched: Answer) -> None:
        if launched.made:
            self.session.queue(self._questions(cell)[0])
        self._free.append(cell)

    def _questions_about(self, cell: int) -> tuple[Call, ...]:
        """Its release, then its status and its stamps."""
        encode, event = self.session.encode, WordAt(cell)
        stamps = (encode("clGetEventProfilingInfo", event, what, 8, Out(8), 0) for what in _STAMPS)
        status = encode("clGetEventInfo", event, _STATUS, 4, Out(4), 0)
        return encode("clReleaseEvent", event), status, *stamps

    def launch(self, kernel: int, *extents: Extent | None) -> Event:
        """The extents are the offset, the global size and the local size."""
        session, items = self.session, extents[1] or ()
        if max(items) >> 8 * session.target.word:
            raise DriverError(LAUNCH, _INVALID_GLOBAL_SIZE)
        if not self._free:
            self._grow()
        cell, sizes = self._free.pop(), [session.words(*each) if each else 0 for each in extents]
        about = self._queue, kernel, len(items), *sizes, 0, 0, cell
        self._running.append(event := Event(self, cell, session.call(LAUNCH, *about, checked=True)))
        return event

    def wait(self, event: Event) -> None:
        if not (event.waited or self._is_over(event)):
            event.waited = self.session.call("clWaitForEvents", 1, event.cell)
            if event in self._running:  # the queue is in order
                count = self._running.index(event) + 1
                self._ended += self._running[:count]
                del self._running[:count]

    def _is_over(self, event: Event) -> bool:
        return bool(event.report and event.report.made and event.report.unpack(_REPORT)[1] <= 0)

    def _report(self, event: Event) -> tuple[int, ...]:
        if not self._is_over(event):
            for each in {*self._ended, event}:
                each.report = self.session.queue(*self._questions(each.cell)[1:])
            self._ended.clear()
            try:
                self.send()
            except DriverError as error:  # of an earlier call, and not the event's
                raise DeviceError(str(error)) from None
            if self._is_over(event) and event in self._running:
                del self._running[: self._running.index(event) + 1]
        assert event.report
        return event.report.unpack(_REPORT)

    def send(self) -> None:
        """A launch that is refused shows only now."""
        try:
            self.session.send()
        except DriverError as error:
            self._running, self._ended = [], []
            if error.routine == LAUNCH and error.code in REFUSALS:
                message = f"the launch was refused: {explain(error.code)}"
                raise Failure(Status.REFUSED, message) from None
            raise

    def status(self, event: Event) -> int:
        failed, status = self._report(event)[:2]
        if failed:
            raise DriverError("clGetEventInfo", failed)
        return min(0, status) or (event.waited and event.waited.status) or status

    def stamps(self, event: Event) -> tuple[int, ...]:
        report = self._report(event)
        if failed := min(report[2::2]):
            raise DriverError("clGetEventProfilingInfo", failed)
        return report[3::2]
