"""The commands that watch a program that knows nothing of autotune."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from autotune.cli import options
from autotune.errors import AutotuneError

preload = click.option(
    "--preload", is_flag=True, help="Take the place of libOpenCL through LD_PRELOAD."
)


def tell(message: str) -> None:
    """Standard output is the program's. Standard error may be a file on a full disk."""
    with suppress(OSError):
        click.echo(message, err=True)


@contextmanager
def _beside_the_program(outcome: str) -> Iterator[None]:
    """A step of ours that fails must neither stop the program nor replace its exit status."""
    try:
        yield
    except Exception as problem:
        import traceback

        from autotune.report.terminal import printable

        if isinstance(problem, OSError):
            why = f"{problem.filename or 'a file'}: {problem.strerror}"
        else:
            why = str(problem) if isinstance(problem, AutotuneError) else traceback.format_exc()
        tell(f"autotune: {outcome}: {printable(why)}")


class WithProgram(click.Command):
    """Gives the words after `--` as `program`, untouched."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["program"] = tuple(args[end + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- PROGRAM [ARGS]..."]


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-o", "--output", type=options.FOLDER, required=True, help="The folder to write, or add to."
)
@click.option(
    "--limit",
    type=click.FloatRange(0, 2**30, min_open=True),
    default=1024,
    metavar="MIB",
    help="Skip a launch whose buffers and images are larger. Default: 1024.",
)
@click.option("--check", is_flag=True, help="Then replay each launch, and compare byte for byte.")
@click.option(
    "--refuse-binaries",
    is_flag=True,
    help="Make the program's cached binaries fail to load, so that it builds from source.",
)
@preload
@click.argument("program", metavar="-- PROGRAM [ARGS]...", nargs=-1, required=True)
def capture(
    output: Path,
    limit: float,
    check: bool,
    refuse_binaries: bool,
    preload: bool,
    program: tuple[str, ...],
) -> None:
    """Run a program, and write a spec with its data for each kernel that it launches.

    The program's streams, signals and exit status are its own.

    \b
    Example:
      autotune capture -o caught -- python3 app.py
      autotune run caught
      autotune apply caught -- python3 app.py
    """
    from autotune.capture import layer, process
    from autotune.capture.places import Places

    places, routes = Places(output), layer.routes(program[0], preload)
    with places.recording(max(1, int(limit * 2**20)), refuse_binaries) as variables:
        with places.reserving():
            status = process.run(program, routes | variables)
        # Not before: numpy starts threads, which would take the program's signals.
        from autotune.capture.log import read_log
        from autotune.capture.session import write_specs

        rows = []
        for folder in places.recordings():
            with _beside_the_program("a recording is not yet made into specs"):
                rows += write_specs(places, log := read_log(folder))
                if folder == places.raw and not rows:
                    tell(f"autotune: {log.why_empty(program[0])}")
        waiting = places.recordings()
    from autotune.capture.replay import differences
    from autotune.report import captured
    from autotune.tuning.folder import read_manifest

    found, named = None, shlex.quote(str(output))
    with _beside_the_program("the launches are not checked"):
        found = differences(places, read_manifest(places.top)) if check and rows else None
    if rows:
        tell(captured.kernels(rows, found))
    if waiting:
        tell(
            f"What was recorded is kept. With more room, finish it: autotune capture -o {named} -- true"
        )
    if any(row.spec for row in rows):
        tell(f"To tune them: autotune run {named}")
    process.end_as(status)


@click.command(cls=WithProgram)
@click.argument("folder", metavar="DIR", type=options.FOLDER)
@options.db
@click.option("--env", is_flag=True, help="Print the variables that do the same, for a shell.")
@click.option("-v", "--verbose", is_flag=True, help="Name each launch when it is first changed.")
@preload
def apply(
    folder: Path, db: Path | None, env: bool, verbose: bool, preload: bool, program: tuple[str, ...]
) -> None:
    """Run a program with the local sizes that were tuned for its capture.

    A launch is changed only if its kernel cannot tell its local size, and if the new one was faster
    and gave equal outputs. Without a PROGRAM, it shows what would be changed, and why not the rest.
    """
    from autotune.capture import layer, process, table
    from autotune.capture.places import Places
    from autotune.report import captured

    def variables() -> dict[str, str]:
        decisions = table.decide(places, db, must_write=False)
        if {each.reason for each in decisions if not each.captured.held} == {table.UNTUNED}:
            where = f" --db {shlex.quote(str(db))}" * bool(db)
            mend = f"autotune run {shlex.quote(str(folder))}{where}"
            tell(f"autotune: nothing is tuned yet; first: {mend}")
        found = layer.routes(program[0] if program else "", preload) | places.caches
        found |= {"AUTOTUNE_APPLY": table.for_the_layer(places, decisions)}
        return found | ({"AUTOTUNE_APPLY_VERBOSE": "1"} if verbose else {})

    own = dict(os.environ)  # loading pyopencl adds to it
    table.check_is_capture(places := Places(folder))
    if env:
        click.echo("\n".join(f"export {k}={shlex.quote(v)}" for k, v in variables().items()))
    elif program:
        with _beside_the_program("no launch is changed"):
            own |= variables()
        process.become(program, own)
    else:
        click.echo(captured.decisions(table.decide(places, db)))


def trace_program(program: tuple[str, ...], output: Path, preload: bool) -> None:
    from autotune.capture import layer, process

    if not output.absolute().parent.is_dir():
        raise click.BadParameter(f"{output.parent} is no folder; make it", param_hint="--output")
    with tempfile.TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True) as folder:
        variables = {"AUTOTUNE_RECORD": folder, "AUTOTUNE_RECORD_LIMITS": "0 0 0"}
        status = process.run(program, layer.routes(program[0], preload) | variables)
        from autotune.capture.log import read_log
        from autotune.capture.timeline import spans_of
        from autotune.diagnose.trace import write_trace

        with _beside_the_program("the trace is not written"):
            write_trace(output, spans := list(spans_of(log := read_log(Path(folder)))))
            count = sum(launch.count for launch in log.launches.values())
            some = f"{len(spans):,} of the " * (len(spans) < count) + f"{count:,} launches"
            wrote = f"Wrote {some} to {output}; open it at https://ui.perfetto.dev"
            tell(wrote if count else f"autotune: {log.why_empty(program[0])}")
    process.end_as(status)


COMMANDS = (capture, apply)
