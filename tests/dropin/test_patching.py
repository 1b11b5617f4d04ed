"""Each test fails if torch changes a private part that the patches lean on, or if they reach a stock loader."""

import os

import pytest
from PIL import Image, JpegImagePlugin
from support.dropin import Photos, Stock, all_fast, installed, observe
from support.user_code import Calls
from torch.utils.data import default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

import feedline
from feedline.dropin.fetching import FastFetcher, FetchContext


def test_only_a_marked_loader_gets_the_fast_fetcher():
    assert isinstance(iter(feedline.DataLoader([1]))._dataset_fetcher, FastFetcher)
    stock = iter(Stock([1]))
    assert type(stock._dataset_fetcher).__module__ == "torch.utils.data._utils.fetch"
    assert stock._collate_fn is default_collate


def test_another_librarys_iterator_is_left_alone():
    class Foreign(_BaseDataLoaderIter):
        pass

    assert Foreign(feedline.DataLoader([1], num_workers=1))._collate_fn is default_collate


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_loader_on_the_same_dataset_is_unaffected(folder, cache, workers):
    path = Photos(folder).paths[0]
    dataset = Calls(2, lambda _: type(Image.open(path)) is JpegImagePlugin.JpegImageFile)
    ours = feedline.DataLoader(dataset, num_workers=workers)
    list(ours)
    stats = ours.stats()
    assert list(Stock(dataset, None, num_workers=workers)) == [True, True]
    assert ours.stats() == stats


def test_a_persistent_worker_hears_of_the_end_of_an_epoch_and_goes_on(monkeypatch):
    ends = []
    monkeypatch.setattr(FetchContext, "end_epoch", lambda context: ends.append(os.getpid()))
    loader = feedline.DataLoader(Calls(6, lambda _: len(ends)), None, num_workers=2, persistent_workers=True)
    assert [list(loader) for _ in range(3)] == [[0] * 6, [1] * 6, [2] * 6]
    assert ends == []


@pytest.mark.parametrize("workers", [0, 2])
def test_install_covers_the_loaders_that_are_built_afterwards(folder, workers):
    def build(kind):
        return kind(Photos(folder), 5, True, num_workers=workers)

    earlier, expected = observe(build, Stock)
    with installed():
        feedline.install()
        later, seen = observe(build, Stock)
        assert seen == expected
        assert type(later) is Stock
        assert feedline.DataLoader.stats(later) == all_fast(24)
        assert type(earlier.timeout) is int
