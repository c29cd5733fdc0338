"""Inputs out of the ordinary: a type's whole range, signs, zeros, ties, and other scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from autotune.backend.bench.compare import Array
from autotune.model.plan import OUTPUTS, Slot
from autotune.spec.members import packed
from autotune.spec.model import Arg
from autotune.spec.views import from_memory, leaves, to_memory
from autotune.verify.problem import Problem

Rng = np.random.Generator
Draw = Callable[[Array, Rng], Any]
"""From the usual values of an array to others."""
_TIES, _POWERS = "with many ties", "next to powers of two"
_PLAIN = "with zeros", "all negative", "all zero", "up to 10", "of either sign", "from 0 to 2^8"
_FEW = *_PLAIN, _TIES, "of all magnitudes", "of the type's whole range", "with many equal values"
_MEMBERS = 24
"""So many of a struct's are given other values."""
_ALONE = 4
"""So many arrays of a kind are also varied one at a time."""
_MAGNITUDES = {2: (3, 1e-2), 4: (30, 1e-25), 8: (250, 1e-200)}
"""By a float's size: the decades that leave room for sums, and a value whose square vanishes."""


class Variant(NamedTuple):
    label: str
    names: tuple[str, ...]
    """The arguments that it changes."""
    changes: Callable[[], dict[str, Any]]
    """As `Problem.varied` takes them."""
    mend: str
    plain: bool = True
    """Whether such data is so common that users must hear if the baseline is wrong on it."""


def _with_zeros(usual: Array, rng: Rng) -> Any:
    return usual * rng.integers(2, size=usual.shape).astype(usual.dtype)


def _any_float(usual: Array, rng: Rng) -> Any:
    decades = _MAGNITUDES[usual.itemsize][0]
    return np.sign(usual) * 10 ** rng.uniform(-decades, decades, usual.shape)


def _scaled(factor: float) -> Draw:
    return lambda usual, rng: usual.astype(float) * factor


def _filled(value: float) -> Draw:
    return lambda usual, rng: np.full_like(usual, value)


_FLOATS: dict[str, Draw] = {
    "with zeros": _with_zeros,
    "all negative": lambda usual, rng: -np.abs(usual),
    "of all magnitudes": _any_float,
    "all positive": lambda usual, rng: np.abs(usual),
    "all zero": _filled(0),
    _TIES: lambda usual, rng: np.round(usual * 5) / 2,
    **{f"up to {factor:g}": _scaled(factor) for factor in (10, 200, 1e-3, 1e-7, 1e5, 1e10)},
    "far below zero": lambda usual, rng: -1e4 * np.abs(usual, dtype=float) ** 0.1,
    "near the type's largest": lambda a, rng: a.astype(float) * 10.0 ** _MAGNITUDES[a.itemsize][0],
    "near the type's smallest": lambda a, rng: a.astype(float) * _MAGNITUDES[a.itemsize][1],
}


def _between(low: float, high: float) -> Draw:
    def draw(usual: Array, rng: Rng) -> Array:
        info = np.iinfo(usual.dtype)
        bounds = int(max(low, info.min)), int(min(high, info.max))
        return rng.integers(*bounds, usual.shape, usual.dtype, endpoint=True)

    return draw


def _extremes(usual: Array, rng: Rng) -> Array:
    info = np.iinfo(usual.dtype)
    return rng.choice(np.array([info.min, info.min + 1, 0, 1, info.max], usual.dtype), usual.shape)


def _near_powers(usual: Array, rng: Rng) -> Array:
    bits = int(np.iinfo(usual.dtype).max).bit_length()
    powers = np.ones_like(usual) << rng.integers(1, bits, usual.shape, usual.dtype)
    return np.asarray(powers - 1 + rng.integers(3, size=usual.shape, dtype=usual.dtype))


_INTEGERS: dict[str, Draw] = {
    "with zeros": _with_zeros,
    "of either sign": _between(-100, 100),
    "of the type's whole range": _between(-np.inf, np.inf),
    "with many equal values": _between(0, 2),
    "all zero": _filled(0),
    "all negative": _between(-100, 0),
    **{f"from 0 to 2^{bits}": _between(0, 2**bits - 1) for bits in (8, 15, 16, 26, 40)},
    "at the type's extremes": _extremes,
    _POWERS: _near_powers,
}


