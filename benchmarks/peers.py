"""Other libraries' versions of the bundled kernels.

Each takes the kernel's name, its numpy inputs in order, and the queue. It imports its own library,
so a missing one costs only its own figures.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array


class Runner(NamedTuple):
    start: Callable[[], Any]
    """Starts one run, and returns the output."""
    wait: Callable[[], Any] = lambda: None
    read: Callable[[Any], np.ndarray] = np.asarray


def _torch(inputs):
    import torch

    # TF32 rounds the factors to 10 bits, so it would not be the same computation.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch, [torch.from_numpy(array).cuda() for array in inputs]


def _torch_runner(torch, start):
    return Runner(start, torch.cuda.synchronize, lambda tensor: tensor.cpu().numpy())


def cublas(kernel, inputs, queue):
    torch, (a, b) = _torch(inputs)
    c = a @ b
    return _torch_runner(torch, lambda: torch.mm(a, b, out=c))


def cudnn(kernel, inputs, queue):
    torch, (array, weights) = _torch(inputs)
    if kernel != "conv3d_layer":
        array, weights = array[None, None], weights[None, None]
    convolve = torch.conv2d if kernel == "conv2d" else torch.conv3d
    return _torch_runner(torch, lambda: convolve(array, weights, padding=weights.shape[-1] // 2))


def cupy(kernel, inputs, queue):
    import cupy
    from cupyx.scipy import ndimage

    array, weights = map(cupy.asarray, inputs)
    out = cupy.empty_like(array)
    return Runner(
        lambda: ndimage.correlate(array, weights, out, mode="constant"),
        cupy.cuda.Device().synchronize,
        cupy.asnumpy,
    )


def scipy(kernel, inputs, queue):
    from scipy import ndimage

    out = np.empty_like(inputs[0])
    return Runner(lambda: ndimage.correlate(*inputs, out, mode="constant"))


def numpy(kernel, inputs, queue):
    if kernel == "reduce":
        return Runner(inputs[0].sum)
    function = {"gemm": np.matmul, "vecadd": np.add, "transpose": _transpose}[kernel]
    out = function(*inputs, out=None)
    return Runner(lambda: function(*inputs, out=out))


def _transpose(matrix, out):
    out = np.empty(matrix.shape[::-1], matrix.dtype) if out is None else out
    np.copyto(out, matrix.T)
    return out


def clblast(kernel, inputs, queue):
    sgemm = ctypes.CDLL("libclblast.so.1").CLBlastSgemm
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    (m, k), n = inputs[0].shape, inputs[1].shape[1]
    a, b = (cl.array.to_device(queue, array) for array in inputs)
    c = cl.array.to_device(queue, np.zeros((m, n), np.float32))
    row_major, not_transposed = 101, 111

    def matrix(array):
        return pointer(array.data.int_ptr), size(0), size(array.shape[1])

    def start():
        status = sgemm(
            *(row_major, not_transposed, not_transposed, size(m), size(n), size(k)),
            *(ctypes.c_float(1), *matrix(a), *matrix(b), ctypes.c_float(0), *matrix(c)),
            *(ctypes.byref(pointer(queue.int_ptr)), None),
        )
        if status:
            raise RuntimeError(f"CLBlastSgemm returned {status}")
        return c

    return Runner(start, queue.finish, cl.array.Array.get)


LIBRARIES = {
    "cuBLAS": cublas,
    "cuDNN": cudnn,
    "CuPy": cupy,
    "CLBlast": clblast,
    "scipy": scipy,
    "numpy": numpy,
}
