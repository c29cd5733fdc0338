"""What the subcommands share: options, output, and how errors end a command."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from autotune import paths
from autotune.errors import AutotuneError
from autotune.search import STRATEGIES

F = TypeVar("F", bound=Callable[..., Any])


class BadCall(click.ClickException):
    exit_code = 2


class Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except AutotuneError as error:
            from autotune.report.terminal import printable

            raise BadCall(printable(str(error))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise BadCall(f"{error.filename or 'a file'}: {error.strerror}") from None
        except MemoryError:
            raise BadCall("this machine is out of memory; use a smaller size") from None
        except KeyboardInterrupt:
            raise click.exceptions.Exit(130) from None


def complete_spec(ctx: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    names = [CompletionItem(name) for name in paths.bundled_specs() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


def parse_size(ctx: click.Context, param: click.Parameter, texts: Any) -> Any:
    """Values stay text: the spec knows which are numbers."""
    if not isinstance(texts, tuple):
        return texts and parse_size(ctx, param, (texts,))[0]
    sizes = []
    for text in texts:
        pairs = [part.partition("=") for part in text.split(",") if part.strip()]
        size = {name.strip(): value.strip() for name, _, value in pairs}
        if not size or len(size) < len(pairs) or not all(size.values()):
            raise click.BadParameter(f"'{text}': write each name once, as in n=4096,k=3")
        sizes.append(size)
    return sizes


def together(first: Callable[[F], F], second: Callable[[F], F]) -> Callable[[F], F]:
    return lambda command: first(second(command))


def emit(as_json: bool, data: Callable[[], object], text: Callable[[], str]) -> None:
    click.echo(json.dumps(data(), allow_nan=False) if as_json else text())


FOLDER = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
SECONDS = click.FloatRange(0, 1e7, min_open=True)
_size = partial(click.option, "--size", metavar="n=4096,k=3", callback=parse_size)

spec = click.argument("spec", shell_complete=complete_spec)
specs = click.argument("specs", metavar="[SPEC]...", nargs=-1, shell_complete=complete_spec)
size = _size(help="The problem size. Names left out are as in the spec's first size.")
sizes = _size("sizes", multiple=True, help="A size in place of the spec's; may be repeated.")
ranges = _size(
    "sizes",
    multiple=True,
    help="A size in place of the spec's, or a range such as n=1..4096; may be repeated.",
)
db = click.option(
    "--db",
    type=FOLDER,
    help="The database. Default: AUTOTUNE_DB, the nearest tuning_db/ above the spec, or the user's.",
)
objective = click.option(
    "--objective",
    type=click.Choice(["time", "energy"]),
    default="time",
    help="What the best config has the least of, for each launch.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
seed = click.option(
    "--seed", type=click.IntRange(0, 2**63), default=0, help="Seeds the search and the inputs."
)
trials = click.option("--trials", type=click.IntRange(1), help="The most configs to try per size.")
strategy = click.option(
    "--strategy",
    type=click.Choice(STRATEGIES),
    default="auto",
    help="How configs are picked. auto learns from each trial and stops by itself.",
)


def output(default: str) -> Callable[[F], F]:
    text = f"The file to write. Default: {default}."
    return click.option("-o", "--output", type=FILE, default=default, help=text)


def remote(many: bool) -> Callable[[F], F]:
    board = "Use a board over ssh, or a phone over adb." + " May be repeated." * many
    python = "A Python with numpy and pyopencl on the board. If python3 is none, a relay is used."
    return together(
        click.option("--remote", multiple=many, metavar="USER@BOARD|adb://[SERIAL]", help=board),
        click.option("--remote-python", default="python3", metavar="PATH", help=python),
    )


def target(many: bool = False) -> Callable[[F], F]:
    text = "An index or part of a name from `autotune devices`." + " May be repeated." * many
    return together(click.option("--device", multiple=many, help=text), remote(many))
