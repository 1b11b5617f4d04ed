"""Brace ranges and globs, as a shell reads them."""

import fnmatch
import math
import re

from feedline.errors import ConfigError
from feedline.storage.objects import is_url, is_web, shown

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WILD = re.compile(r"[*?\[]")
_MOST_NAMES = 10**7


def expand_braces(pattern: str) -> list[str]:
    """`a-{08..10}.tar` and `{a,b}.tar`, in the order written."""
    found = list(_BRACES.finditer(pattern))
    if not found:
        return [pattern]
    if math.prod(abs(int(each[2]) - int(each[1])) + 1 for each in found if each[1]) > _MOST_NAMES:
        raise ConfigError(f"{shown(pattern)} stands for over {_MOST_NAMES:,} names; check its ranges.")
    first, last, words = found[0].groups()
    if words is None:
        width = max(len(first), len(last)) if any(len(end) > 1 and end[0] == "0" for end in (first, last)) else 0
        stride = 1 if int(first) <= int(last) else -1
        choices = [str(number).zfill(width) for number in range(int(first), int(last) + stride, stride)]
    else:
        choices = words.split(",")
    before, after = pattern[: found[0].start()], pattern[found[0].end() :]
    names = [name for choice in choices for name in expand_braces(before + choice + after)]
    return list(dict.fromkeys(names)) if "{" in before else names  # nested braces give the outer choices repeatedly


def tidied(name: str) -> str:
    """A doubled slash counts as one in a bucket, as on a disk and in obstore's listings."""
    if not is_url(name) or is_web(name):
        return name
    scheme, mark, rest = name.partition("://")
    return scheme + mark + re.sub("/+", "/", rest)


def is_glob(pattern: str) -> bool:
    return "*" in shown(pattern) if is_web(pattern) else _WILD.search(pattern) is not None


def fixed_start(pattern: str) -> str:
    return _WILD.split(pattern, maxsplit=1)[0]


def matches(parts: list[str], wanted: list[str]) -> bool:
    """Whether a path fits a glob, both split at slashes. `**` is any number of folders; wildcards skip hidden names."""
    if not parts or not wanted:
        return not parts and not wanted
    is_hidden = parts[0].startswith(".") and not wanted[0].startswith(".")
    if wanted[0] == "**":
        return matches(parts, wanted[1:] or ["*"]) or (not is_hidden and matches(parts[1:], wanted))
    return not is_hidden and fnmatch.fnmatchcase(parts[0], wanted[0]) and matches(parts[1:], wanted[1:])
