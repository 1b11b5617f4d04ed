"""Opens a `Loader` that an earlier release pickled, as Lightning does with one that is among the hyper-parameters.

`util/old_names.py` finds the classes that have moved. This renames their attributes.
"""

from typing import Any

from feedline.loading.position import Cursor


def upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    if "_extent" not in attributes:
        return attributes
    attributes = dict(attributes)
    attributes["_epochs"], attributes["_stats"] = attributes.pop("_extent"), attributes.pop("_tally")
    stats = vars(attributes["_stats"])
    stats["samples"], stats["bad_samples"] = stats.pop("_samples"), stats.pop("_bad")
    cursor = attributes["_cursor"]
    if "place" in vars(cursor):  # A data module's loaders share a cursor, which is upgraded only once.
        old, cursor.__dict__ = vars(cursor), vars(Cursor(0))
        cursor.start, cursor._was_set = old["_start"], old["_requested"]
        cursor._committed = old["place"]._replace(is_at_end=old["is_at_end"])
        cursor._loaded = old["_loaded"] and old["_loaded"]._replace(is_at_end=old["_loaded_at_end"])
    return attributes
