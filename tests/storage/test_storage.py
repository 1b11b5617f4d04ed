"""Finding and reading objects, on a server that misbehaves."""

import base64
import itertools
import json
import os
import pickle
import socket
import sys
import threading
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
from support.storage_servers import (  # noqa: F401
    KEY,
    QUICK_RETRIES,
    SECRET,
    FaultyServer,
    failing,
    loopback_only,
    s3_options,
    server,
)

from feedline.errors import ConfigError
from feedline.storage import Storage, StorageError, shown
from feedline.storage.objects import expand_braces
from feedline.storage.remote import StorageOptions

# ruff: noqa: F811

DATA = bytes(range(251)) * 40
IMPATIENT = {"client_options": {"read_timeout": "200ms"}}


@pytest.fixture(params=["s3", "web"])
def place(request, server):
    """A storage, and the URL of the server's one file."""
    server.files["bucket/a.tar"] = DATA
    if request.param == "s3":
        return Storage(server.options()), "s3://bucket/a.tar"
    return Storage({"retry_config": QUICK_RETRIES}), f"{server.url}/bucket/a.tar"


def names(storage, pattern):
    return [each.url.removeprefix("s3://bucket/") for each in storage.expand(pattern)]


def told(error):
    return "".join(traceback.format_exception(error.value)).rpartition("raise ")[2] + repr(error.value.__context__)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a{08..10}", "a08 a09 a10"),
        ("{9..11}", "9 10 11"),
        ("{2..0}", "2 1 0"),
        ("{b,a}-{0..1}", "b-0 b-1 a-0 a-1"),
        ("{a,b{1,2}}", "a b1 b2"),
        ("{a}", "{a}"),
    ],
)
def test_braces_expand_as_in_a_shell(pattern, expected):
    assert expand_braces(pattern) == expected.split()


GLOBS = {
    "": "a.tar b.tar",
    "*.tar": "a.tar b.tar",
    "?.t*": "a.tar b.tar b.txt",
    "[b-z].tar": "b.tar",
    "{b,a}.tar": "b.tar a.tar",
    "x": "x/c d%20é+.tar",
    "*/*.tar": "x/c d%20é+.tar",
    "**/*.tar": "a.tar b.tar x/c d%20é+.tar x/y/e.tar",
    "x/**": "x/c d%20é+.tar x/y/e.tar",
    ".*.tar": ".hidden.tar",
}


@pytest.mark.parametrize("pattern", GLOBS)
def test_a_pattern_means_the_same_in_a_bucket_and_on_a_disk(pattern, server, tmp_path):
    storage, server.page_length = Storage(server.options()), 2
    for name in "a.tar", "b.tar", "b.txt", ".hidden.tar", "x/c d%20é+.tar", "x/y/e.tar":
        for root in "s3://bucket", tmp_path:
            storage.put(f"{root}/{name}", name.encode())
    for root in "s3://bucket", tmp_path:
        found = storage.expand(f"{root}/{pattern}")
        assert " ".join(each.url.removeprefix(f"{root}/") for each in found) == GLOBS[pattern]
        assert b" ".join(storage.read(each, 0, each.size) for each in found).decode() == GLOBS[pattern]


def test_a_long_range_is_listed_page_by_page_through_faults_not_asked_for_name_by_name(server):
    server.files = {f"bucket/{number:03}.tar": b"x" for number in range(100)}
    server.page_length, server.fault = 30, lambda request: 503 if len(server.seen) == 2 else None
    assert names(Storage(server.options()), "s3://bucket/{089..020}.tar") == [f"{n:03}.tar" for n in range(89, 19, -1)]
    assert {request.method for request in server.seen} == {"LIST"}
    assert len(server.seen) <= 5


@pytest.mark.parametrize("fault", ["cut", "drop", 500])
def test_a_broken_listing_is_never_taken_for_a_short_one(server, fault):
    server.files = {f"bucket/{number}.tar": b"x" for number in range(6)}
    server.page_length, server.fault = 2, lambda request: fault if len(server.seen) == 2 else None
    assert len(Storage(server.options()).expand("s3://bucket/*.tar")) == 6