def _last(high: float, dtype: np.dtype[Any]) -> Any:
    """The largest value in a range."""
    return np.nextafter(dtype.type(high), -np.inf) if dtype.kind == "f" else int(high) - 1


def _ends(low: float, high: float) -> Draw:
    """A range's ends, and the plain numbers within it, all of them often."""

    def draw(usual: Array, rng: Rng) -> Array:
        plain = (v for v in (-1, 0, 1) if low <= v < high)
        values = np.array([low, _last(high, usual.dtype), *plain], usual.dtype)
        return np.where(rng.random(usual.shape) < 0.5, rng.choice(values, usual.shape), usual)

    return draw


def _halves(low: float, high: float) -> Draw:
    first, last = math.ceil(2 * low), math.ceil(2 * high) - 1
    return lambda usual, rng: np.clip(np.round(2 * usual.astype(float)), first, last) / 2


def _finite(draw: Draw, usual: Array, rng: Rng) -> Array:
    values = np.asarray(draw(usual, rng)).astype(usual.dtype)
    return values if usual.dtype.names else np.where(np.isfinite(values), values, usual)


def _in_fields(kinds: str, draw: Draw) -> Draw:
    def each(usual: Array, rng: Rng) -> Array:
        for _, leaf in leaves(changed := usual.copy()):
            leaf[...] = _finite(draw, leaf, rng) if leaf.dtype.kind in kinds else leaf
        return changed

    return each


_STRUCTS = {
    f"with its {what} {label}": _in_fields(kinds, draw)
    for what, kinds, draws in (("floats", "f", _FLOATS), ("integers", "iu", _INTEGERS))
    for label, draw in draws.items()
    if label in _FEW
}
_BOOLS = {"all zero": _filled(0), "all true": _filled(1)}


def _of_arrays(problem: Problem, label: str, draws: dict[str, Draw], ranged: bool) -> Variant:
    def changes() -> dict[str, Any]:
        rng, arrays = np.random.default_rng(len(label)), {}
        for name, draw in draws.items():
            usual = problem.sample.inputs[name]
            with np.errstate(all="ignore"):
                arrays[name] = _finite(draw, usual, rng)
        exact = label == _TIES or (label == _POWERS and usual.itemsize > 2)
        return {"arrays": arrays, "exact_ties": exact}

    example = [0, 1] if problem.sample.inputs[min(draws)].dtype.kind == "f" else [1, 101]
    mend = f"give {' and '.join(draws)} a 'range', such as {example}, or a 'file'"
    mend = "narrow the 'range'" if ranged else mend
    mend = "pass widen=False" if problem.planner.spec.examples & draws.keys() else mend
    return Variant(f"with {', '.join(draws)} {label}", (*draws,), changes, mend, label in _PLAIN)


def _of_scalar(arg: Arg, slot: Slot, bounds: Sequence[float], few: bool) -> Iterator[Variant]:
    """For a struct, of each member that a caller may change."""
    most = 5 if few or arg.members else None
    free = (m for m, part in zip(arg.members, arg.value, strict=False) if not part.names)
    for member in islice(free, _MEMBERS):
        own = np.frombuffer(bytes(slot.value), member.dtype, 1, member.offset)
        for value, _ in islice(_other_values(own, ()), most):
            changes = {"scalars": {arg.name: packed(arg, {member: value}, slot.value)}}
            mend = "make that member follow from the sizes"
            yield Variant(
                f"with {arg.name}.{member.path}={value:g}", (arg.name,), changes.copy, mend
            )
    if arg.struct is not None:
        return
    own = np.asarray(from_memory(arg, slot, np.array(slot.value, slot.dtype)))
    if slot.element == "bool":
        own, bounds = own.astype(np.uint8), (0, 2)
    mend = f"give {arg.name} a 'range', such as [{own.flat[0]:g}, {own.flat[0] + 1:g}]"
    for value, plain in islice(_other_values(own, bounds), most):
        memory = to_memory(slot, np.full_like(own, value)).view(slot.dtype).reshape(slot.shape)
        changes = {"scalars": {arg.name: memory.tolist()}}
        yield Variant(f"with {arg.name}={value:g}", (arg.name,), changes.copy, mend, plain)


