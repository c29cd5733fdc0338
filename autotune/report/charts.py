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

from autotune.model.failure import Status
from autotune.report.steps import step_times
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
    steps = (1, 2, 5) if high < 200 * low else (1,)
    axis.set_major_locator(MaxNLocator(5) if high < 4 * low else LogLocator(subs=steps))
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_formatter(NullFormatter())


def _timed(result: Json) -> list[Json]:
    """The trials that have a time, each with its number."""
    return [t | {"number": at} for at, t in enumerate(result["trials"], 1) if t["time_ms"]]


def _column(trials: list[Json], field: str) -> list[Any]:
    return [trial[field] for trial in trials]


def _times_against(trials: list[Json], field: str, label: str) -> tuple[Figure, Axes]:
    figure, axes = _axes(label, "time (ms)")
    times = _column(trials, "time_ms")
    style: Json = {"alpha": 0.5, "linewidths": 0, "rasterized": len(times) > 2000}
    axes.scatter(_column(trials, field), times, 9, _BLUE, label="a trial", **style)
    axes.set_yscale("log")
    _log_ticks(axes.yaxis, min(times), max(times))
    return figure, axes


def local_sizes(result: Json) -> Figure | None:
    """Without LOCAL_X, the two params that matter most take the place of the local size."""
    ranked = dict(importances(result))
    steps = step_times(result, "best")
    longest = max(steps, key=steps.__getitem__, default="")
    sizes = *(f"{longest}_{name}" for name in LOCALS), *LOCALS
    names = list(dict.fromkeys([*(name for name in sizes if name in ranked), *ranked]))
    x, y, *_ = *names, "", ""  # a lone param gets one row, with no name
    trials = [t for t in _timed(result) if None not in (t["config"].get(x), t["config"].get(y, 0))]
    if not (configs := _column(trials, "config")):
        return None
    xs, ys = (
        sorted({config.get(name, "") for config in configs}, key=lambda v: (isinstance(v, str), v))
        for name in (x, y)
    )
    cells = np.array([(ys.index(config.get(y, "")), xs.index(config[x])) for config in configs])
    grid = np.full((len(ys), len(xs)), np.nan)
    np.fmin.at(grid, tuple(cells.T), _column(trials, "time_ms"))
    figure, axes = _axes(x, y)
    low, high = np.nanmin(grid), 1.01 * min(np.nanmax(grid), 10 * np.nanmin(grid))
    mesh = axes.pcolormesh(grid, norm=LogNorm(low, high), cmap="viridis_r", ec="white", lw=0.5)
    _log_ticks(figure.colorbar(mesh, label="best time (ms)", extend="max").ax.yaxis, low, high)
    for axis, labels in ((axes.xaxis, xs), (axes.yaxis, ys if y else [])):
        shown = np.arange(0, len(labels), len(labels) // 22 + 1)
        axis.set_ticks(shown + 0.5, [str(labels[at]) for at in shown], fontsize=8)
    axes.tick_params(axis="x", rotation=90 * (len(xs) > 10))
    if result["best"] and result["best"]["config"] in configs:
        row, column = cells[configs.index(result["best"]["config"])] + 0.5
        axes.plot(column, row, "*", color=_RED, markersize=11)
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
    rest = np.log(_column(trials, "time_ms"))
    rest -= rest.mean()
    effects = {name: np.zeros(len(trials)) for name in columns}
    for _ in range(20):
        for name, column in columns.items():
            rest += effects[name]
            # The 2 shrinks values that were tried only once or twice, whose mean is mostly noise.
            effects[name] = (np.bincount(column, rest) / (np.bincount(column) + 2))[column]
            rest -= effects[name]
    total = sum(effect.var() for effect in effects.values()) or 1.0
    shares = {name: float(effect.var() / total) for name, effect in effects.items()}
    return sorted(shares.items(), key=lambda pair: -pair[1])


def _bars(pairs: list[tuple[str, Any]], label: str, colour: str = _BLUE) -> Figure | None:
    if not pairs:
        return None
    figure, axes = _axes(label, "")
    names, values = zip(*reversed(pairs), strict=True)
    axes.barh(names, values, 0.6, color=colour)
    axes.set_ylim(len(pairs) - max(len(pairs), 4) - 0.5, len(pairs) - 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def params(result: Json) -> Figure | None:
    shares = [(name, 100 * share) for name, share in importances(result)[:14]]
    return _bars(shares, "share of the explained variation (%)")


def failures(result: Json) -> Figure | None:
    statuses = Counter(_column(result["trials"], "status"))
    del statuses[Status.CORRECT]
    return _bars(statuses.most_common(), "trials", _RED)


def progress(result: Json) -> Figure | None:
    if not (trials := _timed(result)):
        return None
    figure, axes = _times_against(trials, "number", "trial")
    best = np.minimum.accumulate(_column(trials, "time_ms"))
    axes.step(_column(trials, "number"), best, where="post", color=_ORANGE, label="best so far")
    if result.get("baseline"):
        axes.axhline(result["baseline"]["time_ms"], color=_GREY, linestyle=":", label="baseline")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def drift(result: Json) -> Figure | None:
    if not (trials := [trial for trial in _timed(result) if "drift" in trial]):
        return None
    figure, axes = _axes("trial", "the anchor's time, against its first")
    axes.plot(_column(trials, "number"), _column(trials, "drift"), color=_BLUE, linewidth=1)
    axes.set_ylim(0, max(1.5, 1.1 * max(_column(trials, "drift"))))
    return figure


def steps(result: Json) -> Figure | None:
    if not (best := step_times(result, "best")):
        return None
    figure, axes = _axes("time (ms)", "")
    rows, before = np.arange(len(best)), step_times(result, "baseline")
    axes.barh(
        rows - 0.2, [before.get(name, 0) for name in best], 0.4, color=_GREY, label="baseline"
    )
    axes.barh(rows + 0.2, list(best.values()), 0.4, color=_BLUE, label="winner")
    axes.set_yticks(rows, list(best))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def heat(result: Json) -> Figure | None:
    """The GPU's clock, or else the battery's temperature, with the throttled spells shaded."""
    readings = result["heat"]["readings"]
    labels = {
        "clock_mhz": "GPU clock (MHz)",
        "battery_c": "battery (C)",
        "status": "thermal status",
    }
    told = (name for name in labels if any(each[name] is not None for each in readings))
    if not (name := next(told, None)):
        return None
    figure, axes = _axes("seconds", labels[name])
    edges = [*_column(readings, "seconds"), max(result["seconds"], readings[-1]["seconds"])]
    axes.stairs(np.array(_column(readings, name), float), edges, baseline=None, color=_BLUE)
    if any(hot := _column(readings, "throttled")):
        style: Json = {"fill": True, "alpha": 0.2, "transform": axes.get_xaxis_transform()}
        axes.stairs(hot, edges, color=_RED, label="throttled", **style)
        figure.legend(loc="outside upper center", frameon=False)
    return figure


def spills(result: Json) -> Figure | None:
    trials = [trial for trial in _timed(result) if "spill_bytes" in trial]
    if not any(_column(trials, "spill_bytes")):
        return None
    return _times_against(trials, "spill_bytes", "bytes spilled per work item")[0]


def roofline(result: Json) -> Figure | None:
    """A spec without `flops` has only the sloping part of the roof: its share of the bandwidth."""
    if not (result.get("ceilings") and result["best"]):
        return None
    bandwidth, peak = result["ceilings"]["bandwidth_gbs"], result["ceilings"]["gflops"]
    slower = result["best"]["time_ms"] / result["baseline"]["time_ms"]
    gbs, gflops = result["gbs"], result["gflops"]
    if not gflops:
        return _bars([("a copy", bandwidth), ("winner", gbs), ("baseline", gbs * slower)], "GB/s")
    intensity, ridge = gflops / gbs, peak / bandwidth
    corners = np.array([min(intensity, ridge) / 10, ridge, max(intensity, ridge) * 10])
    figure, axes = _axes("operations per byte", "GFLOP/s")
    axes.loglog(corners, (corners * bandwidth).clip(max=peak), _GREY, label="measured ceiling")
    axes.plot(intensity, gflops * slower, "o", color=_BLUE, label="baseline")
    axes.plot(intensity, gflops, "*", color=_RED, markersize=12, label="winner")
    _log_ticks(axes.xaxis, *axes.get_xlim())
    _log_ticks(axes.yaxis, *axes.get_ylim())
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