def test_a_range_needs_no_right_to_list_and_a_gap_in_it_is_an_error(server):
    server.files = {f"bucket/{number:02}.tar": b"x" for number in range(20)}
    storage = Storage(server.options())
    with pytest.raises(ConfigError, match=r"Nothing was found at s3://bucket/20\.tar"):
        storage.expand("s3://bucket/{00..25}.tar")
    server.fault = lambda request: 403 if request.method == "LIST" else None
    assert len(storage.expand("s3://bucket/{00..19}.tar")) == 20
    with pytest.raises(StorageError, match=r"Cannot list s3://bucket: .*403.*check the credentials"):
        storage.expand("s3://bucket/*.tar")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{url}/bucket/*.tar", "needs a listing"),
        ("{url}/bucket/none.tar", "Nothing was found"),
        ("s3://b*/a.tar", "wildcard in the bucket"),
        ("ftp://127.0.0.1/a.tar", "not a kind of storage"),
        ("s3://bucket/{{0..99999}}/{{0..99999}}.tar", "stands for over"),
        ("", "names no data"),
    ],
)
def test_a_pattern_that_cannot_work_is_explained(server, pattern, message):
    with pytest.raises(ConfigError, match=message):
        Storage(server.options()).expand(pattern.format(url=server.url))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retry_config": 3}, "pass a dict"),
        ({"retry_config": {"tries": 3}}, "has no 'tries'"),
        ({"retry_config": {"retry_timeout": "1min"}}, "pass a number"),
        ({"colour": "red"}, "colour.*check the URL and storage_options"),
        ({"client_options": {"timeout": "soon"}}, "check the URL and storage_options"),
        ({"session_token": "dummy\n"}, "stray newline"),
        ({"region": "us-east-1\n"}, "stray newline"),
    ],
)
def test_options_that_cannot_work_are_explained(server, options, message):
    with pytest.raises(ConfigError, match=message):
        Storage(server.options(**options)).expand("s3://bucket/a.tar")


def test_without_obstore_the_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(ConfigError, match=r"feedline\[cloud\]"):
        Storage(server.options()).expand("s3://bucket/a.tar")


def test_reads_are_exact_and_open_gives_a_seekable_file(place):
    storage, url = place
    (file,) = storage.expand(url)
    for start, stop in (0, 1), (7, 7), (100, 5000), (len(DATA) - 1, len(DATA)), (0, len(DATA)):
        assert storage.read(file, start, stop) == DATA[start:stop]
    with pytest.raises(ValueError, match="not within"):
        storage.read(file, 1, len(DATA) + 1)
    with storage.open(file) as stream:
        stream.seek(-10, os.SEEK_END)
        assert (stream.read(99), stream.read(1)) == (DATA[-10:], b"")
    assert (storage.get(url), storage.find(url)) == (DATA, file)
    assert (storage.get(url + "x"), storage.find(url + "x")) == (None, None)


@pytest.mark.parametrize("fault", [408, 500, 503, "cut", "short", "drop"])
def test_a_passing_fault_is_outlasted_and_a_lasting_one_reported(place, server, fault):
    storage, url = place
    (file,) = storage.expand(url)
    server.fault = failing(*[fault] * 3)
    assert storage.read(file, 5, 9000) == DATA[5:9000]
    server.fault = lambda request: fault
    with pytest.raises(StorageError, match=r"Cannot read .*a\.tar: .*\(11 attempt.*retry_config"):
        storage.read(file, 5, 9000)


@pytest.mark.parametrize("fault", ["stall", "stall body"])
def test_a_stalled_request_is_made_again_and_in_the_end_reported(server, fault):
    server.files["bucket/a.tar"] = DATA
    storage = Storage(server.options(**IMPATIENT))
    (file,) = storage.expand("s3://bucket/a.tar")
    server.fault = failing(fault)
    assert storage.read(file, 5, 9000) == DATA[5:9000]
    server.fault = lambda request: fault
    with pytest.raises(StorageError, match=r"the server stalled \(1 attempt"):
        Storage(server.options(**IMPATIENT, retry_config={"retry_timeout": timedelta(0)})).read(file, 5, 9000)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("no ranges", "ignores Range.*nginx"), ("shifted", "other bytes"), (403, "403.*credentials"), (400, "400.*URL")],
)
def test_what_no_retry_would_mend_is_reported_at_once(place, server, fault, message):
    storage, url = place
    (file,) = storage.expand(url)
    server.fault = failing(fault)
    with pytest.raises(StorageError, match=message):
        storage.read(file, 5, 9000)


