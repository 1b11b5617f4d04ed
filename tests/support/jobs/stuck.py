"""Gets stuck in the way that its first argument names, and says when. The second is a folder of images."""

import os
import sys
import time
from types import SimpleNamespace

from support.common import augment
from support.user_code import Calls, stall

import feedline
from feedline.sources.folder import scan


def announce_and_stall(*_):
    os.write(1, b"stuck\n")
    stall()


def announce_and_wait(_):
    os.write(1, b"stuck\n")
    time.sleep(600)


def main(way, folder):
    if way == "scan":
        # For this module alone, since the clean-up of temporary folders at exit would stall too.
        scan.os = SimpleNamespace(**vars(os) | {"scandir": announce_and_wait})
        scan._PATIENCE_SECONDS = -1  # as on a slow file system, where the scan goes to threads
    if way == "own code":
        loader = feedline.Loader(Calls(99, announce_and_stall), 2, num_workers=2)
    else:
        loader = feedline.Loader(feedline.ImageFolder(folder, augment(224)), 4, num_workers=2)
        next(iter(feedline.Loader(loader.dataset, 1, num_workers=0)))
        os.write(1, b"stuck\n")
    while True:
        for _ in loader:
            pass


if __name__ == "__main__":
    main(*sys.argv[1:])
