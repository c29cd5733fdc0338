"""`autotune db`."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import options
from autotune.cli.options import emit

if TYPE_CHECKING:
    from autotune.db.upkeep import Row

Specs = tuple[str, ...]
matching = click.option("--device", help="Only devices and drivers with this in their name.")


@click.group()
def db() -> None:
    """Read, share and maintain tuning databases.

    Without --db or AUTOTUNE_DB, they use the nearest tuning_db/ above SPEC or the current folder,
    or else the user's.
    """


def _listing(command: Callable[[list[Row]], str]) -> Callable[..., None]:
    """A command that prints the selected entries: as JSON, or as `command` words them."""

    @options.specs
    @matching
    @options.db
    @options.as_json
    @wraps(command)
    def print_rows(specs: Specs, device: str | None, db: Path | None, as_json: bool) -> None:
        from autotune.db import upkeep
        from autotune.export import entries as export

        rows = upkeep.rows_of(upkeep.stored(upkeep.existing(db, specs), specs, device))
        emit(as_json, lambda: {"entries": list(map(export.as_json, rows))}, lambda: command(rows))

    return print_rows


@db.command("list")
@_listing
def list_entries(rows: list[Row]) -> str:
    """List the entries, one a line."""
    from autotune.report import diagnosis

    return diagnosis.entries(rows)


@db.command()
@_listing
def show(rows: list[Row]) -> str:
    """Show entries in full."""
    from autotune.report import diagnosis

    return "\n\n".join(map(diagnosis.entry, rows)) or "no entries"


@db.command()
@click.argument("a")
@click.argument("b")
@options.db
@options.as_json
def diff(a: str, b: str, db: Path | None, as_json: bool) -> None:
    """Compare two databases, or two drivers.

    A and B are each a path, or part of a driver's name from `autotune db list`.
    """
    from autotune.db import upkeep
    from autotune.export import entries as export
    from autotune.report import diagnosis

    pairs = list(upkeep.differences(*(upkeep.side(text, upkeep.existing(db)) for text in (a, b))))
    data = [{"a": a and export.as_json(a), "b": b and export.as_json(b)} for a, b in pairs]
    text = "\n\n".join(diagnosis.difference(*pair) for pair in pairs) or "no differences"
    emit(as_json, lambda: {"differences": data}, lambda: text)


@db.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path())
@click.option("--into", required=True, type=options.FOLDER, help="The database to merge into.")
def merge(sources: tuple[str, ...], into: Path) -> None:
    """Merge databases, and report each conflict.

    Of two entries for one size, the one with the surer speed-up over the baseline stays. The order
    of the sources makes no difference.
    """
    from autotune.db.merge import merge

    count, conflicts = merge(list(map(Path, sources)), into.resolve())
    total = f"merged {count} entries into {into}; {len(conflicts)} conflicts"
    click.echo("\n".join([*map(str, conflicts), total]))


@db.command("merge-driver")
@click.argument("files", metavar="BASE OURS THEIRS", nargs=3, type=options.FILE)
def merge_driver(files: tuple[Path, Path, Path]) -> None:
    """Merge one file for git.

    \b
    echo '**/tuning_db/**/*.yaml merge=autotune' >> .gitattributes
    git config merge.autotune.driver 'autotune db merge-driver %O %A %B'
    """
    from autotune.db.merge import merge_for_git

    for conflict in merge_for_git(*files):
        click.echo(conflict, err=True)


@db.command()
@options.specs
@options.db
def check(specs: Specs, db: Path | None) -> None:
    """Find damaged files and stale entries, with no device.

    The exit status is 2 for a damaged file, 1 for a stale entry, and else 0.
    """
    from autotune.db import upkeep
    from autotune.report.terminal import printable

    lines, status = upkeep.check(upkeep.existing(db, specs)[0], specs)
    click.echo(printable("\n".join(lines)))
    raise click.exceptions.Exit(status)


@db.command()
@options.specs
@options.target()
@options.db
@click.option("--dry-run", is_flag=True, help="Change nothing.")
@options.as_json
def verify(specs: Specs, db: Path | None, dry_run: bool, as_json: bool, **target: Any) -> None:
    """Check and time the entries again on this device.

    Entries from other drivers of the same hardware are carried over, and an entry with a wrong
    result is no longer served. The exit status is 1 for a wrong result, a regression, or a spec
    whose entries are all for another version of it.
    """
    from autotune.backend.connection import connect
    from autotune.db import store, upkeep
    from autotune.db.specs import add_bundled, known
    from autotune.diagnose import reverify
    from autotune.model.measurement import Standing
    from autotune.report import diagnosis
    from autotune.spec.model import OBJECTIVES

    roots = upkeep.existing(db, specs)
    with connect(**target) as connection:
        here = (s for root in roots for s in store.read_all(root, connection.device.hardware))
        add_bundled(found := known(roots[0], kernels := {sheet.kernel for sheet in here}, specs))
        if broken := [why for group in found.values() for why in group.broken]:
            raise options.BadCall(f"{broken[0]}\nMend it, or name the SPECs to verify")
        if unknown := ", ".join(kernel for kernel, group in found.items() if not group.specs):
            raise options.BadCall(f"no spec is known for {unknown}; name the SPECs to verify")
        verdicts, stale = [], []
        for spec in (spec for group in found.values() for spec in group.specs):
            each = map(spec.aiming_at, OBJECTIVES)
            some = [v for one in each for v in reverify.verify(connection, one, roots, not dry_run)]
            verdicts += some
            stale += [spec.where] * (spec.name in kernels and not some)
    data = {"results": list(map(vars, verdicts))}
    emit(as_json, lambda: data, lambda: diagnosis.verdicts(verdicts))
    for where in stale:
        click.echo(f"{where}: no entry is for this version; undo its change, or tune it", err=True)
    if stale or any(v.status in (Standing.WRONG, Standing.REGRESSION) for v in verdicts):
        raise click.exceptions.Exit(1)


@db.command()
@options.specs
@click.option(
    "--format",
    "kind",
    type=click.Choice(["json", "csv", "c"]),
    default="json",
    show_default=True,
    help="c is a header with a lookup function for each kernel.",
)
@click.option("-o", "--output", type=options.FILE, help="Write this file, not standard output.")
@matching
@options.db
def export(
    specs: Specs, kind: str, output: Path | None, device: str | None, db: Path | None
) -> None:
    """Write entries as JSON, CSV or a C header."""
    from autotune.db import store, upkeep
    from autotune.export import entries as export
    from autotune.export import header

    sheets = upkeep.stored(roots := upkeep.existing(db, specs), specs, device)
    # With no entries, a header for named specs still holds their defaults.
    if not sheets and (device or (output and not (kind == "c" and specs))):
        asked = " on ".join(filter(None, [", ".join(specs), device])) or "any kernel"
        raise options.BadCall(f"there is no entry for {asked}; see `autotune db list`")
    rows = upkeep.rows_of(sheets)
    if kind == "c":
        text = header.as_header(roots, specs, sheets)
    elif kind == "csv":
        text = export.as_csv(rows)
    else:
        text = json.dumps({"entries": list(map(export.as_json, rows))}, indent=1) + "\n"
    if output:
        store.write_atomically(output, text)
    else:
        click.echo(text, nl=False)


@db.command()
@options.specs
@click.option("--driver", help="Remove the entries of devices and drivers with this in their name.")
@click.option(
    "--older-than",
    "days",
    type=click.FloatRange(0, 1e5, min_open=True),
    metavar="DAYS",
    help="Remove entries older than this.",
)
@options.db
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def prune(
    specs: Specs, driver: str | None, days: float | None, db: Path | None, dry_run: bool
) -> None:
    """Remove stale entries, or those that the options select.

    Stale entries stay until their changed spec is seen to work: it has a later entry, or its default
    config is right on this machine.
    """
    from autotune.db import upkeep
    from autotune.diagnose.reverify import fault_of

    root = upkeep.existing(db, specs)[0]
    gone, spared = upkeep.prune(root, specs, driver, days, dry_run, fault_of)
    total = f"{'would remove' if dry_run else 'removed'} {len(gone)} entries"
    click.echo("\n".join([*gone, *spared, total]))
