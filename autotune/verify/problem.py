"""A spec at one size with one set of inputs: all that is needed to check a config."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from autotune.clock import Expired
from autotune.errors import SpecError
from autotune.launch import ARRAYS, OUTPUTS, Launch
from autotune.opencl.compare import (
    Array,
    Mismatch,
    Tolerance,
    mismatch,
    poison_for,
    tolerance_for,
    wrong_in,
)
from autotune.opencl.failure import Failure
from autotune.spec.source import without_comments
from autotune.trial import Config, Size
from autotune.verify import rounding
from autotune.verify.child import Unusual
from autotune.verify.inputs import fitted, make_inputs
from autotune.verify.reference import Arrays, Reference, Slots
from autotune.verify.room import check_room
from autotune.verify.setup import Setup
from autotune.worker.link import Item
from autotune.worker.rig import Rig, Task
from autotune.worker.wire import Message

_numbers = itertools.count()
_GRACE_S, _PATIENCE_S = 5.0, 1800.0
"""The least and the most that a reference gets."""
_RARE, _COMMON = 0.005, 0.5
"""The share of elements that rounding may excuse: always, and if the default config needs it too."""
_FLOATS = re.compile(r"\b(?:float|half|double)|_float|\d\.\d|\d\.f")


@dataclass(frozen=True)
class Data:
    """How a problem's inputs are made."""

    seed: int
    unusual: Unusual | None = None
    resize: bool = False
    """Whether data that the spec gives for another size is cut to fit."""
    arrays: Mapping[str, Array] = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)
    """Values in place of the usual ones. `arrays` is empty, or has every input."""
    exact_ties: bool = False
    """The inputs are such that no rounding happens, so each element has one right value."""


