"""Sends commands to a Redis server or cluster, and sends them again after a failure that may pass."""

import contextlib
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, TypeVar

from feedline.errors import ConfigError, StreamError
from feedline.stream.address import Address, import_redis

Command = Sequence[Any]
Node = tuple[str, int] | None  # None is the address that was given
_Result = TypeVar("_Result")

LONGEST_BLOCK = 2.0  # seconds for which one command may block, so that a silent server is told from a quiet stream
_FIRST_CONTACT = 10.0  # an address that has never answered is more likely wrong than restarting
_SILENCE = 30.0
_SLOTS = 16384
_PASSING_REPLIES = "BUSY", "MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN"  # older redis-py has no classes for these


class Refusal(StreamError):
    """The server understood a command and answered with an error."""

    reply = ""


def check_timeout(timeout: Any) -> float:
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) >= 0):
        raise ConfigError(f"timeout={timeout!r} is not a time; use a number of seconds, or 0 to wait without limit.")
    return float(timeout or math.inf)


class Server:
    """Safe on any thread, after a fork and in a pickle. Every command must be one that may be carried out twice.

    Several URLs are nodes of one cluster. They are reached with the credentials of the first.
    """

    def __init__(self, url: str, *other_urls: str, timeout: float) -> None:
        self.address, self.timeout = Address(url), timeout
        self._seeds: list[Node] = [None, *(Address(other).node for other in other_urls)]
        self._has_answered = False
        self._forget()

    def __repr__(self) -> str:
        return repr(self.address)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pid": None, "_idle": None, "_owners": None}

    def call(self, key: str | bytes, *command: Any, patience: float | None = None) -> Any:
        """The reply to one command, from the node that has `key`."""
        return self.pipeline([(key, command)], patience=patience)[0]

    def pipeline(self, commands: Sequence[tuple[str | bytes, Command]], patience: float | None = None) -> list[Any]:
        """The replies to (key, command) pairs, in one round trip to each node that has some of the keys."""

        def attempt() -> list[Any]:
            replies: list[Any] = [None] * len(commands)
            shares = defaultdict(list)
            for number, (key, _) in enumerate(commands):
                shares[self._owner(key)].append(number)
            for node, numbers in shares.items():
                with self._connection(node) as connection:
                    connection.send_packed_command(connection.pack_commands([commands[each][1] for each in numbers]))
                    for number in numbers:
                        replies[number] = connection.read_response()
            return replies

        return self._persist(attempt, patience)

    def converse(self, key: str | bytes, talk: Callable[[Any], _Result]) -> _Result:
        """Lend `talk` a redis-py connection to the node that has `key`. It must read every reply, and may run again."""

        def attempt() -> _Result:
            with self._connection(self._owner(key)) as connection:
                return talk(connection)

        return self._persist(attempt, None)

    def wait_for_entry(self, key: str, after: bytes | str, seconds: float) -> None:
        """Block until the Redis stream at `key` has an entry later than `after`, or for a part of `seconds`."""
        milliseconds = max(1, math.ceil(1000 * min(seconds, LONGEST_BLOCK)))
        self.call(key, "XREAD", "COUNT", 1, "BLOCK", milliseconds, "STREAMS", key, after)

    def keys(self, pattern: str, kind: str) -> set[bytes]:
        """The keys of one Redis type that match, on all nodes."""

        def attempt() -> set[bytes]:
            found: set[bytes] = set()
            for node in set(self._layout()):
                cursor = None
                while cursor != b"0":
                    cursor, keys = self._ask(node, "SCAN", cursor or 0, "MATCH", pattern, "COUNT", 10000, "TYPE", kind)
                    found.update(keys)
            return found

        return self._persist(attempt, None)

    def close(self) -> None:
        """Hang up the connections that are not in use. A later command opens new ones."""
        if self._pid == os.getpid():
            for idle in list(self._idle.values()):
                with contextlib.suppress(IndexError):
                    while True:
                        idle.pop().disconnect()

    def _forget(self) -> None:
        self._idle: defaultdict[Node, deque[Any]] = defaultdict(deque)
        self._owners: list[Node] | None = None  # of each slot; a single one where there is no cluster
        self._pid: int | None = os.getpid()

    def _persist(self, attempt: Callable[[], _Result], patience: float | None) -> _Result:
        if self._pid != os.getpid():
            self._forget()
        redis, failing_since, pause = import_redis(), None, 0.0
        while True:
            try:
                return attempt()
            except (redis.RedisError, OSError) as error:
                failure, may_pass = self.address.redact(error), _may_pass(redis.exceptions, error)
                is_refusal = isinstance(error, redis.ResponseError)
            # Raised out here, so that the original, which is not redacted, is not chained to it.
            if not may_pass:
                raise self._refusal(failure) if is_refusal else self._rejection(failure)
            failing_since, self._owners = failing_since or time.monotonic(), None
            limit = self.timeout if patience is None else patience
            limit = limit if self._has_answered else min(limit, _FIRST_CONTACT)
            if (left := failing_since + limit - time.monotonic()) <= 0:
                raise StreamError(
                    f"The Redis server at {self} could not be reached for {limit:g} s ({failure}); check that it is "
                    "running, and the URL."
                )
            time.sleep(min(pause, left))
            pause = min(2 * pause + 0.01, 0.5)

    def _refusal(self, reply: str) -> Refusal:
        problem = f"refused a command: {reply}"
        if "used memory > 'maxmemory'" in reply:
            problem = "is out of memory; raise its maxmemory, delete old streams, or write with max_samples=."
        refusal = Refusal(f"The Redis server at {self} {problem}")
        refusal.reply = reply
        return refusal

    def _rejection(self, failure: str) -> StreamError:
        return StreamError(
            f"The connection to {self} was not accepted ({failure}); check the URL's user and password and, for TLS, "
            "its ssl_ca_certs."
        )

    @contextlib.contextmanager
    def _connection(self, node: Node) -> Iterator[Any]:
        idle = self._idle[node]
        try:
            connection = idle.pop()
        except IndexError:
            connection = self.address.connection(node, min(self.timeout + LONGEST_BLOCK, _SILENCE))
        try:
            yield connection
        except BaseException:
            connection.disconnect()  # replies may be left on it
            raise
        idle.append(connection)

    def _ask(self, node: Node, *command: Any) -> Any:
        with self._connection(node) as connection:
            connection.send_command(*command)
            return connection.read_response()

    def _owner(self, key: str | bytes) -> Node:
        owners = self._layout()
        if len(owners) == 1:
            return owners[0]
        return owners[int(import_redis().crc.key_slot(key.encode() if isinstance(key, str) else key))]

    def _layout(self) -> list[Node]:
        if (owners := self._owners) is not None:
            return owners
        redis, seeds = import_redis(), self._seeds
        for seed in seeds[:-1]:
            with contextlib.suppress(redis.ConnectionError, redis.TimeoutError):
                return self._learn_layout(seed)
        return self._learn_layout(seeds[-1])

    def _learn_layout(self, seed: Node) -> list[Node]:
        owners = [seed]
        try:
            shards = self._ask(seed, "CLUSTER", "SLOTS")
        except import_redis().ResponseError:
            shards = []  # no cluster
        host = (seed or self.address.node or ("", 0))[0]
        for first, last, (name, port, *_), *_ in shards:
            node = (name.decode() if name else host, port)
            owners += [seed] * (_SLOTS - len(owners))
            owners[first : last + 1] = [node] * (last + 1 - first)
        self._seeds = list(dict.fromkeys([seed, *self._seeds, *owners]))
        self._owners, self._has_answered = owners, True
        return owners


def _may_pass(kinds: Any, error: Exception) -> bool:
    if isinstance(error, kinds.AuthenticationError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    moving = kinds.AskError, kinds.TryAgainError, kinds.ClusterDownError, kinds.ReadOnlyError
    passing = kinds.ConnectionError, kinds.TimeoutError, OSError, *moving
    return isinstance(error, passing) or str(error).partition(" ")[0] in _PASSING_REPLIES
