"""Whatever happens to the cache costs speed, and never a pixel."""

import contextlib
import os
import random
import shutil
import struct
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.native import (
    assert_same,
    crop_anywhere,
    encoded,
    instructions,
    oracle,
    output_of,
    picture,
    saved,
    start_python,
    without_pillow,
)
from support.seek_hash import digest

from feedline.errors import SampleError
from feedline.image import seek_cache
from feedline.image.rendering import Renderer
from feedline.image.seek_cache import SeekStore
from feedline.image.seek_packs import FEW_PACKS, PackFolder
from feedline.util.cache import cache_directory

GOLDEN = Path(__file__).parent / "golden"
CROP = crop_anywhere(90, 70)
COUNT = 6
LAST_WEEK = time.time() - 7 * 86400


@pytest.fixture
def paths(tmp_path):
    return [saved(tmp_path / f"{seed}.jpg", encoded(picture(160, 120, seed), quality=95)) for seed in range(COUNT)]


def new_run(namespace="data"):
    """Return a store as a new process would have it."""
    return SeekStore(cache_directory(), namespace)


def epoch(store, paths, geometry=CROP):
    """Checks every pixel, and returns the number of files that had no usable entry."""
    misses = store.misses
    store.refresh()
    for key, path in enumerate(paths):
        expected = oracle(geometry, path, key)
        with without_pillow():
            assert_same(Renderer(geometry, store=store).file(path, key), expected)
    store.flush()
    return store.misses - misses


def packs(cache):
    return sorted(cache.glob("seek-v1/*/*.pack"))


def total_size(files):
    return sum(map(os.path.getsize, files))


def test_the_first_epoch_records_and_later_ones_write_nothing(cache, paths, tmp_path):
    store = new_run()
    assert epoch(store, paths) == COUNT
    published = packs(cache)
    assert total_size(published) < 0.04 * total_size(paths)
    assert (epoch(store, paths), epoch(new_run(), paths)) == (0, 0)
    assert [path for path in cache.rglob("*") if path.is_file()] == published
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert store.describe() == f"{COUNT} entries in {published[0].parent}"


def test_entries_serve_before_they_are_published(cache, paths):
    store = new_run()
    for _ in range(2):
        Renderer(CROP, store=store).file(paths[0], 0)
    assert (store.misses, store.hits, packs(cache)) == (1, 1, [])


def test_enough_pending_entries_are_published_unasked(cache, paths, monkeypatch):
    monkeypatch.setattr(seek_cache, "_PUBLISH_AT_BYTES", 1000)
    store = new_run()
    for path in paths:
        Renderer(CROP, store=store).file(path, 0)
        store._background.publishing.wait(None)
    assert 1 < len(packs(cache)) < COUNT


def test_small_files_are_not_indexed(cache, tmp_path):
    assert epoch(new_run(), [saved(tmp_path / "small.jpg", encoded(picture(32, 32)))], ()) == 0
    assert packs(cache) == []


def test_a_process_has_one_store_for_each_cache_and_namespace(monkeypatch, tmp_path):
    store = SeekStore.of("one")
    assert SeekStore.of("one") is store
    assert SeekStore.of("two") is not store
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    assert SeekStore.of("one") is not store


def test_the_golden_pack_is_still_written_and_read(cache):
    image, golden = [str(GOLDEN / "image.jpg")], (GOLDEN / "image.pack").read_bytes()
    assert epoch(new_run("golden"), image) == 1
    (pack,) = packs(cache)
    assert pack.read_bytes() == golden
    assert pack.parent.name == "e400c30bc0c57b7de30c6b3cb756c382"
    pack.rename(pack.with_name("0000000000000001-0123456789abcdef.pack"))
    assert epoch(new_run("golden"), image, ()) == 0


def test_a_file_replaced_by_one_of_the_same_size_and_time_is_indexed_again(tmp_path):
    first, second = (encoded(picture(160, 120, seed), quality=95).ljust(30000, b"\0") for seed in range(2))
    path, store = tmp_path / "replaced.jpg", new_run()
    for data, misses in [(first, 1), (second, 1), (first, 0)]:
        path.write_bytes(data)
        os.utime(path, (LAST_WEEK, LAST_WEEK))
        assert epoch(store, [str(path)]) == misses


