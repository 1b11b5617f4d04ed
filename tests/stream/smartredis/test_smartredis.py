"""SmartRedisList, with the real smartredis client as the producer."""

# ruff: noqa: F811

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from support.common import TESTS, global_batches, interleave, on_ranks
from support.docs import examples
from support.redis_servers import RedisServer, wait_until
from support.smartredis import (  # noqa: F401
    Producer,
    cluster_with_stand_in,
    database,
    database_address,
    numbered,
    stand_in,
)

import feedline
from feedline import ConfigError, Loader, SmartRedisList, StreamError
from feedline.stream.server import KeyListener


def targets_of(batches):
    found = []
    for samples, targets in batches:
        assert samples[:, 0].tolist() == targets.tolist()
        found += targets.tolist()
    return found


def bytes_sent(client):
    return client.info("stats")["total_net_output_bytes"]


def test_unequal_chunks_give_the_batches_of_the_same_arrays_on_any_number_of_ranks(database):
    Producer(database.name).put_numbered(0, 1, 8, 10, 23)
    options = {"global_batch_size": 6, "shuffle": True, "seed": 3}
    expected = global_batches([Loader(feedline.Arrays(*numbered(0, 23)), **options)], epochs=2)
    for ranks in 1, 3:
        source = SmartRedisList(database.name, reader=f"on {ranks}")
        assert global_batches(on_ranks(source, ranks, **options), epochs=2) == expected
    assert targets_of(torch.utils.data.DataLoader(SmartRedisList(database.name), 5)) == list(range(23))


def test_every_dtype_of_the_client_arrives_unchanged(database):
    names = "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16"
    tensors = {name: np.arange(-12, 12).reshape(2, 3, 4).astype(name) for name in names}
    Producer(database.name).put(**tensors)
    [batch] = Loader(SmartRedisList(database.name, fields=dict), 2, num_workers=0)
    assert list(batch) == list(tensors)
    for name, values in tensors.items():
        np.testing.assert_array_equal(batch[name].numpy(), values, strict=True)


@pytest.mark.parametrize(
    ("info", "options", "expected"),
    [
        ({"sample_name": "u", "target_name": "v", "num_classes": 7}, {}, "uv"),
        ({"sample_name": "u", "target_name": "u"}, {}, "uu"),
        ({"sample_name": "v"}, {}, "v"),
        ({"sample_name": "u", "target_name": "v"}, {"target_name": ""}, "u"),
        ({}, {"sample_name": "v", "target_name": "u"}, "vu"),
        ({}, {"fields": ("v", "u", "v")}, "vuv"),
    ],
)
def test_the_info_or_the_arguments_choose_the_tensors(database, info, options, expected):
    producer, tensors = Producer(database.name), dict(zip("uv", numbered(0, 4), strict=True))
    if info:
        producer.publish(**info)
    producer.put(**tensors, grid=np.zeros(9))
    source = SmartRedisList(database.name, **options)
    [batch] = Loader(source, 4)
    assert isinstance(batch, torch.Tensor) == (len(expected) == 1)
    parts = [batch] if len(expected) == 1 else batch
    assert [part.tolist() for part in parts] == [tensors[name].tolist() for name in expected]
    assert (source.metadata, source.num_classes) == (info, info.get("num_classes"))


def test_the_infos_names_choose_what_is_transformed_and_a_wrong_one_is_an_error(database):
    producer = Producer(database.name)
    producer.publish(sample_name="x", target_name="labels")
    producer.put(label=np.array([[1]]), x=np.array([[2]]))
    sample = SmartRedisList(database.name, fields=dict, transform=lambda x: -x)[0]
    assert {name: value.item() for name, value in sample.items()} == {"label": 1, "x": -2}
    with pytest.raises(StreamError, match="has no tensor 'labels'; it has 'label', 'x'"):
        len(SmartRedisList(database.name))


