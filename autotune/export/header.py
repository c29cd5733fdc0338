"""A C header: the recipe and the offers that `lookup` evaluates, printed. Nothing is decided here."""

from __future__ import annotations

import ast
import hashlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template

from autotune import paths
from autotune.db import find, specs
from autotune.db.format import Sheet
from autotune.errors import SpecError
from autotune.export.c import Printer, literal
from autotune.export.launches import Walk
from autotune.model.device import Device
from autotune.model.plan import BATCH_SIZE, Role
from autotune.model.trial import Config, show
from autotune.runtime.offers import Offer, Offers, Trust
from autotune.spec.criteria import changes
from autotune.spec.model import BATCH_MODIFIER, MAX_SIZE, OBJECTIVES, TIME, Spec
from autotune.spec.planner import BATCHING, Planner, define, spelled

_PRELUDE, _CANDIDATES, _FUNCTION = map(
    Path(__file__).with_name, ("prelude.h", "candidates.h", "kernel.h.in")
)
_MAX_ARGS = 128
_NO_OFFER = "this size breaks a constraint, or no config is known to be right at it"
_BATCH_FIELDS = {BATCH_SIZE: "batch_size", BATCH_MODIFIER: "batch_modifier"}
_SPELLINGS = Device(), Device(platform_name="rusticl")
"""A device for each way to quote an option."""


def _spelled(options: Sequence[str]) -> str:
    """C for these options as the device at hand reads them."""
    plain, rusticl = (literal(" ".join(spelled(o, d) for o in options)) for d in _SPELLINGS)
    return plain if plain == rusticl else f"d->is_rusticl ? {rusticl} : {plain}"


def _offers(spec: Spec, roots: Sequence[Path], device: Device, defaults: Planner) -> list[Offer]:
    """Those that a device gets with no check."""
    entries = find.own_records(Planner(spec, device), roots).entries
    offers = Offers(find.planner_for(spec, device, entries), [*roots, *find.seen_failing(spec)])
    stored = [*offers.exact(offers.own.entries), *offers.lent(offers.own.entries)]
    every = (*stored, *map(offers.default, defaults.defaults()))
    given = [offer for offer in every if offer.trust <= Trust.UNCHECKED]
    for entry in entries:
        if not any(offer.entry and offer.entry.size == entry.size for offer in given):
            mend = f"run: autotune db verify {shlex.quote(spec.where)}"
            find.warn_once(f"{spec.name} {show(entry.size)}: is left out until checked; {mend}")
    return given


def _failed(spec: Spec, roots: Sequence[Path], device: Device) -> list[Config]:
    """The configs that have failed today's checks on a device, at any size."""
    own = find.own_records(Planner(spec, device), [*roots, *find.seen_failing(spec)])
    return [r.config for r in own.rejected if not changes(r.checked, own.criteria)]


def _peer(device: Device) -> str:
    """C knows `Device.hardware` by its words, so it needs none of the rules that found them."""
    model, units = re.findall(r"(.*?)(?:-(\d+)cu)?$", device.hardware)[0]
    said = re.findall(r"[a-z0-9]+", device.fingerprint.lower())
    words = "".join(f"{word} " for word in re.findall(r"[a-z0-9]+", model) if word in said)
    vendor = literal(f"\n{device.device_vendor.strip()}\n")
    return f"{{{literal(words)}, {vendor}, {float(units or 0)}, 0}},"


def _latest(sheet: Sheet) -> str:
    return max((entry.date for entry in sheet.entries), default="")


def _words(spec: Spec) -> Iterator[str]:
    parts = [*spec.constraints, *spec.expressions, *spec.defines.values()]
    constants = [n.value for p in parts for n in ast.walk(p.tree) if isinstance(n, ast.Constant)]
    for values in constants, *spec.params.values(), *spec.types.values():
        yield from (value for value in values if isinstance(value, str))


