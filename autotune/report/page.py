"""`autotune report`: one HTML page that needs no network and runs no script."""

from __future__ import annotations

import base64
import io
import json
import re
from collections.abc import Callable, Mapping
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.db.store import write_atomically
from autotune.errors import AutotuneError, SpecError
from autotune.model.device import Device
from autotune.model.trial import show
from autotune.report.terminal import duration, gain, headline

Json = Mapping[str, Any]
_PANELS = (
    ("local_sizes", "Local sizes", "No two local sizes were timed."),
    ("params", "Which params matter", "Too few configs were timed."),
    ("progress", "Progress of the search", "No config was timed."),
    ("roofline", "Roofline", "The device's ceilings are unknown: run `autotune doctor` on it."),
    ("drift", "Clock drift", "No config was timed."),
    (
        "spills",
        "Register spills",
        "The driver reported no spills. Only those of NVIDIA and Intel do.",
    ),
    ("failures", "Failures by cause", "No config failed."),
)


def _find(run: str | None) -> Path:
    if (
        run
        and run.endswith(".json")
        and Path(run).is_file()
        and b'"results"' in Path(run).read_bytes()
    ):
        return Path(run)
    runs = [
        path
        for path in (paths.user_cache() / "runs").glob("*.json")
        if not run or path.stem == Path(run).stem
    ]
    if not runs:
        raise SpecError(
            f"there is no run{f' of {run}' if run else ''} to report on; start with `autotune run`"
        )
    return max(runs, key=lambda path: path.stat().st_mtime_ns)


def _table(rows: list[tuple[object, ...]]) -> str:
    cells = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"


def _causes(result: Json) -> str:
    """Messages that differ only in their numbers have one cause."""
    causes: dict[tuple[str, str], list[str]] = {}
    for trial in result["trials"]:
        if trial["status"] != "correct":
            line = headline(trial.get("message", ""))[:200]
            causes.setdefault(
                (trial["status"], re.sub(r"/\S+|-?[\d.,e-]*\d", "", line)), []
            ).append(line)
    common = sorted(causes.items(), key=lambda pair: -len(pair[1]))[:8]
    return _table([(f"{len(lines)} {status}", lines[0]) for (status, _), lines in common])


def _result(result: Json, ceilings_of: Callable[[Device], Json | None]) -> str:
    from matplotlib import rc_context

    from autotune.report import charts

    device = Device.from_mapping(result["device"])
    result = {**result, "ceilings": ceilings_of(device)}
    rows: list[tuple[object, ...]] = [
        ("device", f"{device.device_name}, {device.platform_name} {device.driver_version}")
    ]
    if best := result["best"]:
        rows += [
            ("best", show(best["config"])),
            (
                "time",
                f"{duration(best['time_ms'])}; "
                + gain(result["speedup"], result["interval"], result["baseline"]["time_ms"]),
            ),
        ]
    rows.append(
        ("trials", f"{len(result['trials'])} in {result['seconds']:.1f} s; {result['stopped']}")
    )
    panels = []
    for name, title, otherwise in _PANELS:
        body = f"<p>{escape(otherwise)}</p>"
        with rc_context({"text.parse_math": False, "font.size": 10}):
            if figure := getattr(charts, name)(result):
                figure.savefig(svg := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
                body = (
                    f'<img alt="{title}" '
                    f'src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'
                )
        panels.append(
            f"<section><h2>{title}</h2>{body}{_causes(result) * (name == 'failures')}</section>"
        )
    heading = f"<h1>{escape(result['kernel'])} <span>{escape(show(result['size']))}</span></h1>"
    return f'{heading}{_table(rows)}<div class="charts">{"".join(panels)}</div>'


def write_page(run: str | None, output: Path, ceilings_of: Callable[[Device], Json | None]) -> None:
    if not find_spec("matplotlib"):
        raise AutotuneError(
            "the report needs matplotlib: install the 'report' extra, or: pip install matplotlib"
        )
    path = _find(run)
    try:
        body = "".join(
            _result(each, ceilings_of) for each in json.loads(path.read_bytes())["results"]
        )
    except (ValueError, KeyError, TypeError, AttributeError) as problem:
        raise SpecError(
            f"{path}: is not the output of `autotune run --json` ({problem!r})"
        ) from None
    style = Path(__file__).with_suffix(".css").read_text()
    write_atomically(
        output,
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>autotune report</title>'
        f'<meta name="viewport" content="width=device-width"><style>{style}</style><body>'
        f"{body}</body></html>",
    )
