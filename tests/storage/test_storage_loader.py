"""A loader on remote shards gives the batches of local ones, in few requests and few bytes."""

import itertools
import json
import multiprocessing
import os
import random
import threading

import numpy as np
import pytest
import torch
from support.common import augment, eventually, global_batches, on_ranks, rows, running
from support.shards import shard_files, tar_bytes, write_shards
from support.storage_servers import KEY, QUICK_RETRIES, SECRET, failing, loopback_only, server  # noqa: F401
from torchvision import transforms as T

from feedline import Loader, Mix, Tars
from feedline.errors import ConfigError, WorkerError
from feedline.runtime import read_ahead
from feedline.sources.tars.dataset import TarReader
from feedline.sources.tars.published import publish
from feedline.storage import Storage, StorageError, obstore_client
from feedline.util import threads

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore:Part of each sample runs as Python code")

COUNTS = (100, 1, 7, 148)
PATTERN = "s3://bucket/*.tar"
BLOCKS = {"shuffle": "blocks", "lanes": 8}


def noisy(image):
    return image + torch.rand(())


ENGINES = {
    "inline": (augment(8), {"num_workers": 0}),
    "threads": (augment(8), {"num_workers": 2}),
    "processes": (T.Compose([*augment(8).transforms, noisy]), {"num_workers": 2, "multiprocessing_context": "fork"}),
}
engines = pytest.mark.parametrize(("transform", "engine"), ENGINES.values(), ids=ENGINES)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), COUNTS, (24, 24))


@pytest.fixture(scope="module")
def files():
    return {f"bucket/{name}": data for name, data in shard_files(COUNTS, (24, 24)).items()}


@pytest.fixture
def remote(server, files):
    """Opens the shards in the bucket. The server then forgets the requests that this took."""
    server.files = dict(files)

    def open_shards(transform=ENGINES["threads"][0], **options):
        dataset = Tars(PATTERN, transform, storage_options=server.options(), **options)
        server.seen.clear()
        server.sent.clear()
        return dataset

    return open_shards


def size(files):
    return sum(map(len, files.values()))


def epochs(dataset, count=1, **options):
    with Loader(dataset, 32, **options) as loader:
        return global_batches([loader], count)


@engines
@pytest.mark.parametrize("shuffle", ["blocks", True, False])
def test_batches_equal_the_local_ones_and_no_byte_is_fetched_twice(remote, local, server, transform, engine, shuffle):
    options = {"shuffle": shuffle, "lanes": 8, **engine}
    assert epochs(remote(transform), 2, **options) == epochs(Tars(local, transform), 2, **options)
    assert server.bytes_sent() <= 2 * size(server.files)
    assert len(server.seen) <= 2 * 10


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_ranks_together_fetch_the_data_once_in_long_reads(remote, local, server, ranks):
    options = {"global_batch_size": 32, "num_workers": 1, **BLOCKS}
    expected = global_batches(on_ranks(Tars(local, augment(8)), 1, **options))
    assert global_batches(on_ranks(remote(), ranks, **options)) == expected
    assert server.bytes_sent() <= size(server.files)
    assert len(server.seen) <= sum(COUNTS) // 8


@pytest.fixture
def long_data(server):
    """4,096 samples of 2 kB whose label is their index. With 16 lanes, an epoch is many rounds of small blocks."""
    members = [pair for n in range(4096) for pair in ((f"{n}.txt", "x"), (f"{n}.cls", n))]
    server.files["bucket/long.tar"] = tar_bytes(members)
    dataset = Tars("s3://bucket/long.tar", fields=("cls", "txt"), storage_options=server.options())
    dataset._sample_bytes = lambda: 1 << 17
    server.seen.clear()
    server.sent.clear()
    return dataset


def test_a_block_is_one_read_even_after_a_resume_and_within_a_small_budget(long_data, server, monkeypatch):
    monkeypatch.setattr(read_ahead, "_LARGEST_BUDGET", 300_000)
    with Loader(long_data, 48, "blocks", lanes=16, num_workers=0) as loader:
        batches = iter(loader)
        seen = next(batches)[0].tolist()
        assert server.bytes_sent() < size(server.files) / 2
        seen += [label for batch in itertools.islice(batches, 29) for label in batch[0].tolist()]
        state = loader.state_dict()
    server.seen.clear()
    with Loader(long_data, 64, "blocks", lanes=16, num_workers=0) as loader:
        loader.load_state_dict(state)
        seen += [label for batch in loader for label in batch[0].tolist()]
    assert sorted(seen) == list(range(4096))
    # What is left of the round that was cut is scattered; the two rounds after it are 128 blocks.
    # The read of a block's neighbour may take a few of its 16 samples along.
    lengths = [request.span[1] - request.span[0] for request in server.seen]
    assert sum(length for length in lengths if length >= 12 * 2048) >= 128 * 16 * 2048
    assert len(server.seen) < 128 + 1024 // 3


