"""`autotune init`: a first spec and reference, guessed from a kernel's source."""

import json
import keyword
import re
from pathlib import Path

from autotune.errors import SpecError
from autotune.spec import dtypes
from autotune.spec.headers import Inliner, Setting
from autotune.spec.model import LOCALS
from autotune.spec.signature import Parameter, entry_point, resolve, role_of
from autotune.spec.source import read_text, without_comments, words_in

_KEYWORDS = (
    "if|else|for|while|do|switch|case|default|break|continue|return|goto|sizeof|typedef|struct|union|"
    "enum|static|inline|extern|const|volatile|restrict|signed|unsigned|void|bool|true|false|defined|"
    "kernel|global|local|constant|private|read_only|write_only|read_write|NULL|NAN|INFINITY|MAXFLOAT|"
    r"HUGE_VALF?|__\w+|\w+_t|cl_\w+|memory_\w+|(CLK?|FLT|DBL|HALF|M|FP)_\w+|"
    r"[US]?(CHAR|SHRT|INT|LONG)_(MIN|MAX|BIT)"
)
_GROUP_MACRO = re.compile(r"(?i)(block|wg|work_?group|group|local)_?(size|dim)?_?([xyz])?|wgs|bs")
_EXTENTS = {1: 1 << 20, 2: 1024, 3: 128}
_EXTENT_NAME = re.compile(
    r"(?i)[mnkwhd]|n[xyz]|(n|num)_?[a-z_]+s|\w*(size|len|length|count|width|height|depth|rows|cols)"
)
_SCALES = r"get_global_id\s*\(\s*0\s*\)\s*\*[\s\w*(]*\b{0}\b|\b{0}\s*\*\s*get_global_id\s*\(\s*0"
_DECLARED = (
    r"#\s*define\s+(\w+)(?:\(([^)]*)\))?",
    r"\benum\b[^{;]*\{([^}]*)\}",
    r"(?:typedef[^;{]*?|\}|\bstruct)\s*\b(\w+)\s*[;{]",
)
"""Macros with their parameters, an enum's members, and types."""
_NO_CODE = r'"[^"\n]*"|#\s*(pragma(?!\s+unroll)|error|line|include).*|#\s*(pragma\s+unroll|\w+)'
_GUARDED = (
    r"#\s*(?:ifndef\s+|if\s*!\s*defined\s*\(?\s*)(\w+)\s*\)?\s*#\s*define[ \t]+\1[ \t]+(\S.*)"
)


def tunable_macros(code: str) -> dict[str, str | None]:
    """The names that the source uses but leaves to `-D`, each with its `#ifndef` default if any."""
    lists = (part for form in _DECLARED for m in re.finditer(form, code) for part in m.groups(""))
    known, text = words_in(" ".join(lists)).union(LOCALS), re.sub(_NO_CODE, ";", code)
    # What is assigned, called, indexed, or declared after a type is a variable or a function.
    known.update(re.findall(r"(\w+)\s*(?:[(\[.]|->|=(?!=))", text))
    known.update(re.findall(r"(?:\.|->)\s*(\w+)", text))
    for kind, stars, name in re.findall(r"(?=\b(\w+)([ \t*]+)(\w+)\s*[;,)])", text):
        typed = dtypes.parse_c(kind) or kind in ("const", "restrict", "__restrict")
        if typed or ("*" not in stars and kind not in ("return", "case", "else")):
            known.add(name)
    words = (word for word in re.findall(r"\b[A-Za-z_]\w*", text) if word not in known)
    free = (word for word in words if not (dtypes.parse_c(word) or re.fullmatch(_KEYWORDS, word)))
    return dict.fromkeys(free) | {name: value.strip() for name, value in re.findall(_GUARDED, code)}


def _param_line(name: str, default: str | None, code: str) -> str:
    values = ["1", "2", "4", "8"]
    if re.search(rf"\b{name}[ \t]+[*\w]+\s*[=;,)\[]", code):
        values = ["float"]
    elif _GROUP_MACRO.fullmatch(name):
        values = ["16", "4", "8", "32", "64", "128", "256"]
    elif re.search(rf"#\s*(el)?if\s+!?\s*{name}\s*($|&&|\|\|)", code, re.MULTILINE):
        values = ["0", "1"]
    elif cases := re.findall(rf"\b{name}\s*[=!]=\s*(\d+)", code):
        values = sorted({*cases, "0"} if len({*cases}) == 1 else {*cases}, key=int)
    elif name not in words_in(re.sub(r"(ifn?def\s+|defined\W*)\w+", "", code)):
        return (
            f"  # {name}: is only tested with #ifdef; to tune it, test it with #if and list [0, 1]"
        )
    if default:
        values = [default, *values] if default.isdigit() else [json.dumps(default)]
    return f"  {name}: [{', '.join(dict.fromkeys(values))}]"


def _role(parameter: Parameter, code: str) -> str:
    if "image" in parameter.type or parameter.pointer:
        return "local" if "local" in parameter.qualifiers else role_of(parameter, code) or "inout"
    return "sampler" if parameter.type == "sampler_t" else "scalar"