@pytest.mark.parametrize(
    ("options", "second"),
    [
        ({"mode": "snapshot"}, range(9)),
        ({}, range(14)),
        ({"window": 10}, range(4, 14)),
        ({"mode": "once"}, range(8, 12)),
    ],
)
def test_modes(database, options, second):
    producer = Producer(database.name).put_numbered(0, 9)
    loader = Loader(SmartRedisList(database.name, **options), 4)
    assert targets_of(loader)[:8] == list(range(8))
    producer.put_numbered(9, 11, 14)
    assert targets_of(loader) == list(second)
    assert not loader.finished


def test_an_ensemble_resumes_exactly_under_another_name_and_world_size(database, monkeypatch):
    monkeypatch.setenv("SSKEYIN", "sim_0,sim_1,silent")
    first, second = Producer(database.name, "sim_0"), Producer(database.name, "sim_1")
    options = {"global_batch_size": 4, "shuffle": True}
    ranks = on_ranks(SmartRedisList(database.name, reader="first run"), 2, **options)
    second.put_numbered(100, 103, 108)
    assert sorted(interleave([targets_of(rank) for rank in ranks])) == list(range(100, 108))
    first.put_numbered(0, 5, 12)
    epochs = [iter(rank) for rank in ranks]
    begun = targets_of([next(epochs[0])])
    second.put_numbered(108, 112)  # This is too late for the epoch, even on the rank that has not begun it.
    begun += targets_of([next(epochs[1])])
    state = ranks[0].state_dict()
    assert state == ranks[1].state_dict()
    assert len(json.dumps(state)) < 1000
    rest = interleave([targets_of(epoch) for epoch in epochs])
    assert sorted(begun + rest) == [*range(12), *range(100, 108)]

    first.put_numbered(12, 16)
    resumed = Loader(SmartRedisList(database.name), **options)
    resumed.load_state_dict(state)
    assert targets_of(resumed) == rest
    assert sorted(targets_of(resumed)) == [*range(16), *range(100, 112)]
    with pytest.raises(feedline.StateError, match="source"):
        Loader(SmartRedisList(database.name, producers=["sim_0"]), **options).load_state_dict(state)


def test_ranks_that_race_with_producers_and_each_other_read_each_sample_once(database, monkeypatch):
    monkeypatch.setattr("feedline.stream.smartredis.source._ENTRIES_AT_A_TIME", 4)
    producers = [Producer(database.name, name) for name in "abc"]
    source = SmartRedisList(database.name, producers=list("abc"), mode="once", reader="job", timeout=60)

    def read(loader):
        epochs = []
        while sum(map(len, epochs)) < 120:
            epochs.append(targets_of(loader))
        return epochs

    with ThreadPoolExecutor(6) as pool:
        shares = pool.map(read, on_ranks(source, 3, global_batch_size=6))
        list(pool.map(lambda n: producers[n].put_numbered(*range(120 * n, 120 * n + 121, 2 + n)), range(3)))
        shares = list(shares)
    assert len({tuple(map(len, epochs)) for epochs in shares}) == 1
    assert sorted(target for epochs in shares for epoch in epochs for target in epoch) == list(range(360))


def test_the_record_keeps_its_format_and_the_producers_keys_are_untouched(monkeypatch, database):
    golden = json.loads((TESTS / "golden/smartredis-record-v1.json").read_text())
    key = golden["key"]
    with RedisServer() as server, stand_in(server) as (address,):
        monkeypatch.setenv("SSDB", address)
        client = server.client
        Producer("L", "a").put_numbered(0, 2, 5)
        Producer("L", "b").put_numbered(5, 9)
        theirs = {name: client.dump(name) for name in client.keys("*")}
        assert targets_of(Loader(SmartRedisList("L", producers=["a", "b"]), 9)) == [0, 1, 5, 6, 7, 8, 2, 3, 4]
        assert {name: client.dump(name) for name in client.keys("*") if not name.startswith(key.encode())} == theirs
        client.hset(key, "origin", golden["head"]["origin"])
        for name, suffix in ("head", ""), ("entries", ":entries"):
            assert {k.decode(): v.decode() for k, v in client.hgetall(key + suffix).items()} == golden[name]
        assert {k.decode(): v for k, v in client.zrange(f"{key}:chunks", 0, -1, withscores=True)} == golden["chunks"]
        loader = Loader(SmartRedisList("L", producers=["a", "b"]), 3)
        loader.load_state_dict(golden["state"])
        assert targets_of(loader) == [6, 7, 8, 2, 3, 4]
        client.hset(key, "version", 2)
        with pytest.raises(StreamError, match=r"version '2'.*upgrade"):
            len(loader)


