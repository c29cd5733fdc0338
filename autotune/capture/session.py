"""From the layer's log to a folder of specs."""

from __future__ import annotations

import errno
import itertools
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.capture import data, specs
from autotune.capture.arguments import Arguments, Keys, NotCapturedError, arguments_of, is_name
from autotune.capture.log import Launch, Log
from autotune.capture.outcomes import WAITING, Row
from autotune.capture.places import MAX_SIZES, Places
from autotune.capture.sources import Sources, copy_binary
from autotune.db.store import write_atomically
from autotune.errors import SpecError
from autotune.spec.frontend.facts import VALUE, Kernel, Question
from autotune.spec.frontend.parse import parse
from autotune.spec.model import LOCALS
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
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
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


def _described(launch: Launch, kernel: Kernel | None, folder: Path) -> tuple[Arguments, Keys, bool]:
    """With whether other local sizes are to be tried."""
    if not is_name(launch.kernel):
        raise NotCapturedError("a kernel's name in a spec has only A-Z, a-z, 0-9 and _; rename it")
    if launch.kernel.rstrip("_") in LOCALS:
        raise NotCapturedError("in a spec, its name stands for the local size; rename it")
    arguments = arguments_of(launch, kernel.parameters if kernel else (), folder)
    grouped = launch.required or any(arg.get("role") == "local" for arg in arguments.args)
    searched = not (grouped or (kernel and kernel.sees_group))
    return arguments, specs.launch_keys(launch, arguments, searched), searched


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _discard(folder: Path, launches: Iterable[Launch]) -> None:
    """Their raw data, to make room for that of the others."""
    for launch in launches:
        for at, when in itertools.product(range(len(launch.args)), ("before", "after")):
            (folder / f"{launch.key}.{at}.{when}").unlink(missing_ok=True)


