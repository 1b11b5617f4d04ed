"""What the manual promises of streams, and version 1 of the format. The golden sample must never change."""

import json
import os
import re
import subprocess
import sys

import pytest
from support.common import TESTS
from support.docs import examples
from support.redis_servers import RedisServer, place, program, redis_server  # noqa: F401
from support.streams import epoch_of, numbered, numbers_in, reading, written

import feedline
from feedline.stream.wire_format import script

# ruff: noqa: F811
GUIDE, FORMATS = TESTS.parent / "docs/guides/streams.md", TESTS.parent / "docs/internals/stream-formats.md"
URL = "redis://127.0.0.1:6379"
GOLDEN = TESTS / "golden/stream-v1.json"
SETTINGS = {"max_samples": 24, "when_full": "drop", "writers": 2, "metadata": {"num_classes": 3}}


def test_the_manuals_examples_run(redis_server):
    names = {}
    for example in examples(GUIDE):
        exec(example.replace(URL, redis_server.url), names)
    assert (names["classes"], names["samples"].shape, names["state"]["position"]) == (10, (64, 1, 8, 8), 320)


def test_the_manuals_commands_write_a_stream_through_redis_cli(redis_server):
    program("redis-cli")
    (commands,) = re.findall(r"^```sh\n(.*?)^```", FORMATS.read_text(), re.DOTALL | re.MULTILINE)
    assert URL in commands
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    shell = ["sh", "-ec", commands.replace(URL, redis_server.url)]
    assert subprocess.check_output(shell, env=os.environ | {"PATH": path}, timeout=60).split() == [b"OK"] * 3
    loader = reading((redis_server.url, "wave"))
    ((samples, targets),) = loader
    assert (samples.tolist(), targets.tolist()) == ([[1, 2], [3, 4], [256, -1]], [0, 1, 1])
    assert (loader.finished, loader.dataset.num_classes) == (True, 2)
    (removal,) = re.findall(r"`(redis-cli [^`]*UNLINK)`", GUIDE.read_text())
    shell = ["sh", "-ec", removal.replace("heat", "wave")]
    subprocess.run(shell, env=os.environ | {"URL": redis_server.url}, timeout=60, check=True)
    assert not redis_server.client.keys("feedline:{wave}*")


def test_a_foreign_writer_gets_the_documented_replies(place, redis_server):
    client, key = redis_server.client, f"feedline:{{{place[1]}}}"

    def send(*arguments):
        return client.eval(script()[0], 1, key, *arguments)

    def put(number, data, field="u:uint8:", writer=b"\xff"):
        return send("put", origin, writer, number, len(data), field, data)

    origin = send("open", 1, 4, "wait", "{}")
    assert put(1, b"a") == put(2, b"bcd") == put(2, b"bcd") == [b"OK"]
    for code, attempt in [
        ("USAGE.*starts anew", lambda: put(1, b"z")),
        ("USAGE.*needs 2", lambda: put(3, b"z", "u:int16:")),
        ("USAGE.*name:dtype:shape", lambda: put(3, b"z", "u:real:")),
        ("USAGE.*JSON", lambda: send("open", 1, 4, "wait", "[]")),
        ("SETTINGS", lambda: send("open", 2, 4, "wait", "{}")),
        ("FIELDS", lambda: put(3, b"z", "v:uint8:")),
        ("SIZE", lambda: put(3, b"zzzzz")),
        ("LOST", lambda: put(4, b"z")),
        ("LOST", lambda: send("finish", origin, b"\xff", 3)),
        ("GONE", lambda: send("finish", "another", b"\xff", 2)),
    ]:
        with pytest.raises(Exception, match=f"^{code}"):
            attempt()
    reply, since, _ = put(3, b"e")
    assert (reply, client.xread({f"{key}:room": since})) == (b"FULL", [])
    with reading(place, 2, fields="u", mode="once") as loader:
        seen = [batch for _ in range(2) for batch in loader]
        assert client.xread({f"{key}:room": since})
    assert b"".join(batch.numpy().tobytes() for batch in seen) == b"abcd"
    assert send("finish", origin, b"\xff", 2) == [b"OK"]
    with pytest.raises(Exception, match=r"^ENDED"):
        put(3, b"e")


