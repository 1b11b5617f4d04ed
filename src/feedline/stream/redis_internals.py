"""All that Feedline uses of redis-py below its documented client: its URL parser, its connections and its errors.

The client is not used, because it retries by its own rules and cannot read replies straight into a batch.
tests/stream/test_redis_internals.py fails when any of this changes.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import parse_qs, urlsplit

from feedline.errors import ConfigError

Command = Sequence[Any]
Node = tuple[str, int] | None  # This is a host and port, or None for the address that the user gave.

_FORMS = "redis://[[user]:password@]host:port[/db], rediss:// for TLS, or unix://[:password@]/path"
# Older versions of redis-py have no exception classes for these replies.
_TRANSIENT_REPLIES = "BUSY", "MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "MASTERDOWN", "NOREPLICAS", "UNBLOCKED"
# A script's failure has only this text to show that the roles or the slots are changing.
_TRANSIENT_IN_SCRIPT = re.compile(r"-(READONLY|NOREPLICAS) |access a non local key|while the cluster is down")


def import_redis() -> Any:
    try:
        import redis
    except ImportError:
        raise ConfigError('Streams need redis-py; run pip install "feedline[redis]".') from None
    return redis


class Connection:
    """One socket to one node. It opens when the first command is sent."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.read: Callable[[], Any] = raw.read_response
        self.close: Callable[[], None] = raw.disconnect

    def send(self, commands: Sequence[Command], packed: bytes = b"") -> None:
        """Send the commands, after those that the caller has already `packed` in Redis's protocol."""
        parts = self._raw.pack_commands(commands)
        self._raw.send_packed_command([b"".join([packed, *parts])] if packed else parts)

    def ask(self, *command: Any) -> Any:
        self.send([command])
        return self.read()

    def has_reply(self) -> bool:
        return bool(self._raw.can_read(0))

    def fileno(self) -> int:
        """Let a selector wait on several open connections, which redis-py cannot do."""
        return int(self._raw._sock.fileno())


class Address:
    """A server's URL. Its password is sent to the server, and is never shown."""

    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise ConfigError(f"The URL is a {type(url).__name__}; pass a string: {_FORMS}.")
        redis = import_redis()
        # Nothing of a malformed URL is shown, since any part of it may be the password.
        if (options := _parse_url(url)) is None:
            raise ConfigError(f"The URL is not of the form {_FORMS}. Percent-encode any / ? # or @ in a password.")
        self._kind = options.pop("connection_class", redis.Connection)
        self._options = options
        self.node: Node = None if "path" in options else (options["host"], options.get("port", 6379))
        location = options["path"] if self.node is None else f"{self.node[0]}:{self.node[1]}"
        database = f"{'?db=' if self.node is None else '/'}{options['db']}" if options.get("db") else ""
        self._shown = f"{urlsplit(url).scheme}://{location}{database}"
        try:
            self.connection(None, 1)
        except (TypeError, ValueError, redis.RedisError):
            raise ConfigError(
                f"The URL of {self} has an option after its ? that redis-py does not take; use those of "
                "redis.from_url, such as ssl_ca_certs."
            ) from None

    def __repr__(self) -> str:
        return self._shown

    def connection(self, node: Node, seconds: float) -> Connection:
        """Make a connection to this address, or to another node with this address's credentials."""
        options = {"socket_timeout": seconds, "socket_connect_timeout": seconds, "socket_read_size": 1 << 18}
        target = {} if node is None else {"host": node[0], "port": node[1]}
        return Connection(self._kind(**options | self._options | target | {"protocol": 2, "decode_responses": False}))

    def redact(self, error: Exception) -> str:
        """Return an error's text without the password, since some errors quote the command that caused them."""
        # The server quotes only a part of a long password, which no search would find, so the whole quote is dropped.
        text = str(error).partition(", with args beginning with")[0]
        secrets = [self._options[name] for name in ("password", "ssl_password") if self._options.get(name)]
        # Only whole words are replaced, or a short password would garble replies that are told apart by their text.
        return re.sub(rf"(?<!\w)(?:{'|'.join(map(re.escape, secrets))})(?!\w)", "***", text) if secrets else text


def _parse_url(url: str) -> dict[str, Any] | None:
    try:
        options: dict[str, Any] = import_redis().connection.parse_url(url)
        parts = urlsplit(url)
    except ValueError:
        return None
    # An unescaped password spills into the later parts, and its beginning would be taken for the host.
    if parts.fragment or any("@" in name for name in parse_qs(parts.query, keep_blank_values=True)):
        return None
    if parts.scheme == "unix":
        return options if options.get("path") and not parts.netloc.rpartition("@")[2] else None
    return options if options.get("host") and re.fullmatch(r"/?\d*", parts.path) else None


def key_slot(key: str | bytes) -> int:
    """Return the slot of a cluster that holds the key."""
    return int(import_redis().crc.key_slot(key.encode() if isinstance(key, str) else key))


def is_transient(error: Exception) -> bool:
    """Tell whether the command may succeed if it is sent again."""
    kinds = import_redis().exceptions
    if isinstance(error, kinds.AuthenticationError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    moving = kinds.AskError, kinds.TryAgainError, kinds.ClusterDownError, kinds.ReadOnlyError
    transient = kinds.ConnectionError, kinds.TimeoutError, OSError, *moving
    if isinstance(error, transient) or str(error).partition(" ")[0] in _TRANSIENT_REPLIES:
        return True
    return "user_script" in str(error) and _TRANSIENT_IN_SCRIPT.search(str(error)) is not None
