"""Feedline tells failures apart by the texts of obstore's errors. These tests fail when one of those texts changes."""

import socket
import ssl
import subprocess
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from support.storage_servers import loopback_only, s3_options, server  # noqa: F401

from feedline.storage.messages import Request
from feedline.storage.obstore_client import perform
from feedline.storage.web_client import WebClient

# ruff: noqa: F811

every_client = pytest.mark.parametrize("store", ["s3", "web", "urllib3"])


def get(store, url, **client_options):
    """Ask once for a range of bucket/a.tar, through obstore's S3 store, its HTTP store, or urllib3."""
    options = {"client_options": {"allow_http": True, **client_options}}
    if store == "s3":
        return perform(Request("get", "s3://bucket", "a.tar", s3_options(url, **options), uuid.uuid4().hex, (5, 90)))
    send = perform if store == "web" else WebClient().perform
    return send(Request("get", url, "bucket/a.tar", options, uuid.uuid4().hex, (5, 90)))


@every_client
@pytest.mark.parametrize(
    ("fault", "kind", "reason"),
    [
        (400, "refused", "the server answered 400 Bad Request (Injected)"),
        (401, "denied", "the server answered 401 Unauthorized (Injected)"),
        (403, "denied", "the server answered 403 Forbidden (Injected)"),
        (404, "missing", "the server answered 404 Not Found (Injected)"),
        (408, "transient", "the server answered 408 Request Timeout (Injected)"),
        (416, "past the end", "the server answered 416 Range Not Satisfiable (Injected)"),
        (429, "throttled", "the server answered 429 Too Many Requests (Injected)"),
        (503, "transient", "the server answered 503 Service Unavailable (Injected)"),
        ("no ranges", "no ranges", "the server ignores Range requests"),
        ("shifted", "past the end", "the server sent other bytes than were asked for"),
        ("cut", "transient", "the connection was cut"),
        ("drop", "transient", "the connection was cut"),
        ("stall", "transient", "the server stalled"),
        ("stall body", "transient", "the server stalled"),
    ],
)
def test_each_fault_of_a_server_is_recognised(server, store, fault, kind, reason):
    server.files["bucket/a.tar"], server.fault = bytes(100), lambda request: fault
    timeout = "200ms" if "stall" in reason else "20s"
    assert get(store, server.url, read_timeout=timeout) == (kind, reason, 0)


@every_client
def test_a_closed_port_is_recognised(store):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        answer = get(store, f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert answer == ("unreachable", "no connection could be made", 0)


@every_client
def test_forbidden_plain_http_is_not_taken_for_a_cut_connection(server, store):
    assert get(store, server.url, allow_http=False).kind == "refused"
    assert server.seen == []


@pytest.mark.parametrize("store", ["web", "urllib3"])
def test_an_untrusted_certificate_is_recognised(store, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as web:
        web.socket = context.wrap_socket(web.socket, server_side=True)
        Thread(target=web.handle_request, daemon=True).start()
        answer = get(store, f"https://127.0.0.1:{web.server_port}")
    assert answer == ("unreachable", "its certificate is not trusted", 0)


def test_a_panic_is_recognised(server):
    options = s3_options(server.url, session_token="dummy\n", client_options={"allow_http": True})
    answer = perform(Request("get", "s3://bucket", "a.tar", options, uuid.uuid4().hex))
    assert answer.kind == "options"
    assert answer.reason.startswith("obstore cannot make the request")
