"""Deciding which launches get another local size, and writing that down for the layer."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import xor

from autotune.backend.connection import Pool
from autotune.capture.outcomes import Decision
from autotune.capture.places import Places
from autotune.capture.replay import Devices, replaying
from autotune.capture.sources import Sources
from autotune.db import find, store
from autotune.errors import AutotuneError, SpecError
from autotune.model.failure import Failure
from autotune.spec.model import LOCALS, Spec
from autotune.spec.read import read_spec
from autotune.tuning.folder import MANIFEST, Captured, Site, read_manifest

UNTUNED = "it is not tuned"
_NO_GAIN = "no local size beat the program's own beyond noise"
_OLD = "an older autotune captured it, with fewer checks; capture into a new folder"
_SURE_GAIN = 1.25
_LEAST_ON_A_CPU = 1.1
"""A replay finds its data in the caches, and a smaller gain may not recur in the program."""
_MAX_VARIABLE = 100_000
"""Linux starts no program with a variable of more than 128 KiB."""
_HEAD = "# build, shape, pinned arguments, their hash, local size\n"


def _proposal(spec: Spec, captured: Captured, site: Site, db: store.PathLike | None) -> Decision:
    """The database's best local size, if possible for the default params."""
    unchanged, device = Decision(spec.name, captured, site), captured.on
    sheets = find.readable(store.locate(db, spec.folder), spec.name, device.hardware, device.driver)
    entries = (entry for sheet in sheets for entry in sheet.entries if not entry.joules)
    if not (
        entry := next((e for e in entries if find.is_for(spec, e) and e.size == site.size), None)
    ):
        return unchanged._replace(reason=UNTUNED)
    fixed = {name: value for name, value in entry.baseline.items() if name not in LOCALS}
    plain = (c for c in (entry.config, *entry.runners_up) if fixed.items() <= c.items())
    values = map(next(plain, entry.config).get, LOCALS)
    local = tuple(value for value in values if isinstance(value, int))
    if not local or [*local] == site.local or entry.speedup <= 1:
        return unchanged._replace(reason=_NO_GAIN)
    return unchanged._replace(local=local)


def _verdict(places: Places, proposal: Decision, devices: Devices) -> tuple[float, str]:
    """The tuner allows for rounding and may have changed the build, so its word is not enough."""
    name, captured, site, local, *_ = proposal
    with replaying(places, name, captured, site, devices) as replay:
        if [replay.own[axis] for axis in LOCALS if replay.own.get(axis)] != site.local:
            return 1.0, "the program's own local size cannot be replayed"
        config = replay.own | dict(zip(LOCALS, local, strict=False))
        if any(items % group for items, group in zip(replay.items, local, strict=True)):
            return 1.0, "the tuned local size does not divide the global size"
        gains, least = [], _LEAST_ON_A_CPU * devices.of(captured).device.is_cpu
        try:
            for _ in range(2):  # where a build lies in memory changes its time, so in two workers
                replay.check(replay.own)
                replay.check(config)
                if not (gain := replay.gain(config)).is_gain or gain.low < least:
                    return 1.0, _NO_GAIN
                gains.append(gain.value)
                if gain.low > _SURE_GAIN:
                    replay.check(config)
                    break
                devices.of(captured).restart(Pool.RUN)
        except Failure as failure:
            return 1.0, f"in a replay, {str(failure).splitlines()[0]}"
        return min(gains), ""


def check_is_capture(places: Places) -> None:
    if not (places.top / MANIFEST).is_file():
        mend = f"make one with: autotune capture -o {places.top} -- PROGRAM"
        raise SpecError(f"{places.top}: is no capture, as it has no {MANIFEST}; {mend}")


def _proposals(places: Places, db: store.PathLike | None) -> Iterator[Decision]:
    builds = Sources(places.sources).builds
    for name, captured in read_manifest(places.top).items():
        captured.held = captured.held or _OLD * ("unseen" not in builds.get(captured.program, {}))
        try:
            spec = None if captured.held else read_spec(places.top / f"{name}.yaml")
            reason = captured.held
        except SpecError as problem:
            spec, reason = None, str(problem)
        for site in captured.sites:
            held = Decision(name, captured, site, reason=reason)
            yield _proposal(spec, captured, site, db) if spec else held


def _rows(decision: Decision, sources: Sources) -> Iterator[str]:
    site, local = decision.site, " ".join(map(str, (*decision.local, 1, 1)[:3]))
    mask = sum(1 << int(at) for at in site.pinned)
    values = reduce(xor, (int(digits, 16) for digits in site.pinned.values()), 0)
    for program in sources.names_of(decision.captured.program):
        yield f"{program} {site.shape} {mask:x} {values:x} {local}  # {decision.spec}\n"


def decide(
    places: Places, db: store.PathLike | None = None, must_write: bool = True
) -> list[Decision]:
    """Brings the table up to date. A proposal is put to the device once; its verdict is kept."""
    check_is_capture(places)
    decisions, verdicts = [], {}
    with suppress(OSError, ValueError):
        verdicts = json.loads(places.verdicts.read_bytes())
    known = len(verdicts)
    with Devices() as devices:
        for decision in _proposals(places, db):
            key = f"{decision.captured.program} {decision.site.shape} {decision.local}"
            try:
                if decision.local and key not in verdicts:
                    verdicts[key] = _verdict(places, decision, devices)
                gain, reason = verdicts[key] if decision.local else (1.0, decision.reason)
            except (AutotuneError, OSError) as problem:
                gain, reason = 1.0, str(problem)
            local = () if reason else decision.local
            decisions.append(decision._replace(local=local, gain=gain, reason=reason))
    if len(verdicts) > known:
        store.keep_in_cache(places.verdicts, json.dumps(verdicts))
    # What another database gave stays, as scripts from `apply --env` go on reading the table.
    sources, old = Sources(places.sources), _stored(places)
    untuned = {
        (program, each.site.shape)
        for each in decisions
        if each.reason == UNTUNED
        for program in sources.names_of(each.captured.program)
    }
    kept = "".join(row for row in old.splitlines(True) if (*row.split()[:2],) in untuned)
    if (text := _text(places, decisions) + kept) != old:
        (store.write_atomically if must_write else store.keep_in_cache)(places.table, text)
    return decisions


def _stored(places: Places) -> str:
    with suppress(OSError):
        return places.table.read_text(errors="replace")
    return ""


def _text(places: Places, decisions: Sequence[Decision]) -> str:
    sources = Sources(places.sources)
    return _HEAD + "".join(row for each in decisions if each.local for row in _rows(each, sources))


def for_the_layer(places: Places, decisions: Sequence[Decision]) -> str:
    """The table's path, or these rows themselves if it has others too or could not be written."""
    if (text := _text(places, decisions)) == _stored(places):
        return str(places.table)
    return text[: text.rindex("\n", 0, _MAX_VARIABLE) + 1]
