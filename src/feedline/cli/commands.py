"""Every command's arguments, help and exit status.

A command imports its work only when it runs, so that `--help`, `cache` and `stream` do not import torch.
"""

import math
import warnings
from importlib import metadata
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from feedline.cli import output
from feedline.cli.cache import KINDS, cache_report, show_cache
from feedline.errors import FeedlineError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_DataPath = Annotated[
    str,
    typer.Argument(
        metavar="PATH",
        help="A folder of class folders, shards, Parquet, tokens or MNIST; a quoted pattern or URL; or a config.",
        show_default=False,
    ),
]
_Section = Annotated[
    str | None, typer.Option(metavar="KEY", help="The loader's part of the config, such as train.", show_default=False)
]
_Labels = Annotated[
    str | None, typer.Option(metavar="FILE", help="The CSV or text file that labels a flat folder.", show_default=False)
]
_LabelColumn = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="That file's column of labels: its heading, or its number from 0.", show_default=False
    ),
]
_SeqLen = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The length of a window of tokens, instead of 1,024.", show_default=False),
]
_Dtype = Annotated[
    str | None, typer.Option(metavar="TYPE", help="The type of bare tokens, such as uint16.", show_default=False)
]
_Eos = Annotated[int | None, typer.Option(metavar="ID", help="The token that ends each document.", show_default=False)]
_Bos = Annotated[int | None, typer.Option(metavar="ID", help="The token that begins each one.", show_default=False)]
_AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: output.complain("Warning", message)
    try:
        app(prog_name="feedline")
    except FeedlineError as error:
        output.complain("Error", error)
        raise SystemExit(1) from None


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


@app.command()
def demo(
    directory: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]",
            help="Your images, as DIR/<class>/<image>; they are only read. Without it, a set is drawn.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Train, stop, resume on other ranks, and compare batches and speeds with torch's loader, in about a minute."""
    from feedline.cli.demo import run_demo

    run_demo(directory)


@app.command()
def check(
    path: _DataPath,
    section: _Section = None,
    labels: _Labels = None,
    label_column: _LabelColumn = None,
    seq_len: _SeqLen = None,
    dtype: _Dtype = None,
    eos: _Eos = None,
    bos: _Bos = None,
    as_json: _AsJson = False,
) -> None:
    """Read every sample as training would, and report classes, sizes, formats and each bad file.

    The exit status is 0 for sound data, 1 for bad samples, and 2 if the check could not be made.
    """
    with output.at_work() as warned:
        from feedline.cli.check import run_check
        from feedline.cli.check_report import show_check
        from feedline.cli.tokens import TokenOptions

        tokens = TokenOptions(seq_len, dtype, eos, bos)
        report = run_check(path, section, _label_file(labels, label_column), tokens) | {"warnings": warned}
    (output.print_json if as_json else show_check)(report)
    raise typer.Exit(0 if report["ok"] else output.BAD_DATA)


@app.command()
def preview(
    path: _DataPath,
    destination: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A .png or .jpg file, outside the data.")
    ] = "preview.png",
    count: Annotated[int, typer.Option("--count", "-n", min=1, max=1024, help="How many samples to draw.")] = 32,
    section: _Section = None,
    labels: _Labels = None,
    label_column: _LabelColumn = None,
    seq_len: _SeqLen = None,
    dtype: _Dtype = None,
    eos: _Eos = None,
    bos: _Bos = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="FILE", help="A tokenizer.json, to show tokens as text.", show_default=False)
    ] = None,
    as_json: _AsJson = False,
) -> None:
    """Draw a labelled sheet of the first samples that the model would see, augmentation included.

    The exit status is 0, or 1 if a bad sample was met, or 2 for a wrong call.
    """
    with output.at_work() as warned:
        from feedline.cli.preview import run_preview, show_preview
        from feedline.cli.tokens import TokenOptions

        tokens = TokenOptions(seq_len, dtype, eos, bos)
        report = run_preview(
            path, section, _label_file(labels, label_column), tokens, tokenizer, count, destination
        ) | {"warnings": warned}
    (output.print_json if as_json else show_preview)(report)
    raise typer.Exit(output.BAD_DATA if report["replaced"] else 0)


