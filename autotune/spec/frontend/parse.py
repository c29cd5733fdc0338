"""Reading a source with libclang, in this process."""

import json
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from clang import cindex
from clang.cindex import CursorKind, StorageClass, TranslationUnit

from autotune.spec.frontend import library
from autotune.spec.frontend.facts import (
    IMAGE,
    NO_CLANG,
    POINTER,
    Facts,
    Kernel,
    NoClangError,
    Question,
)
from autotune.spec.frontend.layouts import named_type, parameter_of
from autotune.spec.frontend.prelude import prelude
from autotune.spec.frontend.reach import Reach
from autotune.spec.frontend.usage import Usage
from autotune.spec.source import blanked, words_in

_MAIN, _PRELUDE, _ASKED = "source", "/autotune-prelude.h", "autotune_type_"
_FLAGS = (
    "-x cl -target spir64 -cl-no-stdinc -nostdinc -Xclang -fdeclare-opencl-builtins -I. "
    "-ferror-limit=0 -fno-spell-checking -Wno-everything -fbracket-depth=1024 "
    f"-U__SPIR__ -U__SPIR64__ -U__SPIR -U__SPIR64 -include {_PRELUDE}"
)
_KEEP_GOING = 0x200
_UNDECLARED = re.compile(r"(use of undeclared identifier|unknown type name) '(\w+)'")
_GROUP = re.compile(
    r"(__)?local|get_(local_\w+|enqueued_\w+|group_id|num_groups)|\w*barrier|\w*sub_?group\w*|"
    r"(async_)?work_group_\w+|wait_group_events|reqd_work_group_size|(__)?asm(__)?|enqueue_kernel|"
    r"__builtin_(?!astype|inf|huge_val|expect|nan)\w+|extern|_Z\d+\w+"
)
_ORDER = re.compile(
    r"printf|_Atomic|(__\w*)?atomic_\w+|__sync_\w+|"
    r"atom_(add|sub|inc|dec|min|max|and|or|xor|xchg|cmpxchg)"
)
OF_THE_DEVICE = re.compile(r"__\w+|cl(es)?_\w+|FP_FAST_\w+|(?i:pocl)\w*|CL_VERSION\w+")
_AXIS = re.compile(r"\bget_(?:global|local|group|num|enqueued_local)_(?:id|size|groups|offset)\(")


@cache
def _index() -> Any:
    try:
        return cindex.Index.create()
    except cindex.LibclangError:
        raise NoClangError(
            "reading OpenCL C needs libclang, whose library cannot be loaded here; install libclang "
            "18 or newer, and set LIBCLANG_LIBRARY_PATH to the folder of libclang.so. A YAML spec "
            "without structs needs none"
        ) from None


def _clang_options(options: str) -> list[str]:
    """Those that change what is parsed. Clang does not know the vendors' others."""
    try:
        words = iter(shlex.split(options))
    except ValueError:
        words = iter(options.split())
    kept = []
    for word in words:
        if word in ("-D", "-U", "-I"):
            word += next(words, "")
        if word in ("-include", "-isystem", "-iquote", "-idirafter"):
            kept += [word, next(words, "")]
        elif re.match(r"-[DUI].|(?i:-cl-std=CL(1\.[012]|[23]\.0))$|-cl-fast-relaxed-math$", word):
            kept.append(word)
    return kept


