"""SmartRedis's layout, on bytes that were captured from the real client and RedisAI, and its environment."""

import os
import pickle
import socket

import numpy as np
import pytest
from support.redis_servers import RedisServer
from support.smartredis import database, database_address  # noqa: F401

import feedline
from feedline.stream.smartredis.datasets import array_of, values_of
from feedline.stream.smartredis.source import prefixes_of, urls_of

NAMES = bytes.fromhex("07 0700000000000000 73616d706c6573 0700000000000000 74617267657473")
SAMPLES = bytes.fromhex("00000000 0000803f 00000040 00004040")
TARGETS = bytes.fromhex("0700000000000000 0900000000000000")
REPLY = b"*6\r\n$5\r\ndtype\r\n$5\r\nFLOAT\r\n$5\r\nshape\r\n*2\r\n:2\r\n:2\r\n$4\r\nblob\r\n$16\r\n%b\r\n" % SAMPLES


@pytest.mark.parametrize(
    ("field", "values"),
    [
        (NAMES.hex(), ["samples", "targets"]),
        ("04 0a00000000000000", [10]),
        ("01 000000000000f03f 0000000000000040", [1.0, 2.0]),
        ("02 0000803f 00000040", [1.0, 2.0]),
        ("03 01000000 02000000", [1, 2]),
        ("05 01000000 02000000", [1, 2]),
        ("06 0100000000000000 0200000000000000", [1, 2]),
    ],
)
def test_captured_metadata_is_decoded(field, values):
    assert repr(values_of(bytes.fromhex(field))) == repr(values)


@pytest.mark.parametrize("field", [b"", b"1", b"\x04\x01\x00", NAMES[:-1], NAMES + b"\x00"])
def test_other_bytes_are_not_taken_for_metadata(field):
    with pytest.raises(ValueError, match="not SmartRedis metadata"):
        values_of(field)


@pytest.mark.parametrize(
    ("dtype", "shape", "problem"),
    [(b"STRING", [4], "not numeric"), (b"FLOAT", [], "scalar"), (b"FLOAT", [5], "16 bytes")],
)
def test_unusable_tensors_are_refused(dtype, shape, problem):
    with pytest.raises(ValueError, match=problem):
        array_of([b"dtype", dtype, b"shape", shape, b"blob", SAMPLES])


@pytest.mark.parametrize("prefix", ["", "sim_0."])
def test_the_captured_dataset_is_read(database, monkeypatch, prefix):  # noqa: F811
    client, entry = database.client, f"{prefix}{{{database.name}_b0}}"
    client.hset(f"{entry}.meta", mapping={".tensor_names": NAMES, ".COMPLETE": "1"})
    client.execute_command("AI.TENSORSET", f"{entry}.samples", "FLOAT", 2, 2, "BLOB", SAMPLES)
    client.execute_command("AI.TENSORSET", f"{entry}.targets", "INT64", 2, "BLOB", TARGETS)
    client.hset(f"{prefix}{{{database.name}_info}}.meta", "num_classes", bytes.fromhex("04 0a00000000000000"))
    client.rpush(prefix + database.name, entry)
    monkeypatch.setenv("SSKEYIN", prefix.rstrip("."))
    source = feedline.SmartRedisList(database.name)
    [(samples, targets)] = feedline.Loader(source, 2)
    assert (samples.tolist(), targets.tolist(), source.num_classes) == ([[0, 1], [2, 3]], [7, 9], 10)

    host, port = database.address.split(":")
    with socket.create_connection((host, int(port)), 30) as raw, raw.makefile("rb") as replies:
        key = f"{entry}.samples".encode()
        raw.sendall(b"*4\r\n$12\r\nAI.TENSORGET\r\n$%d\r\n%b\r\n$4\r\nMETA\r\n$4\r\nBLOB\r\n" % (len(key), key))
        assert replies.read(len(REPLY)) == REPLY


def test_a_server_without_redisai_is_named_as_the_cause():
    with RedisServer(unix=True, password="hunter2") as server:
        server.client.hset("{b0}.meta", mapping={".tensor_names": NAMES, ".COMPLETE": "1"})
        server.client.rpush("L", "{b0}")
        source = feedline.SmartRedisList("L", address=server.url, producers=[])
        with pytest.raises(feedline.StreamError, match="lacks the RedisAI module") as caught:
            len(source)
    assert "hunter2" not in f"{caught.value} {source}"


def test_the_environment_is_read_and_never_changed(monkeypatch):
    monkeypatch.setenv("SSDB", "127.0.0.1:1,tcp://localhost:2")
    monkeypatch.setenv("SSKEYIN", "sim_0,sim_1")
    monkeypatch.delenv("SR_DB_TYPE", raising=False)
    both = ["redis://127.0.0.1:1", "redis://localhost:2"]
    assert (urls_of(None, None), urls_of(None, False)) == (both, both[:1])
    monkeypatch.setenv("SR_DB_TYPE", "Standalone")
    assert (urls_of(None, None), urls_of(None, True)) == (both[:1], both)
    assert urls_of("unix://socket", None) == [f"unix://{os.getcwd()}/socket"]
    assert (prefixes_of(None), prefixes_of([]), prefixes_of(["a"])) == (["sim_0.", "sim_1."], [""], ["a."])
    before = dict(os.environ)
    source = feedline.SmartRedisList("L", address="127.0.0.1:3")
    assert dict(os.environ) == before
    assert "127.0.0.1:3" in repr(pickle.loads(pickle.dumps(source)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": None}, "SSDB names no database"),
        ({"address": "localhost"}, "'localhost' in address= is not host:port"),
        ({"address": "127.0.0.1:99999"}, "is not host:port"),
        ({"address": "me:hunter2@127.0.0.1:1"}, "^The address in address="),
        ({"address": np.int64(6379)}, "pass a string"),
        ({"name": ""}, "cannot name a list"),
        ({"cluster": "yes"}, "not a truth value"),
        ({"producers": "sim_0"}, "not a list of names"),
        ({"sample_name": ""}, "cannot name a tensor"),
        ({"target_name": 3}, "cannot name a tensor"),
        ({"fields": "u", "sample_name": "u"}, "already chooses"),
        ({"cache_bytes": -1}, "too small"),
    ],
)
def test_bad_arguments_are_refused(monkeypatch, options, message):
    monkeypatch.delenv("SSDB", raising=False)
    with pytest.raises(feedline.ConfigError, match=message):
        feedline.SmartRedisList(**{"name": "L", "address": "127.0.0.1:1"} | options)
