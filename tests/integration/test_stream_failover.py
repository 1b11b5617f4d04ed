"""A stream outlasts its server's planned changes, with nothing lost or doubled."""

import contextlib

import numpy as np
import pytest
from support.redis_servers import HOST, RedisServer, cluster_of_three, wait_until
from support.streams import blocked_clients, epoch_of, meanwhile, numbered, numbers_in, reading, written

from feedline import StreamError
from feedline.sources.growing import EpochRange
from feedline.stream.redis import PageRows
from feedline.stream.redis_internals import key_slot
from feedline.stream.server import Server
from feedline.stream.wire_format import StoredStream

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def primary_and_replica():
    with (
        RedisServer("--repl-diskless-sync-delay", 0) as primary,
        RedisServer("--repl-diskless-sync-delay", 0) as replica,
    ):
        replica.client.replicaof(HOST, primary.port)
        wait_until(lambda: primary.client.info("replication").get("slave0", {}).get("state") == "online", "it follows")
        yield primary, replica


def fail_over(primary):
    primary.client.execute_command("FAILOVER")
    wait_until(lambda: primary.client.info("replication")["master_failover_state"] == "no-failover", "roles change")
    assert primary.client.role()[0] == b"slave"


def read_to_the_end(place):
    seen = []
    with reading(place, mode="once") as loader:
        while not loader.finished:
            seen += epoch_of(loader)
    return seen


def test_a_waiting_reader_and_a_waiting_writer_follow_a_failover_and_outlive_the_old_primary():
    with primary_and_replica() as (old, _):
        quiet, full = (old.url, "quiet"), (old.url, "full")
        writer, hindered = written(quiet, 8), written(full, 8, max_samples=8)
        reader, putting = meanwhile(read_to_the_end, quiet), meanwhile(hindered.put, **numbered(8, 12))
        wait_until(lambda: blocked_clients(old) == 2, "both wait")
        fail_over(old)
        writer.put(**numbered(8, 16))
        late_reader = meanwhile(read_to_the_end, full)
        putting.result()
        hindered.finish()
        assert late_reader.result() == list(range(12))
        old.kill()
        writer.put(**numbered(16, 20))
        writer.finish()
        assert reader.result() == list(range(20))


def test_a_download_leaves_an_old_primary_that_lags_behind():
    with primary_and_replica() as (old, new):
        writer = written((old.url, "heat"), 8)
        stream = StoredStream(Server(old.url, timeout=60), "heat")
        assert stream.info().stop == 8
        fail_over(old)
        old.client.config_set("masterauth", "wrong")  # It can then copy nothing more.
        new.client.client_kill_filter(_type="replica")
        writer.put(**numbered(8, 16))
        assert stream.info().stop == 8
        info, targets = StoredStream(Server(new.url, timeout=60), "heat").info(), np.zeros(16, np.int64)
        rows = PageRows(stream, info, EpochRange(info.origin, 0, 16, False))
        rows.fetch(np.arange(16), {"targets": targets}, np.arange(16))
        assert targets.tolist() == list(range(16))


class Migration:
    """Moves a stream's slot key by key, in the steps that `redis-cli --cluster reshard` takes."""

    def __init__(self, nodes, name):
        self.nodes, self.slot = nodes, key_slot(f"{{{name}}}")
        (self.source,) = (node for node in nodes if self.keys(node))
        self.target = nodes[nodes.index(self.source) - 1]
        self.set_slot(self.target, "IMPORTING", self.source)
        self.set_slot(self.source, "MIGRATING", self.target)

    def keys(self, node):
        return sorted(node.client.execute_command("CLUSTER", "GETKEYSINSLOT", self.slot, 1000))

    def set_slot(self, node, state, other):
        node.client.execute_command(
            "CLUSTER", "SETSLOT", self.slot, state, other.client.execute_command("CLUSTER", "MYID")
        )

    def move(self, key):
        self.source.client.execute_command("MIGRATE", HOST, self.target.port, key, 0, 60_000)

    def finish(self):
        for key in self.keys(self.source):
            self.move(key)
        for node in self.target, self.source, *self.nodes:
            self.set_slot(node, "NODE", self.target)


def test_resharding_pauses_a_stream_whichever_key_has_moved_and_its_first_node_may_then_leave():
    with cluster_of_three() as nodes:
        place, count = (nodes[0].url, "heat"), 8
        patient = written(place, count, max_samples=64)
        hasty = written(place, 0, max_samples=64, timeout=0.05)
        loader = reading(place, mode="once")
        batches = iter(loader)
        seen = numbers_in(next(batches))
        for ending in b":news", b":puts", b":pages", b":targets", b"}":
            migration = Migration(nodes, "heat")
            migration.move(next(key for key in migration.keys(migration.source) if key.endswith(ending)))
            before = [
                migration.source.client.dump(key) for key in migration.keys(migration.source) if b"holds" not in key
            ]
            with pytest.raises(StreamError, match="resharding"):
                hasty.put(**numbered(100, 104))
            after = [
                migration.source.client.dump(key) for key in migration.keys(migration.source) if b"holds" not in key
            ]
            assert after == before
            putting, taking = meanwhile(patient.put, **numbered(count, count + 4)), meanwhile(epoch_of, batches)
            migration.finish()
            putting.result()
            seen, count, batches = seen + taking.result(), count + 4, iter(loader)

        migration = Migration(nodes, "heat")
        migration.finish()
        if migration.target is nodes[0]:
            Migration(nodes, "heat").finish()
        nodes[0].client.execute_command("CLUSTER", "RESET")  # as `redis-cli --cluster del-node` does
        for node in nodes[1:]:
            node.client.config_set("cluster-require-full-coverage", "no")
            node.client.client_kill_filter(_type="normal")
        patient.finish()
        seen += epoch_of(batches)
        assert seen == list(range(count))
        loader.close()
