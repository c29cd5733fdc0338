"""The size of a call, from the shapes and types of its arrays."""

import bisect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from autotune.errors import CallError
from autotune.model.trial import Size
from autotune.spec import dtypes
from autotune.spec.expr import Expr
from autotune.spec.model import Spec
from autotune.spec.recipe import nbytes, offset

Layout = tuple[tuple[int, ...], Any]
"""A shape and a dtype; for a bare buffer, its bytes and None."""


def layout_of(array: Any) -> Layout:
    """As it is stored, with the parts of a complex number or a pyopencl vector as a last axis."""
    dtype = array.dtype
    if dtype.names:
        return (*array.shape, dtype.itemsize // dtype[0].itemsize), dtype[0]
    name, lanes = dtypes.STORED_AS.get(dtype.name, (dtype, 1))
    return (*array.shape, *[lanes] * (lanes > 1)), np.dtype(name)


def infer_size(spec: Spec, layouts: Mapping[str, Layout], given: Mapping[str, Any]) -> Size:
    """`given` has the sizes that the caller named. The caller checks shapes against the result."""
    size = dict(given)
    equations: list[tuple[Expr, int]] = []
    for arg in (
        arg for arg in spec.arrays if arg.name in layouts and layouts[arg.name][1] is not None
    ):
        shape, dtype = layouts[arg.name]
        for choice in spec.types.get(arg.dtype, ()):
            name, lanes = arg.type_at({arg.dtype: choice})
            if dtype == name and len(shape) == len(arg.shape) + (lanes > 1):
                size.setdefault(arg.dtype, choice)
        has_lanes = arg.type_at(spec.typed(size))[1] > 1 or arg.struct is not None
        if len(shape) != (rank := len(arg.shape) + has_lanes):
            texts = ", ".join(part.text for part in arg.shape)
            raise CallError(
                f"{spec.name}: {arg.name} has shape {shape}, but needs {rank} axes ({texts})"
            )
        equations += zip(arg.shape, shape, strict=False)
    for arg in (arg for arg in spec.arrays if arg.name in layouts and layouts[arg.name][1] is None):
        total = f"{nbytes(spec, arg)} + {offset(spec, arg)}"
        names = [*spec.types, *arg.names]
        equations.append((Expr(total, names, spec.where, derived=True), layouts[arg.name][0][0]))
    size = spec.typed(size)
    for part, length in equations:
        if part.text in spec.size_names:
            size.setdefault(part.text, length)
    for _ in spec.size_names:
        for part, length in equations:
            if len(unknown := part.names - size.keys()) == 1 and unknown <= {*spec.size_names}:
                size |= _solve(part, length, min(unknown), size)
    for name in spec.size_names:
        if name not in size:
            raise CallError(
                f"{spec.name}: the arrays' shapes do not tell '{name}'; pass {name}=..."
            )
    return spec.size(size)


def _solve(part: Expr, length: int, name: str, size: Mapping[str, Any]) -> dict[str, int]:
    """The one value at which a rising or falling expression, such as `n - k + 1`, is `length`."""
    scope = {key: value if isinstance(value, str) else float(value) for key, value in size.items()}

    def at(value: int) -> float:
        return float(np.ceil(part(scope | {name: float(value)})))

    sign = math.copysign(1, at(1 << 20) - at(1))
    value = bisect.bisect_left(range(1 << 40), sign * length, 1, key=lambda v: sign * at(v))
    # Zero is tried apart, as an expression that divides by it has no order there.
    return next(({name: v} for v in (value, 0) if at(v) == length != at(v + 1)), {})
