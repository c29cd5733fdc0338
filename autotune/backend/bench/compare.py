"""Comparing an output with the reference on the host, and the default tolerance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune.model.failure import Mismatch

Array = NDArray[Any]
DEFAULT_RTOL = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-4, "float64": 1e-10}
_CHUNK = 1 << 15


class Tolerance(NamedTuple):
    """An element passes if `|got - want| <= atol + rtol * |want|`."""

    rtol: float = 0.0
    atol: float = 0.0


def typical_magnitude(want: Array) -> float:
    """The median of the finite, non-zero magnitudes: a few huge elements do not hide the rest."""
    flat = want.reshape(-1)
    picks = np.random.default_rng(0).integers(flat.size, size=_CHUNK) if flat.size > _CHUNK else ...
    for values in (flat[picks], flat):
        sizes = np.abs(values[np.isfinite(values) & (values != 0)], dtype=float)
        if sizes.size:
            return float(np.median(sizes))
    return 0.0


def tolerance_for(
    want: Array, precision: str, override: Mapping[str, float], scale: float = 0.0
) -> Tolerance:
    """A sum's rounding grows with its terms, not its result, so `atol` follows the data."""
    if want.dtype.kind != "f":
        return Tolerance(override.get("rtol", 0.0), override.get("atol", 0.0))
    rtol = override.get("rtol", DEFAULT_RTOL[precision])
    info = np.finfo(want.dtype)
    # Devices may flush float32 subnormals to zero.
    floor = float(info.smallest_subnormal if want.itemsize == 2 else info.tiny)
    return Tolerance(rtol, override.get("atol", rtol * max(typical_magnitude(want), scale) + floor))


def wrong_in(got: Array, want: Array, tolerance: Tolerance) -> NDArray[np.bool_]:
    if want.dtype.kind != "f" and not any(tolerance):
        return np.asarray(got != want)
    wide = want.dtype if want.dtype.kind == "f" and want.itemsize > 2 else np.float64
    got, want = got.astype(wide, copy=False), want.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        excess = np.abs(got - want) - tolerance.rtol * np.abs(want)  # NaN if either is not finite
        wrong: NDArray[np.bool_] = ~(excess <= tolerance.atol)
    if wrong.any():
        wrong &= (got != want) & ~(np.isnan(got) & np.isnan(want))
    return wrong


def mismatch(
    name: str,
    got: Array,
    want: Array,
    tolerance: Tolerance,
    window: slice | None = None,
    private: bool = False,
) -> Mismatch | None:
    """Where and by how much `got` is wrong. With `window`, `got` is that part alone.

    Messages are saved beside a database, so that of `private` data tells none of its values.
    """
    shape, start = want.shape, window.start if window else 0
    got, want = got.reshape(-1), want.reshape(-1)[window or slice(None)]
    first, count = 0, 0
    for at in range(0, want.size, _CHUNK):
        wrong = wrong_in(got[at : at + _CHUNK], want[at : at + _CHUNK], tolerance)
        first = first if count else at + int(wrong.argmax())
        count += int(np.count_nonzero(wrong))
    if not count:
        return None
    a, b = got[first].item(), want[first].item()
    index = ", ".join(map(str, np.unravel_index(start + first, shape or (1,))))
    allowed = tolerance.atol + tolerance.rtol * abs(b)
    digits = ".8g" if isinstance(b, float) else ""
    off = f"off by {abs(a - b):.3g}, allowed {allowed:.3g}" if a == a else "NaN or never written"
    others = "" if window else f"; {count:,} of {want.size:,} elements are wrong"
    values = f"{a:{digits}}, not {b:{digits}}"
    if private:
        values = "not as recorded"
        off = f"relative error {abs(a - b) / max(abs(a), abs(b), 1e-300):.1g}" if a == a else off
    message = f"{name}[{index}] is {values} ({off}){others}"
    return Mismatch(message, name, start + first, a, count / want.size)


def other_poisons(dtype: str) -> tuple[int, ...]:
    """Bytes that make a zero, a huge and a hugely negative number, and a plain one or all ones."""
    return (0x00, 0x7B, 0xFB, 0x3C) if dtype.startswith("float") else (0x00, 0x7F, 0x80, 0xFF)


def poison_for(want: Array) -> int:
    """A byte to fill an output with, such that an element left unwritten cannot pass."""
    flat = want.reshape(-1)
    if want.dtype.kind == "f":
        # All ones is a NaN, and 0x7B a huge number, in each float type. NaN spreads through min.
        return 0x7B if np.isnan(flat.min()) else 0xFF
    if want.itemsize == 1:
        return int(np.bincount(flat.view(np.uint8)[: 1 << 24], minlength=256)[::-1].argmin() ^ 255)
    candidates = (0xA5, 0x7B, 0x5A, 0xC3)
    values = (np.full(want.itemsize, byte, np.uint8).view(want.dtype) for byte in candidates)
    return candidates[int(np.argmin([np.count_nonzero(flat == value) for value in values]))]
