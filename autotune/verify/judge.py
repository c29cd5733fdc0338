"""Comparing outputs on this side, where masks, structs and rounding can be allowed for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from autotune.backend.bench.compare import Array, mismatch, wrong_in
from autotune.model.failure import Failure, Mismatch, Status
from autotune.verify.child import Unusual
from autotune.verify.reference import Arrays
from autotune.verify.sample import Data, Sample

_RARE, _COMMON = 0.005, 0.5
"""The share of elements that rounding may excuse: always, and if the default config needs it too."""


@dataclass
class Judge:
    sample: Sample
    data: Data
    leeway: Callable[[str], Array]
    """How far rounding may move each element of an output."""
    by_default: Callable[[], Arrays]
    """The default config's outputs, or none."""
    private: bool = False
    """Whether messages must leave the values out."""
    seen_rounding: bool = field(default=False, init=False)

    def compare(self, found: Arrays) -> None:
        """Raises `Failure` unless these outputs are right."""
        values, masks = self.sample.expected.values, self.sample.expected.masks
        for name, want in values.items():
            if (got := found[name]).size != want.size:
                raise Failure(Status.WRONG, f"{name} has shape {got.shape}, not {want.shape}")
            got = got.reshape(want.shape)
            got = np.where(masks[name], want, got) if name in masks else got
            if (first := self._mismatch(name, got)) and self.may_be_rounding(first):
                first = self._mismatch(name, self._excused(name, got))
            if first:
                raise Failure(Status.WRONG, first.message)

    def leave_untouched(self, memories: Arrays) -> None:
        """Raises `Failure` unless the unwritten elements all hold one poison. Then they become zeros."""
        for name, skipped in self.sample.expected.untouched.items():
            if np.ptp(memories[name][skipped].view(np.uint8)):
                why = f"wrote elements of {name} that the default config leaves as they are"
                raise Failure(Status.WRONG, why)
            memories[name][skipped] = 0

    def _mismatch(self, name: str, got: Array) -> Mismatch | None:
        want, allowed = self.sample.expected.values[name], self.sample.tolerances[name]
        return mismatch(name, got, want, allowed, private=self.private)

    def may_be_rounding(self, first: Mismatch) -> bool:
        size = self.sample.expected.values[first.name].size
        gross = first.share > _COMMON and size > 2 and not self.data.unusual
        if gross or self.data.exact_ties or first.got != first.got:  # most likely never written
            return False
        wide = self.data.unusual is Unusual.DATA
        near = wide or bool(self._within(first.name, first.got, first.at))
        self.seen_rounding |= near
        return near

    def _within(self, name: str, got: Any, at: int | slice) -> Any:
        want, allowed = self.sample.expected.values[name].flat[at], self.sample.tolerances[name]
        with np.errstate(all="ignore"):
            off = np.abs(np.subtract(got, want, dtype=float))
            off = off - allowed.rtol * np.abs(want, dtype=float) - allowed.atol
            leeway = self.leeway(name).flat[at]
            return (leeway > 0) & ((off <= leeway) | np.isinf(leeway))

    def _excused(self, name: str, got: Array) -> Array:
        """`got`, put right wherever rounding explains it, unless that is too many places."""
        want = self.sample.expected.values[name]
        near = self._within(name, got.ravel(), slice(None)).reshape(want.shape)
        wrong = wrong_in(got, want, self.sample.tolerances[name])
        count = np.count_nonzero(near := near & wrong)
        if self.data.unusual is Unusual.DATA and count > 0.97 * np.count_nonzero(wrong):
            return want  # among so many, the nudges miss a few
        if not self.data.unusual and count > max(2, _RARE * want.size):
            also = name in self.by_default() and self._mismatch(name, self.by_default()[name])
            if count > _COMMON * want.size or not (also and _RARE / 2 < also.share <= _COMMON):
                return got
        return np.where(near, want, got)