def test_a_change_to_any_one_byte_makes_another_key(tmp_path):
    data, store = encoded(picture(160, 120), quality=95) + bytes(200), new_run()
    for back in range(1, 201):
        changed = bytearray(data)
        changed[-back] = 1
        Renderer(CROP, store=store).file(saved(tmp_path / "changed.jpg", changed), 0)
    assert (store.hits, store.misses) == (0, 200)


def test_a_cache_deleted_during_a_run_is_recorded_again(cache, paths):
    store = new_run()
    epoch(store, paths)
    shutil.rmtree(cache)
    assert (epoch(store, paths), epoch(store, paths), epoch(new_run(), paths)) == (COUNT, 0, 0)


def test_damage_anywhere_in_a_pack_is_noticed_and_mended(cache, paths):
    epoch(new_run(), paths[:1])
    (pack,) = packs(cache)
    sound = pack.read_bytes()
    damaged = [sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in [*range(60), *range(60, len(sound), 13)]]
    for data in [*damaged, b"", sound[:30], sound[:-1], bytes(len(sound))]:
        for other in packs(cache):
            other.unlink()
        pack.write_bytes(data)
        assert (epoch(new_run(), paths[:1], ()), epoch(new_run(), paths[:1], ())) == (1, 0)


@pytest.mark.parametrize("damage", ["cut", "pipe", "folder"])
def test_a_pack_spoilt_after_it_was_loaded_only_costs_misses(cache, paths, damage):
    store = new_run()
    epoch(store, paths)
    (pack,) = packs(cache)
    pack.unlink()
    {"cut": Path.touch, "pipe": os.mkfifo, "folder": Path.mkdir}[damage](pack)
    assert (epoch(store, paths), epoch(store, paths), epoch(new_run(), paths)) == (COUNT, 0, 0)


def test_another_files_entry_is_not_believed(cache, tmp_path):
    data = encoded(picture(160, 120), quality=95)
    epoch(new_run(), [saved(tmp_path / "first.jpg", data)])
    (pack,) = packs(cache)
    forged = bytearray(pack.read_bytes())
    struct.pack_into("<Q", forged, 24, digest(data + b"other")[0])
    struct.pack_into("<Q", forged, 16, digest(forged[24:40])[0])
    pack.write_bytes(forged)
    store = new_run()
    assert store.describe().startswith("1 entries")
    assert epoch(store, [saved(tmp_path / "second.jpg", data + b"other")]) == 1


@pytest.mark.parametrize("options", [{}, {"subsampling": "4:4:4", "restart_marker_blocks": 2, "optimize": True}])
def test_a_forged_entry_touches_no_wrong_memory(cache, tmp_path, options):
    data = encoded(picture(160, 120), quality=95, **options)
    path = saved(tmp_path / "image.jpg", data)
    epoch(new_run(), [path])
    (pack,) = packs(cache)
    sound, chance, check = pack.read_bytes(), random.Random(0), digest(data)[1]
    scan = data[data.index(b"\xff\xda") + 14 : -2]
    end = 8 * (len(scan) - scan.count(b"\xff\0") - 2 * (scan.count(b"\xff") - scan.count(b"\xff\0")))
    for attempt in range(200):
        low, high = [(0, end), (end - 99, end), (end, end + 99), (0, 2**32 - 1), (2**32 - 99, 2**32 - 1)][attempt % 5]
        count = (len(sound) - 48) // 10
        points = b"".join(struct.pack("<I", chance.randint(low, high)) + chance.randbytes(6) for _ in range(count))
        pack.write_bytes(sound[:40] + struct.pack("<Q", digest(points, check)[0]) + points)
        store = new_run()
        with instructions(attempt % 2 == 0), contextlib.suppress(SampleError):
            assert Renderer(CROP, store=store).file(path, attempt).shape == (3, 70, 90)
        assert store.hits == 1


