"""Runs jobs one after another, on a thread that exists only while there are some."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable


class Background:
    """A job must not raise. An instance serves one process, since a forked child lacks the thread."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.RLock()  # The garbage collector may add a job at any moment.
        self._jobs: deque[Callable[[], object]] = deque()
        self._thread: threading.Thread | None = None

    def add(self, job: Callable[[], object]) -> None:
        """The job may never run if no thread can be started, as happens while the interpreter shuts down."""
        with self._lock, contextlib.suppress(RuntimeError):
            self._jobs.append(job)
            if self._thread is None or not self._thread.is_alive():
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._thread = thread

    def clear(self) -> None:
        """Drop the jobs that have not begun."""
        with self._lock:
            self._jobs.clear()

    def wait(self, seconds: float | None) -> None:
        """Wait until the jobs are done, or for this long."""
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join(seconds)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    return
                job = self._jobs.popleft()
            job()
            del job  # What it holds is released outside the lock.
