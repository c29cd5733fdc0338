"""`autotune init`."""

from pathlib import Path

import click


@click.command()
@click.argument("source", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--kernel", help="The entry point, if the file has several.")
def init(source: Path, kernel: str | None) -> None:
    """Write a spec and a reference for your kernel.

    Reads the signature and the undefined macros of SOURCE, and writes NAME.yaml and NAME.py beside
    it. Nothing is overwritten.
    """
    from autotune.spec.scaffold import scaffold

    spec, reference = scaffold(source, kernel)
    click.echo(f"Wrote {spec} and {reference}.")
    click.echo(f"Check the lines marked TODO, fill in the reference, then: autotune run {spec}")