@app.command()
def bench(
    path: _DataPath,
    seconds: Annotated[float, typer.Option(help="About how long to measure for, in all.")] = 30,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Instead of the config's, or 64.", show_default=False)
    ] = None,
    section: _Section = None,
    labels: _Labels = None,
    label_column: _LabelColumn = None,
    seq_len: _SeqLen = None,
    dtype: _Dtype = None,
    eos: _Eos = None,
    bos: _Bos = None,
    as_json: _AsJson = False,
) -> None:
    """Time your data in torch's DataLoader and in Feedline's two loaders, and say what limits it and what to change.

    The exit status is 0, or 1 if a bad sample was met, or 2 for a wrong call.
    """
    if not 0 < seconds < math.inf:
        output.fail(f"--seconds {seconds:g} is no length of time; use a number above 0, such as 30.", output.WRONG_CALL)
    with output.at_work() as warned:
        from feedline.cli.bench import run_bench
        from feedline.cli.bench_report import show_bench
        from feedline.cli.tokens import TokenOptions

        tokens = TokenOptions(seq_len, dtype, eos, bos)
        report = run_bench(path, section, _label_file(labels, label_column), tokens, batch_size, seconds) | {
            "warnings": warned
        }
    (output.print_json if as_json else show_bench)(report)
    raise typer.Exit(output.BAD_DATA if report["bad_samples"] else 0)


@app.command()
def index(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...",
            help="Shards or Parquet files, as paths, URLs, patterns or their folder; a folder of images; or a config.",
            show_default=False,
        ),
    ],
    publish: Annotated[
        str | None,
        typer.Option(metavar="PLACE", help="Write the shards' index to this folder or URL, for Tars(index=PLACE)."),
    ] = None,
    seek_points: Annotated[bool, typer.Option(help="Also record where each JPEG's decoding can begin.")] = True,
    again: Annotated[bool, typer.Option("--again", help="Read even the shards that are indexed already.")] = False,
    section: _Section = None,
    labels: _Labels = None,
    label_column: _LabelColumn = None,
    as_json: _AsJson = False,
) -> None:
    """Index tar shards, Parquet or images ahead of time. The data is only read. Exits with 1 if any is left out."""
    with output.at_work() as warned:
        from feedline.cli.index import IndexOptions, run_index, show_index

        report = run_index(
            paths, section, _label_file(labels, label_column), IndexOptions(publish, seek_points, again)
        ) | {"warnings": warned}
    (output.print_json if as_json else show_index)(report)
    _exit_with(report["problems"])


@app.command()
def cache(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KIND]...", help=f"Of {', '.join(KINDS)}. Without any, all.", show_default=False),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete them. Running jobs make them again.")] = False,
    as_json: _AsJson = False,
) -> None:
    """Show or clear what Feedline has cached. No other file is touched.

    The exit status is 0, or 1 if some could not be listed or deleted, or 2 for a wrong call.
    """
    for name in names or ():
        if name not in KINDS:
            output.fail(f"The cache holds no {name!r}; name some of {', '.join(KINDS)}, or none.", output.WRONG_CALL)
    report = cache_report(names or KINDS, clear)
    if as_json:
        output.print_json(report)
    else:
        show_cache(report, clear)
    _exit_with([problem for usage in report["kinds"].values() for problem in usage["problems"]])


@app.command()
def stream(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, such as redis://127.0.0.1:6379.")],
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="One stream. Without it, all.", show_default=False)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, with an object for each stream.")] = False,
) -> None:
    """Show the streams on a Redis server: their fields, size and rate, and whether they have ended."""
    from feedline.cli.stream import show_streams

    show_streams(url, name, as_json)


def _label_file(labels: str | None, column: str | None) -> tuple[str, str | None] | None:
    if labels is None and column is not None:
        output.fail("--label-column is for a label file; add --labels FILE, or leave it out.", output.WRONG_CALL)
    return None if labels is None else (labels, column)


def _exit_with(problems: list[str]) -> NoReturn:
    for problem in problems:
        output.complain("Error", problem)
    raise typer.Exit(output.BAD_DATA if problems else 0)
