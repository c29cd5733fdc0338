"""The charts of one result, as matplotlib figures. A chart with nothing to show is None."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from autotune.spec.model import LOCALS

Json = Mapping[str, Any]
_BLUE, _ORANGE, _RED, _GREY = "#2f6db3", "#e07b1a", "#b8352f", "#777777"
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")


def _axes(x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.2, 3.3), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _log_ticks(axis: Any, low: float, high: float) -> None:
    span = high / low
    axis.set_major_locator(
        MaxNLocator(5) if span < 4 else LogLocator(subs=(1, 2, 5) if span < 200 else (1,))
    )
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_formatter(NullFormatter())


def _timed(result: Json) -> list[Json]:
    return [trial for trial in result["trials"] if trial["time_ms"]]


def local_sizes(result: Json) -> Figure | None:
    """Without LOCAL_X, the two params that matter most take the place of the local size."""
    trials = [trial for trial in _timed(result) if None not in trial["config"].values()]
    ranked = [name for name, _ in importances(result)]
    names = [name for name in LOCALS if name in ranked] + [
        name for name in ranked if name not in LOCALS
    ]
    if not trials or not names:
        return None
    values = [
        sorted({t["config"][name] for t in trials}, key=lambda v: (isinstance(v, str), v))
        for name in names[:2]
    ]
    grid = np.full((len(values[1]) if len(values) > 1 else 1, len(values[0])), np.nan)

    def cell(config: Json) -> tuple[int, int]:
        column, row, *_ = [
            *(v.index(config[name]) for v, name in zip(values, names, strict=False)),
            0,
        ]
        return row, column

    for trial in trials:
        grid[cell(trial["config"])] = np.fmin(grid[cell(trial["config"])], trial["time_ms"])
    figure, axes = _axes(names[0], names[1] if len(names) > 1 else "")
    low, high = np.nanmin(grid), 1.01 * min(np.nanmax(grid), 10 * np.nanmin(grid))
    mesh = axes.pcolormesh(
        grid, norm=LogNorm(low, high), cmap="viridis_r", edgecolors="white", linewidth=0.5
    )
    bar = figure.colorbar(mesh, label="best time (ms)", extend="max")
    _log_ticks(bar.ax.yaxis, low, high)
    for axis, labels in zip((axes.xaxis, axes.yaxis), [*values, []], strict=False):
        step = len(labels) // 22 + 1
        axis.set_ticks(
            (np.arange(len(labels)) + 0.5)[::step], list(map(str, labels))[::step], fontsize=8
        )
    axes.tick_params(axis="x", rotation=90 * (len(values[0]) > 10))
    if result["best"] and any(trial["config"] == result["best"]["config"] for trial in trials):
        row, column = cell(result["best"]["config"])
        axes.plot(column + 0.5, row + 0.5, "*", color=_RED, markersize=11)
    return figure


def importances(result: Json) -> list[tuple[str, float]]:
    """Each param's share of the variance of log time, by an additive fit, most first."""
    trials = _timed(result)
    columns = {
        name: np.unique([str(t["config"][name]) for t in trials], return_inverse=True)[1]
        for name in (trials[0]["config"] if trials else ())
    }
    columns = {name: column for name, column in columns.items() if column.any()}
    if not columns:
        return []
    rest = np.log([trial["time_ms"] for trial in trials])
    rest -= rest.mean()
    effects = {name: np.zeros(len(trials)) for name in columns}
    for _ in range(20):
        for name, column in columns.items():
            rest += effects[name]
            # The 2 shrinks values that were tried only once or twice, whose mean is mostly noise.
            effects[name] = (np.bincount(column, rest) / (np.bincount(column) + 2))[column]
            rest -= effects[name]
    total = sum(effect.var() for effect in effects.values()) or 1.0
    return sorted(
        ((name, float(e.var() / total)) for name, e in effects.items()), key=lambda pair: -pair[1]
    )


