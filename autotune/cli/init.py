"""`autotune init`."""

from pathlib import Path

import click


@click.command()
@click.argument(
    "sources", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--kernel", help="The entry point, if there are several.")
@click.option("-D", "defines", multiple=True, metavar="NAME=VALUE", help="Define a macro.")
@click.option(
    "-I",
    "folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Look for headers there.",
)
def init(
    sources: tuple[Path, ...],
    kernel: str | None,
    defines: tuple[str, ...],
    folders: tuple[Path, ...],
) -> None:
    """Write a spec for your kernel.

    Reads SOURCES, joined in order, and writes NAME.yaml and an optional reference NAME.py beside
    the last. Nothing is overwritten.
    """
    from autotune.spec.scaffold.write import scaffold

    spec, reference, notes = scaffold(sources, kernel, defines, folders)
    click.echo(f"Wrote {spec} and {reference}.")
    for note in notes:
        click.echo(f"  {note}")
    click.echo(f"Check the lines marked TODO, then: autotune run {spec}")
    click.echo("Until you fill in the reference, the default config's output stands in for it.")
