"""Reading local files ahead changes how long a batch takes, and nothing else."""

import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from support.common import TESTS, augment, write_folder
from support.forked import Forked

import feedline
from feedline import _native
from feedline.storage import Storage
from feedline.storage.local_prefetch import (
    STAMP,
    STAMP_AND_FILE,
    LocalBytes,
    LocalRead,
    file_version,
    part_of,
    take_local,
    using_local,
)


def finished(pool, requests):
    """Return each read's outcome. Only a pool that has threads to spare starts all of them."""
    reads = _native.Reads(pool, requests)
    outcomes = [reads.take(number, 60) for number in range(len(requests))]
    assert all(reads.take(number, 0) is None for number in range(len(requests)))
    return [None if each is None else bytes(each) for each in outcomes]


def test_the_pool_gives_the_bytes_once_and_leaves_all_else_to_the_reader(tmp_path):
    (path := tmp_path / "fil\udce9").write_bytes(b"0123456789")
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    (file,) = Storage().expand(path)
    part = part_of(file, 2, 5)
    parts = [None, part, (2, 11, *part[2:]), (5, 2, *part[2:]), (*part[:2], 11, part[3]), (*part[:3], part[3] + 1)]
    requests = [LocalRead(file.url, each) for each in parts]
    assert finished(_native.ReadPool(1, 2**20), requests) == [b"0123456789", b"234", None, None, None, None]
    others = [LocalRead(str(tmp_path / name)) for name in ("empty", "pipe", "missing", ".")]
    assert finished(_native.ReadPool(1, 2**20), others) == [None] * 4


def test_a_stamp_that_was_read_ahead_equals_the_files_own_and_goes_with_its_bytes(tmp_path):
    old, new = paths = [str(tmp_path / name) for name in ("old", "new")]
    for path in paths:
        Path(path).write_bytes(b"data")
    versions, reads = list(map(file_version, paths)), [LocalRead(old, STAMP), LocalRead(new, STAMP_AND_FILE)]
    with using_local(LocalBytes(_native.ReadPool(1, 2**20), lambda: reads, threading.Event())):
        assert (take_local(old), bytes(take_local(new)), take_local(new)) == (None, b"data", None)
        assert file_version(old) == versions[0]
        for path in paths:
            Path(path).write_bytes(b"other data")
        assert list(map(file_version, paths)) == versions
    assert not set(map(file_version, paths)) & set(versions)


def test_the_pool_keeps_to_its_budget_and_gets_back_what_is_discarded(tmp_path):
    for size in 1000, 5000:
        (tmp_path / str(size)).write_bytes(bytes(size))
    small, large, pool = LocalRead(str(tmp_path / "1000")), LocalRead(str(tmp_path / "5000")), _native.ReadPool(1, 2000)
    assert finished(_native.ReadPool(1, 2000), [large]) == [None]
    reads = _native.Reads(pool, [small] * 40)
    # The last are taken first, so that the first ones give no room back.
    assert sum(reads.take(number, 60) is not None for number in reversed(range(8, 40))) <= 4
    del reads
    deadline = time.monotonic() + 60
    while finished(pool, [small]) != [bytes(1000)]:
        assert time.monotonic() < deadline


def test_a_forked_child_reads_for_itself(tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    held = [pool := _native.ReadPool(1, 2**20), _native.Reads(pool, [LocalRead(str(tmp_path / "file"))])]
    del pool
    assert Forked(lambda: (held[1].take(0, 60), held.clear())).result() == (None, None)
    assert bytes(held[1].take(0, 60)) == b"data"


def test_a_forked_child_starts_no_reads_in_its_parents_pool(tmp_path):
    """One of the parent's threads may have held the pool's lock."""
    pool, read = _native.ReadPool(1, 2**20), LocalRead(str(tmp_path / "file"))
    assert Forked(lambda: (pool.is_slow, pool.concurrency, finished(pool, [read]))).result() == (False, 0, [None])
    assert pool.is_slow


def test_files_in_memory_are_soon_no_longer_read_ahead(tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    pool, deadline = _native.ReadPool(4, 2**20), time.monotonic() + 60
    assert pool.is_slow
    while pool.is_slow or pool.concurrency > 2:
        finished(pool, [LocalRead(str(tmp_path / "file"))])
        assert time.monotonic() < deadline


@pytest.mark.parametrize("workers", [0, 2])
def test_files_that_are_rewritten_between_epochs_are_read_anew(tmp_path, workers):
    source = feedline.ImageFolder(write_folder(tmp_path, 6), augment())
    with feedline.Loader(source, 2, num_workers=workers) as loader:
        list(loader)
        time.sleep(0.05)  # Threads that started on the next epoch would have read its first files by now.
        for number in range(5):
            shutil.copy(tmp_path / "005" / "image.jpg", tmp_path / f"{number:03}")
        fresh = feedline.Loader(source, 2, num_workers=0)
        fresh.set_epoch(1)
        torch.testing.assert_close(list(loader), list(fresh), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the delay comes from a preloaded library")
def test_on_slow_storage_files_are_read_side_by_side_with_the_same_batches_and_errors(tmp_path):
    library, source = tmp_path / "slow.so", TESTS.parent / "benchmarks" / "slow_storage.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    command = [sys.executable, TESTS / "support" / "jobs" / "slow_storage.py", library, tmp_path / "data"]
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()
    job = subprocess.run(
        command, env=os.environ | {"LD_PRELOAD": preloaded}, capture_output=True, text=True, timeout=300
    )
    assert (job.returncode, job.stdout) == (0, "done\n"), job.stderr
