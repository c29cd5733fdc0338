"""One launch's arguments as a spec writes them, with the names and types that the source gives."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autotune.backend import images
from autotune.capture.log import Given, Launch
from autotune.model.plan import CHANNELS, IMAGE_RANKS
from autotune.spec import dtypes
from autotune.spec.frontend.facts import POINTER, VALUE, Parameter, dtype_of

HEADER = 128
"""The layer leaves so many bytes free at the start of each file, for numpy's header."""
_BUFFER, _MAX_MEMBERS = 0x10F0, 256
_ADDRESSING = "none", "clamp_to_edge", "clamp", "repeat", "mirrored_repeat"
_KINDS = {code: kind for kind, code in images.KINDS.items()}
_CHANNEL_TYPES = {code: pair for pair, code in images.CHANNEL_TYPES.items()}
_ORDERS = {code: (name, lanes) for name, (code, lanes) in CHANNELS.items()}
Keys = dict[str, Any]


class NotCapturedError(Exception):
    """With the reason, for users."""


class Array(NamedTuple):
    """The data of one of a spec's arrays."""

    name: str
    role: str
    dtype: str
    """Of one number."""
    nbytes: int
    parts: list[tuple[Path, Path, int]]
    """Files with the bytes before and after the launch, and where in the array those start."""


class Arguments(NamedTuple):
    args: list[Keys]
    passed: list[str]
    """The kernel's, in order. Any further one is a buffer that it gets only parts of."""
    arrays: list[Array]


def is_name(word: str) -> bool:
    """In a spec. Compilers take more."""
    return word.isascii() and word.isidentifier()


def mapped(path: Path) -> Any:
    return np.memmap(path, np.uint8, "r", HEADER)


def _numbers(layout: np.dtype[Any], data: bytes, start: int = 0) -> Any:
    """Nested as a spec's `value`. Raises ValueError for what an expression cannot give exactly."""
    if layout.names:
        places = [(name, *place[:2]) for name, place in (layout.fields or {}).items()]
        if len({offset for *_, offset in places}) < len(places):
            raise ValueError("a union")
        return {name: _numbers(kind, data, start + offset) for name, kind, offset in places}
    if layout.shape:
        item = np.dtype((layout.base, layout.shape[1:]))
        return [_numbers(item, data, start + at * item.itemsize) for at in range(layout.shape[0])]
    value = np.frombuffer(data, "u1" if layout.kind == "b" else layout, 1, start)[0]
    if layout.kind != "f" and abs(int(value)) < 2**53:
        return int(value)
    if layout.kind != "f" or not math.isfinite(value) or str(value) == "-0.0":
        raise ValueError("not exact")
    return float(str(value))


def _element(parameter: Parameter | None) -> tuple[str, int, str]:
    """Its type for a spec, its bytes, and the type in which its data is kept."""
    if not (parameter and parameter.layout):
        return "uint8", 1, "uint8"
    layout = dtype_of(parameter.layout)
    if layout.names and not dtypes.parse(parameter.type):
        return parameter.type, layout.itemsize, "uint8"
    base, lanes = layout.base.name.replace("bool", "uint8"), math.prod(layout.shape)
    if not dtypes.parse(spelled := dtypes.spell(base, lanes)):
        return "uint8", 1, "uint8"
    return spelled, layout.base.itemsize * (lanes + (lanes == 3)), base


def _value(given: Given, parameter: Parameter | None) -> Keys:
    data, (dtype, width, _) = bytes.fromhex(given.value), _element(parameter)
    if parameter and parameter.kind != VALUE:
        if parameter.kind == POINTER and not any(data):
            return {"value": None}
        raise NotCapturedError(f"{parameter.name} is a pipe, a queue, or memory of another API")
    if parameter and parameter.layout and width == len(data) <= 4 * _MAX_MEMBERS:
        try:
            return {"dtype": dtype, "value": _numbers(dtype_of(parameter.layout), data)}
        except ValueError:
            pass
    return {"bytes": data.hex(" ", -4)}