@pytest.mark.filterwarnings("ignore:Batches are made by Python code")
@pytest.mark.parametrize("options", [{}, {"collate_fn": lambda rows: torch.utils.data.default_collate(rows)}])
def test_counting_moves_no_data_and_shuffled_epochs_download_it_once(database, options):
    Producer(database.name).put_numbered(*range(0, 257, 32), width=4096)
    size, before = 256 * 4096 * 4, bytes_sent(database.client)
    loader = Loader(SmartRedisList(database.name), 16, shuffle=True, num_workers=2, **options)
    assert len(loader) == 16
    assert bytes_sent(database.client) - before < size / 50
    for _ in range(3):
        assert sorted(targets_of(loader)) == list(range(256))
    assert size < bytes_sent(database.client) - before < 1.1 * size


def test_a_small_cache_is_enough_in_order_and_warned_of_when_shuffling(database):
    Producer(database.name).put_numbered(*range(0, 257, 32), width=1024)
    source, before = SmartRedisList(database.name, cache_bytes=300_000), bytes_sent(database.client)
    assert targets_of(Loader(source, 8, num_workers=0)) == list(range(256))
    assert bytes_sent(database.client) - before < 1.1 * 256 * 1024 * 4
    with pytest.warns(feedline.FeedlineWarning, match="cache_bytes=300,000") as caught:
        assert sorted(targets_of(Loader(source, 8, shuffle=True, num_workers=0))) == list(range(256))
    assert len(caught) == 1


def test_spawned_workers_read_it(database):
    Producer(database.name).put_numbered(0, 3, 8)
    loader = Loader(SmartRedisList(database.name, fields=dict), 4, num_workers=1, multiprocessing_context="spawn")
    assert targets_of(batch.values() for batch in loader) == list(range(8))


def test_waiting_sends_nothing_until_a_list_grows(database, monkeypatch):
    monkeypatch.setattr("feedline.stream.server._LONGEST_BLOCK_SECONDS", 1000)  # Only a change can end the wait.
    waits, block = threading.Semaphore(0), KeyListener._block
    monkeypatch.setattr(KeyListener, "_block", lambda *given: (waits.release(), block(*given)))
    producer, source = Producer(database.name, "b"), SmartRedisList(database.name, producers=["a", "b"], timeout=400)
    with ThreadPoolExecutor(1) as pool:
        count = pool.submit(lambda: source.num_classes)
        assert waits.acquire(timeout=60)
        producer.publish(num_classes=4)
        assert count.result() == 4
        while waits.acquire(blocking=False):
            pass
        epoch = pool.submit(targets_of, Loader(source, 4))
        assert waits.acquire(timeout=60)
        assert not waits.acquire(timeout=0.3)
        producer.put_numbered(0, 2, 4)
        assert epoch.result() == [0, 1, 2, 3]


def test_a_timeout_says_what_it_waited_for(database):
    source = SmartRedisList(database.name, producers=["sim_0"], timeout=0.1)
    with pytest.raises(StreamError, match=rf"Timed out.*first dataset.*sim_0\.{database.name}.*SSKEYIN"):
        _ = source.metadata
    Producer(database.name, "sim_0").put_numbered(0, 3)
    with pytest.raises(StreamError, match=r"Timed out.*global batch of 4.*it has 3.*SSKEYIN"):
        list(Loader(source, 4))


