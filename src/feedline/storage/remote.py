"""Finds and reads objects in buckets and on web servers. It retries while that may help, and checks each response."""

import contextlib
import os
import random
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import timedelta
from numbers import Real
from typing import Any
from urllib.parse import unquote

from feedline.errors import ConfigError, whole_number
from feedline.storage.objects import (
    StorageError,
    StoredObject,
    changed_error,
    check_address,
    is_glob,
    is_web,
    literal_prefix,
    matches_glob,
    shown,
)
from feedline.storage.obstore_client import FailedRequest, FailureKind, ObjectInfo, Request, Response, Verb, perform
from feedline.util.threads import in_order

_BUCKET_SCHEMES = "s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl"
_FIRST_CONTACT_ATTEMPTS = 4  # If a server has never answered, a wrong address is more likely than an outage.
_FIXES: dict[FailureKind, str] = {
    "missing": "check the name, and that nothing deletes the data while it is read",
    "denied": "check the credentials in the environment or in storage_options, and that they have not expired",
    "refused": "check the URL, and the endpoint and region in the environment or in storage_options",
    "no ranges": "serve the files from one that honours them, such as nginx or any S3 server, or copy them to a disk",
    "past the end": "check the server, and any proxy on the way",
    "unreachable": (
        "check the address, the endpoint and the network, and that a bucket has credentials (a public one needs "
        "storage_options={'skip_signature': True})"
    ),
    "transient": "check the server, or allow more time with storage_options['retry_config']",
}
_PARALLEL_LOOKUPS = 32
_WORTH_A_LISTING = 16  # For this many names in one folder, one listing is cheaper than a request for each.
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"),
}
_jitter = random.SystemRandom()  # The global generator belongs to the sample, so nothing here draws from it.


class StorageOptions:
    """The checked `storage_options`.

    The retry settings have obstore's names, but Feedline does the retries, because obstore's cannot be interrupted and
    miss some truncated responses.
    """

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        options = _mapping("storage_options", storage_options)
        options |= _mapping("storage_options['config']", options.pop("config", None))
        self._client = _mapping("storage_options['client_options']", options.pop("client_options", None))
        if "allow_http" in options:
            self._client["allow_http"] = options.pop("allow_http")
        retry = _mapping("storage_options['retry_config']", options.pop("retry_config", None))
        backoff = _mapping("retry_config['backoff']", retry.pop("backoff", None))
        self.retries = whole_number("max_retries", retry.pop("max_retries", 10), 0)
        self.patience = _number("retry_timeout", retry.pop("retry_timeout", 180))
        self._first_pause = _number("init_backoff", backoff.pop("init_backoff", 0.1))
        self._longest_pause = _number("max_backoff", backoff.pop("max_backoff", 15))
        self._growth = _number("base", backoff.pop("base", 2))
        if retry or backoff:
            raise ConfigError(
                f"retry_config has no {next(iter(retry | backoff))!r}; use max_retries, retry_timeout and backoff "
                "(init_backoff, max_backoff, base)."
            )
        self._store = options
        self.name = uuid.uuid4().hex

    def endpoint(self, scheme: str) -> str:
        """Return the settings that, together with its URL, say where a bucket is."""
        if scheme.startswith("http"):
            return ""
        words = "endpoint", "account_name", "base_url"
        given = [str(value) for name, value in sorted(self._store.items()) if any(w in name.lower() for w in words)]
        family = "s3" if scheme.startswith("s3") else "gs" if scheme == "gs" else "az"
        return " ".join(filter(None, [*given, *map(os.environ.get, _ENDPOINT_VARIABLES[family])]))

    def options(self, scheme: str) -> dict[str, Any]:
        named = {name.lower().removeprefix("aws_"): value for name, value in self._store.items()}
        given = named.get("endpoint") or named.get("endpoint_url")
        if scheme.startswith("s3") and given and os.environ.get("AWS_ENDPOINT_URL_S3", given) != given:
            raise ConfigError(
                "AWS_ENDPOINT_URL_S3 would overrule the endpoint in storage_options; unset it, or set AWS_ENDPOINT_URL "
                "in its place."
            )
        # obstore refuses plain HTTP by default, but a user who writes http:// in an endpoint wants it.
        implied = {"allow_http": True} if "http://" in self.endpoint(scheme) else {}
        return self._store | {"client_options": implied | self._client}

    def pauses(self) -> Iterator[float]:
        pause = self._first_pause
        for _ in range(self.retries):
            yield _jitter.uniform(0.5, 1) * min(pause, self._longest_pause)
            pause = min(pause * self._growth, self._longest_pause)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ConfigError(f"{name} is a {type(value).__name__}; pass a dict of obstore's settings, by name.")
    return {key: _mapping(key, each) if isinstance(each, Mapping) else each for key, each in (value or {}).items()}


