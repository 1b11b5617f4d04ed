"""What commands print with: styles and progress bars on a terminal, plain lines in a pipe or a log."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

_Item = TypeVar("_Item")

# Control characters, and those that break a line or reverse its direction.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

# No markup: file names may hold square brackets.
_output = Console(markup=False, highlight=False, emoji=False)
_errors = Console(stderr=True, soft_wrap=True)


def say(text: str, style: str | None = None) -> None:
    _output.print(_printable(text, _output), style=style, soft_wrap=not _output.is_terminal)


def heading(text: str) -> None:
    say("")
    say(text, "bold")


def emit(report: object) -> None:
    """One line of JSON, in ASCII."""
    print(json.dumps(report), flush=True)


def complain(kind: str, problem: object) -> None:
    line = " ".join(str(problem).splitlines())
    _errors.print(Text.assemble((f"{kind}: ", "bold red"), _printable(line, _errors)))


def track(items: Iterable[_Item], label: str, total: int) -> Iterator[_Item]:
    """`items`, with their progress on show."""
    if not _output.is_terminal:
        for done, item in enumerate(items, 1):
            yield item
            if done in (total // 2, total):
                say(f"{label}: {done}/{total}")
        return
    columns = TextColumn(f"{label:<24}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # No refresh thread: commands fork workers and take timings while a bar is up.
    with Progress(*columns, console=_output, auto_refresh=False) as progress:
        task = progress.add_task(label, total=total)
        for done, item in enumerate(items, 1):
            yield item
            progress.update(task, advance=1, refresh=done % max(1, total // 100) == 0)


def _printable(text: str, console: Console) -> str:
    """A file name may hold escape sequences, and need not be valid in the terminal's encoding."""
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return text.encode(console.encoding, "backslashreplace").decode(console.encoding)
