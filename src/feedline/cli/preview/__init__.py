"""`feedline preview`."""

from typing import Annotated

import typer

from feedline.cli import output
from feedline.cli.arguments import DataPath, Labels, Section


def preview(
    path: DataPath,
    destination: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A .png or .jpg file, outside the data.")
    ] = "preview.png",
    count: Annotated[int, typer.Option("--count", "-n", min=1, max=1024, help="How many samples to draw.")] = 32,
    section: Section = None,
    labels: Labels = None,
    as_json: output.AsJson = False,
) -> None:
    """Draw a labelled sheet of the first samples that the model would see, augmentation included.

    The exit status is 0, or 1 if a bad sample was met, or 2 for a wrong call.
    """
    with output.at_work() as warned:
        from feedline.cli import parts
        from feedline.cli.preview import saving, sheet, tiles
        from feedline.storage.objects import shown

        saving.check_name(destination)
        with tiles.open_for_preview(path, section, labels, count) as loader:
            saving.check_place(destination, loader.dataset)
            drawn = tiles.first_tiles(loader, count)
            recipe, replaced = parts.recipe_of(loader), loader.stats()["replaced"]
        picture = sheet.draw(drawn, [shown(path) + (f", {section}" if section else ""), recipe])
        saving.save(picture, destination)
    if as_json:
        captions = [tile.caption for tile in drawn]
        result = {"output": destination, "samples": len(drawn), "transform": recipe, "captions": captions}
        output.print_json({"version": 1, **result, "replaced": replaced, "warnings": warned})
    else:
        output.say(f"Drew {output.counted(len(drawn), 'sample')} in {destination} ({recipe}).")
        if replaced:
            output.say(f"{output.counted(replaced, 'bad sample')} gave way to others; `feedline check` lists them all.")
    raise typer.Exit(output.BAD_DATA if replaced else 0)
