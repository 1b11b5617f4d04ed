"""Reaching a server in every way, and what happens when it goes away or forgets."""

import sys
import traceback

import pytest
from support.redis_servers import RedisServer, cluster_of_three, place, redis_server  # noqa: F401
from support.streams import Relay, epoch_of, meanwhile, numbered, numbers_in, reading, written

import feedline
from feedline import ConfigError, StreamError
from feedline.stream.server import Server
from feedline.stream.wire_format import stream_names

# ruff: noqa: F811
SECRET = "hunter2"


def told(error):
    return "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("way", [{}, {"tls": True}, {"unix": True}], ids=str)
def test_a_password_works_over_tcp_tls_and_a_unix_socket_and_is_never_shown(way):
    with RedisServer(password=SECRET, **way) as server:
        place = server.url, "heat"
        out, loader = written(place, 9), reading(place, fields=dict, num_workers=1)
        assert [number for batch in loader for number in batch["targets"].tolist()] == list(range(9))
        shown = [repr(out), repr(loader.dataset), str(loader.state_dict()), loader.explain()]
        for url in server.url.replace(SECRET, SECRET + "x"), server.url.replace(f":{SECRET}@", ""):
            with pytest.raises(StreamError, match=r"not accepted.*password") as error:
                len(reading((url, "heat")))
            shown.append(told(error))
        if way.get("tls"):
            with pytest.raises(StreamError, match="CERTIFICATE_VERIFY_FAILED"):
                written((server.url.partition("?")[0], "heat"), 1)
    with pytest.raises(StreamError, match=r"could not be reached for 0\.1 s") as error:
        written(place, 1, timeout=0.1)
    assert SECRET not in "".join([*shown, told(error)])


def test_a_password_that_is_part_of_a_replys_words_does_not_garble_it():
    with RedisServer(password="N") as server:  # as in "No matching script" and "ENDED"
        out = written((server.url, "heat"), 1, finish=True)
        with pytest.raises(StreamError, match="it has ended; write to"):
            out.put(**numbered(1, 2))


def test_a_password_that_the_server_quotes_is_not_shown():
    with RedisServer("--rename-command", "AUTH", "") as server:
        for password in SECRET, SECRET * 30:
            with pytest.raises(StreamError, match="unknown command") as error:
                written((f"redis://:{password}@{server.address}", "heat"), 1)
            assert SECRET not in told(error)


@pytest.mark.parametrize(
    "form",
    [
        "",
        "redis://",
        "{}@127.0.0.1",
        "redis://:{}/x@127.0.0.1",
        "redis://user:12/{}@127.0.0.1",
        "redis://user:12?{}@127.0.0.1",
        "redis://user:12#{}@127.0.0.1",
        "redis://127.0.0.1?pasword={}",
        "unix://:{}",
    ],
)
def test_a_malformed_url_is_refused_without_being_shown(form):
    with pytest.raises(ConfigError, match="URL") as error:
        feedline.RedisStream(form.format(SECRET), "heat")
    assert SECRET not in told(error)


def test_without_redis_py_the_error_names_the_extra(place, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ConfigError, match=r"feedline\[redis\]"):
        feedline.StreamWriter(*place)


@pytest.mark.slow
def test_a_cluster_serves_streams_on_all_its_nodes_through_any_one_and_survives_a_nodes_restart():
    with cluster_of_three(password=SECRET, persistent=True) as nodes:
        names = ["a", "b", "c"]
        writers = [written((nodes[0].url, name), 50, max_samples=16, when_full="drop") for name in names]
        assert all(node.client.dbsize() for node in nodes)
        assert stream_names(Server(nodes[2].url, timeout=60)) == names
        nodes[0].kill()
        nodes[0].start()
        for name, writer in zip(names, writers, strict=True):
            writer.put(**numbered(50, 54))
            with reading((nodes[1].url, name), shuffle=True, num_workers=2) as loader:
                assert sorted(epoch_of(loader)) == list(range(38, 54))


def test_a_connection_lost_in_a_download_is_survived(place, redis_server):
    written(place, 12)
    with Relay(redis_server) as relay:
        batches = iter(reading((relay.url, place[1])))
        seen = numbers_in(next(batches))
        relay.lose_reply = True
        assert (seen + epoch_of(batches), relay.lose_reply) == (list(range(12)), False)


@pytest.mark.slow
def test_a_persistent_server_killed_under_a_writer_and_a_reader_loses_and_doubles_nothing():
    with RedisServer(persistent=True) as server:
        place, seen = (server.url, "heat"), []
        writing = meanwhile(written, place, 400, chunk=3, finish=True, max_samples=64)
        with reading(place, 8, mode="once", shuffle=True, num_workers=2) as loader:
            while not loader.finished:
                for batch in loader:
                    seen += numbers_in(batch)
                    if len(seen) in (40, 160, 280):
                        server.kill()
                        server.start()
        writing.result()
    assert sorted(seen) == list(range(400))


def test_a_flushed_recreated_rolled_back_or_evicted_stream_is_an_error_that_says_so():
    with RedisServer() as server:
        place = server.url, "heat"
        out = written(place, 4)
        server.client.save()
        out.put(**numbered(4, 12))
        loader = reading(place, on_error="replace")
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()

        def fails(reading_message, writing_message):
            resumed = reading(place)
            resumed.load_state_dict(state)
            for reader in batches, resumed:
                with pytest.raises(StreamError, match=reading_message):
                    list(reader)
            with pytest.raises(StreamError, match=writing_message):
                out.put(**numbered(12, 13))

        server.client.delete(*server.client.keys("*:samples"))
        fails("deleted or evicted", "deleted or evicted")
        server.kill()
        server.start()
        fails("had 12 samples and now has 4", "server has lost data")
        server.client.flushall()
        fails("was flushed or deleted, so", "flushed")
        written(place, 20)
        fails("created anew", "created anew")


def test_a_stream_that_lost_its_end_and_has_grown_back_is_an_error_to_running_readers():
    with RedisServer() as server:
        place = server.url, "heat"
        unlucky, other = written(place, 4), written(place, 0)
        server.client.save()
        unlucky.put(**numbered(4, 12))
        within, between = iter(reading(place)), reading(place, mode="once")
        next(within), list(between)
        server.kill()
        server.start()
        other.put(**numbered(100, 120))
        for reader in within, between:
            with pytest.raises(StreamError, match="server has lost data"):
                list(reader)


def test_a_full_server_refuses_a_chunk_whole():
    with RedisServer("--maxmemory", "8mb") as server:
        place = server.url, "heat"
        with pytest.raises(StreamError, match=r"out of memory.*max_samples"):
            written(place, 1000, chunk=10, width=10_000)
        server.client.config_set("maxmemory", 0)
        seen = epoch_of(reading(place, 10))
        assert seen == list(range(len(seen) // 10 * 10))
