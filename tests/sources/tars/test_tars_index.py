"""The index of shards: built once, never trusted beyond its shard, and readable by every later release."""

import fcntl
import multiprocessing
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from support.common import TESTS, augment
from support.shards import jpeg, photo_members, write_shards, write_tar
from support.storage_servers import FaultyServer

import feedline
from feedline import ConfigError, FeedlineError, Loader, Tars
from feedline.sources.tars import index, published
from feedline.sources.tars.format import members_in, pack_manifest, pack_pages, unpack_manifest
from feedline.storage import Storage
from feedline.util import files

GOLDEN = TESTS / "golden" / "tars-v1"


@pytest.fixture
def scanned(tmp_path_factory, monkeypatch):
    """Return a function that names the shards that this process or its forks have scanned since its last call."""
    log, scan = tmp_path_factory.mktemp("log") / "scans", index.scan

    def logged(storage, shard, *arguments):
        with open(log, "a") as file:
            file.write(f"{Path(shard.url).name}\n")
        return scan(storage, shard, *arguments)

    def names():
        found = sorted(log.read_text().split()) if log.exists() else []
        log.unlink(missing_ok=True)
        return found

    monkeypatch.setattr(index, "scan", logged)
    monkeypatch.setattr(published, "scan", logged)
    return names


def publish(pattern, place, options=None, again=False):
    storage = Storage(options)
    published.publish(storage, storage.expand(pattern), str(place), None, iter, again)
    return place


def labels(dataset):
    return [label for _, label in dataset]


def numbers(path, values):
    return write_tar(path, [(f"{n}.cls", value) for n, value in enumerate(values)], tarfile.USTAR_FORMAT)


def rewrite_unseen(path, contents):
    """Keep the file's time, as some tools do."""
    status = path.stat()
    assert len(contents) == status.st_size
    path.write_bytes(contents)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


# The index that is built on first use


def test_each_shard_is_scanned_once_whichever_pattern_names_it(tmp_path, scanned):
    write_shards(tmp_path, (2, 1, 2))
    Tars(f"{tmp_path}/00[01].tar")
    assert scanned() == ["000.tar", "001.tar"]
    assert labels(Tars(tmp_path)) == labels(Tars(tmp_path)) == [0, 1, 2, 3, 4]
    assert scanned() == ["002.tar"]