def test_an_unwritable_cache_keeps_entries_in_memory_and_says_why(cache, paths, monkeypatch):
    (cache / "file").touch()  # Permissions would not stop root.
    monkeypatch.setenv("FEEDLINE_CACHE", str(cache / "file" / "cache"))
    store = SeekStore.of("data")
    assert (epoch(store, paths), epoch(store, paths)) == (COUNT, 0)
    assert "not recording: [Errno 20] Not a directory" in store.describe()
    (cache / "file").unlink()
    store.flush()
    assert epoch(new_run(), paths) == 0
    assert "not recording" not in store.describe()


def test_a_failed_write_leaves_nothing_behind(cache, paths):
    code = """
        import resource
        from feedline.image.seek_cache import SeekStore

        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        store = SeekStore.of("data")
        Renderer((), store=store).file(sys.argv[1], 0)
        store.flush()
        print(store.describe())
    """
    assert "not recording: [Errno 27] File too large" in output_of(start_python(code, paths[0]))
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_nothing_is_written_under_the_data_folder(tmp_path, paths, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    store = SeekStore.of(str(tmp_path))
    epoch(store, paths)
    assert not (tmp_path / "cache").exists()
    assert "inside the data folder" in store.describe()


@pytest.mark.parametrize(("limit", "recorded"), [("0", 0), ("1.65e3", 3), ("lots", 0)])
def test_recording_stops_at_the_size_limit(cache, paths, monkeypatch, limit, recorded):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", limit)
    store = new_run()
    epoch(store, paths)
    published = packs(cache)
    assert total_size(published) <= 1650
    assert "FEEDLINE_CACHE_BYTES" in store.describe()
    assert epoch(new_run(), paths) == COUNT - recorded
    assert packs(cache) == published


def test_recording_stops_before_the_disk_is_full(cache, paths, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**8))
    epoch(new_run(), paths)
    assert packs(cache) == []


def test_the_least_recently_used_data_set_makes_room(cache, paths, monkeypatch):
    for namespace in ("first", "second"):
        epoch(new_run(namespace), paths)
    for folder in cache.glob("seek-v1/*"):
        os.utime(folder, (LAST_WEEK, LAST_WEEK))
    epoch(new_run("first"), paths)
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", str(total_size(packs(cache))))
    epoch(new_run("third"), paths)
    assert len(list(cache.glob("seek-v1/*"))) == 2
    assert [epoch(new_run(name), paths) for name in ("first", "third", "second")] == [0, 0, COUNT]


def test_data_sets_in_use_together_do_not_evict_each_other(cache, paths, monkeypatch):
    training, validation = new_run("training"), new_run("validation")
    epoch(training, paths)
    published = packs(cache)
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", str(total_size(published)))
    epoch(validation, paths)
    assert packs(cache) == published


def test_only_abandoned_files_of_its_own_are_deleted(cache, paths, monkeypatch):
    epoch(new_run("old"), paths)
    (pack,) = packs(cache)
    abandoned, under_way = (pack.with_name(f"{number:016x}-{0:016x}.pack.tmp") for number in range(2))
    foreign = [pack.with_name("notes.pack"), cache / "seek-v1" / "mine" / pack.name, cache / "notes.txt"]
    for path in [abandoned, under_way, *foreign]:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"x")
    (cache / "seek-v1" / ("0" * 32)).symlink_to("mine")
    for path in [abandoned, *foreign, foreign[1].parent]:
        os.utime(path, (LAST_WEEK, LAST_WEEK))
    epoch(new_run("new"), paths)
    assert not abandoned.exists()
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", str(total_size([pack])))
    epoch(new_run("newer"), paths)
    assert not pack.exists()
    assert all(path.exists() for path in [under_way, *foreign])


def test_a_killed_writers_draft_takes_room_until_it_is_abandoned(cache, paths, monkeypatch):
    code = """
        from feedline.image.seek_cache import SeekStore

        os.replace = lambda *paths: os._exit(0)
        store = SeekStore.of("killed")
        for path in sys.argv[1:]:
            Renderer((), store=store).file(path, 0)
        store.flush()
    """
    output_of(start_python(code, *paths))
    (draft,) = cache.glob("seek-v1/*/*")
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", str(total_size([draft])))
    epoch(new_run(), paths)
    assert (draft.exists(), packs(cache)) == (True, [])
    os.utime(draft, (LAST_WEEK, LAST_WEEK))
    epoch(new_run(), paths)
    assert (draft.exists(), epoch(new_run(), paths)) == (False, 0)


