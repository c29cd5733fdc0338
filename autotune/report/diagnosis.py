"""The text of `devices`, `bench`, `doctor` and the `db` commands."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from autotune.model.device import Device
from autotune.model.trial import show
from autotune.report.terminal import device_rows, duration, gain, rate, section, table

if TYPE_CHECKING:
    from autotune.db.upkeep import Row
    from autotune.model.measurement import Verdict

Facts = Mapping[str, Any]


def devices(found: Sequence[Device], default: int | None) -> str:
    rows = [
        (
            f"{at}{'*' * (at == default)}",
            d.kind,
            d.device_name.strip(),
            d.platform_name,
            f"{d.hardware}/{d.driver}",
        )
        for at, d in enumerate(found)
    ]
    return table(
        [("#", "kind", "device", "platform", "database folder"), *rows]
    ) + "\n* the default" * (default is not None)


def _title(facts: Facts) -> str:
    return f"{facts['kernel']} {show(facts['size'])}"


def _findings(facts: Facts) -> list[tuple[str, object]]:
    return [("finding", textwrap.fill(text, 76)) for text in facts["findings"]]


def bench(facts: Facts) -> str:
    rows: list[tuple[str, object]] = [
        ("config", f"{show(facts['config'])} ({facts['match']})"),
        ("failure", facts.get("failure")),
    ]
    if "time_ms" in facts:
        ceilings = facts["ceilings"]
        rows += [
            ("time", duration(facts["time_ms"])),
            ("speed-up", gain(facts["speedup"], facts["interval"], facts["baseline_ms"])),
            (
                "bandwidth",
                (
                    f"{rate(facts['gbs'])} GB/s, {facts['bandwidth_share']:.0%} of a copy's "
                    f"{rate(ceilings['bandwidth_gbs'])}"
                ),
            ),
            (
                "arithmetic",
                facts["gflops"]
                and (
                    f"{rate(facts['gflops'])} GFLOP/s, "
                    f"{facts['arithmetic_share']:.0%} of the peak {rate(ceilings['gflops'])}"
                ),
            ),
        ]
    return section(_title(facts), rows)


def device(found: Device, facts: Facts) -> str:
    real = " to ".join(
        f"{mhz:.0f}"
        for mhz in dict.fromkeys(facts["real_clock_mhz"][:1] + facts["real_clock_mhz"][-1:])
    )
    agreement = (
        f" (events span {facts['timer_agreement']:.0%} of the host's time)"
        if facts["timer_agreement"] is not None
        else ""
    )
    sizes = " x ".join(map(str, found.max_work_item_sizes))
    rows: list[tuple[str, object]] = [
        *device_rows(found),
        (
            "limits",
            (
                f"{found.max_work_group_size} work items ({sizes}), "
                f"{found.local_mem_size >> 10} KiB of local memory"
            ),
        ),
        ("bandwidth", f"{rate(facts['bandwidth_gbs'])} GB/s"),
        ("arithmetic", f"{rate(facts['gflops'])} GFLOP/s in float32"),
        ("launch", f"{duration(facts['launch_us'] / 1e3)} from enqueue to done"),
        ("build", f"{duration(facts['build_ms'])} for a trivial kernel"),
        ("timer", ("honest" if facts["timer_honest"] else "not to be trusted") + agreement),
        (
            "clock",
            f"reported {found.max_clock_mhz} MHz; "
            + (f"sysfs says {real} MHz" if real else "sysfs does not tell"),
        ),
        ("steadiness", f"slow launches take {facts['slowdown']:.2f} times as long as fast ones"),
    ]
    return section("device", rows + (_findings(facts) or [("findings", "none")]))


def kernel(found: Device, facts: Facts) -> str:
    rows = [*device_rows(found), ("config", f"{show(facts['config'])} ({facts['match']})")]
    if "max_group" in facts:
        untold = "the driver does not tell"
        rows += [
            (
                "work group",
                (
                    f"at most {facts['max_group']} for this kernel; "
                    f"the device allows {found.max_work_group_size}"
                ),
            ),
            ("required size", facts["required_group"]),
            ("local memory", f"{facts['local_bytes']} of {found.local_mem_size} bytes"),
            ("private memory", f"{facts['private_bytes']} bytes per work item (a hint only)"),
            ("registers", facts["registers"] or untold),
            ("spills", untold if facts["spill_bytes"] is None else f"{facts['spill_bytes']} bytes"),
        ]
    if "kernel_ms" in facts:
        rows += [
            ("kernel time", f"{duration(facts['kernel_ms'])} by {facts['timer']}"),
            (
                "wall time",
                (
                    f"{duration(facts['wall_ms'])}, "
                    f"of which the kernel is {facts['kernel_ms'] / facts['wall_ms']:.0%}"
                ),
            ),
            (
                "drift",
                " ".join(f"{part:.2f}" for part in facts["drift"])
                + " (over the run; 1 is its fastest)",
            ),
        ]
    rows.append(("result", facts.get("failure", "correct")))
    return section(_title(facts), rows + _findings(facts))


def entries(rows: Iterable[Row]) -> str:
    lines = [
        (
            s.kernel,
            show(e.size),
            s.path.parent,
            duration(e.time_ms),
            f"{e.speedup:.2f}x",
            e.date[:10],
        )
        for s, e in rows
    ]
    return (
        table([("kernel", "size", "device/driver", "time", "speed-up", "date"), *lines])
        if lines
        else "no entries"
    )


def entry(row: Row) -> str:
    sheet, e = row
    rows = [
        *device_rows(sheet.device),
        ("config", show(e.config)),
        ("time", f"{duration(e.time_ms)}, spread {e.spread:.1%}"),
        ("speed-up", gain(e.speedup, e.interval, e.baseline_ms)),
        ("baseline", show(e.baseline)),
        ("other sizes", "none" if e.lend is None else show(e.lend)),
        ("runners-up", "\n".join(map(show, e.runners_up))),
        ("measured", f"{e.date} by autotune {e.autotune}; {e.types}; source {e.source}"),
    ]
    return section(f"{sheet.kernel} {show(e.size)}", rows)


def difference(old: Row | None, new: Row | None) -> str:
    return table(
        (
            sign,
            row,
            duration(row.entry.time_ms),
            f"{row.entry.speedup:.2f}x",
            show(row.entry.config),
        )
        for sign, row in (("-", old), ("+", new))
        if row
    )


def verdicts(found: Sequence[Verdict]) -> str:
    lines = [
        (
            v.kernel,
            show(v.size),
            v.status,
            duration(v.stored_ms),
            duration(v.time_ms) if v.time_ms else "",
            v.detail,
        )
        for v in found
    ]
    return (
        table([("kernel", "size", "verdict", "stored", "now", ""), *lines])
        if lines
        else "no current entries for this hardware"
    )
