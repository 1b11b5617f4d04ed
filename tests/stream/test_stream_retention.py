"""Bounded streams: what is kept for whom, and that writers and readers never wait for each other for ever."""

import gc
import tracemalloc

import pytest
from support.redis_servers import RedisServer, place, redis_server, wait_until  # noqa: F401
from support.streams import blocked_clients, epoch_of, meanwhile, numbered, numbers_in, reading, written

import feedline
from feedline import ConfigError, StreamError, Topology

# ruff: noqa: F811


def held(writer):
    info = writer._home.info()
    return info.stop - info.first


def test_dropping_keeps_the_newest_and_counts_the_rest(place):
    out = written(place, 100, max_samples=16, when_full="drop")
    assert (epoch_of(reading(place)), out.dropped) == (list(range(84, 100)), 84)
    out.put(**numbered(100, 150))
    assert (epoch_of(reading(place)), out.dropped) == (list(range(134, 150)), 134)


def test_dropping_spares_a_running_epoch_without_stalling_the_writer_or_keeping_what_lies_between(place, redis_server):
    out = written(place, 16, max_samples=16, when_full="drop")
    with reading(place, shuffle=True) as loader:
        batches = iter(loader)
        seen, state = numbers_in(next(batches)), loader.state_dict()
        for start in range(16, 400, 8):
            out.put(**numbered(start, start + 8))
        assert len(redis_server.client.keys(f"*{place[1]}*:samples")) == 16  # Each page holds two samples.
        assert sorted(seen + epoch_of(batches)) == list(range(16))
        at_end = loader.state_dict()
        assert sorted(epoch_of(loader)) == list(range(384, 400))
    assert len(redis_server.client.keys(f"*{place[1]}*:samples")) == 8
    with reading(place, shuffle=True) as resumed:
        resumed.load_state_dict(state)
        with pytest.raises(StreamError, match="from sample 0, but it was trimmed and begins at 384"):
            list(resumed)
        resumed.load_state_dict(at_end)
        resumed.set_epoch(0)
        assert (list(resumed), len(epoch_of(resumed))) == ([], 16)


def test_a_waiting_writer_loses_nothing_and_its_timeout_says_who_is_in_the_way(place):
    out = written(place, 16, max_samples=16, timeout=0.05)
    with pytest.raises(StreamError, match=r"waiting for room for 2 samples.*no reader has used"):
        out.put(**numbered(16, 18))
    with pytest.raises(ConfigError, match="smaller chunks"):
        out.put(**numbered(16, 33))
    with reading(place, mode="snapshot", reader="judge") as loader:
        assert epoch_of(loader) == list(range(16))
        with pytest.raises(StreamError, match="reader 'judge' still needs"):
            out.put(**numbered(16, 18))
    with pytest.raises(ConfigError, match="max_samples=16 can never hold a global batch of 17"):
        len(reading(place, 17))


@pytest.mark.parametrize("when_full", ["wait", "drop"])
@pytest.mark.parametrize(("bound", "chunk", "most"), [(32, 8, 32), (8, 8, 23), (11, 7, 22), (24, 24, 41)])
def test_two_jobs_read_each_sample_once_through_a_small_bound(place, when_full, bound, chunk, most):
    out = written(place, 8, max_samples=bound, when_full=when_full)
    loaders = [reading(place, 4, mode="once", reader="pair", topology=Topology(rank, 2)) for rank in range(2)]
    loaders.append(reading(place, 5, mode="once", shuffle=True))

    def read(loader):
        seen = []
        with loader:
            while not loader.finished:
                seen += epoch_of(loader)
        return seen

    for loader in loaders:
        len(loader)  # This makes each reader known to the writer.
    jobs, sizes = [meanwhile(read, loader) for loader in loaders], []
    for start in range(8, 200, chunk):
        out.put(**numbered(start, min(start + chunk, 200)))
        sizes.append(held(out))
    out.finish()
    first, second, alone = (job.result() for job in jobs)
    assert sorted(first + second) == sorted(alone) == list(range(200))
    assert max(sizes) <= most


