"""One running relay: C calls on another machine, sent in batches.

The size of every answer is fixed here, before it is asked for. What comes back is numbers and
bytes, and an address among them is only ever sent back.
"""

from __future__ import annotations

import signal
import struct
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from autotune.backend import wire
from autotune.backend.deadline import Deadline, Phase
from autotune.backend.driver import DriverError
from autotune.backend.relay.build import Target
from autotune.errors import DeviceError

_GREETING = b"\nautotune relay ready\n"
_ANSWERED, _ENDED = 0x52454C41, 0x52454C45
_VALUE, _SENT, _ANSWER, _WORD_AT = range(4)
_HEAD, _CALL, _RESULT = struct.Struct("<4I"), struct.Struct("<Q6I"), struct.Struct("<Q")
_SIGALRM, _RTLD_NOW, _MAX_TEXT, _CACHED_BYTES = 14, 2, 1 << 16, 256
_SLACK_S = 25.0
"""The relay keeps the deadlines. Ours are later, by more than it takes to notice a silent link."""


@dataclass(frozen=True)
class Out:
    """An argument that points to bytes for the function to fill."""

    size: int


@dataclass(frozen=True)
class WordAt:
    """An argument that an earlier call of the batch may have left at this address."""

    address: int


@dataclass(frozen=True)
class Wide:
    """An argument of 64 bits, even where pointers have 32."""

    value: int


Argument = int | bytes | str | Out | WordAt | Wide


class LinkLost(Exception):
    """The stream ended or is garbled. No config is to blame."""


@dataclass
class RelayDied(Exception):
    """In the driver, or at its deadline. The worker's `Deadline` says in which phase."""

    end: str
    late: bool


class Call(NamedTuple):
    name: str
    code: bytes
    answer_size: int

    def around(self, argument: int) -> tuple[bytes, bytes]:
        """Its code before and after the eight bytes of one argument."""
        at = _CALL.size + 8 * argument
        return self.code[:at], self.code[at + 8 :]


class Answer:
    """What a call gave. Looking at it sends the batch, if that has not gone yet."""

    __slots__ = "_at", "_batch"

    def __init__(self, batch: _Batch, at: int) -> None:
        self._batch, self._at = batch, at

    @property
    def made(self) -> bool:
        """Whether the call is known to have been made, and if it was checked, to have succeeded."""
        return self._at < self._batch.made

    @property
    def skipped(self) -> bool:
        """Whether its batch has gone, and ended at this call or before it."""
        return self._batch.received is not None and not self.made

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """From its result on, and through the answers of the calls after it."""
        return struct.unpack_from(layout, self._batch.answers(), self._at)

    @property
    def word(self) -> int:
        return int(self.unpack("<Q")[0])

    @property
    def status(self) -> int:
        return int(self.unpack("<i")[0])

    def raw(self, size: int) -> memoryview:
        return memoryview(self._batch.answers())[self._at : self._at + size]

    def data(self, size: int) -> memoryview:
        """The bytes that it filled."""
        return self.raw(8 + size)[8:]


class _Batch:
    def __init__(self, session: Session) -> None:
        self.calls: list[Call] = []
        self.phases: list[tuple[int, Phase, float]] = []
        self.size, self.made, self._session = 0, 0, session
        self.received: bytes | None = None

    def answers(self) -> bytes:
        if self.received is None:
            self._session.send()
        return self.received or b""


