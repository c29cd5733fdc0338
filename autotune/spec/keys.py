"""The keys of a spec, declared once for the reader and for the JSON Schema."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from autotune.errors import suggest
from autotune.model.device import HINT_LEVELS
from autotune.model.plan import ARRAYS, BATCH_SIZE, CHANNELS, IMAGE_RANKS, Role
from autotune.model.trial import Value
from autotune.spec import dtypes, fields, members, yamlio
from autotune.spec.expr import Expr
from autotune.spec.fields import (
    Field,
    Place,
    brief,
    choice,
    expression,
    field,
    named,
    record,
    several,
)
from autotune.spec.function import Function
from autotune.spec.model import BATCH_MODIFIER, LOCALS, Arg, Range, make_ranges

MAX_VALUES, _MAX_STRUCT = 60_000, 4096
_ADDRESSING = ("clamp_to_edge", "clamp", "repeat", "mirrored_repeat", "none")
_DATA_KEYS = ("range", "fill", "file")
_LOST_COMMA = r"(?i)(([-+]?(\.?\d[\w.]*+([-+]\d+f?)?)|true|false|yes|no|on|off)( +|$)){2,}"


@field(type="string", examples=["float32", "float16", "int32", "uint8", "float4"])
def _dtype(value: Any, place: Place) -> str:
    if str(value) in place.types:
        return str(value)
    if parsed := dtypes.parse(str(value)):
        return dtypes.spell(*parsed)
    if re.sub(r"^(struct|union|enum) +", "", str(value)) in place.words:
        return str(value)
    mend = suggest(str(value), [*dtypes.C_NAMES, *dtypes.STORED_AS])
    raise place.error(f"unknown type {brief(value)}; {mend}")


@field(type="string", pattern=r"^.+:\s*\w+$")
def _function(value: Any, place: Place) -> Function | None:
    if value is None or callable(value):
        return None if value is None else Function(place.where, value)
    file, _, name = fields.text.read(value, place).rpartition(":")
    if not file or not name.strip().isidentifier():
        raise place.error(f"write it as file.py:function, not {brief(value)}")
    return Function(f"{place.where} ({value})", (place.folder / file.strip(), name.strip()))


@field(**expression.schema)
def _tolerance(value: Any, place: Place) -> float:
    number = Expr(value, (), place.where)({})
    if isinstance(number, str) or not 0 <= number < math.inf:
        raise place.error("must be a number, 0 or more")
    return float(number)


@field(**several(named(expression)).schema)
def _sizes(data: Any, place: Place) -> tuple[Range, ...]:
    given = [fields.mapping(size, place) for size in fields.listed(data)] or [{}]
    for size in given:
        if missing := given[0].keys() - size.keys() - place.types.keys():
            raise place.error(f"'{min(missing)}' is missing from one size; add it")
    return make_ranges(given, dict(given[0]), place.types, place.where)


@field(type=["number", "string", "boolean"])
def _value(value: Any, place: Place) -> Value:
    if isinstance(value, str):
        if isinstance(number := yamlio.scalar(word := value.strip()), int):
            return int(number)
        if re.search(r"[^ -~]|[\"'\\]|.{1000}", word):
            raise place.error("write a list of numbers or plain words, as in [1, 2, 4]")
        if " " in word and re.fullmatch(_LOST_COMMA, word):
            mend = ", ".join(word.split())
            raise place.error(f"'{word}' is one value, as a comma is missing; write {mend}")
        return word
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise place.error(f"{brief(value)} is neither a number nor a word")
    return int(value) if isinstance(value, bool) else value


_VALUES = several(_value, 1, MAX_VALUES)


@field(**named(_VALUES).schema)
def _params(data: Any, place: Place) -> dict[str, tuple[Value, ...]]:
    params = named(_VALUES).read(data, place)
    for name, values in params.items():
        if isinstance(data[name], str) and re.search("[, ]", str(values[0])):
            raise place.at(name).error("write a list of numbers or plain words, as in [1, 2, 4]")
        if name in (*LOCALS, BATCH_MODIFIER, BATCH_SIZE):
            least = -math.inf if name == BATCH_MODIFIER else name in LOCALS
            if odd := [v for v in values if isinstance(v, str) or v % 1 or v < least]:
                raise place.at(name).error(f"{odd[0]!r} is not a positive whole number")
            params[name] = map(int, values)
    return {name: tuple(dict.fromkeys(values)) for name, values in params.items()}


_FILTER = choice(("nearest", "linear"))
_SAMPLER = record({"addressing": choice(_ADDRESSING), "filter": _FILTER, "normalized": fields.flag})


@field(anyOf=[_SAMPLER.schema, {"const": True}])
def _sampler(data: Any, place: Place) -> tuple[bool, str, str]:
    get = _SAMPLER.read({} if data is True else data, place).get
    return get("normalized", False), get("addressing", _ADDRESSING[0]), get("filter", "nearest")


@field(type="array", items=expression.schema, minItems=2, maxItems=2)
def _range(data: Any, place: Place) -> tuple[Expr, ...]:
    if len(bounds := fields.listed(data)) != 2:
        raise place.error("write it as [low, high]")
    return tuple(expression.read(bound, place) for bound in bounds)


@field(type=["number", "string", "boolean", "array", "object", "null"])
def _nested(data: Any, place: Place) -> Any:
    """Expressions, in lists and mappings as deep as a struct's."""
    if isinstance(data, Mapping):
        return named(_nested).read(data, place)
    items = fields.listed(data)
    is_list = len(items) != 1 or isinstance(items[0], Mapping | list)
    return [_nested.read(v, place) for v in items] if is_list else expression.read(items[0], place)