@pytest.mark.parametrize("new", [DATA[::-1], DATA[:100], DATA[:6000], DATA * 2, None], ids=lambda new: len(new or ""))
def test_an_object_that_changed_after_it_was_listed_is_not_read(place, server, new):
    storage, url = place
    (file,) = storage.expand(url)
    server.files = {"bucket/a.tar": new} if new else {}
    with pytest.raises(StorageError, match="has changed since it was listed" if new else "404.*deletes"):
        storage.read(file, 5000, 9000)


def test_an_address_that_never_answered_is_given_up_soon():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = s3_options(f"http://127.0.0.1:{closed.getsockname()[1]}", retry_config=QUICK_RETRIES)
        with pytest.raises(StorageError, match=r"no connection could be made \(4 attempt"):
            Storage(options).expand("s3://bucket/a.tar")


def test_pauses_grow_to_a_limit_and_quitting_ends_them(server):
    pauses = itertools.islice(StorageOptions(None).pauses(), 12)
    assert all(0.5 <= pause / min(0.1 * 2**number, 15) <= 1 for number, pause in enumerate(pauses))
    server.files["bucket/a.tar"] = DATA
    storage, quit = Storage(server.options(retry_config={"backoff": {"init_backoff": 15}})), threading.Event()
    (file,) = storage.expand("s3://bucket/a.tar")
    server.fault = lambda request: quit.set() or 503
    with pytest.raises(StorageError, match="503"):
        storage.fetch(file, 0, 5, quit)
    assert len(server.seen) == 2


def test_a_web_server_needs_no_head(server):
    server.files["a.tar"], server.fault = DATA, failing(405, method="HEAD")
    assert Storage().expand(f"{server.url}/a.tar")[0].size == len(DATA)


def test_the_environment_gives_credentials_and_endpoint_but_options_overrule_it(server, monkeypatch):
    server.files["bucket/a.tar"] = DATA
    for name, value in {"ENDPOINT_URL": server.url, "ACCESS_KEY_ID": "from-env", "SECRET_ACCESS_KEY": SECRET}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert Storage().get("s3://bucket/a.tar") == DATA
    assert "Credential=from-env/" in server.seen[-1].authorization
    with FaultyServer({"bucket/a.tar": b"other"}) as other:
        assert Storage({"config": s3_options(other.url), "allow_http": True}).get("s3://bucket/a.tar") == b"other"
        assert f"Credential={KEY}/" in other.seen[-1].authorization
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
        with pytest.raises(ConfigError, match="AWS_ENDPOINT_URL_S3 would overrule"):
            Storage(other.options()).get("s3://bucket/a.tar")


def test_google_and_azure_urls_reach_their_clients(server):
    server.files["bucket/a.tar"] = DATA
    account = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
    google = {"base_url": server.url, "service_account_key": json.dumps(account), "bearer_token": SECRET}
    azure = {"endpoint": server.url, "account_name": "dummy", "account_key": base64.b64encode(b"dummy").decode()}
    for scheme, options, login in ("gs", google, "Bearer"), ("az", azure, "SharedKey dummy:"):
        storage = Storage(options)
        assert storage.read(storage.expand(f"{scheme}://bucket/a.tar")[0], 5, 99) == DATA[5:99]
        assert server.seen[-1].authorization.startswith(login)


def test_a_login_and_a_signed_query_reach_the_server_but_do_not_name_the_object(server):
    server.files["a b.tar"] = DATA
    storage, host = Storage(), server.url.removeprefix("http://")
    (file,) = storage.expand(f"http://me:p%40ss@{host}/a%20b.tar")
    assert storage.read(file, 1, 9) == DATA[1:9]
    assert server.seen[-1].authorization == "Basic " + base64.b64encode(b"me:p@ss").decode()
    queries = "v=1&X-Amz-Signature=a%2Fb", "v=1&X-Amz-Signature=c", "v=2&X-Amz-Signature=c"
    first, signed_again, other = (storage.expand(f"{server.url}/a%20b.tar?{query}")[0] for query in queries)
    assert storage.read(first, 1, 9) == DATA[1:9]
    assert (server.seen[-1].path, server.seen[-1].query) == ("a b.tar", queries[0])
    assert first.key == signed_again.key != other.key
    assert file.url == first.url == f"{server.url}/a%20b.tar"


