"""The listing is scanned once and kept, never stale, and nothing that befalls the cache costs more than time."""

import errno
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torchvision
from support.folders import touch

from feedline import ImageFolder
from feedline.sources.folder import listing_cache, scan
from feedline.sources.folder.scan import read_directory, status_of
from feedline.util import files

FORK = multiprocessing.get_context("fork")
FOLDERS = ["", "a", "a/x", "a/x/y", "b"]


@pytest.fixture
def root(tmp_path):
    return touch(tmp_path / "data", "a/1.jpg", "a/x/y/2.jpg", "b/3.jpg", "b/4.jpg")


@pytest.fixture
def listed(root, tmp_path, monkeypatch):
    """Return a function that gives the folders that any process has listed since its last call."""
    log, read = tmp_path / "log", scan.read_directory

    def logged(path, stamp):
        with log.open("a") as file:
            file.write(path.removeprefix(str(root)).lstrip("/") + "\n")
        return read(path, stamp)

    def since():
        paths = log.read_text().splitlines()
        log.write_text("")
        return sorted(paths)

    log.touch()
    monkeypatch.setattr(scan, "read_directory", logged)
    return since


def check(root):
    source = ImageFolder(root)
    assert source.samples == torchvision.datasets.ImageFolder(root).samples
    return source._notes[0]


