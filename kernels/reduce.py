"""The reference for reduce, and the host's last step."""

import numpy as np
from numpy.typing import NDArray


def reference(x: NDArray[np.float32]) -> np.float32:
    return np.float32(x.sum(dtype=np.float64))


def finish(partial: NDArray[np.float32]) -> np.float32:
    return np.float32(partial.sum(dtype=np.float64))
