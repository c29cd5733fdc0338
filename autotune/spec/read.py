"""From a file or a mapping to a checked `Spec`."""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.errors import SpecError, suggest
from autotune.model.device import HINT_LEVELS, Device
from autotune.model.plan import ARRAYS, BATCH_SIZE, INPUTS, OUTPUTS
from autotune.model.trial import Size, Value, key_of
from autotune.spec import fields, options, source, yamlio
from autotune.spec.args import path_text, read_arg, read_dtype
from autotune.spec.expr import Expr
from autotune.spec.function import Function
from autotune.spec.headers import Inliner
from autotune.spec.model import BATCH_MODIFIER, LOCALS, Spec, make_size
from autotune.spec.options import is_flags as is_flags
from autotune.spec.scopes import check_words

REQUIRED = ("source", "kernel", "reference", "global", "args")
KEYS = (
    *REQUIRED,
    *("sizes", "params", "constraints", "pad", "nonuniform", "local", "defines", "options"),
    *("types", "inputs", "finish", "tolerance", "flops", "bytes", "hints", "description"),
)
HINTS = ("performance", "priority")
MAX_VALUES = 60_000

_RELEASED = {
    "0ad6c4835314e88a": "8942a274f6daf34d",  # conv2d
    "4756efd6749739c1": "246ec194ae10fd09",  # conv3d
    "0019a5b1cd541cad": "e1b22def1df86a7b",  # conv3d_layer
    "06ccd86c7cf9c824": "06cf80e8b90c1896",  # gemm
    "d17d6b288b75a24b": "ee31943e61c44d5c",  # reduce
    "6b3b83405e06c8c4": "4437ce6bb2c9864c",  # transpose
    "c30ef942e4fd7339": "e8b9a4ee4f9d2410",  # vecadd
}
"""For each bundled kernel's version, the one in 0.1.0, whose configs mean the same."""

SpecLike = str | os.PathLike[str] | Spec


def read_spec(spec: SpecLike) -> Spec:
    """A bundled kernel by name, or the spec or T1 file at a path."""
    if isinstance(spec, Spec):
        return spec
    path = Path(spec)
    bundled = paths.BUNDLE / "configs" / f"{spec}.yaml"
    if isinstance(spec, str) and spec.isidentifier() and bundled.is_file():
        path = bundled
    elif not os.path.isfile(path):
        mend = suggest(path.stem, paths.bundled_specs())
        raise SpecError(f"{spec}: is neither a file nor a bundled kernel; {mend}")
    elif path.suffix == ".cl":
        raise SpecError(f"{spec}: is a kernel, not a spec; make one with: autotune init {spec}")
    data = yamlio.read(path, SpecError)
    if isinstance(data, dict) and "KernelSpecification" in data:
        from autotune.spec.t1 import from_t1

        return from_t1(data, path)
    return make_spec(data, path.stem, str(path), path.resolve())


def make_spec(
    data: Any,
    name: str,
    where: str,
    file: Path | None,
    text: str = "",
    required: Sequence[str] = REQUIRED,
) -> Spec:
    """Check a parsed spec. `text` stands in for the source file."""
    data = fields.mapping(data, where, KEYS, required)
    base = file.parent if file else Path.cwd()
    words = options.read_options(data.get("options"), f"{where}: options")
    search = [(base / name).resolve() for name in options.operands(words, "-I")]
    folder = base
    if not text:
        path = base / path_text(data["source"], f"{where}: source")
        text, folder = source.read_text(path, f"{where}: source"), path.resolve().parent
    whole = Inliner(search, f"{where}: source").inline(text, folder)
    spec = _spec_of(data, name, where, file, whole, options.fixed_options(words, False))

    flags = [
        word for key in spec.flags for value in spec.params[key] for word in str(value).split()
    ]
    if re.search(r"#\s*include", whole) or options.forced_in([*words, *flags]):
        from autotune.spec.settings import with_all_headers

        whole, used, missing, picks = with_all_headers(spec, text, words, folder, base, search)
        search += [place for place in used if place != folder]
        if whole != spec.source:
            data = {**data, "defines": {**(data.get("defines") or {}), **picks}}
            covered = _spec_of(data, name, where, file, whole, options.fixed_options(words, True))
            spec = covered._replace(earlier=(spec.version,))
        spec = spec._replace(missing_headers=missing)
    earlier = (*spec.earlier, *filter(None, [_RELEASED.get(spec.version)]))
    return spec._replace(include_dirs=(folder, *search) if whole != text else (), earlier=earlier)


