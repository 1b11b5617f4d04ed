"""`feedline demo`."""

from pathlib import Path
from typing import Annotated

import typer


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
    """Train, stop, resume on another number of ranks, and compare speeds with DataLoader, in about a minute."""
    from feedline.cli.demo import tour

    if directory is None:
        tour.of_drawn_images()
    else:
        tour.of_folder(directory)
