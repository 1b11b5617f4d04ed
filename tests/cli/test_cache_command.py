"""`feedline cache`."""

import fcntl
import os
import shutil
import threading

import pytest
from support.common import augment, picture, rows
from support.shards import shard_files
from support.storage_servers import FaultyServer

import feedline
from feedline.image.extension import native_missing
from feedline.storage.prefetch import PrefetchedBytes, using_prefetched

pytest_plugins = ["support.commands"]

KEY, SHORT = "a" * 32, "b" * 16


@pytest.fixture
def remote():
    with FaultyServer(shard_files((4, 4), size=(160, 160))) as server:
        yield feedline.Tars(server.url + "/{000..001}.tar", augment(), cache_bytes=10**7)


def epoch(dataset):
    with feedline.Loader(dataset, 4, num_workers=1) as loader:
        return [rows(batch) for batch in loader]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def plant(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("12345")
    return [root / name for name in names]


def test_all_that_real_jobs_wrote_is_counted_and_cleared(run, cache, tmp_path, remote):
    (tmp_path / "data" / "a").mkdir(parents=True)
    picture(0, 200, 200).save(tmp_path / "data" / "a" / "0.jpg")
    for folder in tmp_path / "data" / "a", tmp_path / "data":
        os.utime(folder, (10**9, 10**9))
    epoch(feedline.ImageFolder(tmp_path / "data", augment()))
    epoch(remote)
    written = [name for name in files_in(cache) if name != "objects-v1/ledger"]
    kinds = run("cache", "--json").json["kinds"]
    assert sum(kind["files"] for kind in kinds.values()) == len(written)
    assert sum(kind["bytes"] for kind in kinds.values()) == sum((cache / name).stat().st_size for name in written)
    assert kinds["shards"]["files"]
    assert kinds["remote"]["files"]
    assert bool(kinds["seek"]["files"]) == (native_missing() is None)
    assert run("cache", "--clear").status == 0
    assert files_in(cache) == ["objects-v1/ledger"]


def test_a_running_job_gives_the_same_batches_and_caches_again(run, cache, remote):
    expected, got = epoch(remote), []
    with feedline.Loader(remote, 4, num_workers=1) as loader:
        for batch in loader:
            assert run("cache", "--clear").status == 0
            got.append(rows(batch))
    assert got == expected
    remote._samples.index._pages.clear()  # This happens when they outgrow their memory.
    assert epoch(remote) == expected
    assert list(cache.glob("objects-v1/*.page"))


def test_a_cleared_index_is_restored_without_waiting_for_read_ahead_which_needs_it(run, remote):
    index = remote._samples.index
    expected = index.page(0, 0)
    assert run("cache", "--clear").status == 0
    index._pages.clear()
    with using_prefetched(PrefetchedBytes(lambda condition: pytest.fail("it waits for the plan"), threading.Event())):
        assert index.page(0, 0) == expected


def test_nothing_that_feedline_did_not_write_is_deleted(run, cache, tmp_path):
    (outside,) = plant(tmp_path, f"outside/{SHORT}-{SHORT}.pack")
    plant(cache, "thesis.tex", f"{KEY}.listing", "seek-v1/a.pack", f"seek-v1/{KEY}/notes", "tars-v1/tars.manifest")
    plant(cache, f"objects-v1/mine/{KEY}-0.page", f"listings-v1/{KEY}.listing.bak", f"listings-v1/{KEY}/{KEY}.listing")
    plant(cache, f"seek-v1/{SHORT}-{SHORT}.pack", f"seek-v1/mine/{SHORT}-{SHORT}.pack")
    (cache / "seek-v1" / ("c" * 32)).symlink_to(outside.parent)
    (cache / "listings-v1" / f"{KEY}.listing").symlink_to(outside)
    before = files_in(cache)
    assert "Deleted 0 bytes." in run("cache", "--clear").out
    assert files_in(cache) == before
    assert outside.exists()


def test_files_being_written_or_locked_stay_and_abandoned_ones_go(run, cache):
    names = f"listings-v1/{KEY}.{SHORT}.tmp", f"objects-v1/{KEY}-0.page", f"tars-v1/{KEY}.lock", f"tars-v1/{KEY}.pages"
    _, page, lock, _ = plant(cache, *names)
    os.utime(*plant(cache, f"seek-v1/{KEY}/{SHORT}-{SHORT}.pack.tmp"), (0, 0))
    with open(page) as claimed, open(lock) as held:
        fcntl.flock(claimed, fcntl.LOCK_EX)
        fcntl.flock(held, fcntl.LOCK_EX)
        result = run("cache", "--clear")
    assert (result.status, files_in(cache)) == (0, list(names))
    assert "Deleted 5 bytes. 4 files (20 bytes) in use" in result.out


def test_only_the_named_kinds_are_cleared(run, cache):
    plant(cache, f"listings-v1/{KEY}.listing", f"objects-v1/{KEY}-0.page")
    assert list(run("cache", "remote", "--clear", "--json").json["kinds"]) == ["remote"]
    assert run("cache", "listings", "everything", "--clear").status == 2
    assert files_in(cache) == [f"listings-v1/{KEY}.listing"]


def test_a_missing_cache_is_empty_and_is_not_made(run, cache):
    shutil.rmtree(cache)
    assert run("cache").out.endswith("0 bytes in all.\n")
    assert (run("cache", "--clear").status, cache.exists()) == (0, False)


def test_a_file_that_cannot_be_deleted_is_reported(run, cache, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    plant(cache, f"listings-v1/{KEY}.listing")
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", refuse)  # No file mode would stop root.
        result = run("cache", "--clear")
    assert result.status == 1
    assert f"{KEY}.listing: Permission denied" in result.err
