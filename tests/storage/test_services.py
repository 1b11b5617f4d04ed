"""Throttling, redirects and error replies, as the Hugging Face Hub and the clouds document them."""

import base64
import email.utils
import itertools
import os
import pickle
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.storage_servers import SECRET, FaultyServer, Reply, failing, loopback_only, s3_options, server  # noqa: F401

from feedline.errors import ConfigError
from feedline.storage import Storage, StorageError, obstore_client, remote

# ruff: noqa: F811

DATA = bytes(range(251)) * 40
AZURE = {"account_name": "dummy", "account_key": base64.b64encode(b"dummy").decode()}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(remote, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(remote, "_wait", lambda seconds, quit: setattr(clock, "now", clock.now + seconds))
    return clock


def opened(server, kind, **options):
    server.files["bucket/a.tar"] = DATA
    url, settings = {
        "s3": ("s3://bucket/a.tar", s3_options(server.url)),
        "az": ("az://bucket/a.tar", {"endpoint": server.url, **AZURE}),
        "web": (f"{server.url}/bucket/a.tar", {}),
        "query": (f"{server.url}/bucket/a.tar?download=true", {}),
    }[kind]
    storage = Storage(settings | options)
    return storage, storage.expand(url)[0]


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("web", Reply(429)),
        ("query", Reply(429, {"Retry-After": "soon"})),
        ("web", Reply(503, {"Retry-After": "120"})),
        ("s3", Reply(429, {"Retry-After": "120"})),
        ("s3", Reply(503, code="SlowDown")),
        ("az", Reply(503, code="ServerBusy")),
    ],
)
def test_throttling_is_waited_out_for_minutes_but_not_for_ever(server, clock, caplog, kind, reply):
    storage, file = opened(server, kind)
    server.fault = lambda request: reply if clock.now < 400 else 500 if len(server.seen) % 3 else None
    assert storage.read(file, 5, 99) == DATA[5:99]
    server.fault = lambda request: reply if clock.now < 900 else None
    assert storage.find(file.address) == file
    server.fault, clock.now = lambda request: reply, 0
    with pytest.raises(StorageError, match=r"answered (429|503).*fewer requests"):
        storage.read(file, 5, 99)
    assert 750 < clock.now <= 900
    assert caplog.text.count("being throttled") == 1


@pytest.mark.parametrize("header", ["seconds", "date", "hub"])
def test_the_pause_that_a_server_asks_for_is_kept(server, clock, header):
    headers = {
        "seconds": {"Retry-After": "120"},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 121, usegmt=True)},
        "hub": {"RateLimit": '"resolvers";r=0;t=120'},
    }
    storage, file = opened(server, "query")
    server.fault = failing(Reply(429, headers[header]))
    assert storage.read(file, 5, 99) == DATA[5:99]
    assert (60 if header == "date" else 120) <= clock.now < 122


@pytest.mark.parametrize(
    ("limits", "pause", "attempts"), [({}, 3600, 1), ({"max_retries": 2}, 1, 3), ({"retry_timeout": 300}, 120, 3)]
)
def test_the_users_limits_hold_for_throttling_too(server, clock, limits, pause, attempts):
    storage, file = opened(server, "query", retry_config=limits)
    server.fault = lambda request: Reply(429, {"Retry-After": str(pause)})
    with pytest.raises(StorageError, match=rf"\({attempts} attempt.*a pause of {pause} s"):
        storage.read(file, 5, 99)


@pytest.fixture
def hub(server):
    """Redirects to signed URLs on `server`, which refuses those that have expired."""
    signatures = itertools.count()
    server.files["blob"], server.oldest = DATA, 0
    server.fault = lambda request: 403 if int(request.query.removeprefix("Signature=")) < server.oldest else None
    with FaultyServer() as hub:
        hub.fault = lambda request: Reply(302, {"Location": f"{server.url}/blob?Signature={next(signatures)}"})
        yield hub


@pytest.mark.parametrize("query", ["", "?download=true"])
def test_a_redirects_target_is_used_until_it_expires_and_gets_no_login(hub, server, query):
    storage = Storage({"client_options": {"default_headers": {"Authorization": f"Bearer {SECRET}"}}})
    (file,) = storage.expand(f"{hub.url}/resolve/main/a.tar{query}")

    def read_all(storage):
        with ThreadPoolExecutor(4) as pool:
            assert b"".join(pool.map(lambda at: storage.read(file, at, at + 502), range(0, len(DATA), 502))) == DATA

    read_all(storage)
    assert len(hub.seen) == 1
    server.oldest = 1
    read_all(storage)
    read_all(pickle.loads(pickle.dumps(storage)))
    assert 3 <= len(hub.seen) <= 9  # On a loaded machine, a thread may tire of waiting for its turn.
    assert {request.authorization for request in hub.seen} == {f"Bearer {SECRET}"}
    assert {request.authorization for request in server.seen} == {""}
    server.files["blob"] = DATA[::-1]
    with pytest.raises(StorageError, match="has changed"):
        storage.read(file, 0, 9)
    server.oldest = 99
    with pytest.raises(StorageError, match="403") as error:
        storage.read(file, 0, 9)
    assert "Signature" not in str(error.value)


def test_a_forked_process_keeps_the_target_but_not_the_connections(hub, server):
    storage = Storage()
    (file,) = storage.expand(f"{hub.url}/a.tar")
    if (child := os.fork()) == 0:
        try:
            os._exit(storage.read(file, 5, 99) != DATA[5:99])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert storage.read(file, 5, 99) == DATA[5:99]
    assert (len(hub.seen), server.connections) == (1, 2)


