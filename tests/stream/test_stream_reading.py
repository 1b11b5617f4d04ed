"""What each epoch of a stream covers, on any number of ranks, and the form of its batches."""

import json
import os
import pickle
import signal
import socket

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import pixels
from support.common import augment, global_batches, interleave, on_ranks, running
from support.redis_servers import place, redis_server, wait_until  # noqa: F401
from support.streams import blocked_clients, epoch_of, meanwhile, numbered, numbers_in, reading, written
from torch.utils.data import DataLoader
from torchvision import transforms as T

import feedline
from feedline import ConfigError, RedisStream, StateError, StreamError, Topology
from feedline.stream import jobs

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower:feedline.FeedlineWarning")


def ranks_of(place, count, batch_size, **options):
    return [reading(place, batch_size, topology=Topology(rank, count), **options) for rank in range(count)]


def in_step(loaders):
    for batches in zip(*loaders, strict=True):
        yield interleave([numbers_in(batch) for batch in batches])


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({"mode": "snapshot"}, [(0, 10), (0, 10), (0, 10)]),
        ({"mode": "snapshot", "window": 6}, [(4, 10), (4, 10), (4, 10)]),
        ({}, [(0, 10), (0, 21), (0, 23)]),
        ({"window": 12}, [(0, 10), (9, 21), (11, 23)]),
        ({"mode": "once"}, [(0, 8), (8, 20), (20, 23)]),
    ],
)
def test_each_mode_covers_what_it_says(place, options, epochs):
    out, loader = written(place, 10), reading(place, **options)
    assert epoch_of(loader) == list(range(*epochs[0]))
    out.put(**numbered(10, 21))
    assert (epoch_of(loader), loader.finished) == (list(range(*epochs[1])), False)
    out.put(**numbered(21, 23))
    out.finish()
    ends = [loader.finished for _ in loader]
    assert ends == [False] * (len(range(*epochs[2], 4)) - 1) + [True]
    assert epoch_of(loader) == ([] if options.get("mode") == "once" else list(range(*epochs[2])))


def test_a_stream_that_ends_empty_or_between_epochs_finishes_the_loop(place):
    written((place[0], place[1] + "-empty"), 0, finish=True)
    out, loader = written(place, 8), reading(place, mode="once")
    assert len(epoch_of(loader)) == 8
    out.finish()
    for each in loader, reading((place[0], place[1] + "-empty")):
        assert (each.finished, list(each), each.finished) == (False, [], True)


def test_ranks_agree_however_late_they_ask_and_another_job_has_its_own_cuts(place):
    out, (early, late) = written(place, 9), ranks_of(place, 2, 2, reader="run", mode="once")
    other = reading(place, mode="once")
    assert epoch_of(early) == [0, 2, 4, 6]
    out.put(**numbered(9, 30))
    assert epoch_of(late) == [1, 3, 5, 7]
    assert early.state_dict() == late.state_dict()
    assert epoch_of(other) == list(range(28))
    assert epoch_of(late) == list(range(9, 28, 2))


def test_equal_epochs_each_stay_on_record_until_a_rank_is_too_far_behind(place, monkeypatch):
    monkeypatch.setattr("feedline.stream.log._EPOCHS_KEPT", 3)
    out, (early, late, lost) = written(place, 6), ranks_of(place, 3, 2, reader="run")
    assert [len(epoch_of(early)) for _ in range(3)] == [2, 2, 2]
    out.put(**numbered(6, 12))
    assert [len(epoch_of(late)) for _ in range(4)] == [2, 2, 2, 4]
    with pytest.raises(StreamError, match="no longer on record"):
        list(lost)


def test_an_early_len_neither_loses_samples_nor_shows_in_the_state(place, monkeypatch):
    out, loader = written(place, 8), reading(place, 2, mode="once", reader="run")
    before = loader.state_dict()
    assert (len(loader), loader.state_dict()) == (4, before)
    out.put(**numbered(8, 12))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader) == 3
    loader.set_epoch(1)
    assert epoch_of(loader) == [1, 3, 5, 7, 9, 11]


def test_several_ranks_need_a_process_group_or_a_name(place):
    with pytest.raises(ConfigError, match=r"init_process_group.*reader="):
        len(reading(place, topology=Topology(0, 2)))


def test_a_rank_that_fell_out_of_step_is_an_error(place):
    written(place, 8)
    ahead, behind = ranks_of(place, 2, 2, reader="run", mode="once")
    ahead.set_epoch(1)
    assert epoch_of(ahead) == epoch_of(reading(place))[::2]
    list(behind)
    with pytest.raises(StreamError, match="cannot follow"):
        list(behind)


def noisy(sample):
    return sample + torch.rand(())


