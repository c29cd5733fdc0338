"""The reference for conv3d_layer."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[np.float32]


def reference(volume: Array, weights: Array) -> Array:
    """Equal to torch.nn.functional.conv3d(volume, weights, padding=1)."""
    batch, _, depth, height, width = volume.shape
    padded = np.pad(volume, [(0, 0), (0, 0), (1, 1), (1, 1), (1, 1)])
    filters = weights.reshape(len(weights), -1)
    out = np.empty((batch, len(weights), depth, height, width), np.float32)
    # One plane at a time, because its windows take 27 times its memory.
    for item, z in np.ndindex(batch, depth):
        windows = sliding_window_view(padded[item, :, z : z + 3], (height, width), axis=(2, 3))
        product = filters @ windows.reshape(-1, height * width)
        out[item, :, z] = product.reshape(-1, height, width)
    return out
