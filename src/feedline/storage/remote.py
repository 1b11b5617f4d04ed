"""Objects in buckets and on web servers: requests are repeated while that may help, and replies are checked."""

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
    changed,
    check_address,
    fixed_start,
    is_glob,
    is_web,
    matches,
    shown,
)
from feedline.storage.obstore_client import FailedRequest, FailureKind, ObjectInfo, Request, Response, Verb, perform
from feedline.util.threads import in_order

_BUCKET_SCHEMES = "s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl"
_FIRST_CONTACT_ATTEMPTS = 4  # a server that has never answered is more likely a wrong address than an outage
_REMEDIES: dict[FailureKind, str] = {
    "missing": "check the name, and that nothing deletes the data while it is read",
    "denied": "check the credentials in the environment or in storage_options, and that they have not expired",
    "refused": "check the URL, and the endpoint and region in the environment or in storage_options",
    "no ranges": "serve the files from one that honours them, such as nginx or any S3 server, or copy them to a disk",
    "past the end": "check the server, and any proxy on the way",
    "unreachable": (
        "check the address, the endpoint and the network, and that a bucket has credentials (a public one needs "
        "storage_options={'skip_signature': True})"
    ),
    "passing": "check the server, or allow more time with storage_options['retry_config']",
}


class Remote:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._settings = StorageOptions(storage_options)
        self._has_answered = False

    def head(self, address: str) -> StoredObject | None:
        # A presigned URL is good for GET alone, and some web servers know no HEAD.
        answer = None if is_web(address) and "?" in address else self._ask("head", address)
        if answer is None or (is_web(address) and _is(answer, "denied", "refused")):
            answer = self._ask("get", address, span=(0, 1))
        if _is(answer, "missing"):
            return None
        return self._object(address, _granted(answer, "find", address).entries[0])

    def listing(self, folder: str, is_deep: bool, between: tuple[str, str] | None = None) -> list[StoredObject]:
        """The objects under a bucket's folder. `between` are two addresses beyond which none are needed."""
        paths = None if between is None else (_split(between[0])[1], _split(between[1])[1])
        answer = self._ask("list" if is_deep else "list level", folder, between=paths)
        bucket = "/".join(folder.split("/")[:3])
        return [self._object(f"{bucket}/{entry.path}", entry) for entry in _granted(answer, "list", folder).entries]

    def read(
        self, source: StoredObject, start: int, stop: int, quit: threading.Event | None = None
    ) -> bytes | memoryview:
        span = None if stop - start == source.size else (start, stop)
        answer = self._ask("get", source.address, quit, span=span)
        if _is(answer, "past the end") and (now := self.head(source.address)) and now != source:
            raise changed(source, now.size, now.version)
        (entry,), data = _granted(answer, "read", source.address)
        if (entry.size, entry.version) != (source.size, source.version):
            raise changed(source, entry.size, entry.version)
        return data

    def get(self, address: str) -> bytes | None:
        answer = self._ask("get", address)
        return None if _is(answer, "missing") else bytes(_granted(answer, "read", address).data)

    def put(self, address: str, data: bytes) -> None:
        _granted(self._ask("put", address, data=bytes(data)), "write", address)

    def _object(self, address: str, entry: ObjectInfo) -> StoredObject:
        return StoredObject(
            shown(address), entry.size, entry.version, address, self._settings.endpoint(_scheme(address))
        )

    def _ask(
        self, verb: Verb, address: str, quit: threading.Event | None = None, **details: Any
    ) -> Response | FailedRequest:
        check_address(address)
        options = self._settings.options(_scheme(address))
        request = Request(verb, *_split(address), options, self._settings.name, **details)
        began, pauses, attempts = time.monotonic(), self._settings.pauses(), 0
        while True:
            answer, attempts = _whole(perform(request), request), attempts + 1
            self._has_answered |= not _is(answer, "unreachable")
            if isinstance(answer, Response) or not _is(answer, "passing", "unreachable"):
                return answer
            pause, spent = next(pauses, None), time.monotonic() - began
            is_hopeless = not self._has_answered and attempts >= _FIRST_CONTACT_ATTEMPTS
            if pause is None or is_hopeless or spent + pause > self._settings.patience:
                return answer._replace(reason=f"{answer.reason} ({attempts} attempt(s) in {spent:.0f} s)")
            if (quit or threading.Event()).wait(pause):
                return answer


