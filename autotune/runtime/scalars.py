"""The value that a caller gives a scalar, as the kernel's bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotune.errors import CallError, SpecError
from autotune.model.plan import Slot
from autotune.spec import dtypes
from autotune.spec.fields import Place
from autotune.spec.members import derived, members, packed
from autotune.spec.model import Arg
from autotune.spec.views import as_struct


def as_bytes(arg: Arg, slot: Slot, ends: Sequence[float], value: Any, where: str) -> bytes:
    """`ends` are those of its range, if it has one."""
    why = f"is no {slot.element or (slot.dtype if arg.struct is None else arg.dtype)}"
    try:
        if arg.struct is not None:
            return _struct(arg, slot, value, where)
        number = _number(value, slot)
        if not ends or ((ends[0] <= number) & (number < ends[1])).all():
            return bytes(
                (dtypes.to_bfloat16(number) if slot.element == "bfloat16" else number).data
            )
        why = f"is outside its range [{ends[0]:g}, {ends[1]:g}); widen that and tune again"
    except CallError:
        raise
    except SpecError as problem:
        raise CallError(str(problem)) from None
    except (ValueError, TypeError, ArithmeticError):
        pass
    raise CallError(f"{where}: {slot.name} is {value!r}, which {why}")


def _number(value: Any, slot: Slot) -> Any:
    if slot.element.startswith("complex") and not isinstance(value, str) and np.ndim(value) == 0:
        value = value.real, value.imag
    with np.errstate(all="raise", under="ignore"):
        dtype = "float32" if slot.element == "bfloat16" else slot.dtype
        number = np.array(value.tolist() if hasattr(value, "tolist") else value, dtype)
    is_number = number.shape == slot.shape and not isinstance(value, str | None)
    if not (is_number and (number.dtype.kind == "f" or (number == value).all())):
        raise ValueError
    return number


def _struct(arg: Arg, slot: Slot, value: Any, where: str) -> bytes:
    """A mapping changes the fields that it names. Padding stays as the spec has it."""
    assert arg.struct is not None
    if not isinstance(value, Mapping):
        value = _as_mapping(as_struct(np.asarray(value), arg.struct).reshape(()))
    given = members(arg.struct, value, Place(f"{where}: {slot.name}"))
    numbers = {member: _number(v, Slot("", "", member.dtype)) for member, v in given}
    theirs = derived(arg, data := bytes(packed(arg, numbers, slot.value)))
    for member, ours in derived(arg, slot.value).items():
        if theirs[member] != ours:
            why = f"follows from the spec, and must be {ours}"
            raise CallError(f"{where}: {slot.name}.{member.path} {why}")
    return data


def _as_mapping(value: Any) -> Any:
    if not value.dtype.names:
        return value.tolist()
    if value.shape:
        return list(map(_as_mapping, value))
    return {name: _as_mapping(value[name]) for name in value.dtype.names}
