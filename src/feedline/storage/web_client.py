"""Makes single requests to web servers, and remembers where each URL leads.

obstore hides redirects and `Retry-After`, and needs a client of its own for each query. So urllib3 makes the first
request for a URL, and all requests for one that has a query or redirects. Any other URL is then left to obstore, which
reads without the GIL. No error of urllib3's leaves this file, since it may quote a URL.
"""

import contextlib
import email.utils
import http.client
import os
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import urllib3

from feedline.storage import messages, obstore_client
from feedline.storage.messages import Answer, FailedRequest, ObjectInfo, Request, Response, failed_with

_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
_PRIVATE_HEADERS = "authorization", "cookie", "proxy-authorization"
_MOST_CONNECTIONS = 256
_ERROR_BYTES, _PIECE_BYTES = 1 << 12, 1 << 20
_TURN_SECONDS = 2.0  # A thread waits this long for another to find out where a URL leads.
_FLAGS = "allow_http", "allow_invalid_certificates"
_UNDERSTOOD = {*_FLAGS, *messages.TIMEOUTS, "default_headers", "user_agent", "proxy_url", "root_certificate"}
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "seconds": 1, "m": 60, "min": 60, "minutes": 60, "h": 3600}
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")
_RATE_LIMIT = re.compile(r";\s*r=0\s*;\s*t=(\d{1,9})")  # The Hugging Face Hub sends this in place of Retry-After.


class WebClient:
    """A client that is safe on any thread, after a fork and in a pickle."""

    def __init__(self) -> None:
        self._targets: dict[str, str] = {}  # Each URL that works has the URL that served it, which may be itself.
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return WebClient, ()

    def perform(self, request: Request) -> Answer:
        if self._pid != os.getpid():
            self._reset()
        url = request.base + ("/" + quote(request.path, safe="/!$&'()*+,;=:@") if request.path else "")
        if request.verb == "put" or not _is_understood(request.options["client_options"]):
            return obstore_client.perform(request)
        if not request.is_checked:
            return self._follow(request, url, url)
        if (target := self._targets.get(url)) and (answer := self._reuse(request, url, target)):
            return answer
        # Many threads find at once that a target has expired, and one request to the origin serves them all.
        turn = self._turns.setdefault(url, threading.Lock())
        has_turn = turn.acquire(timeout=_TURN_SECONDS)
        try:
            if not (target := self._targets.get(url)):
                return self._follow(request, url, url)
        finally:
            if has_turn:
                turn.release()
        return self._reuse(request, url, target) or self._follow(request, url, url)

    def _reset(self) -> None:
        self._pools: dict[tuple[str, str], Any] = {}
        self._turns: dict[str, threading.Lock] = {}
        self._lock, self._pid = threading.Lock(), os.getpid()

    def _reuse(self, request: Request, url: str, target: str) -> Answer | None:
        """Ask the target that served the URL before. Return None if it has expired."""
        is_plain = target == url and bool(request.path)
        answer = obstore_client.perform(request) if is_plain else self._follow(request, url, target)
        if isinstance(answer, Response) or (target != url and answer.kind == "throttled"):
            return answer
        if self._targets.get(url) == target:
            self._targets.pop(url, None)
        return answer if target == url or answer.kind == "transient" else None

    def _follow(self, request: Request, url: str, target: str) -> Answer:
        options = request.options["client_options"]
        limits = {name: _seconds(options.get(name, default)) or 0 for name, default in messages.TIMEOUTS.items()}
        timeout = urllib3.Timeout(limits["timeout"], limits["connect_timeout"], limits["read_timeout"])
        deadline = time.monotonic() + limits["timeout"]
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                parts = urlsplit(target)
                allows_http = parts.scheme == "http" and options.get("allow_http", url.startswith("http://"))
                if parts.scheme != "https" and not allows_http:
                    return FailedRequest("refused", "the URL or its redirect is not HTTPS, and allow_http is not set")
                if (pool := self._pool(parts.scheme, parts.netloc.rpartition("@")[2], options)) is None:
                    return obstore_client.perform(request)
                reply = pool.urlopen(
                    "HEAD" if request.verb == "head" else "GET",
                    parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl(),
                    headers=_headers(request, url, target),
                    timeout=timeout,
                    retries=False,
                    redirect=False,
                    preload_content=False,
                    decode_content=False,
                )
                with reply:  # This closes the connection, unless the reply was read to its end.
                    if reply.status in _REDIRECTS and (location := reply.headers.get("Location")):
                        reply.read(_ERROR_BYTES)
                        target = urljoin(target, location)
                        continue
                    answer = _read(reply, request, deadline)
                if isinstance(answer, Response) or (target != url and failed_with(answer, "throttled")):
                    self._targets[url] = target
                return answer
        except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError, ValueError) as error:
            return _classify(error)
        return FailedRequest("refused", f"the server redirected over {_MOST_REDIRECTS} times")

    def _pool(self, scheme: str, host: str, options: Mapping[str, Any]) -> Any:
        """Return the connections to one server, or None if it is behind a kind of proxy that only obstore knows."""
        with self._lock:
            if (scheme, host) not in self._pools:
                self._pools[scheme, host] = _new_pool(scheme, host, options)
            return self._pools[scheme, host]


