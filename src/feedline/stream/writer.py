"""What a simulation writes a stream with."""

import os
import secrets
import threading
import time
from collections.abc import Mapping
from typing import Any, Literal

from feedline.errors import ConfigError, StreamError, whole_number
from feedline.stream.chunk import encode
from feedline.stream.server import Server, check_timeout
from feedline.stream.wire import Home, spell_metadata


class _Turn:
    """One writer, as the server knows it. It takes each number once, which is what makes a retry harmless."""

    def __init__(self) -> None:
        self.pid, self.lock, self.name = os.getpid(), threading.Lock(), secrets.token_hex(8)
        self.number = 0  # of the latest chunk that is known to be stored
        self.is_in_doubt = False  # whether the one after it is


class StreamWriter:
    """Appends samples to the stream `name`, which it creates if need be. docs/streams.md describes every argument.

    Leaving a `with` block only hangs up; the stream ends once `writers` writers have called `finish`. A copy in
    another process, forked or pickled, is a writer of its own.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        writers: int = 1,
        max_samples: int | None = None,
        when_full: Literal["wait", "drop"] = "wait",
        metadata: Mapping[str, Any] | None = None,
        timeout: float | None = 600,
    ) -> None:
        if when_full not in ("wait", "drop"):
            raise ConfigError(f'when_full={when_full!r} is not a way to make room; use "wait" or "drop".')
        bound = 0 if max_samples is None else whole_number("max_samples", max_samples, 1)
        settings = whole_number("writers", writers, 1), bound, when_full, spell_metadata(metadata)
        self._home = Home(Server(url, timeout=check_timeout(timeout)), name)
        self._origin: bytes = self._home.run("open", *settings)
        self._turn: _Turn | None = _Turn()

    def put(self, /, **arrays: Any) -> None:
        """Append a chunk: arrays or tensors whose axis 0 counts the samples. It appears whole, and exactly once."""
        count, parts = encode(arrays)
        turn, server = self._own_turn(), self._home.server
        with turn.lock:
            self._settle(turn)
            deadline = time.monotonic() + server.timeout
            turn.is_in_doubt = True
            while (reply := self._home.run("put", self._origin, turn.name, turn.number + 1, count, *parts))[0] != b"OK":
                if (left := deadline - time.monotonic()) <= 0:
                    raise self._no_room(count, reply[2].decode())
                server.wait_for_entry(f"{self._home.key}:room", reply[1], left)
            turn.number += 1
            turn.is_in_doubt = False

    def finish(self) -> None:
        """Say that this writer is done. Calling it again does nothing."""
        turn = self._own_turn()
        with turn.lock:
            self._home.run("finish", self._origin, turn.name, turn.number)

    @property
    def dropped(self) -> int:
        """How many of the stream's samples `when_full="drop"` has discarded so far."""
        info = self._home.info()
        return 0 if info is None else info.dropped

    def close(self) -> None:
        """Hang up, without ending the stream."""
        self._home.server.close()

    def __enter__(self) -> "StreamWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"StreamWriter({str(self._home.server)!r}, {self._home.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_turn": None}

    def _own_turn(self) -> _Turn:
        if self._turn is None or self._turn.pid != os.getpid():
            self._turn = _Turn()
        return self._turn

    def _settle(self, turn: _Turn) -> None:
        """Use up the number of a put that failed. It may yet be stored, and the next chunk must not pass for it."""
        if turn.is_in_doubt:
            self._home.run("pass", self._origin, turn.name, turn.number + 1)
            turn.number += 1
            turn.is_in_doubt = False

    def _no_room(self, count: int, reader: str) -> StreamError:
        cause = f"reader {reader!r} still needs the oldest" if reader else "no reader has used the oldest"
        return StreamError(
            f"Timed out after {self._home.server.timeout:g} s waiting for room for {count} samples in the "
            f'{self._home}: it is full, and {cause}. Read it with mode="once" or a window well below max_samples, '
            'or raise timeout=; with when_full="drop" writers wait only for mode="once".'
        )