def _number(name: str, value: Any) -> float:
    value = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(value, Real) or not float(value) >= 0:
        raise ConfigError(f"{name}={value!r} cannot be used; pass a number from 0 (of seconds), or a timedelta.")
    return float(value)


class Remote:
    """The buckets and web servers that one set of `storage_options` reaches."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._settings = StorageOptions(storage_options)
        self._has_answered = False

    def head(self, address: str) -> StoredObject | None:
        # A presigned URL is good for GET alone, and some web servers do not support HEAD.
        answer = None if is_web(address) and "?" in address else self._request("head", address)
        if answer is None or (is_web(address) and _failed_with(answer, "denied", "refused")):
            answer = self._request("get", address, byte_range=(0, 1))
        if _failed_with(answer, "missing"):
            return None
        return self._object(address, _successful(answer, "find", address).objects[0])

    def listing(self, folder: str, is_deep: bool, between: tuple[str, str] | None = None) -> list[StoredObject]:
        """List a bucket's folder. Objects whose address is not `between` the two given may be left out."""
        paths = None if between is None else (_split(between[0])[1], _split(between[1])[1])
        answer = self._request("list" if is_deep else "list level", folder, between=paths)
        bucket = "/".join(folder.split("/")[:3])
        return [self._object(f"{bucket}/{info.path}", info) for info in _successful(answer, "list", folder).objects]

    def read(
        self, stored: StoredObject, start: int, stop: int, quit: threading.Event | None = None
    ) -> bytes | memoryview:
        byte_range = None if stop - start == stored.size else (start, stop)
        answer = self._request("get", stored.address, quit, byte_range=byte_range)
        if _failed_with(answer, "past the end") and (now := self.head(stored.address)) and now != stored:
            raise changed_error(stored, now.size, now.version)
        (info,), data = _successful(answer, "read", stored.address)
        if (info.size, info.version) != (stored.size, stored.version):
            raise changed_error(stored, info.size, info.version)
        return data

    def get(self, address: str) -> bytes | None:
        answer = self._request("get", address)
        return None if _failed_with(answer, "missing") else bytes(_successful(answer, "read", address).data)

    def put(self, address: str, data: bytes) -> None:
        _successful(self._request("put", address, data=bytes(data)), "write", address)

    def _object(self, address: str, info: ObjectInfo) -> StoredObject:
        return StoredObject(shown(address), info.size, info.version, address, self._settings.endpoint(_scheme(address)))

    def _request(
        self, verb: Verb, address: str, quit: threading.Event | None = None, **details: Any
    ) -> Response | FailedRequest:
        check_address(address)
        options = self._settings.options(_scheme(address))
        request = Request(verb, *_split(address), options, self._settings.name, **details)
        began, pauses, attempts = time.monotonic(), self._settings.pauses(), 0
        while True:
            answer, attempts = _check_length(perform(request), request), attempts + 1
            self._has_answered |= not _failed_with(answer, "unreachable")
            if isinstance(answer, Response) or not _failed_with(answer, "transient", "unreachable"):
                return answer
            pause, spent = next(pauses, None), time.monotonic() - began
            is_hopeless = not self._has_answered and attempts >= _FIRST_CONTACT_ATTEMPTS
            if pause is None or is_hopeless or spent + pause > self._settings.patience:
                return answer._replace(reason=f"{answer.reason} ({attempts} attempt(s) in {spent:.0f} s)")
            if (quit or threading.Event()).wait(pause):
                return answer