def _is_understood(options: Mapping[str, Any]) -> bool:
    """Tell whether these of obstore's client options can be honoured here. If not, obstore honours or refuses them."""
    return (
        options.keys() <= _UNDERSTOOD
        and all(isinstance(options.get(name, False), bool) for name in _FLAGS)
        and all(_seconds(options[name]) for name in messages.TIMEOUTS if name in options)
        and isinstance(options.get("default_headers", {}), Mapping)
    )


def _seconds(duration: Any) -> float | None:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    found = re.fullmatch(r"(\d+) ?([a-z]+)", str(duration))
    return found and int(found[1]) * _SECONDS.get(found[2], 0)


def _new_pool(scheme: str, host: str, options: Mapping[str, Any]) -> Any:
    settings: dict[str, Any] = {"maxsize": _MOST_CONNECTIONS}
    if scheme == "https":
        context = settings["ssl_context"] = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # obstore accepts the private authorities that this refuses.
        if root := options.get("root_certificate"):
            context.load_verify_locations(cadata=os.fsdecode(root))
        if options.get("allow_invalid_certificates"):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
    if not (proxy := options.get("proxy_url") or proxies.get(scheme) or proxies.get("all")):
        return urllib3.PoolManager(**settings)
    # Python does not understand the ranges of addresses that NO_PROXY may hold.
    if not proxy.startswith("http://") or ("/" in proxies.get("no", "") and host[0] in "0123456789["):
        return None
    return urllib3.ProxyManager(proxy, proxy_headers=_login(proxy, "proxy_basic_auth"), **settings)


def _login(url: str, header: str) -> dict[str, str]:
    if (parts := urlsplit(url)).username is None:
        return {}
    login: dict[str, Any] = {header: unquote(f"{parts.username}:{parts.password or ''}").encode().decode("latin-1")}
    return urllib3.make_headers(**login)


def _headers(request: Request, url: str, target: str) -> dict[str, str]:
    options = request.options["client_options"]
    given = {name.lower(): os.fsdecode(value) for name, value in options.get("default_headers", {}).items()}
    headers = {"user-agent": options.get("user_agent", "feedline"), **_login(url, "basic_auth"), **given}
    if _origin(target) != _origin(url):  # A login is for the server that the user named.
        headers = {name: value for name, value in headers.items() if name not in _PRIVATE_HEADERS}
        headers |= _login(target, "basic_auth")
    if request.byte_range:
        headers["range"] = f"bytes={request.byte_range[0]}-{request.byte_range[1] - 1}"
    return headers


def _origin(url: str) -> tuple[Any, ...]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port


def _read(reply: Any, request: Request, deadline: float) -> Answer:
    if not 200 <= reply.status < 300:
        body = reply.read(_ERROR_BYTES).decode(errors="replace")
        phrase = http.client.responses.get(reply.status, "").removeprefix("Requested ")
        return messages.error_reply(reply.status, phrase, body, _retry_after(reply.headers))
    if request.byte_range:
        if reply.status != 206:
            return messages.NO_RANGES
        found = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        start, last, size = map(int, found.groups()) if found else (-1, 0, 0)
        if (start, last + 1) != (request.byte_range[0], min(request.byte_range[1], size)):
            return messages.OTHER_BYTES
        left = last + 1 - start
    elif (length := reply.headers.get("Content-Length", "")).isdecimal():
        size = left = int(length)
    else:
        return FailedRequest("refused", "the reply has no Content-Length")
    pieces = []
    # The one byte more shows a reply that is too long, without reading all of it.
    while left >= 0 and (piece := reply.read(min(left + 1, _PIECE_BYTES))):
        if time.monotonic() > deadline:
            return messages.STALLED
        pieces.append(piece)
        left -= len(piece)
    modified = email.utils.parsedate_tz(reply.headers.get("Last-Modified", ""))
    version = messages.version_of(reply.headers.get("ETag"), email.utils.mktime_tz(modified) if modified else 0)
    return Response([ObjectInfo(request.path, size, version)], b"".join(pieces))


def _retry_after(headers: Mapping[str, str]) -> float:
    with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return float(urllib3.Retry().parse_retry_after(headers.get("Retry-After", "")))
    found = _RATE_LIMIT.search(headers.get("RateLimit", ""))
    return int(found[1]) if found else 0


def _classify(error: Exception) -> FailedRequest:
    kinds = urllib3.exceptions
    if isinstance(error, kinds.SSLError):
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return messages.UNTRUSTED
        return messages.NO_CONNECTION
    if isinstance(error, kinds.ConnectTimeoutError | kinds.ProxyError):  # The first covers every failure to connect.
        return messages.NO_CONNECTION
    if isinstance(error, kinds.TimeoutError):
        return messages.STALLED
    if isinstance(error, ValueError | ssl.SSLError):
        why = f"the request cannot be made ({type(error).__name__})"
        return FailedRequest("options", f"{why}; check the URL and storage_options, also for a stray newline or space")
    return messages.CUT
