"""Waits for keys to change. A blocking read would take entries out of the producers' lists."""

import contextlib
import selectors
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from feedline.stream.address import import_redis
from feedline.stream.server import LONGEST_BLOCK, Node, Server

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


class Watch:
    """Uses client tracking, which needs no change to the server's configuration; where that is refused, it polls."""

    def __init__(self, server: Server, keys: Sequence[str]) -> None:
        self._server, self._keys = server, keys
        self._connections: list[Any] = []
        self._pause = 0.0

    def wait(self, seconds: float) -> None:
        """The first call only starts to listen, since a key may have changed before it. So look after every call."""
        try:
            if self._connections:
                self._block(min(seconds, LONGEST_BLOCK))
            else:
                self._listen()
        except (import_redis().RedisError, OSError):
            pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self.close()
            self._pause = pause
            time.sleep(min(seconds, pause))

    def close(self) -> None:
        self._pause = 0.0
        while self._connections:
            with contextlib.suppress(OSError):
                self._connections.pop().disconnect()

    def _listen(self) -> None:
        prefixes: defaultdict[Node, list[str]] = defaultdict(list)
        for key in self._keys:
            prefixes[self._server.converse(key, _node_of)] += "PREFIX", key
        for node, arguments in prefixes.items():
            self._connections.append(connection := self._server.address.connection(node, LONGEST_BLOCK))
            tracking = "CLIENT", "TRACKING", "ON", "REDIRECT", _ask(connection, "CLIENT", "ID"), "BCAST"
            _ask(connection, *tracking, *arguments)
            _ask(connection, "SUBSCRIBE", "__redis__:invalidate")

    def _block(self, seconds: float) -> None:
        if not self._drain():
            with selectors.DefaultSelector() as selector:
                for connection in self._connections:
                    selector.register(connection._sock, selectors.EVENT_READ)  # redis-py waits on only one at a time
                selector.select(seconds)
            self._drain()

    def _drain(self) -> bool:
        """Whether there was any news."""
        ready = [connection for connection in self._connections if connection.can_read(0)]
        for connection in ready:
            for _ in range(1000):  # producers may never pause
                connection.read_response()
                if not connection.can_read(0):
                    break
        return bool(ready)


def _node_of(connection: Any) -> Node:
    return (connection.host, connection.port) if hasattr(connection, "port") else None


def _ask(connection: Any, *command: Any) -> Any:
    connection.send_command(*command)
    return connection.read_response()
