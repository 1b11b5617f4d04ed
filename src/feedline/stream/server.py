"""Talks to a Redis server or cluster: sends commands, retries after transient failures, and waits for changes."""

import contextlib
import math
import os
import selectors
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, TypeVar

from feedline.errors import ConfigError, StreamError
from feedline.stream.redis_internals import Address, Command, Connection, Node, import_redis, is_transient, key_slot

_Result = TypeVar("_Result")

# No command blocks for longer than this, so that a dead server can be told from a quiet stream.
_LONGEST_BLOCK_SECONDS = 2.0
# An address that has never answered is more likely wrong than restarting, so it gets only this long.
_FIRST_CONTACT_SECONDS = 10.0
_SOCKET_TIMEOUT_SECONDS = 30.0
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.005, 0.25
_SLOTS = 16384


class Refusal(StreamError):
    """The server understood a command and answered with an error."""

    reply = ""


def check_timeout(timeout: Any) -> float:
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) >= 0):
        raise ConfigError(f"timeout={timeout!r} is not a time; use a number of seconds, or 0 to wait without limit.")
    return float(timeout or math.inf)


class Server:
    """A client that is safe on any thread, after a fork and in a pickle. A copy has connections of its own.

    Every command must be harmless if it is carried out twice, since it is sent again when its reply is lost.
    Several URLs are nodes of one cluster, and all are reached with the credentials of the first.
    """

    _owners: list[Node] | None  # Each slot has a node here. Without a cluster there is only one.

    def __init__(self, url: str, *other_urls: str, timeout: float) -> None:
        self.address, self.timeout = Address(url), timeout
        self._seeds: list[Node] = [None, *(Address(other).node for other in other_urls)]
        self._has_answered = False
        self._reset()

    def __repr__(self) -> str:
        return repr(self.address)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pid": None, "_idle": None, "_owners": None}

    def call(self, key: str | bytes, *command: Any, timeout: float | None = None) -> Any:
        """Send one command to the node that has `key`, and return the reply."""
        return self.pipeline([(key, command)], timeout)[0]

    def pipeline(self, commands: Sequence[tuple[str | bytes, Command]], timeout: float | None = None) -> list[Any]:
        """Return the replies to (key, command) pairs, with one round trip to each node that has some of the keys."""

        def attempt() -> list[Any]:
            replies: list[Any] = [None] * len(commands)
            by_node = defaultdict(list)
            for number, (key, _) in enumerate(commands):
                by_node[self._owner(key)].append(number)
            for node, numbers in by_node.items():
                with self._connection(node) as connection:
                    connection.send([commands[number][1] for number in numbers])
                    for number in numbers:
                        replies[number] = connection.read()
            return replies

        return self._retry(attempt, timeout)

    def with_connection(self, key: str | bytes, exchange: Callable[[Connection], _Result]) -> _Result:
        """Lend `exchange` a connection to the node that has `key`. It must read every reply, and may be run again."""

        def attempt() -> _Result:
            with self._connection(self._owner(key)) as connection:
                return exchange(connection)

        return self._retry(attempt)

    def node_of(self, key: str) -> Node:
        return self._retry(lambda: self._owner(key))

    def has_moved(self, key: str) -> bool:
        """Ask anew which node has `key`, and tell whether it is another one than was in use."""
        before = self.node_of(key)
        self._owners = None
        return self.node_of(key) != before

    def wait_for_entry(self, key: str, after: bytes | str, seconds: float) -> None:
        """Block until the Redis stream at `key` has an entry later than `after`. This may return before `seconds`."""
        milliseconds = max(1, math.ceil(1000 * min(seconds, _LONGEST_BLOCK_SECONDS)))
        self.call(key, "XREAD", "COUNT", 1, "BLOCK", milliseconds, "STREAMS", key, after)

    def keys(self, pattern: str, kind: str) -> set[bytes]:
        """Find the matching keys of one Redis type on all nodes."""

        def attempt() -> set[bytes]:
            found: set[bytes] = set()
            for node in set(self._slot_owners()):
                with self._connection(node) as each:
                    cursor = None
                    while cursor != b"0":
                        cursor, keys = each.ask("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 10000, "TYPE", kind)
                        found.update(keys)
            return found

        return self._retry(attempt)

    def close(self) -> None:
        """Close the connections that are not in use. A later command opens new ones."""
        if self._pid == os.getpid():
            for idle in list(self._idle.values()):
                with contextlib.suppress(IndexError):
                    while True:
                        idle.pop().close()

    def _reset(self) -> None:
        self._idle: defaultdict[Node, deque[Connection]] = defaultdict(deque)
        self._owners = None
        self._pid: int | None = os.getpid()

    def _retry(self, attempt: Callable[[], _Result], timeout: float | None = None) -> _Result:
        if self._pid != os.getpid():
            self._reset()
        redis, failing_since, pause = import_redis(), None, 0.0
        while True:
            try:
                return attempt()
            except (redis.RedisError, OSError) as error:
                failure, may_retry = self.address.redact(error), is_transient(error)
                is_refusal = isinstance(error, redis.ResponseError)
            # Errors are raised outside the handler, so that the original, which may hold the password, is not chained.
            if not may_retry and is_refusal:
                raise self._refusal(failure)
            if not may_retry:
                raise StreamError(
                    f"The connection to {self} was not accepted ({failure}); check the URL's user and password and, "
                    "for TLS, its ssl_ca_certs."
                )
            failing_since, self._owners = failing_since or time.monotonic(), None
            self.close()  # The idle connections may lead to a node that the address no longer stands for.
            limit = self.timeout if timeout is None else timeout
            limit = limit if self._has_answered else min(limit, _FIRST_CONTACT_SECONDS)
            if (left := failing_since + limit - time.monotonic()) <= 0:
                if is_refusal:
                    raise StreamError(
                        f"The Redis server at {self} was not ready for {limit:g} s ({failure}); check that any "
                        "failover or resharding has finished, and that the URL leads to a primary."
                    )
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

    @contextlib.contextmanager
    def _connection(self, node: Node) -> Iterator[Connection]:
        idle = self._idle[node]
        try:
            connection = idle.pop()
        except IndexError:
            seconds = min(self.timeout + _LONGEST_BLOCK_SECONDS, _SOCKET_TIMEOUT_SECONDS)
            connection = self.address.connection(node, seconds)
        try:
            yield connection
        except BaseException:
            connection.close()  # It may have unread replies, which the next command would take for its own.
            raise
        idle.append(connection)

    def _owner(self, key: str | bytes) -> Node:
        owners = self._slot_owners()
        return owners[0] if len(owners) == 1 else owners[key_slot(key)]

    def _slot_owners(self) -> list[Node]:
        if (owners := self._owners) is not None:
            return owners
        redis, (*seeds, last) = import_redis(), self._seeds
        for seed in seeds:
            with contextlib.suppress(redis.ConnectionError, redis.TimeoutError):
                return self._ask_for_slots(seed)
        return self._ask_for_slots(last)

    def _ask_for_slots(self, seed: Node) -> list[Node]:
        shards = self._ask_if_allowed(seed, "CLUSTER", "SLOTS")
        if shards == []:
            raise import_redis().ConnectionError("the node has left its cluster, or has yet to join one")
        owners = [self._primary_of(seed)] if shards is None else [seed] * _SLOTS
        known, host = [*owners[:1], *self._seeds], (seed or self.address.node or ("", 0))[0]
        for first, last, *members in shards or ():
            nodes = [(name.decode() if name else host, port) for name, port, *_ in members]  # The primary comes first.
            owners[first : last + 1] = nodes[:1] * (last + 1 - first)
            known += nodes
        self._seeds = list(dict.fromkeys(known))
        self._owners, self._has_answered = owners, True
        return owners

    def _primary_of(self, node: Node) -> Node:
        """After a failover, the address may be a replica's. Return its primary if that can be reached, or else it."""
        role = self._ask_if_allowed(node, "ROLE")
        if role and role[0] == b"slave" and self.address.node:
            with contextlib.suppress(import_redis().RedisError, OSError):
                if self._ask_if_allowed(primary := (role[1].decode(), role[2]), "ROLE"):
                    return primary
        return node

    def _ask_if_allowed(self, node: Node, *command: str) -> Any:
        """Return the reply, or None if the node refuses the command, as one outside a cluster does with CLUSTER."""
        with self._connection(node) as connection, contextlib.suppress(import_redis().ResponseError):
            return connection.ask(*command)
        return None


class KeyListener:
    """Waits for keys to change without reading them, since a blocking read of a list takes an entry out of it.

    It uses Redis's client tracking, which needs no change to the server's configuration. Where that fails, it polls.
    """

    def __init__(self, server: Server, keys: Sequence[str]) -> None:
        self._server, self._keys = server, keys
        self._connections: list[Connection] = []
        self._pause = 0.0

    def wait(self, seconds: float) -> None:
        """Wait for a change, or return early. The caller must check the keys after every call.

        The first call only starts to listen, because a key may have changed just before it.
        """
        try:
            if self._connections:
                self._block(min(seconds, _LONGEST_BLOCK_SECONDS))
            else:
                self._listen()
        except (import_redis().RedisError, OSError):
            pause = min(max(2 * self._pause, _FIRST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
            self.close()
            self._pause = pause
            time.sleep(min(seconds, pause))

    def close(self) -> None:
        self._pause = 0.0
        while self._connections:
            with contextlib.suppress(OSError):
                self._connections.pop().close()

    def _listen(self) -> None:
        prefixes: defaultdict[Node, list[str]] = defaultdict(list)
        for key in self._keys:
            prefixes[self._server.node_of(key)] += "PREFIX", key
        for node, arguments in prefixes.items():
            self._connections.append(connection := self._server.address.connection(node, _LONGEST_BLOCK_SECONDS))
            connection.ask("CLIENT", "TRACKING", "ON", "REDIRECT", connection.ask("CLIENT", "ID"), "BCAST", *arguments)
            connection.ask("SUBSCRIBE", "__redis__:invalidate")

    def _block(self, seconds: float) -> None:
        if not self._drain():
            with selectors.DefaultSelector() as selector:
                for connection in self._connections:
                    selector.register(connection, selectors.EVENT_READ)
                selector.select(seconds)
            self._drain()

    def _drain(self) -> bool:
        """Read the notifications that have arrived, and return whether there were any."""
        ready = [connection for connection in self._connections if connection.has_reply()]
        for connection in ready:
            for _ in range(1000):  # The loop has a limit because the producers may never pause.
                connection.read()
                if not connection.has_reply():
                    break
        return bool(ready)
