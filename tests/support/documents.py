"""Documents whose every token is different, so that a lost or doubled token shows."""

import os
from pathlib import Path

import numpy as np


def numbered_documents(lengths):
    ends = np.cumsum(lengths).tolist()
    return [list(range(end - size + 1, end + 1)) for size, end in zip(lengths, ends, strict=True)]


def sequences_in(rows, field="input_ids"):
    """Cut packed rows where the positions restart, and leave out the filling."""
    found = []
    for row in rows:
        starts = np.flatnonzero(row["position_ids"].numpy() == 0)[1:]
        parts = (np.split(row[name].numpy(), starts) for name in ("input_ids", "position_ids", field))
        for ids, positions, values in zip(*parts, strict=True):
            assert positions.tolist() == list(range(len(ids)))
            found += [(ids.tolist(), values.tolist())] if ids.any() else []
    return [values for _, values in sorted(found)]


class Lines:
    """A user's own dataset, which reads a file anew for every sample and logs each read."""

    def __init__(self, path, log):
        self.path, self.log = path, log

    def __len__(self):
        return len(Path(self.path).read_bytes().splitlines())

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            log.write(".")
        return list(Path(self.path).read_bytes().splitlines()[index])

    def reads(self):
        return os.path.getsize(self.log)