@pytest.mark.parametrize(("location", "message"), [("a.tar", "redirected over 10"), ("file:///a.tar", "not HTTPS")])
def test_a_redirect_that_leads_nowhere_is_refused(server, location, message):
    server.fault = lambda request: Reply(307, {"Location": location})
    with pytest.raises(StorageError, match=message):
        Storage().expand(f"{server.url}/a.tar")


def test_urls_with_queries_share_their_connections(server):
    server.files = {f"{number}.tar": DATA for number in range(40)}
    storage = Storage()
    for number in range(40):
        assert storage.read(storage.find(f"{server.url}/{number}.tar?sig={number}"), 5, 99) == DATA[5:99]
    assert server.connections == 1


@pytest.mark.parametrize("modified", [True, False])
def test_both_web_clients_see_one_version_and_obstore_reads_a_plain_url(server, monkeypatch, modified):
    server.has_versions, server.tag, sent = modified, lambda path: "", []
    perform = obstore_client.perform
    monkeypatch.setattr(obstore_client, "perform", lambda request: sent.append(request.verb) or perform(request))
    storage, file = opened(server, "web")
    assert (file.version, storage.read(file, 5, 99), sent) == ("1704067200" * modified, DATA[5:99], ["get"])


def test_a_web_server_is_reached_through_a_proxy_and_with_any_of_obstores_options(server, monkeypatch):
    with FaultyServer({f"{server.url}/bucket/a.tar": DATA}) as proxy:
        for options in {"client_options": {"proxy_url": proxy.url}}, {}:
            storage, file = opened(server, "query", **options)
            assert storage.read(file, 5, 99) == DATA[5:99]
            monkeypatch.setenv("http_proxy", proxy.url)
        assert (len(proxy.seen), server.seen) == (4, [])
    monkeypatch.setenv("no_proxy", "127.0.0.0/8")
    for options in {}, {"pool_idle_timeout": "1s"}, {"timeout": "1min 30s"}:
        assert opened(server, "query", client_options=options)[1].size == len(DATA)
    with pytest.raises(ConfigError, match="colour"):
        opened(server, "query", client_options={"colour": "red"})


def test_a_private_authority_can_be_trusted_and_https_does_not_fall_to_http(server, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.get_request = lambda: (context.wrap_socket((pair := server.socket.accept())[0], server_side=True), pair[1])
    server.url = server.url.replace("http", "https")
    storage, file = opened(server, "query", client_options={"root_certificate": certificate.read_bytes()})
    assert storage.read(file, 5, 9000) == DATA[5:9000]
    server.fault = lambda request: Reply(302, {"Location": server.url.replace("https", "http")})
    with pytest.raises(StorageError, match="not HTTPS"):
        storage.read(file, 5, 9000)


@pytest.mark.parametrize(
    ("kind", "reply", "advice"),
    [
        ("s3", Reply(400, code="ExpiredToken"), "have not expired"),
        ("s3", Reply(400, code="InvalidToken"), "have not expired"),
        ("s3", Reply(403, code="RequestTimeTooSkewed"), "clock"),
        ("s3", Reply(403, code="InvalidObjectState"), "restore"),
        ("s3", Reply(400, code="AuthorizationHeaderMalformed"), "region"),
        ("s3", Reply(301, code="PermanentRedirect"), "region"),
        ("az", Reply(400, code="InvalidAuthenticationInfo"), "have not expired"),
        ("query", Reply(400, code="ExpiredToken"), "have not expired"),
    ],
)
def test_an_error_reply_gets_the_advice_for_its_cause(server, kind, reply, advice):
    storage, file = opened(server, kind)
    server.fault = lambda request: reply
    for call in lambda: storage.read(file, 5, 99), lambda: storage.expand(file.address):
        with pytest.raises(StorageError, match=advice) as error:
            call()
        assert advice == "region" or "region" not in str(error.value)


@pytest.mark.parametrize("status", [400, 404])
@pytest.mark.parametrize("name", ["a.tar", "*.tar"])
@pytest.mark.parametrize("scheme", ["s3", "az"])
def test_a_credential_service_that_refuses_is_not_taken_for_the_bucket(server, scheme, name, status):
    with FaultyServer() as service:
        service.fault = lambda request: status
        options = {"s3": {"metadata_endpoint": service.url}, "az": {"account_name": "a", "msi_endpoint": service.url}}
        storage = Storage({"endpoint": server.url, **options[scheme]})
        with pytest.raises(StorageError, match=f"credential service .*{status}.*give the machine a role"):
            storage.expand(f"{scheme}://bucket/{name}")
    assert service.seen
    assert not server.seen


def test_a_folder_needs_no_final_slash_in_a_data_lake_or_beside_its_marker(server):
    server.files = {"bucket/train": b"", "bucket/train/a.tar": DATA, "bucket/empty.tar": b""}
    storage = Storage(server.options())
    assert [each.size for each in storage.expand(["s3://bucket/train", "s3://bucket/empty.tar"])] == [len(DATA), 0]
    server.fault = failing(Reply(200, {"x-ms-resource-type": "directory"}), method="HEAD")
    found = Storage({"endpoint": server.url, **AZURE}).expand("az://bucket/train")
    assert [each.url for each in found] == ["az://bucket/train/a.tar"]


def test_an_upload_may_take_longer_than_a_read_may_stall(server):
    server.delay = 0.2
    Storage(server.options(client_options={"read_timeout": "50ms"})).put("s3://bucket/index", DATA)
    assert (server.files["bucket/index"], len(server.seen)) == (DATA, 1)