def _other_values(own: Array, bounds: Sequence[float]) -> Iterator[tuple[Any, bool]]:
    """Each with whether it is a common one."""
    first, dtype = own.flat[0].item(), own.dtype
    if dtype.kind == "f":
        values = [1.7 * first + 0.3, -first, 0, 1, -1, first / 64, 2.5, -3, 40 * first]
        far = [1e-4, 300]
        low, high = bounds or (float(np.finfo(dtype).min), float(np.finfo(dtype).max))
    else:
        values = [first - 1, first + 1, 2 * first, 2 * first + 1, 0, 1, 2, 3, 7, -first]
        far = [40, 100, 200, 1000, 40_000, 70_000, 2**24 + 1, 2**31 + 1, 2**32 + 1]
        low, high = bounds or (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    values += [low, dtype.type((low + high) / 2), _last(high, dtype)] if bounds else []
    for value in dict.fromkeys(v for v in values + far if low <= v < high and v != first):
        yield value, value in values


def _bounds(problem: Problem, arg: Arg) -> list[float]:
    return [float(part(problem.planner.scope(problem.size, {}))) for part in arg.range]


def _random(problem: Problem, kinds: str) -> dict[str, list[float]]:
    """The arrays whose data is ours to choose, each with its range, if it has one."""
    inputs, given = problem.sample.inputs, problem.sample.given
    return {
        arg.name: _bounds(problem, arg)
        for arg in problem.planner.spec.args
        if arg.name in inputs.keys() - given and inputs[arg.name].dtype.kind in kinds
        if not (arg.file or arg.fill)
    }


def variants(problem: Problem, few: bool = False) -> Iterator[Variant]:
    """None goes against what the spec says of its data. `few` is one of each sort."""
    if problem.planner.spec.recorded:
        return
    for kinds, draws in ("f", _FLOATS), ("iu", _INTEGERS), ("V", _STRUCTS), ("b", _BOOLS):
        arrays = _random(problem, kinds)
        free = [name for name, bounds in arrays.items() if not bounds]
        for name in sorted(arrays.keys() - {*free}) if kinds in ("f", "iu") else ():
            yield _of_arrays(
                problem, "at the ends of its range", {name: _ends(*arrays[name])}, True
            )
        if ties := {
            n: _halves(*b) for n, b in arrays.items() if b and kinds == "f" and b[1] - b[0] >= 1
        }:
            yield _of_arrays(problem, _TIES, ties | dict.fromkeys(free, draws[_TIES]), True)
        for at, (label, draw) in enumerate(draws.items() if free else ()):
            alone = [[name] for name in free[:_ALONE] if at < 3 and len(free) > 1 and not few]
            for some in [free, *alone] if label in _FEW or not few else ():
                yield _of_arrays(problem, label, dict.fromkeys(some, draw), False)
    for arg, slot in zip(problem.planner.spec.args, problem.sample.slots, strict=True):
        if arg.may_be_overridden:
            yield from _of_scalar(arg, slot, _bounds(problem, arg), few)


def flat(problem: Problem) -> Iterator[Variant]:
    """One value all over, for the real size: that is where a narrow counter or sum overflows."""
    inputs, integers = problem.sample.inputs, _random(problem, "iu")
    if problem.planner.spec.recorded:
        return
    if integers or any(
        "int" in slot.dtype for slot in problem.sample.slots if slot.role in OUTPUTS
    ):
        arrays = _random(problem, "fiu")
        least = {n: _filled(b[0] if b else 0) for n, b in arrays.items()}
        ends = {n: b[1] if b else np.iinfo(inputs[n].dtype).max + 1 for n, b in integers.items()}
        most = {name: _filled(int(end) - 1) for name, end in ends.items()}
        for label, draws in ("of one value", least), ("all at the largest", most):
            if draws:
                yield _of_arrays(problem, label, draws, all(arrays[name] for name in draws))
