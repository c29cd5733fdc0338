"""The text of a first spec, and of a reference that is yet to be filled in."""

import json
import keyword
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autotune.errors import SpecError
from autotune.model.plan import INPUTS, OUTPUTS, Role
from autotune.spec import source
from autotune.spec.frontend.parse import OF_THE_DEVICE
from autotune.spec.headers import Inliner, Setting
from autotune.spec.macros import Macro
from autotune.spec.model import LOCALS
from autotune.spec.read import UNFILLED
from autotune.spec.scaffold.arguments import Arguments
from autotune.spec.scaffold.launch import GROUP_PARAM, Launch, Params, launch_of
from autotune.spec.scaffold.reading import Reader, Reading, is_extent, suffix_of

_MAX_NAMED = 12


class Written(NamedTuple):
    spec: Path
    reference: Path
    notes: list[str]


def scaffold(
    files: Sequence[Path],
    kernel: str | None = None,
    defines: Sequence[str] = (),
    folders: Sequence[Path] = (),
) -> Written:
    """Write both beside the last file. `defines` are as after `-D`."""
    last, where, given = files[-1], ", ".join(map(str, files)), {}
    for define in defines:
        name, equals, value = define.partition("=")
        if not re.fullmatch(r"\w+(\(.*\))?", name):
            raise SpecError(f"-D{define}: write it as -DNAME=VALUE")
        given[name] = value if equals else "1"
    settings = [[Setting("1", {name: Macro(value) for name, value in given.items()})]]
    inliner = Inliner(folders, where, settings, (files[0].parent, last.parent, Path()))
    whole = inliner.inline_all(source.joined(files, where), files[0].parent, last.parent)
    reader = Reader(source.named(whole, files), where)
    reading = reader.read(given, kernel)
    spec, reference = (last.with_name((kernel or last.stem) + end) for end in (".yaml", ".py"))
    if existing := [path for path in (spec, reference) if path.exists()]:
        raise SpecError(f"{existing[0]}: exists already; move it away to start again")

    params = reader.params(reading)
    fixed = {n: v for n, v in reading.values.items() if n not in params and n not in LOCALS}
    launch = launch_of(reading.kernel, params, reading.facts.defined | fixed)
    arguments = Arguments(reading, params, launch)
    lengths = {n: launch.length(n) for n in reading.guessed if n in fixed and is_extent(n)}
    lengths |= _remainders([name for name in reading.guessed if name in fixed], params, launch)
    notes = _notes(reading, params, launch, lengths)
    options = [f"-I{os.path.relpath(folder, last.parent)}" for folder in folders]
    options += [_define(name, value) for name, value in fixed.items() if name not in lengths]
    # As a plain number it would have another type, and the code another meaning.
    typed = {name: suffix for name in params if (suffix := suffix_of(name, reading.facts))}
    options += [f"-D{name}=({name}_VALUE+0{suffix})" for name, suffix in typed.items()]

    def renamed(line: str) -> str:
        return re.sub(r"\w+", lambda word: word[0] + "_VALUE" * (word[0] in typed), line)

    paths = [json.dumps(os.path.relpath(file, last.parent)) for file in files]
    lines = [
        f"# The spec of {reading.kernel.name}. `autotune schema` prints a JSON Schema for your editor.",
        *(f"# TODO: {' '.join(note.split())}" for note in notes),
        f"source: {_listed(paths) if paths[1:] else paths[0]}",
        f"kernel: {reading.kernel.name}",
        f"reference: {json.dumps(reference.name + ':reference')}"
        "  # until it is filled in, the default config's output stands in",
        *([f"options: {json.dumps(options)}"] * bool(options)),
        *(
            ["defines: {" + ", ".join(f"{n}: {v}" for n, v in lengths.items()) + "}"]
            * bool(lengths)
        ),
        *map(renamed, _launch_lines(launch, params, bool(reading.kernel.required_size))),
        "args:  # TODO: check each role (in, out, inout) and shape",
        *map(renamed, map(arguments.line, reading.kernel.parameters)),
    ]
    roles = {p.name: arguments.role(p) for p in reading.kernel.parameters}
    try:
        spec.write_text("\n".join(lines) + "\n", encoding="utf-8")
        reference.write_text(_reference(reading.kernel.name, roles), encoding="utf-8")
    except OSError as problem:
        raise SpecError(f"{problem.filename}: cannot be written: {problem.strerror}") from None
    return Written(spec, reference, notes)


