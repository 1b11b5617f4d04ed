"""The command line: a module a command. Each imports torch only when it runs, so that `--help` is instant."""

import warnings
from importlib import metadata
from typing import Annotated

import typer

from feedline.cli import output
from feedline.cli.bench import bench
from feedline.cli.cache import cache
from feedline.cli.check import check
from feedline.cli.demo import demo
from feedline.cli.index import index
from feedline.cli.preview import preview
from feedline.cli.stream import stream
from feedline.errors import FeedlineError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(check)
app.command()(preview)
app.command()(bench)
app.command()(index)
app.command()(cache)
app.command()(stream)


def _show_version(asked: bool) -> None:
    if asked:
        output.say(f"feedline {metadata.version('feedline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A fast, exactly resumable data loader for distributed PyTorch training."""


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: output.complain("Warning", message)
    try:
        app(prog_name="feedline")
    except FeedlineError as error:
        output.complain("Error", error)
        raise SystemExit(1) from None