def test_it_polls_where_tracking_is_refused_and_survives_a_restart(database, monkeypatch):
    options = "--user", "default", "on", "nopass", "~*", "&*", "+@all", "-client|tracking"
    with RedisServer(*options, persistent=True) as server, stand_in(server) as (address,), ThreadPoolExecutor() as pool:
        monkeypatch.setenv("SSDB", address)
        loader = Loader(SmartRedisList("L", mode="once", cache_bytes=0, timeout=60), 2, num_workers=0)
        epoch = pool.submit(targets_of, loader)
        wait_until(lambda: "errorstat_NOPERM" in server.client.info("errorstats"), "the reader is refused")
        producer = Producer("L").put_numbered(0, 4)
        assert epoch.result() == [0, 1, 2, 3]
        producer.put_numbered(4, 6, 8)
        begun = targets_of([next(epoch := iter(loader))])
        server.kill()
        rest = pool.submit(targets_of, epoch)
        server.start()
        assert begun + rest.result() == [4, 5, 6, 7]


@pytest.mark.slow
def test_a_cluster_is_read_and_waited_on(database, monkeypatch):
    monkeypatch.setattr("feedline.stream.server._LONGEST_BLOCK_SECONDS", 1000)
    with cluster_with_stand_in() as (nodes, addresses), ThreadPoolExecutor() as pool:
        monkeypatch.setenv("SSDB", ",".join(addresses))
        monkeypatch.setenv("SR_DB_TYPE", "Clustered")
        monkeypatch.setenv("SSKEYIN", "a,b,c")
        producers = [Producer("L", name, cluster=True) for name in "abc"]
        loader = Loader(SmartRedisList("L", mode="once", timeout=400), 8, shuffle=True)
        for number, producer in enumerate(producers):
            epoch = pool.submit(targets_of, loader)
            wait_until(lambda: sum(node.client.info()["tracking_clients"] for node in nodes) > 1, "the reader waits")
            producer.put_numbered(*range(8 * number, 8 * number + 9))
            assert sorted(epoch.result()) == list(range(8 * number, 8 * number + 8))
        assert all(node.client.keys("*.samples") for node in nodes)


X, Y = numbered(0, 2)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"samples": X[:, :2].copy(), "targets": Y}, r"float32 samples of shape \(2,\) in 'samples'.*\(3,\)"),
        ({"samples": X, "targets": Y.astype(np.int32)}, "int32 samples.*first dataset has int64"),
        ({"samples": X, "targets": Y[:1].copy()}, "lengths {'samples': 2, 'targets': 1}"),
        ({"samples": X, "labels": Y}, "no tensor 'targets'; it has 'samples', 'labels'"),
    ],
)
def test_a_dataset_unlike_the_first_is_an_error(database, tensors, message):
    Producer(database.name).put_numbered(0, 2).put(**tensors)
    with pytest.raises(StreamError, match=rf"Dataset '{{{database.name}_1}}'.*{message}"):
        list(Loader(SmartRedisList(database.name), 2))


@pytest.mark.parametrize("was_counted", [False, True])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["meta", "samples", "targets"], "was deleted"),
        (["meta"], "being overwritten"),
        (["samples"], "marked complete"),
    ],
)
def test_a_dataset_that_is_not_all_there_is_an_error(database, keys, message, was_counted):
    Producer(database.name).put_numbered(0, 2, 4)
    loader = Loader(SmartRedisList(database.name), 2)
    assert not was_counted or len(loader) == 2
    database.client.delete(*(f"{{{database.name}_1}}.{key}" for key in keys))
    with pytest.raises(feedline.FeedlineError, match=rf"Dataset '{{{database.name}_1}}'.*{message}"):
        list(loader)


@pytest.mark.parametrize("rows", [2, 3])
def test_an_overwritten_dataset_is_an_error(database, rows):
    producer = Producer(database.name).put_numbered(0, 2, 4)
    assert targets_of(Loader(SmartRedisList(database.name), 2)) == [0, 1, 2, 3]
    samples, targets = numbered(7, 7 + rows)
    producer.client.put_dataset(producer.dataset(0, samples=samples, targets=targets))
    with pytest.raises(feedline.FeedlineError, match="was overwritten") as caught:
        list(Loader(SmartRedisList(database.name), 2))
    database.client.delete(str(caught.value).split("run DEL ")[1].split()[0])
    assert targets_of(Loader(SmartRedisList(database.name), 2)) == [*targets, 2, 3]


