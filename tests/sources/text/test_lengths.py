"""Lengths and packings are found once, and are never taken for those of other data."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.documents import Lines, numbered_documents, sequences_in

from feedline import ConfigError, FeedlineWarning, Packed
from feedline.sources.text import packed as packed_module

COUNT = 200
OUTSIDE = []


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "text").write_bytes(b"\n".join(b"a" * (1 + index % 7) for index in range(COUNT)))
    (tmp_path / "log").touch()
    return Lines(tmp_path / "text", str(tmp_path / "log"))


class Held:
    def __init__(self, samples, transform=lambda sample: sample):
        self.samples, self.transform, self.lock, self.me = samples, transform, threading.Lock(), self

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.transform(self.samples[index])


class Outside:
    def __len__(self):
        return len(OUTSIDE)

    def __getitem__(self, index):
        return OUTSIDE[index]


def test_one_rank_measures_and_shows_its_progress(lines, capsys):
    with ThreadPoolExecutor(3) as ranks:
        assert len(set(map(len, ranks.map(lambda _: Packed(Lines(lines.path, lines.log), 16), range(3))))) == 1
    Packed(lines, 32)
    assert lines.reads() == COUNT + 4 * 16
    assert capsys.readouterr().err.count("samples of the Lines: 200 of 200.") == 1


def test_a_file_that_was_edited_is_measured_again(lines):
    Packed(lines, 16)
    time.sleep(0.02)
    lines.path.write_bytes(lines.path.read_bytes().replace(b"\naa\naaa\n", b"\naaa\naa\n", 1))
    assert sequences_in(Packed(lines, 16)) == sorted(map(list, lines.path.read_bytes().splitlines()))


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_data_that_differs_in_one_sample_or_in_its_code_is_measured_again(form, capsys):
    def tokens(first_of_second=0, **options):
        samples = numbered_documents([3] * COUNT)
        samples[1] = samples[1][first_of_second:]
        return Packed(Held([form(each) for each in samples], **options), 16).stats()["tokens"]

    def without(token):
        return lambda sample: [int(each) for each in sample if each != token]

    assert [tokens(), tokens(), tokens(1)] == [600, 600, 599]
    assert capsys.readouterr().err.count("200 of 200") == 2
    assert [tokens(transform=without(0)), tokens(transform=without(5))] == [600, 599]


def test_the_order_within_a_set_does_not_count(capsys):
    orders = [set(each) for each in ([0, 8], [8, 0])]
    assert list(orders[0]) != list(orders[1])
    for stop_words in orders:
        dataset = Held([[1]])
        dataset.stop_words = stop_words
        Packed(dataset, 16)
    assert capsys.readouterr().err.count("1 of 1") == 1


def test_a_dataset_that_cannot_be_hashed_is_measured_at_every_start(cache):
    dataset = Held(numbered_documents([3, 2]))
    for _ in range(20_000):
        dataset.me = [dataset.me]
    with pytest.warns(FeedlineWarning, match="The Held cannot be told from other data"):
        assert sequences_in(Packed(dataset, 16)) == dataset.samples
    assert not list(cache.rglob("*.lengths"))


def test_a_rewritten_memory_map_is_measured_again(tmp_path):
    def tokens():
        return Packed(Held(np.load(tmp_path / "rows.npy", mmap_mode="r"), np.trim_zeros), 16).stats()["tokens"]

    rows = np.ones((COUNT, 4), np.uint16)
    np.save(tmp_path / "rows.npy", rows)
    assert tokens() == 800
    rows[100, -1] = 0
    time.sleep(0.02)
    np.save(tmp_path / "rows.npy", rows)
    assert tokens() == 799


def test_a_change_that_cannot_be_seen_is_an_error_and_the_next_start_measures_again():
    OUTSIDE[:] = numbered_documents([3] * COUNT)
    Packed(Outside(), 16)
    OUTSIDE[:] = numbered_documents([4] * COUNT)
    assert Packed(Outside(), 16).stats()["tokens"] == 800
    OUTSIDE[1].pop()
    with pytest.raises(ConfigError, match=r"sample 1 was packed as 4 tokens and has 3.*make a new Packed"):
        list(Packed(Outside(), 16))
    assert sequences_in(Packed(Outside(), 16)) == OUTSIDE


def test_a_packing_is_kept_in_a_versioned_file_and_a_damaged_one_is_built_again(cache, monkeypatch):
    samples = numbered_documents([3, 1, 2])
    Packed(samples, 4)
    (file,) = (cache / "packing-v1").iterdir()
    golden = b"feedline ints 1\n" + np.array([1440558508, 3, 0, 2, 3, 0, 1, 2], "<i8").tobytes()
    assert (file.name, file.read_bytes()) == ("c4ab17673c8df7d7c526e4d48119148d.rows", golden)
    for damaged in b"", golden[:-8], golden[:-3], golden[:-8] + b"\7" + golden[-7:], golden.replace(b"1\n", b"2\n"):
        file.write_bytes(damaged)
        assert sequences_in(Packed(samples, 4)) == samples
        assert file.read_bytes() == golden
    monkeypatch.setattr(packed_module, "pack", None)
    assert sequences_in(Packed(samples, 4)) == samples


def test_the_cache_keeps_to_its_limit_and_need_not_be_writable(cache, monkeypatch):
    samples = numbered_documents([3] * 100)
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "12000")
    for length in range(10, 20):
        Packed(samples, length)
    assert 2000 < sum(file.stat().st_size for file in (cache / "packing-v1").iterdir()) < 3100
    (cache / "file").touch()
    monkeypatch.setenv("FEEDLINE_CACHE", str(cache / "file"))
    assert sequences_in(Packed(Held(samples), 16)) == samples
