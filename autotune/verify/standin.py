"""For a spec without a reference: the default config's outputs, less what it leaves unwritten."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autotune.backend.bench.compare import Array, other_poisons, poison_for
from autotune.errors import SpecError
from autotune.model.plan import Role, Slot

Run = Callable[[int | None], dict[str, Array]]
"""The default config's outputs as they lie in memory, after one of `other_poisons` or the usual."""


class Outputs(NamedTuple):
    slots: tuple[Slot, ...]
    memories: dict[str, Array]
    unwritten: dict[str, Array]
    """For the outputs with elements that are never written, which."""


def outputs_of(run: Run, slots: tuple[Slot, ...], where: str) -> Outputs:
    found, unwritten = run(None), {}
    outs = [slot for slot in slots if slot.role == Role.OUT]
    suspects = [s for s in outs if _holds(found[s.name], poison_for(np.zeros(1, s.dtype))).any()]
    if not suspects:
        return Outputs(slots, found, {})
    zeroed, poisoned = run(0), run(1)
    for slot in suspects:
        before, after = zeroed[slot.name], poisoned[slot.name]
        if (skipped := _holds(before, 0) & _holds(after, other_poisons(slot.dtype)[1])).any():
            unwritten[slot.name] = skipped
    if all(name in unwritten and unwritten[name].all() for name in found):
        why = f"its default config writes nothing to {', '.join(found)}"
        raise SpecError(f"{where}: has no reference, and {why}; check the scalars and 'global'")
    return Outputs(slots, zeroed, unwritten)


def _holds(array: Array, byte: int) -> Any:
    bits = f"u{array.itemsize}"
    return array.view(bits) == np.full(array.itemsize, byte, np.uint8).view(bits)
