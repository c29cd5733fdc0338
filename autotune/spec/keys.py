"""The keys of a spec, declared once for the reader and for the JSON Schema."""

import math
import re
from typing import Any

from autotune.errors import suggest
from autotune.model.device import HINT_LEVELS
from autotune.model.plan import ARRAYS, BATCH_SIZE, INPUTS, Role
from autotune.model.trial import Size, Value, key_of
from autotune.spec import dtypes, fields, yamlio
from autotune.spec.expr import Expr
from autotune.spec.fields import Place, brief, choice, expression, field, named, record, several
from autotune.spec.function import Function
from autotune.spec.model import BATCH_MODIFIER, LOCALS, Arg, make_size

MAX_VALUES = 60_000
_ADDRESSING = ("clamp_to_edge", "clamp", "repeat", "mirrored_repeat", "none")
_DATA_KEYS = ("range", "fill", "file")
_LOST_COMMA = r"(?i)(([-+]?(\.?\d[\w.]*+([-+]\d+f?)?)|true|false|yes|no|on|off)( +|$)){2,}"


@field(type="string", examples=["float32", "float16", "int32", "uint8", "float4"])
def _dtype(value: Any, place: Place) -> str:
    if str(value) in place.types:
        return str(value)
    if parsed := dtypes.parse(str(value)):
        return dtypes.spell(*parsed)
    raise place.error(f"unknown type {brief(value)}; {suggest(str(value), dtypes.C_NAMES)}")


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
def _sizes(data: Any, place: Place) -> tuple[Size, ...]:
    given = [fields.mapping(size, place) for size in fields.listed(data)] or [{}]
    for size in given:
        if missing := given[0].keys() - size.keys() - place.types.keys():
            raise place.error(f"'{min(missing)}' is missing from one size; add it")
    sizes = [make_size(size, dict(given[0]), place.types, place.where) for size in given]
    return tuple({key_of(size): size for size in sizes}.values())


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


ARG_KEYS = {
    "name": fields.identifier.means("The name under which the reference takes it."),
    "role": choice((*ARRAYS, Role.LOCAL)).means("What the kernel does with an array."),
    "dtype": _dtype.means("A numpy or OpenCL type name, or a type variable."),
    "shape": several(expression).means("An array's shape, as numpy sees it."),
    "value": several(expression).means("A scalar's value."),
    "image": fields.flag.means("A 2D image of shape [height, width]."),
    "sampler": _sampler.means("How a sampler reads images."),
    "range": _range.means("From low up to high: random inputs, or a caller's values of a scalar."),
    "fill": expression.means("One value for every element."),
    "file": fields.path.means("A .npy file with the input."),
}
"""Each is read into the field of `Arg` that has its name."""
_ARG = record(ARG_KEYS, ["name"])


def _arg(data: Any, place: Place) -> Arg:
    """The keys that an argument has tell its kind."""
    name = fields.mapping(data, place, ARG_KEYS, ["name"])["name"]
    place = place.at(f"({fields.identifier.read(name, place.at('name'))})", " ")

    def allow(kind: str, *keys: str) -> None:
        if extra := [key for key in data if key not in ("name", *keys)]:
            raise place.error(f"{kind} takes no '{extra[0]}'; remove it")

    if "sampler" in data:
        allow("a sampler", "sampler")
        return Arg(**_ARG.read(data, place), role=Role.SAMPLER, dtype="uint8")
    if data.get("dtype") is None:
        raise place.error("'dtype' is missing; add it")
    if "value" in data:
        role = ["role"] * (data.get("role") == "in")
        allow("a scalar (it has a value)", "dtype", "value", "range", *role)
        arg = Arg(**_ARG.read(data, place) | {"role": Role.SCALAR})
        if arg.range and not arg.may_be_overridden:
            raise place.at("range").error("its value follows from the spec; remove the range")
        if len(arg.value) not in (1, lanes := arg.type_at({})[1]):
            raise place.at("value").error(f"give {lanes} value(s) for {arg.dtype}")
        return arg
    if "role" not in data or not fields.listed(data.get("shape")):
        raise place.error("give 'role' and 'shape' for an array, or 'value' for a scalar")
    arg = Arg(**_ARG.read(data, place))
    if arg.role not in INPUTS:
        allow(f"role '{arg.role}'", "role", "dtype", "shape", *["image"] * (arg.role == Role.OUT))
    if len(data.keys() & _DATA_KEYS) > 1:
        raise place.error(f"keep only one of {', '.join(_DATA_KEYS)}")
    if arg.image and (len(arg.shape) != 2 or arg.type_at({})[1] not in (1, 2, 4)):
        raise place.error("an image has shape [height, width] and 1, 2 or 4 channels")
    return arg


_KINDS = ["sampler"], ["dtype", "value"], ["dtype", "role", "shape"]


@field(type="array", items=_ARG.schema | {"anyOf": [{"required": keys} for keys in _KINDS]})
def _args(data: Any, place: Place) -> tuple[Arg, ...]:
    return tuple(_arg(arg, place.at(f"[{at}]", "")) for at, arg in enumerate(fields.listed(data)))


_LEVEL = choice(HINT_LEVELS)
KEYS = {
    "source": fields.path.means("The OpenCL C file, relative to this one."),
    "kernel": fields.identifier.means("The entry point."),
    "reference": _function.means("file.py:function that computes the right result with numpy."),
    "global": several(expression, 1, 3).means("Work items per dimension, rounded up."),
    "args": _args.means("The kernel's arguments, in order."),
    "sizes": _sizes.means("The problem sizes to tune."),
    "params": _params.means("The values of each -D macro; the first is the default."),
    "constraints": several(expression).means("Expressions that must hold."),
    "pad": fields.flag.means("The kernel checks its bounds, so the global size may be rounded up."),
    "nonuniform": fields.flag.means("Use non-uniform work groups where the device has them."),
    "local": several(expression, 0, 3).means("The local size, if it is not to be searched."),
    "defines": named(expression).means("Macros computed from sizes and params."),
    "options": several(fields.text).means("Fixed compiler options."),
    "types": named(several(_dtype, 1, MAX_VALUES)).means("Type variables and their choices."),
    "inputs": _function.means("file.py:function that makes inputs."),
    "finish": _function.means("file.py:function, a host step before the comparison."),
    "tolerance": record({"rtol": _tolerance, "atol": _tolerance}).means("In place of the default."),
    "flops": several(expression, 0, 1).means("Floating-point operations per launch."),
    "bytes": several(expression, 0, 1).means("Bytes moved per launch."),
    "hints": record({"performance": _LEVEL, "priority": _LEVEL}).means("Qualcomm context hints."),
    "description": fields.text.means("One line for `autotune list`."),
}
"""Each is read into the field of `Spec` that has its name, unless `read.py` derives that."""
REQUIRED = ("source", "kernel", "reference", "global", "args")
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "autotune kernel spec",
    **record(KEYS, REQUIRED).schema,
}
