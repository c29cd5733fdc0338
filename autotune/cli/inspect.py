"""The commands that look at devices, kernels and runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from autotune import paths
from autotune.cli import capture, options
from autotune.cli.options import complete_spec, emit

Words = dict[str, str]
"""A size or a config, as it was typed."""


@click.command()
@options.remote(many=False)
@options.as_json
def devices(remote: str | None, remote_python: str, as_json: bool) -> None:
    """List the OpenCL devices, with the index and names that --device takes."""
    from autotune.backend.connection import list_devices
    from autotune.report import diagnosis

    found, default = list_devices(remote, remote_python)
    rows = [
        {"index": at, "default": at == default, "hardware": d.hardware, "driver": d.driver}
        | d._asdict()
        for at, d in enumerate(found)
    ]
    emit(as_json, lambda: {"devices": rows}, lambda: diagnosis.devices(found, default))


@click.command("list")
@options.as_json
def list_kernels(as_json: bool) -> None:
    """List the bundled kernels."""
    from autotune.errors import SpecError
    from autotune.model.trial import show
    from autotune.report.terminal import table
    from autotune.spec import yamlio

    specs = {name: yamlio.read(path, SpecError) for name, path in paths.bundled_specs().items()}
    rows = [
        {"name": name, "sizes": spec["sizes"], "description": spec["description"]}
        for name, spec in specs.items()
    ]
    lines = [(row["name"], show(row["sizes"][0]), row["description"]) for row in rows]
    emit(as_json, lambda: {"kernels": rows}, lambda: table(lines))


@click.command()
@options.spec
@options.sizes
@options.target()
@options.db
@options.as_json
def bench(spec: str, sizes: list[Words], db: Path | None, as_json: bool, **target: Any) -> None:
    """Time the stored config against the baseline and the device's ceilings.

    The ceilings are measured in the same run: a copy's bandwidth, and the float32 multiply-add
    rate.
    """
    from autotune.backend.connection import connect
    from autotune.diagnose import bench as measured
    from autotune.report import diagnosis
    from autotune.spec.read import read_spec

    read = read_spec(spec)
    with connect(**target) as connection:
        results = list(measured.bench(connection, read, read.sizes_from(sizes), db))
    emit(as_json, lambda: {"results": results}, lambda: "\n\n".join(map(diagnosis.bench, results)))
    if any("failure" in result for result in results):
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("spec", required=False, shell_complete=complete_spec)
@options.size
@click.option(
    "--config",
    "changes",
    metavar="LOCAL_X=256",
    callback=options.parse_size,
    help="Examine the config with these values changed.",
)
@click.option("--explain", metavar="CODE", help="Only explain an OpenCL error, by number or name.")
@options.target()
@options.db
@options.as_json
def doctor(
    spec: str | None,
    size: Words | None,
    changes: Words | None,
    explain: str | None,
    db: Path | None,
    as_json: bool,
    **target: Any,
) -> None:
    """Find out why a device or a kernel is slow, or fails.

    Alone, it measures the device: bandwidth, arithmetic, launch and build costs, timer and clock.
    With SPEC, it shows the kernel's own limits, memory and spills, and its kernel, wall and
    drifting times.
    """
    from autotune.backend import codes

    if explain:
        click.echo(codes.explain(codes.code_of(explain)))
        return
    from autotune.backend.connection import connect
    from autotune.diagnose.doctor import examine_device, examine_kernel
    from autotune.report import diagnosis
    from autotune.spec.read import read_spec

    read = read_spec(spec) if spec else None
    with connect(**target) as connection:
        if read:
            facts = examine_kernel(connection, read, read.size(size or {}), db, changes or {})
        else:
            facts = examine_device(connection)
    device, describe = connection.device, diagnosis.kernel if read else diagnosis.device
    emit(as_json, lambda: {"device": device.identity} | facts, lambda: describe(device, facts))
    if "failure" in facts:
        raise click.exceptions.Exit(1)


@click.command(cls=capture.WithProgram)
@click.argument("spec", required=False, shell_complete=complete_spec)
@options.sizes
@options.target()
@options.db
@click.option(
    "--launches", type=click.IntRange(1, 10_000), default=20, help="Of each config. Default: 20."
)
@options.output("trace.json")
@capture.preload
def trace(
    spec: str | None,
    sizes: list[Words],
    db: Path | None,
    launches: int,
    output: Path,
    preload: bool,
    program: tuple[str, ...],
    **target: Any,
) -> None:
    """Write a timeline for Perfetto: of any PROGRAM, or of a SPEC's tuned config and baseline.

    Each launch has its kernel's name, its sizes, and its queued, submitted, start and end times.
    """
    if bool(spec) == bool(program):
        raise click.UsageError("name either a SPEC, or after `--` a program")
    if not spec:
        if sizes or db or target["device"] or target["remote"]:
            raise click.UsageError("--size, --db, --device and --remote are for a SPEC only")
        return capture.trace_program(program, output, preload)
    from autotune.backend.connection import connect
    from autotune.diagnose import bench as measured
    from autotune.diagnose.trace import write_trace
    from autotune.spec.read import read_spec

    read = read_spec(spec)
    with connect(**target) as connection:
        spans = list(measured.trace(connection, read, read.sizes_from(sizes), db, launches))
    write_trace(output, spans)
    click.echo(f"Wrote {output}; open it at https://ui.perfetto.dev")


@click.command()
@click.argument("run", metavar="[SPEC|RESULTS.json]", required=False, shell_complete=complete_spec)
@options.output("report.html")
def report(run: str | None, output: Path) -> None:
    """Write one HTML page about a tuning run.

    It is about the latest run, the latest of SPEC, or the saved output of `autotune run --json`.
    """
    from autotune.diagnose.bench import ceilings_of
    from autotune.report.page import write_page

    write_page(run, output, ceilings_of)
    click.echo(f"Wrote {output}")


COMMANDS = (devices, list_kernels, bench, doctor, trace, report)
