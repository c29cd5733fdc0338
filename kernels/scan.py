"""The reference for scan."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def reference(x: NDArray[Any]) -> NDArray[Any]:
    """numpy adds one by one, which in float32 would be less exact than the kernel."""
    return np.cumsum(x, dtype=float if x.dtype.kind == "f" else x.dtype).astype(x.dtype)
