"""`feedline check`."""

import typer

from feedline.cli import output
from feedline.cli.arguments import DataPath, Labels, Section


def check(path: DataPath, section: Section = None, labels: Labels = None, as_json: output.AsJson = False) -> None:
    """Read every sample as training would, and report classes, sizes, formats and each bad file.

    The exit status is 0 for sound data, 1 for bad samples, and 2 if the check could not be made.
    """
    with output.at_work() as warned:
        from feedline.cli.check.summary import summarise
        from feedline.cli.check.survey import survey
        from feedline.cli.check.text import show

        report = summarise(path, survey(path, section, labels), warned)
    if as_json:
        output.print_json(report)
    else:
        show(report)
    raise typer.Exit(0 if report["ok"] else output.BAD_DATA)
