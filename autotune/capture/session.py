"""From the layer's log to a folder of specs."""

from __future__ import annotations

import itertools
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.capture import data, specs
from autotune.capture.arguments import Arguments, Keys, NotCapturedError, arguments_of
from autotune.capture.log import Launch, Log
from autotune.capture.outcomes import Row
from autotune.capture.places import MAX_SIZES, Places
from autotune.capture.sources import Sources, copy_binary
from autotune.db.store import write_atomically
from autotune.errors import SpecError
from autotune.spec.frontend.facts import VALUE, Kernel, Question
from autotune.spec.frontend.parse import parse
from autotune.spec.read import make_spec
from autotune.tuning.folder import Captured, Site, read_manifest, write_manifest

_SIZES_IN_A_SPEC = 32
_FULL = "the disk was full"
_REASONS = {
    "svm": "it uses shared virtual memory (SVM), whose pointers mean nothing in another process",
    "unset": "an argument was not set, or was set by an extension's function",
    "large": "its memory is past the size limit; raise --limit",
    "many": f"the kernel was launched with more than {MAX_SIZES} sizes",
    "disk": _FULL,
    "memory": "the program was out of memory",
    "failed": "the driver refused the launch, or it failed",
    "unfinished": "the program ended before the launch did",
    "elsewhere": "the process that was copying it has died",
}
_FIXED = "The kernel may depend on its local size. Remove this line to search that too."
_OWN = "The first values are the program's own, and so the baseline. Add defines to tune them too."


def _why_held(kernel: Kernel | None, unseen_headers: bool) -> str:
    if not kernel:
        return "its source is unknown, or cannot be read"
    if kernel.sees_group:
        return "it may be able to tell its local size"
    if kernel.shows_order:
        return "its atomics or printf may show the order of its work items"
    return "it names a header by a macro or an option" * unseen_headers


def _pinned(launch: Launch, kernel: Kernel | None) -> dict[str, str]:
    """Integers are often sizes. Those that the program varies cannot be matched."""
    return {
        str(at): launch.args[at].hash
        for at, parameter in enumerate(kernel.parameters[:64] if kernel else ())
        if parameter.kind == VALUE and at not in launch.varied
        if not isinstance(parameter.layout, dict) and "int" in str(parameter.layout)
    }