class _Unit:
    """One parse, and its errors."""

    def __init__(
        self, question: Question, options: Sequence[str], functions: Sequence[str]
    ) -> None:
        asked = (f"\ntypedef {name} {_ASKED}{at};" for at, name in enumerate(question.types))
        own = question.source.encode(errors="replace") + b"\n"
        self.texts = {_MAIN: own + "".join(asked).encode()}
        start = prelude(question.extensions, question.version)
        start += "".join(f"int {name}(...) __attribute__((overloadable));\n" for name in functions)
        mode = _KEEP_GOING | TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD
        mode |= TranslationUnit.PARSE_SKIP_FUNCTION_BODIES * (question.bodies == ())
        files = [(_MAIN, self.texts[_MAIN]), (_PRELUDE, start)]
        self.unit = _index().parse(_MAIN, [*_FLAGS.split(), *options], files, mode)
        self.errors: list[str] = []
        self.undefined = dict.fromkeys(functions, "function")
        for problem in self.unit.diagnostics:
            file, offset = (place := problem.location).file and place.file.name, place.offset
            if problem.severity < problem.Error or (file == _MAIN and offset >= len(own)):
                continue
            self.errors.append(f"{library.presumed(place)}: {(said := library.message(problem))}")
            if found := _UNDECLARED.match(said):
                self.undefined.setdefault(found[2], "type" if "type" in found[1] else "value")

    def text(self, file: str) -> str:
        """With a character for each byte, as clang counts."""
        if file not in self.texts:
            self.texts[file] = Path(file).read_bytes()
        return self.texts[file].decode("latin-1")

    def files(self) -> list[str]:
        included = (found.include.name for found in self.unit.get_includes())
        return [file for file in dict.fromkeys([_MAIN, *included]) if file != _PRELUDE]

    def unknown_functions(self) -> list[str]:
        code = "\n".join(blanked(self.text(file)) for file in self.files() if self.undefined)
        called = set(re.findall(r"\b(\w+)\s*\(", code)) - set(re.findall(r"define\s+(\w+)", code))
        vendors = re.compile(r"(intel|amd|arm|qcom|sub_group|work_group|dot_acc)_")
        return [
            name
            for name, use in self.undefined.items()
            if use == "value" and (name in called or vendors.match(name)) and not name.isupper()
        ]


def _best_unit(question: Question) -> _Unit:
    """Without `-cl-std`, many compilers take more than OpenCL C 1.2, and each has its own functions."""
    options = _clang_options(question.options)
    stated = any(option.startswith("-cl-std") for option in options)
    unit = _Unit(question, options := ["-cl-std=CL1.2"] * (not stated) + options, ())
    if unit.errors and not stated:
        newer = _Unit(question, others := ["-cl-std=CL2.0", *options[1:]], ())
        if len(newer.errors) < len(unit.errors):
            unit, options = newer, others
    functions = unit.unknown_functions()
    return _Unit(question, options, functions) if functions else unit


def parse(question: Question) -> Facts:
    """Raises `NoClangError` where libclang cannot be loaded."""
    unit = _best_unit(question)
    functions: defaultdict[str, list[Any]] = defaultdict(list)
    declared: defaultdict[str, list[tuple[tuple[int, int], list[str]]]] = defaultdict(list)
    types, defined, files = {}, {}, {file: blanked(unit.text(file)) for file in unit.files()}
    foreign: set[str] = set()
    for cursor in unit.unit.cursor.get_children():
        if cursor._kind_id == CursorKind.MACRO_INSTANTIATION.value:
            continue
        file = (start := cursor.extent.start).file and start.file.name
        if file not in files:
            continue
        name, span = cursor.spelling, (start.offset, cursor.extent.end.offset)
        if cursor.kind == CursorKind.MACRO_DEFINITION:
            if not (body := files[file][span[0] + len(name) : span[1]]).startswith("("):
                defined[name] = " ".join(body.replace("\\\n", " ").split())
        elif cursor.kind.is_declaration():
            names = [name]
            if question.bodies != () and _is_foreign(cursor):
                foreign.add(name)
            if cursor.kind == CursorKind.ENUM_DECL:
                names += [member.spelling for member in cursor.get_children()]
            if cursor.kind == CursorKind.FUNCTION_DECL:
                if cursor.is_definition() or question.bodies == ():
                    functions[name].append(cursor)
            elif not library.is_invalid(cursor) and (named := named_type(cursor)):
                types[named[0]] = named[1]
            declared[file].append((span, names))

    reach, skipped = Reach(), library.skipped(unit.unit)
    for file, code in files.items():
        reach.add(code, declared[file], [place[1:] for place in skipped if place[0] == file])
    given = dict(re.findall(r"(?m)^-D(\w+)(.*)", "\n".join(_clang_options(question.options))))
    for name, body in given.items():
        reach.define(name, body)
    for at, name in enumerate(question.types):
        tagged = (types.get(f"{tag} {name}") for tag in ("struct", "union", "enum"))
        if layout := types.pop(f"{_ASKED}{at}", None) or next(filter(None, tagged), None):
            types[name] = layout
    facts = Facts(
        {},
        types,
        {name: reach.of(name.split()[-1], given) for name in question.types},
        tuple(files)[1:],
        tuple(unit.errors),
        unit.undefined,
        frozenset(reach.tested),
        defined,
        any(map(OF_THE_DEVICE.fullmatch, reach.tested - defined.keys())),
    )
    texts = {name: "\n".join(map(library.printed, some)) for name, some in functions.items()}
    usage = Usage(dict(functions))
    if any("redefine_extname" in code for code in (*files.values(), question.options)):
        foreign.update(functions)  # any name may then stand for any symbol
    for name, (*_, cursor) in functions.items():
        if re.search(r"\b(__)?kernel\b", texts[name].partition("{")[0]):
            start = cursor.extent.start
            head = files[start.file.name][start.offset : cursor.extent.end.offset].partition("{")[0]
            kernel = _declared(cursor, texts[name], reach.of(name, given), head)
            if question.bodies is None or name in question.bodies:
                reached = _with_callees(name, texts)
                kernel = _studied(
                    kernel, cursor, "\n".join(map(texts.__getitem__, reached)), facts, usage
                )
                if not kernel.sees_group and (
                    foreign & _names_in(kernel.code) or any(map(usage.declares_a_function, reached))
                ):
                    kernel = kernel._replace(sees_group=True, shows_order=True)
            facts.kernels[name] = kernel
    return facts


