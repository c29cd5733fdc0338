"""Entries as a C header. The spec's own rules are translated, so it chooses as `lookup` does."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path

from autotune.db.find import reach
from autotune.db.format import order_of
from autotune.db.specs import specs_for
from autotune.db.upkeep import Row
from autotune.errors import SpecError
from autotune.launch import ARRAYS
from autotune.opencl.device import Device
from autotune.spec.expr import Expr, spell_out
from autotune.spec.model import BATCH_MODIFIER, MAX_SIZE, Spec
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, Value, key_of

_MAX_ARGS = 128
_FORMS: dict[object, str] = {
    ast.Add: "({0} + {1})",
    ast.Sub: "({0} - {1})",
    ast.Mult: "({0} * {1})",
    ast.Div: "({0} / {1})",
    ast.FloorDiv: "floor({0} / {1})",
    ast.Mod: "autotune_mod({0}, {1})",
    ast.Pow: "pow({0}, {1})",
    ast.LShift: "({0} * exp2({1}))",
    ast.RShift: "floor({0} / exp2({1}))",
    ast.BitAnd: "autotune_bits({0}, '&', {1})",
    ast.BitOr: "autotune_bits({0}, '|', {1})",
    ast.BitXor: "autotune_bits({0}, '^', {1})",
    ast.USub: "(-{0})",
    ast.UAdd: "{0}",
    ast.Not: "(double)({0} == 0)",
    ast.And: "(double)(autotune_true({0}) && autotune_true({1}))",
    ast.Or: "(double)(autotune_true({0}) || autotune_true({1}))",
    ast.Eq: "(double)({0} == {1})",
    ast.NotEq: "autotune_differ({0}, {1})",
    ast.Lt: "(double)({0} < {1})",
    ast.LtE: "(double)({0} <= {1})",
    ast.Gt: "(double)({0} > {1})",
    ast.GtE: "(double)({0} >= {1})",
    "min": "autotune_min({0}, {1})",
    "max": "autotune_max({0}, {1})",
    "abs": "fabs({0})",
    "cdiv": "ceil({0} / {1})",
    "roundup": "(ceil({0} / {1}) * {1})",
    **{name: name + "({0})" for name in ("ceil", "floor", "log2", "sqrt")},
}


def literal(text: str) -> str:
    """A C string in which nothing is code. `?` is escaped for the sake of trigraphs."""
    escapes = {ord("\n"): "\\n", ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?"}
    return (
        '"'
        + "".join(escapes.get(b, chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in text.encode())
        + '"'
    )


class _Kernel:
    def __init__(self, spec: Spec, rows: Sequence[Row]) -> None:
        if len(spec.args) > _MAX_ARGS:
            raise SpecError(f"{spec.where}: args: a header can hold {_MAX_ARGS} at most")
        self.spec, self.planner = spec, Planner(spec, Device(batch_modifier=True))
        self.name = "autotune_" + re.sub(r"\W", "_", spec.name, flags=re.ASCII)
        self.sizes = sorted(spec.typed(spec.sizes[0]))
        self.words: dict[str, int] = {}
        self.places = {name: f"d->{name}" for name in Device().limits}
        self.places |= {f"_items{axis}": f"d->items[{axis}]" for axis in range(3)}
        self.places["_nonuniform"] = "(double)(*d->nonuniform != 0)" if spec.nonuniform else "0.0"
        self.places |= {name: f"size[{at}]" for at, name in enumerate(self.sizes)}
        self.places |= {name: f"config[{at}]" for at, name in enumerate(self.planner.names)}
        self.configs = {key_of(config): config for config in self.planner.defaults()}
        self.defaults = len(self.configs)
        self.devices: dict[str, int] = {}
        self.rows = list(self._rows(rows))

    def _rows(self, rows: Sequence[Row]) -> Iterator[list[str]]:
        numbers = {key: at for at, key in enumerate(self.configs)}
        for sheet, entry in sorted(rows, key=lambda row: order_of(row.entry.size)):
            size = self.spec.typed(entry.size)
            if entry.source != self.spec.version or sorted(size) != self.sizes:
                continue
            device = self.devices.setdefault(sheet.device.fingerprint + "\n", len(self.devices))
            for lent, stored in enumerate((entry.config, entry.lend)):
                if stored is not None and (config := self.planner.admit(stored)) is not None:
                    self.configs.setdefault(key_of(config), config)
                    number = numbers.setdefault(key_of(config), len(numbers))
                    yield [self.value(v) for v in (device, lent, number, *self._served(size))]

    def _served(self, size: Size) -> Iterator[Value]:
        """Each tuned value, and the largest other one that may borrow from it. No other type may."""
        for name in self.sizes:
            yield (value := size[name])
            yield (
                0
                if isinstance(value, str)
                else reach(value)
                if name in self.spec.compiled_sizes
                else MAX_SIZE
            )

    def value(self, value: Value) -> str:
        if isinstance(value, str):
            return f"AUTOTUNE_WORD({self.words.setdefault(value, len(self.words))})"
        return "NAN" if value is None else repr(float(value)).replace("inf", "INFINITY")

    def code(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int() | float() | str() as value):
                return self.value(value)
            case ast.Name(name):
                return self.places[name]
            case ast.BinOp(left, op, right):
                return _FORMS[type(op)].format(self.code(left), self.code(right))
            case ast.UnaryOp(op, operand):
                return _FORMS[type(op)].format(self.code(operand))
            case ast.BoolOp(op, values):
                return reduce(_FORMS[type(op)].format, map(self.code, values))
            case ast.IfExp(test, body, orelse):
                return (
                    f"(autotune_true({self.code(test)}) ? {self.code(body)} : {self.code(orelse)})"
                )
            case ast.Compare(left, [op], [right]) if type(op) in _FORMS:
                return _FORMS[type(op)].format(self.code(left), self.code(right))
            case ast.Compare():
                return self.code(spell_out(node))
            case ast.Call(ast.Name(name), args):
                parts = [self.code(arg) for arg in args]
                return (
                    reduce(_FORMS[name].format, parts)
                    if "{1}" in _FORMS[name]
                    else _FORMS[name].format(*parts)
                )
        raise AssertionError(f"Expr lets no {ast.dump(node)} through")

    def _attempt(self) -> Iterator[str]:
        """The body of the function that tests a config and fills in its launch."""
        spec, planner = self.spec, self.planner
        for _, rule in planner.rules:
            yield f"if (!autotune_true({self.code(rule.tree)})) return 0;"
        yield f"launch->kernel = {literal(spec.kernel)};"
        yield f"launch->source = {self.name}_source;"
        yield f"launch->dimensions = {len(spec.global_size)};"
        yield f"launch->batch_modifier = (int){self.places[BATCH_MODIFIER]};"
        yield "launch->options[0] = 0;"
        yield f"autotune_option(launch, {literal(' '.join(spec.options))});"
        for choice in itertools.product(*spec.types.values()) if spec.types else ():
            types = dict(zip(spec.types, choice, strict=True))
            test = " && ".join(
                f"{self.places[name]} == {self.value(v)}" for name, v in types.items()
            )
            yield (
                f"if ({test}) autotune_option(launch, "
                f"{literal(' '.join(planner.type_options(dict(types))))});"
            )
        yield f"autotune_option(launch, {self.name}_options[number]);"
        for name, define in spec.defines.items():
            yield (
                f"autotune_define(launch, {literal(name)}, {self.code(define.tree)}, "
                f"{self.name}_words);"
            )
        if spec.nonuniform and not any(option.startswith("-cl-std") for option in spec.options):
            yield "autotune_option(launch, d->nonuniform);"
        groups = [self.code(part.tree) for part in spec.local_size or ()] or [
            self.places[n] for n in spec.locals
        ]
        yield f"launch->has_local_size = {groups[0]} > 0;"
        for axis, (items, group) in enumerate(zip(spec.global_size, groups, strict=True)):
            count = f"ceil({self.code(items.tree)})"
            if spec.pad:
                count = (
                    f"({group} > 0 && {self.places['_nonuniform']} == 0 ? ceil({count} / "
                    f"{group}) * {group} : {count})"
                )
            yield f"launch->global_size[{axis}] = (size_t){count};"
            yield f"launch->local_size[{axis}] = launch->has_local_size ? (size_t){group} : 0;"
        for at, arg in enumerate(spec.args):
            if arg.role in (*ARRAYS, "local"):
                factors = [*arg.shape, Expr(planner.item_bytes(arg), spec.types, spec.where)]
                yield (
                    f"launch->arg_bytes[{at}] = "
                    f"(size_t)({' * '.join(f'ceil({self.code(f.tree)})' for f in factors)});"
                )
        yield "return 1;"

    def _entry_point(self) -> Iterator[str]:
        spec, name = self.spec, self.name
        inputs = [f"long long size_{n}" for n in spec.size_names] + [
            f"const char *size_{n}" for n in spec.types
        ]
        yield (
            f"static inline int {name}({', '.join(['cl_device_id device', *inputs])}, "
            f"autotune_launch *launch) {{"
        )
        yield f"    double size[{len(self.sizes) + 1}] = {{0}};"
        for at, key in enumerate(self.sizes):
            if choices := spec.types.get(key):
                tests = [
                    f"!size_{key} ? {self.value(choices[0])}",
                    *(f"!strcmp(size_{key}, {literal(c)}) ? {self.value(c)}" for c in choices),
                ]
                yield f"    if ((size[{at}] = {' : '.join(tests)} : -1) < 0) return -1;"
            else:
                yield f"    if ((size[{at}] = (double)size_{key}) < 0) return -1;"
        yield "    memset(launch, 0, sizeof *launch);"
        yield (
            f"    return autotune_choose(device, size, {len(self.sizes)}, {name}_devices, "
            f"{name}_rows, {len(self.rows)}, {self.defaults}, {name}_try, launch);"
        )
        yield "}"

    def text(self) -> str:
        name, planner = self.name, self.planner

        def table(declaration: str, lines: Sequence[str], last: str) -> str:
            return (
                f"static const {declaration} = {{\n"
                + "".join(f"    {line},\n" for line in (*lines, last))
                + "};"
            )

        def numbers(config: Config) -> str:
            return "{" + ", ".join(self.value(config[key]) for key in planner.names) + "}"

        configs = list(self.configs.values())
        tables = [
            table(
                f"double {name}_configs[][{len(planner.names)}]",
                [numbers(c) for c in configs],
                "{0}",
            ),
            table(
                f"char *const {name}_options[]",
                [literal(" ".join(planner.param_options(c))) for c in configs],
                "0",
            ),
            table(
                f"char *const {name}_devices[]", [literal(device) for device in self.devices], "0"
            ),
            table(f"double {name}_rows[]", [", ".join(row) for row in self.rows], "0"),
        ]
        functions = [
            (
                f"static inline int {name}_try(const autotune_device *d, const double *size, "
                f"int number, autotune_launch *launch) {{"
            ),
            f"    const double *config = {name}_configs[number];",
            f"    (void)size, (void){name}_words;",
            *(f"    {line}" for line in self._attempt()),
            "}",
            *self._entry_point(),
        ]
        source = "\n    ".join(map(literal, self.spec.source.splitlines(keepends=True)))
        return "\n".join(
            [
                f"\n#ifndef {name.upper()}_H\n#define {name.upper()}_H",
                f"static const char {name}_source[] =\n    {source};",
                table(f"char *const {name}_words[]", [literal(word) for word in self.words], "0"),
                *tables,
                *functions,
                "#endif\n",
            ]
        )


def as_header(root: Path, named: Sequence[str], rows: Sequence[Row]) -> str:
    """For the named specs, or else for every kernel in `rows`."""
    kernels = sorted({row.sheet.kernel for row in rows})
    specs = specs_for(root, kernels, named, neighbours=True, bundled=True)
    if not named and (unclear := [kernel for kernel in kernels if len(specs.get(kernel, ())) != 1]):
        raise SpecError(
            f"a header needs each kernel's spec, and that of {unclear[0]} is not known; "
            "name the SPECs"
        )
    parts = (
        _Kernel(found[0], [r for r in rows if r.sheet.kernel == name]).text()
        for name, found in specs.items()
    )
    return (Path(__file__).parent / "prelude.h").read_text() + "".join(parts)
