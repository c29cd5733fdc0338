"""The reference for conv3d."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[np.float32]

# A block of this many planes and rows stays in cache with its k shifted copies.
PLANES, ROWS = 8, 32


def reference(volume: Array, weights: Array) -> Array:
    """Equal to scipy.ndimage.correlate(volume, weights, mode="constant")."""
    depth, height, width = volume.shape
    k = len(weights)
    padded = np.pad(volume, k // 2)
    taps = weights.transpose(1, 0, 2).reshape(k, k * k)  # [dy, (dz, dx)]
    out = np.zeros_like(volume)

    def fill(corner: tuple[int, int]) -> None:
        z, y = corner
        block = padded[z : z + PLANES + k - 1, y : y + ROWS + k - 1].transpose(1, 0, 2)
        # Laid out as [y, (z, dx), x], the inputs of one matrix product are k * k adjacent rows.
        shifts = sliding_window_view(block, width, axis=2).copy().reshape(len(block), -1, width)
        windows = sliding_window_view(shifts, k * k, axis=1)[:, ::k].swapaxes(2, 3)
        partial = taps @ windows  # [y, z, dy, x]
        target = out[z : z + PLANES, y : y + ROWS].transpose(1, 0, 2)
        for dy in range(k):
            target += partial[dy : dy + len(target), :, dy]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, product(range(0, depth, PLANES), range(0, height, ROWS))))
    return out