def started(function):
    process = FORK.Process(target=function, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    process.kill()
    return process.exitcode


def with_times(monkeypatch, rounded):
    """Imitate a file system whose time stamps are coarser."""

    def coarse_status_of(path):
        real = status_of(path)
        same = {name: getattr(real, name) for name in ("st_dev", "st_ino", "st_size", "st_nlink")}
        return SimpleNamespace(**same, st_mtime_ns=rounded(real.st_mtime_ns), st_ctime_ns=rounded(real.st_ctime_ns))

    monkeypatch.setattr(scan, "status_of", coarse_status_of)


def test_a_warm_start_lists_nothing_however_the_root_is_spelled(root, listed, tmp_path):
    check(root)
    assert listed() == FOLDERS
    (tmp_path / "link").symlink_to(root)
    for spelling in root, f"{root}/", os.path.relpath(root), tmp_path / "link":
        assert "0 of 5 folders listed anew; kept in" in check(spelling)
    assert listed() == []


def add_and_set_the_time_back(root):
    before = (root / "b").stat()
    touch(root, "b/5.jpg")
    os.utime(root / "b", ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_classes(root):
    for old, new in "ac", "ba", "cb":
        (root / old).rename(root / new)


CHANGES = {
    "added": (lambda root: touch(root, "b/0.jpg"), ["b"]),
    "removed": (lambda root: (root / "b/3.jpg").unlink(), ["b"]),
    "renamed": (lambda root: (root / "b/3.jpg").rename(root / "b/5.jpg"), ["b"]),
    "moved": (lambda root: (root / "b/3.jpg").rename(root / "a/x/3.jpg"), ["a/x", "b"]),
    "added deep down": (lambda root: touch(root, "a/x/y/0.jpg"), ["a/x/y"]),
    "a folder removed": (lambda root: shutil.rmtree(root / "a/x/y"), ["a/x"]),
    "a class added": (lambda root: touch(root, "0/0.jpg"), ["", "0"]),
    "classes swapped": (swap_classes, ["", "a", "b", "b/x", "b/x/y"]),
    "as by rsync": (add_and_set_the_time_back, ["b"]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed_and_only_its_folders_are_listed(root, listed, name):
    change, folders = CHANGES[name]
    check(root)
    listed()
    change(root)
    check(root)
    assert listed() == folders
    check(root)
    assert listed() == []


@pytest.mark.parametrize("tick", [1, 16_000_001, 10**9, 2 * 10**9, 10**30], ids=["1ns", "16ms", "1s", "2s", "no times"])
def test_a_change_right_after_the_listing_is_noticed_however_coarse_the_times(root, monkeypatch, tick):
    with_times(monkeypatch, lambda time: time // tick * tick)
    for number in range(4, 9):
        check(root)
        (root / f"b/{number}.jpg").rename(root / f"b/{number + 1}.jpg")


def test_a_change_while_the_scan_goes_on_is_noticed_by_the_next(root, monkeypatch):
    def read_and_change(path, stamp):
        found = read_directory(path, stamp)
        touch(path, "late.jpg")
        return found

    with monkeypatch.context() as patch:
        patch.setattr(scan, "read_directory", read_and_change)
        assert len(ImageFolder(root)) == 4
    check(root)


def test_times_in_whole_seconds_are_trusted_once_they_are_old(root, listed, monkeypatch):
    with_times(monkeypatch, lambda time: (time // 10**9 - 3600) * 10**9)
    check(root)
    check(root)
    assert listed() == FOLDERS


def test_a_mounted_bucket_is_listed_every_time(root, listed, tmp_path, monkeypatch):
    device = root.stat().st_dev
    (tmp_path / "mounts").write_text(f"9 1 {os.major(device)}:{os.minor(device)} / /data ro - fuse.gcsfuse bucket ro\n")
    monkeypatch.setattr(scan, "_MOUNTS", tmp_path / "mounts")
    assert "not kept" in check(root)
    check(root)
    assert listed() == sorted(FOLDERS * 2)


def test_a_link_whose_target_comes_changes_and_goes_is_followed(root, tmp_path):
    (root / "b/more").symlink_to(tmp_path / "target")
    sizes = [len(ImageFolder(root))]
    for change in (
        lambda: touch(tmp_path, "target/5.jpg"),
        lambda: touch(tmp_path, "target/6.jpg"),
        lambda: shutil.rmtree(tmp_path / "target"),
    ):
        change()
        sizes.append(len(ImageFolder(root)))
    assert sizes == [4, 5, 6, 4]


def test_four_ranks_scan_once(root, listed):
    together = FORK.Barrier(4)
    ranks = [started(lambda: (together.wait(), check(root))) for _ in range(4)]
    assert [exit_code(rank) for rank in ranks] == [0] * 4
    assert listed() == FOLDERS


@pytest.mark.parametrize("call", ["read_directory", "status_of"])
def test_a_slow_file_system_is_asked_about_many_folders_at_once(tmp_path, monkeypatch, call):
    root = touch(tmp_path, *(f"{number}/a.jpg" for number in range(100)))
    real, waiting, counts = getattr(scan, call), set(), []

    def slow(path, *stamp):
        waiting.add(path)
        time.sleep(0.02)
        counts.append(len(waiting))
        waiting.remove(path)
        return real(path, *stamp)

    monkeypatch.setattr(scan, call, slow)
    check(root)
    assert max(counts) >= 4
    assert not [
        thread for thread in threading.enumerate() if thread.name.startswith(("feedline-scan", "feedline-lock"))
    ]


def test_any_damage_to_the_kept_listing_is_noticed_and_mended(root, cache, monkeypatch):
    check(root)
    monkeypatch.setattr(scan, "_TICK_SECONDS", 0)
    (file,) = cache.glob("*/*")
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 3)]
    for damaged in *flipped, *(whole[:at] for at in range(0, len(whole), 29)), whole + b"x", bytes(len(whole)):
        file.write_bytes(damaged)
        assert "5 of 5" in check(root)
        assert file.read_bytes() == whole


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("FEEDLINE_CACHE", "{tmp}/file/cache"),
        ("FEEDLINE_CACHE", "{tmp}/data/b/.cache"),
        ("FEEDLINE_CACHE_BYTES", "0"),
        ("FEEDLINE_CACHE_BYTES", "1000"),
        ("FEEDLINE_CACHE_BYTES", "lots"),
    ],
)
def test_a_cache_that_cannot_be_used_is_explained_and_nothing_is_written(
    root, cache, tmp_path, monkeypatch, variable, value
):
    before = sorted(touch(tmp_path, "file").rglob("*"))
    monkeypatch.setenv(variable, value.format(tmp=tmp_path))
    assert "not kept: " in check(root)
    assert (sorted(tmp_path.rglob("*")), list(cache.glob("*/*"))) == (before, [])


def test_a_full_disk_leaves_no_part_of_a_listing(root, cache):
    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert "not kept" in check(root)

    assert exit_code(started(with_little_room)) == 0
    assert list(cache.glob("*/*")) == []


def test_a_file_system_without_locks_still_keeps_the_listing(root, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(files.fcntl, "flock", flock)
    check(root)
    assert "0 of 5" in check(root)


@pytest.mark.parametrize("moment", [(scan, "read_directory"), (os, "replace")], ids=["scanning", "writing"])
def test_a_killed_builder_is_replaced_and_its_remains_are_cleared(root, cache, monkeypatch, moment):
    def be_killed():
        monkeypatch.setattr(*moment, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        ImageFolder(root)

    assert exit_code(started(be_killed)) == -signal.SIGKILL
    assert list(cache.glob("*/*"))
    for file in cache.glob("*/*"):
        os.utime(file, (0, 0))
    monkeypatch.setattr(files, "_SILENCE_SECONDS", float("inf"))
    check(root)
    assert [file.suffix for file in cache.glob("*/*")] == [".listing"]


def test_a_builder_that_stands_still_is_not_waited_for(root, monkeypatch):
    def stand_still():
        monkeypatch.setattr(scan, "read_directory", lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
        ImageFolder(root)

    builder = started(stand_still)
    try:
        os.waitpid(builder.pid, os.WUNTRACED)
        monkeypatch.setattr(files, "_SILENCE_SECONDS", 0.1)
        check(root)
    finally:
        builder.kill()
        builder.join()


def test_the_least_recently_used_listing_goes_and_other_files_stay(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(listing_cache, "_MOST_LISTINGS", 2)
    first, second, third = (touch(tmp_path / name, "a/1.jpg") for name in "123")
    notes = touch(cache, "listings-v1/notes.listing") / "listings-v1/notes.listing"
    for root in first, second:
        check(root)
    for file in cache.glob("*/*"):
        os.utime(file, (0, 0))
    for root in first, third:
        check(root)
    assert ["0 of 2" in check(root) for root in (first, third, second)] == [True, True, False]
    assert notes.exists()