def _check_length(answer: Response | FailedRequest, request: Request) -> Response | FailedRequest:
    """Catch what looks complete to obstore: a body that ends with its connection, or a range of the wrong length."""
    if isinstance(answer, Response) and request.verb == "get":
        size = answer.objects[0].size
        start, stop = request.byte_range or (0, size)
        if len(answer.data) != min(stop, size) - start:
            return FailedRequest("transient", "the reply had the wrong length")
    return answer


def _failed_with(answer: Response | FailedRequest, *kinds: FailureKind) -> bool:
    return isinstance(answer, FailedRequest) and answer.kind in kinds


def _successful(answer: Response | FailedRequest, verb: str, address: str) -> Response:
    if isinstance(answer, Response):
        return answer
    if answer.kind == "options":
        raise ConfigError(f"Cannot {verb} {shown(address)}: {answer.reason}.")
    raise StorageError(f"Cannot {verb} {shown(address)}: {answer.reason}; {_FIXES[answer.kind]}.")


def _scheme(address: str) -> str:
    scheme = address.partition("://")[0].lower()
    if scheme not in _BUCKET_SCHEMES and not is_web(address):
        raise ConfigError(f"{scheme}:// is not a kind of storage; use a path, s3://, gs://, az:// or https://.")
    return scheme


def _split(address: str) -> tuple[str, str]:
    """Return the URL that obstore makes a store from, and the path within that store."""
    rest, mark, query = address.partition("?") if is_web(address) else (address, "", "")
    host, _, path = rest.partition("://")[2].partition("/")
    base = f"{_scheme(address)}://{host}"
    if not is_web(address):
        return base, path
    if query or "%2f" in path.lower() or "//" in path:  # These must reach the server exactly as written.
        return f"{base}/{path}{mark}{query}", ""
    return base, unquote(path)


def find_objects(remote: Remote, names: list[str], inside: str) -> dict[str, list[StoredObject]]:
    """Return the objects that each name stands for, in few requests. Stop at the first name that has none."""
    for name in names:
        check_address(name)
    listed = _find_by_listing(remote, names)
    found = {name: [listed[name]] for name in names if name in listed}
    others = [name for name in dict.fromkeys(names) if name not in listed]
    if others:
        # The first name is looked up alone, so that a wrong address fails only once.
        found[others[0]] = _resolve(remote, others[0], inside)
    if len(others) > 1 and found[others[0]]:
        answers = in_order(lambda name: _resolve(remote, name, inside), others[1:], _PARALLEL_LOOKUPS, "feedline-find")
        with contextlib.closing(answers):
            for name, objects in zip(others[1:], answers, strict=True):
                found[name] = objects
                if not objects:
                    break
    return found


def _find_by_listing(remote: Remote, names: list[str]) -> dict[str, StoredObject]:
    folders = defaultdict(list)
    for name in names:
        if not is_web(name) and not is_glob(name) and not _is_folder(name):
            folders[name.rpartition("/")[0]].append(name)
    listed: dict[str, StoredObject] = {}
    for folder, in_folder in folders.items():
        if len(in_folder) >= _WORTH_A_LISTING:
            with contextlib.suppress(StorageError):  # A user who may read need not be allowed to list.
                listed |= {
                    each.address: each for each in remote.listing(folder, True, (min(in_folder), max(in_folder)))
                }
    return listed


def _resolve(remote: Remote, name: str, inside: str) -> list[StoredObject]:
    pattern = f"{name.rstrip('/')}/{inside}" if _is_folder(name) else name
    if not is_glob(pattern):
        if one := remote.head(name):
            return [one]
        return [] if is_web(name) else _resolve(remote, name + "/", inside)
    if is_web(name):
        raise ConfigError(f"{shown(name)} needs a listing, which web servers lack; write a range, {{000..099}}.tar.")
    folder = literal_prefix(pattern).rpartition("/")[0]
    if folder.count("/") < 2:
        raise ConfigError(f"{name} has a wildcard in the bucket's name; name the bucket in full.")
    wanted = pattern[len(folder) + 1 :].split("/")
    objects = remote.listing(folder, is_deep=len(wanted) > 1 or wanted == ["**"])
    kept = [each for each in objects if matches_glob(each.url[len(folder) + 1 :].split("/"), wanted)]
    return sorted(kept, key=lambda each: each.url)


def _is_folder(name: str) -> bool:
    return shown(name) == name and (name.endswith("/") or name.count("/") == 2)