def test_a_replay_buffer_lets_a_waiting_writer_on_unless_it_fills_the_bound(place, redis_server):
    out = written(place, 16, max_samples=16)
    with reading(place) as greedy:
        list(greedy)
        put = meanwhile(lambda: [out.put(**numbered(start, start + 4)) for start in range(16, 60, 4)])
        wait_until(lambda: blocked_clients(redis_server), "the writer waits")
        with pytest.raises(ConfigError, match="window of at most 12"):
            list(greedy)
    with reading(place, window=12) as modest:
        wait_until(lambda: epoch_of(modest) == list(range(48, 60)), "the window has reached the end")
    put.result()


def test_a_slow_readers_hold_lasts_and_a_dead_ones_expires(place, monkeypatch):
    monkeypatch.setattr("feedline.stream.redis._LEASE_SECONDS", 0.6)
    monkeypatch.setattr("feedline.stream.server._LONGEST_BLOCK_SECONDS", 0.1)
    out = written(place, 16, max_samples=16, timeout=1.5)
    with reading(place, mode="once", reader="slow") as slow, reading(place, window=4) as quick:
        list(slow), list(quick)
        with pytest.raises(StreamError, match="reader 'slow' still needs"):
            out.put(**numbered(16, 20))
        state = slow.state_dict()
        log = slow._epochs._subscribed()._log
        with monkeypatch.context() as patch:
            patch.setattr(log._stream, "run", lambda *arguments, **options: None)  # It acts as if it were killed.
            written(place, 0, max_samples=16).put(**numbered(16, 28))
    with reading(place, mode="once") as resumed:
        resumed.load_state_dict(state)
        with pytest.raises(StreamError, match="from sample 8, but it was trimmed"):
            list(resumed)


def test_what_a_lone_reader_has_not_read_is_kept_until_it_resumes(place):
    out = written(place, 16, max_samples=16, timeout=0.05)
    with reading(place, mode="once") as loader:
        list(loader)
        next(iter(loader))
        state = loader.state_dict()
    with pytest.raises(StreamError, match="waiting for room"):
        out.put(**numbered(16, 28))
    with reading(place, mode="once") as resumed:
        resumed.load_state_dict(state)
        assert epoch_of(resumed) == [12, 13, 14, 15]


def test_a_snapshot_outside_a_loader_says_when_it_was_trimmed(place):
    out, stream = written(place, 16, max_samples=16, when_full="drop"), feedline.RedisStream(*place)
    assert len(stream) == 16
    out.put(**numbered(16, 32))
    with pytest.raises(StreamError, match="were trimmed"):
        stream[0]


@pytest.mark.slow
def test_memory_is_flat_in_reader_and_server_over_a_hundred_windows(monkeypatch):
    # A renewal would open one more connection, with its buffer.
    monkeypatch.setattr("feedline.stream.redis._LEASE_SECONDS", 6000)
    with RedisServer() as server:
        place, window, width = (server.url, "long"), 64, 2048
        out, marks = written(place, 0, max_samples=window, when_full="drop"), []
        with reading(place, 32, window=window, shuffle=True) as loader:
            tracemalloc.start()
            try:
                for lap in range(100):
                    out.put(**numbered(lap * window, (lap + 1) * window, width))
                    assert sorted(epoch_of(loader)) == list(range(lap * window, (lap + 1) * window))
                    if lap in (9, 99):
                        gc.collect()
                        stored = sum(server.client.memory_usage(key, samples=0) for key in server.client.keys("*"))
                        marks.append((stored, tracemalloc.get_traced_memory()[0]))
            finally:
                tracemalloc.stop()
    (server_early, reader_early), (server_late, reader_late) = marks
    window_bytes = window * width * 4
    assert server_late < min(3 * window_bytes, server_early + window_bytes / 10)
    assert reader_late < reader_early + window_bytes / 10
