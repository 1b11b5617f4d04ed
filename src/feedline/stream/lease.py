"""Keeps a reader's hold on a bounded stream alive, however long a training step takes."""

import contextlib
import os
import threading

from feedline.errors import FeedlineError
from feedline.stream.wire import Home

SECONDS = 30.0  # for which a hold outlasts its latest renewal
_PATIENCE_SECONDS = 1.0


class Lease:
    """Its thread refers to nothing of the loader's, so that dropping the loader can end it."""

    def __init__(self, home: Home, origin: str, holder: str, claim: str) -> None:
        self.origin, self.claim = origin, claim
        self._home, self._holder, self._pid = home, holder, os.getpid()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="feedline-lease", daemon=True)
        self._thread.start()

    def end(self) -> None:
        if self._pid == os.getpid():  # a forked copy must leave the original's hold alone
            self._is_over.set()
            if self._thread is not threading.current_thread():  # the garbage collector may end it from any thread
                self._thread.join(2 * _PATIENCE_SECONDS)

    def _keep(self) -> None:
        # A failure is for the reader to find and report, when it next needs the server.
        while not self._is_over.wait(SECONDS / 10):
            with contextlib.suppress(FeedlineError):
                self._home.run("renew", self.origin, self._holder, self.claim, patience=_PATIENCE_SECONDS)
        with contextlib.suppress(FeedlineError):
            self._home.run("release", self.origin, self._holder, patience=_PATIENCE_SECONDS)
