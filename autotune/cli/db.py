"""`autotune db`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import options
from autotune.cli.options import emit

if TYPE_CHECKING:
    from autotune.db.upkeep import Row

matching = click.option("--device", help="Only devices and drivers with this in their name.")


@click.group()
def db() -> None:
    """Read, share and maintain tuning databases.

    Without --db or AUTOTUNE_DB, they use the nearest tuning_db/ above SPEC or the current folder,
    or else the user's.
    """


def _rows(folder: Path | None, specs: tuple[str, ...], device: str | None) -> list[Row]:
    from autotune.db import store, upkeep

    sheets = [sheet for root in upkeep.existing(folder, specs) for sheet in store.read_all(root)]
    return upkeep.rows_of(sheets, specs, device)


@db.command("list")
@options.specs
@matching
@options.db
@options.as_json
def list_entries(
    specs: tuple[str, ...], device: str | None, db: Path | None, as_json: bool
) -> None:
    """List the entries, one a line."""
    from autotune.export import entries as export
    from autotune.report import diagnosis

    rows = _rows(db, specs, device)
    emit(
        as_json,
        lambda: {"entries": list(map(export.as_json, rows))},
        lambda: diagnosis.entries(rows),
    )


@db.command()
@options.specs
@matching
@options.db
@options.as_json
def show(specs: tuple[str, ...], device: str | None, db: Path | None, as_json: bool) -> None:
    """Show entries in full."""
    from autotune.export import entries as export
    from autotune.report import diagnosis

    rows = _rows(db, specs, device)
    emit(
        as_json,
        lambda: {"entries": list(map(export.as_json, rows))},
        lambda: "\n\n".join(map(diagnosis.entry, rows)) or "no entries",
    )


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
    emit(
        as_json,
        lambda: {
            "differences": [
                {"a": old and export.as_json(old), "b": new and export.as_json(new)}
                for old, new in pairs
            ]
        },
        lambda: "\n\n".join(diagnosis.difference(*pair) for pair in pairs) or "no differences",
    )


@db.command()
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--into", required=True, type=options.FOLDER, help="The database that takes the entries."
)
def merge(sources: tuple[Path, ...], into: Path) -> None:
    """Merge databases, and report each conflict.

    Of two entries for one size, the one with the surer speed-up over the baseline stays. The order
    of the sources makes no difference.
    """
    from autotune.db.merge import merge

    count, conflicts = merge(sources, into.resolve())
    click.echo(
        "\n".join(
            [
                *map(str, conflicts),
                f"merged {count} entries into {into}; {len(conflicts)} conflicts",
            ]
        )
    )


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
def check(specs: tuple[str, ...], db: Path | None) -> None:
    """Find damaged files and stale entries, with no device.

    The exit status is 2 for a damaged file, 1 for a stale entry, and else 0.
    """
    from autotune.db import upkeep
    from autotune.report.terminal import printable

    found = upkeep.check(upkeep.existing(db, specs)[0], specs)
    total = (
        f"{found.entries} entries; {len(found.damaged)} damaged files, "
        f"{len(found.stale)} stale entries"
    )
    click.echo(printable("\n".join([*found.damaged, *found.stale, *found.unchecked, total])))
    raise click.exceptions.Exit(2 if found.damaged else 1 if found.stale else 0)


@db.command()
@options.specs
@options.target()
@options.db
@click.option("--dry-run", is_flag=True, help="Change nothing.")
@options.as_json
def verify(
    specs: tuple[str, ...], db: Path | None, dry_run: bool, as_json: bool, **target: Any
) -> None:
    """Check and time the entries again on this device.

    Entries from other drivers of the same hardware are carried over, and an entry with a wrong
    result is no longer served. The exit status is 1 for a wrong result or a regression.
    """
    from autotune.backend.connection import connect
    from autotune.db import store, upkeep
    from autotune.db.specs import add_bundled, known
    from autotune.diagnose import reverify
    from autotune.model.measurement import Standing
    from autotune.report import diagnosis

    roots = upkeep.existing(db, specs)
    with connect(**target) as connection:
        here = [
            (root, path)
            for root in roots
            for path in store.files(root, hardware=connection.device.hardware)
        ]
        kernels = {sheet.kernel for root, path in here if (sheet := store.read(root, path))}
        add_bundled(found := known(roots[0], sorted(kernels), specs))
        if broken := [why for group in found.values() for why in group.broken]:
            raise options.BadCall(f"{broken[0]}\nMend it, or name the SPECs to verify")
        if unknown := [kernel for kernel, group in found.items() if not group.specs]:
            raise options.BadCall(
                f"no spec is known for {', '.join(unknown)}; name the SPECs to verify"
            )
        verdicts = [
            verdict
            for group in found.values()
            for spec in group.specs
            for verdict in reverify.verify(connection, spec, roots, not dry_run)
        ]
    emit(
        as_json,
        lambda: {"results": list(map(vars, verdicts))},
        lambda: diagnosis.verdicts(verdicts),
    )
    if any(verdict.status in (Standing.WRONG, Standing.REGRESSION) for verdict in verdicts):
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
@click.option(
    "-o", "--output", type=options.FILE, help="The file to write, in place of standard output."
)
@matching
@options.db
def export(
    specs: tuple[str, ...], kind: str, output: Path | None, device: str | None, db: Path | None
) -> None:
    """Write entries as JSON, CSV or a C header."""
    from autotune.db import store, upkeep
    from autotune.export import entries as export
    from autotune.export import header

    rows = _rows(db, specs, device)
    if kind == "c":
        roots = upkeep.existing(db, specs)
        sheets = [sheet for root in roots for sheet in store.read_all(root)]
        text = header.as_header(roots[0], specs, upkeep.selected(sheets, specs, None), device)
    else:
        text = (
            export.as_csv(rows)
            if kind == "csv"
            else json.dumps({"entries": list(map(export.as_json, rows))}, indent=1) + "\n"
        )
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
    specs: tuple[str, ...], driver: str | None, days: float | None, db: Path | None, dry_run: bool
) -> None:
    """Remove stale entries, or those that the options select."""
    from autotune.db import upkeep

    gone = upkeep.prune(upkeep.existing(db, specs)[0], specs, driver, days, dry_run)
    total = f"{'would remove' if dry_run else 'removed'} {len(gone)} entries"
    click.echo("\n".join([*(f"{row}: {why}" for row, why in gone), total]))
