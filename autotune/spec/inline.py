"""A spec made in Python, from source text and example arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autotune.errors import SpecError
from autotune.spec import dtypes, fields
from autotune.spec.infer import layout_of
from autotune.spec.model import Spec
from autotune.spec.read import make_spec
from autotune.spec.signature import Parameter, entry_point, resolve, role_of
from autotune.spec.source import substitute, without_comments

_WHERE = "the source text"


def from_source(
    source: str,
    args: Mapping[str, Any] | Sequence[Any] | None = None,
    reference: Callable[..., Any] | None = None,
    global_size: Any = None,
    *,
    kernel: str | None = None,
    outputs: Sequence[str] | None = None,
    widen: bool = True,
    **keys: Any,
) -> Spec:
    """A spec for `tune`, `load` and `lookup`.

    `args` are numpy arrays and numbers, in the kernel's order or by its names; a dict such as
    `{"role": "local", ...}` is taken as in a YAML spec. `global_size` is numbers, or expressions
    over the integer arguments and params. `outputs` names the arrays that the kernel writes, where
    the source does not show it. `widen=False` says that the kernel is only for data like the
    examples. Other keywords (`params`, `constraints`, `pad`...) are a spec's keys.
    """
    if args is None or not callable(reference) or global_size is None:
        raise SpecError(f"{_WHERE}: pass args, a reference function and global_size with it")
    code = without_comments(source)
    kernel, parameters = entry_point(code, kernel, _WHERE)
    names = [parameter.name for parameter in parameters]
    values = dict(args) if isinstance(args, Mapping) else dict(zip(names, args, strict=False))
    if len(args) != len(names) or values.keys() != {*names}:
        raise SpecError(f"{_WHERE}: args: {kernel} takes {', '.join(names)}; give each once")
    arrays = {
        p.name: np.asarray(values[p.name])
        for p in parameters
        if (p.pointer or "image" in p.type) and not isinstance(values[p.name], Mapping)
    }
    counts = {name: int(v) for name, v in values.items() if isinstance(v, int | np.integer)}
    global_size = fields.listed(global_size)
    sizes = _sizes(counts, arrays, global_size)
    spelled = {name: sizes.get(count, str(count)) for name, count in counts.items()}
    taken = inspect.signature(reference).parameters

    def over_sizes(item: Any) -> Any:
        if isinstance(item, str):
            return substitute(item, spelled)
        return item if callable(item) else sizes.get(int(item), int(item))

    def describe(parameter: Parameter) -> Mapping[str, Any]:
        name, value = parameter.name, values[parameter.name]
        if isinstance(value, Mapping):
            return value
        declared = resolve(parameter.type, code)
        if name not in arrays:
            dtype = (
                dtypes.spell(*declared) if declared else "int32" if name in counts else "float32"
            )
            if isinstance(value, np.generic) and not value.dtype.names:
                dtype = value.dtype.name
            return {"dtype": dtype, "value": spelled.get(name, fields.listed(value))}
        shape, base = layout_of(arrays[name])
        if declared and "f" in (base.kind, declared[0][0]) and declared[0] != base:
            raise SpecError(
                f"{_WHERE}: args ({name}): is {base}, but the kernel takes "
                f"{parameter.type}; convert it with .astype(np.{declared[0]})"
            )
        role = role_of(parameter, code) or ("in" if name in taken else "out")
        if outputs is not None:
            role = "in" if name not in outputs else "inout" if role == "inout" else "out"
        image = "image" in parameter.type
        return {
            "role": "inout" if role == "out" and name in taken else role,
            "dtype": dtypes.spell(base.name, shape[2] if image and len(shape) > 2 else 1),
            "shape": [*map(over_sizes, shape[:2] if image else shape)] or [1],
            "image": image,
        }

    described = [{"name": parameter.name, **describe(parameter)} for parameter in parameters]
    roles = {arg["name"]: arg.get("role") for arg in described}
    given = {name: array for name, array in arrays.items() if roles[name] != "out"}

    def inputs(**size: int) -> dict[str, Any]:
        """At another size, floats are repeated or cut. Integers may be indices, so they stay."""
        lengths = {length: size[name] for length, name in sizes.items()}
        return given | {
            name: np.resize(array, [lengths.get(n, int(n)) for n in array.shape])
            for name, array in given.items()
            if array.dtype.kind == "f"
        }

    data = keys | {
        "kernel": kernel,
        "reference": reference,
        "inputs": inputs,
        "args": described,
        "sizes": [{name: length for length, name in sizes.items()}],
        "global": [*map(over_sizes, global_size)],
        "constraints": [*map(over_sizes, fields.listed(keys.get("constraints")))],
    }
    spec = make_spec(data, kernel, _WHERE, None, source)
    return spec._replace(examples=frozenset(given if widen else ()))


def _sizes(
    counts: dict[str, int], arrays: dict[str, Any], global_size: list[Any]
) -> dict[int, str]:
    """The integer arguments that are lengths of the arrays, by value.

    If any larger number is left over, it may be tied to them in a way that we cannot see. Then all
    stay fixed.
    """
    lengths = {length for array in arrays.values() for length in array.shape}
    sizes = {n: name for name, n in reversed(counts.items()) if n in lengths and n > 4}
    numbers = {*lengths, *counts.values(), *(n for n in global_size if not isinstance(n, str))}
    return sizes if all(number <= 16 for number in numbers - sizes.keys()) else {}
