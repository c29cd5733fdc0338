"""A spec at one size with one set of inputs: all that is needed to check a config."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from autotune.backend import protocol
from autotune.backend.bench.compare import Array, Tolerance, poison_for
from autotune.backend.connection import Pool
from autotune.backend.protocol import Check, Checked, Held, Item, Task
from autotune.clock import Expired
from autotune.errors import SpecError
from autotune.model.failure import Failure, Status
from autotune.model.plan import ARRAYS, OUTPUTS, Plan, Slot
from autotune.model.trial import Config, Size, key_of
from autotune.spec.members import derived, packed
from autotune.spec.model import Arg
from autotune.spec.planner import Planner
from autotune.spec.source import without_comments
from autotune.spec.space import default_config
from autotune.spec.views import to_memory
from autotune.verify import rounding, standin
from autotune.verify.child import Unusual
from autotune.verify.inputs import fitted
from autotune.verify.judge import Judge
from autotune.verify.reference import Arrays, Reference, Slots
from autotune.verify.room import check_room
from autotune.verify.sample import Data, Sample, draw_sample
from autotune.verify.setup import Setup

_numbers = itertools.count()
GRACE_S, PATIENCE_S = 5.0, 1800.0
"""The least and the most that a reference gets."""
_FLOATS = re.compile(r"\b(?:float|half|double)|_float|\d\.\d|\d\.f")


def make_problem(
    setup: Setup,
    size: Size,
    config: Config,
    data: Data,
    expired: Expired | None = None,
    resident: bool = False,
) -> Problem:
    """`config` is any valid one. `resident` is for many trials: they are compared on the device."""
    began, planner = time.monotonic(), setup.planner
    if (spec := planner.spec).recorded and (size not in spec.sizes or data.scalars):
        raise SpecError(f"{spec.where}: is recorded, so it can be checked only as it is written")
    plan = _plan_with(planner, size, config, data.scalars)
    check_room(setup.connection, planner, size, plan)
    reference = Reference(setup, size, data.unusual, partial(_default_outputs, setup, size))
    expired = expired or setup.clock.allow(GRACE_S, PATIENCE_S)
    sample = draw_sample(reference, plan.slots, planner.scope(size, config), data, expired)
    seconds, plans = time.monotonic() - began, dict[object, Plan]({key_of(config): plan})
    return Problem(setup, size, config, data, reference, sample, resident, seconds, plans)


@dataclass(frozen=True, eq=False)
class Problem:
    setup: Setup
    size: Size
    config: Config
    data: Data
    reference: Reference
    sample: Sample
    resident: bool
    seconds: float
    """What it took to make."""
    _plans: dict[object, Plan]

    @property
    def planner(self) -> Planner:
        return self.setup.planner

    @cached_property
    def _judged_here(self) -> bool:
        """Whether outputs always come back from the worker, which cannot compare them."""
        expected, slots = self.sample.expected, self.sample.slots
        partly = self.reference.triples or expected.masks or expected.structs or expected.untouched
        foreign = any(s.role in OUTPUTS and s.element in ("bfloat16", "bool") for s in slots)
        return bool(self.planner.spec.finish or partly or foreign)

    @cached_property
    def item(self) -> Item:
        slots, inputs, _, expected, tolerances = self.sample
        wanted = {} if self._judged_here else expected.values
        return pack(slots, inputs, wanted, tolerances, self.resident, self.planner.spec.recorded)

    @cached_property
    def _judge(self) -> Judge:
        @cache
        def leeway(name: str) -> Array:
            allowed, (slots, inputs, _, expected, _) = GRACE_S + 20 * self.seconds, self.sample
            rerun = self.reference.rerun(self.setup.clock.allow(allowed, allowed))
            in_floats = bool(_FLOATS.search(without_comments(self.planner.spec.source)))
            return rounding.leeway(rerun, inputs, slots, name, expected.values[name], in_floats)

        @cache
        def by_default() -> Arrays:
            with suppress(Failure, SpecError):
                config = default_config(self.planner, self.size)
                return self._observe(config, self.outputs(config))
            return {}

        return Judge(self.sample, self.data, leeway, by_default, self.planner.spec.recorded)

    def _observe(self, config: Config, outputs: Arrays) -> Arrays:
        self._judge.leave_untouched(outputs)
        return self.reference.observe(
            config, self.plan(config).slots, outputs, self.sample.expected
        )

    def patience(self) -> Expired:
        """For its reference on other data, which may send that into an endless loop."""
        return self.setup.clock.allow(1 + 2 * self.seconds, 2 + 10 * self.seconds)

    def varied(self, expired: Expired, **changes: Any) -> Problem:
        """The same, but for some inputs that are out of the ordinary."""
        changes["arrays"] = self.sample.inputs | changes.get("arrays", {})
        data = replace(self.data, unusual=Unusual.DATA, **changes)
        return make_problem(self.setup, self.size, self.config, data, expired)

    def plan(self, config: Config) -> Plan:
        if (key := key_of(config)) not in self._plans:
            self._plans[key] = _plan_with(self.planner, self.size, config, self.data.scalars)
        return self._plans[key]

    def task(self, config: Config) -> Task:
        return self.setup.connection.task(self.planner.spec.source, self.plan(config))

    def request(self, task: Task, poison: int | None = None) -> Check:
        return Check(task, outputs=self._judged_here or self._judge.seen_rounding, poison=poison)

    def start(self, config: Config, pool: Pool = Pool.RUN) -> Future[Checked]:
        return self.setup.connection.submit(self.request(self.task(config)), self.item, pool)

    def outputs(self, config: Config, poison: int | None = None) -> Arrays:
        """What a config leaves in its outputs, right or not."""
        request = Check(self.task(config), outputs=True, poison=poison)
        return _unpack(request.task.plan, self.setup.connection.call(request, self.item))

    def judge(self, config: Config, reply: Checked) -> None:
        """Compare the outputs that a worker sent back."""
        if self._judged_here or reply.blobs:
            self._judge.compare(self._observe(config, _unpack(self.plan(config), reply)))

    def may_excuse(self, failure: Failure) -> bool:
        """Whether a worker's mismatch may be rounding. If so, later outputs are judged here."""
        return failure.mismatch is not None and self._judge.may_be_rounding(failure.mismatch)

    def check(
        self,
        config: Config,
        pool: Pool = Pool.RUN,
        *,
        again: bool = True,
        poison: int | None = None,
        expired: Expired | None = None,
        **deadlines: float,
    ) -> None:
        """One untimed launch, and `again` after a failure that may pass. Raises unless it is right."""
        connection = self.setup.connection
        while True:
            try:
                request = self.request(self.task(config), poison)
                run = connection.submit(request, self.item, pool, **deadlines)
                return self.judge(config, connection.result(run, expired))
            except Failure as failure:
                if again and not failure.will_recur:
                    again = False
                elif not self.may_excuse(failure):
                    raise

    def is_right(self, config: Config) -> bool:
        with suppress(Failure):
            self.check(config)
            return True
        return False

    def rounds(self, configs: Sequence[Config], count: int) -> list[list[float]]:
        """So many samples of each of these checked configs, taken in turn."""
        request = protocol.Rounds(tuple(map(self.task, configs)), count, next(_numbers))
        return list(map(list, self.setup.connection.call(request, self.item)))

    def close(self) -> None:
        self.setup.connection.release(self.item)


