"""Why a device or a kernel is slow, or fails."""

from __future__ import annotations

import os
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from autotune.backend.connection import Connection
from autotune.backend.protocol import Build, MeasureOverhead
from autotune.diagnose.bench import best_known, measure_ceilings, problem_on
from autotune.model.failure import Failure, Status
from autotune.model.plan import Role
from autotune.model.trial import Config, Size, show
from autotune.spec.model import Spec
from autotune.spec.planner import Planner
from autotune.tuning.lint import lint
from autotune.tuning.winner import timer_for
from autotune.verify.problem import Problem

_MAX_FLOPS_PER_CYCLE = 2048
"""For one compute unit. The widest GPUs do 256 to 512."""
_UNSTEADY = 1.25
_WATCH_MS = 1000.0


def examine_device(connection: Connection) -> dict[str, Any]:
    device, facts = connection.device, measure_ceilings(connection, full=True)
    findings = device_findings(device.max_clock_mhz, device.compute_units, facts)
    facts |= {"reported_clock_mhz": device.max_clock_mhz, "findings": findings}
    return _with_heat(connection, facts)


def _with_heat(connection: Connection, facts: dict[str, Any]) -> dict[str, Any]:
    if not (reading := connection.sense()):
        return facts
    if reading.throttled:
        facts["findings"].append(
            "The device is throttled, so these figures are low. Take off its case, turn off its "
            "screen, and let it cool."
        )
    state = {"throttled": reading.throttled, "summary": str(reading)}
    return facts | {"heat": reading._asdict() | state}


def device_findings(clock_mhz: int, units: int, facts: dict[str, Any]) -> list[str]:
    findings, real = [], facts["real_clock_mhz"]
    too_fast = facts["gflops"] * 1e3 > _MAX_FLOPS_PER_CYCLE * units * clock_mhz
    if clock_mhz < 50 or too_fast or (real and not 0.5 < max(real) / clock_mhz < 2):
        findings.append(
            f"The reported clock of {clock_mhz} MHz is implausible. Drivers often put a placeholder "
            f"there; it does not slow anything. This device measures {facts['gflops']:.3g} GFLOP/s."
        )
    if not facts["timer_honest"]:
        findings.append("Event times disagree with the host's clock, so autotune uses the host's.")
    if facts["slowdown"] > _UNSTEADY or len(real) > 1:
        findings.append(
            f"The same kernel's time varied {facts['slowdown']:.2f}-fold: the clock changes, or other "
            "work shares the device. Compare only times that were taken interleaved."
        )
    return findings


def examine_kernel(
    connection: Connection, spec: Spec, size: Size, db: Path | None, changes: dict[str, str]
) -> dict[str, Any]:
    """The limits, check and timing of the best known config, with any `changes` made to it."""
    planner = Planner(spec, connection.device)
    tuned = best_known(connection, planner, size, db)
    config = planner.changed(tuned.config, changes)
    facts: dict[str, Any] = {"kernel": spec.name, "size": size, "config": config, "findings": []}
    facts["match"] = "given" if changes else tuned.match
    lint(connection, planner, size, tuned.config)
    with problem_on(connection, planner, size, tuned.config, tuned.cleared) as problem:
        try:
            if rule := planner.broken_rule(size, config):
                raise Failure(Status.REFUSED, f"{show(config)} breaks {rule}")
            _examine_build(problem, config, facts)
            problem.check(config)
            _examine_timing(problem, config, facts)
        except Failure as failure:
            facts["failure"] = f"{failure.status}: {failure}"
    return _with_heat(connection, facts)


def _examine_build(problem: Problem, config: Config, facts: dict[str, Any]) -> None:
    connection, source = problem.setup.connection, problem.planner.spec.source
    device, plan, note = connection.device, problem.plan(config), facts["findings"].append
    if device.profile.report_option:  # it reports only on a source that its cache does not know
        source += f"\nconstant int autotune_{os.urandom(8).hex()} = 0;"
    built = connection.call(Build(connection.task(source, plan))).resources
    facts["kernels"] = {name: own._asdict() for name, own in zip(plan.kernels, built, strict=True)}
    for name, own in facts["kernels"].items():
        steps = (plan.args_of(step) for step in plan.steps if step.kernel == name)
        tiles = (sum(slot.nbytes for slot in args if slot.role == Role.LOCAL) for args in steps)
        own["local_bytes"] += max(tiles)
    facts |= min(facts["kernels"].values(), key=lambda k: (k["max_group"], -k["local_bytes"]))
    if (limit := facts["max_group"]) < (allowed := device.max_work_group_size):
        why = (
            "NVIDIA's figure is cautious: registers set the real limit."
            if device.profile.understates_group_limit
            else "A larger local size fails, on Mali perhaps only in the event's status. The limit "
            "falls as a kernel needs more registers: try narrower vectors or less unrolling."
        )
        note(f"The device allows {allowed} work items in a group; this build says {limit}. {why}")
    if facts["spill_bytes"]:
        note(f"Each work item spills {facts['spill_bytes']} bytes of registers to memory.")


def _examine_timing(problem: Problem, config: Config, facts: dict[str, Any]) -> None:
    rounds, note = timer_for(problem, even_if_hot=True), facts["findings"].append
    count = int(np.clip(_WATCH_MS / max(median(rounds([config], 2)[0]), 0.1), 6, 2000))
    samples = rounds([config], count)[0]
    parts = [median(part) for part in np.array_split(samples, min(10, count // 2))]
    request = MeasureOverhead(problem.task(config), min(count, 25))
    reply = problem.setup.connection.call(request, problem.item)
    kernel_ms, overhead_ms = median(samples), reply.overhead_ms
    facts |= {"kernel_ms": kernel_ms, "wall_ms": kernel_ms + overhead_ms, "timer": reply.timer}
    facts["drift"] = [float(part / min(parts)) for part in parts]
    if overhead_ms > kernel_ms:
        note("The driver takes longer than the kernel: give a launch more work, or wait less.")
    if max(facts["drift"]) > _UNSTEADY:
        note("The kernel's time drifted, so cycles at the nominal clock will not add up to it.")
