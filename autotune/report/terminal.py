"""Summaries for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from autotune.model.trial import show
from autotune.report.steps import step_times

if TYPE_CHECKING:
    from autotune.model.device import Device
    from autotune.tuning.result import Energy, Ranged, Result


def duration(ms: float) -> str:
    unit, scale = ("s", 1e-3) if ms >= 999.5 else ("ms", 1) if ms >= 0.1 else ("us", 1e3)
    return f"{ms * scale:.3g} {unit}"


def joules(amount: float) -> str:
    unit, scale = ("J", 1) if amount >= 0.9995 else ("mJ", 1e3) if amount >= 1e-4 else ("uJ", 1e6)
    return f"{amount * scale:.3g} {unit}"


def rate(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def printable(text: str) -> str:
    """Text from a driver, a board or a database, without codes that a terminal would obey."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def headline(message: str) -> str:
    """A build log's first error, or any other message's first line."""
    lines = message.splitlines() or [""]
    return next((line for line in lines if "error" in line), lines[0])


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    hanging = "\n" + indent + " " * sum(widths[:-1])
    starts = (indent + "".join(map(str.ljust, row[:-1], widths)) for row in cells)
    ends = (row[-1].replace("\n", hanging) for row in cells)
    return "\n".join((start + end).rstrip() for start, end in zip(starts, ends, strict=True))


def section(title: str, rows: Iterable[tuple[str, object]]) -> str:
    return f"{printable(title)}\n{table((row for row in rows if row[1]), '  ')}"


def device_rows(device: Device) -> list[tuple[str, object]]:
    return [
        ("device", f"{device.device_name.strip()} ({device.hardware})"),
        ("driver", f"{device.platform_name} {device.driver_version} ({device.driver})"),
    ]


def gain(speedup: float, interval: Sequence[float], baseline_ms: float) -> str:
    if speedup == 1.0:
        return f"1.0x: nothing beat the baseline ({duration(baseline_ms)}) beyond noise"
    low, high = interval
    return f"{speedup:.2f}x ({low:.2f} to {high:.2f}) over the baseline's {duration(baseline_ms)}"


def _energy(used: Energy) -> str:
    low, high = used.interval
    saving = f"{used.saving:.2f}x ({low:.2f} to {high:.2f}) less than the baseline's"
    saving = saving if used.saving > 1 else "not beyond noise from the baseline's"
    return f"{joules(used.joules)} by {used.meter}: {saving} {joules(used.baseline_joules)}"


def _steps(result: Result) -> str:
    data = result.as_json() if result.steps else {}
    best, before = step_times(data, "best"), step_times(data, "baseline")
    return "\n".join(
        f"{name}: {duration(ms)}" + f", from {duration(before.get(name, 0))}" * (name in before)
        for name, ms in best.items()
    )


def _range_rows(found: Ranged) -> list[tuple[str, object]]:
    effort = f"{found.trials:,} trials at {found.sizes} sizes, {found.searches} of them searched"
    choices = sorted(found.choices, key=lambda choice: -choice.share)
    regret = f"{found.mean:.2f}x the fastest leader's time on average, {found.worst:.2f}x at worst"
    return [
        ("range", f"{show(found.size)}: {effort}, in {found.seconds:.0f} s"),
        ("  chosen", "\n".join(f"{choice.share:4.0%} {show(choice.config)}" for choice in choices)),
        ("  at those", regret),
    ]


def summary(result: Result) -> str:
    rows = device_rows(result.device)
    if result.best and result.baseline:
        rates = ((result.gbs, "GB/s"), (result.gflops, "GFLOP/s"))
        overhead = f", plus {duration(result.overhead_ms or 0)} of driver overhead"
        overhead *= result.overhead_ms is not None
        lend = "none is lent" if result.lend is None else show(result.lend)
        rows += [
            ("best", show(result.best.config)),
            ("time", f"{duration(result.best.time_ms)} by {result.timer or 'events'}{overhead}"),
            ("speed-up", gain(result.speedup, result.interval, result.baseline.time_ms)),
            ("energy", result.energy and _energy(result.energy)),
            ("steps", _steps(result)),
            ("rate", ", ".join(f"{rate(value)} {unit}" for value, unit in rates if value)),
            ("sanitizer", result.sanitizer),
            ("other sizes", "the same config" if result.lend == result.best.config else lend),
        ]
    else:
        why = "no config was correct" if result.trials else "stopped before any config was tried"
        rows.append(("best", f"none: {why}"))
    earlier = f" ({result.resumed} from earlier runs)" * bool(result.resumed)
    rows += [
        ("trials", f"{len(result.trials)}{earlier} in {result.seconds:.1f} s; {result.stopped}"),
        ("heat", result.heat and str(result.heat)),
        ("failures", ", ".join(f"{n} {status}" for status, n in result.failures.items()) or "none"),
    ]
    for status in result.failures:
        first = next(trial for trial in result.trials if trial.status == status)
        lines = [headline(first.message)] if result.best else first.message.splitlines()[:30]
        rows.append((f"  {status}", f"{show(first.config)}: " + "\n".join(lines)))
    rows += _range_rows(result.range) if result.range else []
    rows += [("note", note) for note in result.notes]
    rows.append(("file", result.file or "not written"))
    return section(f"{result.kernel} {show(result.size)}", rows)
