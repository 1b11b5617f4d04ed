"""Where Feedline keeps what it can always compute again."""

import os

import platformdirs

from feedline.errors import ConfigError

_DEFAULT_LIMIT = 16 * 10**9


def cache_directory() -> str:
    """`FEEDLINE_CACHE`, else the platform's cache directory. It may not exist yet."""
    chosen = os.environ.get("FEEDLINE_CACHE") or platformdirs.user_cache_dir("feedline")
    return os.path.abspath(os.path.expanduser(chosen))


def cache_limit() -> int:
    """`FEEDLINE_CACHE_BYTES`, else 16 GB."""
    text = os.environ.get("FEEDLINE_CACHE_BYTES") or str(_DEFAULT_LIMIT)
    try:
        return max(int(float(text)), 0)
    except (ValueError, OverflowError):
        raise ConfigError(f"FEEDLINE_CACHE_BYTES={text!r} is not a number of bytes; write it like 16e9") from None