@field(anyOf=[{"type": "boolean"}, {"enum": [*IMAGE_RANKS]}])
def _image(value: Any, place: Place) -> str | bool:
    if isinstance(value, str) and value.lower() not in ("true", "false"):
        return str(choice(IMAGE_RANKS).read(value, place))
    return bool(fields.flag.read(value, place)) or ""


@field(type="string", pattern="^([0-9a-fA-F]{2} *)+$")
def _hexadecimal(value: Any, place: Place) -> bytes:
    with suppress(TypeError, ValueError):
        if 0 < len(data := bytes.fromhex(value)) <= _MAX_STRUCT:
            return data
    raise place.error(f'write up to {_MAX_STRUCT:,} bytes in hexadecimal and in quotes: "00 1f"')


ARG_KEYS = {
    "name": fields.identifier.means("The name under which the reference takes it."),
    "role": choice((*ARRAYS, Role.LOCAL, Role.SCRATCH)).means("What is done with an array."),
    "dtype": _dtype.means("A numpy or OpenCL type, a type variable, or a struct of the source."),
    "shape": several(expression).means("An array's shape, as numpy sees it."),
    "value": _nested.means("A scalar's value, a struct's fields, or null for a NULL pointer."),
    "bytes": _hexadecimal.means("A value of any type, as it lies in memory."),
    "image": _image.means("The kind of image. With true, its shape tells."),
    "normalized": fields.flag.means("The kernel sees the image's integers as fractions."),
    "channels": choice(CHANNELS).means("The order of an image's channels in memory."),
    "sampler": _sampler.means("How a sampler reads images."),
    "order": choice(("c", "f")).means("f for a column-major array."),
    "offset": expression.means("Elements before the array in its buffer; or before an alias."),
    "same_as": fields.identifier.means("The array whose buffer is passed here again."),
    "range": _range.means("From low up to high: random inputs, or a caller's values of a scalar."),
    "fill": expression.means("One value for every element."),
    "file": fields.path.means("A .npy file with the input."),
}
"""Each is read into the field of `Arg` that has its name."""
_ARG = record(ARG_KEYS, ["name"])
_MAY_HAVE: dict[str, tuple[str, ...]] = {
    Role.OUT: ("image", "normalized", "channels", "order", "offset"),
    Role.SCRATCH: ("image", "normalized", "channels", "fill"),
    Role.LOCAL: (),
}


