"""`autotune report`: one HTML page that needs no network and runs no script."""

from __future__ import annotations

import base64
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.db.store import write_atomically
from autotune.errors import AutotuneError, SpecError
from autotune.model.device import Device
from autotune.model.failure import Status
from autotune.model.trial import show
from autotune.report.terminal import duration, gain, headline

try:
    from matplotlib import rc_context

    from autotune.report import charts
except ImportError:
    mend = "install the 'report' extra, or: pip install matplotlib"
    raise AutotuneError(f"the report needs matplotlib: {mend}") from None

Json = Mapping[str, Any]
_PANELS = (
    (charts.steps, "Time by step", "No config was timed."),
    (charts.local_sizes, "Local sizes", "No two local sizes were timed."),
    (charts.params, "Which params matter", "Too few configs were timed."),
    (charts.progress, "Progress of the search", "No config was timed."),
    (charts.roofline, "Roofline", "The ceilings are unknown: run `autotune doctor` on the device."),
    (charts.drift, "Clock drift", "No config was timed."),
    (charts.heat, "Heat", "The device does not tell."),
    (charts.spills, "Register spills", "No spills were reported. Only NVIDIA and Intel tell."),
    (charts.failures, "Failures by cause", "No config failed."),
)
_ONLY_WITH = {charts.steps: "steps", charts.heat: "heat"}


def _find(run: str | None) -> Path:
    given = Path(run or "")
    if given.suffix == ".json" and given.is_file() and b'"results"' in given.read_bytes():
        return given
    saved = (paths.user_cache() / "runs").glob("*.json")
    if not (runs := [path for path in saved if not run or path.stem == given.stem]):
        which = f" of {run}" if run else ""
        raise SpecError(f"there is no run{which} to report on; start with `autotune run`")
    return max(runs, key=lambda path: path.stat().st_mtime_ns)


def _table(rows: Iterable[tuple[str, str]]) -> str:
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"


def _causes(result: Json) -> str:
    """Messages that differ only in their numbers have one cause."""
    causes: dict[tuple[str, str], list[str]] = {}
    for trial in result["trials"]:
        if trial["status"] != Status.CORRECT:
            line = headline(trial.get("message", ""))[:200]
            cause = trial["status"], re.sub(r"/\S+|-?[\d.,e-]*\d", "", line)
            causes.setdefault(cause, []).append(line)
    common = sorted(causes.items(), key=lambda pair: -len(pair[1]))[:8]
    return _table([(f"{len(lines)} {status}", lines[0]) for (status, _), lines in common])


def _result(result: Json, ceilings_of: Callable[[Device], Json | None]) -> str:
    device = Device.from_mapping(result["device"])
    result = {**result, "ceilings": ceilings_of(device)}
    rows = {"device": f"{device.device_name}, {device.platform_name} {device.driver_version}"}
    if best := result["best"]:
        speedup = gain(result["speedup"], result["interval"], result["baseline"]["time_ms"])
        rows |= {"best": show(best["config"]), "time": f"{duration(best['time_ms'])}; {speedup}"}
    rows["trials"] = f"{len(result['trials'])} in {result['seconds']:.1f} s; {result['stopped']}"
    if heat := result.get("heat"):
        rows["heat"] = heat["summary"]
    panels = []
    for chart, title, otherwise in _PANELS:
        if chart in _ONLY_WITH and not result.get(_ONLY_WITH[chart]):
            continue
        body = f"<p>{escape(otherwise)}</p>"
        if figure := chart(result):
            figure.savefig(svg := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
            encoded = base64.b64encode(svg.getvalue()).decode()
            body = f'<img alt="{title}" src="data:image/svg+xml;base64,{encoded}">'
        body += _causes(result) * (chart is charts.failures)
        panels.append(f"<section><h2>{title}</h2>{body}</section>")
    heading = f"<h1>{escape(result['kernel'])} <span>{escape(show(result['size']))}</span></h1>"
    return f'{heading}{_table(rows.items())}<div class="charts">{"".join(panels)}</div>'


def write_page(run: str | None, output: Path, ceilings_of: Callable[[Device], Json | None]) -> None:
    path = _find(run)
    try:
        results = json.loads(path.read_bytes())["results"]
        with rc_context({"text.parse_math": False, "font.size": 10}):
            body = "".join(_result(result, ceilings_of) for result in results)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SpecError(f"{path}: is not the output of `autotune run --json` ({error!r})") from None
    style = Path(__file__).with_suffix(".css").read_text()
    write_atomically(
        output,
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>autotune report</title>'
        f'<meta name="viewport" content="width=device-width"><style>{style}</style><body>'
        f"{body}</body></html>",
    )