def name_of(stem: str) -> str:
    """A kernel's name in a database, from that of its spec's file."""
    return re.sub(r"[^\w.-]", "_", stem).lstrip(".")


def _spec_of(
    data: Mapping[str, Any],
    name: str,
    where: str,
    file: Path | None,
    whole: str,
    fixed_options: tuple[str, ...],
) -> Spec:
    base = file.parent if file else Path.cwd()
    kernel = fields.identifier(data["kernel"], f"{where}: kernel")
    code = source.without_comments(whole)
    mentioned = source.words_in(code)

    types = {
        key: tuple(
            dict.fromkeys(read_dtype(v, f"{where}: types.{key}") for v in _some(values, where))
        )
        for key, values in fields.mapping(data.get("types"), f"{where}: types").items()
    }
    sizes = _sizes(data.get("sizes"), types, f"{where}: sizes")
    params = {
        key: _values(key, values, f"{where}: params.{key}")
        for key, values in fields.mapping(data.get("params"), f"{where}: params").items()
    }
    if clash := params.keys() & {*sizes[0], *types, *Device().limits}:
        raise SpecError(f"{where}: params.{min(clash)}: is also a size, type or limit; rename it")
    if not 1 <= (rank := len(fields.listed(data["global"]))) <= 3:
        raise SpecError(f"{where}: global: give one to three expressions")

    defines = fields.mapping(data.get("defines"), f"{where}: defines")
    local = data.get("local")
    if local is None and "reqd_work_group_size" in mentioned and mentioned.isdisjoint(LOCALS):
        required = source.required_size(code, kernel, {*params, *defines}) or []
        computed = {key: f"({value})" for key, value in defines.items()}
        local = [source.substitute(part, computed) for part in required[:rank]] or None
    if local is not None and len(fields.listed(local)) != rank:
        raise SpecError(f"{where}: local: give {rank} expression(s), one for each of global's")
    names = [*sizes[0], *types, *params, *Device().limits, *(() if local else LOCALS[:rank])]
    if extra := params.keys() & LOCALS[rank:]:
        raise SpecError(f"{where}: params.{min(extra)}: global has only {rank} dimension(s)")

    def expressions(key: str, value: Any) -> tuple[Expr, ...]:
        if any(map(callable, items := fields.listed(value))):
            raise SpecError(
                f'{where}: {key}: is a Python function; write it as text, as in "W > 1"'
            )
        return tuple(Expr(item, names, f"{where}: {key}") for item in items)

    def function(key: str) -> Function | None:
        return None if data.get(key) is None else _function(data[key], f"{where}: {key}", base)

    local_size = expressions("local", local) or None
    launch_only = {BATCH_MODIFIER, BATCH_SIZE, *LOCALS}.union(
        *(part.names for part in local_size or ())
    )
    define_exprs = {key: Expr(v, names, f"{where}: defines.{key}") for key, v in defines.items()}
    mentioned = mentioned.union(*(define.names for define in define_exprs.values()))
    known = mentioned.union(defines, source.words_in(" ".join(fixed_options)))
    searched = dict.fromkeys([*params, *(() if local else LOCALS[:rank])])
    spec = Spec(
        name=name_of(name) or kernel,
        where=where,
        path=file,
        kernel=kernel,
        source=whole,
        include_dirs=(),
        version="",
        sizes=sizes,
        types=types,
        params=params,
        build_params=tuple(key for key in searched if key in mentioned or key not in launch_only),
        constraints=expressions("constraints", data.get("constraints")),
        global_size=expressions("global", data["global"]),
        local_size=local_size,
        pad=fields.flag(data.get("pad"), f"{where}: pad"),
        nonuniform=fields.flag(data.get("nonuniform"), f"{where}: nonuniform"),
        args=tuple(
            read_arg(arg, f"{where}: args[{index}]", names, types, base)
            for index, arg in enumerate(fields.listed(data["args"]))
        ),
        defines=define_exprs,
        options=fixed_options,
        reference=function("reference"),
        inputs=function("inputs"),
        finish=function("finish"),
        tolerance=_tolerance(data.get("tolerance"), f"{where}: tolerance"),
        flops=next(iter(expressions("flops", data.get("flops"))), None),
        bytes_moved=next(iter(expressions("bytes", data.get("bytes"))), None),
        hints={
            key: fields.choice(level, f"{where}: hints.{key}", HINT_LEVELS)
            for key, level in fields.mapping(data.get("hints"), f"{where}: hints", HINTS).items()
        },
        flags=frozenset(
            key
            for key, values in params.items()
            if is_flags(values, key, known | params.keys() - {key})
        ),
    )
    _check(spec)
    check_words(spec)
    return spec._replace(version=_version(spec))