def test_a_restarted_uploader_is_an_error(database):
    for start in 0, 2:
        Producer(database.name).put_numbered(start, start + 2)
    with pytest.raises(StreamError, match=r"listed twice.*rank="):
        len(SmartRedisList(database.name))


def test_a_list_that_was_written_anew_is_an_error_to_old_jobs_only(database):
    Producer(database.name).put_numbered(0, 2, 4)
    old = Loader(SmartRedisList(database.name), 2)
    list(old)
    database.client.delete(database.name)
    Producer(database.name).put_numbered(10, 16)
    with pytest.raises(StreamError, match="deleted, shortened or written anew"):
        list(old)
    assert targets_of(Loader(SmartRedisList(database.name), 2)) == list(range(10, 16))
    with pytest.raises(StreamError, match="created anew"):
        list(old)


def test_a_key_of_another_type_is_an_error(database):
    database.client.set(database.name, "text")
    with pytest.raises(StreamError, match="key of another type"):
        len(SmartRedisList(database.name))


def test_smartsims_own_uploader_is_read(database):
    module = pytest.importorskip("smartsim.ml", reason="SmartSim needs NumPy 1, so it is no test dependency")
    for rank, (target_name, expected) in enumerate([("y", "xy"), ("x", "xx"), (None, "x")]):
        name, tensors = f"{database.name}_{rank}", dict(zip("xy", numbered(0, 6), strict=True))
        uploader = module.TrainingDataUploader(name, "x", target_name, num_classes=6, cluster=False, rank=name)
        uploader.publish_info()
        for part in slice(0, 1), slice(1, 6):
            uploader.put_batch(tensors["x"][part], tensors["y"][part])
        [batch] = Loader(source := SmartRedisList(name), 6)
        parts = batch if target_name else [batch]
        assert [part.tolist() for part in parts] == [tensors[each].tolist() for each in expected]
        assert source.num_classes == 6


def test_hydra_builds_it(database):
    Producer(database.name, "a").put_numbered(0, 4)
    source = {"_target_": "feedline.SmartRedisList", "name": database.name, "producers": ["a"]}
    config = {"_target_": "feedline.Loader", "dataset": source | {"fields": ["samples", "targets"]}, "batch_size": 2}
    for build in instantiate, feedline.from_config:
        assert targets_of(build(config)) == [0, 1, 2, 3]


def test_a_password_is_used_and_never_shown():
    with RedisServer(password="hunter2") as server:
        source, shown = SmartRedisList("L", address=server.url, producers=[], timeout=0.05), []
        wrong = SmartRedisList("L", address=server.url.replace("hunter2", "hunter22"))
        for each, message in (source, "Timed out"), (wrong, "not accepted"):
            with pytest.raises(StreamError, match=message) as caught:
                len(each)
            shown += str(caught.value), repr(each), str(Loader(each, 2).state_dict())
    with pytest.raises(ConfigError, match="pass a redis:// URL") as caught:
        SmartRedisList("L", address=f"tcp://{server.address}?password=hunter2")
    shown += str(caught.value), repr(SmartRedisList("L", address=f"unix://{server.folder}/socket?password=a,hunter2"))
    assert "hunter2" not in "".join(shown)


def test_the_manuals_examples_run(database):
    producer, names = Producer(database.name), {}
    producer.publish(sample_name="samples", target_name="targets", num_classes=200)
    producer.put_numbered(0, 70, 200)
    for example in examples(TESTS.parent / "docs/guides/smartsim.md"):
        exec(example.replace("training_data", database.name), names)
    assert (names["classes"], names["samples"].shape, names["state"]["epoch"]) == (200, (64, 3), 2)
