"""The command line. `commands` declares every command, and the module of a command's name does its work."""

from feedline.cli.commands import app, main

__all__ = ["app", "main"]