class _Function:
    """The text for each hole of the template."""

    def __init__(self, spec: Spec) -> None:
        if spec.is_binary:
            raise SpecError(f"{spec.where}: binary: a header needs the source; leave this spec out")
        if any(len(stage.args) > _MAX_ARGS for stage in spec.steps):
            raise SpecError(f"{spec.where}: args: a header can hold {_MAX_ARGS} at most")
        self.spec, self.c = spec, Printer(_words(spec))
        self.planner = Planner(spec, Device(batch_size=True, batch_modifier=True))
        self.stem = re.sub(r"\W", "_", spec.name, flags=re.ASCII)
        self.stem += f"_{spec.objective}" * (spec.objective != TIME)
        self.name = f"autotune_{self.stem}"
        self.sizes = [*spec.size_names, *spec.types]
        self.columns = list(dict.fromkeys([*self.planner.names, *BATCHING]))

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

    def _options(self, places: Mapping[str, str]) -> Iterator[str]:
        """What fills in the options, each part true unless they overflow."""
        spec, planner, recipe = self.spec, self.planner, self.planner.recipe
        for when, options in recipe.options:
            yield f"{self._code(when, places)} == 0 || autotuner_option(launch, {_spelled(options)})"
        yield "autotuner_option(launch, offer->options)"
        for name, value in spec.defines.items():
            formats = (_spelled([define(name, v)]).replace("%s ", "%s") for v in ("%s", "%s "))
            yield f"autotuner_define(launch, {', '.join(formats)}, {self.c.code(value.tree, places)}, words)"
        if field := planner.nonuniform_field:
            unless = f'!strncmp(d->{field}, "-cl-std", 7) || ' * planner.sets_standard
            yield f"{unless}autotuner_option(launch, d->{field})"

    def _size(self, name: str) -> str:
        """An argument as a double, which is negative if the kernel does not take it."""
        if not (choices := self.spec.types.get(name)):
            return f"size_{name} > {MAX_SIZE}LL ? -1.0 : (double)size_{name}"
        tests = (f"!strcmp(size_{name}, {literal(c)}) ? {self.c.value(c)} : " for c in choices)
        return f"!size_{name} ? {self.c.value(choices[0])} : {''.join(tests)}-1.0"

    def _offer(self, number: int, offer: Offer, failed: Sequence[Sequence[Config]]) -> str:
        """`failed` has each device's failures, none of which it may get from a peer."""
        config = [self.c.value(offer.config.get(name, 0)) for name in self.columns]
        bounds, rank = (self._code(e, self._places(config)) for e in (offer.bounds, offer.rank))
        zeroed = [
            *offer.cleared,
            *(a.name for a in self.spec.args if a.role == Role.SCRATCH and a.fill),
        ]
        cleared = "".join("01"[arg.name in zeroed] for arg in self.spec.args)
        options = _spelled(self.planner.param_options(offer.config))
        names = [name for name in self.columns if name not in BATCHING]
        barred = "".join(
            f"known != {other} && "
            for other, configs in enumerate(failed, 1)
            if offer.entry and other != number
            if any(all(c.get(n) == offer.config.get(n) for n in names) for c in configs)
        )
        rank = f"owner == {number} && {barred}{bounds} != 0 ? {rank} : INFINITY"
        return f'{{{rank}, "{offer.match}", "{cleared}", {options}, {{{", ".join(config)}}}}},'

    def text(self, roots: Sequence[Path], devices: Sequence[Device]) -> str:
        """Devices are numbered from 1, and 0 is any other."""
        spec, known = self.spec, [literal(device.fingerprint + "\n") for device in devices]
        failed = [_failed(spec, roots, device) for device in devices]
        offers = (
            self._offer(number, offer, failed)
            for number, device in enumerate([Device(), *devices])
            for offer in _offers(spec, roots, device, self.planner)
        )
        places = self._places([f"offer->config[{at}]" for at in range(len(self.columns))])
        walk = Walk(self.planner, self.c, places)
        several = bool(spec.steps[1:] or spec.steps[0].loops)
        inputs = [f"long long size_{name}, " for name in spec.size_names]
        inputs += [f"const char *size_{name}, " for name in spec.types]
        own = spec.path != paths.bundled_specs().get(spec.name)
        run = shlex.join(["autotune", "run", spec.path.name if spec.path and own else spec.name])
        holes = dict(
            {field: places[name] for name, field in _BATCH_FIELDS.items()},
            name=self.stem,
            inputs="".join(inputs),
            key_inputs="".join(["cl_device_id device, ", *inputs]).removesuffix(", "),
            source="\n        ".join(map(literal, spec.source.splitlines(keepends=True))),
            words=", ".join(map(literal, self.c.words)),
            columns=len(self.columns),
            offers="\n        ".join(offers),
            size="".join(f"{self._size(name)}, " for name in self.sizes),
            sizes=len(self.sizes),
            peers="\n        ".join(map(_peer, devices)),
            settings=", ".join(f"config[{self.columns.index(n)}] = {places[n]}" for n in BATCHING),
            known="".join(f"!strcmp(d->identity, {s}) ? {n} : " for n, s in enumerate(known, 1)),
            mend=literal(f"{_NO_OFFER}; run: {run} --size ..."),
            rules="\n        ".join(walk.tests()),
            launches="\n    ".join(walk.launches(self.planner.blocks)),
            options=" &&\n        ".join(f"({part})" for part in self._options(places)),
            args=len(spec.args),
            counters=walk.counters + 1,
            step="cl_uint step, " * several,
            passed="step" if several else "0",
        )
        template = Template(_FUNCTION.read_text())
        # A stored verdict is a candidate's number, which the shared code has a say in too.
        text = _CANDIDATES.read_text() + template.substitute(holes, content="")
        content = hashlib.sha256(text.encode()).hexdigest()[:16].upper()
        body = template.substitute(holes, content=content)
        # Guarded by content, so that another header's kernel of this name is an error, not skipped.
        guard = f"AUTOTUNE_{content}_H"
        return f"\n#ifndef {guard}\n#define {guard}\n{body}#endif\n"


def as_header(roots: Sequence[Path], named: Sequence[str], sheets: Sequence[Sheet]) -> str:
    """For the devices of these sheets, and for the named specs or else for each sheet's kernel."""
    found = specs.known(roots[0], {sheet.kernel for sheet in sheets}, named)
    if not named:
        specs.add_neighbours(roots[0], found)
        specs.add_bundled(found)
    parts = {
        "autotune_launch": ("the header's own type", _PRELUDE.read_text() + _CANDIDATES.read_text())
    }
    # Of equally near peers, the first is tried first.
    sheets = sorted(sheets, key=_latest, reverse=True)
    for name, group in found.items():
        if len(group.specs) != 1 and not named:
            raise SpecError(f"a header needs the spec of {name}; name the SPECs")
        devices = {s.device.fingerprint: s.device for s in sheets if s.kernel == name}
        aims = {TIME, *(e.objective for s in sheets if s.kernel == name for e in s.entries)}
        aimed = (spec.aiming_at(aim) for spec in group.specs for aim in OBJECTIVES if aim in aims)
        for function in map(_Function, aimed):
            where, text = function.spec.where, function.text(roots, list(devices.values()))
            owner, first = parts.setdefault(function.name, (where, text))
            if first != text:
                raise SpecError(
                    f"{where}: its C name {function.name} is taken by {owner}; rename the file so "
                    "that it differs in an ASCII letter or digit, and tune it under that name"
                )
    return "".join(text for _, text in parts.values())
