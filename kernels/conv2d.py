"""The reference for conv2d."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[np.float32]

# A block of this many rows and columns stays in cache with its k shifted copies.
ROWS, COLUMNS = 128, 512


def reference(image: Array, weights: Array) -> Array:
    """Equal to scipy.ndimage.correlate(image, weights, mode="constant")."""
    height, width = image.shape
    k = len(weights)
    padded = np.pad(image, k // 2)
    out = np.zeros_like(image)

    def fill(y: int) -> None:
        for x in range(0, width, COLUMNS):
            target = out[y : y + ROWS, x : x + COLUMNS]
            block = padded[y : y + ROWS + k - 1, x : x + COLUMNS + k - 1]
            shifts = sliding_window_view(block, target.shape[1], axis=1).copy()  # [y, dx, x]
            partial = weights @ shifts  # [y, dy, x]
            for dy in range(k):
                target += partial[dy : dy + len(target), dy]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, range(0, height, ROWS)))
    return out
