"""What a writer takes and refuses, and that a chunk is stored whole and once."""

import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.common import job_environment
from support.redis_servers import place, redis_server  # noqa: F401
from support.streams import Relay, epoch_of, meanwhile, numbered, reading, written

import feedline
from feedline import ConfigError, StreamError, StreamWriter
from feedline.stream.wire_format import DTYPES

# ruff: noqa: F811


def only_batch(place, **options):
    (batch,) = reading(place, 1000, **options)
    return batch


def test_every_dtype_comes_back_to_the_bit_from_tensors_and_arrays(place):
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(0, 256, (5, 3, 32), dtype=torch.uint8, generator=generator)
    tensors = {name: bits > 127 if name == "bool" else bits.view(getattr(torch, name)) for name in DTYPES}
    with StreamWriter(*place) as out:
        out.put(**tensors)
        out.put(**{name: each if name == "bfloat16" else each.numpy() for name, each in reversed(tensors.items())})
        out.finish()
    for batch in only_batch(place), dict(zip(DTYPES, only_batch(place, fields=DTYPES), strict=True)):
        assert list(batch) == list(DTYPES)
        for name, tensor in tensors.items():
            assert batch[name].dtype == tensor.dtype
            assert torch.equal(batch[name].view(torch.uint8), tensor.view(torch.uint8).repeat(2, 1, 1))


def test_any_memory_order_is_stored_by_value(place):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    forms = [
        np.asfortranarray(values),
        values.astype(">f4"),
        np.repeat(values, 2, axis=2)[..., ::2],
        values[::-1].copy()[::-1],
        torch.from_numpy(values.transpose(2, 1, 0).copy()).permute(2, 1, 0).requires_grad_(),
        values[:0],
    ]
    with StreamWriter(*place) as out:
        for form in forms:
            out.put(u=form)
        out.finish()
    assert np.array_equal(only_batch(place, fields="u"), np.tile(values, (5, 1, 1)))


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (numbered(0, 2, width=4), "fields are samples:float32:3,targets:int64: and those of the chunk are .*32:4"),
        (numbered(0, 2) | {"targets": np.zeros(2)}, "targets:float64"),
        ({"targets": [1]}, "same names"),
        (numbered(0, 1) | {"more": [1]}, "more:int64"),
        (numbered(0, 2) | {"targets": [1]}, "lengths"),
        ({"samples": 1.5}, "single value"),
        ({"samples": np.array([{}])}, "dtype object"),
        ({"samples": ["text"]}, "cannot hold"),
        ({"samples": [[1], [1, 2]]}, "dense block"),
        ({"samples": torch.eye(2).to_sparse()}, "dense block"),
        ({"samples": np.ma.array([1])}, "masked"),
        ({"samples": np.zeros((2, 0))}, "empty"),
        ({"samples": np.broadcast_to(0.0, (1 << 27,))}, "several parts"),
        ({"a:b": [1]}, "cannot name"),
        ({}, "no arrays"),
    ],
)
def test_a_chunk_that_does_not_fit_is_refused_and_leaves_no_trace(place, chunk, message):
    with written(place, 3) as out:
        with pytest.raises(ConfigError, match=message):
            out.put(**chunk)
        out.put(**numbered(3, 5))
    assert epoch_of(reading(place)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"writers": 3}, "opened with writers=2, max_samples=None"),
        ({"max_samples": 9}, "opened with"),
        ({"metadata": {"num_classes": 4}}, "opened with metadata"),
        ({"writers": 0}, "too small"),
        ({"when_full": "grow"}, "wait"),
        ({"metadata": {"f": len}}, "JSON"),
        ({"timeout": -1}, "not a time"),
    ],
)
def test_bad_or_conflicting_settings_are_refused(place, settings, message):
    StreamWriter(*place, writers=2, metadata={"num_classes": np.int64(3)})
    with pytest.raises(ConfigError, match=message):
        StreamWriter(*place, **{"writers": 2, **settings})
    StreamWriter(*place, writers=2)
    assert feedline.RedisStream(*place).metadata == {"num_classes": 3}


def test_the_stream_ends_once_all_declared_writers_have_finished(place):
    first, second, loader = written(place, 4, writers=2), written(place, 0, writers=2), reading(place)
    first.finish()
    first.finish()
    with pytest.raises(StreamError, match="this writer has finished"):
        first.put(**numbered(4, 5))
    with second:
        second.put(**numbered(4, 6))
    assert (len(epoch_of(loader)), loader.finished) == (6, False)
    second.finish()
    assert (len(epoch_of(loader)), loader.finished) == (6, True)
    with pytest.raises(StreamError, match="has ended"):
        written(place, 1, writers=2)


def test_a_put_whose_reply_is_lost_is_stored_once(place, redis_server):
    with Relay(redis_server) as relay, written((relay.url, place[1]), 2) as out:
        relay.lose_reply = True
        out.put(**numbered(2, 5))
        assert not relay.lose_reply
        out.put(**numbered(5, 6))
    assert epoch_of(reading(place)) == list(range(6))


def test_the_chunk_after_an_interrupted_put_is_not_taken_for_its_retry(place, monkeypatch):
    out = written(place, 2)
    run = out._home.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(out._home, "run", interrupted)
        out.put(**numbered(2, 3))
    out.put(**numbered(3, 4))
    assert epoch_of(reading(place)) == [0, 1, 2, 3]


def test_a_writer_needs_no_torch_and_one_killed_in_a_put_leaves_nothing_of_it(place, redis_server):
    code = (
        "import sys, support.streams as s; out = s.written(sys.argv[1:], 2, width=4096)\n"
        "print('torch' in sys.modules, flush=True); input(); out.put(**s.numbered(100, 200, 4096))"
    )
    with Relay(redis_server) as relay:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": job_environment()}
        with subprocess.Popen([sys.executable, "-c", code, relay.url, place[1]], **pipes) as job:
            try:
                assert job.stdout.readline() == "False\n"
                relay.room = 800_000
                print(file=job.stdin, flush=True)
                assert relay.is_choked.wait(60)
            finally:
                job.kill()
    written(place, 0).put(**numbered(2, 4, 4096))
    assert epoch_of(reading(place)) == [0, 1, 2, 3]


def test_threads_share_a_writer_and_forked_or_pickled_copies_are_writers_of_their_own(place):
    out = written(place, 1, writers=3)

    def put(writer, start, finish=False):
        for number in range(start, start + 20):
            writer.put(**numbered(number, number + 1))
        if finish:
            writer.finish()

    child = multiprocessing.get_context("fork").Process(target=put, args=(out, 1, True))
    child.start()
    copy = pickle.loads(pickle.dumps(out))
    for future in [meanwhile(put, out, 21), meanwhile(put, out, 41), meanwhile(put, copy, 61, True)]:
        future.result()
    child.join()
    out.finish()
    loader = reading(place)
    assert (sorted(epoch_of(loader)), loader.finished) == (list(range(81)), True)
