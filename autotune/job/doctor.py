"""Why a device or a kernel is slow, or fails."""

from __future__ import annotations

from statistics import median
from typing import Any

import numpy as np

from autotune.db import store
from autotune.job.audit import best_known, measure_ceilings, problem_on
from autotune.job.lint import lint
from autotune.job.winner import timer_for
from autotune.opencl.failure import Failure
from autotune.spec.model import Spec
from autotune.spec.plan import Planner
from autotune.trial import Config, Size, show
from autotune.verify.problem import Problem
from autotune.worker.rig import Rig

_MAX_FLOPS_PER_CYCLE = 2048
"""For one compute unit. The widest GPUs do 256 to 512."""
_UNSTEADY = 1.25
_WATCH_MS = 1000.0


def examine_device(rig: Rig) -> dict[str, Any]:
    device, facts = rig.device, measure_ceilings(rig, full=True)
    return facts | {
        "reported_clock_mhz": device.max_clock_mhz,
        "findings": device_findings(device.max_clock_mhz, device.compute_units, facts),
    }


def device_findings(clock_mhz: int, units: int, facts: dict[str, Any]) -> list[str]:
    findings, real = [], facts["real_clock_mhz"]
    too_fast = facts["gflops"] * 1e3 > _MAX_FLOPS_PER_CYCLE * units * clock_mhz
    if clock_mhz < 50 or too_fast or (real and not 0.5 < max(real) / clock_mhz < 2):
        findings.append(
            f"The reported clock of {clock_mhz} MHz is implausible. "
            "Drivers often put a placeholder "
            f"there; it does not slow anything. This device measures {facts['gflops']:.3g} GFLOP/s."
        )
    if not facts["timer_honest"]:
        findings.append(
            "Event times disagree with the host's clock, so autotune times by the host's."
        )
    if facts["slowdown"] > _UNSTEADY or len(real) > 1:
        findings.append(
            f"The same kernel's time varied {facts['slowdown']:.2f}-fold: "
            "the clock changes, or other "
            "work shares the device. Compare only times that were taken interleaved."
        )
    return findings


def examine_kernel(
    rig: Rig, spec: Spec, size: Size, db: store.PathLike | None, changes: dict[str, Any]
) -> dict[str, Any]:
    """The limits, check and timing of the best known config, with any `changes` made to it."""
    planner = Planner(spec, rig.device)
    tuned = best_known(rig, planner, size, db)
    config = planner.changed(tuned.config, changes)
    facts: dict[str, Any] = {"kernel": spec.name, "size": size, "config": config, "findings": []}
    facts["match"] = "given" if changes else tuned.match
    lint(rig, planner, size, tuned.config)
    with problem_on(rig, planner, size, tuned.config, tuned.cleared) as problem:
        try:
            if rule := planner.broken_rule(size, config):
                raise Failure("constraints", f"{show(config)} breaks {rule}")
            _examine_build(rig, problem, config, facts)
            problem.check(config)
            _examine_timing(rig, problem, config, facts)
        except Failure as failure:
            facts["failure"] = f"{failure.status}: {failure}"
    return facts


def _examine_build(rig: Rig, problem: Problem, config: Config, facts: dict[str, Any]) -> None:
    device, task = rig.device, problem.task(rig, config)
    # NVIDIA tells registers only when it compiles, so its cache must not know the source.
    salt = (
        f"\nconstant int autotune_{np.random.default_rng().integers(1 << 60)} = 0;"
        * device.is_nvidia
    )
    spec = problem.planner.spec
    facts |= rig.call("build", task=rig.task(spec.source + salt, spec.kernel, task.launch))[
        "resources"
    ]
    facts["local_bytes"] += sum(slot.nbytes for slot in task.launch.slots if slot.role == "local")
    if facts["max_group"] < device.max_work_group_size:
        facts["findings"].append(
            f"The device allows {device.max_work_group_size} work items in a group, but this build "
            f"says {facts['max_group']}. "
            + (
                "NVIDIA's figure is cautious: registers set the real limit."
                if device.is_nvidia
                else "A larger local size fails, on Mali perhaps only in the event's status. The "
                "limit falls as a kernel needs more registers: "
                "try narrower vectors or less unrolling."
            )
        )
    if facts["spill_bytes"]:
        facts["findings"].append(
            f"Each work item spills {facts['spill_bytes']} bytes of registers to memory."
        )


def _examine_timing(rig: Rig, problem: Problem, config: Config, facts: dict[str, Any]) -> None:
    rounds = timer_for(problem)
    count = int(np.clip(_WATCH_MS / max(median(rounds([config], 2)[0]), 0.1), 6, 2000))
    samples = rounds([config], count)[0]
    parts = [median(part) for part in np.array_split(samples, min(10, count // 2))]
    reply = rig.call(
        "overhead", problem=problem.item, task=problem.task(rig, config), count=min(count, 25)
    )
    kernel_ms, overhead_ms = median(samples), reply["overhead_ms"]
    facts |= {"kernel_ms": kernel_ms, "wall_ms": kernel_ms + overhead_ms, "timer": reply["timer"]}
    facts["drift"] = [float(part / min(parts)) for part in parts]
    if overhead_ms > kernel_ms:
        facts["findings"].append(
            "The driver takes longer than the kernel: give each launch more work, "
            "or wait less often."
        )
    if max(facts["drift"]) > _UNSTEADY:
        facts["findings"].append(
            "The kernel's time drifted, so cycles at the nominal clock will not add up to it."
        )
