"""A server's URL. Its password goes to the server and nowhere else."""

import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

from feedline.errors import ConfigError

_FORMS = "redis://[[user]:password@]host:port[/db], rediss:// for TLS, or unix://[:password@]/path"


def import_redis() -> Any:
    try:
        import redis
    except ImportError:
        raise ConfigError('Streams need redis-py; run pip install "feedline[redis]".') from None
    return redis


class Address:
    def __init__(self, url: str) -> None:
        if not isinstance(url, str):
            raise ConfigError(f"The URL is a {type(url).__name__}; pass a string: {_FORMS}.")
        redis = import_redis()
        options = _parse(redis, url)
        # Nothing of a malformed URL is shown, since any part of it may be the password.
        if options is None:
            raise ConfigError(f"The URL is not of the form {_FORMS}. Percent-encode any / ? # or @ in a password.")
        self._kind = options.pop("connection_class", redis.Connection)
        self._options = options
        self.node: tuple[str, int] | None = None if "path" in options else (options["host"], options.get("port", 6379))
        place = options["path"] if self.node is None else f"{self.node[0]}:{self.node[1]}"
        database = f"{'?db=' if self.node is None else '/'}{options['db']}" if options.get("db") else ""
        self._shown = f"{urlsplit(url).scheme}://{place}{database}"
        try:
            self.connection(None, 1)
        except (TypeError, ValueError, redis.RedisError):
            raise ConfigError(
                f"The URL of {self} has an option after its ? that redis-py does not take; use those of "
                "redis.from_url, such as ssl_ca_certs."
            ) from None

    def __repr__(self) -> str:
        return self._shown

    def connection(self, node: tuple[str, int] | None, seconds: float) -> Any:
        """A redis-py connection, not yet open, to this address or with its credentials to another node."""
        options = {"socket_timeout": seconds, "socket_connect_timeout": seconds, "socket_read_size": 1 << 18}
        place = {} if node is None else {"host": node[0], "port": node[1]}
        return self._kind(**options | self._options | place | {"protocol": 2, "decode_responses": False})

    def redact(self, text: object) -> str:
        """For what a server says: some errors quote the command that caused them."""
        said = str(text).partition(", with args beginning with")[0]  # a long password is quoted only in part
        secrets = [self._options[name] for name in ("password", "ssl_password") if self._options.get(name)]
        # Not within a word, or a short password would garble the replies that are told apart by their text.
        return re.sub(rf"(?<!\w)(?:{'|'.join(map(re.escape, secrets))})(?!\w)", "***", said) if secrets else said


def _parse(redis: Any, url: str) -> dict[str, Any] | None:
    try:
        options: dict[str, Any] = redis.connection.parse_url(url)
        parts = urlsplit(url)
    except ValueError:
        return None
    # An unescaped password spills into the later parts, and its beginning would be taken for the host.
    if parts.fragment or any("@" in name for name in parse_qs(parts.query, keep_blank_values=True)):
        return None
    if parts.scheme == "unix":
        return options if options.get("path") and not parts.netloc.rpartition("@")[2] else None
    return options if options.get("host") and re.fullmatch(r"/?\d*", parts.path) else None