def contents(client, origin):
    """Return every key, with what depends on the time or on chance made constant."""

    def pairs(mapping):
        return {name.decode(): value.decode() for name, value in mapping.items()}

    readers = {
        "hash": lambda key: pairs(client.hgetall(key)),
        "string": lambda key: client.get(key).hex(),
        "set": lambda key: [member.decode() for member in client.smembers(key)],
        "zset": lambda key: {member.decode(): at for member, at in client.zrange(key, 0, -1, withscores=True)},
        "stream": lambda key: pairs(client.xrange(key)[0][1]),
    }
    found = {key.decode(): [kind := client.type(key).decode(), readers[kind](key)] for key in client.scan_iter()}
    found["feedline:{golden}"][1] |= {"created": "0", "updated": "0"}
    holds = found[f"feedline:{{golden}}:{origin}:holds"][1]
    holds |= {name: json.dumps(json.loads(hold) | {"expires": 0}, sort_keys=True) for name, hold in holds.items()}
    return found


def sample(server, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "ab" * size)
    place = server.url, "golden"
    out = written(place, 29, finish=True, **SETTINGS)
    origin = out._origin.decode()
    with reading(place, mode="once", reader="run", shuffle=True) as loader:
        batches = iter(loader)
        next(batches)
        found = {"keys": contents(server.client, origin), "state": loader.state_dict(), "rest": epoch_of(batches)}
    return json.loads(json.dumps(found).replace(origin, "0123456789ab"))


def test_version_1_is_still_what_is_written(monkeypatch):
    with RedisServer() as server:
        assert sample(server, monkeypatch) == json.loads(GOLDEN.read_text())


def test_a_version_1_stream_is_read_resumed_and_continued_and_a_later_version_is_refused():
    golden = json.loads(GOLDEN.read_text())
    with RedisServer() as server:
        client, place = server.client, (server.url, "golden")
        writers = {
            "hash": lambda key, value: client.hset(key, mapping=value),
            "string": lambda key, value: client.set(key, bytes.fromhex(value)),
            "set": lambda key, value: client.sadd(key, *value),
            "zset": client.zadd,
            "stream": client.xadd,
        }
        for key, (kind, value) in golden["keys"].items():
            writers[kind](key, value)
        with reading(place, mode="once", shuffle=True) as loader:
            assert loader.state_dict().keys() == golden["state"].keys()
            loader.load_state_dict(golden["state"])
            assert epoch_of(loader) == golden["rest"]
            assert sorted(epoch_of(loader)) == list(range(17, 29))
        client.delete("feedline:{golden}:0123456789ab:holds")  # Otherwise the writer would wait for its reader.
        with written(place, 0, **SETTINGS) as out, reading(place, 30) as loader:
            out.put(**numbered(29, 31))
            out.finish()
            assert [numbers_in(batch) for batch in loader] == [list(range(7, 31))]
            assert (loader.finished, out.dropped, loader.dataset.num_classes) == (True, 7, 3)
        client.hset("feedline:{golden}", "version", 2)
        for use in lambda: written(place, 0), lambda: len(reading(place)):
            with pytest.raises(feedline.StreamError, match=r"version 2.*upgrade"):
                use()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("metadata", b'{"unit": "\xb5m"}'),
        ("metadata", "[]"),
        ("fields", "samples:object:3"),
        ("fields", "samples:float32:99999x99999"),
        ("page_rows", 0),
        ("stop", "many"),
    ],
)
def test_a_description_that_cannot_be_read_is_a_stream_error(place, redis_server, key, value):
    written(place, 4)
    redis_server.client.hset(f"feedline:{{{place[1]}}}", key, value)
    with pytest.raises(feedline.StreamError, match="description on the server cannot be read"):
        feedline.RedisStream(*place).metadata  # noqa: B018
