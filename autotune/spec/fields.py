"""Checked access to the fields of a parsed document. Each error names the file and the field."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from autotune.errors import SpecError, suggest


def mapping(
    value: Any, where: str, keys: Collection[str] | None = None, required: Collection[str] = ()
) -> Mapping[str, Any]:
    value = {} if value is None else value
    if not isinstance(value, Mapping):
        raise SpecError(f"{where}: expected 'key: value' pairs, not {brief(value)}")
    if any(")" in str(key) for key in value):
        _refuse_split([key if item is None else item for key, item in value.items()], where)
    for key, item in value.items():
        if isinstance(item, list):
            _refuse_split(item, f"{where}: {key}")
        if keys is None:
            identifier(key, where)
        elif key not in keys:
            raise SpecError(f"{where}: unknown key '{key}'; {suggest(str(key), keys)}")
    for key in required:
        if value.get(key) is None:
            raise SpecError(f"{where}: '{key}' is missing; add it")
    return value


def _refuse_split(items: list[Any], where: str) -> None:
    """Within [ ] and { }, YAML ends an unquoted item at each comma, even one in parentheses."""
    depth = start = 0
    for at, item in enumerate(items):
        if not isinstance(item, str):
            continue
        start = start if depth > 0 else at
        depth = max(depth, 0) + item.count("(") - item.count(")")
        if (
            depth == 0
            and start < at
            and all(isinstance(p, str | int | float) for p in items[start:at])
        ):
            whole = ", ".join(map(str, items[start : at + 1]))
            raise SpecError(f'{where}: YAML split {whole} at a comma; quote it: "{whole}"')


def listed(value: Any) -> list[Any]:
    """A list, where one item may stand for a list of one."""
    if value is None:
        return []
    value = _plain(value)
    return [*map(_plain, value)] if type(value) in (list, tuple, range) else [value]


def _plain(value: Any) -> Any:
    """numpy's arrays and numbers as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def identifier(value: Any, where: str) -> str:
    if not (isinstance(value, str) and value.isascii() and value.isidentifier()):
        spaced = "; put a space after the colon" if ":" in str(value) else ""
        raise SpecError(f"{where}: {brief(value)} is not a name of letters, digits and _{spaced}")
    return value


def text(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise SpecError(f"{where}: expected text, not {brief(value)}")
    return value.strip()


def choice(value: Any, where: str, choices: Collection[str]) -> str:
    if (word := str(value).strip().lower()) not in choices:
        raise SpecError(f"{where}: {brief(value)} is unknown; {suggest(word, choices)}")
    return word


def flag(value: Any, where: str) -> bool:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.lower(), value)
    if value not in (True, False, None):
        raise SpecError(f"{where}: expected true or false, not {brief(value)}")
    return bool(value)


def brief(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 60 else shown[:57] + "..."
