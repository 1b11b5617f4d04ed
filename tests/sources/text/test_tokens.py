"""What `Tokens` gives: windows, documents, positions and splits, on a disk and in a bucket."""

import itertools
import os
import pickle

import numpy as np
import pytest
import torch
from support import tokens as files
from support.storage_servers import loopback_only, server  # noqa: F401
from support.tokens import EOS, documents, joined, write_bare, write_megatron

import feedline
from feedline import ConfigError, FeedlineWarning, Loader, StateError, Tokens
from feedline.sources.adapters import reader_for
from feedline.sources.text import documents as listing

DOCUMENTS = documents(60)
GROUPS = DOCUMENTS[:25], DOCUMENTS[25:26], DOCUMENTS[26:]
# Each format has its writer, a dtype, and the arguments that it needs.
FORMATS = {
    "Megatron": (files.write_megatron, np.uint16, {}),
    "wide Megatron": (files.write_megatron, np.int32, {}),
    "nanoGPT": (files.write_bare, np.uint16, {"dtype": "uint16", "eos": EOS}),
    "llm.c": (files.write_llmc, np.uint16, {"eos": EOS}),
    "wide llm.c": (files.write_llmc, np.uint32, {"eos": EOS}),
    "datatrove": (files.write_datatrove, np.uint16, {}),
    "wide datatrove": (files.write_datatrove, np.uint32, {}),
    "NumPy": (files.write_numpy, np.int32, {"eos": EOS}),
    "big-endian NumPy": (files.write_numpy, ">u2", {"eos": EOS}),
    "OLMo": (files.write_olmo, np.uint32, {"dtype": torch.uint32}),
    "Scaling": (files.write_scaling, np.int32, {}),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Make these few documents span many pages and many reads."""
    for name, value in {"_PAGE_DOCUMENTS": 4, "_SCAN_TOKENS": 37, "_SEARCH_TOKENS": 3}.items():
        monkeypatch.setattr(listing, name, value)


def write(folder, name, groups=GROUPS):
    writer, dtype, arguments = FORMATS[name]
    for number, group in enumerate(groups):
        writer(folder / f"part{number}", group, dtype)
    return arguments


def windows(documents, length):
    """Make every window with its positions, one token at a time."""
    tokens, firsts, found = joined(documents).tolist(), set(itertools.accumulate(map(len, documents))), []
    for start in range(0, len(tokens) - length, length):
        positions = [0]
        for token in range(start + 1, start + length):
            positions.append(0 if token in firsts else positions[-1] + 1)
        found.append([tokens[start : start + length], tokens[start + 1 : start + length + 1], positions])
    return found


def lists(source):
    return [each.tolist() if torch.is_tensor(each) else [part.tolist() for part in each] for each in source]


def loaded(source, **arguments):
    with Loader(source, 7, **{"num_workers": 2, **arguments}) as loader:
        return [[part.tolist() for part in row] for batch in loader for row in zip(*batch, strict=True)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_windows_and_documents(name, tmp_path):
    arguments = write(tmp_path, name)
    for length in 1, 16, 300:
        source = Tokens(tmp_path / "*", length, positions=True, **arguments)
        assert lists(source) == loaded(source) == windows(DOCUMENTS, length)
    pairs = Tokens(tmp_path / "*", 16, **arguments)
    assert lists(pairs) == loaded(pairs) == [window[:2] for window in windows(DOCUMENTS, 16)]
    whole = pickle.loads(pickle.dumps(Tokens(tmp_path / "*", **arguments)))
    assert lists(whole) == lists(map(torch.from_numpy, DOCUMENTS))
    assert reader_for(whole).lengths().tolist() == list(map(len, DOCUMENTS))
    assert {part.dtype for part in (*source[-1], whole[-1], *next(iter(Loader(source, 1))))} == {torch.int64}


@pytest.mark.parametrize("name", ["Megatron", "nanoGPT", "llm.c", "datatrove", "NumPy", "OLMo", "Scaling"])
def test_a_bucket_gives_what_a_disk_does(name, tmp_path, server):  # noqa: F811
    arguments = write(tmp_path, name)
    server.files |= {f"bucket/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    local = Tokens(tmp_path / "*", 16, positions=True, **arguments)
    arguments = {**arguments, "storage_options": server.options()}
    remote = Tokens("s3://bucket/*", 16, positions=True, **arguments)
    assert reader_for(remote).fingerprint() == reader_for(local).fingerprint()
    assert loaded(remote, shuffle="blocks") == loaded(local, shuffle="blocks")
    suffix = next(path.suffix for path in tmp_path.iterdir() if path.suffix in (".bin", ".ds", ".npy"))
    whole = Tokens(f"s3://bucket/part{{0..2}}{suffix}", **arguments)
    with Loader(whole, 60, collate_fn=lists, num_workers=0) as loader:
        assert next(iter(loader)) == [each.tolist() for each in DOCUMENTS]


def test_neighbouring_windows_of_a_bucket_are_fetched_together(tmp_path, server):  # noqa: F811
    server.files["bucket/train.bin"] = np.arange(50_000, dtype=np.uint16).tobytes()
    source = Tokens("s3://bucket/train.bin", 100, dtype="uint16", storage_options=server.options())
    server.seen.clear()
    assert sorted(window[0][0] for window in loaded(source, shuffle="blocks")) == list(range(0, 49_900, 100))
    assert len(server.seen) < len(source) / 10


def test_files_of_different_formats_and_widths_are_joined(tmp_path):
    paths = [
        files.write_megatron(tmp_path / "z", DOCUMENTS[:10], np.int32),
        files.write_llmc(tmp_path / "y", DOCUMENTS[10:30]),
        files.write_numpy(tmp_path / "x", DOCUMENTS[30:40], np.uint64),
        files.write_datatrove(tmp_path / "w", []),
        files.write_datatrove(tmp_path / "v", DOCUMENTS[40:]),
    ]
    assert lists(Tokens(paths, 50, eos=EOS, positions=True)) == windows(DOCUMENTS, 50)
    assert lists(Tokens(iter(paths), eos=EOS)) == [each.tolist() for each in DOCUMENTS]


def test_a_megatron_document_is_a_run_of_sentences_and_may_be_empty(tmp_path):
    runs = [0, 0, 3, 3, 4, 11, 11, 11, 11, 11, 30, 59, 60, 60, 60, 60, 60]
    expected = [joined(DOCUMENTS[start:stop]) for start, stop in itertools.pairwise(runs)]
    path = write_megatron(tmp_path / "a", DOCUMENTS, runs=runs)
    assert lists(Tokens(path)) == [each.tolist() for each in expected]
    assert lists(Tokens(path, 9, positions=True)) == windows(expected, 9)
    # As in Megatron, eos restarts the positions and leaves the documents as they are.
    assert lists(Tokens(path, 9, positions=True, eos=EOS)) == windows(DOCUMENTS, 9)
    assert len(Tokens(path, eos=EOS)) == len(expected)
    assert len(Tokens(write_megatron(tmp_path / "b", DOCUMENTS, runs=[0]))) == len(DOCUMENTS)


@pytest.mark.parametrize("mark", ["eos", "bos"])
def test_a_document_may_run_on_into_the_next_shard(mark, tmp_path):
    unended = [*DOCUMENTS, np.array([8, 9])]
    expected = unended if mark == "eos" else [np.roll(each, 1) for each in DOCUMENTS]
    for number, shard in enumerate(np.array_split(joined(expected), 40)):
        files.write_llmc(tmp_path / f"{number:02}", [shard])
    assert lists(Tokens(tmp_path, **{mark: EOS})) == [each.tolist() for each in expected]
    source = Tokens(tmp_path, 16, positions=True, **{mark: EOS})
    assert lists(source) == windows(expected, 16)
    starts = set(itertools.accumulate(map(len, expected)))
    assert all(part._tokens.start in starts for part in source.split(*[1] * 9)[1:])


@pytest.mark.parametrize("name", ["Megatron", "nanoGPT", "datatrove", "OLMo"])
def test_a_split_keeps_every_document_in_exactly_one_part(name, tmp_path):
    arguments = write(tmp_path, name)
    parts = Tokens(tmp_path / "*", **arguments).split(7, 0, 2, 1)
    assert list(map(len, parts)) == [42, 0, 12, 6]
    assert [each for part in parts for each in lists(part)] == [each.tolist() for each in DOCUMENTS]
    assert reader_for(parts[2]).lengths().tolist() == list(map(len, DOCUMENTS[42:54]))
    assert lists(parts[2].split(1, 1)[1]) == lists(parts[2])[6:]

    first, rest = Tokens(tmp_path / "*", 8, positions=True, **arguments).split(0.5, 0.5)
    parts, ends = [first, *rest.split(3, 2)], [0, *itertools.accumulate(map(len, DOCUMENTS))]
    cuts = [0, *(ends.index(part._tokens.stop) for part in parts)]
    assert cuts == pytest.approx([0, 30, 48, 60], abs=4 if name == "nanoGPT" else 0)
    for part, (start, stop) in zip(parts, itertools.pairwise(cuts), strict=True):
        assert loaded(part) == windows(DOCUMENTS[start:stop], 8)
    assert len({reader_for(part).fingerprint() for part in parts}) == 3


def test_a_split_warns_if_it_may_cut_a_document_or_leaves_a_part_empty(tmp_path):
    source = Tokens(write_bare(tmp_path / "a", [np.arange(100)]), 10, dtype="uint16")
    with pytest.warns(FeedlineWarning, match="may cut a document"):
        assert [part[0][0][0] for part in source.split(3, 1)] == [0, 75]
    with pytest.warns(FeedlineWarning, match="Part 1 of split"):
        assert len(Tokens(write_megatron(tmp_path / "b", DOCUMENTS), 10).split(999, 1)[1]) == 0
    for shares in (), (0, 0), (1, -1), ("9,1",), ([9, 1],), (1, float("nan")):
        with pytest.raises(ConfigError, match=r"like split\(969, 30, 1\)"):
            source.split(*shares)


def test_a_blend_is_filled_on_threads_in_its_shares(tmp_path):
    sources = [Tokens(write_megatron(tmp_path / str(id), [np.full(3000, id)]), 4) for id in (1, 2)]
    blend = feedline.Mix(sources, [75, 25], length=512)
    assert "2 thread(s)" in Loader(blend, 8, num_workers=2).explain()
    assert sum(window[0][0] == 2 for window in loaded(blend, shuffle=True)) == 128


def test_a_state_follows_the_data_wherever_it_lies_and_no_other(tmp_path):
    state = Loader(Tokens(write_megatron(tmp_path / "a", DOCUMENTS), 8), 4).state_dict()
    Loader(Tokens(files.write_llmc(tmp_path / "moved", DOCUMENTS), 8), 4).load_state_dict(state)
    with pytest.raises(StateError):
        Loader(Tokens(write_megatron(tmp_path / "b", DOCUMENTS[::-1]), 8), 4).load_state_dict(state)


def test_states_keep_their_fingerprints(tmp_path):
    path = write_megatron(tmp_path / "a", [np.arange(5), np.arange(9)])
    assert reader_for(Tokens(path, 4)).fingerprint() == "tokens:95a843dbe71a3741"
    assert reader_for(Tokens(path)).fingerprint() == "tokens:2142a52dc8883fd9"


def test_a_scan_is_kept_for_other_ranks_and_never_for_other_data(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(listing, "_WORTH_CACHING_TOKENS", 0)
    path, expected = files.write_numpy(tmp_path / "a", DOCUMENTS), [each.tolist() for each in DOCUMENTS]
    source = Tokens(path, eos=EOS)
    (kept,) = (cache / "packing-v1").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(listing.ListedDocuments, "_list", None)
        assert lists(Tokens(path, eos=EOS)) == lists(pickle.loads(pickle.dumps(source))) == expected
    good = kept.read_bytes()
    for bad in b"", good[:-8], good[:200] + b"\1" + good[201:]:
        kept.unlink()
        kept.write_bytes(bad)
        assert lists(Tokens(path, eos=EOS)) == expected
    assert len(Tokens(path, eos=int(DOCUMENTS[0][0]))) == 2
    files.write_numpy(tmp_path / "a", DOCUMENTS[::-1])
    os.utime(path, (1, 1))
    assert lists(Tokens(path, eos=EOS)) == expected[::-1]
    with pytest.raises(OSError, match="has changed"):
        source[0]


def test_a_trillion_tokens_start_with_a_few_reads_of_each_file_and_keep_none_open(tmp_path, monkeypatch):
    count, each = 200, 5 * 10**9
    index = files.megatron_index(np.full(5000, each // 5000))
    (tmp_path / "index").write_bytes(index)
    for number in range(count):
        (tmp_path / f"{number:03}.idx").hardlink_to(tmp_path / "index")
        with open(tmp_path / f"{number:03}.bin", "wb") as file:
            file.truncate(2 * each)
    sizes, read = [], feedline.storage.Storage.read
    monkeypatch.setattr(feedline.storage.Storage, "read", lambda *its: sizes.append(its[3] - its[2]) or read(*its))
    before = len(os.listdir("/dev/fd"))
    source = Tokens(tmp_path / "*.bin", 4096, positions=True)
    assert len(source) == (10**12 - 1) // 4096
    assert sum(sizes) < count * 10_000
    with Loader(source.split(969, 30, 1)[0], 2, True, topology=feedline.Topology(1023, 1024)) as loader:
        loader.skip(100_000)
        assert next(iter(loader))[2].shape == (2, 4096)
    assert len(os.listdir("/dev/fd")) <= before
    assert source[10**6 // 4096][2][10**6 % 4096 - 1 :][:2].tolist() == [10**6 % 4096 - 1, 0]


def test_a_split_does_not_search_a_trillion_tokens_for_a_wrong_eos(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_LONGEST_SEARCH_TOKENS", 100)
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(2 * 10**12)
    with pytest.raises(ConfigError, match="eos=7 is not among"):
        Tokens(tmp_path / "a.bin", 8, dtype="uint16", eos=EOS).split(9, 1)


def test_a_longer_blend_begins_with_the_same_batches(tmp_path):
    sources = Tokens(write_megatron(tmp_path / "a", DOCUMENTS), 4).split(1, 1)
    short, long = (loaded(feedline.Mix(sources, [70, 30], length=length), shuffle=True) for length in (600, 1500))
    assert short[:512] == long[:512]  # The shorter one meets its shares anew in its last, partial block of 256.
