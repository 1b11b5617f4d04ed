"""The disk cache: shared, within its limit, and never wrong."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.storage_servers import FaultyServer, failing, loopback_only, server  # noqa: F401

from feedline.errors import ConfigError, FeedlineWarning
from feedline.storage import Storage, StorageError, disk_cache
from feedline.storage.disk_cache import PAGE_BYTES

# ruff: noqa: F811

SIZE = 3 * PAGE_BYTES + 1000
A, B = (random.Random(seed).randbytes(SIZE) for seed in range(2))
ONE_OBJECT = SIZE + 40_000


@pytest.fixture
def opened(server):
    server.files = {"bucket/a/0.tar": A, "bucket/b/0.tar": B}

    def open_object(name="a", limit=10 * SIZE):
        storage = Storage(server.options(), limit)
        return storage, storage.expand(f"s3://bucket/{name}/0.tar")[0]

    return open_object


def whole(storage, file):
    return storage.read(file, 0, file.size)


def page_files(cache):
    return sorted(cache.glob("objects-v1/*.page"))


def used(cache):
    """Both as `du` counts and as `ls` does, whichever is more."""
    found = [path.lstat() for path in cache.glob("objects-v1/*")]
    return sum(max(each.st_size, each.st_blocks * 512) for each in found)


def age(cache):
    for path in page_files(cache):
        os.utime(path, (time.time() - 60,) * 2)


def test_any_span_is_right_and_no_byte_is_fetched_twice_by_any_number_of_readers(opened, server):
    readers = [opened() for _ in range(4)]

    def read(seed):
        start, stop = sorted(random.Random(seed).sample(range(SIZE + 1), 2))
        storage, file = readers[seed % 4]
        return storage.read(file, start, stop) == A[start:stop]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, range(60)))
    assert whole(*opened()) == A
    assert server.bytes_sent() == SIZE


def test_other_paths_servers_and_versions_never_share_pages(opened, server):
    assert (whole(*opened("a")), whole(*opened("b"))) == (A, B)
    server.files["bucket/a/0.tar"] = B
    assert whole(*opened("a")) == B
    with FaultyServer({"bucket/a/0.tar": A}) as other:
        other.tag = lambda path: server.tag(path)
        storage = Storage(other.options(), 10 * SIZE)
        assert whole(storage, storage.expand("s3://bucket/a/0.tar")[0]) == A


def test_what_has_no_version_is_not_cached(opened, server, cache):
    storage, server.has_versions = Storage(None, 10 * SIZE), False
    with pytest.warns(FeedlineWarning, match="neither an ETag nor Last-Modified"):
        (file,) = storage.expand(f"{server.url}/bucket/a/0.tar")
    assert (whole(storage, file), page_files(cache)) == (A, [])


DAMAGE = {
    "a flipped bit": lambda data, other: data[:70_000] + bytes([data[70_000] ^ 1]) + data[70_001:],
    "zeros": lambda data, other: bytes(len(data)),
    "cut short": lambda data, other: data[:1000],
    "empty": lambda data, other: b"",
    "too long": lambda data, other: b"x" + data,
    "another page": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_fetched_again_and_mended(opened, server, cache, damage):
    whole(*opened())
    first, second, *_ = page_files(cache)
    first.write_bytes(DAMAGE[damage](first.read_bytes(), second.read_bytes()))
    assert whole(*opened()) == whole(*opened()) == A
    assert server.bytes_sent() == SIZE + PAGE_BYTES


def test_a_failed_read_leaves_nothing_that_is_served(opened, server):
    storage, file = opened()
    server.fault = failing(*["cut"] * 11)
    with pytest.raises(StorageError):
        whole(storage, file)
    assert whole(storage, file) == A


def test_a_full_cache_keeps_what_it_has_and_costs_no_extra_bytes(opened, server, cache):
    limit = SIZE // 2
    for _ in range(2):
        age(cache)
        server.sent.clear()
        storage, file = opened(limit=limit)
        for start in range(0, SIZE, 100_000):
            assert storage.read(file, start, min(start + 100_000, SIZE)) == A[start : start + 100_000]
            assert used(cache) <= limit
        assert server.bytes_sent() <= SIZE
    assert server.bytes_sent() <= SIZE - PAGE_BYTES


def test_only_idle_pages_of_other_data_make_way_and_no_other_file_is_touched(opened, server, cache, tmp_path):
    whole(*opened("a", ONE_OBJECT))
    (tmp_path / "precious").write_bytes(A)
    strangers = [cache / "objects-v1" / name for name in ("notes.page", "0.tar", "0" * 32 + "-0.page")]
    strangers[0].write_bytes(b"mine")
    strangers[1].write_bytes(b"mine")
    strangers[2].symlink_to(tmp_path / "precious")
    age(cache)
    second = opened("b", ONE_OBJECT)
    server.sent.clear()
    assert whole(*second) == whole(*second) == B
    assert server.bytes_sent() == SIZE
    assert [path.read_bytes() for path in strangers] == [b"mine", b"mine", A]
    assert used(cache) <= ONE_OBJECT


def test_two_jobs_that_run_together_do_not_take_each_others_pages(opened, server, cache):
    first = opened("a", ONE_OBJECT)
    whole(*first)
    age(cache)
    second = opened("b", ONE_OBJECT)
    time.sleep(0.02)  # the file system's clock is coarse
    for _ in range(2):
        assert (whole(*first), whole(*second)) == (A, B)
    assert server.bytes_sent("a/0.tar") == SIZE
    assert used(cache) <= ONE_OBJECT


def test_a_lower_limit_applies_at_once_and_the_folder_may_be_deleted_at_any_time(opened, cache):
    whole(*opened())
    age(cache)
    storage, file = opened(limit=SIZE // 2)
    assert 0 < used(cache) <= SIZE // 2
    shutil.rmtree(cache / "objects-v1")
    assert whole(storage, file) == A
    assert 0 < used(cache) <= SIZE // 2


@pytest.mark.parametrize("call", range(1, 8))
def test_a_kill_at_any_write_needs_no_clean_up(opened, server, cache, call):
    storage, file = opened(limit=ONE_OBJECT)

    def victim():
        calls, pwrite = iter(range(1, call)), os.pwrite

        def write_or_die(descriptor, data, place):
            if next(calls, None) is None:
                pwrite(descriptor, data[: len(data) // 2], place)
                os.kill(os.getpid(), signal.SIGKILL)
            return pwrite(descriptor, data, place)

        os.pwrite = write_or_die
        storage._remote.read = lambda source, start, stop, quit: A[start:stop]
        whole(storage, file)

    process = multiprocessing.get_context("fork").Process(target=victim)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert used(cache) <= ONE_OBJECT
    assert whole(*opened(limit=ONE_OBJECT)) == A
    server.sent.clear()
    assert whole(*opened(limit=ONE_OBJECT)) == A
    assert server.sent == []
    assert used(cache) <= ONE_OBJECT


def test_a_reader_that_is_stuck_holds_up_the_others_only_for_a_while(opened, server, monkeypatch):
    monkeypatch.setattr(disk_cache, "_WAIT_SECONDS", 0.02)
    stuck, other, asked = opened(), opened(), threading.Event()
    server.fault = lambda request: None if asked.is_set() else asked.set() or "stall"
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(whole, *stuck)
        asked.wait()
        assert whole(*other) == A
        assert not slow.done()
        server.released.set()
        assert slow.result() == A


@pytest.mark.parametrize("first_to_fail", [1, 5])
def test_a_full_disk_warns_and_reading_goes_on(opened, monkeypatch, first_to_fail):
    storage, file = opened()
    calls, pwrite = iter(range(1, first_to_fail)), os.pwrite

    def write(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", write)
    with pytest.warns(FeedlineWarning, match="No space left") as warnings:
        assert whole(storage, file) == whole(storage, file) == A
    assert len(warnings) == 1


def test_a_cache_that_cannot_work_is_refused(opened, cache):
    for limit in -1, "10GB", True, float("nan"):
        with pytest.raises(ConfigError, match="not a number of bytes"):
            opened(limit=limit)
    with pytest.raises(ConfigError, match="cannot hold one page of the data; use at least 536704"):
        opened(limit=100)
    (cache / "objects-v1").write_text("in the way")
    with pytest.raises(ConfigError, match="set FEEDLINE_CACHE"):
        opened()
