"""Packs are merged without losing an entry, and the cost of publishing does not grow with the cache."""

import os
import random
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
from support.native import encoded, output_of, picture, start_python

from feedline import _native
from feedline.image import seek_cache, seek_packs
from feedline.image.seek_cache import SeekStore
from feedline.image.seek_packs import FEW_PACKS, PackFolder
from feedline.util.cache import cache_directory

GOLDEN = Path(__file__).parent / "golden"
JPEG = encoded(picture(160, 120), quality=95)


def jpeg(number):
    return JPEG + struct.pack("<I", number)


def new_run(namespace="data"):
    return SeekStore(cache_directory(), namespace)


def misses(store, numbers):
    before = store.misses
    for number in numbers:
        store.record(jpeg(number))
    return store.misses - before


def pack_of(*files):
    catalogue = _native.Catalogue()
    for data in files:
        catalogue.entry_for(data)
    return catalogue.pack_pending(2**30)


def plant(packs, namespace="data"):
    """Write packs as a release that never merged them did."""
    folder = Path(PackFolder(cache_directory(), namespace).path)
    folder.mkdir(parents=True, exist_ok=True)
    for number, pack in enumerate(packs):
        (folder / f"{number:016x}-{0:016x}.pack").write_bytes(pack)
    return folder


def merged(folder, *packs):
    paths = [str(folder / f"input-{number}") for number in range(len(packs))]
    for path, pack in zip(paths, packs, strict=True):
        Path(path).write_bytes(pack)
    with open(folder / "output", "wb") as file:
        merger = _native.Merger(paths, file.fileno())
        while merger.advance():
            pass
    return (folder / "output").read_bytes()


def found(path, files):
    catalogue = _native.Catalogue()
    catalogue.add_pack(bytes(path))
    for data in files:
        assert catalogue.entry_for(data) == _native.Catalogue().entry_for(data)
    return catalogue.hits


def test_the_golden_merged_pack_is_still_written_and_read(tmp_path):
    image = (GOLDEN / "image.jpg").read_bytes()
    assert merged(tmp_path, (GOLDEN / "image.pack").read_bytes(), pack_of(image + b"more", image)) == (
        (GOLDEN / "image.merged").read_bytes()
    )
    assert found(GOLDEN / "image.merged", [image, image + b"more"]) == 2


def test_a_directory_too_long_to_read_is_searched_in_place(tmp_path):
    count = 300_000
    keys = np.sort(np.random.default_rng(0).integers(0, 2**64, count, np.uint64))
    directory = np.stack([keys, np.full(count, 24, np.uint64)], axis=1).tobytes()
    files = [jpeg(number) for number in range(100)]
    result = merged(tmp_path, b"FLSEEK01" + struct.pack("<QQ", count, 0) + directory, pack_of(*files[:90]))
    assert struct.unpack_from("<Q", result, 8) == (count + 90,)
    assert found(tmp_path / "output", files) == 90


def test_a_merge_keeps_the_later_of_two_entries_and_leaves_out_a_damaged_pack(tmp_path):
    sound = pack_of(jpeg(0))
    spoilt = sound[:-1] + bytes([sound[-1] ^ 1])
    for packs, hits in [((spoilt, sound), 1), ((sound, spoilt), 0), ((sound, sound[:30], b""), 1)]:
        merged(tmp_path, *packs)
        assert found(tmp_path / "output", [jpeg(0)]) == hits


def test_damage_to_a_merged_pack_gives_no_wrong_entry_even_when_it_is_merged_again(tmp_path):
    files, chance = [jpeg(0), jpeg(1)], random.Random(0)
    sound = merged(tmp_path, *map(pack_of, files))
    for at in [*range(56), *chance.sample(range(56, len(sound)), 10)]:
        merged(tmp_path, sound[:at] + bytes([sound[at] ^ 1 << chance.randrange(8)]) + sound[at + 1 :])
        assert found(tmp_path / "input-0", files) < 2
        assert found(tmp_path / "output", files) < 2


