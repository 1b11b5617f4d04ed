"""Each test fails when redis-py changes something that stream/redis_internals.py leans on."""

import selectors

import pytest
from support.redis_servers import HOST, place, redis_server  # noqa: F401

from feedline.stream.redis_internals import Address, import_redis, is_transient, key_slot

# ruff: noqa: F811


@pytest.fixture
def connection(redis_server):
    connection = Address(redis_server.url).connection(None, 60)
    yield connection
    connection.close()


def test_a_url_is_parsed_into_its_node_and_its_secrets():
    address = Address(f"rediss://me:hunter%32@{HOST}:7000/3?ssl_password=sesame")
    assert (address.node, repr(address)) == ((HOST, 7000), f"rediss://{HOST}:7000/3")
    assert address.redact(ValueError("hunter2 or sesame")) == "*** or ***"
    assert Address(f"redis://{HOST}").node == (HOST, 6379)
    address = Address("unix://:hunter2@/no/socket?db=2")
    assert (address.node, repr(address)) == (None, "unix:///no/socket?db=2")


def test_packed_commands_are_answered_first_and_replies_stay_raw(connection, place):
    key = place[1]
    connection.send([("HSET", key, "a", memoryview(b"\xff\r\n")), ("HGETALL", key)], b"*1\r\n$4\r\nPING\r\n")
    assert [connection.read() for _ in range(3)] == [b"PONG", 1, [b"a", b"\xff\r\n"]]


def test_a_closed_connection_opens_again(connection):
    first = connection.ask("CLIENT", "ID")
    connection.close()
    assert connection.ask("CLIENT", "ID") > first


def test_a_selector_can_wait_for_a_reply(connection, redis_server, place):
    connection.ask("SUBSCRIBE", place[1])
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        assert (selector.select(0), connection.has_reply()) == ([], False)
        redis_server.client.publish(place[1], "news")
        assert selector.select(60)
    assert connection.has_reply()
    assert connection.read() == [b"message", place[1].encode(), b"news"]


def test_keys_have_the_slots_that_redis_gives_them():
    """The slots are those of the examples in Redis's manual of CLUSTER KEYSLOT."""
    assert [key_slot("somekey"), key_slot("foo{hash_tag}"), key_slot(b"bar{hash_tag}")] == [11058, 2515, 2515]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"MOVED 1 {HOST}:1", True),
        (f"ASK 1 {HOST}:1", True),
        ("TRYAGAIN later", True),
        ("CLUSTERDOWN for now", True),
        ("READONLY replica", True),
        ("LOADING the dataset", True),
        ("BUSY with a script", True),
        ("UNBLOCKED force unblock from blocking operation", True),
        ("MASTERDOWN Link with MASTER is down", True),
        ("NOREPLICAS Not enough good replicas to write", True),
        ("ERR Error running script: @user_script:9: -READONLY You can't write", True),
        ("WRONGPASS for this user", False),
        ("NOAUTH was given", False),
        ("OOM for this command", False),
        ("ERR in the syntax", False),
    ],
)
def test_transient_errors_are_told_from_lasting_ones(connection, reply, expected):
    with pytest.raises(import_redis().RedisError) as error:
        connection.ask("EVAL", "return redis.error_reply(ARGV[1])", 0, reply)
    assert is_transient(error.value) is expected


@pytest.mark.parametrize("reply", ["WRONGTYPE of key", "ENDED it has ended"])
def test_an_error_keeps_the_first_word_by_which_it_is_recognized(connection, reply):
    with pytest.raises(import_redis().ResponseError, match=f"^{reply}$"):
        connection.ask("EVAL", "return redis.error_reply(ARGV[1])", 0, reply)