@dataclass
class _Writer:
    places: Places
    log: Log
    sources: Sources
    manifest: dict[str, Captured]
    waits: bool = False
    """Whether some launch is left for a time with more room."""

    def unwritten(self, launches: Iterable[Launch], problem: OSError) -> Iterator[Row]:
        self.waits |= (full := problem.errno in _NO_ROOM)
        reason = WAITING if full else f"its files cannot be written: {problem.strerror}"
        return (Row(launch, "", reason) for launch in launches)

    def _scratch(self) -> Path:
        shutil.rmtree(folder := self.log.folder / "scratch", ignore_errors=True)
        folder.mkdir()
        return folder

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
        keys = self._copy_code(first, (scratch := self._scratch()) / "study")
        keys |= {"kernel": "any", "global": [1]}
        keys["args"] = [{"name": "any", "role": "out", "dtype": "uint8", "shape": [1]}]
        with suppress(SpecError):
            spec = make_spec(keys, "study", first.kernel, scratch / "study.yaml")
            names = tuple({launch.kernel for launch in launches})
            facts = parse(Question(spec.source, " ".join(spec.options), names))
            # A header that clang had to find for itself may not be the program's.
            return {} if facts.includes else facts.kernels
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
            original |= {"launches": each, "files": _files_in(top / name)}
            write_atomically(self.places.original(name), json.dumps(original))
            remarks = {"local": _FIXED, "params": _OWN}
            write_atomically(top / f"{name}.yaml", specs.as_yaml(keys, remarks))
            unseen = bool(kernel) and self.sources.has_unseen_headers(first.program)
            sites = [
                Site(size, own.shape, own.local, _pinned(own, kernel), own.count, own.seconds)
                for size, own in zip(spec.sizes, launches, strict=True)
            ]
            held = _why_held(kernel, unseen)
            captured = Captured(first.kernel, first.program, device.identity, held, sites)
            write_manifest(top, self.manifest | {name: captured})
        except BaseException:
            shutil.rmtree(top / name, ignore_errors=True)
            for file in top / f"{name}.yaml", self.places.original(name):
                file.unlink(missing_ok=True)
            raise
        self.manifest[name] = captured
        _discard(self.log.folder, launches)
        return name

    def lost(self, name: str) -> set[str]:
        """The files of a spec that have been deleted."""
        with suppress(OSError, ValueError, KeyError):
            files = json.loads(self.places.original(name).read_bytes())["files"]
            return {file for file in files if not (self.places.top / name / file).exists()}
        return set()

    def restore(self, name: str, number: int, launch: Launch, kernel: Kernel | None) -> bool:
        """Puts back a spec's deleted files, unless this launch has other values than it lists."""
        original, own = json.loads(self.places.original(name).read_bytes()), self.places.top / name
        lost, whole = self.lost(name), self._scratch() / name
        needs_data = any(file.startswith(f"{number}/") for file in lost)
        for known in kernel, None:
            with suppress(NotCapturedError):
                arguments, keys, _ = _described(launch, known, self.log.folder)
                if not needs_data or keys == original["launches"][number]:
                    break
        else:
            return False
        self._copy_code(launch, whole)
        data.write_functions(whole / "recorded.py", arguments.arrays, original["keys"]["sizes"])
        if needs_data:  # all of it, as the outputs must be those of the inputs
            data.keep_arrays(arguments.arrays, whole / str(number))
            lost |= {f"{number}/{file}" for file in _files_in(whole / str(number))}
            others = {file for file in original["files"] if not file.startswith(f"{number}/")}
            original["files"] = sorted(others | lost & {*_files_in(whole)})
            shutil.rmtree(own / str(number), ignore_errors=True)
            write_atomically(self.places.original(name), json.dumps(original))
        for file in lost & {*_files_in(whole)}:
            (own / file).parent.mkdir(parents=True, exist_ok=True)
            (whole / file).replace(own / file)
        return True

    def retire(self, name: str) -> None:
        """A spec without its folder would only fail. A user may have edited it, so it is kept."""
        if name in self.manifest and not (self.places.top / name).exists():
            (file := self.places.top / f"{name}.yaml").replace(f"{file}.old")
            del self.manifest[name]

    def write(self, launches: Sequence[Launch], kernel: Kernel | None) -> Iterator[Row]:
        """Of one kernel and build. What a spec cannot say with types, it may say in bytes."""
        forms = defaultdict[object, list[tuple[Launch, Arguments, Keys]]](list)
        for launch in launches:
            try:
                arguments, keys, searched = _described(launch, kernel, self.log.folder)
            except NotCapturedError as problem:
                yield Row(launch, "", str(problem))
                continue
            except OSError as problem:
                yield from self.unwritten([launch], problem)
                continue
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
                    yield from self.unwritten(some, problem)
                    continue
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
    """Specs of earlier captures stay as they are. Launches that they lack get new ones.

    The log's folder is removed only once nothing in it waits for room, so this can be done again.
    """
    sources, manifest = Sources(places.sources), read_manifest(places.top)
    writer = _Writer(places, log, sources, manifest)
    _discard(log.folder, (launch for launch in log.launches.values() if launch.fate != "saved"))
    sources.learn(log)
    known = {
        (captured.program, site.shape): (name, number)
        for name, captured in manifest.items()
        for number, site in enumerate(captured.sites)
    }
    lost = {name: writer.lost(name) for name in manifest}
    rows, builds = [], defaultdict[object, list[Launch]](list)
    for launch in _distinct(log, sources):
        name, number = known.get((launch.program, launch.shape), ("", 0))
        if name:
            site = manifest[name].sites[number]
            site.count, site.seconds = launch.count, launch.seconds
            same = {str(at): a.hash for at, a in enumerate(launch.args) if at not in launch.varied}
            site.pinned = dict(site.pinned.items() & same.items())
        if launch.fate == "saved" and launch.device in log.devices and (not name or lost[name]):
            builds[launch.program, launch.device].append(launch)
        else:
            rows.append(Row(launch, name, "" if name else _REASONS.get(launch.fate, _FULL)))
            _discard(log.folder, [launch])
    for launches in builds.values():
        done: list[Row] = []
        try:
            for row in _rows_of_build(writer, launches, known):
                done.append(row)
        except OSError as problem:
            keys = {row.launch.key for row in done}
            done += writer.unwritten((each for each in launches if each.key not in keys), problem)
        rows += done
    write_manifest(places.top, manifest)
    shutil.rmtree(log.folder / "scratch" if writer.waits else log.folder, ignore_errors=True)
    return rows


def _rows_of_build(
    writer: _Writer, launches: Sequence[Launch], known: dict[tuple[str, str], tuple[str, int]]
) -> Iterator[Row]:
    kernels = writer.study(launches)
    for entry in dict.fromkeys(launch.kernel for launch in launches):
        own, new = [launch for launch in launches if launch.kernel == entry], []
        if (kernel := kernels.get(entry)) and len(kernel.parameters) != len(own[0].args):
            kernel = None
        places = [known.get((launch.program, launch.shape)) for launch in own]
        for launch, place in zip(own, places, strict=True):
            if place and writer.restore(*place, launch, kernel):
                yield Row(launch, place[0], "")
            else:
                new.append(launch)
        for name, _ in filter(None, places):
            writer.retire(name)
        yield from writer.write(new, kernel)
