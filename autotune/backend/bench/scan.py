"""Comparing two buffers on the device, so that a large output need not cross to the host."""

from __future__ import annotations

import numpy as np

from autotune.backend.bench.compare import Tolerance
from autotune.backend.bench.program import Program
from autotune.backend.driver import Driver, Handle

LANES = 16
CLEAN = 0xFFFFFFFF
_GROUP = 64

# Elements from `begin` to `end` may differ within the tolerance; all others must match to the bit.
_SOURCE = """
#if BYTES == 8
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real; typedef double16 reals; typedef ulong16 bits;
#define VALUES(p, i) as_double16(p[i])
#elif BYTES == 4
typedef float real; typedef float16 reals; typedef uint16 bits;
#define VALUES(p, i) as_float16(p[i])
#else
typedef float real; typedef float16 reals; typedef ushort16 bits;
#define VALUES(p, i) vload_half16(i, (global const half *)p)
#endif

kernel void scan(global const bits *got, global const bits *want, ulong chunks, ulong begin,
                 ulong end, real rtol, real atol, global uint *first, uint slot) {
    ulong i = get_global_id(0), at = i * 16;
    if (i >= chunks) return;
    int16 right = convert_int16(got[i] == want[i]);
    if (at >= begin && at < end) {
        reals a = VALUES(got, i), b = VALUES(want, i);
        int16 lane = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        right |= convert_int16((fabs(a - b) - rtol * fabs(b) <= atol) | ((a != a) & (b != b)))
                 & (lane < (int)min(end - at, (ulong)16));
    }
    int8 eight = right.lo & right.hi;
    int4 four = eight.lo & eight.hi;
    if (!(four.x & four.y & four.z & four.w) && i < first[slot]) atomic_min(first + slot, (uint)i);
}
"""


class Scanner:
    """Finds, for several pairs of buffers at once, the first chunk of 16 elements that differs."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._count = driver, 0
        self._kernels: dict[int, tuple[Handle, int]] = {}
        self._firsts = np.full(1024, CLEAN, np.uint32)
        self._buffer = driver.buffer(self._firsts.nbytes)
        driver.write(self._buffer, self._firsts)

    def add(
        self,
        got: Handle,
        want: Handle,
        nbytes: int,
        itemsize: int,
        loose: range,
        tolerance: Tolerance,
    ) -> None:
        if itemsize not in self._kernels:
            program = Program(self._driver, _SOURCE, [f"-DBYTES={itemsize}"])
            self._kernels[itemsize] = program.kernel("scan"), program.group("scan", _GROUP)
        (kernel, group), chunks = self._kernels[itemsize], nbytes // (LANES * itemsize)
        real = np.float64 if itemsize == 8 else np.float32
        counts = [np.uint64(n).tobytes() for n in (chunks, loose.start, loose.stop)]
        errors = [real(error).tobytes() for error in tolerance]
        values = got, want, *counts, *errors, self._buffer, np.uint32(self._count).tobytes()
        for index, value in enumerate(values):
            self._driver.set_argument(kernel, index, value)
        self._driver.launch(kernel, (-(-chunks // group) * group,), (group,))
        self._count += 1

    def results(self) -> list[int]:
        """For each pair added since the last call, the chunk's index or CLEAN."""
        firsts, self._count = self._firsts[: self._count].copy(), 0
        if firsts.size:
            self._driver.read(self._buffer, firsts)
        if (firsts != CLEAN).any():
            self._driver.write(self._buffer, self._firsts)
        return [int(first) for first in firsts]