def _is_foreign(cursor: Any) -> bool:
    """Whether the driver's linker decides what it is, which may be `get_local_id` by another name."""
    if cursor.kind == CursorKind.VAR_DECL:
        return cursor.storage_class == StorageClass.EXTERN and cursor.get_definition() is None
    return cursor.kind == CursorKind.FUNCTION_DECL and (
        cursor.get_definition() is None
        or any(child.kind == CursorKind.ASM_LABEL_ATTR for child in cursor.get_children())
    )


def _declared(cursor: Any, text: str, macros: frozenset[str], head: str) -> Kernel:
    found = [child for child in cursor.get_children() if child.kind == CursorKind.PARM_DECL]
    parameters = (parameter_of(p, at) for at, p in enumerate(found))
    size = re.search(r"reqd_work_group_size\((\d+), (\d+), (\d+)\)", text)
    required = tuple(map(int, size.groups())) if size else None
    return Kernel(cursor.spelling, tuple(parameters), required, macros, head)


def _names_in(code: str) -> set[str]:
    """Clang takes `$` and most of Unicode in a name, even at its start."""
    return set(re.findall(r"[\w$\x80-\U0010ffff]+", code))


def _with_callees(name: str, texts: Mapping[str, str]) -> list[str]:
    reached = [name]
    for caller in reached:
        reached += sorted((_names_in(texts[caller]) & texts.keys()) - {*reached})
    return reached


def _studied(kernel: Kernel, cursor: Any, code: str, facts: Facts, usage: Usage) -> Kernel:
    words, parameters = words_in(code), kernel.parameters
    if any(map(OF_THE_DEVICE.fullmatch, kernel.macros & facts.tested - facts.defined.keys())):
        words |= kernel.macros  # the device's compiler may take other branches
    unsure = bool(facts.errors or words & facts.undefined.keys())
    axes = [
        re.match(r"([012])[UL]*\)", code[at.end() : at.end() + 5]) for at in _AXIS.finditer(code)
    ]
    if not facts.errors:  # clang drops the statements that it cannot read
        with suppress(RecursionError):
            uses = usage.of(cursor, [p.name * (p.kind in (POINTER, IMAGE)) for p in parameters])
            parameters = tuple(
                p._replace(reads="r" in uses[p.name], writes="w" in uses[p.name])
                if p.name in uses
                else p
                for p in parameters
            )
    return kernel._replace(
        parameters=parameters,
        rank=max((int(axis[1]) + 1 if axis else 3 for axis in axes), default=1),
        sees_group=unsure or any(map(_GROUP.fullmatch, words)),
        code=code,
        shows_order=unsure or any(map(_ORDER.fullmatch, words)),
    )


def serve() -> None:
    """The child of `ask`."""
    questions = (Question(*fields) for fields in json.loads(sys.stdin.buffer.read()))
    try:
        answers = [
            parse(q._replace(bodies=None if q.bodies is None else (*q.bodies,))) for q in questions
        ]
    except NoClangError as problem:
        print(problem, file=sys.stderr)
        sys.exit(NO_CLANG)
    json.dump(answers, sys.stdout, default=sorted)
