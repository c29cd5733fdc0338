"""The commands that tune and look up."""

from __future__ import annotations

import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

import click

from autotune import paths
from autotune.cli import options
from autotune.cli.options import emit


@click.command()
@options.specs
@click.option("--all", "everything", is_flag=True, help="Tune every bundled kernel.")
@options.ranges
@options.target(many=True)
@options.trials
@click.option(
    "--time",
    type=options.SECONDS,
    metavar="SECONDS",
    help="Time for the whole run, shared among its sizes.",
)
@click.option(
    "--timeout",
    type=options.SECONDS,
    metavar="SECONDS",
    help="Deadline for one launch. Default: 1 s plus 20 times the baseline.",
)
@options.objective
@options.strategy
@options.seed
@options.db
@click.option("--fresh", is_flag=True, help="Forget the trials of earlier runs.")
@click.option(
    "--storage", metavar="URL", help="Share the study with other machines (PostgreSQL or SQLite)."
)
@click.option(
    "--record", type=options.FILE, help="Write the trials as a recording for `autotune replay`."
)
@click.option("--t4", type=options.FILE, help="Write the trials in the T4 results format.")
@options.as_json
def run(
    specs: tuple[str, ...],
    everything: bool,
    record: Path | None,
    t4: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Tune kernels and store the best configs.

    Each config is checked against the numpy reference in a worker process, so a crash or a hang
    costs one trial. Ctrl-C keeps the best so far, and the same command resumes a run that was
    killed. The exit status is 0 if each size got a correct config, 1 if not, and 2 for a bad call
    or file.

    \b
    Examples:
      autotune run conv3d
      autotune run my.yaml --size n=4096 --size n=1e6 --device mali
      autotune run gemm --size m=1..4096,n=64..4096    # a range
      autotune run caught    # each spec in a folder, such as `autotune capture` writes
    """
    from autotune.errors import AutotuneError
    from autotune.export import trials as files
    from autotune.report import terminal
    from autotune.report.progress import Progress
    from autotune.tuning.folder import MANIFEST
    from autotune.tuning.tune import tune

    names = [*specs, *(paths.bundled_specs() if everything else ())]
    if not names:
        raise click.UsageError("name a SPEC, or pass --all; `autotune list` shows the bundled ones")
    problem = None
    # What a reference prints must not mix with the results.
    with closing(Progress()) as progress, redirect_stdout(sys.stderr):
        try:
            results = tune(list(dict.fromkeys(names)), progress=progress, **settings)
        except AutotuneError as error:
            if not error.results:
                raise
            results, problem = list(error.results), error
    data = {"results": [result.as_json() for result in results if as_json]}
    emit(as_json, data.copy, lambda: "\n\n".join(map(terminal.summary, results)))
    for result in results if as_json else ():
        if not result.best:
            click.echo(terminal.summary(result), err=True)
    files.write_each(results, record, t4)
    for name in (
        name for name in specs if not settings["remote"] and Path(name, MANIFEST).exists()
    ):
        _settle(Path(name), settings["db"], as_json)
    if problem:
        raise problem
    if not results or not all(result.best for result in results):
        raise click.exceptions.Exit(1)


def _settle(folder: Path, db: Path | None, as_json: bool) -> None:
    """Now, so that `apply` starts its program at once."""
    from autotune.capture.places import Places
    from autotune.capture.table import decide
    from autotune.report import captured

    click.echo(f"\n{captured.decisions(decide(Places(folder), db))}", err=as_json)


@click.command()
@options.spec
@options.size
@click.option("--device", help="An index or part of a name from `autotune devices`.")
@options.db
@click.option(
    "--strict", is_flag=True, help="Exit with status 1 unless this very size and driver are tuned."
)
@options.objective
@options.as_json
def lookup(
    spec: str,
    size: dict[str, str] | None,
    device: str | None,
    db: Path | None,
    strict: bool,
    objective: str,
    as_json: bool,
) -> None:
    """Show the config that a program would run.

    `match` is exact, size (from another size or a range), driver, device (from another), or default.
    """
    import autotune
    from autotune.model.trial import show
    from autotune.report.terminal import table

    try:
        tuned = autotune.lookup(spec, device, size, db=db, strict=strict, objective=objective)
    except autotune.NotTunedError as error:
        raise click.ClickException(str(error)) from None
    shown = {"config": show(tuned.config), "options": " ".join(tuned.options)}
    shown["local_size"] = str(tuned.local_size or "NULL")
    if len(tuned.steps) != 1:
        rows = ((s.kernel, s.global_size, s.local_size or "NULL") for s in tuned.steps)
        shown["steps"] = table([("kernel", "global", "local"), *rows])
    emit(as_json, tuned.as_json, lambda: table((tuned.as_json() | shown).items()))


@click.command()
@click.argument("recording", type=options.FILE)
@options.trials
@options.strategy
@options.seed
@options.as_json
def replay(recording: Path, trials: int | None, strategy: str, seed: int, as_json: bool) -> None:
    """Run the search on recorded times, with no device.

    RECORDING is a .csv or .csv.gz file, such as `autotune run --record` writes.
    """
    from autotune.report.replayed import describe, result_of
    from autotune.search.replay import replay as search
    from autotune.search.study import Budget

    result = result_of(search(recording, Budget(strategy, trials, None, seed)))
    emit(as_json, lambda: {"results": [result]}, lambda: describe(recording.name, result))
    if not result["best"]:
        raise click.exceptions.Exit(1)


@click.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from autotune.spec.keys import SCHEMA

    click.echo(json.dumps(SCHEMA, indent=2))


COMMANDS = (run, lookup, replay, schema)