def test_a_pack_is_discarded_if_another_process_took_its_room(cache, paths, monkeypatch):
    epoch(new_run("first"), paths)
    published, store = packs(cache), new_run("second")
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", str(total_size(published)))
    monkeypatch.setattr(PackFolder, "_make_room", lambda self, wanted, limit: wanted)
    os.mkdir(store._folder.path)
    epoch(store, paths)
    assert [path for path in cache.rglob("*") if path.is_file()] == published
    assert "FEEDLINE_CACHE_BYTES" in store.obstacle


def test_what_another_rank_published_is_not_written_again(cache, paths):
    slow = new_run()
    for path in paths:
        Renderer(CROP, store=slow).file(path, 0)
    epoch(new_run(), paths)
    slow.flush()
    assert len(packs(cache)) == 1


def test_another_ranks_packs_are_picked_up_after_misses(paths, monkeypatch):
    monkeypatch.setattr(seek_cache, "_SECONDS_BETWEEN_REFRESHES", 0)
    store = new_run()
    store.refresh()
    epoch(new_run(), paths)
    deadline = time.monotonic() + 10
    while not store.describe().startswith(f"{COUNT} entries") and time.monotonic() < deadline:
        Renderer(CROP, store=store).file(paths[0], 0)
    Renderer(CROP, store=store).file(paths[1], 0)
    assert store.misses == 1


def test_two_processes_record_at_once_and_publish_as_they_exit(paths):
    code = """
        from feedline.image.seek_cache import SeekStore

        for path in sys.argv[1:]:
            assert_same(Renderer(TRAINING, store=SeekStore.of("data")).file(path, 0), oracle(TRAINING, path, 0))
    """
    for process in [start_python(code, *paths[:4]), start_python(code, *paths[2:])]:
        output_of(process)
    assert epoch(new_run(), paths) == 0


def test_a_forked_worker_leaves_its_parents_store_alone_and_publishes_its_own(paths):
    code = """
        import multiprocessing
        from feedline.image.seek_cache import SeekStore

        def work():
            parents.flush()
            Renderer((), store=parents).file(sys.argv[2], 0)
            assert SeekStore.of("data") is not parents
            Renderer((), store=SeekStore.of("data")).file(sys.argv[2], 0)

        parents = SeekStore.of("data")
        Renderer((), store=parents).file(sys.argv[1], 0)
        with parents._lock:
            worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
            worker.start()
        worker.join(30)
        print(worker.exitcode)
    """
    assert output_of(start_python(code, *paths[:2])) == "0"
    assert epoch(new_run(), paths[:2]) == 0


@pytest.mark.parametrize("no_room", ["limit", "disk"])
def test_nothing_is_evicted_when_that_cannot_make_room(cache, paths, monkeypatch, no_room):
    epoch(new_run("first"), paths)
    os.utime(next(cache.glob("seek-v1/*")), (LAST_WEEK, LAST_WEEK))
    before = packs(cache)
    if no_room == "limit":
        monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "0")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**40, free=0))
    epoch(new_run("second"), paths)
    assert packs(cache) == before


def test_packs_are_merged_and_then_read_without_opening_any(cache, tmp_path):
    data, writer = encoded(picture(160, 120), quality=95), new_run()
    paths = [saved(tmp_path / f"{number}.jpg", data + bytes(number)) for number in range(70)]
    for path in paths:
        epoch(writer, [path])
    writer.finish()
    assert len(list(cache.glob("seek-v1/*/*"))) <= FEW_PACKS
    descriptors, reader = len(os.listdir("/dev/fd")), new_run()
    assert reader.describe().startswith("70 entries")
    assert len(os.listdir("/dev/fd")) <= descriptors + FEW_PACKS
    shutil.rmtree(cache)
    for path in paths:
        Renderer(CROP, store=reader).file(path, 0)
    assert (reader.hits, reader.misses) == (70, 0)