@pytest.mark.parametrize("transform", [None, augment(), T.Compose([augment(), noisy]), T.Compose([T.ToTensor()])])
def test_batches_equal_those_of_arrays_at_any_world_size_and_worker_count(place, transform):
    images, labels = pixels(29, 20, 24, 3), np.arange(29)
    with feedline.StreamWriter(*place) as out:
        for start in range(0, 29, 11):
            out.put(samples=images[start : start + 11], targets=labels[start : start + 11])
    options = {"global_batch_size": 12, "shuffle": True, "seed": 3, "channels_last": True}
    arrays = on_ranks(feedline.Arrays(images, labels, transform=transform), 1, num_workers=0, **options)
    stream = RedisStream(*place, reader="run", transform=transform)
    expected = global_batches(arrays, epochs=2)
    for ranks, workers in (1, 2), (3, 0):
        assert global_batches(on_ranks(stream, ranks, num_workers=workers, **options), epochs=2) == expected
    assert ("process" in feedline.Loader(stream, 4, num_workers=1).explain()) == ("noisy" in str(transform))


@pytest.mark.parametrize("mode", ["snapshot", "all", "once"])
def test_a_resume_at_any_step_on_any_world_size_equals_the_uninterrupted_run(place, mode):
    options = {"mode": mode, "reader": "run", "shuffle": True}
    out, (saved,) = written(place, 0), ranks_of(place, 1, 6, **options)
    states, batches = [saved.state_dict()], []
    for start, stop in (0, 14), (14, 28), (28, 34):
        out.put(**numbered(start, stop))
        if stop == 34:
            out.finish()
        for batch in in_step([saved]):
            batches.append(batch)
            states.append(json.loads(json.dumps(saved.state_dict())))
    for step, state in enumerate(states):
        loaders, rest = ranks_of(place, 2, 3, **options), []
        for loader in loaders:
            loader.load_state_dict(state)
        while not loaders[0].finished:
            rest += in_step(loaders)
        assert rest == batches[step:]
        assert loaders[-1].state_dict() == states[-1]


@settings(max_examples=25)
@given(
    runs=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 5)), min_size=2, max_size=4),
    tail=st.sampled_from([{}, {"drop_last": True}, {"pad": "repeat"}]),
    keeps_name=st.booleans(),
)
def test_once_loses_and_doubles_nothing_over_resumes_at_other_batch_sizes(redis_server, runs, tail, keeps_name):
    place = redis_server.url, os.urandom(6).hex()
    out, count, state, seen = written(place, 0), 0, None, []
    for run, (ranks, batch_size, steps) in enumerate(runs):
        name = "run" if keeps_name else f"run-{run}"
        loaders = ranks_of(place, ranks, batch_size, mode="once", reader=name, shuffle=True, **tail)
        for loader in loaders if state else []:
            loader.load_state_dict(state)
        is_last = run == len(runs) - 1
        while steps > 0:
            out.put(**numbered(count, count := count + 23))
            for batch in in_step(loaders):
                seen += batch
                if (steps := steps - 1) <= 0 and not is_last:
                    break
        state = json.loads(json.dumps(loaders[-1].state_dict()))
        assert all(loader.state_dict() == state for loader in loaders)
    assert sorted(seen) == list(range(len(seen)))


def test_skipping_goes_through_the_same_cuts_and_another_streams_state_is_refused(place):
    out, loader = written(place, 8), reading(place, mode="once")
    loader.skip(1)
    out.put(**numbered(8, 20))
    loader.skip(2)
    assert epoch_of(pickle.loads(pickle.dumps(loader))) == list(range(12, 20))
    for other in reading(place), reading((place[0], "other"), mode="once"):
        with pytest.raises(StateError, match="source was"):
            other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (None, ["samples", "targets"]),
        (("targets", "samples"), ["targets", "samples"]),
        (("samples", "samples"), ["samples", "samples"]),
        (["samples"], ["samples"]),
        ("targets", "targets"),
        (dict, {"targets": "targets", "samples": "samples"}),
        ({"x": "samples"}, {"x": "samples"}),
    ],
)
def test_fields_choose_the_form_of_a_batch(place, fields, expected, workers):
    data = numbered(0, 4)
    feedline.StreamWriter(*place).put(targets=data["targets"], samples=data["samples"])
    values = {name: torch.from_numpy(array) for name, array in data.items()}
    if isinstance(expected, dict):
        expected = {key: values[name] for key, name in expected.items()}
    else:
        expected = values[expected] if isinstance(expected, str) else [values[name] for name in expected]
    stream = RedisStream(*place, fields=fields)
    for loader in feedline.Loader(stream, 4, num_workers=workers), DataLoader(stream, 4):
        (batch,) = loader
        assert type(batch) is type(expected)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_a_transform_changes_only_the_first_field_of_an_autoencoders_pair(place):
    written(place, 4)
    stream = RedisStream(*place, fields=("samples", "samples"), transform=torch.Tensor.neg_)
    for loader in feedline.Loader(stream, 4, num_workers=0), DataLoader(stream, 4):
        ((inputs, targets),) = loader
        assert inputs.neg().tolist() == targets.tolist() == numbered(0, 4)["samples"].tolist()


@pytest.mark.parametrize("fields", [None, dict])
def test_a_transform_takes_the_samples_wherever_the_writer_named_them(place, fields):
    feedline.StreamWriter(*place).put(step=[[1]], targets=[[2]], samples=[[3]])
    stream = RedisStream(*place, fields=fields, transform=torch.neg)
    for loader in feedline.Loader(stream, 1, num_workers=0), DataLoader(stream, 1):
        (batch,) = loader
        assert {name: value.item() for name, value in batch.items()} == {"step": 1, "targets": 2, "samples": -3}


