"""What `Parquet` fetches from a server, and what it keeps in the cache."""

import contextlib
import errno
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.common import TESTS, augment, eventually, global_batches, job_environment, on_ranks, running
from support.parquet import image_files, jpeg, write_parquet
from support.storage_servers import loopback_only, server  # noqa: F401

from feedline import FeedlineWarning, Loader, Parquet, Topology
from feedline.sampling.segments import SegmentLanes
from feedline.sources.parquet import decoded, index, pieces, reading
from feedline.sources.parquet.pieces import Pieces, read_whole, write_pieces
from feedline.storage import StorageError

# ruff: noqa: F811


def serve(server, folder):
    server.files = {f"bucket/{path.name}": path.read_bytes() for path in folder.glob("*.parquet")}


def remote(server, *arguments, **options):
    """Open the bucket. The server then forgets the requests that this took."""
    source = Parquet("s3://bucket/", *arguments, storage_options=server.options(), **options)
    server.sent.clear()
    return source


def column_bytes(folder, name):
    footers = [pq.read_metadata(path).to_dict() for path in folder.glob("*.parquet")]
    chunks = [chunk for footer in footers for group in footer["row_groups"] for chunk in group["columns"]]
    return sum(chunk["total_compressed_size"] for chunk in chunks if chunk["path_in_schema"].startswith(name))


def texts(folder, count=1200, **options):
    noise = np.random.default_rng(0)
    columns = {"n": range(count), "text": [noise.bytes(100).hex() for _ in range(count)]}
    write_parquet(folder / "a.parquet", columns | {"unwanted": [noise.bytes(300) for _ in range(count)]}, **options)
    return folder


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(index, "_SEGMENT_BYTES", 1)


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_a_bucket_and_a_web_server_give_the_batches_of_a_folder(server, tmp_path, compression):
    serve(server, image_files(tmp_path, compression))
    order = {"global_batch_size": 12, "shuffle": "blocks", "lanes": 4}
    expected = global_batches(on_ranks(Parquet(tmp_path, augment()), 1, num_workers=0, **order))
    assert global_batches(on_ranks(remote(server, augment()), 2, num_workers=2, **order)) == expected
    server.has_versions = False
    web = Parquet(f"{server.url}/bucket/{{0..2}}.parquet", augment(), sample_transform=tuple)
    assert global_batches(on_ranks(web, 1, num_workers=2, **order)) == expected


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize(
    "kind", [pytest.param("text", marks=pytest.mark.slow), "compressed images", "images in one row group"]
)
def test_nodes_together_fetch_little_more_than_the_columns(server, tmp_path, monkeypatch, kind):
    if kind == "text":
        folder, fields, options = texts(tmp_path, row_group_size=50), ("n", "text"), {}
    else:
        compression, group = ("zstd", 5) if kind == "compressed images" else ("none", 999)
        folder = image_files(
            tmp_path, compression, (128,), lambda n: jpeg(0) + n.to_bytes(9, "big"), row_group_size=group
        )
        fields, options = ("image", "label"), {"transform": augment()}
    serve(server, folder)
    fetched, seen = 0, []
    for rank in range(4):
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / f"node {rank}"))
        with Loader(remote(server, fields=fields, **options), 8, "blocks", topology=Topology(rank, 4)) as loader:
            seen += [number for batch in loader for number in batch[kind != "text"].tolist()]
        fetched += server.bytes_sent()
    assert sorted(seen) == list(range(len(seen)))
    assert 0.9 < fetched / column_bytes(folder, fields) <= 1.2


@pytest.mark.usefixtures("small_segments")
def test_a_resume_reads_nothing_that_came_before(server, tmp_path):
    serve(server, texts(tmp_path, row_group_size=50))
    loader = Loader(remote(server, fields=("n", "text")), 50, num_workers=0)
    loader.skip(23)
    assert [batch[0][0].item() for batch in loader] == [1150]
    assert server.bytes_sent() < column_bytes(tmp_path, ("n", "text")) / 20


