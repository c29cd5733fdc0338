"""Reading a spec's `args`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from autotune.errors import SpecError, suggest
from autotune.model.plan import ARRAYS, INPUTS
from autotune.spec import dtypes, fields
from autotune.spec.expr import Expr
from autotune.spec.model import Arg

ROLES = (*ARRAYS, "local")
ADDRESSING = ("clamp_to_edge", "clamp", "repeat", "mirrored_repeat", "none")
FILTERS = ("nearest", "linear")
DATA_KEYS = ("range", "fill", "file")
KEYS = ("name", "role", "dtype", "shape", "value", "image", "sampler", *DATA_KEYS)


def read_dtype(value: Any, where: str) -> str:
    if parsed := dtypes.parse(str(value)):
        return dtypes.spell(*parsed)
    raise SpecError(
        f"{where}: unknown type {fields.brief(value)}; {suggest(str(value), dtypes.C_NAMES)}"
    )


def read_arg(
    data: Any, where: str, names: Collection[str], types: Collection[str], folder: Path
) -> Arg:
    data = fields.mapping(data, where, KEYS, required=["name"])
    name = fields.identifier(data["name"], f"{where}.name")
    where = f"{where} ({name})"

    def expressions(key: str) -> tuple[Expr, ...]:
        return tuple(Expr(item, names, f"{where}.{key}") for item in fields.listed(data.get(key)))

    def allow(kind: str, *keys: str) -> None:
        if extra := [key for key in data if key not in ("name", *keys)]:
            raise SpecError(f"{where}: {kind} takes no '{extra[0]}'; remove it")

    if "sampler" in data:
        allow("a sampler", "sampler")
        return Arg(name, "sampler", "uint8", sampler=_sampler(data["sampler"], f"{where}.sampler"))
    fields.mapping(data, where, KEYS, required=["dtype"])
    dtype = (
        data["dtype"]
        if str(data["dtype"]) in types
        else read_dtype(data["dtype"], f"{where}.dtype")
    )
    if len(bounds := expressions("range")) != 2 * ("range" in data):
        raise SpecError(f"{where}.range: write it as [low, high]")
    if "value" in data:
        allow(
            "a scalar (it has a value)",
            "dtype",
            "value",
            "range",
            *["role"] * (data.get("role") == "in"),
        )
        arg = Arg(name, "scalar", dtype, value=expressions("value"), range=bounds)
        if bounds and not arg.may_be_overridden:
            raise SpecError(f"{where}.range: its value follows from the spec; remove the range")
        if len(arg.value) not in (1, lanes := arg.type_at({})[1]):
            raise SpecError(f"{where}.value: give {lanes} value(s) for {dtype}")
        return arg
    if not (shape := expressions("shape")) or "role" not in data:
        raise SpecError(f"{where}: give 'role' and 'shape' for an array, or 'value' for a scalar")
    role = fields.choice(data["role"], f"{where}.role", ROLES)
    if role not in INPUTS:
        allow(f"role '{role}'", "role", "dtype", "shape", *["image"] * (role == "out"))
    if sum(key in data for key in DATA_KEYS) > 1:
        raise SpecError(f"{where}: keep only one of {', '.join(DATA_KEYS)}")
    arg = Arg(
        name,
        role,
        dtype,
        shape,
        image=fields.flag(data.get("image"), f"{where}.image"),
        range=bounds,
        fill=Expr(data["fill"], names, f"{where}.fill") if "fill" in data else None,
        file=folder / path_text(data["file"], f"{where}.file") if "file" in data else None,
    )
    if arg.image and (len(shape) != 2 or arg.type_at({})[1] not in (1, 2, 4)):
        raise SpecError(f"{where}: an image has shape [height, width] and 1, 2 or 4 channels")
    return arg


def path_text(value: Any, where: str) -> str:
    """A path from a spec, which may have been typed on Windows."""
    return fields.text(value, where).replace("\\", "/")


def _sampler(data: Any, where: str) -> tuple[bool, str, str]:
    data = fields.mapping(
        {} if data is True else data, where, ("addressing", "filter", "normalized")
    )
    return (
        fields.flag(data.get("normalized"), f"{where}.normalized"),
        fields.choice(data.get("addressing", ADDRESSING[0]), f"{where}.addressing", ADDRESSING),
        fields.choice(data.get("filter", FILTERS[0]), f"{where}.filter", FILTERS),
    )
