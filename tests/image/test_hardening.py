"""Accidents to the cache, the data and the process end in right batches or a clear error."""

import itertools
import os
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.common import augment, rows, write_folder
from support.forked import Forked
from support.shards import jpeg, write_shards
from torch.utils.data import default_collate

import feedline
from feedline import Loader
from feedline.image import seek_cache
from feedline.runtime.local_read_ahead import LocalReadAhead
from feedline.util.threads import cached_property

COUNT, SIZE = 12, (200, 160)  # The images are large enough to get a seek index.


def epoch(make_source, **options):
    with Loader(make_source(), 4, **{"num_workers": 2, **options}) as loader:
        return [rows(batch) for batch in loader]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_folder(root / "folder", COUNT, SIZE)
    write_shards(root / "shards", (5, 7), SIZE)
    for path in root.rglob("*"):
        os.utime(path, (time.time() - 3600,) * 2)  # A file that has just changed is not cached.
    return root


@pytest.fixture(scope="module")
def right(data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        return epoch(partial(feedline.ImageFolder, data / "folder", augment()))


@pytest.fixture(params=["folder", "shards"])
def source(request, data):
    if request.param == "folder":
        return partial(feedline.ImageFolder, data / "folder", augment())
    return partial(feedline.Tars, data / "shards" / "*.tar", augment())


def stored(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size]


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("room", [0, 100])
def test_a_disk_that_takes_no_more_leaves_nothing_half_written(source, right, cache, room):
    """Shards cannot be read without their index; everything else only costs speed."""

    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            return epoch(source), epoch(source)
        except feedline.FeedlineError as error:
            return str(error)

    outcome = Forked(job).result()
    assert outcome == (right, right) or (source.func is feedline.Tars and str(cache) in outcome)
    assert stored(cache) == []
    assert epoch(source) == right
    assert stored(cache)


@pytest.mark.slow
def test_a_job_killed_at_any_point_of_writing_the_cache_spoils_no_other(source, right, tmp_path, monkeypatch):
    def job(cache, fatal):
        changes = itertools.count()

        def watch(event, arguments):
            is_change = event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & os.O_CREAT)
            if is_change and str(arguments[0]).startswith(cache) and next(changes) == fatal:
                if event == "os.rename":
                    os.truncate(arguments[0], os.path.getsize(arguments[0]) // 2)
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        return epoch(source)

    for fatal in itertools.count():
        monkeypatch.setenv("FEEDLINE_CACHE", cache := str(tmp_path / str(fatal)))
        if (outcome := Forked(job, cache, fatal).result()) != -signal.SIGKILL:
            break
        assert epoch(source) == epoch(source) == right
    assert outcome == right
    assert fatal >= 4  # At least two files are each created and renamed.


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_cache_torn_by_a_power_cut_costs_only_speed(source, right, cache, damage):
    assert Forked(epoch, source).result() == right
    assert len(stored(cache)) >= 2
    for path in stored(cache):
        path.write_bytes(damage(path.read_bytes()))
    assert epoch(source) == right


def test_jobs_that_start_together_share_one_cache(source, right):
    jobs = [Forked(lambda: [epoch(source), epoch(source)]) for _ in range(3)]
    assert [job.result() for job in jobs] == [[right, right]] * 3
    dataset = source()
    assert epoch(lambda: dataset) == right
    store = dataset._reader(None).store
    assert store.hits >= COUNT
    assert store.misses == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_files_that_change_during_an_epoch_are_read_as_they_are_now(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(LocalReadAhead, "bytes_for", lambda *arguments: None)  # Slow storage is read further ahead.
    make = partial(feedline.ImageFolder, write_folder(tmp_path, COUNT, SIZE), augment())
    loader = Loader(make(), 1, num_workers=workers, prefetch_factor=1 if workers else None)
    before = [rows(batch) for batch in loader]
    loader.set_epoch(0)
    batches = iter(loader)
    assert rows(next(batches)) == before[0]
    (tmp_path / "010/image.jpg").write_bytes(jpeg(99, SIZE))
    after = [[row] for batch in epoch(make) for row in batch]
    (tmp_path / "011/image.jpg").unlink()
    assert [rows(next(batches)) for _ in range(10)] == after[1:11] != before[1:11]
    with pytest.raises(feedline.SampleError, match=r"011/image\.jpg.*No such file"):
        next(batches)


@pytest.mark.parametrize("change", ["rewritten", "cut short", "deleted"])
@pytest.mark.parametrize("reads_ahead", [False, True])
def test_a_shard_that_changes_during_an_epoch_gives_no_wrong_batch(tmp_path, monkeypatch, right, change, reads_ahead):
    if not reads_ahead:
        monkeypatch.setattr(LocalReadAhead, "bytes_for", lambda *arguments: None)
    loader = Loader(feedline.Tars(write_shards(tmp_path, (8, 4), SIZE), augment()), 4, num_workers=0)
    batches = iter(loader)
    assert rows(next(batches)) == right[0]
    shard = tmp_path / "001.tar"
    if change == "deleted":
        shard.unlink()
    else:
        shard.write_bytes((tmp_path / "000.tar").read_bytes() if change == "rewritten" else shard.read_bytes()[:9999])
    assert rows(next(batches)) == right[1]
    with pytest.raises(feedline.FeedlineError, match=r"001\.tar"):  # noqa: PT012
        last = next(batches)
        # The batch may have been read before the change. It is then the right one, and the next epoch fails.
        assert reads_ahead
        assert rows(last) == right[2]
        list(loader)


def test_a_fork_in_the_middle_of_an_epoch_disturbs_neither_side(source, right):
    def start_again():
        loader.set_epoch(0)
        return [rows(batch) for batch in loader]

    def go_on():
        return [rows(batch) for batch in batches]

    with Loader(source(), 4, num_workers=2, prefetch_factor=1) as loader:
        batches = iter(loader)
        held = next(batches)
        children = [Forked(each) for each in (start_again, partial(epoch, source), go_on, loader.close)]
        again, anew, rest, closed = (child.result() for child in children)
        assert (again, anew, rest, closed) == (right, right, right[1:], None)
        assert [rows(batch) for batch in [held, *batches]] == right


@pytest.mark.filterwarnings("ignore:Batches are made by Python code")
@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)], ids=["threads", "processes"])
def test_a_forked_child_goes_on_past_the_batches_that_were_ready(source, collate_fn):
    def rest():
        return [rows(batch) for batch in batches]

    with Loader(source(), 1, num_workers=1, prefetch_factor=1, collate_fn=collate_fn) as loader:
        batches = iter(loader)
        next(batches)
        in_the_child = Forked(rest).result()
        assert in_the_child == rest()
        assert len(in_the_child) == COUNT - 1


def test_the_loaders_threads_share_an_index_while_it_is_recorded_and_published(source, right, monkeypatch):
    """`make races` runs this under ThreadSanitizer."""
    monkeypatch.setattr(seek_cache, "_PUBLISH_AT_BYTES", 1)
    monkeypatch.setattr(seek_cache, "_SECONDS_BETWEEN_REFRESHES", 0)
    with ThreadPoolExecutor(3) as loaders:
        assert list(loaders.map(partial(epoch, num_workers=4), [source] * 9)) == [right] * 9


def test_a_fork_while_a_thread_computes_a_cached_property_does_not_hang():
    class Lazy:
        @cached_property
        def value(self):
            return self.compute()

    def hold():
        inside.set()
        leave.wait()

    inside, leave, busy, other = threading.Event(), threading.Event(), Lazy(), Lazy()
    busy.compute, other.compute = hold, lambda: 7
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: busy.value)
        inside.wait()
        child = Forked(lambda: other.value)
        leave.set()
    assert child.result() == 7