@dataclass
class _Writer:
    places: Places
    log: Log
    sources: Sources
    manifest: dict[str, Captured]

    def _copy_code(self, launch: Launch, into: Path) -> Keys:
        into.mkdir()
        if launch.program in self.sources.builds:
            keys = self.sources.copy(launch.program, into, launch.kernel[:100])
            return {key: value for key, value in keys.items() if value}
        if not (binary := self.log.code.get((launch.program, launch.device))):
            raise NotCapturedError("it has no source, and the driver gave no binary")
        return copy_binary(binary, into, launch.kernel[:100])

    def study(self, launches: Sequence[Launch]) -> dict[str, Kernel]:
        """The kernels of one build, read as a spec's reader will see them."""
        if (first := launches[0]).program not in self.sources.builds:
            return {}
        keys = self._copy_code(first, self.log.folder / f"study-{first.program}-{first.device}")
        keys |= {"kernel": first.kernel, "global": [1]}
        keys["args"] = [{"name": "any", "role": "out", "dtype": "uint8", "shape": [1]}]
        with suppress(SpecError):
            spec = make_spec(keys, first.kernel, first.kernel, self.log.folder / "study.yaml")
            names = tuple({launch.kernel for launch in launches})
            return parse(Question(spec.source, " ".join(spec.options), names)).kernels
        return {}

    def _free_name(self, kernel: str) -> str:
        stem, top = re.sub(r"[^\w-]", "_", kernel, flags=re.ASCII)[:100], self.places.top
        names = itertools.chain([stem], (f"{stem}-{at}" for at in itertools.count(2)))
        return next(n for n in names if not (top / n).exists() and not (top / f"{n}.yaml").exists())

    def _spec(self, group: Sequence[tuple[Launch, Arguments, Keys]], kernel: Kernel | None) -> str:
        launches, arguments, each = zip(*group, strict=True)
        first, top = launches[0], self.places.top
        name, device = self._free_name(first.kernel), self.log.devices[first.device]
        try:
            keys = self._copy_code(first, top / name)
            keys |= specs.spec_keys(launches, each, arguments[0].passed, device)
            keys |= {key: f"{name}/recorded.py:{key}" for key in ("inputs", "reference")}
            keys |= {"recorded": True}
            spec = make_spec(keys, name, f"{name}.yaml", top / f"{name}.yaml")
            for number, own in enumerate(arguments):
                data.keep_arrays(own.arrays, top / name / str(number))
            data.write_functions(top / name / "recorded.py", arguments[0].arrays, spec.sizes)
            original = {"keys": keys, "text": spec.source * (not spec.is_binary)}
            write_atomically(self.places.original(name), json.dumps(original))
            remarks = {"local": _FIXED, "params": _OWN}
            write_atomically(top / f"{name}.yaml", specs.as_yaml(keys, remarks))
        except BaseException:
            shutil.rmtree(top / name, ignore_errors=True)
            raise
        held = _why_held(kernel, bool(kernel) and self.sources.has_unseen_headers(first.program))
        self.manifest[name] = Captured(first.kernel, first.program, device.identity, held)
        self.manifest[name].sites = [
            Site(size, own.shape, own.local, _pinned(own, kernel), own.count, own.seconds)
            for size, own in zip(spec.sizes, launches, strict=True)
        ]
        return name

    def write(self, launches: Sequence[Launch], kernel: Kernel | None) -> Iterator[Row]:
        """Of one kernel and build. What a spec cannot say with types, it may say in bytes."""
        kernel = kernel if kernel and len(kernel.parameters) == len(launches[0].args) else None
        forms = defaultdict[object, list[tuple[Launch, Arguments, Keys]]](list)
        for launch in launches:
            try:
                arguments = arguments_of(
                    launch, kernel.parameters if kernel else (), self.log.folder
                )
            except NotCapturedError as problem:
                yield Row(launch, "", str(problem))
                continue
            grouped = launch.required or any(arg.get("role") == "local" for arg in arguments.args)
            searched = not (grouped or (kernel and kernel.sees_group))
            keys = specs.launch_keys(launch, arguments, searched)
            forms[specs.form_of(keys), searched and (*launch.local,)].append(
                (launch, arguments, keys)
            )
        for alike in forms.values():
            for start in range(0, len(alike), _SIZES_IN_A_SPEC):
                some = [launch for launch, *_ in alike[start : start + _SIZES_IN_A_SPEC]]
                try:
                    name, reason = self._spec(alike[start : start + len(some)], kernel), ""
                except (SpecError, NotCapturedError) as problem:
                    name, reason = "", str(problem)
                    if kernel:
                        yield from self.write(some, None)
                        continue
                except OSError as problem:
                    name, reason = "", f"its files cannot be written: {problem.strerror}"
                yield from (Row(launch, name, reason) for launch in some)


def _distinct(log: Log, sources: Sources) -> list[Launch]:
    """One process may have built from source what another loaded as a binary."""
    found: dict[object, Launch] = {}
    log.code = {(sources.origin(program), on): file for (program, on), file in log.code.items()}
    for launch in sorted(log.launches.values(), key=lambda launch: launch.fate != "saved"):
        launch.program = sources.origin(launch.program)
        if (first := found.setdefault((launch.program, launch.shape), launch)) is not launch:
            first.absorb(launch)
    return [*found.values()]


def write_specs(places: Places, log: Log) -> list[Row]:
    """Specs of earlier captures stay as they are. Launches that they lack get new ones."""
    sources = Sources(places.sources)
    sources.learn(log)
    manifest = read_manifest(places.top)
    known = {(s.program, site.shape): (n, site) for n, s in manifest.items() for site in s.sites}
    rows, builds = [], defaultdict[object, list[Launch]](list)
    for launch in _distinct(log, sources):
        if earlier := known.get((launch.program, launch.shape)):
            name, site = earlier
            site.count, site.seconds = launch.count, launch.seconds
            same = {str(at): a.hash for at, a in enumerate(launch.args) if at not in launch.varied}
            site.pinned = dict(site.pinned.items() & same.items())
            rows.append(Row(launch, name, ""))
        elif launch.fate != "saved" or launch.device not in log.devices:
            rows.append(Row(launch, "", _REASONS.get(launch.fate, _FULL)))
        else:
            builds[launch.program, launch.device].append(launch)
    writer = _Writer(places, log, sources, manifest)
    try:
        for launches in builds.values():
            kernels = writer.study(launches)
            for name in dict.fromkeys(launch.kernel for launch in launches):
                own = [launch for launch in launches if launch.kernel == name]
                rows += writer.write(own, kernels.get(name))
    finally:
        write_manifest(places.top, manifest)
    return rows
