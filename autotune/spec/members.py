"""A struct that is passed by value: an expression for each number in it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from autotune.errors import suggest
from autotune.model.plan import Role
from autotune.spec import dtypes, fields
from autotune.spec.expr import Expr
from autotune.spec.fields import Place
from autotune.spec.model import Arg, Member


def with_type(arg: Arg, layout: np.dtype[Any], where: str) -> Arg:
    """The argument, given what the source makes of its type's name. A vector is a subarray."""
    place = Place(f"{where}: args ({arg.name}).value")
    if not layout.names:
        if arg.written is not None:
            raise place.error(f"{arg.dtype} is no struct; give a number")
        return arg._replace(dtype=dtypes.spell(layout.base.name, (*layout.shape, 1)[0]))
    if arg.image or (arg.range and arg.role == Role.SCALAR):
        raise place.error(f"a struct takes no '{'image' if arg.image else 'range'}'; remove it")
    if arg.role != Role.SCALAR:
        return arg._replace(struct=layout)
    pairs = list(members(layout, [*arg.value] if arg.written is None else arg.written, place))
    found, values = tuple(member for member, _ in pairs), tuple(value for _, value in pairs)
    return arg._replace(struct=layout, members=found, value=values)


def members(
    layout: np.dtype[Any], given: Any, place: Place, start: int = 0, path: str = ""
) -> Iterator[tuple[Member, Any]]:
    """Each number of a mapping or a list, and its place. What is left out stays zero, as in C."""
    if names := layout.names:
        if not isinstance(given, Mapping):
            if len(values := fields.listed(given)) != len(names):
                raise place.error(f"give its fields by name: {', '.join(names)}")
            given = dict(zip(names, values, strict=True))
        for name, value in given.items():
            if name not in names:
                raise place.error(f"the struct has no field '{name}'; {suggest(name, names)}")
            kind, offset, *_ = (layout.fields or {})[name]
            yield from members(kind, value, place.at(name), start + offset, f"{path}.{name}")
    elif layout.shape:
        count, item = layout.shape[0], np.dtype((layout.base, layout.shape[1:]))
        if len(values := fields.listed(given)) not in (1, count):
            raise place.error(f"give {count} values, or one for all")
        for at, value in enumerate((values * count)[:count]):
            yield from members(item, value, place, start + at * item.itemsize, f"{path}[{at}]")
    elif isinstance(given, Mapping) or len(values := fields.listed(given)) != 1:
        raise place.error("give one number")
    else:
        yield Member(path.lstrip("."), start, layout.name.replace("bool", "uint8")), values[0]


def packed(arg: Arg, values: Mapping[Member, Any], start: Any = None) -> list[int]:
    """The struct's bytes: zeros or `start`, with these members set."""
    assert arg.struct is not None
    data = bytearray(arg.struct.itemsize if start is None else start)
    for (_, offset, dtype), value in values.items():
        number = np.array(value, dtype).tobytes()
        data[offset : offset + len(number)] = number
    return list(data)


def derived(arg: Arg, data: Any) -> dict[Member, Any]:
    """The members that follow from the size or the config, with their values in these bytes."""
    fixed = (member for member, part in zip(arg.members, arg.value, strict=True) if part.names)
    return {m: np.frombuffer(bytes(data), m.dtype, 1, m.offset)[0] for m in fixed}


def raw(name: str, data: bytes, where: str) -> Arg:
    """An argument that is known only as bytes."""
    written = {"bytes": [Expr(byte, (), where) for byte in data]}
    arg = Arg(name, Role.SCALAR, "bytes", written=written)
    return with_type(arg, np.dtype([("bytes", "u1", (len(data),))]), where)