def _some(values: Any, where: str) -> list[Any]:
    if not 1 <= len(found := fields.listed(values)) <= MAX_VALUES:
        raise SpecError(f"{where}: list from 1 to {MAX_VALUES:,} values")
    return found


def _sizes(data: Any, types: Mapping[str, tuple[str, ...]], where: str) -> tuple[Size, ...]:
    given = [fields.mapping(size, where) for size in fields.listed(data)] or [{}]
    for size in given:
        if missing := given[0].keys() - size.keys() - types.keys():
            raise SpecError(f"{where}: '{min(missing)}' is missing from one size; add it")
    sizes = [make_size(size, dict(given[0]), types, where) for size in given]
    return tuple({key_of(size): size for size in sizes}.values())


def _values(name: str, data: Any, where: str) -> tuple[Value, ...]:
    values: list[Value] = []
    for value in _some(data, where):
        if isinstance(value, str):
            value = value.strip()
            if isinstance(number := yamlio.scalar(value), int):
                value = number
            elif re.search(r"[^ -~]|[\"'\\]|.{1000}", value) or (
                isinstance(data, str) and data == value and re.search("[, ]", value)
            ):
                raise SpecError(f"{where}: write a list of numbers or plain words, as in [1, 2, 4]")
        elif not isinstance(value, int | float) or not math.isfinite(value):
            raise SpecError(f"{where}: {fields.brief(value)} is neither a number nor a word")
        if name in (*LOCALS, BATCH_MODIFIER, BATCH_SIZE):
            if (
                isinstance(value, str)
                or value % 1
                or (value < (name in LOCALS) and name != BATCH_MODIFIER)
            ):
                raise SpecError(f"{where}: {value!r} is not a positive whole number")
            value = int(value)
        values.append(int(value) if isinstance(value, bool) else value)
    return tuple(dict.fromkeys(values))


def _function(value: Any, where: str, base: Path) -> Function:
    if callable(value):
        return Function(where, value)
    file, _, name = path_text(value, where).rpartition(":")
    if not file or not name.strip().isidentifier():
        raise SpecError(f"{where}: write it as file.py:function, not {fields.brief(value)}")
    return Function(f"{where} ({value})", (base / file.strip(), name.strip()))


def _tolerance(data: Any, where: str) -> dict[str, float]:
    tolerance = {}
    for key, value in fields.mapping(data, where, ("rtol", "atol")).items():
        number = Expr(value, (), f"{where}.{key}")({})
        if isinstance(number, str) or not 0 <= number < math.inf:
            raise SpecError(f"{where}.{key}: must be a number, 0 or more")
        tolerance[key] = float(number)
    return tolerance


def _check(spec: Spec) -> None:
    """The rules that span fields."""
    names = [arg.name for arg in spec.args]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SpecError(f"{spec.where}: args: '{repeated[0]}' is repeated; rename one")
    if not any(arg.role in OUTPUTS for arg in spec.args):
        raise SpecError(f"{spec.where}: args: nothing to check; give one the role out or inout")
    if clash := spec.defines.keys() & spec.params.keys():
        raise SpecError(f"{spec.where}: defines.{min(clash)}: is also a param; keep one")
    searched = {*spec.params, *spec.locals}
    for arg in spec.args:
        may_vary = arg.role not in ARRAYS or (arg.role not in INPUTS and spec.finish)
        for part in (*(() if may_vary else arg.shape), *arg.range, *filter(None, [arg.fill])):
            if varying := part.names & searched:
                mend = "add a 'finish' step" if arg.role == "out" else "use only sizes for inputs"
                raise SpecError(f"{part.where}: depends on the param {min(varying)}; {mend}")


def _version(spec: Spec) -> str:
    """Whatever changes the meaning of a config. More values, sizes or constraints do not."""

    def texts(expressions: Any) -> list[str]:
        return [expression.canonical for expression in expressions or ()]

    rules = (
        spec.source,
        spec.kernel,
        spec.options,
        sorted(spec.params.keys() - {BATCH_MODIFIER, *spec.locals}),
        sorted((name, define.canonical) for name, define in spec.defines.items()),
        sorted((name, choices[0]) for name, choices in spec.types.items()),
        texts(spec.global_size),
        texts(spec.local_size),
        spec.pad,
        spec.nonuniform,
        sorted(spec.hints.items()),
        [(a.role, a.dtype, texts(a.shape), texts(a.value), a.image, a.sampler) for a in spec.args],
    )
    return hashlib.sha256(ascii(rules).encode()).hexdigest()[:16]
