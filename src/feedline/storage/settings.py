"""`storage_options`, checked."""

import os
import random
import uuid
from collections.abc import Iterator, Mapping
from datetime import timedelta
from numbers import Real
from typing import Any

from feedline.errors import ConfigError, whole_number

_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"),
}
_jitter = random.SystemRandom()  # the global generator is the sample's, and must not be drawn from


class Settings:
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