def _arg(data: Any, place: Place) -> Arg:
    """The keys that an argument has tell its kind."""
    name = fields.mapping(data, place, ARG_KEYS, ["name"])["name"]
    place = place.at(f"({fields.identifier.read(name, place.at('name'))})", " ")

    def read(kind: str, *keys: str) -> dict[str, Any]:
        if extra := [key for key in data if key not in ("name", *keys)]:
            raise place.error(f"{kind} takes no '{extra[0]}'; remove it")
        return dict(_ARG.read(data, place))

    if "sampler" in data:
        return Arg(**read("a sampler", "sampler"), role=Role.SAMPLER, dtype="uint8")
    if "same_as" in data:
        return Arg(**read("an alias", "same_as", "offset"), role=Role.ALIAS, dtype="uint8")
    if "bytes" in data:
        return members.raw(name, read("a value in bytes", "bytes")["bytes"], place.where)
    if data.get("value", 0) is None:
        read("a NULL pointer", "value", "dtype", "role")
        return Arg(name, Role.NULL, "uint8")
    if data.get("dtype") is None:
        raise place.error("'dtype' is missing; add it")
    if "value" in data:
        role = ["role"] * (data.get("role") == "in")
        return _scalar(read("a scalar (it has a value)", "dtype", "value", "range", *role), place)
    if "role" not in data or not fields.listed(data.get("shape")):
        raise place.error("give 'role' and 'shape' for an array, or 'value' for a scalar")
    role = ARG_KEYS["role"].read(data["role"], place.at("role"))
    arg = Arg(**read(f"role '{role}'", "role", "dtype", "shape", *_MAY_HAVE.get(role, ARG_KEYS)))
    if len(data.keys() & _DATA_KEYS) > 1:
        raise place.error(f"keep only one of {', '.join(_DATA_KEYS)}")
    if role == Role.SCRATCH and arg.fill and (arg.image or arg.fill.names or arg.fill({})):
        raise place.at("fill").error("scratch can only be a buffer that is filled with 0")
    if (arg.normalized or arg.channels) and not arg.image:
        raise place.at("normalized" if arg.normalized else "channels").error(
            "is for an image; add 'image: true'"
        )
    return _as_image(arg, place) if arg.image else arg


def _scalar(keys: dict[str, Any], place: Place) -> Arg:
    value = keys.pop("value")
    lanes = [value] if isinstance(value, Expr) else value
    flat = isinstance(lanes, list) and all(isinstance(lane, Expr) for lane in lanes)
    keys |= {"role": Role.SCALAR} | ({"value": tuple(lanes)} if flat else {"written": value})
    arg = Arg(**keys)
    if not (arg.dtype in place.types or dtypes.parse(arg.dtype)):
        return arg  # its type is the source's
    if arg.range and not arg.may_be_overridden:
        raise place.at("range").error("its value follows from the spec; remove the range")
    if len(arg.value) not in (1, count := dtypes.stored(*arg.element_at({}))[1]):
        raise place.at("value").error(f"give {count} value(s) for {arg.dtype}")
    return arg


def _as_image(arg: Arg, place: Place) -> Arg:
    kind = arg.image if arg.image in IMAGE_RANKS else f"{len(arg.shape)}d"
    if IMAGE_RANKS.get(kind) != len(arg.shape):
        wanted = f"{IMAGE_RANKS[kind]} axes" if kind in IMAGE_RANKS else "one to three axes"
        mend = "the last is the width, and the channels go in the dtype, as in float4"
        raise place.at("shape").error(f"this image has {wanted}; {mend}")
    if arg.offset or arg.order == "f":
        raise place.error("an image takes no 'offset' or 'order'; remove it")
    for choice_ in place.types.get(arg.dtype, [arg.dtype]):
        dtype, lanes = dtypes.parse(choice_) or ("float32", 1)
        if lanes not in (1, 2, 4) or dtype in dtypes.STORED_AS or dtype.endswith("64"):
            raise place.error("an image has 1, 2 or 4 channels of up to 32 bits")
        if arg.channels and lanes != (count := CHANNELS[arg.channels][1]):
            raise place.at("channels").error(
                f"{arg.channels} has {count}; give dtype as many lanes"
            )
        if arg.normalized and not re.fullmatch(r"u?int(8|16)", dtype):
            raise place.at("normalized").error("is for integers of 8 or 16 bits; remove it")
    return arg._replace(image=kind)