@pytest.mark.parametrize("fault", [400, 403, 404, 503, "drop"])
@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/a.tar",
        "s3://bucket/*.tar",
        "s3://{key}:{secret}@bucket/a.tar",
        "s3://{key}:a/{secret}@bucket/{{0..20}}.tar",
        "s3://bucket/a.tar?X-Amz-Signature={secret}",
        "http://{key}:{secret}@{host}/a.tar",
        "http://{key}:{secret}/b?c@{host}/a.tar",
        "http://{secret}@{host}/*.tar",
        "http://{host}/a.tar?token={secret}",
    ],
)
def test_no_error_holds_a_credential(server, url, fault):
    server.fault = lambda request: 400 if request.method == "LIST" else fault  # obstore pauses long between listings
    options = server.options() if url.startswith("s3") else {"retry_config": QUICK_RETRIES}
    with pytest.raises((StorageError, ConfigError), match=r"bucket|127\.0\.0\.1") as error:
        Storage(options).expand(url.format(key=KEY, secret=SECRET, host=server.url.removeprefix("http://")))
    assert "dummy" not in told(error)
    assert server.seen or "@" in url or "?" in url


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(Path, "pass it as a str"), (" {}".format, "nothing in front"), ("pipe:curl -s {}".format, "URL that it reads")],
)
def test_a_spoilt_url_is_explained_and_not_quoted(server, spoil, message):
    with pytest.raises(ConfigError, match=message) as error:
        Storage().expand(spoil(f"{server.url}/bucket/a.tar?sig={SECRET}"))
    assert "dummy" not in told(error)


def test_a_doubled_slash_in_a_bucket_selects_what_a_single_one_does(server):
    server.files |= {f"bucket/train/{name}.tar": DATA for name in ("01", "10")}
    for pattern in "0*.tar", "01.tar":
        assert names(Storage(server.options()), f"s3://bucket/train//{pattern}") == ["train/01.tar"]


def test_a_failing_credential_provider_is_reported_without_the_secrets_that_it_quotes(server, monkeypatch):
    def provider():
        raise RuntimeError(f"cannot log in with {SECRET}")

    monkeypatch.setenv("VAULT_TOKEN", SECRET)
    with pytest.raises(StorageError, match="cannot log in with") as error:
        Storage({"endpoint": server.url, "credential_provider": provider}).get("s3://bucket/a.tar")
    assert SECRET not in told(error)


@pytest.mark.parametrize(
    "address",
    ["/data/a:b@c?d=e", "abfs://box@account.example/a", "s3://b/a?.tar", "http://[::1]:80/a@b", "http://h:80/a@b"],
)
def test_what_only_resembles_a_credential_is_shown(address):
    assert shown(address) == address


def test_a_storage_survives_pickling(place):
    storage, url = place
    storage, (file,) = pickle.loads(pickle.dumps((storage, storage.expand(url))))
    assert storage.read(file, 3, 30) == DATA[3:30]


def test_local_files_that_change_or_cannot_be_used_are_reported(tmp_path):
    storage, path = Storage(), str(tmp_path / "a.tar")
    storage.put(path, DATA)
    (file,) = storage.expand(f"file://{path}")
    assert (storage.find(path), storage.find(path + "x"), storage.get(path + "/x")) == (file, None, None)
    os.truncate(path, 50)
    with pytest.raises(StorageError, match="has changed"):
        storage.read(file, 0, 100)
    with pytest.raises(StorageError, match="Cannot write"):
        storage.put(path + "/x", b"")
    with pytest.raises(ConfigError, match="Nothing was found"):
        storage.expand(path + "x")
    (tmp_path / "b.tar").symlink_to("nowhere")
    with pytest.raises(StorageError, match=r"Cannot read .*b\.tar"):
        storage.expand(tmp_path)
