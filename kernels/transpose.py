"""The reference for transpose."""

import numpy as np
from numpy.typing import NDArray


def reference(matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    return matrix.T.copy()
