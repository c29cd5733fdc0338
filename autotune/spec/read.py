"""From a file or a mapping to a checked `Spec`."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.errors import SpecError, suggest
from autotune.model.device import Device
from autotune.model.plan import ARRAYS, BATCH_SIZE, INPUTS, OUTPUTS, Role
from autotune.spec import fields, options, source, yamlio
from autotune.spec.fields import Place
from autotune.spec.headers import Inliner
from autotune.spec.keys import KEYS, REQUIRED
from autotune.spec.model import BATCH_MODIFIER, LOCALS, Spec
from autotune.spec.scopes import check_words, launches_alike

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
        return _from_t1(data, path)
    return make_spec(data, path.stem, str(path), path.resolve())


def _from_t1(data: dict[str, Any], path: Path) -> Spec:
    from autotune.spec import t1

    keys, stated = t1.convert(data, path)
    spec = make_spec(keys, path.stem, str(path), path.resolve(), required=())
    if stated:  # entries may be stored under the hash that this grid gives
        with suppress(SpecError):
            other = make_spec(keys | stated, path.stem, spec.where, spec.path, required=())
            same = launches_alike(other, spec)
            return spec._replace(earlier=(other.earlier or (other.version,)) if same else ())
    return spec


def make_spec(
    data: Any,
    name: str,
    where: str,
    file: Path | None,
    text: str = "",
    required: Collection[str] = REQUIRED,
) -> Spec:
    """Check a parsed spec. `text` stands in for the source file."""
    base = folder = file.parent if file else Path.cwd()
    place = Place(where, base)
    data = fields.mapping(data, place, KEYS, required)
    words = options.split(_read(data, "options", place), f"{where}: options")
    search = [(base / name).resolve() for name in options.operands(words, "-I")]
    if not text:
        path = _read(data, "source", place)
        text, folder = source.read_text(path, f"{where}: source"), path.resolve().parent
    whole = Inliner(search, f"{where}: source").inline(text, folder)
    spec = _spec_of(data, place, whole, options.fixed_options(words, False))

    flags = [*words]
    for key in spec.flags:
        flags += options.split(map(str, spec.params[key]), f"{where}: params.{key}")
    if re.search(r"#\s*include", whole) or options.operands(flags, *options.FORCING_FLAGS):
        from autotune.spec.settings import settings_of

        settings, picks = settings_of(spec, words, (base, Path(), folder))
        inliner = Inliner(search, f"{where}: source", settings, (folder, base, Path()))
        whole = inliner.inline_all(text, folder, base)
        search += [found for found in inliner.used if found != folder]
        if whole != spec.source:
            needed = {w: picks[w] for w in re.findall(r"AUTOTUNE_IF_\w+", whole) if w in picks}
            data = {**data, "defines": {**(data.get("defines") or {}), **needed}}
            covered = _spec_of(data, place, whole, options.fixed_options(words, True))
            spec = covered._replace(earlier=(spec.version,))
        spec = spec._replace(missing_headers=tuple(inliner.missing))
    spec = spec._replace(name=name_of(name) or spec.name, path=file)
    earlier = (*spec.earlier, *filter(None, [_RELEASED.get(spec.version)]))
    return spec._replace(include_dirs=(folder, *search) if whole != text else (), earlier=earlier)


def name_of(stem: str) -> str:
    """A kernel's name in a database, from that of its spec's file."""
    return re.sub(r"[^\w.-]", "_", stem).lstrip(".")


def _read(data: Mapping[str, Any], key: str, place: Place) -> Any:
    return KEYS[key].read(data.get(key), place.at(key, ": "))


def _spec_of(
    data: Mapping[str, Any], place: Place, whole: str, fixed_options: tuple[str, ...]
) -> Spec:
    def read(key: str) -> Any:
        return _read(data, key, place)

    # First the keys that make names, which the other keys' expressions may then use.
    types = {key: tuple(dict.fromkeys(choices)) for key, choices in read("types").items()}
    place = place._replace(types=types)
    kernel, sizes, params = read("kernel"), read("sizes"), read("params")
    if clash := params.keys() & {*sizes[0], *types, *Device().limits}:
        raise place.error(f"params.{min(clash)}: is also a size, type or limit; rename it")
    if not 1 <= (rank := len(fields.listed(data["global"]))) <= 3:
        raise place.error("global: give one to three expressions")
    if extra := params.keys() & LOCALS[rank:]:
        raise place.error(f"params.{min(extra)}: global has only {rank} dimension(s)")

    code = source.without_comments(whole)
    mentioned, local = source.words_in(code), data.get("local")
    if local is None and "reqd_work_group_size" in mentioned and mentioned.isdisjoint(LOCALS):
        computed = fields.mapping(data.get("defines"), place.at("defines", ": "))
        local = source.required_size(code, kernel, params, computed)[:rank] or None
        data = {**data, "local": local}
    if local is not None and len(fields.listed(local)) != rank:
        raise place.error(f"local: give {rank} expression(s), one for each of global's")
    searched = dict.fromkeys([*params, *(() if local else LOCALS[:rank])])
    place = place._replace(names=[*sizes[0], *types, *searched, *Device().limits])

    defines, local_size = read("defines"), read("local")
    launch_only = {BATCH_MODIFIER, BATCH_SIZE, *LOCALS}.union(*(part.names for part in local_size))
    mentioned = mentioned.union(*(define.names for define in defines.values()))
    known = mentioned.union(defines, source.words_in(" ".join(fixed_options)))
    flags = (k for k, v in params.items() if options.is_flags(v, k, known | params.keys() - {k}))
    derived: dict[str, Any] = {
        "source": whole,
        "options": fixed_options,
        "sizes": sizes,
        "types": types,
        "params": params,
        "defines": defines,
        "build_params": tuple(k for k in searched if k in mentioned or k not in launch_only),
        "flags": frozenset(flags),
        "global_size": read("global"),
        "local_size": local_size or None,
        "flops": next(iter(read("flops")), None),
        "bytes_moved": next(iter(read("bytes")), None),
    }
    others = {key: read(key) for key in KEYS if key in Spec._fields and key not in derived}
    spec = Spec(name=kernel, where=place.where, path=None, **derived, **others)
    _check(spec)
    check_words(spec)
    return spec._replace(version=_version(spec))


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
                mend = (
                    "add a 'finish' step" if arg.role == Role.OUT else "use only sizes for inputs"
                )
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