class Session:
    """With `idle_s`, the relay ends when it has heard nothing for so long."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        target: Target,
        deadline: Deadline | None = None,
        idle_s: int = 0,
    ) -> None:
        assert process.stdin and process.stdout
        self._process, self._out, self._in = process, process.stdin, process.stdout
        self.target, self._deadline, self._idle_s = target, deadline, idle_s
        self.letter = "Q" if target.word == 8 else "I"
        """For `struct`: a pointer or a size."""
        self.dropped: list[Callable[[], object]] = []
        """Releases. They wait for the batch that may still use their handles."""
        self.send: Callable[[], None] = self.exchange
        """All who need an answer call this. A queue puts its own in, to know what became of its launches."""
        self._batch, self._armed = _Batch(self), (Phase.OPEN, 0.0)
        self._timer_due = False
        self._cached = lru_cache(1 << 14)(self._encode)
        if not wire.skip_to(self._in, _GREETING):
            raise LinkLost
        found = struct.unpack("<3Q", self._read(24))
        self.functions = dict(zip(("dlopen", "dlsym", "dlerror"), found, strict=True))
        libc = self.load(target.libraries[0])
        names = "calloc clock_gettime fclose fopen fread free fwrite memcmp memcpy memset mkdir"
        self.find(libc, f"{names} pclose popen remove rename setenv setitimer strncpy".split())

    def load(self, library: str) -> int:
        return self.call("dlopen", library, _RTLD_NOW).word

    def find(self, library: int, names: Sequence[str], finder: str = "dlsym") -> None:
        first = [library] * (finder == "dlsym")
        found = {name: self.call(finder, *first, name) for name in names}
        self.functions |= {name: answer.word for name, answer in found.items()}
        self._cached.cache_clear()

    def words(self, *values: int) -> bytes:
        return struct.pack(f"<{len(values)}{self.letter}", *values)

    def encode(self, name: str, *arguments: Argument, checked: bool = False) -> Call:
        """A `checked` call that returns anything but 0 ends its batch with a `DriverError`."""
        for each in arguments:
            if type(each) is bytes and len(each) > _CACHED_BYTES:
                return self._encode(name, arguments, checked)
        return self._cached(name, arguments, checked)

    def _encode(self, name: str, arguments: tuple[Argument, ...], checked: bool) -> Call:
        if not (function := self.functions.get(name)):
            raise DeviceError(f"the driver has no {name}; autotune needs OpenCL 1.2")
        pairs, sent, room = list[tuple[int, int]](), bytearray(), 0
        for each in arguments:
            if isinstance(each, str | bytes):
                pairs.append((_SENT, len(sent)))
                sent += each.encode(errors="replace") + b"\0" if isinstance(each, str) else each
                sent += bytes(-len(sent) % 8)
            elif isinstance(each, Out):
                pairs.append((_ANSWER, room))
                room += each.size + -each.size % 8
            elif isinstance(each, WordAt):
                pairs.append((_WORD_AT, each.address))
            elif isinstance(each, Wide) and self.target.word == 4:  # in an even pair of registers
                halves = [0] * (len(pairs) % 2) + [each.value & 0xFFFFFFFF, each.value >> 32]
                pairs += [(_VALUE, half) for half in halves]
            else:
                pairs.append((_VALUE, each.value if isinstance(each, Wide) else each))
        kinds = sum(kind << 2 * at for at, (kind, _) in enumerate(pairs))
        body = b"".join(_RESULT.pack(value) for _, value in pairs) + sent
        head = _CALL.pack(function, _CALL.size + len(body), 8 + room, kinds, len(pairs), checked, 0)
        return Call(name, head + body, 8 + room)

    def queue(self, *calls: Call) -> Answer:
        """The answer is the first's."""
        batch = self._batch
        if self._timer_due:
            self._start_timer()
        answer = Answer(batch, batch.size)
        batch.calls += calls
        for call in calls:
            batch.size += call.answer_size
        return answer

    def call(self, name: str, *arguments: Argument, checked: bool = False) -> Answer:
        return self.queue(self.encode(name, *arguments, checked=checked))

    def arm(self, phase: Phase, seconds: float) -> None:
        """The deadline of the calls from here on. It starts when the relay comes to them."""
        self._armed, self._timer_due = (phase, seconds), True
        self.extend(seconds)

    def extend(self, seconds: float | None = None) -> None:
        """Start our own deadline again: a slow cable is no hang."""
        if self._deadline:
            self._deadline.arm(self._armed[0], seconds or self._armed[1], _SLACK_S)

    def _start_timer(self) -> None:
        self._timer_due = False
        self._batch.phases.append((len(self._batch.calls), *self._armed))
        microseconds = max(1, int(min(self._armed[1], 1e8) * 1e6))
        self.call("setitimer", 0, self.words(0, 0, *divmod(microseconds, 10**6)), 0)

    def exchange(self) -> None:
        """Make the calls that are queued, and raise for a checked one that fails."""
        batch, self._batch = self._batch, _Batch(self)
        self._timer_due = bool(self._armed[1])  # a timer ends with its batch
        batch.received = bytes(batch.size)
        if len(batch.phases) > 1:
            self.extend(min(sum(seconds for *_, seconds in batch.phases), 1e8))
        code = b"".join([call.code for call in batch.calls])
        head = _HEAD.pack(len(code), batch.size, self._idle_s, 0)
        with suppress(OSError):  # it has ended, and may have said how
            wire.write(self._out.fileno(), memoryview(head + code))
        kind, made, status, _ = _HEAD.unpack(self._read(_HEAD.size))
        if kind == _ENDED:
            raise self._death(batch, made, status)
        if kind != _ANSWERED or made > len(batch.calls):
            raise LinkLost
        batch.received, failed = self._read(batch.size), batch.calls[made:]
        batch.made = batch.size - sum(call.answer_size for call in failed)
        while self.dropped:
            self.dropped.pop()()
        if failed:
            raise DriverError(failed[0].name, Answer(batch, batch.made).status)

    def _death(self, batch: _Batch, made: int, status: int) -> RelayDied:
        self.close()  # for the last of what it printed
        begun = [armed[1:] for armed in batch.phases if armed[0] <= made]
        if self._deadline:
            self._deadline.arm(*(begun or [self._armed])[-1], _SLACK_S)
        end = f"exit status {status >> 8 & 255}"
        with suppress(ValueError):
            end = signal.strsignal(status & 127) or end
        return RelayDied(end, late=status & 127 == _SIGALRM)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._in.read(min(size, 1 << 20))):
                raise LinkLost
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def shell(self, script: str) -> str:
        """The start of what a script of ours prints."""
        if not (stream := self.call("popen", script, "r").word):
            return ""
        printed = self.call("fread", Out(_MAX_TEXT), 1, _MAX_TEXT, stream)
        self.call("pclose", stream)
        return text_of(printed.data(_MAX_TEXT))

    def close(self) -> None:
        hang_up(self._process)


def hang_up(process: subprocess.Popen[bytes]) -> None:
    """The other side clears up when its input ends."""
    assert process.stdin
    process.stdin.close()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def text_of(data: bytes | memoryview) -> str:
    return bytes(data).partition(b"\0")[0].decode(errors="replace")
