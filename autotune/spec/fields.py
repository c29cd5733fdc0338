"""The kinds of value in a spec. Each has a reader, and a JSON Schema of what that accepts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import SpecError, suggest
from autotune.spec.expr import Expr
from autotune.spec.yamlio import scalar


class Place(NamedTuple):
    """Where a value stands, and what it may refer to."""

    where: str
    """The file and the field."""
    folder: Path = Path()
    names: Collection[str] = ()
    types: Mapping[str, tuple[str, ...]] = {}
    words: Collection[str] = ()
    """Those of the source, any of which may name a type."""
    joint: str = "."

    def at(self, key: str, joint: str | None = None) -> Place:
        return Place(f"{self.where}{self.joint if joint is None else joint}{key}", *self[1:-1])

    def error(self, why: str) -> SpecError:
        return SpecError(f"{self.where}: {why}")


class Field(NamedTuple):
    read: Callable[[Any, Place], Any]
    schema: dict[str, Any]

    def means(self, description: str) -> Field:
        return Field(self.read, {"description": description} | self.schema)


def field(**schema: Any) -> Callable[[Callable[[Any, Place], Any]], Field]:
    """Makes a field of the reader that it decorates."""
    return lambda read: Field(read, schema)


@field(type="string")
def identifier(value: Any, place: Place) -> str:
    if not (isinstance(value, str) and value.isascii() and value.isidentifier()):
        spaced = "; put a space after the colon" if ":" in str(value) else ""
        if isinstance(value, bool):
            raise place.error(f"YAML reads this name as {str(value).lower()}; put it in quotes")
        raise place.error(f"{brief(value)} is not a name of letters, digits and _{spaced}")
    return value


@field(type="string")
def text(value: Any, place: Place) -> str:
    """It may hold a path that was typed on Windows."""
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise place.error(f"expected text, not {brief(value)}")
    return value.strip().replace("\\", "/")


@field(type="string")
def path(value: Any, place: Place) -> Path:
    return place.folder / str(text.read(value, place))


@field(type="boolean")
def flag(value: Any, place: Place) -> bool:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    if value not in (True, False, None):
        raise place.error(f"expected true or false, not {brief(value)}")
    return bool(value)


@field(type=["number", "string", "boolean"])
def expression(value: Any, place: Place) -> Expr:
    if callable(value):
        raise place.error('is a Python function; write it as text, as in "W > 1"')
    if isinstance(value, bool) and any(scalar(name) is value for name in place.names):
        raise place.error(
            "YAML reads on, off, yes and no as flags; put a name in quotes, or write 1 or 0"
        )
    return Expr(value, place.names, place.where)


def choice(words: Collection[str]) -> Field:
    def read(value: Any, place: Place) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise place.error(f"{brief(value)} is unknown; {suggest(word, words)}")
        return word

    return Field(read, {"enum": [*words]})


def several(item: Field, least: int = 0, most: int | None = None) -> Field:
    """A list, read as a tuple. One item may stand for a list of one."""

    def read(data: Any, place: Place) -> tuple[Any, ...]:
        if not least <= len(items := listed(data)) <= (most or len(items)):
            raise place.error(f"list from {least} to {most:,} values")
        return tuple(item.read(value, place) for value in items)

    counts = {"minItems": least, "maxItems": most} if most else {}
    array = {"type": "array" if least else ["array", "null"], "items": item.schema} | counts
    return Field(read, {"anyOf": [array, item.schema]})


def named(item: Field) -> Field:
    """A mapping whose keys are names that the user makes up."""
    return Field(
        lambda data, place: {k: item.read(v, place.at(k)) for k, v in mapping(data, place).items()},
        {"type": ["object", "null"], "additionalProperties": item.schema},
    )


def record(keys: Mapping[str, Field], required: Collection[str] = ()) -> Field:
    """A mapping with fixed keys, read as a dict of those that are given."""

    def read(data: Any, place: Place) -> dict[str, Any]:
        given = mapping(data, place, keys, required)
        return {key: keys[key].read(value, place.at(key)) for key, value in given.items()}

    properties = {key: kind.schema for key, kind in keys.items()}
    closed = {"required": [*required], "additionalProperties": False}
    return Field(read, {"type": "object", "properties": properties} | closed)


def mapping(
    value: Any, place: Place, keys: Collection[str] | None = None, required: Collection[str] = ()
) -> Mapping[str, Any]:
    """The value as it is, once its keys are checked."""
    value = {} if value is None else value
    if not isinstance(value, Mapping):
        raise place.error(f"expected 'key: value' pairs, not {brief(value)}")
    if any(")" in str(key) for key in value):
        _refuse_split([key if item is None else item for key, item in value.items()], place)
    for key, item in value.items():
        if isinstance(item, list):
            _refuse_split(item, place.at(key, ": "))
        if keys is None:
            identifier.read(key, place)
        elif key not in keys:
            raise place.error(f"unknown key '{key}'; {suggest(str(key), keys)}")
    if missing := [key for key in required if value.get(key) is None]:
        raise place.error(f"'{missing[0]}' is missing; add it")
    return value


def _refuse_split(items: list[Any], place: Place) -> None:
    """Within [ ] and { }, YAML ends an unquoted item at each comma, even one in parentheses."""
    depth = start = 0
    for at, item in enumerate(items):
        if not isinstance(item, str):
            continue
        start = start if depth > 0 else at
        depth = max(depth, 0) + item.count("(") - item.count(")")
        if depth == 0 and start < at:
            whole = ", ".join(map(str, items[start : at + 1]))
            raise place.error(f'YAML split {whole} at a comma; quote it: "{whole}"')


def listed(value: Any) -> list[Any]:
    """A list, where one item may stand for a list of one."""
    if value is None:
        return []
    value = _plain(value)
    return [*map(_plain, value)] if type(value) in (list, tuple, range) else [value]


def _plain(value: Any) -> Any:
    """numpy's arrays and numbers as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def brief(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 60 else shown[:57] + "..."
