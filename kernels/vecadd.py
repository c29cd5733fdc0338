"""The reference for vecadd."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32 | np.int32]


def reference(a: Array, b: Array) -> Array:
    total: Array = np.add(a, b)
    return total
