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
from autotune.model.plan import BINARY
from autotune.model.trial import key_of
from autotune.spec import dtypes, fields, options, source, steps, yamlio
from autotune.spec.builds import with_build_params, with_overrides
from autotune.spec.fields import Place
from autotune.spec.headers import Inliner
from autotune.spec.images import as_in_source
from autotune.spec.keys import KEYS
from autotune.spec.model import BATCH_MODIFIER, LOCALS, Spec
from autotune.spec.scopes import check_fields, check_words, launches_alike

_RELEASED = {
    "afe49caddad4090a": "8942a274f6daf34d",  # conv2d
    "8f0d1b02adab782f": "246ec194ae10fd09",  # conv3d
    "c33c78646c05e13f": "e1b22def1df86a7b",  # conv3d_layer
    "f278fcc6ef550e0d": "06cf80e8b90c1896",  # gemm
    "016110fe7593f3c2": "ee31943e61c44d5c",  # reduce
    "f744b87a61152626": "4437ce6bb2c9864c",  # transpose
    "c30ef942e4fd7339": "e8b9a4ee4f9d2410",  # vecadd
}
"""For each bundled kernel's version, the one in 0.1.0, whose configs mean the same."""

UNFILLED = 'raise NotImplementedError("fill in the reference'
"""All that a reference does as `init` writes it."""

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
    spec = make_spec(keys, path.stem, str(path), path.resolve())
    if stated:  # entries may be stored under the hash that this grid gives
        with suppress(SpecError):
            other = make_spec(keys | stated, path.stem, spec.where, spec.path)
            same = launches_alike(other, spec)
            return spec._replace(earlier=(other.earlier or (other.version,)) if same else ())
    return spec


def make_spec(
    data: Any,
    name: str,
    where: str,
    file: Path | None,
    text: str = "",
) -> Spec:
    """Check a parsed spec. `text` stands in for the source file."""
    base = folder = file.parent if file else Path.cwd()
    place = Place(where, base)
    data = fields.mapping(data, place, KEYS, ["args"])
    words = options.split(_read(data, "options", place), f"{where}: options")
    search = [(base / name).resolve() for name in options.operands(words, "-I")]
    if data.get("binary") is not None and not text:
        text = _binary(data, place)
    files: list[Path] = []
    if not text:
        fields.mapping(data, place, KEYS, ["source"])
        files = [*_read(data, "source", place)]
        text, folder = source.joined(files, f"{where}: source"), files[0].resolve().parent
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
    spec = with_overrides(spec._replace(reference=None) if _is_unfilled(spec) else spec)
    if files:  # after the hash, so that a file may be renamed
        spec = spec._replace(source=source.named(spec.source, files))
    search += [each.resolve().parent for each in files if each.resolve().parent != folder]
    spec = spec._replace(name=name_of(name) or spec.name, path=file)
    earlier = (*spec.earlier, *filter(None, [_RELEASED.get(spec.version)]))
    return spec._replace(include_dirs=(folder, *search) if whole != text else (), earlier=earlier)


def _is_unfilled(spec: Spec) -> bool:
    if not spec.reference or callable(target := spec.reference.target):
        return False
    with suppress(OSError):
        if UNFILLED in (text := target[0].read_bytes().decode(errors="replace")):
            stub = rf'(?m)^def {target[1]}\(.*\):\s+""".*"""\s+{re.escape(UNFILLED)}.*\s*\Z'
            return bool(re.search(stub, text))
    return False


