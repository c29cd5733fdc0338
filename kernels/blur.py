"""The reference for blur."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[np.float32]

# So many rows stay in cache between the two passes.
ROWS = 32


def reference(image: Array, weights: Array) -> Array:
    """Equal to scipy.ndimage.correlate1d(..., weights, mode="constant") along both axes."""
    k, width = len(weights), image.shape[1]
    padded, out = np.pad(image, k // 2), np.zeros_like(image)
    for y in range(0, len(image), ROWS):
        shifts = sliding_window_view(padded[y : y + ROWS + k - 1], k, axis=0)  # [y, x, dy]
        columns = weights @ shifts.swapaxes(1, 2)
        for dx, weight in enumerate(weights):
            out[y : y + ROWS] += weight * columns[:, dx : dx + width]
    return out