def test_more_old_packs_than_can_be_open_are_merged_unasked():
    count = seek_cache._MOST_OPEN_PACKS + 20
    folder, store = plant(pack_of(jpeg(number)) for number in range(count)), new_run()
    store.catalogue()
    store._background.merging.wait(None)
    assert len(os.listdir(folder)) <= FEW_PACKS
    assert (misses(store, range(count)), misses(new_run(), range(count))) == (0, 0)


@pytest.mark.parametrize("hindrance", ["stop", "lock", "disk"])
def test_a_merge_that_cannot_go_on_leaves_the_packs_as_they_were(hindrance, monkeypatch):
    folder, stop = plant(pack_of(jpeg(number)) for number in range(12)), threading.Event()
    if hindrance == "lock":
        (folder / "merge.lock").touch()
    elif hindrance == "disk":
        monkeypatch.setattr(PackFolder, "_disk_room", lambda self: 100)
    else:
        monkeypatch.setattr(seek_packs, "_worth_merging", lambda sizes: stop.set() or len(sizes))
    before = sorted(os.listdir(folder))
    try:
        PackFolder(cache_directory(), "data").merge(stop)
    except InterruptedError:
        assert hindrance == "stop"
    assert sorted(os.listdir(folder)) == before


def test_a_killed_mergers_lock_is_taken_over():
    folder = plant(pack_of(jpeg(number)) for number in range(12))
    (folder / "merge.lock").touch()
    os.utime(folder / "merge.lock", (0, 0))
    new_run().finish()
    assert [path.suffix for path in folder.iterdir()] == [".merged"]


def test_the_work_of_publishing_is_linear_and_keeps_to_the_limit(cache, monkeypatch):
    listed, entries, size = [], seek_packs._entries, len(pack_of(jpeg(0)))
    monkeypatch.setattr(seek_packs, "_entries", lambda folder: listed.append(folder) or entries(folder))
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", str(250 * size))
    for store in [new_run(f"folder {number}") for number in range(300)]:
        misses(store, [0])
        store.flush()
    assert len(list(cache.glob("seek-v1/*/*"))) == 250
    assert len(listed) < 20 * 300  # Counting the cache for each pack would list 45,000 folders.


def test_the_end_of_an_epoch_does_not_wait_for_a_stalled_cache(cache, monkeypatch):
    threads, go_on, make_room = [], threading.Event(), PackFolder._make_room

    def stall(*arguments):
        threads.append(threading.current_thread())
        assert go_on.wait(60)
        return make_room(*arguments)

    monkeypatch.setattr(PackFolder, "_make_room", stall)
    monkeypatch.setattr(seek_cache, "_SECONDS_TO_WAIT_AT_EPOCH_END", 0.01)
    store = new_run()
    misses(store, [0])
    store.end_epoch()
    assert not list(cache.rglob("*.pack"))
    go_on.set()
    store._background.publishing.wait(None)
    assert threading.current_thread() not in threads
    assert misses(new_run(), [0]) == 0


@pytest.mark.slow
def test_processes_that_publish_and_merge_at_once_lose_nothing(tmp_path):
    """Half of them take no lock, as on a file system that has none, and may keep only a few packs open."""
    code = """
        import contextlib, resource, struct
        from feedline.image import seek_packs
        from feedline.image.seek_cache import SeekStore

        data, first = open(sys.argv[1], "rb").read(), int(sys.argv[2])
        if first % 120:
            resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
            seek_packs.building, seek_packs.is_being_built = contextlib.nullcontext, lambda path: False
        store = SeekStore.of("data")
        for number in range(first, first + 60):
            store.record(data + struct.pack("<I", number))
            store.flush()
    """
    (tmp_path / "image").write_bytes(JPEG)
    for process in [start_python(code, tmp_path / "image", first) for first in range(0, 240, 60)]:
        output_of(process)
    store = new_run()
    store.finish()
    assert misses(store, range(240)) == 0
    assert len(store._folder.packs()) <= FEW_PACKS