def _bars(pairs: list[tuple[str, Any]], label: str, colour: str) -> Figure | None:
    if not pairs:
        return None
    figure, axes = _axes(label, "")
    axes.barh(
        [name for name, _ in pairs][::-1], [value for _, value in pairs][::-1], 0.6, color=colour
    )
    axes.set_ylim(len(pairs) - max(len(pairs), 4) - 0.5, len(pairs) - 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def params(result: Json) -> Figure | None:
    return _bars(
        [(name, 100 * share) for name, share in importances(result)[:14]],
        "share of the explained variation (%)",
        _BLUE,
    )


def failures(result: Json) -> Figure | None:
    statuses = Counter(
        trial["status"] for trial in result["trials"] if trial["status"] != "correct"
    )
    return _bars(statuses.most_common(), "trials", _RED)


def _series(result: Json, field: str) -> tuple[list[int], list[float]]:
    points = [
        (at, t[field]) for at, t in enumerate(result["trials"], 1) if t["time_ms"] and field in t
    ]
    return [at for at, _ in points], [value for _, value in points]


def progress(result: Json) -> Figure | None:
    numbers, times = _series(result, "time_ms")
    if not times:
        return None
    figure, axes = _axes("trial", "time (ms)")
    axes.scatter(
        numbers,
        times,
        9,
        _BLUE,
        alpha=0.5,
        linewidths=0,
        label="a trial",
        rasterized=len(times) > 2000,
    )
    axes.step(
        numbers, np.minimum.accumulate(times), where="post", color=_ORANGE, label="best so far"
    )
    if result.get("baseline"):
        axes.axhline(result["baseline"]["time_ms"], color=_GREY, linestyle=":", label="baseline")
    axes.set_yscale("log")
    _log_ticks(axes.yaxis, min(times), max(times))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def drift(result: Json) -> Figure | None:
    numbers, factors = _series(result, "drift")
    if not factors:
        return None
    figure, axes = _axes("trial", "the anchor's time, against its first")
    axes.plot(numbers, factors, color=_BLUE, linewidth=1)
    axes.set_ylim(0, max(1.5, 1.1 * max(factors)))
    return figure


def spills(result: Json) -> Figure | None:
    trials = [trial for trial in _timed(result) if "spill_bytes" in trial]
    if not any(trial["spill_bytes"] for trial in trials):
        return None
    figure, axes = _axes("bytes spilled per work item", "time (ms)")
    times = [trial["time_ms"] for trial in trials]
    axes.scatter(
        [t["spill_bytes"] for t in trials],
        times,
        9,
        _BLUE,
        alpha=0.5,
        linewidths=0,
        rasterized=len(times) > 2000,
    )
    axes.set_yscale("log")
    _log_ticks(axes.yaxis, min(times), max(times))
    return figure


def roofline(result: Json) -> Figure | None:
    """A spec without `flops` has only the sloping part of the roof: its share of the bandwidth."""
    if not (result.get("ceilings") and result["best"]):
        return None
    bandwidth, peak = result["ceilings"]["bandwidth_gbs"], result["ceilings"]["gflops"]
    slower = result["best"]["time_ms"] / result["baseline"]["time_ms"]
    if not result["gflops"]:
        return _bars(
            [
                ("a copy", bandwidth),
                ("winner", result["gbs"]),
                ("baseline", result["gbs"] * slower),
            ],
            "GB/s",
            _BLUE,
        )
    intensity, ridge = result["gflops"] / result["gbs"], peak / bandwidth
    corners = np.array([min(intensity, ridge) / 10, ridge, max(intensity, ridge) * 10])
    figure, axes = _axes("operations per byte", "GFLOP/s")
    axes.loglog(
        corners, np.minimum(peak, corners * bandwidth), color=_GREY, label="measured ceiling"
    )
    axes.plot(intensity, result["gflops"] * slower, "o", color=_BLUE, label="baseline")
    axes.plot(intensity, result["gflops"], "*", color=_RED, markersize=12, label="winner")
    _log_ticks(axes.xaxis, *axes.get_xlim())
    _log_ticks(axes.yaxis, *axes.get_ylim())
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
