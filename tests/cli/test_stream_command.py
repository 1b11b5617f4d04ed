"""`feedline stream`, on a real Redis server."""

import json
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
from support.redis_servers import RedisServer

import feedline
from feedline.cli import main

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from feedline.cli import main; main()"


@pytest.fixture
def show(monkeypatch, capsys):
    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["feedline", "stream", *arguments])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ending:
            main()
        output = "".join(capsys.readouterr())
        assert ending.value.code == code, output
        assert "hunter2" not in output
        assert output.replace("\n", "").isprintable()
        return output

    return run


@pytest.fixture
def server():
    with RedisServer(password="hunter2") as server:
        yield server


def test_it_shows_fields_size_rate_and_the_end(server, show):
    assert show(server.url) == f"0 streams at redis://{server.address}\n"
    with feedline.StreamWriter(server.url, "heat", metadata={"num_classes": 3}) as out:
        for _ in range(2):
            out.put(samples=np.zeros((50, 4, 2), np.float32), targets=np.zeros(50, np.int64))
        out.finish()
    created = int(server.client.hget("feedline:{heat}", "created"))
    server.client.hset("feedline:{heat}", "updated", created + 4000)
    with feedline.StreamWriter(server.url, "flow", writers=2, max_samples=8, when_full="drop") as out:
        for _ in range(3):
            out.put(u=np.zeros(4, np.uint8))
    assert show(server.url, "heat").splitlines()[2:] == [
        "heat",
        "  state    ended",
        "  fields   samples float32[4, 2], targets int64[]",
        "  size     100 samples, 4.0 kB",
        "  written  100 samples in 2 chunks",
        "  rate     25.0 samples/s, 1.0 kB/s, on average",
        '  metadata {"num_classes": 3}',
    ]
    assert re.search(r"(?s)^2 streams.*flow.*open: 0 of 2 writers.*when full drop; 4 dropped.*heat", show(server.url))
    command = [sys.executable, "-c", WITHOUT_TORCH, "stream", server.url, "--json"]
    flow, heat = json.loads(subprocess.check_output(command, timeout=120))
    assert (flow["name"], flow["ended"], flow["samples"], flow["written"]) == ("flow", False, 8, 12)
    assert (heat["ended"], heat["bytes"], heat["samples_per_second"]) == (True, 4000, pytest.approx(25))
    assert heat["fields"]["samples"] == {"dtype": "float32", "shape": [4, 2]}


def test_nothing_on_the_server_steers_the_terminal_or_hides_other_streams(server, show):
    escape = "\x1b[2J\x9b\x7f\r\u202e"
    with feedline.StreamWriter(server.url, "plain", metadata={escape: escape}) as out:
        out.put(u=np.zeros(1))
    server.client.hset("feedline:{plain}", "fields", f"{escape}:float64:")
    server.client.hset(f"feedline:{{{escape}}}", "version", 1)
    server.client.hset(b"feedline:{\xff}", "version", 1)
    server.client.hset("feedline:{later}", "version", escape)
    server.client.hset("feedline:{partial}", "version", 1)
    assert re.search(r"(?s)upgrade Feedline.*cannot be read.*plain.*fields +\\x1b\[2J", show(server.url))
    assert json.loads(show(server.url, "plain", "--json"))[0]["metadata"] == {escape: escape}
    assert r"version \x1b[2J" in show(server.url, "later", code=1)


def test_failures_are_one_line_without_the_password(server, show):
    assert "There is no stream 'nothing'" in show(server.url, "nothing", code=1)
    assert "check the URL's user and password" in show(server.url.replace("hunter2", "hunter22"), code=1)
    assert "not of the form" in show(server.url.replace("redis:", "http:"), code=1)