def _typed(parameter: Parameter | None, nbytes: int, *offsets: int) -> tuple[Keys, int, str]:
    dtype, width, stored = _element(parameter)
    if any(count % width for count in (nbytes, *offsets)):
        dtype, width, stored = _element(None)
    return {"dtype": dtype, "shape": [nbytes // width]}, width, stored


def _image(given: Given, name: str) -> tuple[Keys, int, str]:
    kind, order, channel = given.image
    if order not in _ORDERS or channel not in _CHANNEL_TYPES or kind not in _KINDS:
        format_ = f"channel order {order:#x} and type {channel:#x}"
        raise NotCapturedError(f"{name} is an image with the {format_}, which a spec cannot have")
    (dtype, normalized), (channels, lanes) = _CHANNEL_TYPES[channel], _ORDERS[order]
    shape = [*given.region[: IMAGE_RANKS[_KINDS[kind]]]][::-1]
    keys = {"image": _KINDS[kind], "dtype": dtypes.spell(dtype, lanes), "shape": shape}
    keys |= {} if order in images.ORDERS.values() else {"channels": channels}
    return keys | ({"normalized": normalized} if dtype.endswith(("t8", "nt16")) else {}), 1, dtype


def _overlapping(args: Sequence[Given]) -> list[list[int]]:
    """The arguments with memory, in groups that share some."""
    groups: list[list[int]] = []
    root = end = 0
    places = (at for at, arg in enumerate(args) if arg.kind == "memory")
    for at in sorted(places, key=lambda at: (args[at].root, args[at].offset, -args[at].size)):
        if args[at].root != root or args[at].offset >= end:
            groups.append([])
            root, end = args[at].root, 0
        groups[-1].append(at)
        end = max(end, args[at].offset + args[at].size)
    return sorted(groups)


def _sharing(args: Sequence[Given], written: Sequence[bool]) -> Iterator[list[int]]:
    """A spec's image has memory of its own, which is the same only while nothing writes to it."""
    for group in _overlapping(args):
        if not group[1:] or all(args[at].image[0] == _BUFFER for at in group):
            yield group
        elif any(written[at] for at in group):
            raise NotCapturedError("it writes to memory that an image shares with another argument")
        else:
            yield from ([at] for at in group)


def _all_changed(before: Path, after: Path, width: int) -> bool:
    old, new = (mapped(path).view(f"u{width}") for path in (before, after))
    steps = (slice(at, at + (1 << 20)) for at in range(0, len(old), 1 << 20))
    return all((old[part] != new[part]).all() for part in steps)


def arguments_of(launch: Launch, known: Sequence[Parameter], folder: Path) -> Arguments:
    """`known` is the kernel's parameters, or empty. `folder` has the layer's files."""
    given = launch.args
    parameters: Sequence[Parameter | None] = known or [None] * len(given)
    names = [p.name if p and is_name(p.name) else f"arg{at}" for at, p in enumerate(parameters)]
    names = [name + "_" * keyword.iskeyword(name) for name in names]
    args = [_plain(*pair) for pair in zip(given, parameters, strict=True)]
    files = [
        [folder / f"{launch.key}.{at}.{when}" for when in ("before", "after")]
        for at in range(len(given))
    ]
    changed = [after.exists() for _, after in files]
    arrays, passed = [], [*names]
    written = [new or bool(p and p.writes) for new, p in zip(changed, parameters, strict=True)]
    for group in _sharing(given, written):
        owner, first = group[0], given[group[0]]
        nbytes = max(given[at].offset + given[at].size for at in group) - first.offset
        starts = {at: given[at].offset - first.offset for at in group}
        if first.image[0] == _BUFFER:
            keys, width, stored = _typed(parameters[owner], nbytes, *starts.values())
        else:
            keys, width, stored = _image(first, names[owner])
        if nbytes > first.size:
            names.append(f"{names[owner]}_whole_")
            args.append({})
            owner = len(args) - 1
        uses = [parameters[at] for at in group]
        writes = any(p.writes if p else not any(changed) for p in uses)
        role = "inout" if writes or any(changed[at] for at in group) else "in"
        # Where an element stays as it was, the kernel may have left it, so its old value counts.
        only_written = len(group) == 1 and uses[0] and not uses[0].reads and changed[owner]
        if only_written and dtypes.parse(keys["dtype"]):
            before, after = files[owner]
            role = "out" if _all_changed(before, after, np.dtype(stored).itemsize) else role
        for at in group:
            args[at] = {"same_as": names[owner]} | (
                {"offset": starts[at] // width} if starts[at] else {}
            )
        args[owner] = {"role": role} | keys
        sources = [owner] if owner in group else group
        parts = [(files[at][0], files[at][changed[at]], starts[at]) for at in sources]
        arrays.append(Array(names[owner], role, stored, nbytes, parts))
    if all(array.role == "in" for array in arrays):
        raise NotCapturedError("it writes to no buffer or image, so nothing could be checked")
    return Arguments(
        [{"name": n} | arg for n, arg in zip(names, args, strict=True)], passed, arrays
    )


def _plain(given: Given, parameter: Parameter | None) -> Keys:
    """Empty for memory."""
    if given.kind == "sampler":
        normalized, addressing, linear = given.sampler
        mode, filter_ = _ADDRESSING[addressing - 0x1130], ("nearest", "linear")[linear & 1]
        return {"sampler": {"addressing": mode, "filter": filter_, "normalized": bool(normalized)}}
    if given.kind == "local":
        if parameter and parameter.space != "local":
            return {"value": None}
        return {"role": "local"} | _typed(parameter, given.size)[0]
    return _value(given, parameter) if given.kind == "value" else {}
