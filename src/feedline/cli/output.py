"""Prints for every command. A terminal gets styles and bars, a pipe gets plain lines, and all text is escaped."""

import contextlib
import json
import logging
import os
import re
import sys
import textwrap
import time
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from feedline.errors import FeedlineError, FeedlineWarning

BAD_DATA, WRONG_CALL = 1, 2

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_DRAWINGS = 0.1
_TITLE_WIDTH = 9
_ARGUMENT = re.compile(r"\bpass (section|dtype|eos|labels)=")
_JOINERS = "\u200c\u200d"  # These are part of ordinary spelling in Persian and in India's scripts.


def plain(text: object) -> str:
    """Escape control characters, line breaks, changes of direction and undecodable bytes."""
    return "".join(map(_escaped, str(text)))


def say(text: str, style: str | None = None, indent: int = 0) -> None:
    """Print one line. On a terminal it wraps between words, never inside a path, and continues at column `indent`."""
    console = _console(stderr=False)
    line = _printable(text, console)
    if console.is_terminal:
        rest = " " * indent
        line = textwrap.fill(
            line, console.width, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
        )
    console.print(line, style=style)


def heading(text: str) -> None:
    say("")
    say(text, "bold")


def titled(title: str, lines: Iterable[str]) -> None:
    """Print lines in a column, with a short title beside the first."""
    for number, line in enumerate(lines):
        say(f"{'' if number else title:<{_TITLE_WIDTH}}{line}", indent=_TITLE_WIDTH)


def complain(kind: str, problem: object) -> None:
    console = _console(stderr=True)
    line = str(problem).partition("\n\nIn worker")[0]  # The rest is a traceback.
    console.print(Text.assemble((f"{kind}: ", "bold red"), _printable(line, console)))


def fail(problem: object, status: int) -> NoReturn:
    complain("Error", _ARGUMENT.sub(r"pass --\1 ", str(problem)))
    raise typer.Exit(status)


def print_json(result: Any) -> None:
    """Print ASCII. A byte that is not UTF-8 becomes the text `\\xNN`, since strict parsers refuse a lone surrogate."""
    print(json.dumps(_encodable(result), indent=2, allow_nan=False), flush=True)


def counted(count: int, thing: str, things: str | None = None) -> str:
    return f"{count:,} {thing if count == 1 else things or thing + 's'}"


@contextlib.contextmanager
def at_work() -> Iterator[list[str]]:
    """Keep the user's code off stdout, show and collect warnings, and treat Feedline's errors as a wrong call."""
    warned: list[str] = []

    def note(message: object, *_: Any, **__: Any) -> None:
        if str(message) not in warned:
            warned.append(str(message))
            complain("Warning", message)

    logger, handler = logging.getLogger("feedline"), _WarningHandler(note)
    logger.addHandler(handler)
    try:
        with _stdout_diverted(), warnings.catch_warnings():
            warnings.simplefilter("always", FeedlineWarning)
            warnings.showwarning = note
            yield warned
    except FeedlineError as error:
        fail(error, WRONG_CALL)
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def progress(label: str, total: int, *, is_result: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done. With `is_result` the bar stays, on stdout."""
    console = _console(stderr=not is_result)
    has_bar = console.is_terminal and not console.is_dumb_terminal
    title = TextColumn("{task.description}", markup=False)
    columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    # There is no refresh thread, since workers are forked and timings are taken while the bar is up.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=not is_result, redirect_stdout=False)
    task, done, shown_at = bar.add_task(f"{label:<24}", total=total), 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown_at
        done += amount
        pause = _SECONDS_BETWEEN_DRAWINGS if has_bar else _SECONDS_BETWEEN_LINES
        if done >= total or time.monotonic() - shown_at >= pause:
            shown_at = time.monotonic()
            if has_bar:
                bar.update(task, completed=done, refresh=True)
            else:
                console.print(f"{label}: {done}/{total}")

    with bar if has_bar else contextlib.nullcontext():
        yield advance


def track(items: Iterable[_Item], label: str, total: int, *, is_result: bool = False) -> Iterator[_Item]:
    """Yield the items and show the progress."""
    with progress(label, total, is_result=is_result) as advance:
        for item in items:
            yield item
            advance(1)


class _WarningHandler(logging.Handler):
    def __init__(self, note: Callable[[object], None]) -> None:
        super().__init__(logging.WARNING)
        self._note = note

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record.getMessage())


def _console(stderr: bool) -> Console:
    """Make a console for the stream as it is now. Markup is off, since file names may hold square brackets."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def _stdout_diverted() -> Iterator[None]:
    """Send stdout to stderr. The descriptor is redirected too, for C libraries and for workers that are not forked."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _printable(text: str, console: Console) -> str:
    """Escape what the terminal's encoding cannot show, since a file's name may hold anything."""
    return plain(text).encode(console.encoding, "backslashreplace").decode(console.encoding)


def _escaped(character: str) -> str:
    if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") and character not in _JOINERS:
        is_byte = "\udc80" <= character <= "\udcff"
        return f"\\x{ord(character) & 0xFF:02x}" if is_byte else character.encode("unicode_escape").decode()
    return character


def _encodable(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub("[\ud800-\udfff]", lambda found: _escaped(found[0]), value)
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value
