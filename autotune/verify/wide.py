"""Inputs out of the ordinary: a type's whole range, signs, zeros, ties, and other scalars."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotune.backend.bench.compare import Array
from autotune.model.plan import Slot
from autotune.spec.model import Arg
from autotune.verify.problem import Problem

Rng = np.random.Generator
Draw = Callable[[Array, Rng], Any]
"""From the usual values of an array to others."""
_TIES = "with many ties"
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


def _with_zeros(usual: Array, rng: Rng) -> Any:
    return usual * rng.integers(2, size=usual.shape).astype(usual.dtype)


def _any_float(usual: Array, rng: Rng) -> Any:
    decades = _MAGNITUDES[usual.itemsize][0]
    return np.sign(usual) * 10 ** rng.uniform(-decades, decades, usual.shape)


def _scaled(factor: float) -> Draw:
    return lambda usual, rng: usual.astype(float) * factor


_FLOATS: dict[str, Draw] = {
    "with zeros": _with_zeros,
    "all negative": lambda usual, rng: -np.abs(usual),
    "of all magnitudes": _any_float,
    "all positive": lambda usual, rng: np.abs(usual),
    "all zero": lambda usual, rng: np.zeros_like(usual),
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


_INTEGERS: dict[str, Draw] = {
    "with zeros": _with_zeros,
    "of either sign": _between(-100, 100),
    "of the type's whole range": _between(-np.inf, np.inf),
    "with many equal values": _between(0, 2),
    "all zero": lambda usual, rng: np.zeros_like(usual),
    "all negative": _between(-100, 0),
    **{f"from 0 to 2^{bits}": _between(0, 2**bits - 1) for bits in (8, 15, 16, 26, 40)},
    "at the type's extremes": _extremes,
}


def _inside(low: float, high: float) -> Draw:
    """A range's ends, and the plain numbers within it, all of them often."""

    def draw(usual: Array, rng: Rng) -> Array:
        kind = usual.dtype.type
        last = np.nextafter(kind(high), kind(low)) if usual.dtype.kind == "f" else int(high) - 1
        values = np.array([low, last, *(v for v in (-1, 0, 1) if low <= v < high)], usual.dtype)
        return np.where(rng.random(usual.shape) < 0.5, rng.choice(values, usual.shape), usual)

    return draw


def _of_arrays(problem: Problem, label: str, draws: dict[str, Draw], mend: str) -> Variant:
    def changes() -> dict[str, Any]:
        rng, arrays = np.random.default_rng(len(label)), {}
        for name, draw in draws.items():
            usual = problem.sample.inputs[name]
            with np.errstate(all="ignore"):
                values = np.asarray(draw(usual, rng)).astype(usual.dtype)
            arrays[name] = np.where(np.isfinite(values), values, usual)
        return {"arrays": arrays, "exact_ties": label == _TIES}

    return Variant(f"with {', '.join(draws)} {label}", tuple(draws), changes, mend)


def _of_kind(problem: Problem, names: Sequence[str], draws: dict[str, Draw]) -> Iterator[Variant]:
    for at, (label, draw) in enumerate(draws.items() if names else ()):
        for some in [names, *([name] for name in names[:_ALONE] if at < 3 and len(names) > 1)]:
            mend = f"give {' and '.join(some)} a 'range', such as [0, 1], or a 'file'"
            yield _of_arrays(problem, label, dict.fromkeys(some, draw), mend)


def _of_scalar(arg: Arg, slot: Slot, bounds: Sequence[float]) -> Iterator[Variant]:
    own, dtype = np.array(slot.value, slot.dtype), np.dtype(slot.dtype)
    first = own.flat[0].item()
    if dtype.kind == "f":
        values = [1.7 * first + 0.3, -first, 0, 1, -1, first / 64, 40 * first]
        low, high = bounds or (float(np.finfo(dtype).min), float(np.finfo(dtype).max))
    else:
        values = [first - 1, first + 1, 2 * first, 2 * first + 1, 0, 1, 2, 3, 7, -first, 100]
        low, high = bounds or (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    mend = f"give {arg.name} a 'range', such as [{first:g}, {first + 1:g}]"
    values += [low, (low + high) // 2, high - 1] if bounds else []
    for value in dict.fromkeys(v for v in values if low <= v < high and v != first):
        changes = {"scalars": {arg.name: np.full_like(own, value).tolist()}}
        yield Variant(f"with {arg.name}={value:g}", (arg.name,), changes.copy, mend)


def variants(problem: Problem) -> Iterator[Variant]:
    """None goes against what the spec says of its data."""
    planner, free = problem.planner, dict[str, list[str]](f=[], i=[])
    scope = planner.scope(problem.size, {})
    for arg, slot in zip(planner.spec.args, problem.sample.slots, strict=True):
        bounds = [float(part(scope)) for part in arg.range]
        if arg.may_be_overridden:
            yield from _of_scalar(arg, slot, bounds)
        elif (
            arg.name not in problem.sample.inputs
            or arg.name in problem.sample.given
            or arg.file
            or arg.fill
        ):
            continue
        elif bounds:
            draws = {arg.name: _inside(*bounds)}
            yield _of_arrays(problem, "at the ends of its range", draws, "narrow that 'range'")
        else:
            free["f" if slot.dtype.startswith("float") else "i"].append(arg.name)
    yield from _of_kind(problem, free["f"], _FLOATS)
    yield from _of_kind(problem, free["i"], _INTEGERS)