@pytest.mark.parametrize("width", [1, 40, 1100, 300_000])
def test_rows_of_any_size_are_found_across_pages_with_repeats(place, width):
    count = min(40_000, 3_000_000 // width)
    written(place, count, chunk=count // 3 + 1, finish=True, width=width)
    assert sorted(epoch_of(reading(place, 4096, shuffle=True))) == list(range(count))
    assert epoch_of(reading(place, 4096, repeats=2)) == [number // 2 for number in range(count)]
    assert epoch_of(reading(place, 4096, topology=Topology(1, 3), reader="run")) == list(range(1, count, 3))


def test_a_rank_downloads_only_its_own_rows_and_fields(place, redis_server):
    written(place, 400, chunk=200, width=1024)
    for fields, row_bytes in (None, 4096), ("targets", 0):
        before = redis_server.client.info("stats")["total_net_output_bytes"]
        list(reading(place, 10, fields=fields, shuffle=True, topology=Topology(0, 4), reader="run"))
        sent = redis_server.client.info("stats")["total_net_output_bytes"] - before
        assert 100 * row_bytes < sent < 100 * row_bytes + 25_000


def test_in_a_stock_dataloader_it_is_one_snapshot_in_every_copy(place):
    out = written(place, 10, metadata={"num_classes": 10})
    stream = RedisStream(*place, window=6)
    copy = pickle.loads(pickle.dumps(stream))
    assert (len(stream), stream.num_classes, int(stream[-1][1])) == (6, 10, 9)
    out.put(**numbered(10, 20))
    assert epoch_of(DataLoader(copy, 4, num_workers=1)) == list(range(4, 10))
    with pytest.raises(IndexError):
        stream[6]


def test_waiting_blocks_on_the_server_and_ends_with_data_a_timeout_or_ctrl_c(place, redis_server):
    with pytest.raises(StreamError, match=r"0.05 s waiting for a global batch of 4 for epoch 0 .*does not exist"):
        len(reading(place, timeout=0.05))
    with pytest.raises(StreamError, match="waiting for the metadata"):
        RedisStream(*place, timeout=0.05).metadata  # noqa: B018
    out = written(place, 3)
    with pytest.raises(StreamError, match="it has 3 and has not ended"):
        len(reading(place, timeout=0.05))

    def once_blocked(action):
        wait_until(lambda: blocked_clients(redis_server), "the reader blocks")
        action()

    loader = reading(place)
    meanwhile(once_blocked, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    put = meanwhile(once_blocked, lambda: out.put(**numbered(3, 5)))
    assert epoch_of(loader) == [0, 1, 2, 3, 4]
    put.result()


@pytest.mark.parametrize("build", [instantiate, feedline.from_config])
def test_hydra_builds_a_writer_and_a_reader(place, build):
    where, metadata = {"url": place[0], "name": place[1]}, {"grid": {"shape": [2, 3]}}
    instantiate({"_target_": "feedline.StreamWriter", **where, "metadata": metadata}).put(**numbered(0, 4))
    for fields in ["samples", "targets"], {"x": "samples", "y": "targets"}, "dict":
        stream = {"_target_": "feedline.RedisStream", **where, "fields": fields}
        loader = build({"_target_": "feedline.Loader", "dataset": stream, "batch_size": 4, "num_workers": 0})
        (batch,) = loader
        assert numbers_in(batch if isinstance(fields, list) else batch.values()) == [0, 1, 2, 3]
        assert loader.dataset.metadata == metadata


@pytest.mark.parametrize("ending", ["close", "dropped loader"])
def test_nothing_is_left_running(place, ending):
    written(place, 20, max_samples=40)
    before, loader = running(), reading(place, num_workers=2)
    list(loader)
    assert running() > before
    if ending == "close":
        loader.close()
    else:
        del loader
    assert running() <= before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "new"}, "snapshot"),
        ({"mode": "once", "window": 8}, "choose one"),
        ({"mode": "once", "repeats": 2}, "choose one"),
        ({"window": 3}, "never hold a global batch of 4"),
        ({"fields": "u"}, "no field 'u'; choose fields= from samples, targets"),
        ({"fields": ()}, "does not name fields"),
        ({"reader": 7}, "cannot name a job"),
        ({"timeout": "long"}, "not a time"),
    ],
)
def test_bad_arguments_are_refused(place, options, message):
    written(place, 8)
    with pytest.raises(ConfigError, match=message):
        list(reading(place, **options))


def test_the_first_name_that_is_proposed_goes_into_the_process_groups_store(monkeypatch):
    """This fails if torch changes the private function that gives out the store."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setattr(jobs, "_has_peers", lambda: True)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        names = [jobs.first_proposed(*proposal) for proposal in [("train", "a"), ("train", "b"), ("test", "c")]]
    finally:
        torch.distributed.destroy_process_group()
    assert names == ["a", "a", "c"]