def pack(
    slots: Slots,
    inputs: Arrays,
    expected: Arrays,
    tolerances: Mapping[str, Tolerance],
    resident: bool = False,
    private: bool = False,
) -> Item:
    blobs: list[Array] = []

    def attach(slot: Slot, array: Array | None) -> int | None:
        if array is None:
            return None
        blobs.append(to_memory(slot, array))
        return len(blobs) - 1

    held = []
    for slot in (slot for slot in slots if slot.role in ARRAYS):
        want = expected.get(slot.name)
        places = attach(slot, inputs.get(slot.name)), attach(slot, want)
        poison = poison_for(np.zeros(1, slot.dtype) if want is None else want)
        tolerance = Tolerance() if want is None else tolerances[slot.name]
        held.append(Held(slot.name, slot.dtype, slot.shape, *places, tolerance, poison))
    return Item(f"problem:{next(_numbers)}", protocol.Arrays(tuple(held), resident, private), blobs)


def _default_outputs(setup: Setup, size: Size, inputs: Arrays, slots: Slots) -> standin.Outputs:
    """`slots` may be another config's. Only the scalars that are no config's to choose carry over."""
    planner, spec, connection = setup.planner, setup.planner.spec, setup.connection
    typed = {s.name: fitted(inputs[s.name], s, spec.where) for s in slots if s.name in inputs}
    pairs = zip(spec.args, slots, strict=True)
    scalars = {slot.name: slot.value for arg, slot in pairs if arg.may_be_overridden}
    plan = _plan_with(planner, size, default_config(planner, size), scalars)
    item = pack(plan.slots, typed, {}, {}, private=spec.recorded)
    task = connection.task(spec.source, plan)

    def run(poison: int | None) -> Arrays:
        request = Check(task, outputs=True, poison=poison)
        return _unpack(plan, connection.call(request, item, Pool.REFERENCE))

    try:
        return standin.outputs_of(run, plan.slots, spec.where)
    except Failure as failure:
        why = f"has no reference, and its default config fails: {failure}"
        raise SpecError(f"{spec.where}: {why}") from None
    finally:
        connection.release(item)


def _plan_with(planner: Planner, size: Size, config: Config, scalars: Mapping[str, Any]) -> Plan:
    """With other values of scalars. The members of a struct that follow from the spec stay."""

    def changed(arg: Arg, slot: Slot) -> Slot:
        value = scalars.get(slot.name, slot.value)
        if slot.name in scalars and arg.members:
            value = packed(arg, derived(arg, slot.value), value)
        return slot._replace(value=value)

    plan = planner.plan(size, config)
    return plan._replace(slots=(*map(changed, planner.spec.args, plan.slots),)) if scalars else plan


def _unpack(plan: Plan, reply: Checked) -> Arrays:
    outputs = [slot for slot in plan.slots if slot.role in OUTPUTS]
    if [len(blob) for blob in reply.blobs] != [slot.nbytes for slot in outputs]:
        raise Failure(Status.CRASH, "the worker sent outputs of the wrong size")
    return {
        s.name: b.view(s.dtype).reshape(s.shape) for s, b in zip(outputs, reply.blobs, strict=True)
    }