def test_ranks_that_start_together_scan_each_shard_once(tmp_path, scanned, cache):
    for shard in range(12):
        numbers(tmp_path / f"{shard:02}.tar", [shard] * 100)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)

    def start():
        barrier.wait()
        assert Tars(tmp_path).targets.tolist() == [shard for shard in range(12) for _ in range(100)]

    ranks = [context.Process(target=start) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert scanned() == [f"{shard:02}.tar" for shard in range(12)]


@pytest.mark.parametrize("is_alive", [False, True], ids=["killed", "suspended"])
def test_a_rank_that_stopped_while_scanning_holds_up_nobody(tmp_path, cache, monkeypatch, is_alive):
    Tars(write_shards(tmp_path, (2,)))
    (pages,) = cache.rglob("*.pages")
    for each in pages.parent.iterdir():
        each.unlink()
    monkeypatch.setattr(files, "_SILENCE_SECONDS", 0.1)
    with open(pages.with_suffix(".lock"), "w") as lock:
        if is_alive:
            fcntl.flock(lock, fcntl.LOCK_EX)
        assert labels(Tars(tmp_path)) == [0, 1]


@pytest.mark.parametrize("kind", ["own", "published"])
def test_opening_indexed_shards_reads_one_file_and_a_sample_one_page(tmp_path, monkeypatch, scanned, kind):
    for shard in range(50):
        numbers(tmp_path / f"{shard:02}.tar", [shard])
    place = publish(tmp_path, tmp_path / "index") if kind == "published" else None
    Tars(tmp_path, index=place)
    scanned()
    read, get, read_page = [], Storage.get, index.Index._read_page
    monkeypatch.setattr(Storage, "get", lambda self, path: read.append(Path(path).suffix) or get(self, path))
    monkeypatch.setattr(index.Index, "_read_page", lambda self, *page: read.append(page) or read_page(self, *page))
    dataset = Tars(tmp_path, fields="cls", index=place)
    Loader(dataset, 1, "blocks").state_dict()
    assert (len(dataset), dataset[31], dataset[31]) == (50, 31, 31)
    assert (read, scanned()) == ([".manifest", (31, 0)], [])


def test_samples_are_found_across_pages_of_which_few_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_KEPT_BYTES", 1)
    for shard, values in enumerate([range(64), range(64, 193), range(193, 256)]):
        numbers(tmp_path / f"{shard}.tar", values)
    dataset = Tars(tmp_path, fields="cls")
    assert list(dataset) == dataset.targets.tolist() == list(range(256))
    assert len(dataset._samples.index._pages) == 1


def test_a_changed_shard_is_indexed_anew_and_refused_by_a_job_under_way(tmp_path, scanned):
    before = Tars(write_shards(tmp_path, (2, 1)), augment())
    scanned()
    write_tar(tmp_path / "000.tar", photo_members([7, 8, 9, 10]))
    assert labels(Tars(tmp_path)) == [7, 8, 9, 10, 2]
    assert scanned() == ["000.tar"]
    with pytest.raises(FeedlineError, match=r"000\.tar has changed"):
        list(Loader(before, 3, on_error="replace"))


@pytest.mark.parametrize("values", [[1, 5], [1, 2, 3], [1]], ids=["edited", "appended", "removed"])
def test_a_change_that_keeps_size_and_time_is_noticed_too(tmp_path, values):
    path = numbers(tmp_path / "0.tar", [1, 2])
    Tars(path)
    rewrite_unseen(path, numbers(tmp_path / "new", values).read_bytes())
    with pytest.raises(FeedlineError, match=r"0\.tar has changed since it was indexed.*open the dataset again"):
        list(Tars(path))
    assert list(Tars(path, fields="cls")) == values


def test_the_native_path_does_not_trust_a_label_in_the_index(tmp_path):
    path = write_tar(tmp_path / "0.tar", {"a.jpg": jpeg(0), "a.cls": 1})
    dataset = Tars(path, augment())
    rewrite_unseen(path, write_tar(tmp_path / "new", {"a.jpg": jpeg(0), "a.cls": 2}).read_bytes())
    with pytest.raises(FeedlineError, match=r"has changed since it was indexed.*a\.cls"):
        list(Loader(dataset, 1))


@pytest.mark.parametrize("kinds", ["pages", "manifest", "manifest shard", "manifest shard pages"])
@pytest.mark.parametrize("harm", ["deleted", "emptied", "flipped"])
def test_a_damaged_cache_is_mended(tmp_path, cache, kinds, harm):
    Tars(write_shards(tmp_path, (3, 2)))
    for path in [path for kind in kinds.split() for path in cache.rglob(f"*.{kind}")]:
        contents = bytearray(path.read_bytes())
        contents[-29] ^= 1
        path.write_bytes(contents if harm == "flipped" else b"")
        if harm == "deleted":
            path.unlink()
    dataset = Tars(tmp_path)
    assert dataset.targets.tolist() == labels(dataset) == [0, 1, 2, 3, 4]


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(feedline.FeedlineWarning, match="set FEEDLINE_CACHE"):
        assert labels(Tars(write_shards(tmp_path, (2,)))) == [0, 1]


def test_a_long_scan_is_announced(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_LONG_SCAN_BYTES", 1000)
    with pytest.warns(feedline.FeedlineWarning, match="Reading 2 shard.*--publish"):
        Tars(write_shards(tmp_path, (1, 1)))
    Tars(tmp_path)


# The published index


def test_a_published_index_serves_copies_and_subsets_without_a_scan(tmp_path, scanned, cache):
    original = write_shards(tmp_path / "a", (2, 1, 2))
    state = Loader(Tars(original), 1).state_dict()
    place = publish(original, tmp_path / "index")
    scanned()
    shutil.rmtree(cache)
    copy = write_shards(tmp_path / "b", (2, 1, 2))
    assert Loader(Tars(copy, index=place), 1).state_dict() == state
    assert labels(Tars(f"{tmp_path}/b/{{002,000}}.tar", index=place)) == [3, 4, 0, 1]
    assert (scanned(), cache.exists()) == ([], False)


def test_splits_with_the_same_names_share_a_place(tmp_path):
    for split, values in ("train", [1, 2]), ("val", [3]):
        publish(numbers(tmp_path / "a" / split / "0.tar", values), tmp_path / "index")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for root in "ab":
        with pytest.warns(feedline.FeedlineWarning, match="read as one dataset"):
            assert list(Tars(f"{tmp_path}/{root}/*/0.tar", fields="cls", index=tmp_path / "index")) == [1, 2, 3]


def test_publishing_again_reads_only_what_is_new_and_spares_running_jobs(tmp_path, scanned):
    place = publish(write_shards(tmp_path, (2, 1)), tmp_path / "index")
    running = Tars(tmp_path / "000.tar", index=place)
    scanned()
    write_tar(tmp_path / "001.tar", photo_members([7, 8]))
    publish(tmp_path, place)
    assert scanned() == ["001.tar"]
    assert (labels(Tars(tmp_path, index=place)), labels(running)) == ([0, 1, 7, 8], [0, 1])
    publish(tmp_path, place, again=True)
    assert scanned() == ["000.tar", "001.tar"]


def test_a_published_index_that_does_not_fit_says_what_to_run(tmp_path):
    shards, place = write_shards(tmp_path, (2, 1)), tmp_path / "index"
    remedy = f".*feedline index SHARDS --publish {place}"
    with pytest.raises(ConfigError, match="There is no index" + remedy):
        Tars(shards, index=place)
    publish(tmp_path / "000.tar", place)
    with pytest.raises(ConfigError, match=r"does not list .*001\.tar" + remedy):
        Tars(shards, index=place)
    next(place.glob("*.pages")).write_bytes(b"")
    with pytest.raises(FeedlineError, match=r"index of .*000\.tar is missing or damaged" + remedy):
        list(Loader(Tars(tmp_path / "000.tar", augment(), index=place), 1, on_error="replace"))
    write_tar(tmp_path / "000.tar", photo_members(range(9)))
    with pytest.raises(ConfigError, match=r"000\.tar has changed" + remedy):
        Tars(shards, index=place)
    (place / "tars.manifest").write_bytes(b"FLTARS01 and so on")
    with pytest.raises(ConfigError, match="is damaged" + remedy):
        Tars(shards, index=place)
    with pytest.raises(ConfigError, match="bool names no index"):
        Tars(shards, index=True)


@pytest.mark.parametrize(
    "change",
    [
        {"end": 10**6},
        {"samples": 10**12},
        {"samples": "2"},
        {"page_bytes": 10**12},
        {"table": "../x"},
        {"extension_sets": [["jpg", 2]]},
        {"extension_sets": [[["jpg"], 0]]},
        {"extension_sets": [3]},
    ],
)
def test_a_manifest_that_no_scan_could_give_is_refused(tmp_path, change):
    manifest = publish(shards := write_shards(tmp_path, (2,)), tmp_path / "index") / "tars.manifest"
    manifest.write_bytes(pack_manifest([each._replace(**change) for each in unpack_manifest(manifest.read_bytes())]))
    with pytest.raises(ConfigError, match="is damaged"):
        Tars(shards, index=manifest.parent)


@pytest.mark.parametrize(("start", "bounds"), [(10**6, [0, 1]), (0, [0, 0]), (0, [0, 9])])
def test_a_page_that_no_scan_could_give_is_refused(tmp_path, start, bounds):
    place = publish(shard := numbers(tmp_path / "0.tar", [7]), tmp_path / "index")
    (summary,) = unpack_manifest((place / "tars.manifest").read_bytes())
    (member,) = members_in(next(place.glob("*.pages")).read_bytes(), 0)
    pages, _, table = pack_pages(member._replace(start=start).pack(), bounds)
    (place / f"{table}.pages").write_bytes(pages)
    (place / "tars.manifest").write_bytes(pack_manifest([summary._replace(table=table)]))
    with pytest.raises(FeedlineError, match="--again"):
        Tars(shard, index=place)[0]


def test_every_byte_of_a_copy_is_checked(tmp_path):
    place = publish(write_tar(tmp_path / "a/0.tar", {"a.bin": bytes(5000)}), tmp_path / "index")
    copy = write_tar(tmp_path / "b/0.tar", {"a.bin": bytes(4999) + b"\1"})
    with pytest.raises(FeedlineError, match=r"b/0\.tar has changed.*a\.bin"):
        Tars(copy, index=place)[0]


def test_a_later_releases_index_is_neither_read_nor_replaced(tmp_path):
    shards = write_shards(tmp_path, (1,))
    (tmp_path / "tars.manifest").write_bytes(b"FLTARS02 and so on")
    for use in (lambda: Tars(shards, index=tmp_path)), (lambda: publish(shards, tmp_path)):
        with pytest.raises(ConfigError, match=r"later release.*upgrade"):
            use()
    assert sorted(os.listdir(tmp_path)) == ["000.tar", "tars.manifest"]


def test_only_the_needed_part_of_a_remote_index_is_fetched_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "_PAGES_A_COPY", 2)
    files = {
        f"bucket/{n}.tar": numbers(tmp_path / "new", range(count)).read_bytes() for n, count in enumerate([300, 9])
    }
    with FaultyServer(files) as server:
        place = publish("s3://bucket/*.tar", "s3://bucket/index", server.options())
        size = sum(len(contents) for name, contents in server.files.items() if name.endswith(".pages"))
        first, second = (Tars("s3://bucket", fields="cls", index=place, storage_options=server.options()) for _ in "ab")
        assert first[299] == 299
        assert 0 < server.bytes_sent(".pages") < size / 4
        assert first.targets.tolist() == second.targets.tolist() == [*range(300), *range(9)]
        assert server.bytes_sent(".pages") == size


def test_the_first_releases_index_is_still_read_and_its_pages_still_written(tmp_path, scanned):
    shards = [GOLDEN / "photos.tar", GOLDEN / "more.tar"]
    dataset = Tars(shards, augment(), index=GOLDEN / "index")
    with Loader(dataset, 3, num_workers=0) as loader:
        assert [batch[1].tolist() for batch in loader] == [[7, -1, 2**40]]
    store = dataset._reader(None).store
    assert (store.hits, store.misses, scanned()) == (1, 0, [])
    assert dataset._samples.fingerprint == Tars(shards)._samples.fingerprint == "tars:6e1148f6ade63e4f"
    assert dataset._sample_bytes() == 9898

    storage, record = Storage(), feedline._native.Catalogue().entry_for
    summaries = published.publish(storage, storage.expand(shards), str(tmp_path), record, iter, False)
    stored = unpack_manifest((GOLDEN / "index/tars.manifest").read_bytes())
    placeless = [each._replace(name=Path(each.name).name, scanned="", extension_sets=[]) for each in summaries]
    assert unpack_manifest(pack_manifest(placeless)) == stored
    for path in GOLDEN.glob("index/*.p*"):
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()


def test_an_index_of_version_2_is_still_read_and_written(tmp_path, scanned):
    golden = TESTS / "golden" / "tars-v2"
    assert list(Tars(golden / "apart.tar", index=golden / "index")) == [
        {"__key__": "a", "cls": 1, "txt": "one"},
        {"__key__": "b", "cls": 2, "txt": "two"},
    ]
    assert scanned() == []
    publish(golden / "apart.tar", tmp_path)
    (made,), (stored,) = (
        unpack_manifest((each / "tars.manifest").read_bytes()) for each in (tmp_path, golden / "index")
    )
    assert made._replace(name="apart.tar", scanned="") == stored


@pytest.mark.parametrize("names", ["a.txt a.cls b.txt b.cls", "a.txt b.txt a.cls b.cls"], ids=["neighbours", "apart"])
def test_a_cached_index_of_version_1_is_replaced_only_if_it_may_be_wrong(tmp_path, cache, scanned, names):
    path = write_tar(tmp_path / "0.tar", dict.fromkeys(names.split(), 1))
    Tars(path)
    first = [name[2:] for name in names.split()[:2] if name[0] == "a"]
    for file in [*cache.rglob("*.manifest"), *cache.rglob("*.shard")]:
        old = [each._replace(first_extensions=first) for each in unpack_manifest(file.read_bytes())]
        file.write_bytes(pack_manifest(old).partition(b"FLSETS02")[0])
    scanned()
    assert list(Tars(path)) == [{"__key__": key, "txt": "1", "cls": 1} for key in "ab"]
    assert scanned() == (["0.tar"] if first == ["txt"] else [])