def _arg_line(parameter: Parameter, role: str, code: str, sizes: list[str], local: str) -> str:
    name, found = parameter.name, resolve(parameter.type, code)
    dtype = dtypes.spell(*(found or ("float32", 1)))
    todo = "" if found else f"  # TODO: the type of {parameter.type}"
    if role == "sampler":
        keys, todo = "sampler: {addressing: clamp_to_edge, filter: nearest}", ""
    elif "image" in parameter.type:
        shape = f"[{sizes[-1]}, {sizes[0]}]"
        keys, todo = f"role: {role}, image: true, dtype: float4, shape: {shape}", ""
    elif role == "scalar":
        value = name if name in sizes else "1.5" if dtype.startswith("float") else "1"
        keys = f"dtype: {dtype}, value: {value}"
        todo = todo or "  # TODO: its value" * (name not in sizes)
    else:
        shape = local if role == "local" else ", ".join(reversed(sizes))
        keys = f"role: {role}, dtype: {dtype}, shape: [{shape}]"
    return f"  - {{name: {name}, {keys}}}{todo}"


def scaffold(source: Path, kernel: str | None) -> tuple[Path, Path]:
    """Write the spec and the reference beside the source, and return their paths."""
    where = str(source)
    inliner = Inliner([], where, [[Setting("1", {})]], (source.parent, Path()))
    code = without_comments(inliner.inline(read_text(source, where), source.parent))
    stem = kernel or source.stem
    kernel, parameters = entry_point(code, kernel, where)
    spec, reference = (source.with_name(stem + suffix) for suffix in (".yaml", ".py"))
    if existing := [path for path in (spec, reference) if path.exists()]:
        raise SpecError(f"{existing[0]}: exists already; move it away to start again")

    axes = re.findall(r"get_(?:global|group|local)_id\s*\(\s*([012])\s*\)", code)
    rank = int(max(axes, default=0)) + 1
    sizes = _size_names(parameters, code, rank)
    macros = tunable_macros(code)
    grouped = re.search(r"\b(__)?local\b|get_(local|group)_id", code)
    groups = sorted(filter(_GROUP_MACRO.fullmatch, macros)) if grouped else []
    local = (groups * rank)[:rank] if len(groups) in (1, rank) else []
    group = " * ".join(local or LOCALS[:rank])
    roles = {parameter.name: _role(parameter, code) for parameter in parameters}
    scaled = [
        name for name in macros if name not in local and re.search(_SCALES.format(name), code)
    ]
    items = [" / ".join([sizes[0], *scaled]), *sizes[1:rank]]
    guarded = any(re.search(rf"\bif\s*\([^;{{]*(<|>=)\s*{name}\b", code) for name in sizes)
    lines = [
        f"# The spec of {kernel}. `autotune schema` prints a JSON Schema for your editor.",
        f"source: {json.dumps(source.name)}",
        f"kernel: {kernel}",
        f"reference: {json.dumps(reference.name + ':reference')}",
        "sizes:  # TODO: the problem sizes to tune",
        f"  - {{{', '.join(f'{name}: {_EXTENTS[rank]}' for name in sizes)}}}",
        "params:  # TODO: each becomes -DNAME=value, and its first value is the default",
        *(_param_line(name, default, code) for name, default in macros.items()),
        "constraints:  # expressions that a config must satisfy, such as: - A * B <= 16",
        f"global: [{', '.join(items)}]  # TODO: work items per dimension, rounded up",
        f"local: [{', '.join(local)}]  # TODO: remove this if it is not the local size"
        if local
        else "# The local size is searched without being listed.",
        f"pad: {str(guarded).lower()}  # true only if the kernel checks its bounds",
        "args:  # TODO: check each role (in, out, inout) and shape",
        *(_arg_line(p, roles[p.name], code, sizes, group) for p in parameters),
    ]
    spec.write_text("\n".join(lines) + "\n", encoding="utf-8")
    reference.write_text(_reference(kernel, roles), encoding="utf-8")
    return spec, reference


def _size_names(parameters: list[Parameter], code: str, rank: int) -> list[str]:
    """The integer arguments that bound each dimension, x first; new names where there are too few."""
    scalars = {p.name: resolve(p.type, code) for p in parameters if not p.pointer}
    integers = [name for name, dtype in scalars.items() if dtype and "int" in dtype[0]]
    bounds: list[str | None] = []
    for axis in range(rank):
        index = re.search(rf"(\w+)\s*=[^;,]*get_global_id\s*\(\s*{axis}\s*\)", code)
        limits = re.findall(rf"\b{index[1]}\s*(?:<|>=)\s*(\w+)", code) if index else []
        bounds.append(next((name for name in limits if name in integers), None))
    spare = (name for name in integers if _EXTENT_NAME.fullmatch(name) and name not in bounds)
    made_up = ("n",) if rank == 1 else ("nx", "ny", "nz")
    return [bound or next(spare, made_up[axis]) for axis, bound in enumerate(bounds)]


def _reference(kernel: str, roles: dict[str, str]) -> str:
    taken = [name for name, role in roles.items() if role in ("in", "inout", "scalar")]
    if any(map(keyword.iskeyword, taken)):
        taken = [name for name in taken if not keyword.iskeyword(name)] + ["**others"]
    outputs = [name for name, role in roles.items() if role in ("out", "inout")]
    result = outputs[0] if len(outputs) == 1 else f"a dict of {', '.join(outputs)}"
    return (
        f"import numpy as np\n\n\ndef reference({', '.join(taken)}):\n"
        f'    """What {kernel} should compute. Return {result}."""\n'
        f'    raise NotImplementedError("fill in the reference: return {result}")\n'
    )