def test_a_second_opening_only_lists_and_a_new_version_is_noticed(server, tmp_path):
    serve(server, image_files(tmp_path, "none"))
    old = remote(server)
    server.seen.clear()
    assert len(remote(server)) == 29
    assert {request.method for request in server.seen} == {"LIST"}
    serve(server, image_files(tmp_path, "none", (3, 0, 17)))
    with pytest.raises(StorageError, match=r"0\.parquet has changed"):
        old[0]
    assert remote(server).targets.tolist() == list(range(20))


def test_a_failing_server_is_not_taken_for_a_damaged_file(server, tmp_path):
    serve(server, texts(tmp_path))
    source = remote(server)
    server.fault = lambda request: 403
    with pytest.raises(StorageError, match=r"Cannot read s3://bucket/a\.parquet"):
        list(Loader(source, 8, on_error="replace", num_workers=0))
    server.fault = lambda request: None
    assert source[5]["n"] == 5


def test_closing_stops_the_decoding_ahead(server, tmp_path, small_segments):
    serve(server, texts(tmp_path, row_group_size=5))
    before = running()
    with Loader(remote(server), 1, num_workers=0) as loader:
        next(iter(loader))
    assert eventually(lambda: running() <= before)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_damaged_or_deleted_cache_is_made_again(tmp_path, compression):
    def contents(source):
        return [
            (image.tobytes(), label) for image, label in map(source.__getitem__, range(29))
        ], source.targets.tolist()

    first = Parquet(image_files(tmp_path, compression))
    expected = contents(first)
    for damage in (lambda data: bytes([data[0] ^ 1]) + data[1:]), (lambda data: data[:-1]), None:
        opened = Parquet(tmp_path)
        for path in Path(os.environ["FEEDLINE_CACHE"]).glob("*/*"):
            path.write_bytes(damage(path.read_bytes() or b" ")) if damage else path.unlink()
        assert contents(opened) == contents(first) == contents(Parquet(tmp_path)) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("small_segments")
def test_the_cache_keeps_to_its_limit_and_a_wasteful_order_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "100000")
    monkeypatch.setattr(decoded, "_SAFE_SECONDS", 0)
    monkeypatch.setattr(decoded, "_KEPT_BATCH_BYTES", 0)
    source = Parquet(texts(tmp_path, row_group_size=50), fields=("n", "text"))
    assert sorted(n for batch in Loader(source, 8, "blocks", lanes=2, num_workers=0) for n in batch[0]) == [
        *range(1200)
    ]
    assert sum(path.stat().st_size for path in Path(os.environ["FEEDLINE_CACHE"]).glob("decoded*/*")) < 115_000
    with pytest.warns(FeedlineWarning, match='decoded again and again.*shuffle="blocks"'):
        next(iter(Loader(source, 300, True, num_workers=0)))


def test_a_file_that_is_replaced_with_the_same_size_and_time_is_read_anew(tmp_path):
    path, changes = tmp_path / "a.parquet", set()
    for values in [1, 2, 3, 4], [1, 3, 2, 4]:
        write_parquet(path, {"x": values}, compression="none")
        assert eventually(lambda: os.utime(path, (0, 0)) or path.stat().st_ctime_ns not in changes)
        changes.add(path.stat().st_ctime_ns)
        assert list(Parquet(path, fields="x")) == values


def small_disk(monkeypatch, room):
    """Fail each write that would take a folder past `room` bytes."""
    atomic_write = pieces.atomic_write

    @contextlib.contextmanager
    def limited(path):
        def write(data):
            if sum(each.stat().st_size for each in Path(path).parent.glob("*.rows")) + file.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return file.write(data)

        with atomic_write(path) as file:
            yield SimpleNamespace(write=write, tell=file.tell)

    monkeypatch.setattr(pieces, "atomic_write", limited)


@pytest.mark.usefixtures("small_segments")
def test_a_disk_with_less_room_than_the_limit_is_enough(tmp_path, monkeypatch):
    source = Parquet(texts(tmp_path, 400, row_group_size=20), fields=("n", "text"))
    monkeypatch.setattr(decoded, "_SAFE_SECONDS", 0)
    small_disk(monkeypatch, 30_000)
    with pytest.warns(FeedlineWarning, match="is full, so fewer decoded rows are kept"):
        assert [n for n, _ in source] == list(range(400))
    assert sum(path.stat().st_size for path in Path(os.environ["FEEDLINE_CACHE"]).glob("decoded*/*")) < 22_000


