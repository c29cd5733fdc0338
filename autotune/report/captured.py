"""What a capture saw, and what `apply` will change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from autotune.model.trial import show
from autotune.report.terminal import duration, headline, table

if TYPE_CHECKING:
    from autotune.capture.outcomes import Decision, Row


def kernels(rows: Sequence[Row], differences: Mapping[tuple[str, str], str] | None) -> str:
    """By their share of the device's time. `differences` is from a replay, if there was one."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    kept = equal = 0
    for row in rows:
        fate = f"{row.spec}.yaml" if row.spec else f"not captured: {headline(row.reason)}"
        why = (differences or {}).get((row.spec, row.launch.shape))
        groups[
            row.launch.kernel, fate + f" does not replay: {headline(why or '')}" * bool(why)
        ] += [row]
        kept, equal = (
            kept + row.launch.count * bool(row.spec),
            equal + row.launch.count * (why == ""),
        )
    seconds = {key: sum(row.launch.seconds for row in some) for key, some in groups.items()}
    total, count = sum(seconds.values()) or 1, sum(row.launch.count for row in rows)
    lines: list[Sequence[object]] = [("share", "time", "launches", "sizes", "kernel", "spec")]
    for key in sorted(groups, key=lambda key: -seconds[key]):
        times = f"{seconds[key] / total:.1%}", duration(seconds[key] * 1e3)
        lines.append((*times, sum(row.launch.count for row in groups[key]), len(groups[key]), *key))
    replayed = f", and {equal:,} replay with equal outputs" * (differences is not None)
    return f"{table(lines)}\nOf {count:,} launches, {kept:,} have a spec{replayed}."


def decisions(made: Sequence[Decision]) -> str:
    def spelled(local: Sequence[int]) -> str:
        return "x".join(map(str, local)) or "NULL"

    lines: list[Sequence[object]] = [("spec", "size", "under apply")]
    sizes = defaultdict[tuple[str, str], list[str]](list)
    for each in sorted(made, key=lambda each: -each.site.seconds):
        change = f"{spelled(each.site.local)} -> {spelled(each.local)}, {each.gain:.2f}x"
        fate = change if each.local else f"unchanged: {headline(each.reason)}"
        sizes[each.spec, fate].append(show(each.site.size))
    for (spec, fate), some in sizes.items():
        lines.append((spec, f"{len(some)} sizes" if some[1:] else some[0], fate))
    before = sum(each.site.seconds for each in made)
    after = sum(each.site.seconds / each.gain for each in made)
    changed = sum(bool(each.local) for each in made)
    gain = f"their device time should go from {duration(before * 1e3)} to {duration(after * 1e3)}"
    return (
        f"{table(lines)}\n`apply` changes {changed} of {len(made)}"
        + f"; {gain}" * bool(changed)
        + "."
    )
