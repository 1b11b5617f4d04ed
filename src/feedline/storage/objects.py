"""One version of a file or remote object, and how it is named without giving away credentials."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from feedline.errors import ConfigError, FeedlineError
from feedline.sampling.permutation import Indices

if TYPE_CHECKING:
    from feedline.storage.handle import Storage

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_SPOILT_URL = re.compile(r"\s*[a-zA-Z][a-zA-Z0-9+]+:/|.*://", re.DOTALL)
# A colon that no port follows begins a password, which may hold slashes. Azure's container@account is no login.
_PASSWORD = re.compile(r"(?<=://)[^/:\[]*:(?!\d+(?:[/?]|$)).*@", re.DOTALL)
_USER = re.compile(r"(?<=://)[^/]*@")
_BUCKET_QUERY = re.compile(r"\?[\w-]+=.*", re.DOTALL)  # a question mark alone is a wildcard there
# The parts of a presigned URL that change with each signing, while the object stays the same.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|sig|s[etpv])=",
    re.IGNORECASE,
)


class StorageError(FeedlineError, OSError):
    """Storage could not be reached, or no longer holds what was listed. No stand-in replaces such a sample."""


@dataclass(frozen=True, slots=True)
class Object:
    url: str  # an absolute path, or a URL without its password and query: safe to show and to save
    size: int
    version: str  # the ETag, else the time of the last change; empty if the server gives neither
    address: str = field(repr=False)  # the whole URL, which may hold credentials
    endpoint: str = field(default="", repr=False)

    @property
    def is_remote(self) -> bool:
        return is_url(self.url)

    @property
    def key(self) -> str:
        """32 hex digits that differ between any two places, and any two versions."""
        query = self.address.partition("?")[2] if is_web(self.url) else ""
        kept = [part for part in query.split("&") if not _SIGNING.match(part)]
        text = ascii((self.endpoint, self.url, kept, self.size, self.version))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


class Spans(NamedTuple):
    """Where samples lie: the k-th is bytes `starts[k]` to `stops[k]` of `objects[numbers[k]]`.

    `rows[k]` is its place among the indices that were asked about. A sample may have several spans, or none.
    """

    storage: "Storage"
    objects: Sequence[Object]
    rows: Indices
    numbers: Indices
    starts: Indices
    stops: Indices


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def is_web(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def shown(address: str) -> str:
    """A path or URL, less whatever in it may be a credential."""
    if not is_url(address):
        return address
    if is_web(address) and _USER.search(path := address.partition("?")[0]):
        return _USER.sub("", path, count=1)
    address = _PASSWORD.sub("", address, count=1)
    return address.partition("?")[0] if is_web(address) else _BUCKET_QUERY.sub("", address)


def check_address(address: str) -> None:
    """Refuse a credential that would be taken for part of a name, and then be shown or sent as one."""
    if not is_web(address) and shown(address) != address:
        raise ConfigError(
            f"{shown(address)} was given with a login or a query, which a bucket's URL cannot hold; put credentials "
            "in the environment or in storage_options."
        )
    if is_web(address) and not _USER.search(address.partition("?")[0]) and _PASSWORD.search(address):
        raise ConfigError(f"The password of {shown(address)} holds / or ?; write them as %2F and %3F.")


def check_path(path: str) -> None:
    """Refuse what was meant for a URL, without quoting it: there is no telling where its credentials are."""
    if is_url(path) or os.path.exists(path):
        return
    if path.startswith("pipe:"):
        raise ConfigError("A pipe: command cannot be read from the middle; pass the path or URL that it reads.")
    if _SPOILT_URL.match(path):
        raise ConfigError(
            "A name looks like a URL but does not start with scheme://; pass it as a str, since pathlib drops a slash, "
            "and with nothing in front."
        )


def changed(known: Object, size: int, version: str) -> StorageError:
    return StorageError(
        f"{known.url} has changed since it was listed (from {known.size:,} bytes, version {known.version}, to "
        f"{size:,} bytes, version {version}); leave the data alone while it is read, and open the dataset again."
    )
