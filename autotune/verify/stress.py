"""A config that is right on a problem, tried with other data and with other leftovers in memory."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from autotune.backend.bench.compare import other_poisons
from autotune.backend.connection import Pool
from autotune.backend.protocol import Check
from autotune.clock import Expired
from autotune.errors import SpecError
from autotune.model.failure import Failure, Status
from autotune.model.plan import Plan, Role, Slot, Step
from autotune.model.trial import Config, show
from autotune.verify.functions import TooSlowError
from autotune.verify.problem import Problem, pack
from autotune.verify.wide import Variant

_LITTER = """kernel void litter(global uint *sum, uint bits) {
    local volatile uint words[WORDS];
    for (int i = 0; i < WORDS; i++) words[i] = bits;
    if (words[get_group_id(0) % WORDS] != bits) *sum = 0;
}"""
_LITTER_BITS = 0xFFFFFFFF, 0x7F7F7F7F


def check_leftovers(problem: Problem, config: Config) -> None:
    """One poison is not enough: `fmax` ignores a NaN, and a minimum a huge number."""
    outputs = [slot.name for slot in problem.sample.slots if slot.role in (Role.OUT, Role.SCRATCH)]
    try:
        for poison in range(len(other_poisons(""))) if outputs else ():
            fault = "its output", f", or give {' or '.join(outputs)} the role inout"
            if any(slot.role == Role.SCRATCH for slot in problem.sample.slots):
                fault = "its output or scratch", ", or give it the role inout or 'fill: 0'"
            problem.check(config, poison=poison)
        if re.search(r"\b(__)?local\s+[\w\s*]+[\[;,)]", problem.planner.spec.source):
            for bits in _LITTER_BITS:
                fault = "local memory", ""
                _litter(problem, bits)
                problem.check(config)
    except Failure as failure:
        if failure.status != Status.WRONG:
            raise
        message = f"it depends on what {fault[0]} held before: {failure}. "
        message += f"Write each element before reading it{fault[1]}"
        raise Failure(Status.WRONG, message, family=True) from None


def _litter(problem: Problem, bits: int) -> None:
    """Leave this in each compute unit's local memory, as another program's kernel might."""
    connection, device = problem.setup.connection, problem.planner.device
    slots = Slot("sum", Role.OUT, "uint32", (1,)), Slot("bits", Role.SCALAR, "uint32", value=bits)
    step = Step("litter", ("sum", "bits"), (64 * max(device.compute_units, 1),), (1,))
    plan = Plan((f"-DWORDS={min(device.local_mem_size, 1 << 16) // 4 - 16}",), slots, (step,))
    item = pack(slots, {}, {}, {})
    with suppress(Failure):
        connection.call(Check(connection.task(_LITTER, plan), outputs=True), item)
    connection.release(item)


@dataclass
class Stress:
    """Tries variants of the data, and gathers what they show of any config."""

    telling: set[str] = field(default_factory=set)
    """The variants that have shown a fault."""
    heeded: set[str] = field(default_factory=set)
    """The arguments with other values of which a config has been right."""
    too_wide: dict[str, str] = field(default_factory=dict)
    """The arguments with other values of which the baseline has been wrong, and how."""
    _endless: set[str] = field(default_factory=set)

    def run(
        self,
        usual: Problem,
        variants: Iterable[Variant],
        config: Config,
        baseline: Config,
        expired: Expired,
        pool: Pool = Pool.RUN,
    ) -> bool:
        """Whether there was time for all. Raises `Failure` if only `config` is wrong on one."""
        for variant in variants:
            if expired():
                return False
            if self._endless.isdisjoint(variant.names) and (variant.plain or config != baseline):
                try:
                    self._try(usual, variant, config, baseline, pool)
                except TooSlowError:  # they count rounds of a loop, and the next values are larger
                    self._endless.update(variant.names)
                except SpecError:  # the reference is not for such data
                    continue
        return True

    def _try(
        self, usual: Problem, variant: Variant, config: Config, baseline: Config, pool: Pool
    ) -> None:
        is_scalar = variant.names[0] not in usual.sample.inputs
        if is_scalar and not usual.planner.spec.reference:
            return
        problem = usual.varied(usual.patience(), **variant.changes())
        before, after = usual.sample.expected.values, problem.sample.expected.values
        if is_scalar and all(np.array_equal(before[n], after.get(n, ()), True) for n in before):
            return  # the reference does not heed it
        if is_scalar and problem.seconds > 0.2 + 10 * usual.seconds:
            self._endless.update(variant.names)
        try:
            with suppress(Failure):
                problem.check(config, pool, again=False)
                return self.heeded.update(variant.names)
            if self._passes(problem, variant, baseline, pool):
                problem.check(config, pool)
        except Failure as failure:
            self.telling.add(variant.label)
            message = f"{_where(variant, problem)}, where the baseline is right: {failure}. "
            message += f"If your data is never like that, {variant.mend}"
            raise Failure(Status.WRONG, message, family=True) from None
        finally:
            problem.close()

    def _passes(self, problem: Problem, variant: Variant, baseline: Config, pool: Pool) -> bool:
        try:
            problem.check(baseline, pool, again=False)
        except Failure as failure:
            if failure.status == Status.TIMEOUT:
                raise TooSlowError(str(failure)) from None
            if failure.status == Status.WRONG and variant.plain:
                note = f"the baseline is wrong {_where(variant, problem)}: {failure}. "
                note += f"If your data is never like that, {variant.mend}"
                self.too_wide = dict.fromkeys(variant.names, note) | self.too_wide
            return False
        return True


def _where(variant: Variant, problem: Problem) -> str:
    return variant.label + f" at {show(problem.size)}" * bool(problem.size)
