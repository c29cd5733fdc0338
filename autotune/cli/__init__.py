"""The command. Each subcommand imports its work when it runs, so that `--help` is instant."""

import click

from autotune import __version__
from autotune.cli import capture, db, init, inspect, run
from autotune.cli.options import Main


@click.group(cls=Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="autotune")
def main() -> None:
    """Tune OpenCL kernels: search their configs, check each one, and keep the best.

    SPEC is a bundled kernel's name or the path of a spec. Start with `autotune run conv3d`, or with
    `autotune init my.cl` for your own kernel, or with `autotune capture` for a whole program.

    \b
    Shell completion (bash; use zsh_source or fish_source for those):
      eval "$(_AUTOTUNE_COMPLETE=bash_source autotune)"
    """


for command in (*run.COMMANDS, init.init, *capture.COMMANDS, *inspect.COMMANDS, db.db):
    main.add_command(command)