class Problem:
    """`config` is any valid one. `mode` is the `Workbench`'s: where the results are compared."""

    def __init__(
        self,
        setup: Setup,
        size: Size,
        config: Config,
        data: Data,
        mode: str = "host",
        expired: Expired | None = None,
    ) -> None:
        began = time.monotonic()
        self.setup, self.planner, self.size, self._data = setup, setup.planner, size, data
        check_room(setup.rig, self.planner, size, config)
        self._config, self.slots = config, self.launch(config).slots
        self._reference = Reference(setup, size, data.unusual, self._default_outputs)
        expired = expired or setup.clock.allow(_GRACE_S, _PATIENCE_S)
        self._draw(expired)
        self._tolerances = self._make_tolerances(expired)
        self._leeways: Arrays = {}
        self._rounds = False
        """Whether some output has been seen to differ by rounding."""
        expected = self.expected
        self._judged_here = bool(
            self.planner.spec.finish
            or self._reference.triples
            or expected.masks
            or expected.structs
        )
        """Whether outputs come back from the worker, to be compared on this side."""
        self.item = self._pack(mode, self.inputs, {} if self._judged_here else expected.values)
        self.seconds = time.monotonic() - began

    def _draw(self, expired: Expired) -> None:
        spec, data, scope = (
            self.planner.spec,
            self._data,
            self.planner.scope(self.size, self._config),
        )
        rng = np.random.default_rng(data.seed)
        given = data.arrays or self._reference.given_inputs(rng, expired)
        self.given = set(given)
        """The inputs that the spec's own function made."""
        # NaN matches NaN, and so proves nothing: a root or a logarithm gets positive inputs.
        for signed in (True, False):
            self.signed = signed
            self.inputs = make_inputs(
                spec, self.slots, scope, rng, given, signed=signed, resize=data.resize
            )
            self.expected = self._reference.expect(self.inputs, self.slots, expired)
            values, masks = self.expected.values, self.expected.masks
            if data.unusual is Unusual.DATA:  # what overflows depends on the order of the steps
                for name, want in values.items():
                    if not (finite := np.isfinite(want)).all():
                        masks[name] = ~finite | masks.get(name, False)
                break
            if not any(np.isnan(want.min()) for want in values.values()):
                return
        if not any(np.isfinite(want).any() for want in values.values()):
            raise SpecError(
                f"{spec.where}: reference: gives only NaN, so nothing could be checked; "
                "give the inputs a 'range' that suits it"
            )

    def _make_tolerances(self, expired: Expired) -> dict[str, Tolerance]:
        own, (values, precisions, *_) = self.planner.spec.tolerance, self.expected
        few = {n: v for n, v in values.items() if v.size < rounding.FEW and v.dtype.kind == "f"}
        scales = {}
        if few and "atol" not in own:
            scales = rounding.scales(self._rerun(expired), self.inputs, self.slots, few)
        return {
            name: tolerance_for(want, precisions[name], own, scales.get(name, 0.0))
            for name, want in values.items()
        }

    def _rerun(self, expired: Expired) -> rounding.Rerun:
        return lambda inputs, slots: self._reference.expect(inputs, slots, expired).values

    def varied(self, expired: Expired, **changes: Any) -> Problem:
        """The same, but for some inputs that are out of the ordinary."""
        changes["arrays"] = self.inputs | changes.get("arrays", {})
        data = replace(self._data, unusual=Unusual.DATA, **changes)
        return Problem(self.setup, self.size, self._config, data, expired=expired)

    def _default_outputs(self, inputs: Arrays, slots: Slots) -> Arrays:
        spec, rig = self.planner.spec, self.setup.rig
        typed = {s.name: fitted(inputs[s.name], s, spec.where) for s in slots if s.name in inputs}
        item, task = self._pack("host", typed, {}), self.task(rig, self.planner.default(self.size))
        scalars = {slot.name: slot.value for slot in slots if slot.role == "scalar"}
        task = task._replace(launch=_with_scalars(task.launch, scalars))
        try:
            keywords: Any = {"problem": item, "task": task, "timed": False, "outputs": True}
            return _unpack(
                task.launch.slots, rig.result(rig.request("trial", "reference", **keywords))
            )
        except Failure as failure:
            raise SpecError(
                f"{spec.where}: has no reference, and its default config fails: {failure}"
            ) from None
        finally:
            rig.link.drop(item.key)

    def _pack(self, mode: str, inputs: Arrays, expected: Arrays) -> Item:
        blobs: list[Array] = []

        def attach(array: Array | None) -> int | None:
            if array is None:
                return None
            blobs.append(array.reshape(-1).view(np.uint8))
            return len(blobs) - 1

        arrays = {}
        for slot in (slot for slot in self.slots if slot.role in ARRAYS):
            want = expected.get(slot.name)
            arrays[slot.name] = (
                slot.dtype,
                slot.shape,
                attach(inputs.get(slot.name)),
                attach(want),
                Tolerance() if want is None else self._tolerances[slot.name],
                poison_for(np.zeros(1, slot.dtype) if want is None else want),
            )
        return Item(f"problem:{next(_numbers)}", {"arrays": arrays, "mode": mode}, blobs)

    def launch(self, config: Config) -> Launch:
        return _with_scalars(self.planner.launch(self.size, config), self._data.scalars)

    def task(self, rig: Rig, config: Config) -> Task:
        return rig.task(self.planner.spec.source, self.planner.spec.kernel, self.launch(config))

    def start(self, rig: Rig, task: Task, pool: str = "run", **keywords: Any) -> Future[Message]:
        keywords = {"outputs": self._judged_here or self._rounds} | keywords
        return rig.request("trial", pool, problem=self.item, task=task, **keywords)

    def outputs(self, config: Config, pool: str = "run", poison: int | None = None) -> Arrays:
        """What a config leaves in its outputs, right or not."""
        rig, task = self.setup.rig, self.task(self.setup.rig, config)
        run = self.start(rig, task, pool, timed=False, outputs=True, poison=poison)
        return _unpack(task.launch.slots, rig.result(run))

    def judge(self, config: Config, reply: Message) -> None:
        """Compare the outputs that a worker sent back."""
        if not (self._judged_here or reply[1]):
            return
        slots = self.launch(config).slots
        found = self._reference.observe(config, slots, _unpack(slots, reply), self.expected)
        for name, want in self.expected.values.items():
            if found[name].size != want.size:
                raise Failure(
                    "correctness", f"{name} has shape {found[name].shape}, not {want.shape}"
                )
            got = found[name].reshape(want.shape)
            if name in self.expected.masks:
                got = np.where(self.expected.masks[name], want, got)
            first = mismatch(name, got, want, self._tolerances[name])
            if first and self._is_near(first):
                first = mismatch(name, self._excused(name, got), want, self._tolerances[name])
            if first:
                raise Failure("correctness", first.message)

    def may_excuse(self, failure: Failure) -> bool:
        """Whether a worker's mismatch may be rounding. If so, later outputs are judged here."""
        found: Any = failure.facts.get("mismatch")
        return bool(found) and self._is_near(Mismatch(*found))

    def _is_near(self, first: Mismatch) -> bool:
        name, want = first.name, self.expected.values[first.name]
        if self._data.exact_ties:
            return False
        if first.share > _COMMON and want.size > 2 and self._data.unusual is not Unusual.DATA:
            return False
        if first.got != first.got:  # most likely never written
            return False
        leeway = self._leeway(name).flat[first.at]
        near = bool(_within(first.got, want.flat[first.at], leeway, self._tolerances[name]))
        self._rounds |= near
        return near

    def _leeway(self, name: str) -> Array:
        if name not in self._leeways:
            allowed = _GRACE_S + 20 * self.seconds
            self._leeways[name] = rounding.leeway(
                self._rerun(self.setup.clock.allow(allowed, allowed)),
                self.inputs,
                self.slots,
                name,
                self.expected.values[name],
                bool(_FLOATS.search(without_comments(self.planner.spec.source))),
            )
        return self._leeways[name]

    def _excused(self, name: str, got: Array) -> Array:
        """`got`, put right wherever rounding explains it, unless that is too many places."""
        want, tolerance = self.expected.values[name], self._tolerances[name]
        near = wrong_in(got, want, tolerance) & _within(got, want, self._leeways[name], tolerance)
        count = np.count_nonzero(near)
        if (
            self._data.unusual is Unusual.DATA
            or count <= max(2, _RARE * want.size)
            or (count <= _COMMON * want.size and name in self._inexact_by_default)
        ):
            return np.where(near, want, got)
        return got

    @cached_property
    def _inexact_by_default(self) -> set[str]:
        """The outputs in which the default config, too, has more than a rare element off."""
        with suppress(Failure, SpecError):
            config = self.planner.default(self.size)
            slots, values = self.launch(config).slots, self.expected.values
            found = self._reference.observe(config, slots, self.outputs(config), self.expected)
            wrong = (mismatch(n, found[n], values[n], self._tolerances[n]) for n in values)
            return {first.name for first in wrong if first and _RARE / 2 < first.share <= _COMMON}
        return set()

    def check(
        self,
        config: Config,
        pool: str = "run",
        *,
        again: bool = True,
        expired: Expired | None = None,
        **keywords: Any,
    ) -> None:
        """One untimed launch, and `again` after a failure that may pass. Raises unless it is right."""
        rig = self.setup.rig
        while True:
            try:
                run = self.start(rig, self.task(rig, config), pool, timed=False, **keywords)
                return self.judge(config, rig.result(run, expired))
            except Failure as failure:
                if again and failure.may_pass:
                    again = False
                elif not self.may_excuse(failure):
                    raise

    def close(self) -> None:
        """Free its arrays in the workers. They are sent again if it is used again."""
        self.setup.rig.link.drop(self.item.key)


def _within(got: Any, want: Any, leeway: Any, tolerance: Tolerance) -> Any:
    with np.errstate(all="ignore"):
        off = np.abs(np.subtract(got, want, dtype=np.float64))
        usual = tolerance.atol + tolerance.rtol * np.abs(want, dtype=np.float64)
        return (leeway > 0) & ((off <= leeway + usual) | np.isinf(leeway))


def _with_scalars(launch: Launch, scalars: Mapping[str, Any]) -> Launch:
    slots = (s._replace(value=scalars[s.name]) if s.name in scalars else s for s in launch.slots)
    return launch._replace(slots=tuple(slots)) if scalars else launch


def _unpack(slots: Slots, reply: Message) -> Arrays:
    outputs = [slot for slot in slots if slot.role in OUTPUTS]
    if [len(blob) for blob in reply[1]] != [slot.nbytes for slot in outputs]:
        raise Failure("runtime", "the worker sent outputs of the wrong size")
    return {
        s.name: b.view(s.dtype).reshape(s.shape) for s, b in zip(outputs, reply[1], strict=True)
    }
