"""Entries as a C header. The spec's own rules are translated, so it chooses as `lookup` does."""

from __future__ import annotations

import ast
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from pathlib import Path

import numpy as np

from autotune.db import find, specs
from autotune.db.format import Coverage, Entry, Sheet, order_of
from autotune.db.upkeep import outdated, selected
from autotune.errors import SpecError
from autotune.model.device import Device
from autotune.model.plan import ARRAYS, BATCH_SIZE
from autotune.model.trial import Config, Size, Value, key_of, show
from autotune.spec.expr import Expr, spell_out
from autotune.spec.model import BATCH_MODIFIER, MAX_SIZE, Arg, Spec
from autotune.spec.planner import BATCHING, Planner, spelled

_PRELUDE = Path(__file__).with_name("prelude.h")
_MAX_ARGS = 128
_ROOMY = Device(
    max_work_group_size=1 << 30, max_work_item_sizes=(1 << 30,) * 3, local_mem_size=1 << 40
)
_BATCH_FIELDS = {BATCH_SIZE: "batch_size", BATCH_MODIFIER: "batch_modifier"}
_SPELLINGS = Device(), Device(platform_name="rusticl")
"""A device for each way to quote an option, by the value of `is_rusticl`."""
_FORMS: dict[object, str] = {
    ast.Add: "({0} + {1})",
    ast.Sub: "({0} - {1})",
    ast.Mult: "({0} * {1})",
    ast.Div: "({0} / {1})",
    ast.FloorDiv: "autotuner_floor_divide({0}, {1})",
    ast.Mod: "autotuner_mod({0}, {1})",
    ast.Pow: "pow({0}, {1})",
    ast.LShift: "({0} * exp2({1}))",
    ast.RShift: "floor({0} / exp2({1}))",
    ast.BitAnd: "autotuner_bits({0}, '&', {1})",
    ast.BitOr: "autotuner_bits({0}, '|', {1})",
    ast.BitXor: "autotuner_bits({0}, '^', {1})",
    ast.USub: "(-{0})",
    ast.UAdd: "{0}",
    ast.Invert: "(-1.0 - {0})",
    ast.And: "autotuner_and({0}, {1})",
    ast.Or: "autotuner_or({0}, {1})",
    ast.Eq: "(double)({0} == {1})",
    ast.NotEq: "autotuner_differ({0}, {1})",
    ast.Lt: "(double)({0} < {1})",
    ast.LtE: "(double)({0} <= {1})",
    ast.Gt: "(double)({0} > {1})",
    ast.GtE: "(double)({0} >= {1})",
    "min": "autotuner_min({0}, {1})",
    "max": "autotuner_max({0}, {1})",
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


def _spellings(options: Sequence[str]) -> list[str]:
    return [literal(" ".join(spelled(o, device) for o in options)) for device in _SPELLINGS]


def _option(options: Sequence[str]) -> str:
    plain, rusticl = _spellings(options)
    text = plain if plain == rusticl else f"d->is_rusticl ? {rusticl} : {plain}"
    return f"autotuner_option(launch, {text})"


def _words(spec: Spec) -> list[str]:
    """Every word that an expression can meet, sorted, so that their numbers compare as they do."""
    parts = [*spec.constraints, *spec.global_size, *(spec.local_size or ()), *spec.defines.values()]
    parts += [part for arg in spec.args for part in (*arg.shape, *arg.value)]
    nodes = (node for part in parts for node in ast.walk(part.tree))
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    values = itertools.chain([""], constants, *spec.params.values(), *spec.types.values())
    return sorted({value for value in values if isinstance(value, str)})


class _Kernel:
    def __init__(self, spec: Spec, sheets: Sequence[Sheet], device: str | None) -> None:
        if len(spec.args) > _MAX_ARGS:
            raise SpecError(f"{spec.where}: args: a header can hold {_MAX_ARGS} at most")
        self._planner_for = cache(
            lambda size, modifier: Planner(
                spec, _ROOMY._replace(batch_size=size, batch_modifier=modifier)
            )
        )
        self.spec, self.planner = spec, self._planner_for(True, True)
        stem = re.sub(r"\W", "_", spec.name, flags=re.ASCII)
        self.name, self.private = f"autotune_{stem}", f"autotuned_{stem}"
        self.sizes = sorted(spec.typed(spec.sizes[0]))
        self.columns = list(dict.fromkeys([*self.planner.names, *BATCHING]))
        self.words = {word: at for at, word in enumerate(_words(spec))}
        self.places = {name: f"d->{name}" for name in Device().limits}
        self.places |= {f"_items{axis}": f"d->items[{axis}]" for axis in range(3)}
        field = self.planner.nonuniform_field
        self.places["_nonuniform"] = f"(double)(*d->{field} != 0)" if field else "0.0"
        self.places |= {name: f"size[{at}]" for at, name in enumerate(self.sizes)}
        self.places |= {name: f"config[{at}]" for at, name in enumerate(self.columns)}
        self.places |= {n: f"(d->{f} ? {self.places[n]} : 0.0)" for n, f in _BATCH_FIELDS.items()}
        self.configs = {key_of(config): config for config in self.planner.defaults()}
        self.cleared = find.cleared(spec, sheets)
        self.devices: dict[str, int] = {}
        self.rows = [[self.value(v) for v in row] for row in self._rows(sheets, device)]

    def _rows(self, sheets: Sequence[Sheet], device: str | None) -> Iterator[Sequence[Value]]:
        """As the prelude describes them."""
        by_device: dict[str, list[Sheet]] = {}
        for sheet in selected(sheets, (), device):
            by_device.setdefault(sheet.device.fingerprint + "\n", []).append(sheet)
        defaults = list(self.configs.values())
        for identity, own in by_device.items():
            number = self.devices.setdefault(identity, len(self.devices))
            records = find.Records(self.planner, own)
            for entry in sorted(records.entries, key=lambda entry: order_of(entry.size)):
                yield from ([number, *row] for row in self._offers(own[0], entry))
        blank = [0] * (3 * len(self.sizes) + len(self.spec.arrays))
        for identity, own in [*by_device.items(), ("", [])]:
            planner = Planner(self.spec, own[0].device if own else Device())
            yield from (
                [self.devices.get(identity, -1), 2, at, *blank]
                for at, config in enumerate(defaults)
                if not find.is_doubted(planner, sheets, config)
            )

    def _offers(self, sheet: Sheet, entry: Entry) -> Iterator[list[Value]]:
        size, spec = self.spec.typed(entry.size), self.spec
        if sorted(size) != self.sizes:
            return
        if why := outdated(entry, [spec]):
            find.warn_once(
                f"{spec.name} {show(entry.size)}: is left out, as it {why}; "
                f"run: autotune db verify {spec.where}"
            )
            return
        records = find.Records(self._planner_of(entry.config), [sheet])
        for lent, stored in enumerate((entry.config, entry.lend)):
            if stored is None or (config := self._admit(stored)) is None:
                continue
            probed = records.probed(entry, config) if lent else Coverage()
            if probed.totals if lent else not records.fails(config, entry.size, entry.date):
                self.configs.setdefault(key_of(config), config)
                yield [lent, list(self.configs).index(key_of(config)), *self._served(size, probed)]

    def _planner_of(self, stored: Config) -> Planner:
        """A sheet does not say what its device takes, but its configs show it."""
        return self._planner_for(BATCH_SIZE in stored, BATCH_MODIFIER in stored)

    def _admit(self, stored: Config) -> Config | None:
        return self._planner_of(stored).admit(stored)

    def _served(self, size: Size, probed: Coverage) -> Iterator[Value]:
        """Each tuned value, with the least and the greatest that may borrow; then the totals."""
        for name in self.sizes:
            yield size[name]
            yield from probed.reach.get(name, (size[name], size[name]))
        yield from (
            probed.totals
            if len(probed.totals) == len(self.spec.arrays)
            else [0] * len(self.spec.arrays)
        )

    def value(self, value: Value) -> str:
        if isinstance(value, str):
            # A literal, as a compiler may round one sum in two ways, and words must compare equal.
            return f"{1e300 + 1e290 * self.words.setdefault(value, len(self.words)):.10e}"
        return "NAN" if value is None else repr(float(value)).replace("inf", "INFINITY")

    def code(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int() | float() | str() as value):
                return self.value(value)
            case ast.Name(name):
                return self.places[name]
            case ast.BinOp(left, op, right):
                return _FORMS[type(op)].format(self.code(left), self.code(right))
            case ast.UnaryOp(op, operand) if type(op) in _FORMS:
                return _FORMS[type(op)].format(self.code(operand))
            case ast.BoolOp(op, values):
                return reduce(_FORMS[type(op)].format, map(self.code, values))
            case ast.IfExp(test, body, orelse):
                return (
                    f"(autotuner_true({self.code(test)}) ? {self.code(body)} : {self.code(orelse)})"
                )
            case ast.Compare(left, [op], [right]) if type(op) in _FORMS:
                return _FORMS[type(op)].format(self.code(left), self.code(right))
            case ast.Compare() | ast.UnaryOp():
                return self.code(spell_out(node))
            case ast.Call(ast.Name(name), args):
                parts = [self.code(arg) for arg in args]
                return (
                    reduce(_FORMS[name].format, parts)
                    if "{1}" in _FORMS[name]
                    else _FORMS[name].format(*parts)
                )
        raise AssertionError(f"Expr lets no {ast.dump(node)} through")

    def _is(self, types: Size) -> str:
        return " && ".join(f"{self.places[name]} == {self.value(v)}" for name, v in types.items())

    def _typings(self, names: Iterable[str]) -> Iterator[tuple[Size, str]]:
        """Each choice of these type variables, and the start of a C test that only it must pass."""
        choices = {name: self.spec.types[name] for name in names if name in self.spec.types}
        for choice in itertools.product(*choices.values()):
            types: Size = dict(zip(choices, choice, strict=True))
            yield types, f"!({self._is(types)}) || " if types else ""

    def _options(self) -> Iterator[str]:
        """Calls that add the options in the order of `Planner.options`, and fail if it is full."""
        spec, planner = self.spec, self.planner
        yield _option(spec.options)
        for types, unless in self._typings(spec.types):
            yield unless + _option(planner.type_options(types))
        yield f"autotuner_option(launch, {self.private}_options[number][d->is_rusticl])"
        for name, define in spec.defines.items():
            value = self.code(define.tree)
            yield f"autotuner_define(d, launch, {literal(name)}, {value}, {self.private}_words)"
        if field := planner.nonuniform_field:
            unless = f'!strncmp(d->{field}, "-cl-std", 7) || ' * planner.sets_standard
            yield f"{unless}autotuner_option(launch, d->{field})"

    def _scalar_fits(self, arg: Arg) -> Iterator[str]:
        for (types, unless), part in itertools.product(self._typings([arg.dtype]), arg.value):
            dtype, value = arg.type_at(types)[0], self.code(part.tree)
            if dtype.startswith("float"):
                yield f"{unless}!autotuner_is_word({value})"
                continue
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
            if not (part.text.isdigit() and int(part.text) <= most):  # a double may round it up
                yield f"{unless}autotuner_whole({value}, {float(least)}, {float(most + 1)})"

    def _products(self, groups: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        """Each size_t of a launch, and its factors."""
        spec = self.spec
        for axis, (items, group) in enumerate(zip(spec.global_size, groups, strict=True)):
            count = f"ceil({self.code(items.tree)})"
            padded = f"{group} > 0 && {self.places['_nonuniform']} == 0"
            step = f"({padded} ? {group} : 1.0)" if spec.pad else "1.0"
            yield f"global_size[{axis}]", [f"ceil({count} / {step})", step]
        for at, arg in enumerate(spec.args):
            if arg.role in (*ARRAYS, "local"):
                item = Expr(self.planner.item_bytes(arg), spec.types, spec.where)
                yield f"arg_bytes[{at}]", [f"ceil({self.code(f.tree)})" for f in (*arg.shape, item)]

    def _attempt(self) -> Iterator[str]:
        """The body of the function that tests a config and fills in its launch."""
        spec = self.spec
        for _, rule in self.planner.rules:
            yield f"if (!autotuner_true({self.code(rule.tree)})) return 0;"
        yield f"launch->kernel = {literal(spec.kernel)};"
        yield f"launch->source = {self.private}_source;"
        yield f"launch->dimensions = {len(spec.global_size)};"
        yield f"launch->batch_modifier = (int){self.places[BATCH_MODIFIER]};"
        yield f"launch->batch_size = (cl_uint){self.places[BATCH_SIZE]};"
        groups = [self.code(part.tree) for part in spec.local_size or ()] or [
            self.places[n] for n in spec.locals
        ]
        yield f"launch->has_local_size = {groups[0]} > 0;"
        for axis, group in enumerate(groups):
            yield f"launch->local_size[{axis}] = launch->has_local_size ? (size_t){group} : 0;"
        musts = [*self._options(), *(test for arg in spec.args for test in self._scalar_fits(arg))]
        for field, factors in self._products(groups):
            yield f"launch->{field} = 1;"
            musts += [f"autotuner_multiply(&launch->{field}, {factor})" for factor in factors]
        yield from (f"if (!({must})) return -1;" for must in musts)
        arrays = [(at, arg) for at, arg in enumerate(spec.args) if arg.role in ARRAYS]
        for total, (at, arg) in enumerate(arrays):
            yield f"if (totals && (double)launch->arg_bytes[{at}] > totals[{total}]) return 0;"
            yield from [f"launch->arg_cleared[{at}] = 1;"] * (arg.name in self.cleared)
        yield "return 1;"

    def _entry_point(self) -> Iterator[str]:
        spec, name = self.spec, self.private
        inputs = [f"long long size_{n}" for n in spec.size_names] + [
            f"const char *size_{n}" for n in spec.types
        ]
        yield (
            f"static inline int {self.name}({', '.join(['cl_device_id device', *inputs])}, "
            f"autotune_launch *launch) {{"
        )
        mend = (
            f"no config is known to be right at this size; run: autotune run {spec.name} --size ..."
        )
        yield f"    double size[{len(self.sizes) + 1}] = {{0}};"
        yield "    memset(launch, 0, sizeof *launch);"
        yield '    launch->error = "a size or a type is not one that the kernel takes";'
        for at, key in enumerate(self.sizes):
            if choices := spec.types.get(key):
                tests = [
                    f"!size_{key} ? {self.value(choices[0])}",
                    *(f"!strcmp(size_{key}, {literal(c)}) ? {self.value(c)}" for c in choices),
                ]
                yield f"    if ((size[{at}] = {' : '.join(tests)} : -1) < 0) return -1;"
            else:
                yield f"    if (size_{key} < 0 || size_{key} > {MAX_SIZE}LL) return -1;"
                yield f"    size[{at}] = (double)size_{key};"
        yield f"    launch->error = {literal(mend)};"
        yield (
            f"    return autotuner_choose(device, size, {len(self.sizes)}, {len(spec.arrays)}, {name}_devices, "
            f"{name}_rows, {len(self.rows)}, {name}_try, launch);"
        )
        yield "}"

    def text(self) -> str:
        name, planner = self.private, self.planner

        def table(declaration: str, lines: Sequence[str], last: str) -> str:
            return (
                f"static const {declaration} = {{\n"
                + "".join(f"    {line},\n" for line in (*lines, last))
                + "};"
            )

        def numbers(config: Config) -> str:
            return "{" + ", ".join(self.value(config.get(key, 0)) for key in self.columns) + "}"

        configs = list(self.configs.values())
        tables = [
            table(
                f"double {name}_configs[][{len(self.columns)}]",
                [numbers(c) for c in configs],
                "{0}",
            ),
            table(
                f"char *const {name}_options[][{len(_SPELLINGS)}]",
                ["{" + ", ".join(_spellings(planner.param_options(c))) + "}" for c in configs],
                "{0}",
            ),
            table(
                f"char *const {name}_devices[]", [literal(device) for device in self.devices], "0"
            ),
            table(f"double {name}_rows[]", [", ".join(row) for row in self.rows], "0"),
        ]
        functions = [
            (
                f"static inline int {name}_try(const autotuner_device *d, const double *size, "
                f"int number, const double *totals, autotune_launch *launch) {{"
            ),
            f"    const double *config = {name}_configs[number];",
            f"    (void)size, (void){name}_words;",
            *(f"    {line}" for line in self._attempt()),
            "}",
            *self._entry_point(),
        ]
        source = "\n    ".join(map(literal, self.spec.source.splitlines(keepends=True)))
        body = "\n".join(
            [
                f"static const char {name}_source[] =\n    {source};",
                table(f"char *const {name}_words[]", [literal(word) for word in self.words], "0"),
                *tables,
                *functions,
            ]
        )
        # Guarded by content, so that another header's kernel of this name is an error, not skipped.
        guard = f"AUTOTUNE_{hashlib.sha256(body.encode()).hexdigest()[:16].upper()}_H"
        return f"\n#ifndef {guard}\n#define {guard}\n{body}\n#endif\n"


def as_header(root: Path, named: Sequence[str], sheets: Sequence[Sheet], device: str | None) -> str:
    """For the named specs, or else for every kernel that has a sheet for `device`."""
    found = specs.known(root, sorted({s.kernel for s in selected(sheets, (), device)}), named)
    if not named:
        specs.add_neighbours(root, found)
        specs.add_bundled(found)
    if unclear := [
        kernel for kernel, group in found.items() if len(group.specs) != 1 and not named
    ]:
        raise SpecError(
            f"a header needs each kernel's spec, and that of {unclear[0]} is not known; "
            "name the SPECs"
        )
    parts = {"autotune_launch": ("the header's own type", _PRELUDE.read_text())}
    for spec in (spec for group in found.values() for spec in group.specs):
        kernel = _Kernel(spec, [sheet for sheet in sheets if sheet.kernel == spec.name], device)
        owner, first = parts.setdefault(kernel.name, (spec.where, text := kernel.text()))
        if first != text:
            raise SpecError(
                f"{spec.where}: its C name {kernel.name} is taken by {owner}; rename the file so "
                "that it differs in an ASCII letter or digit, and tune it under that name"
            )
    return "".join(text for _, text in parts.values())