def _whole(answer: Response | FailedRequest, request: Request) -> Response | FailedRequest:
    """A body that ends with its connection, or a range whose length is wrong, looks complete to obstore."""
    if isinstance(answer, Response) and request.verb == "get":
        size = answer.entries[0].size
        start, stop = request.span or (0, size)
        if len(answer.data) != min(stop, size) - start:
            return FailedRequest("passing", "the reply had the wrong length")
    return answer


def _is(answer: Response | FailedRequest, *troubles: FailureKind) -> bool:
    return isinstance(answer, FailedRequest) and answer.trouble in troubles


def _granted(answer: Response | FailedRequest, verb: str, address: str) -> Response:
    if isinstance(answer, Response):
        return answer
    if answer.trouble == "options":
        raise ConfigError(f"Cannot {verb} {shown(address)}: {answer.reason}.")
    raise StorageError(f"Cannot {verb} {shown(address)}: {answer.reason}; {_REMEDIES[answer.trouble]}.")


def _scheme(address: str) -> str:
    scheme = address.partition("://")[0].lower()
    if scheme not in _BUCKET_SCHEMES and not is_web(address):
        raise ConfigError(f"{scheme}:// is not a kind of storage; use a path, s3://, gs://, az:// or https://.")
    return scheme


def _split(address: str) -> tuple[str, str]:
    """What obstore makes a store from, and the path within that store."""
    rest, mark, query = address.partition("?") if is_web(address) else (address, "", "")
    host, _, path = rest.partition("://")[2].partition("/")
    base = f"{_scheme(address)}://{host}"
    if not is_web(address):
        return base, path
    if query or "%2f" in path.lower() or "//" in path:  # these must reach the server just as they were written
        return f"{base}/{path}{mark}{query}", ""
    return base, unquote(path)


_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"),
}
_jitter = random.SystemRandom()  # the global generator is the sample's, and must not be drawn from


class StorageOptions:
    """Retries are Feedline's own, under obstore's names: obstore's cannot be interrupted, and miss some cut bodies."""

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
        """What, beside its URL, says where a bucket is."""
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
        # Whoever writes http:// in an endpoint means it.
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


_AT_ONCE = 32
_WORTH_A_LISTING = 16  # names in one folder


def find(remote: Remote, names: list[str], inside: str) -> dict[str, list[StoredObject]]:
    """What each name stands for. It stops at the first that stands for nothing."""
    for name in names:
        check_address(name)
    listed = _listed(remote, names)
    found = {name: [listed[name]] for name in names if name in listed}
    others = [name for name in dict.fromkeys(names) if name not in listed]
    if others:
        found[others[0]] = _resolve(remote, others[0], inside)  # alone, so that a wrong address fails only once
    if len(others) > 1 and found[others[0]]:
        answers = in_order(lambda name: _resolve(remote, name, inside), others[1:], _AT_ONCE, "feedline-find")
        with contextlib.closing(answers):
            for name, objects in zip(others[1:], answers, strict=True):
                found[name] = objects
                if not objects:
                    break
    return found


def _listed(remote: Remote, names: list[str]) -> dict[str, StoredObject]:
    folders = defaultdict(list)
    for name in names:
        if not is_web(name) and not is_glob(name) and not _is_folder(name):
            folders[name.rpartition("/")[0]].append(name)
    listed: dict[str, StoredObject] = {}
    for folder, its in folders.items():
        if len(its) >= _WORTH_A_LISTING:
            with contextlib.suppress(StorageError):  # the right to read need not include the right to list
                listed |= {each.address: each for each in remote.listing(folder, True, (min(its), max(its)))}
    return listed


def _resolve(remote: Remote, name: str, inside: str) -> list[StoredObject]:
    pattern = f"{name.rstrip('/')}/{inside}" if _is_folder(name) else name
    if not is_glob(pattern):
        if one := remote.head(name):
            return [one]
        return [] if is_web(name) else _resolve(remote, name + "/", inside)
    if is_web(name):
        raise ConfigError(f"{shown(name)} needs a listing, which web servers lack; write a range, {{000..099}}.tar.")
    folder = fixed_start(pattern).rpartition("/")[0]
    if folder.count("/") < 2:
        raise ConfigError(f"{name} has a wildcard in the bucket's name; name the bucket in full.")
    wanted = pattern[len(folder) + 1 :].split("/")
    objects = remote.listing(folder, is_deep=len(wanted) > 1 or wanted == ["**"])
    kept = [each for each in objects if matches(each.url[len(folder) + 1 :].split("/"), wanted)]
    return sorted(kept, key=lambda each: each.url)


def _is_folder(name: str) -> bool:
    return shown(name) == name and (name.endswith("/") or name.count("/") == 2)
