"""Tells whether the native extension is installed and turned on."""

import functools
import importlib
import os


def native_missing() -> str | None:
    """Return the reason why the extension is not in use, or None if it is."""
    if os.environ.get("FEEDLINE_NATIVE") == "0":
        return "FEEDLINE_NATIVE=0 turns it off"
    return _import_failure()


@functools.cache
def _import_failure() -> str | None:
    try:
        native = importlib.import_module("feedline._native")
    except ModuleNotFoundError:
        return "it was not built when Feedline was installed, which takes a C++17 compiler and Python's headers"
    except ImportError as error:
        return f"it cannot be loaded: {error}"
    if os.environ.get("FEEDLINE_NATIVE") == "portable":
        native.set_vectorised(False)
    return None