def _remainders(names: Sequence[str], params: Params, launch: Launch) -> dict[str, str]:
    """A macro such as VEC_SIZE_LEFTOVER is what its param leaves over of the axis that it divides."""
    axes = zip(launch.covers, launch.dims, strict=False)
    rests = {param: f"{length} % {param}" for param, length in axes if param in params}
    stems = {name: re.sub(r"_LEFTOVER|^PARTIAL_STORE_", "", name) for name in names}
    return {name: rests[stem] for name, stem in stems.items() if stem in rests}


def _define(name: str, value: str) -> str:
    return f'-D{name}="{value}"' if " " in value else f"-D{name}={value}"


def _listed(items: Sequence[str]) -> str:
    return f"[{', '.join(json.dumps(item) if ',' in item and item[0] != chr(34) else item for item in items)}]"


def _launch_lines(launch: Launch, params: Params, required: bool) -> list[str]:
    values = {name: [*builds] for name, builds in params.items()}
    if (count := launch.local_size.count(GROUP_PARAM)) and GROUP_PARAM not in values:
        values[GROUP_PARAM] = ["64", "16", "32", "128", "256"] if count == 1 else ["8", "4", "16"]
    doubt = "" if required else "  # TODO: a guess; is it what the kernel's host code passes?"
    if not launch.sure:
        doubt = "  # TODO: the code does not show the local size that it needs"
    return [
        "sizes:  # TODO: the problem sizes to tune",
        f"  - {{{', '.join(f'{name}: {extent}' for name, extent in launch.sizes.items())}}}",
        "params:  # TODO: each becomes -DNAME=value, and its first value is the default",
        *(f"  {name}: {_listed(some)}" for name, some in values.items()),
        "constraints:  # expressions that a config must satisfy, such as: - A * B <= 16",
        f"global: {_listed(launch.global_size)}  # TODO: work items per dimension, rounded up",
        f"local: {_listed(launch.local_size)}{doubt}"
        if launch.local_size
        else "# The local size is searched without being listed.",
        f"pad: {str(launch.pad).lower()}  # true only if the kernel checks its bounds",
    ]


def _notes(
    reading: Reading, params: Params, launch: Launch, computed: Mapping[str, object]
) -> list[str]:
    kernel, facts, values, guessed = reading
    notes = []
    if needed := [
        f"{name}={computed.get(name, values[name])}" for name in guessed if name not in params
    ]:
        notes.append(
            f"these macros still need a value (-DNAME=VALUE); guessed: {', '.join(needed)}"
        )
    if tuned := [name for name in guessed if name in params]:
        notes.append(f"these macros had no value, and are now params: {', '.join(tuned)}")
    unset = (kernel.macros & facts.tested) - {*values, *facts.defined, *params}
    if switches := sorted(name for name in unset if not OF_THE_DEVICE.fullmatch(name)):
        more = f" and {len(switches) - _MAX_NAMED} more" * (len(switches) > _MAX_NAMED)
        notes.append(
            f"#if tests these, which are not set: {', '.join(switches[:_MAX_NAMED])}{more}"
        )
    if unknown := [name for name, use in facts.undefined.items() if use == "function"]:
        notes.append(f"it calls what only some compilers or a -D provide: {', '.join(unknown)}")
    notes += [f"it does not compile yet: {error}" for error in facts.errors[:3]]
    return notes + ["give the local size that the kernel needs"] * (not launch.sure)


def _reference(kernel: str, roles: Mapping[str, str]) -> str:
    taken = [name for name, role in roles.items() if role in (*INPUTS, Role.SCALAR)]
    taken = [name + "_" * keyword.iskeyword(name) for name in taken]
    outputs = [name for name, role in roles.items() if role in OUTPUTS]
    result = outputs[0] if len(outputs) == 1 else f"a dict of {', '.join(outputs)}"
    return (
        f"import numpy as np\n\n\ndef reference({', '.join(taken)}):\n"
        f'    """What {kernel} should compute. Return {result}."""\n'
        f'    {UNFILLED}: return {result}")\n'
    )
