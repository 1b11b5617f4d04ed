"""`feedline bench`."""

import math
from typing import Annotated

import typer

from feedline.cli import output
from feedline.cli.arguments import DataPath, Labels, Section


def bench(
    path: DataPath,
    seconds: Annotated[float, typer.Option(help="About how long to measure for, in all.")] = 30,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Instead of the config's, or 64.", show_default=False)
    ] = None,
    section: Section = None,
    labels: Labels = None,
    as_json: output.AsJson = False,
) -> None:
    """Time your data in Feedline and in the stock DataLoader, and say what limits it and what to change.

    The exit status is 0, or 1 if a bad sample was met, or 2 for a wrong call.
    """
    if not 0 < seconds < math.inf:
        output.fail(f"--seconds {seconds:g} is no length of time; use a number above 0, such as 30.", output.WRONG_CALL)
    with output.at_work() as warned:
        from feedline.cli.bench import measuring, report
        from feedline.errors import SampleError

        try:
            result = report.summarise(path, measuring.measure(path, section, labels, batch_size, seconds), warned)
        except SampleError as error:
            cause = str(error).splitlines()[0].rstrip(".")
            output.fail(f"{cause}; `feedline check` lists every bad sample.", output.BAD_DATA)
    if as_json:
        output.print_json(result)
    else:
        report.show(result)
    raise typer.Exit(output.BAD_DATA if result["bad_samples"] else 0)
