"""A `datasets.Dataset` guards a loader's state, and gives its lengths without being read."""

import datetime

import datasets
import numpy as np
import pytest
from support.documents import numbered_documents, sequences_in
from torch.utils.data import ConcatDataset, Subset

import feedline
from feedline.sources import datasets_internals

DOCUMENTS = numbered_documents([1 + index * 5 % 11 for index in range(60)])
VIEWS = {
    "whole": lambda dataset: dataset,
    "a range": lambda dataset: dataset.select(range(7, 40)),
    "selected": lambda dataset: dataset.select([50, 3, 9, 4]),
    "shuffled and filtered": lambda dataset: dataset.shuffle(seed=1).filter(lambda row: row["number"] % 3),
    "joined": lambda dataset: datasets.concatenate_datasets([dataset.select([9, 2]), dataset.select(range(20, 30))]),
    "columns changed": lambda dataset: dataset.remove_columns("labels").add_column("labels", DOCUMENTS),
    "as tensors": lambda dataset: dataset.shuffle(seed=2).with_format("torch"),
    "without labels": lambda dataset: dataset.with_format("numpy", columns=["input_ids"]),
}


def made(samples=DOCUMENTS):
    labels = [[-100, -100, *each[2:]][: len(each)] for each in samples]
    return datasets.Dataset.from_dict({"input_ids": samples, "labels": labels, "number": range(len(samples))})


def state_of(dataset):
    return feedline.Loader(dataset, 4).state_dict()


@pytest.mark.parametrize("view", VIEWS)
def test_packing_and_grouping_make_no_rows(view, monkeypatch):
    dataset = VIEWS[view](made())
    rows = list(dataset)
    expected = feedline.Packed(rows, 16)
    grouped = list(feedline.Loader(rows, 4, group_by=[len(row["input_ids"]) for row in rows]).batch_sampler)
    monkeypatch.setattr(datasets.Dataset, "_getitem", None)
    for source in dataset, ConcatDataset([Subset(dataset, range(2)), Subset(dataset, range(2 - len(rows), 0))]):
        packed = feedline.Packed(source, 16)
        assert sequences_in(packed) == sequences_in(expected)
        assert sequences_in(packed, "labels") == sequences_in(expected, "labels")
        assert list(feedline.Loader(source, 4, group_by="length").batch_sampler) == grouped


def test_a_transform_decides_the_tokens():
    for added in [900], [900, 901]:
        dataset = made().with_transform(lambda rows, added=added: {"input_ids": [x + added for x in rows["input_ids"]]})
        assert sequences_in(feedline.Packed(dataset, 16)) == [each + added for each in DOCUMENTS]
    cut = made().with_transform(lambda rows: {"input_ids": [range(12 - len(each)) for each in rows["input_ids"]]})
    (batch, *_) = feedline.Loader(cut, 4, group_by="input_ids").batch_sampler
    assert [len(DOCUMENTS[index]) for index in batch] == [1] * 4


def test_a_column_can_be_named_or_passed():
    dataset = datasets.Dataset.from_dict({"length": [2, 9, 1], "text": ["éé", "a", "abc"], "gap": [1, None, 2]})
    for group_by, order in ("length", [1, 0, 2]), (dataset["length"], [1, 0, 2]), ("text", [2, 0, 1]):
        assert list(feedline.Loader(dataset, 1, group_by=group_by).sampler) == order
    with pytest.raises(feedline.ConfigError, match="no number for sample 1"):
        feedline.Loader(dataset, 1, group_by="gap")
    with pytest.raises(feedline.ConfigError, match=r"group_by='size' names nothing.*'length', 'text'"):
        feedline.Loader(dataset, 1, group_by="size")


def test_a_state_is_for_the_same_rows_wherever_they_lie_and_however_they_are_shown(tmp_path):
    state = state_of(made())
    made().save_to_disk(tmp_path, num_shards=3)
    for same in datasets.load_from_disk(tmp_path), made().with_format("torch"), made().with_transform(print):
        feedline.Loader(same, 4).load_state_dict(state)
    edited = [[0] if index == 41 else each for index, each in enumerate(DOCUMENTS)]
    for other in made(edited), made().shuffle(seed=0), made().map(lambda row: {"number": 0}):
        with pytest.raises(feedline.StateError, match="source was 'datasets:"):
            feedline.Loader(other, 4).load_state_dict(state)


def test_the_fingerprint_never_changes():
    columns = {
        "ids": [[1, 2], None, []],
        "text": ["é", "", None],
        "turns": [[{"role": "user", "score": 0.5}], [], [{"role": "tool", "score": None}]],
        "image": [{"bytes": b"\0\1", "path": "/data/a.png"}] * 3,
        "is_kept": [True, False, True],
        "day": [datetime.date(2020, 1, 2)] * 3,
        "nothing": [None] * 3,
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    assert state_of(dataset.select([2, 0]))["source"] == "datasets:cab6a254f108cd12"


@pytest.mark.parametrize("rows", [0, 1, 63, 65, 1000])
def test_the_fingerprint_goes_through_every_row_once(rows):
    assert sorted(row for span in datasets_internals._spread(rows) for row in range(*span)) == list(range(rows))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: Subset(x, range(9)), lambda x: feedline.Mix([x, range(5)])])
def test_a_state_from_the_release_that_did_not_know_the_dataset_still_loads(wrap):
    earlier = feedline.Loader(wrap(range(60)), 4, shuffle=True)
    earlier.skip(2)
    loader = feedline.Loader(wrap(datasets.Dataset.from_dict({"x": np.arange(60)})), 4, shuffle=True)
    loader.load_state_dict(earlier.state_dict())
    assert loader.state_dict()["position"] == 8
    assert loader.state_dict()["source"] != earlier.state_dict()["source"]
