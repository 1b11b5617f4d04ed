"""`feedline cache`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from feedline.cli import output
from feedline.cli.cache.kinds import KINDS, Account, account_of
from feedline.util.cache import cache_directory


def cache(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KIND]...", help=f"Of {', '.join(KINDS)}. Without any, all.", show_default=False),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete them. Running jobs make them again.")] = False,
    as_json: output.AsJson = False,
) -> None:
    """Show or clear what Feedline has cached. No other file is touched.

    The exit status is 0, or 1 if some could not be listed or deleted, or 2 for a wrong call.
    """
    for name in names or ():
        if name not in KINDS:
            output.fail(f"The cache holds no {name!r}; name some of {', '.join(KINDS)}, or none.", output.WRONG_CALL)
    directory = cache_directory()
    accounts = {name: account_of(kind, directory, clear) for name, kind in KINDS.items() if name in (names or KINDS)}
    if as_json:
        output.print_json({"version": 1, "path": directory, "kinds": {k: vars(v) for k, v in accounts.items()}})
    else:
        _show(directory, accounts, clear)
    problems = [problem for account in accounts.values() for problem in account.problems]
    for problem in problems:
        output.complain("Error", problem)
    raise typer.Exit(output.BAD_DATA if problems else 0)


def _show(directory: str, accounts: dict[str, Account], cleared: bool) -> None:
    output.say(directory, "bold")
    for name, account in accounts.items():
        files, size = (account.deleted_files, account.deleted_bytes) if cleared else (account.files, account.bytes)
        output.titled(name, [f"{decimal(size):>10} {output.counted(files, 'file'):>13}  {KINDS[name].meaning}"])
    files, size = sum(each.files for each in accounts.values()), sum(each.bytes for each in accounts.values())
    if not cleared:
        output.say(f"{decimal(size)} in all." + (" --clear deletes them." if files else ""))
        return
    left = f" {output.counted(files, 'file')} ({decimal(size)}) in use or protected, and kept." if files else ""
    output.say(f"Deleted {decimal(sum(each.deleted_bytes for each in accounts.values()))}.{left}")
