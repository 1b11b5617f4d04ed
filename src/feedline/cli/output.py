"""Output for commands that print other people's names: results on stdout, all else on stderr, nothing unescaped."""

import contextlib
import json
import logging
import os
import re
import sys
import time
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from feedline.cli import terminal
from feedline.errors import FeedlineError, FeedlineWarning

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]

BAD_DATA, WRONG_CALL = 1, 2

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_DRAWINGS = 0.1
_ARGUMENT = re.compile(r"\bpass (section|labels)=")
_JOINERS = "\u200c\u200d"  # part of ordinary spelling in Persian and in India's scripts


def plain(text: object) -> str:
    """With control characters, line breaks, changes of direction and undecodable bytes written as escapes."""
    return "".join(map(_harmless, str(text)))


def say(text: str, style: str | None = None) -> None:
    terminal.say(plain(text), style)


def complain(kind: str, problem: object) -> None:
    terminal.complain(kind, plain(problem))


def fail(problem: object, status: int) -> NoReturn:
    summary = str(problem).partition("\n\nIn worker")[0]  # the rest is a traceback
    complain("Error", _ARGUMENT.sub(r"pass --\1 ", summary))
    raise typer.Exit(status)


def print_json(result: Any) -> None:
    """In ASCII. A byte that is not UTF-8 becomes the text `\\xNN`, since strict parsers refuse a lone surrogate."""
    print(json.dumps(_encodable(result), indent=2, allow_nan=False))


def counted(count: int, thing: str, things: str | None = None) -> str:
    return f"{count:,} {thing if count == 1 else things or thing + 's'}"


@contextlib.contextmanager
def at_work() -> Iterator[list[str]]:
    """Keeps the user's code off stdout, shows and gathers warnings, and takes Feedline's errors for a wrong call."""
    warned: list[str] = []

    def note(message: object, *_: Any, **__: Any) -> None:
        if str(message) not in warned:
            warned.append(str(message))
            complain("Warning", message)

    logger, handler = logging.getLogger("feedline"), _Noting(note)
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
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each amount of work done."""
    console = Console(stderr=True, markup=False, highlight=False)
    has_bar = console.is_terminal and not console.is_dumb_terminal
    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # No refresh thread, since workers are forked while the bar is up.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task, done, shown_at = bar.add_task(label, total=total), 0, time.monotonic()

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


class _Noting(logging.Handler):
    def __init__(self, note: Callable[[object], None]) -> None:
        super().__init__(logging.WARNING)
        self._note = note

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record.getMessage())


@contextlib.contextmanager
def _stdout_diverted() -> Iterator[None]:
    """The descriptor too, for C libraries and for workers that are not forked."""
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


def _harmless(character: str) -> str:
    if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") and character not in _JOINERS:
        is_byte = "\udc80" <= character <= "\udcff"
        return f"\\x{ord(character) & 0xFF:02x}" if is_byte else character.encode("unicode_escape").decode()
    return character


def _encodable(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub("[\ud800-\udfff]", lambda found: _harmless(found[0]), value)
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value
