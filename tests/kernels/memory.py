"""Host memory at a chosen alignment, and device arrays over it."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla


def skewed(array, skew):
    """A copy that starts `skew` bytes after a page does."""
    room = np.empty(array.nbytes + 4096, np.uint8)
    start = (skew - room.ctypes.data) % 4096
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def over_host(queue, host):
    buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    return cla.Array(queue, host.shape, host.dtype, data=buffer)
