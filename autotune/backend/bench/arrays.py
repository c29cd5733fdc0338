"""A kernel's arrays on the device: guarded, restored before a check, and inspected after it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from autotune.backend.bench.compare import Array, Tolerance, mismatch
from autotune.backend.bench.program import allocate
from autotune.backend.bench.scan import CLEAN, LANES, Scanner
from autotune.backend.driver import Driver, Handle
from autotune.model.failure import Failure, Status
from autotune.model.plan import Role, Slot

_PAGE = 4096
_MIN_GUARD, _MAX_GUARD = 1 << 16, 1 << 20
# An input's guard is NaN, so that reading it spoils the result. An output's is a small number in
# each float type, since adding to a NaN would leave no mark.
_INPUT_GUARD, _OUTPUT_GUARD = 0xFF, 0x3C


class Data(NamedTuple):
    """What an array holds before a launch, and should hold after it."""

    initial: Array | None = None
    expected: Array | None = None
    tolerance: Tolerance = Tolerance()
    poison: int = 0xFF
    private: bool = False


class Plain:
    """An array that is inspected on the host. Images are these."""

    def __init__(self, driver: Driver, slot: Slot, data: Data | None = None) -> None:
        self.driver, self.slot, self.data = driver, slot, data or Data()
        self.memory = self._allocate()
        if data:
            self.restore()

    def _allocate(self) -> Any:
        return allocate(self.driver, self.slot)

    def restore(self, poison: int | None = None) -> None:
        """Put back the input, or poison the output."""
        poison = self.data.poison if poison is None else poison
        poison = 0 if self.slot.value == 0 else poison
        if self.data.initial is not None:
            self.driver.write(self.memory, self.data.initial, self.slot.offset)
        elif self.slot.image:
            self.driver.write(self.memory, np.full(self.slot.nbytes, poison, np.uint8))
        else:
            _fill(self.driver, self.memory, poison, self.slot.offset, self.slot.nbytes)

    def rest(self, offset: int) -> Handle:
        """Its buffer from a byte on."""
        size = self.slot.offset + self.slot.nbytes - offset
        return self._part(offset, size) if offset else self.memory

    def _part(self, offset: int, nbytes: int) -> Handle:
        return self.driver.part(self.memory, offset, nbytes)

    def inspect_guards(self) -> None:
        """It has none."""

    def read(self) -> Array:
        array = np.empty(self.slot.shape, self.slot.dtype)
        self.driver.read(self.memory, array, self.slot.offset)
        return array

    def inspect(self) -> None:
        """Raise if the launch left anything but the expected data."""
        initial, expected, *_ = self.data
        if self.slot.role == Role.IN and initial is not None:
            now = self.read()
            if not np.array_equal(_bits(now), _bits(initial)):
                self.restore()
                found = mismatch(self.slot.name, now, initial, Tolerance(), None, self.data.private)
                where = found.message if found else self.slot.name
                raise Failure(Status.WRONG, f"changed an input: {where}")
        elif expected is not None:
            self._compare(self.read(), expected)

    def _compare(self, got: Array, expected: Array, window: slice | None = None) -> None:
        data = self.data
        if found := mismatch(self.slot.name, got, expected, data.tolerance, window, data.private):
            raise Failure(Status.WRONG, found.message, mismatch=found)


class Guarded(Plain):
    """A buffer with a guard zone on each side. The first reaches over any offset of the array."""

    def _allocate(self) -> Any:
        nbytes = self.slot.offset + self.slot.nbytes
        self._margin = min(max(_MIN_GUARD, _pages(nbytes)), _MAX_GUARD)
        self.guard = self._margin + self.slot.offset
        self.pattern = _INPUT_GUARD if self.slot.role == Role.IN else _OUTPUT_GUARD
        self.size = _pages(nbytes) + 2 * self._margin
        self.whole = self._framed(None)
        return self._part(0, nbytes)

    def _part(self, offset: int, nbytes: int) -> Handle:
        return self.driver.part(self.whole, self._margin + offset, nbytes)

    def _framed(self, content: Array | None) -> Handle:
        whole = self.driver.buffer(self.size)
        for zone in self._zones():
            _fill(self.driver, whole, self.pattern, zone.start, len(zone))
        if content is not None:
            self.driver.write(whole, content, self.guard)
        return whole

    def _zones(self) -> tuple[range, range]:
        return range(self.guard), range(self.guard + self.slot.nbytes, self.size)

    def inspect(self) -> None:
        self.inspect_guards()
        super().inspect()

    def inspect_guards(self) -> None:
        itemsize, length = np.dtype(self.slot.dtype).itemsize, math.prod(self.slot.shape)
        for zone in self._zones():
            found = np.empty(len(zone), np.uint8)
            self.driver.read(self.whole, found, zone.start)
            if (marked := found != self.pattern).any():
                index = (zone.start + int(marked.argmax()) - self.guard) // itemsize
                side = "before its start" if index < 0 else f"its length is {length}"
                # The stray writes may reach beyond the guard, into anything.
                message = f"wrote out of bounds: {self.slot.name}[{index}] ({side})"
                raise Failure(Status.WRONG, message, fatal=True)


class Resident(Guarded):
    """A guarded buffer whose right contents are kept on the device too, and compared there."""

    def __init__(self, driver: Driver, slot: Slot, data: Data) -> None:
        self._initial: Handle = None
        super().__init__(driver, slot, data)
        if slot.role == Role.INOUT:
            self._initial = self._framed(data.initial)
        self._wanted = self._framed(data.initial if slot.role == Role.IN else data.expected)
        self._loose = slot.role != Role.IN and slot.dtype.startswith("float")
        self._itemsize = np.dtype(slot.dtype).itemsize if self._loose else 4

    def restore(self, poison: int | None = None) -> None:
        if self._initial is None:
            super().restore(poison)
        else:
            self.driver.copy(self.memory, self._initial, self.guard, self.slot.nbytes)

    def scan(self, scanner: Scanner) -> None:
        start = self.guard // self._itemsize
        loose = range(start, start + self._loose * self.slot.nbytes // self._itemsize)
        scanner.add(self.whole, self._wanted, self.size, self._itemsize, loose, self.data.tolerance)

    def explain(self, chunk: int) -> None:
        """Raise with the cause of a scan's finding, reading back no more than it takes."""
        if chunk == CLEAN:
            return
        offset, nbytes = chunk * LANES * self._itemsize - self.guard, LANES * self._itemsize
        if self.data.expected is not None and 0 <= offset <= self.slot.nbytes - nbytes:
            self.inspect_guards()
            got = np.empty(nbytes, np.uint8).view(self.slot.dtype)
            self.driver.read(self.memory, got, offset)
            window = slice(offset // got.itemsize, (offset + nbytes) // got.itemsize)
            self._compare(got, self.data.expected, window)
        self.inspect()


def _bits(array: Array) -> Array:
    return array.reshape(-1).view(f"u{array.itemsize}")


def _pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE) * _PAGE


def _fill(driver: Driver, buffer: Handle, byte: int, offset: int, nbytes: int) -> None:
    # The widest pattern that fits: some drivers fill one pattern at a time.
    width = next(width for width in (16, 4, 1) if not (offset | nbytes) % width)
    driver.fill(buffer, np.full(width, byte, np.uint8), offset, nbytes)
