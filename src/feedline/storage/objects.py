"""Names stored objects: their versions, their URLs without credentials, and shell patterns that stand for many."""

import fnmatch
import hashlib
import math
import os
import re
from dataclasses import dataclass, field

from feedline.errors import ConfigError, FeedlineError

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_MALFORMED_URL = re.compile(r"\s*[a-zA-Z][a-zA-Z0-9+]+:/|.*://", re.DOTALL)
# A colon that no port follows begins a password, which may hold slashes. Azure's container@account is not a login.
_PASSWORD = re.compile(r"(?<=://)[^/:\[]*:(?!\d+(?:[/?]|$)).*@", re.DOTALL)
_USER = re.compile(r"(?<=://)[^/]*@")
_BUCKET_QUERY = re.compile(r"\?[\w-]+=.*", re.DOTALL)  # In a bucket, a lone question mark is a wildcard.
# These parts of a presigned URL change with each signing, while the object stays the same.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|sig|s[etpv])=",
    re.IGNORECASE,
)
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?\[]")
_MAX_NAMES = 10**7


class StorageError(FeedlineError, OSError):
    """Storage could not be reached, or no longer holds what was listed. Such a sample is never replaced."""


@dataclass(frozen=True, slots=True)
class StoredObject:
    """One version of a local file or of a remote object."""

    url: str  # This is an absolute path, or a URL without its password and query, so it is safe to show and to save.
    size: int
    version: str  # This is the ETag, or else the time of the last change. It is empty if the server gives neither.
    address: str = field(repr=False)  # This is the whole URL, which may hold credentials.
    endpoint: str = field(default="", repr=False)

    @property
    def is_remote(self) -> bool:
        return is_url(self.url)

    @property
    def key(self) -> str:
        """Return 32 hex digits that differ between any two objects, and between any two versions of one."""
        query = self.address.partition("?")[2] if is_web(self.url) else ""
        kept = [part for part in query.split("&") if not _SIGNING.match(part)]
        text = ascii((self.endpoint, self.url, kept, self.size, self.version))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


Object = StoredObject  # A pickled `Tars` from an earlier release has the class under this name.


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def is_web(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def shown(address: str) -> str:
    """Return a path or URL without anything that may be a credential."""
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
    """Refuse a path that was meant to be a URL. The error does not quote it, since credentials could be anywhere."""
    if is_url(path) or os.path.exists(path):
        return
    if path.startswith("pipe:"):
        raise ConfigError("A pipe: command cannot be read from the middle; pass the path or URL that it reads.")
    if _MALFORMED_URL.match(path):
        raise ConfigError(
            "A name looks like a URL but does not start with scheme://; pass it as a str, since pathlib drops a slash, "
            "and with nothing in front."
        )


def changed_error(known: StoredObject, size: int, version: str) -> StorageError:
    return StorageError(
        f"{known.url} has changed since it was listed (from {known.size:,} bytes, version {known.version}, to "
        f"{size:,} bytes, version {version}); leave the data alone while it is read, and open the dataset again."
    )


def expand_braces(pattern: str) -> list[str]:
    """Expand `a-{08..10}.tar` and `{a,b}.tar` as a shell does, in the order written."""
    found = list(_BRACES.finditer(pattern))
    if not found:
        return [pattern]
    if math.prod(abs(int(each[2]) - int(each[1])) + 1 for each in found if each[1]) > _MAX_NAMES:
        raise ConfigError(f"{shown(pattern)} stands for over {_MAX_NAMES:,} names; check its ranges.")
    first, last, words = found[0].groups()
    if words is None:
        width = max(len(first), len(last)) if any(len(end) > 1 and end[0] == "0" for end in (first, last)) else 0
        stride = 1 if int(first) <= int(last) else -1
        choices = [str(number).zfill(width) for number in range(int(first), int(last) + stride, stride)]
    else:
        choices = words.split(",")
    before, after = pattern[: found[0].start()], pattern[found[0].end() :]
    names = [name for choice in choices for name in expand_braces(before + choice + after)]
    return list(dict.fromkeys(names)) if "{" in before else names  # Nested braces repeat the outer choices.


def collapse_slashes(name: str) -> str:
    """Make a doubled slash in a bucket count as one, as it does on a disk and in obstore's listings."""
    if not is_url(name) or is_web(name):
        return name
    scheme, mark, rest = name.partition("://")
    return scheme + mark + re.sub("/+", "/", rest)


def is_glob(pattern: str) -> bool:
    return "*" in shown(pattern) if is_web(pattern) else _WILDCARD.search(pattern) is not None


def literal_prefix(pattern: str) -> str:
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def matches_glob(parts: list[str], wanted: list[str]) -> bool:
    """Tell whether a path fits a glob. Both are given split at their slashes.

    `**` stands for any number of folders, and wildcards skip hidden names.
    """
    if not parts or not wanted:
        return not parts and not wanted
    is_hidden = parts[0].startswith(".") and not wanted[0].startswith(".")
    if wanted[0] == "**":
        return matches_glob(parts, wanted[1:] or ["*"]) or (not is_hidden and matches_glob(parts[1:], wanted))
    return not is_hidden and fnmatch.fnmatchcase(parts[0], wanted[0]) and matches_glob(parts[1:], wanted[1:])