_KINDS = ["sampler"], ["same_as"], ["bytes"], ["value"], ["dtype", "role", "shape"]


@field(type="array", items=_ARG.schema | {"anyOf": [{"required": keys} for keys in _KINDS]})
def _args(data: Any, place: Place) -> tuple[Arg, ...]:
    return tuple(_arg(arg, place.at(f"[{at}]", "")) for at, arg in enumerate(fields.listed(data)))


def _unread(**schema: Any) -> Field:
    """`steps.py` takes it apart."""
    return Field(lambda data, _: data, schema)


_LAUNCH_KEYS = {
    "kernel": fields.identifier.means("The entry point."),
    "global": several(expression, 1, 3).means("Work items per dimension, rounded up."),
    "local": several(expression, 0, 3).means("The local size, if it is not to be searched."),
    "pad": fields.flag.means("The kernel checks its bounds, so the global size may be rounded up."),
    "global_offset": several(expression, 0, 3).means("The first global id in each dimension."),
}
_COUNTS = _unread(anyOf=[expression.schema, named(expression).schema])
_FLOW_KEYS = {
    "when": expression.means("It runs only if this holds."),
    "repeat": _COUNTS.means(
        "How often it runs; or counters and their counts, the outermost first."
    ),
}
STEP_KEYS = _LAUNCH_KEYS | _FLOW_KEYS
STEP_KEYS["args"] = several(fields.identifier).means("The names of its arguments, in order.")
STEP_KEYS["name"] = fields.identifier.means("Its local size is NAME_LOCAL_X. Default: the kernel.")
_STEPS = _unread(type="array", items={"$ref": "#/$defs/step"}, minItems=1)
GROUP_KEYS = _FLOW_KEYS | {"steps": _STEPS.means("Steps that run or repeat together.")}
_LEVEL = choice(HINT_LEVELS)
KEYS = {
    "source": several(fields.path, 1, 1000).means("The OpenCL C file, or several joined in order."),
    "binary": fields.path.means(
        "A program binary in place of a source, for the driver that made it."
    ),
    **_LAUNCH_KEYS,
    "steps": _STEPS.means("Several launches, in place of kernel, global, local and pad."),
    "reference": _function.means("file.py:function that computes the right result with numpy."),
    "args": _args.means("The kernel's arguments, in order."),
    "sizes": _sizes.means("The problem sizes to tune. A number may be a range, as in 1..4096."),
    "params": _params.means("The values of each -D macro; the first is the default."),
    "constraints": several(expression).means("Expressions that must hold."),
    "nonuniform": fields.flag.means("Use non-uniform work groups where the device has them."),
    "defines": named(expression).means("Macros computed from sizes and params."),
    "options": several(fields.text).means("Fixed compiler options."),
    "types": named(several(_dtype, 1, MAX_VALUES)).means("Type variables and their choices."),
    "inputs": _function.means("file.py:function that makes inputs."),
    "finish": _function.means("file.py:function, a host step before the comparison."),
    "recorded": fields.flag.means("The inputs and the reference replay a recording."),
    "tolerance": record({"rtol": _tolerance, "atol": _tolerance}).means("In place of the default."),
    "flops": several(expression, 0, 1).means("Floating-point operations per launch."),
    "bytes": several(expression, 0, 1).means("Bytes moved per launch."),
    "hints": record({"performance": _LEVEL, "priority": _LEVEL}).means("Qualcomm context hints."),
    "description": fields.text.means("One line for `autotune list`."),
}
"""Each is read into the field of `Spec` that has its name, unless `read.py` derives that."""
_STEP = record(STEP_KEYS, ["kernel", "args", "global"]), record(GROUP_KEYS, ["steps"])
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "autotune kernel spec",
    **record(KEYS, ["args"]).schema,
    "allOf": [
        {"anyOf": [{"required": ["source"]}, {"required": ["binary"]}]},
        {"anyOf": [{"required": ["kernel", "global"]}, {"required": ["steps"]}]},
    ],
    "$defs": {"step": {"anyOf": [kind.schema for kind in _STEP]}},
}
