"""Finds the database and the producers the way SmartRedis does. The environment is only read."""

import os
import re
from collections.abc import Sequence

from feedline.errors import ConfigError

_FORMS = "host:port, tcp://host:port or unix://path, with commas between several"


def urls_of(address: str | None, cluster: bool | None) -> list[str]:
    """One URL, or several for the nodes of a cluster."""
    if cluster is None:
        cluster = os.environ.get("SR_DB_TYPE", "Clustered").lower() == "clustered"
    elif not isinstance(cluster, bool):
        raise ConfigError(f"cluster={cluster!r} is not a truth value; pass True, False, or None to follow SR_DB_TYPE.")
    origin = "SSDB" if address is None else "address="
    address = os.environ.get("SSDB", "") if address is None else address
    if not isinstance(address, str):
        raise ConfigError(f"address= is a {type(address).__name__}; pass a string: {_FORMS}.")
    if not address:
        raise ConfigError(f"{origin} names no database; launch through SmartSim, or pass address= as {_FORMS}.")
    may_have_password = "@" in address or "=" in address
    if address.startswith(("redis://", "rediss://")) or (address.startswith("unix://") and may_have_password):
        return [address]  # its password may hold a comma
    urls = [_url(part.strip()) for part in address.split(",")]
    if "" in urls:
        shown = "The address" if may_have_password else repr(address)
        raise ConfigError(f"{shown} in {origin} is not {_FORMS}; for a password or TLS, pass a redis:// URL.")
    return urls if cluster else urls[:1]


def prefixes_of(producers: Sequence[str] | None) -> list[str]:
    """What each producer's keys begin with; nothing, outside an ensemble."""
    if producers is None:
        producers = [name for name in os.environ.get("SSKEYIN", "").split(",") if name]
    is_sequence = isinstance(producers, Sequence) and not isinstance(producers, str)
    if not is_sequence or not all(isinstance(name, str) and name for name in producers):
        raise ConfigError(f"producers={producers!r} is not a list of names; pass one, or [] for keys with no prefix.")
    return [f"{name}." for name in dict.fromkeys(producers)] or [""]


def _url(address: str) -> str:
    if address.startswith("unix://"):
        return f"unix://{os.path.abspath(address.removeprefix('unix://'))}"
    found = re.fullmatch(r"(?:tcp://)?([\w.-]+:(\d+))", address, re.ASCII)
    return f"redis://{found[1]}" if found and 0 < int(found[2]) < 65536 else ""
