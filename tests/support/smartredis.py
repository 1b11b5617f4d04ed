"""A database that SmartRedis can write to, and producers that use its real client.

FEEDLINE_TEST_REDISAI=host:port names a real RedisAI to use in place of a standalone server behind the stand-in.
"""

import contextlib
import itertools
import os
import platform
import secrets
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support.redis_servers import HOST, RedisServer, cluster_of_three, missing, wait_until


@contextlib.contextmanager
def stand_in(*servers):
    """The addresses at which these servers seem to have RedisAI."""
    command = [sys.executable, Path(__file__).with_name("redisai_stand_in.py"), *(str(each.port) for each in servers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield [f"{HOST}:{port}" for port in process.stdout.readline().split()]


@contextlib.contextmanager
def cluster_with_stand_in():
    with cluster_of_three() as nodes, stand_in(*nodes) as addresses:
        ports = [int(address.split(":")[1]) for address in addresses]
        for node, port in zip(nodes, ports, strict=True):
            node.client.config_set("cluster-announce-port", port)

        def have_heard():
            slots = [node.client.execute_command("CLUSTER", "SLOTS") for node in nodes]
            return all({shard[2][1] for shard in shards} == set(ports) for shards in slots)

        wait_until(have_heard, "the nodes know each other by the stand-in's ports")
        yield nodes, addresses


@pytest.fixture(scope="session")
def database_address():
    if address := os.environ.get("FEEDLINE_TEST_REDISAI"):
        yield address
        return
    with RedisServer() as server, stand_in(server) as (address,):
        yield address


@pytest.fixture
def database(database_address, monkeypatch):
    """Sets the environment as SmartSim does. Every key has `name` in it, since the database is never flushed."""
    import redis

    monkeypatch.setenv("SSDB", database_address)
    monkeypatch.setenv("SR_DB_TYPE", "Standalone")
    monkeypatch.setenv("SR_SOCKET_TIMEOUT", "30000")  # the client repeats a command that takes a quarter of a second
    monkeypatch.setenv("SR_LOG_LEVEL", "QUIET")
    monkeypatch.setenv("SR_LOG_FILE", os.devnull)
    for variable in "SSKEYIN", "SSKEYOUT":
        monkeypatch.delenv(variable, raising=False)
    with redis.Redis.from_url(f"redis://{database_address}", protocol=2) as client:
        yield SimpleNamespace(address=database_address, client=client, name=f"list{secrets.token_hex(4)}")


def numbered(start, stop, width=3):
    """Samples that can be told from their targets."""
    targets = np.arange(start, stop, dtype=np.int64)
    return (targets[:, None] + np.arange(width) / width).astype(np.float32), targets


def real_client():
    try:
        import smartredis.client  # Without the library, the tests' own folder would pass for `smartredis`.
    except ImportError:
        if sys.version_info >= (3, 12) or (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("smartredis is installed only on x86-64 Linux, up to Python 3.11")
        missing("no smartredis; install it with `pip install smartredis==0.5.3`")
    return smartredis


class Producer:
    """Appends datasets with the real client, whose writes are right on any NumPy. Its reads are not."""

    def __init__(self, name, prefix=None, cluster=False):
        self._smartredis = real_client()
        with pytest.MonkeyPatch.context() as patch:
            if prefix:
                patch.setenv("SSKEYOUT", prefix)
            self.client = self._smartredis.Client(cluster)
        self.name, self.count = name, 0

    def publish(self, **fields):
        info = self._smartredis.Dataset(f"{self.name}_info")
        for name, value in fields.items():
            (info.add_meta_string if isinstance(value, str) else info.add_meta_scalar)(name, value)
        self.client.put_dataset(info)

    def dataset(self, number, **tensors):
        dataset = self._smartredis.Dataset(f"{self.name}_{number}")
        for name, values in tensors.items():
            dataset.add_tensor(name, values)
        return dataset

    def put(self, **tensors):
        self.client.put_dataset(dataset := self.dataset(self.count, **tensors))
        self.client.append_to_list(self.name, dataset)
        self.count += 1

    def put_numbered(self, *bounds, width=3):
        for start, stop in itertools.pairwise(bounds):
            samples, targets = numbered(start, stop, width)
            self.put(samples=samples, targets=targets)
        return self
