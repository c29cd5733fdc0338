"""A C header: the recipe and the offers that `lookup` evaluates, printed. Nothing is decided here."""

from __future__ import annotations

import ast
import hashlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from autotune import paths
from autotune.db import find, specs
from autotune.db.format import Sheet
from autotune.errors import SpecError
from autotune.export.c import Printer, literal
from autotune.model.device import Device
from autotune.model.plan import BATCH_SIZE
from autotune.model.trial import Config, show
from autotune.runtime.offers import Offer, Offers, Trust
from autotune.spec.model import BATCH_MODIFIER, MAX_SIZE, Spec
from autotune.spec.planner import BATCHING, Planner, spelled

_PRELUDE = Path(__file__).with_name("prelude.h")
_MAX_ARGS = 128
_BATCH_FIELDS = {BATCH_SIZE: "batch_size", BATCH_MODIFIER: "batch_modifier"}
_SPELLINGS = Device(), Device(platform_name="rusticl")
"""A device for each way to quote an option, by the value of `is_rusticl`."""


def _spellings(options: Sequence[str]) -> list[str]:
    return [literal(" ".join(spelled(o, device) for o in options)) for device in _SPELLINGS]


def _table(declaration: str, items: Iterable[str]) -> str:
    return f"{declaration} = {{\n" + "".join(f"    {item},\n" for item in items) + "};"


def _words(spec: Spec) -> Iterator[str]:
    parts = [*spec.constraints, *spec.global_size, *(spec.local_size or ()), *spec.defines.values()]
    parts += [part for arg in spec.args for part in (*arg.shape, *arg.value)]
    constants = [n.value for p in parts for n in ast.walk(p.tree) if isinstance(n, ast.Constant)]
    for values in constants, *spec.params.values(), *spec.types.values():
        yield from (value for value in values if isinstance(value, str))