def test_a_full_disk_is_an_error_that_leaves_no_other_reader_waiting(tmp_path, monkeypatch):
    source, found = Parquet(texts(tmp_path, 9), fields="n"), []
    monkeypatch.setattr(reading, "_LARGE_PAGE_BYTES", 0)
    with monkeypatch.context() as patch:
        small_disk(patch, 0)
        with pytest.raises(StorageError, match="No space left") as kept:  # A loader keeps the traceback too.
            source[0]
    reader = threading.Thread(target=lambda: found.append(source[7]), daemon=True)
    reader.start()
    reader.join(20)
    assert found == [7], kept


def test_with_the_cache_turned_off_no_rows_are_left_in_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "0")
    assert Parquet(texts(tmp_path, 9))[7]["n"] == 7
    assert not list(Path(os.environ["FEEDLINE_CACHE"]).glob("decoded*/*"))


@pytest.mark.parametrize("lanes", [1, 3, 8, 64])
def test_the_order_of_segments_is_whole_and_each_lane_finishes_one_before_the_next(lanes):
    starts = np.cumsum([0, *np.random.default_rng(lanes).integers(1, 40, 30)])
    size = starts[-1]
    epochs = SegmentLanes(starts, "", lanes).pick(np.arange(2 * size), 5).reshape(2, -1)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert (epochs[0] != epochs[1]).any()
    for lane in range(lanes):
        segments = starts.searchsorted(epochs[0, lane::lanes], "right")
        assert np.count_nonzero(np.diff(segments)) == len(set(segments)) - 1


def test_a_seed_keeps_its_order_and_files_keep_their_fingerprint():
    order = SegmentLanes(np.array([0, 3, 8, 9, 14]), "", 4).pick(np.arange(14), 7)
    assert order.tolist() == [10, 1, 0, 6, 11, 2, 8, 3, 13, 7, 9, 4, 12, 5]
    state = Loader(Parquet(TESTS / "golden" / "parquet" / "rows.parquet"), 2, "blocks").state_dict()
    assert (state["source"], state["order"]) == (
        "parquet:b3bc8c343fe54f4b",
        "1 blocks of row groups (4be3839351ecd0c0) in 64 lanes",
    )


def test_the_cached_format_is_that_of_version_1(tmp_path):
    golden, pieces = TESTS / "golden" / "parquet" / "pieces-v1.rows", [b"first", b"", b"third"]
    assert read_whole(str(golden)) == pieces
    assert Pieces.load(str(golden)).rows.tolist() == [0, 2, 2, 7]
    write_pieces(str(tmp_path / golden.name), zip((2, 0, 5), pieces, strict=True))
    assert (tmp_path / golden.name).read_bytes() == golden.read_bytes()
    assert Pieces.load(str((tmp_path / golden.name).rename(tmp_path / "another.rows"))) is None


@pytest.mark.parametrize("at", [0, 20_000, 40_002])
def test_damage_anywhere_in_a_long_piece_is_noticed(tmp_path, at):
    path, piece = tmp_path / "long.rows", np.random.default_rng(0).bytes(40_003)
    write_pieces(str(path), [(1, piece)])
    assert read_whole(str(path)) == [piece]
    data = path.read_bytes()
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    assert read_whole(str(path)) is None


@pytest.mark.slow
def test_a_program_may_end_while_rows_are_decoded_ahead(server, tmp_path):
    serve(server, texts(tmp_path, 60_000, row_group_size=1000))
    server.delay = 0.05
    program = (
        f"import feedline; source = feedline.Parquet('{server.url}/bucket/a.parquet')\n"
        "batches = iter(feedline.Loader(source, 512, num_workers=0)); [next(batches) for _ in range(3)]"
    )
    ended = subprocess.run([sys.executable, "-c", program], env=job_environment(), capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")
