"""Where Feedline keeps what it can always compute again."""

import os

import platformdirs


def cache_directory() -> str:
    """`FEEDLINE_CACHE`, else the platform's cache directory. It may not exist yet."""
    chosen = os.environ.get("FEEDLINE_CACHE") or platformdirs.user_cache_dir("feedline")
    return os.path.abspath(os.path.expanduser(chosen))
