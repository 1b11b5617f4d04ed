"""Other names for `output`'s functions."""

from feedline.cli.output import complain, heading, say, track
from feedline.cli.output import print_json as emit

__all__ = ["complain", "emit", "heading", "say", "track"]
