"""`feedline index`."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from feedline.cli import terminal
from feedline.errors import FeedlineError


def index(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...",
            help="Tar shards, as paths, URLs, globs, brace ranges or their folder; or one folder of <class>/<image>.",
            show_default=False,
        ),
    ],
    publish: Annotated[
        str | None,
        typer.Option(metavar="PLACE", help="Write the shards' index to this folder or URL, for Tars(index=PLACE)."),
    ] = None,
    seek_points: Annotated[bool, typer.Option(help="Also record where each JPEG's decoding can begin.")] = True,
    again: Annotated[bool, typer.Option("--again", help="Read even the shards that are indexed already.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object and no progress.")] = False,
) -> None:
    """Index tar shards or an image folder ahead of time. The data is only read. Exits with 1 if any is left out."""
    from feedline.cli import indexing

    track = _unseen if as_json else terminal.track
    try:
        report = indexing.run(paths, publish, seek_points, again, track)
    except FeedlineError as error:
        if as_json:
            terminal.emit({"problems": [str(error)]})
        raise
    if as_json:
        terminal.emit(report)
    else:
        _describe(report)
    for problem in report["problems"]:
        terminal.complain("Error", problem)
    raise typer.Exit(1 if report["problems"] else 0)


def _describe(report: dict[str, Any]) -> None:
    shards = f" in {report['shards']:,} shard(s)" if report["kind"] == "tars" else ""
    terminal.say(f"{report['samples']:,} samples{shards}, {report['bytes'] / 1e6:,.1f} MB.")
    if report.get("extensions"):
        terminal.say(f"Members: {', '.join(report['extensions'])}.")
    if report["seek_points"]:
        terminal.say(f"Seek points: recorded for {report['seek_points']:,} JPEG(s).")
    terminal.say(f"Index: {report['index']}" + (", to pass as Tars(..., index=)" if report.get("published") else ""))


def _unseen(items: Iterable[Any], label: str, total: int) -> Iterator[Any]:
    return iter(items)
