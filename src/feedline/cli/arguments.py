"""The arguments that name some data."""

from typing import Annotated

import typer

DataPath = Annotated[
    str,
    typer.Argument(
        metavar="PATH",
        help="A folder of class folders, of shards or of MNIST files; a quoted shard pattern or URL; or a config.",
        show_default=False,
    ),
]
Section = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="The loader's part of the config, such as train.", show_default=False),
]
Labels = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="The CSV or text file that labels a flat folder.", show_default=False),
]
