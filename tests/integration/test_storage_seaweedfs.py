"""Against a real S3 server."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import obstore
import psutil
import pytest
import torch
from support.common import TESTS, augment, eventually, free_port, global_batches, interleave, job_environment, on_ranks
from support.jobs import bucket_nodes
from support.shards import shard_files, write_shards
from support.storage_servers import KEY, SECRET, loopback_only, s3_options, seaweedfs  # noqa: F401

from feedline import Tars
from feedline.errors import ConfigError
from feedline.storage import Storage, StorageError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def options():
    with seaweedfs() as endpoint:
        storage = Storage(s3_options(endpoint))
        for name, data in shard_files((10, 1, 18)).items():
            storage.put(f"s3://job/{name}", data)
        yield s3_options(endpoint)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def batches(pattern, ranks=1, **options):
    dataset = Tars(pattern, augment(), **options)
    return global_batches(on_ranks(dataset, ranks, global_batch_size=8, shuffle="blocks", lanes=2), 2)


@pytest.mark.parametrize("cache_bytes", [0, 1e8])
@pytest.mark.parametrize("pattern", ["s3://job", "s3://job/*.tar", "s3://job/{000..002}.tar"])
def test_a_bucket_gives_the_batches_of_a_disk(options, local, pattern, cache_bytes):
    assert batches(pattern, 2, storage_options=options, cache_bytes=cache_bytes) == batches(local)


def test_presigned_urls_need_no_credentials(options, local):
    store = obstore.store.S3Store("job", client_options={"allow_http": True}, **options)
    urls = obstore.sign(store, "GET", [f"{shard:03}.tar" for shard in range(3)], timedelta(hours=1))
    assert batches(urls) == batches(local)
    with pytest.raises(StorageError, match="403") as error:
        Tars(urls[0].replace("000.tar", "001.tar"))
    assert KEY not in str(error.value)


def test_an_index_with_seek_points_is_published_to_the_bucket_and_read_from_it(options, local, monkeypatch):
    from feedline.cli.index import IndexOptions, run_index

    for name, value in options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    run_index(["s3://job/*.tar"], None, None, IndexOptions("s3://job/index", seek_points=True, again=False))
    assert batches("s3://job/*.tar", index="s3://job/index") == batches(local)


def test_the_manuals_example_runs(options, monkeypatch):
    for name, value in options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    names = {}
    exec((TESTS.parent / "docs/guides/object-storage.md").read_text().split("```")[1].removeprefix("python"), names)
    assert names["images"].shape == (8, 3, 224, 224)


def test_a_listing_of_more_than_one_page_is_whole(options):
    storage, urls = Storage(options), [f"s3://job/many/{number:04} é+%41.tar" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda url: storage.put(url, b""), urls))
    for pattern, expected in ("*.tar", urls), ("**", urls), ("{0003..1008} é+%41.tar", urls[3:-1]):
        assert [each.url for each in storage.expand(f"s3://job/many/{pattern}")] == expected


def test_an_overwritten_object_is_noticed_and_never_served_from_the_cache(options):
    storage, url = Storage(options, 1e8), "s3://job/other/a"
    storage.put(url, b"old bytes")
    (old,) = storage.expand(url)
    assert storage.read(old, 0, 3) == b"old"
    storage.put(url, b"new bytes")
    assert storage.read(storage.expand(url)[0], 0, 3) == b"new"
    with pytest.raises(StorageError, match="has changed"):
        Storage(options).read(old, 0, 3)


def test_wrong_credentials_and_names_are_explained(options):
    with pytest.raises(StorageError, match=r"403.*SignatureDoesNotMatch.*check the credentials") as error:
        Tars("s3://job/*.tar", storage_options=options | {"secret_access_key": SECRET + "-wrong"})
    assert "dummy" not in str(error.value)
    with pytest.raises(StorageError, match="NoSuchBucket"):
        Tars("s3://nothing/*.tar", storage_options=options)
    with pytest.raises(ConfigError, match=r"Nothing was found at s3://job/003\.tar"):
        Tars("s3://job/{000..003}.tar", storage_options=options)


@contextlib.contextmanager
def node(name, port, options, folder):
    """A torchrun agent with one rank and a cache of its own. All of it is killed at the end."""
    timing = "last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=4"
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=5"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"),
        f"--rdzv-conf=is_host={name != 'doomed'},{timing}",
        *(TESTS / "support/jobs/bucket_nodes.py", json.dumps(options), folder, name),
    ]
    own = {"FEEDLINE_CACHE": str(folder / name), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with psutil.Popen(command, env=job_environment() | own, stdin=subprocess.DEVNULL) as agent:
        try:
            yield agent
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [agent, *agent.children(recursive=True)]:
                    process.kill()


def test_a_job_on_two_nodes_loses_one_and_goes_on_with_the_same_global_batches(options, local, tmp_path):
    job, unbroken, port = tmp_path / "job", tmp_path / "unbroken", free_port()
    job.mkdir()
    unbroken.mkdir()
    with node("survivor", port, options, job) as survivor:
        with node("doomed", port, options, job):
            assert eventually((job / "stopped").exists, 140)
        assert survivor.wait(140) == 0
    bucket_nodes.train(bucket_nodes.make_loader(local), unbroken)

    def steps(folder, ranks, numbers):
        return [interleave([torch.load(folder / f"{n}.{ranks}.{rank}") for rank in range(ranks)]) for n in numbers]

    assert steps(job, 2, range(7)) == steps(unbroken, 1, range(7))
    assert steps(job, 1, range(6, 12)) == steps(unbroken, 1, range(6, 12))
    assert not (job / "5.1.0").exists()
    torch.testing.assert_close(torch.load(job / "checkpoint")[0], torch.load(unbroken / "checkpoint")[0])