class _Kernel:
    def __init__(self, spec: Spec, roots: Sequence[Path], devices: Sequence[Device]) -> None:
        if len(spec.args) > _MAX_ARGS:
            raise SpecError(f"{spec.where}: args: a header can hold {_MAX_ARGS} at most")
        self.spec, self.devices, self.c = spec, devices, Printer(_words(spec))
        self.planner = Planner(spec, Device(batch_size=True, batch_modifier=True))
        stem = re.sub(r"\W", "_", spec.name, flags=re.ASCII)
        self.name, self.private = f"autotune_{stem}", f"autotuned_{stem}"
        bundled = spec.path == paths.bundled_specs().get(spec.name)
        self.file = shlex.quote(spec.path.name if spec.path and not bundled else spec.name)
        self.sizes = [*spec.size_names, *spec.types]
        self.columns = list(dict.fromkeys([*self.planner.names, *BATCHING]))
        self.offers = [
            (number, offer)
            for number, device in enumerate([Device(), *devices])
            for offer in self._offers(roots, device)
        ]
        """Each after its device's number, which is 0 for one that has no entries."""

    def _offers(self, roots: Sequence[Path], device: Device) -> Iterator[Offer]:
        entries = find.own_records(Planner(self.spec, device), roots).entries
        offers = Offers(find.planner_for(self.spec, device, entries), roots)
        stored = [*offers.exact(offers.own.entries), *offers.lent(offers.own.entries)]
        for offer in *stored, *map(offers.default, self.planner.defaults()):
            if offer.trust <= Trust.UNCHECKED:
                yield offer
            elif offer.entry:
                find.warn_once(
                    f"{self.spec.name} {show(offer.entry.size)}: is left out, as it must be "
                    f"checked again; run: autotune db verify {shlex.quote(self.spec.where)}"
                )

    def _places(self, config: Sequence[str]) -> dict[str, str]:
        """The C for each name of an expression, given that for each column of a config."""
        places = {name: f"d->{name}" for name in Device().limits}
        places |= {f"_items{axis}": f"d->items[{axis}]" for axis in range(3)}
        field = self.planner.nonuniform_field
        places["_nonuniform"] = f"(double)(*d->{field} != 0)" if field else "0.0"
        places |= {name: f"size[{at}]" for at, name in enumerate(self.sizes)}
        places |= zip(self.columns, config, strict=True)
        return places | {n: f"(d->{f} ? {places[n]} : 0.0)" for n, f in _BATCH_FIELDS.items()}

    def _code(self, text: str, places: Mapping[str, str]) -> str:
        return self.c.code(self.planner.expr(text).tree, places)

    def _numbers(self, config: Config) -> list[str]:
        return [self.c.value(config.get(name, 0)) for name in self.columns]

    def _offer(self, offer: Offer) -> str:
        cleared = "".join("01"[arg.name in offer.cleared] for arg in self.spec.args)
        options = ", ".join(_spellings(self.planner.param_options(offer.config)))
        numbers = ", ".join(self._numbers(offer.config))
        return f'{{"{offer.match}", "{cleared}", {{{options}}}, {{{numbers}}}}}'

    def _musts(self, places: Mapping[str, str]) -> Iterator[str]:
        """What fills in a launch, each part true unless something overflows."""
        spec, planner, recipe = self.spec, self.planner, self.planner.recipe
        for when, options in recipe.options:
            option = "d->is_rusticl ? {1} : {0}".format(*_spellings(options))
            yield f"{self._code(when, places)} == 0 || autotuner_option(launch, {option})"
        yield "autotuner_option(launch, offer->options[d->is_rusticl])"
        for name, define in spec.defines.items():
            value = self.c.code(define.tree, places)
            yield f"autotuner_define(d, launch, {literal(name)}, {value}, {self.private}_words)"
        if field := planner.nonuniform_field:
            unless = f'!strncmp(d->{field}, "-cl-std", 7) || ' * planner.sets_standard
            yield f"{unless}autotuner_option(launch, d->{field})"
        (step,) = recipe.steps
        fields = {f"global_size[{axis}]": text for axis, text in enumerate(step.global_size)}
        fields |= {f"local_size[{axis}]": text for axis, text in enumerate(step.local_size)}
        for at, arg in enumerate(spec.args):
            fields[f"arg_bytes[{at}]"] = recipe.nbytes.get(arg.name, "0")
            yield from (f"{self._code(fits, places)} != 0" for fits in recipe.fits[arg.name])
        for field, text in fields.items():
            yield f"autotuner_size(&launch->{field}, {self._code(text, places)})"

    def _attempt(self) -> Iterator[str]:
        """The body of the function that tests an offer and fills in its launch."""
        places = self._places([f"offer->config[{at}]" for at in range(len(self.columns))])
        yield f"const struct {self.private}_offer *offer = &{self.private}_offers[number];"
        yield f"int i;\n    (void)size, (void){self.private}_words;"
        for _, rule in self.planner.rules:
            yield f"if (!autotuner_true({self.c.code(rule.tree, places)})) return 0;"
        yield from (f"if (!({must})) return -1;" for must in self._musts(places))
        yield "for (i = 0; offer->cleared[i]; i++) launch->arg_cleared[i] = offer->cleared[i] == '1';"
        yield "launch->match = offer->match;"
        yield f"launch->kernel = {literal(self.spec.kernel)};"
        yield f"launch->source = {self.private}_source;"
        yield f"launch->dimensions = {len(self.spec.global_size)};"
        yield "launch->has_local_size = launch->local_size[0] > 0;"
        yield f"launch->batch_modifier = (int){places[BATCH_MODIFIER]};"
        yield f"launch->batch_size = (cl_uint){places[BATCH_SIZE]};"
        yield "return 1;"

    def _choice(self) -> Iterator[str]:
        """The body of the public function."""
        yield f"double size[{len(self.sizes) + 1}] = {{0}}, ranks[{len(self.offers) + 1}];"
        yield "autotuner_device described, *d = &described;\n    int known = 0;"
        yield "memset(launch, 0, sizeof *launch);"
        yield 'launch->error = "a size or a type is not one that the kernel takes";'
        for at, name in enumerate(self.sizes):
            if choices := self.spec.types.get(name):
                tests = [f"!size_{name} ? {self.c.value(choices[0])}"]
                tests += [
                    f"!strcmp(size_{name}, {literal(c)}) ? {self.c.value(c)}" for c in choices
                ]
                yield f"if ((size[{at}] = {' : '.join(tests)} : -1) < 0) return -1;"
            else:
                yield f"if (size_{name} < 0 || size_{name} > {MAX_SIZE}LL) return -1;"
                yield f"size[{at}] = (double)size_{name};"
        yield "autotuner_describe(device, d);"
        for number, device in enumerate(self.devices, 1):
            identity = literal(device.fingerprint + "\n")
            yield f"if (!strcmp(d->identity, {identity})) known = {number};"
        for at, (number, offer) in enumerate(self.offers):
            places = self._places(self._numbers(offer.config))
            bounds, rank = (self._code(text, places) for text in (offer.bounds, offer.rank))
            yield f"ranks[{at}] = known == {number} && {bounds} != 0 ? {rank} : INFINITY;"
        yield f"ranks[{len(self.offers)}] = INFINITY, (void)known;"
        mend = (
            f"no config is known to be right at this size; run: autotune run {self.file} --size ..."
        )
        yield f"launch->error = {literal(mend)};"
        yield f"return autotuner_choose(d, size, ranks, {len(self.offers)}, {self.private}_try, launch);"

    def text(self) -> str:
        spec, name = self.spec, self.private
        inputs = [f"long long size_{n}, " for n in spec.size_names]
        inputs += [f"const char *size_{n}, " for n in spec.types]
        fields = f"const char *match, *cleared, *options[2]; double config[{len(self.columns)}];"
        lines = [
            f"static const char {name}_source[] =",
            "\n".join(f"    {literal(line)}" for line in spec.source.splitlines(True)) + ";",
            _table(f"static const char *const {name}_words[]", map(literal, self.c.words)),
            _table(
                f"static const struct {name}_offer {{ {fields} }} {name}_offers[]",
                [*(self._offer(offer) for _, offer in self.offers), "{0, 0, {0}, {0}}"],
            ),
            f"static inline int {name}_try(const autotuner_device *d, const double *size, int number,"
            " autotune_launch *launch) {",
            *(f"    {line}" for line in self._attempt()),
            "}",
            f"static inline int {self.name}(cl_device_id device, {''.join(inputs)}"
            "autotune_launch *launch) {",
            *(f"    {line}" for line in self._choice()),
            "}",
        ]
        body = "\n".join(lines)
        # Guarded by content, so that another header's kernel of this name is an error, not skipped.
        guard = f"AUTOTUNE_{hashlib.sha256(body.encode()).hexdigest()[:16].upper()}_H"
        return f"\n#ifndef {guard}\n#define {guard}\n{body}\n#endif\n"


def as_header(roots: Sequence[Path], named: Sequence[str], sheets: Sequence[Sheet]) -> str:
    """For the devices of these sheets, and for the named specs or else for each sheet's kernel."""
    found = specs.known(roots[0], {sheet.kernel for sheet in sheets}, named)
    if not named:
        specs.add_neighbours(roots[0], found)
        specs.add_bundled(found)
    parts = {"autotune_launch": ("the header's own type", _PRELUDE.read_text())}
    for name, group in found.items():
        if len(group.specs) != 1 and not named:
            raise SpecError(
                f"a header needs the spec of {name}, which is not known; name the SPECs"
            )
        devices = {s.device.fingerprint: s.device for s in sheets if s.kernel == name}
        for spec in group.specs:
            kernel = _Kernel(spec, roots, list(devices.values()))
            owner, first = parts.setdefault(kernel.name, (spec.where, text := kernel.text()))
            if first != text:
                raise SpecError(
                    f"{spec.where}: its C name {kernel.name} is taken by {owner}; rename the file so "
                    "that it differs in an ASCII letter or digit, and tune it under that name"
                )
    return "".join(text for _, text in parts.values())
