"""Lists, reads and writes objects in buckets and on web servers. It retries if that may help, and checks replies."""

import logging
import os
import random
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from feedline.errors import ConfigError, whole_number
from feedline.storage.messages import (
    Answer,
    FailedRequest,
    FailureKind,
    ObjectInfo,
    Request,
    Response,
    Verb,
    failed_with,
)
from feedline.storage.objects import StorageError, StoredObject, changed_error, check_address, is_web, shown
from feedline.storage.obstore_client import perform

if TYPE_CHECKING:
    from feedline.storage.web_client import WebClient

_BUCKET_SCHEMES = "s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl"
_FIRST_CONTACT_ATTEMPTS = 4  # If a server has never answered, a wrong address is more likely than an outage.
_FIXES: dict[FailureKind, str] = {
    "missing": "check the name, and that nothing deletes the data while it is read",
    "denied": "check the credentials in the environment or in storage_options, and that they have not expired",
    "no credentials": (
        "give the machine a role, or put credentials in the environment or in storage_options (a public bucket needs "
        "storage_options={'skip_signature': True})"
    ),
    "wrong clock": "set this machine's clock, which is too far off for a signature to hold",
    "archived": "restore the object from the archive tier, from which it cannot be read",
    "refused": "check the URL, and the endpoint and region in the environment or in storage_options",
    "no ranges": "serve the files from one that honours them, such as nginx or any S3 server, or copy them to a disk",
    "past the end": "check the server, and any proxy on the way",
    "unreachable": (
        "check the address, the endpoint and the network, and that a bucket has credentials (a public one needs "
        "storage_options={'skip_signature': True})"
    ),
    "transient": "check the server, or allow more time with storage_options['retry_config']",
    "throttled": (
        "make fewer requests with shuffle='blocks' and cache_bytes=, log in for a higher limit, or raise retry_timeout "
        "in storage_options['retry_config']"
    ),
}
_NOTICED_SECONDS = 10
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"),
}
_log = logging.getLogger("feedline")
_jitter = random.SystemRandom()  # The global generator belongs to the sample, so nothing here draws from it.


class StorageOptions:
    """The checked `storage_options`.

    The retry settings have obstore's names, but Feedline does the retries, because obstore's cannot be interrupted and
    miss some truncated responses.
    """

    # These hold unless the user sets limits. Rate limits are commonly counted over five minutes.
    throttled_patience, counts_throttling = 900.0, False

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        options = _mapping("storage_options", storage_options)
        options |= _mapping("storage_options['config']", options.pop("config", None))
        self._client = _mapping("storage_options['client_options']", options.pop("client_options", None))
        if "allow_http" in options:
            self._client["allow_http"] = options.pop("allow_http")
        retry = _mapping("storage_options['retry_config']", options.pop("retry_config", None))
        backoff = _mapping("retry_config['backoff']", retry.pop("backoff", None))
        self.counts_throttling = "max_retries" in retry
        self.throttled_patience = _number("retry_timeout", retry.get("retry_timeout", self.throttled_patience))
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
        while True:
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

    _web: "WebClient | None" = None
    _has_told = False

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._settings = StorageOptions(storage_options)
        self._has_answered = False

    def head(self, address: str) -> StoredObject | None:
        # A presigned URL is good for GET alone, and some web servers do not support HEAD.
        answer = None if is_web(address) and "?" in address else self._request("head", address)
        if answer is None or (is_web(address) and failed_with(answer, "denied", "refused")):
            answer = self._request("get", address, byte_range=(0, 1))
        if failed_with(answer, "missing"):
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
        answer = self._request("get", stored.address, quit, byte_range=byte_range, is_checked=True)
        if failed_with(answer, "past the end") and (now := self.head(stored.address)) and now != stored:
            raise changed_error(stored, now.size, now.version)
        (info,), data = _successful(answer, "read", stored.address)
        if (info.size, info.version) != (stored.size, stored.version):
            raise changed_error(stored, info.size, info.version)
        return data

    def get(self, address: str) -> bytes | None:
        answer = self._request("get", address)
        return None if failed_with(answer, "missing") else bytes(_successful(answer, "read", address).data)

    def put(self, address: str, data: bytes) -> None:
        _successful(self._request("put", address, data=bytes(data)), "write", address)

    def _object(self, address: str, info: ObjectInfo) -> StoredObject:
        return StoredObject(shown(address), info.size, info.version, address, self._settings.endpoint(_scheme(address)))

    def _request(self, verb: Verb, address: str, quit: threading.Event | None = None, **details: Any) -> Answer:
        check_address(address)
        options = self._settings.options(_scheme(address))
        request = Request(verb, *_split(address), options, self._settings.name, **details)
        retries = _Retries(self._settings)
        while True:
            answer = _check_length(self._perform(request), request)
            self._has_answered |= not failed_with(answer, "unreachable")
            if isinstance(answer, Response) or answer.kind not in ("transient", "unreachable", "throttled"):
                return answer
            pause = retries.next_pause(answer)
            if pause is None or (not self._has_answered and retries.attempts >= _FIRST_CONTACT_ATTEMPTS):
                asked = f", and it asks for a pause of {answer.retry_after:.0f} s" if answer.retry_after else ""
                tried = f"{retries.attempts} attempt(s) in {retries.seconds:.0f} s{asked}"
                return answer._replace(reason=f"{answer.reason} ({tried})")
            if answer.kind == "throttled" and retries.seconds + pause > _NOTICED_SECONDS and not self._has_told:
                self._has_told = True
                _log.warning("Waiting to read %s, since %s; the job is being throttled.", shown(address), answer.reason)
            if _wait(pause, quit):
                return answer

    def _perform(self, request: Request) -> Answer:
        if not is_web(request.base):
            return perform(request)
        if self._web is None:
            from feedline.storage.web_client import WebClient  # Local data should not pay for importing urllib3.

            self._web = vars(self).setdefault("_web", WebClient())  # Another thread may have been quicker.
        return self._web.perform(request)


class _Retries:
    """The attempts at one request. Throttling is limited by time, and uses up nothing that other faults are allowed."""

    def __init__(self, settings: StorageOptions) -> None:
        self._settings, self._pauses = settings, settings.pauses()
        self._began = self._unthrottled_since = time.monotonic()
        self.attempts = self._faults = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def next_pause(self, failure: FailedRequest) -> float | None:
        """Count a failed attempt, and return the pause before the next one, or None if there is to be none."""
        settings, pause = self._settings, next(self._pauses)
        self.attempts += 1
        self._faults += failure.kind != "throttled" or settings.counts_throttling
        if failure.kind == "throttled":
            pause += failure.retry_after  # The random part keeps the ranks from all coming back at once.
            self._unthrottled_since = time.monotonic() + pause
            has_time = self.seconds + pause <= settings.throttled_patience
        else:
            has_time = time.monotonic() + pause - self._unthrottled_since <= settings.patience
        return pause if has_time and self._faults <= settings.retries else None


def _wait(seconds: float, quit: threading.Event | None) -> bool:
    return (quit or threading.Event()).wait(seconds)


def _check_length(answer: Answer, request: Request) -> Answer:
    """Catch what looks complete to obstore: a body that ends with its connection, or a range of the wrong length."""
    if isinstance(answer, Response) and request.verb == "get":
        size = answer.objects[0].size
        start, stop = request.byte_range or (0, size)
        if len(answer.data) != min(stop, size) - start:
            return FailedRequest("transient", "the reply had the wrong length")
    return answer


def _successful(answer: Answer, verb: str, address: str) -> Response:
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
