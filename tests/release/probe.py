"""Runs under one copy of Feedline, and reports what it gives: `python -m release.probe JOB`, with the job as JSON.

In the first round it reports batches and the interface, and stores things. In the second it opens the other copy's.
"""

import gc
import json
import sys
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

import feedline
import feedline._native

from . import BATCHES, INTERFACE, STORED, STORED_ONE_WAY, batches, interface, stored


def groups(job):
    servers = SimpleNamespace(**job.servers)
    if job.round == "write":
        for module, names in (batches, BATCHES), (interface, INTERFACE):
            for name in names:
                yield f"{module.__name__.rpartition('.')[2]}.{name}", getattr(module, name)(servers)
    for name in STORED + STORED_ONE_WAY:
        (folder := Path(job.stored, name)).mkdir(parents=True, exist_ok=True)
        yield f"stored.{name}", getattr(getattr(stored, name), job.round)(folder, servers)


def collect(cases):
    """One group's failure leaves the other groups to be compared."""
    found = {}
    try:
        for name, value in cases:
            assert name not in found, f"two cases are named {name!r}"
            found[name] = value
    except Exception:
        return {"cases": found, "error": traceback.format_exc()}
    return {"cases": found, "error": None}


def main(job):
    warnings.simplefilter("ignore")
    gc.freeze()  # This keeps forks and collections quick.
    report = {name: collect(cases) for name, cases in groups(job) if job.servers["redis"] or "streams" not in name}
    modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == feedline.__name__}
    # The modules that are made up for old pickles have no file.
    report["modules"] = {name: module.__file__ for name, module in modules.items() if hasattr(module, "__file__")}
    Path(job.report).write_text(json.dumps(report))


if __name__ == "__main__":
    main(SimpleNamespace(**json.loads(sys.argv[1])))