def _binary(data: Mapping[str, Any], place: Place) -> str:
    if extra := data.keys() & {"source", "defines", "types"}:
        raise place.error(f"{min(extra)}: a binary is built already; remove it")
    try:
        return BINARY + Path(_read(data, "binary", place)).read_bytes().hex()
    except OSError as problem:
        raise place.error(f"binary: cannot read {problem.filename}: {problem.strerror}") from None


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
    code = "" if whole.startswith(BINARY) else source.without_comments(whole)
    types = {key: tuple(dict.fromkeys(choices)) for key, choices in read("types").items()}
    place = place._replace(types=types, words=(words := source.words_in(code)))
    ranges, params, drafts = read("sizes"), read("params"), steps.drafts_of(data, place)
    sizes = tuple({key_of(each.high): each.high for each in ranges}.values())
    if clash := params.keys() & {*sizes[0], *types, *Device().limits}:
        raise place.error(f"params.{min(clash)}: is also a size, type or limit; rename it")
    if extra := params.keys() & LOCALS[(rank := max(draft.rank for draft in drafts)) :]:
        raise place.error(f"params.{min(extra)}: global has only {rank} dimension(s)")
    if "reqd_work_group_size" in words and words.isdisjoint(LOCALS):
        computed = fields.mapping(data.get("defines"), place.at("defines", ": "))
        drafts = [_with_required_size(draft, code, params, computed) for draft in drafts]
    searched = [name for draft in drafts for name in draft.locals]
    plain = LOCALS[:rank] if drafts[1:] else ()
    names = [*sizes[0], *types, *params, *searched, *plain, *Device().limits]
    place = place._replace(names=[*names, *(counters := steps.counters_of(drafts))])
    args, place = read("args"), place._replace(names=names)
    pairs = zip(args, fields.listed(data["args"]), strict=True)
    args = tuple(as_in_source(arg, keys, code, words) for arg, keys in pairs)

    defines = read("defines")
    known = words.union(defines, source.words_in(" ".join(fixed_options)))
    known = known.union(*(define.names for define in defines.values()))
    flags = (k for k, v in params.items() if options.is_flags(v, k, known | params.keys() - {k}))
    derived: dict[str, Any] = {
        "source": whole,
        "options": fixed_options,
        "ranges": ranges,
        "sizes": sizes,
        "types": types,
        "params": params,
        "defines": defines,
        "args": args,
        "steps": tuple(steps.stage_of(draft, names, args) for draft in drafts),
        "flags": frozenset(flags),
        "flops": next(iter(read("flops")), None),
        "bytes_moved": next(iter(read("bytes")), None),
    }
    others = {key: read(key) for key in KEYS if key in Spec._fields and key not in derived}
    name = derived["steps"][0].kernel
    spec = Spec(name=name, where=place.where, path=None, build_params=(), **derived, **others)
    if any(
        arg.struct is None and not (arg.dtype in types or dtypes.parse(arg.dtype)) for arg in args
    ):
        from autotune.spec.structs import with_source_types

        spec = with_source_types(spec, code, words)
    spec = steps.with_own_locals(spec, counters, not words.isdisjoint(LOCALS))
    spec = with_build_params(spec, code, words)
    check_fields(spec)
    check_words(spec)
    return spec._replace(version=_version(spec))


def _with_required_size(
    draft: steps.Draft, code: str, params: Collection[str], defines: Mapping[str, object]
) -> steps.Draft:
    if draft.keys.get("local") is not None:
        return draft
    local = source.required_size(code, draft.keys["kernel"], params, defines)[: draft.rank]
    return draft._replace(keys={**draft.keys, "local": local or None})


def _version(spec: Spec) -> str:
    """Whatever changes the meaning of a config. More values, sizes or constraints do not."""

    def texts(expressions: Any) -> list[str]:
        return [expression.canonical for expression in expressions or ()]

    first, images = spec.steps[0], {"": False, "2d": True}
    rules = [
        spec.source,
        first.kernel,
        spec.options,
        sorted(spec.params.keys() - {BATCH_MODIFIER, *spec.locals}),
        sorted((name, define.canonical) for name, define in spec.defines.items()),
        sorted((name, choices[0]) for name, choices in spec.types.items()),
        texts(first.global_size),
        texts(first.local_size),
        first.pad,
        spec.nonuniform,
        sorted(spec.hints.items()),
        [
            (
                a.role,
                a.dtype,
                texts(a.shape),
                texts(a.value),
                images.get(a.image, a.image),
                a.sampler,
            )
            for a in spec.args
        ],
    ]
    # What only some specs have is added only for those, so that the others keep their hash.
    for at, arg in enumerate(spec.args):
        layout = arg.normalized, arg.order == "f", arg.same_as, arg.members, arg.offset
        rules += [(at, layout[:-1], arg.offset and arg.offset.canonical)] * any(layout)
        rules += [(at, arg.channels)] * bool(arg.channels)
    plain = first.args == tuple(arg.name for arg in spec.args)
    if spec.steps[1:] or first.global_offset or first.when or first.loops or not plain:
        for stage in spec.steps:
            shape = len(stage.global_size), stage.pad, stage.locals, bool(stage.when)
            loops, own = [loop[:2] for loop in stage.loops], [arg[:3] for arg in stage.own]
            rules.append((stage[:2], shape, loops, own, texts(stage.expressions)))
    return hashlib.sha256(ascii(tuple(rules)).encode()).hexdigest()[:16]
