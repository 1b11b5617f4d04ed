"""Holds the working tree to the latest release: the same batches, the same interface and the same stored formats.

`test_release.py` builds the release and runs `probe.py` under each of the two copies. The probe uses only public names.
"""

# The latest release. Change it with each new one.
COMMIT = "04da693f97a62293f3a4788b37849b8d61facb48"

# The probe's groups of cases, as they are named in batches.py, interface.py and stored.py.
BATCHES = (
    *("folders", "transforms", "mixup", "arrays", "tars", "combinations", "own_code"),
    *("orders", "ranks", "streams", "configs", "data_modules"),
)
INTERFACE = ("python", "command_line")
STORED = ("states", "streams", "published_index", "cache", "pickles", "checkpoints")
# These hold private classes, which move, so the release is not expected to open what the working tree stores.
STORED_ONE_WAY = ("pickled_sources",)
