"""The text of `devices`, `bench`, `doctor` and the `db` commands."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from autotune.model.device import Device
from autotune.model.trial import show
from autotune.report.terminal import device_rows, duration, gain, joules, rate, section, table

if TYPE_CHECKING:
    from autotune.db.upkeep import Row
    from autotune.model.measurement import Verdict

Facts = Mapping[str, Any]


def _listing(header: Sequence[str], rows: Sequence[Sequence[object]], empty: str = "") -> str:
    return table([header, *rows]) if rows else empty


def _section(title: str, rows: Facts, findings: Iterable[str] = ()) -> str:
    wrapped = (("finding", textwrap.fill(text, 76)) for text in findings)
    return section(title, [*rows.items(), *wrapped])


def _title(facts: Facts) -> str:
    return f"{facts['kernel']} {show(facts['size'])}"


def devices(found: Sequence[Device], default: int | None) -> str:
    rows = []
    for at, d in enumerate(found):
        index, folder = f"{at}{'*' * (at == default)}", f"{d.hardware}/{d.driver}"
        rows.append((index, d.kind, d.device_name.strip(), d.platform_name, folder))
    header = "#", "kind", "device", "platform", "database folder"
    return _listing(header, rows) + "\n* the default" * (default is not None)


def bench(facts: Facts) -> str:
    rows = {"config": f"{show(facts['config'])} ({facts['match']})"}
    if "failure" in facts:
        return _section(_title(facts), rows | {"failure": facts["failure"]})
    copy, peak = rate(facts["ceilings"]["bandwidth_gbs"]), rate(facts["ceilings"]["gflops"])
    rows["time"] = duration(facts["time_ms"])
    rows["speed-up"] = gain(facts["speedup"], facts["interval"], facts["baseline_ms"])
    share = facts["bandwidth_share"]
    rows["bandwidth"] = f"{rate(facts['gbs'])} GB/s, {share:.0%} of a copy's {copy}"
    if share := facts["arithmetic_share"]:
        rows["arithmetic"] = f"{rate(facts['gflops'])} GFLOP/s, {share:.0%} of the peak {peak}"
    return _section(_title(facts), rows)


def device(found: Device, facts: Facts) -> str:
    clocks, timer = facts["real_clock_mhz"], ("not to be trusted", "honest")[facts["timer_honest"]]
    real = " to ".join(f"{mhz:.0f}" for mhz in dict.fromkeys(clocks[:1] + clocks[-1:]))
    sysfs = f"says {real} MHz" if real else "does not tell"
    if facts["timer_agreement"] is not None:
        timer += f" (events span {facts['timer_agreement']:.0%} of the host's time)"
    sizes, kib = " x ".join(map(str, found.max_work_item_sizes)), found.local_mem_size >> 10
    rows = dict(device_rows(found)) | {
        "limits": f"{found.max_work_group_size} work items ({sizes}), {kib} KiB of local memory",
        "bandwidth": f"{rate(facts['bandwidth_gbs'])} GB/s",
        "arithmetic": f"{rate(facts['gflops'])} GFLOP/s in float32",
        "launch": f"{duration(facts['launch_us'] / 1e3)} from enqueue to done",
        "build": f"{duration(facts['build_ms'])} for a trivial kernel",
        "timer": timer,
        "clock": f"reported {found.max_clock_mhz} MHz; sysfs {sysfs}",
        "steadiness": f"slow launches take {facts['slowdown']:.2f} times as long as fast ones",
        "heat": facts.get("heat", {}).get("summary"),
        "findings": not facts["findings"] and "none",
    }
    return _section("device", rows, facts["findings"])


def kernel(found: Device, facts: Facts) -> str:
    rows = dict(device_rows(found), config=f"{show(facts['config'])} ({facts['match']})")
    if "max_group" in facts:
        untold, allowed = "the driver does not tell", found.max_work_group_size
        rows |= {
            "work group": f"at most {facts['max_group']} for this kernel; the device allows {allowed}",
            "required size": facts["required_group"],
            "local memory": f"{facts['local_bytes']} of {found.local_mem_size} bytes",
            "private memory": f"{facts['private_bytes']} bytes per work item (a hint only)",
            "registers": facts["registers"] or untold,
            "spills": untold if facts["spill_bytes"] is None else f"{facts['spill_bytes']} bytes",
        }
    if "kernel_ms" in facts:
        kernel_ms, wall_ms = facts["kernel_ms"], facts["wall_ms"]
        drift = " ".join(f"{part:.2f}" for part in facts["drift"])
        rows["kernel time"] = f"{duration(kernel_ms)} by {facts['timer']}"
        rows["wall time"] = f"{duration(wall_ms)}, of which the kernel is {kernel_ms / wall_ms:.0%}"
        rows["drift"] = f"{drift} (over the run; 1 is its fastest)"
    rows["heat"] = facts.get("heat", {}).get("summary")
    rows["result"] = facts.get("failure", "correct")
    return _section(_title(facts), rows, facts["findings"])


def _speed(row: Row) -> tuple[str, str]:
    return duration(row.entry.time_ms), f"{row.entry.speedup:.2f}x"


def entries(found: Iterable[Row]) -> str:
    rows = [
        (r.sheet.kernel, r.entry.title, r.sheet.path.parent, *_speed(r), r.entry.date[:10])
        for r in found
    ]
    header = "kernel", "size", "device/driver", "time", "speed-up", "date"
    return _listing(header, rows, "no entries")


def entry(row: Row) -> str:
    sheet, e = row
    rows = dict(device_rows(sheet.device)) | {
        "config": show(e.config),
        "time": f"{duration(e.time_ms)}, spread {e.spread:.1%}",
        "speed-up": gain(e.speedup, e.interval, e.baseline_ms),
        "energy": " against the baseline's ".join(map(joules, e.joules)),
        "baseline": show(e.baseline),
        "other sizes": "none" if e.lend is None else show(e.lend),
        "its ms in the range": e.cost,
        "runners-up": "\n".join(map(show, e.runners_up)),
        "measured": f"{e.date} by autotune {e.autotune}; {e.types}; source {e.source}",
    }
    return _section(f"{sheet.kernel} {e.title}", rows)


def difference(old: Row | None, new: Row | None) -> str:
    sides = ("-", old), ("+", new)
    return table((sign, row, *_speed(row), show(row.entry.config)) for sign, row in sides if row)


def verdicts(found: Sequence[Verdict]) -> str:
    rows = []
    for v in found:
        now = duration(v.time_ms) if v.time_ms else ""
        rows.append((v.kernel, v.title, v.status, duration(v.stored_ms), now, v.detail))
    header = "kernel", "size", "verdict", "stored", "now", ""
    return _listing(header, rows, "no current entries for this hardware")
