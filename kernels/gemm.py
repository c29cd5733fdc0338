"""The reference for gemm."""

import numpy as np
from numpy.typing import NDArray


def reference(a: NDArray[np.float32], b: NDArray[np.float32]) -> NDArray[np.float32]:
    return a @ b