def test_reads_run_ahead_of_the_loop_and_side_by_side(long_data, server):
    together, arrivals = threading.Barrier(16, timeout=60), itertools.count()

    def hold_the_first(request):
        if next(arrivals) < together.parties:
            together.wait()

    server.fault = hold_the_first
    with Loader(long_data, 4, "blocks", lanes=16, num_workers=0) as loader:
        batches = iter(loader)
        next(batches)
        assert eventually(lambda: server.bytes_sent() >= 4096 * 2048)
    assert not together.broken


def test_a_long_epoch_starts_the_next_one_early_and_a_short_one_does_not(remote, server, monkeypatch):
    for budget, laps in (1 << 30, 1), (size(server.files) // 12, 1.05):
        monkeypatch.setattr(read_ahead, "_LARGEST_BUDGET", budget)
        with Loader(remote(), 8, True, num_workers=1) as loader:
            monkeypatch.setattr(read_ahead, "_SLICE_SAMPLES", 8)
            assert len(list(loader)) == 32
            if laps == 1:
                assert server.bytes_sent() <= size(server.files)
            else:
                assert eventually(lambda: server.bytes_sent() > size(server.files))


@engines
def test_a_peek_a_skip_and_another_epoch_give_the_local_batches(remote, local, transform, engine):
    def play(dataset):
        with Loader(dataset, 32, **BLOCKS, **engine) as loader:
            seen = [rows(next(iter(loader)))]
            loader.set_epoch(3)
            loader.skip(5)
            return seen + global_batches([loader], 2)

    before = running()
    assert play(remote(transform)) == play(Tars(local, transform))
    assert eventually(lambda: running() <= before)


def test_a_state_moves_from_a_bucket_to_a_disk_and_holds_no_credential(remote, local):
    dataset = remote()
    with Loader(dataset, 32, **BLOCKS) as loader, Loader(Tars(local, augment(8)), 32, **BLOCKS) as other:
        batches = iter(loader)
        next(batches)
        other.load_state_dict(loader.state_dict())
        text = json.dumps(loader.state_dict()) + loader.explain() + repr(dataset) + repr(loader.stats())
        assert [rows(batch) for batch in other] == [rows(batch) for batch in batches]
    assert KEY not in text
    assert SECRET not in text


def test_no_credential_is_written_to_the_cache_or_to_a_published_index(server, files, cache, tmp_path):
    server.files = dict(files)
    pattern = server.url.replace("//", f"//{KEY}:{SECRET}@") + f"/bucket/00{{0..3}}.tar?token={SECRET}"
    epochs(Tars(pattern, augment(8), cache_bytes=1e8))
    publish(Storage(), Storage().expand(pattern), str(tmp_path), None, iter, False)
    written = [path for folder in (cache, tmp_path) for path in folder.rglob("*") if path.is_file()]
    assert len(written) > 10
    assert not [path for path in written if b"dummy" in path.read_bytes() + bytes(path)]


@engines
@pytest.mark.parametrize("fault", [403, 503, "no ranges", "changed"])
def test_an_outage_is_raised_and_never_replaced_and_the_epoch_can_go_on(
    remote, local, server, transform, engine, fault
):
    with Loader(remote(transform), 32, **BLOCKS, on_error="replace", **engine) as loader:
        files = dict(server.files)
        if fault == "changed":
            server.files["bucket/003.tar"] = files["bucket/003.tar"][:-1] + b"x"
        server.fault = lambda request: fault
        with pytest.raises(StorageError, match=r"s3://bucket/00\d\.tar") as error:
            list(loader)
        assert "dummy" not in str(error.value)
        server.files, server.fault = files, lambda request: None
        assert global_batches([loader]) == epochs(Tars(local, transform), **BLOCKS, **engine)


@pytest.mark.parametrize("name", ["threads", "processes"])
def test_a_stall_meets_the_timeout_which_names_the_shard_and_closing_does_not_wait(remote, server, name, monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE_SECONDS", 0.05)
    (transform, engine), before = ENGINES[name], running()
    with Loader(remote(transform), 32, **BLOCKS, timeout=1, **engine) as loader:
        server.fault = lambda request: "stall"
        with pytest.raises(WorkerError, match=r"Timed out.*s3://bucket/00\d\.tar"):
            list(loader)
    server.released.set()
    assert eventually(lambda: running() <= before)


def test_if_planning_fails_the_batches_are_read_directly(remote, local, monkeypatch):
    monkeypatch.setattr(TarReader, "_ranges", lambda *_: 1 / 0)
    assert epochs(remote(), **BLOCKS) == epochs(Tars(local, augment(8)), **BLOCKS)
    errors = []
    monkeypatch.setattr(threading, "excepthook", errors.append)
    monkeypatch.setattr(read_ahead, "merge", lambda *_: 1 / 0)
    assert epochs(remote(), **BLOCKS) == epochs(Tars(local, augment(8)), **BLOCKS)
    assert [error.exc_type for error in errors] == [ZeroDivisionError]


def test_a_surprise_in_a_fetch_reaches_the_loop(remote, monkeypatch):
    dataset = remote()
    monkeypatch.setattr(Storage, "fetch", lambda *_: 1 / 0)
    with pytest.raises(StorageError, match=r"Cannot read s3://bucket/.*ZeroDivisionError"):
        epochs(dataset)


def test_a_published_index_spares_the_scan(server, files, local):
    server.files, options = dict(files), server.options()
    publish(Storage(options), Storage(options).expand(PATTERN), "s3://bucket/index", None, iter, False)
    server.sent.clear()
    dataset = Tars(PATTERN, augment(8), index="s3://bucket/index", storage_options=options)
    assert server.bytes_sent(".tar") == 0
    assert epochs(dataset, **BLOCKS) == epochs(Tars(local, augment(8)), **BLOCKS)
    assert server.bytes_sent(".tar") <= size(files)


@pytest.mark.parametrize("shards", [3, 0.5])
def test_a_small_cache_beside_local_data_holds_its_limit_and_still_saves_bytes(server, cache, tmp_path, shards):
    noise = random.Random(0).randbytes
    for shard in range(6):
        numbers = range(32 * shard, 32 * shard + 32)
        data = tar_bytes([pair for n in numbers for pair in ((f"{n}.cls", n), (f"{n}.bin", noise(40_000)))])
        server.files[f"bucket/{shard}.tar"] = data
    (cache / "0.tar").write_bytes(own := server.files.pop("bucket/0.tar"))
    limit, total = shards * len(own), size(server.files)
    options = {"fields": ("cls", "bin"), "cache_bytes": limit}
    parts = [Tars(cache / "0.tar", **options), Tars(PATTERN, storage_options=server.options(), **options)]
    with Loader(Mix(parts), 16, "blocks", lanes=2, num_workers=0, collate_fn=list) as loader:
        for _ in range(2):
            server.sent.clear()
            seen = []
            for batch in loader:
                seen += [label for label, _ in batch]
                assert sum(path.stat().st_size for path in cache.glob("objects-v1/*")) <= limit
            assert sorted(seen) == list(range(192))
            assert server.bytes_sent() <= total - limit / 2
    assert (cache / "0.tar").read_bytes() == own


def test_four_ranks_on_a_cold_cache_and_a_flaky_server_give_the_local_batches(server, files, tmp_path):
    for folder, name in ("a", "000.tar"), ("b", "003.tar"):
        server.files[f"bucket/{folder}/0.tar"] = files[f"bucket/{name}"]
        (tmp_path / f"{folder}.tar").write_bytes(files[f"bucket/{name}"])
    faults = itertools.cycle([503, "cut", None, "drop", 429, None])
    server.fault = lambda request: next(faults) if request.method == "GET" else None
    options = {"global_batch_size": 32, "num_workers": 1, **BLOCKS}

    def play(rank):
        retries = {"max_retries": 100, **QUICK_RETRIES}
        settings = {"cache_bytes": 1e8, "storage_options": server.options(retry_config=retries)}
        dataset = Tars("s3://bucket/{a,b}/0.tar", augment(8), **settings)
        torch.save(list(on_ranks(dataset, 4, **options)[rank]), tmp_path / f"{rank}.pt")

    ranks = [multiprocessing.get_context("fork").Process(target=play, args=(rank,)) for rank in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    seen = global_batches([torch.load(tmp_path / f"{rank}.pt") for rank in range(4)])
    assert seen == global_batches(on_ranks(Tars(tmp_path / "*.tar", augment(8)), 1, **options))


def test_a_stock_dataloader_reads_in_a_forked_worker(remote, local):
    seen, expected = (
        rows(next(iter(torch.utils.data.DataLoader(dataset, 8, num_workers=1, multiprocessing_context="fork"))))
        for dataset in (remote(T.ToTensor()), Tars(local, T.ToTensor()))
    )
    assert seen == expected


def test_the_relay_is_started_again_if_it_is_killed_and_explains_what_it_cannot_carry(remote, server, monkeypatch):
    dataset = remote(np.asarray)
    monkeypatch.setattr(obstore_client, "_relay", helper := obstore_client._Relay())
    try:
        server.fault = failing(503)
        assert dataset[5][1] == 5
        helper.process.kill()
        assert dataset[6][1] == 6
        with pytest.raises(ConfigError, match="cannot be pickled"):
            Storage(server.options(credential_provider=lambda: None)).get("s3://bucket/000.tar")
    finally:
        helper.control.close()
    assert helper.process.wait() == os.EX_OK
