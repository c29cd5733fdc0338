"""One set of inputs at one size, what the reference makes of it, and the error that is allowed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autotune.backend.bench.compare import Array, Tolerance, tolerance_for
from autotune.clock import Expired
from autotune.errors import SpecError
from autotune.spec.expr import Scope
from autotune.verify import rounding
from autotune.verify.child import Unusual
from autotune.verify.inputs import make_inputs
from autotune.verify.reference import Arrays, Expected, Reference, Slots


@dataclass(frozen=True)
class Data:
    """How the inputs are made."""

    seed: int
    unusual: Unusual | None = None
    resize: bool = False
    """Whether data that the spec gives for another size is cut to fit."""
    arrays: Mapping[str, Array] = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)
    """Values in place of the usual ones. `arrays` is empty, or has every input."""
    exact_ties: bool = False
    """The inputs are such that no rounding happens, so each element has one right value."""


class Sample(NamedTuple):
    slots: Slots
    inputs: Arrays
    given: frozenset[str]
    """The inputs that are not ours to choose."""
    expected: Expected
    tolerances: dict[str, Tolerance]


def draw_sample(
    reference: Reference, slots: Slots, scope: Scope, data: Data, expired: Expired
) -> Sample:
    spec, rng = reference.spec, np.random.default_rng(data.seed)
    given = data.arrays or reference.given_inputs(rng, expired)
    # NaN matches NaN, and so proves nothing: a root or a logarithm gets positive inputs.
    for signed in (True, False):
        inputs = make_inputs(spec, slots, scope, rng, given, signed=signed, resize=data.resize)
        values, precisions, masks, *_ = expected = reference.expect(inputs, slots, expired)
        if data.unusual is Unusual.DATA or not any(np.isnan(v.min()) for v in values.values()):
            break
    else:
        if not any(np.isfinite(want).any() for want in values.values()):
            why = "gives only NaN, so nothing could be checked; give the inputs a 'range' that suits it"
            raise SpecError(f"{spec.where}: reference: {why}")
    for name, want in values.items() if data.unusual is Unusual.DATA else ():
        # What overflows depends on the order of the steps.
        limit = {4: 1e34, 8: 1e300}.get(want.itemsize, np.inf) if want.dtype.kind == "f" else np.inf
        if not (finite := np.abs(want) < limit).all():
            masks[name] = ~finite | masks.get(name, False)
    few = {n: v for n, v in values.items() if v.size < rounding.FEW and v.dtype.kind == "f"}
    scales = {}
    if few and "atol" not in spec.tolerance:
        scales = rounding.scales(reference.rerun(expired), inputs, slots, few)
    tolerances = {
        name: tolerance_for(want, precisions[name], spec.tolerance, scales.get(name, 0.0))
        for name, want in values.items()
    }
    # The standard lets a device round a fraction either way.
    tolerances |= {
        s.name: Tolerance(0, spec.tolerance.get("atol", 1)) for s in slots if s.normalized
    }
    return Sample(slots, inputs, frozenset(given) - spec.examples, expected, tolerances)
