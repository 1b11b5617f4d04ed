"""`feedline index`."""

from typing import Annotated, Any

import typer

from feedline.cli import output
from feedline.cli.arguments import Labels, Section


def index(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...",
            help="Shards, as paths, URLs, globs, brace ranges or their folder; or one folder of images; or one config.",
            show_default=False,
        ),
    ],
    publish: Annotated[
        str | None,
        typer.Option(metavar="PLACE", help="Write the shards' index to this folder or URL, for Tars(index=PLACE)."),
    ] = None,
    seek_points: Annotated[bool, typer.Option(help="Also record where each JPEG's decoding can begin.")] = True,
    again: Annotated[bool, typer.Option("--again", help="Read even the shards that are indexed already.")] = False,
    section: Section = None,
    labels: Labels = None,
    as_json: output.AsJson = False,
) -> None:
    """Index tar shards or images ahead of time. The data is only read. Exits with 1 if any of it is left out."""
    with output.at_work() as warnings:
        from feedline.cli import indexing

        parts = indexing.run(paths, section, labels, indexing.Wishes(publish, seek_points, again))
    problems = [problem for part in parts for problem in part.pop("problems")]
    parts = [part for part in parts if part]
    if as_json:
        output.print_json({"version": 1, "indexed": parts, "problems": problems, "warnings": warnings})
    else:
        for part in parts:
            _describe(part)
    for problem in problems:
        output.complain("Error", problem)
    raise typer.Exit(output.BAD_DATA if problems else 0)


def _describe(part: dict[str, Any]) -> None:
    holder = output.counted(part["shards"], "shard") if part["kind"] == "tars" else part["root"]
    output.say(f"{output.counted(part['samples'], 'sample')} in {holder}, {part['bytes'] / 1e6:,.1f} MB.")
    if part.get("extensions"):
        output.say(f"Members: {', '.join(part['extensions'])}.")
    if part["seek_points"]:
        output.say(f"Seek points: recorded for {output.counted(part['seek_points'], 'JPEG')}.")
    output.say(f"Index: {part['index']}" + (", to pass as Tars(..., index=)" if part.get("published") else ""))
