import logging

import pytest
import torch
from support.common import augment, global_batches, on_ranks, rows, write_folder
from support.user_code import Calls
from torchvision import transforms as T

import feedline
from feedline import Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower")
BAD = [0, 7, 8, 21]
GOOD = [index for index in range(24) if index not in BAD]


@pytest.fixture(
    params=[augment(), T.ToTensor(), T.Compose([augment(), T.GaussianBlur(3)])], ids=["native", "any size", "own code"]
)
def damaged(request, tmp_path):
    source = feedline.ImageFolder(write_folder(tmp_path, 24, size=(40, 30)), request.param)
    half, empty, text, deleted = (tmp_path / f"{index:03}/image.jpg" for index in BAD)
    half.write_bytes(half.read_bytes()[:900])
    empty.write_bytes(b"")
    text.write_text("<html>404</html>")
    deleted.unlink()
    return source


def test_stand_ins_are_the_same_at_any_world_size_and_leave_good_samples_alone(damaged):
    options = {"global_batch_size": 12, "on_error": "replace"}
    reference = global_batches(on_ranks(damaged, 1, num_workers=0, **options), 2)
    assert global_batches(on_ranks(damaged, 2, num_workers=2, **options), 2) == reference
    loader = Loader(damaged, 1, num_workers=0)
    loader.skip(9)
    assert rows(next(iter(loader))) == [reference[0][9]]
    assert {label for _, labels in Loader(damaged, **options) for label in labels.tolist()} == set(GOOD)


def test_evaluation_masks_stand_ins_out(damaged):
    loaders = on_ranks(damaged, 2, batch_size=5, pad="mask", on_error="replace")
    seen = [labels[valid] for loader in loaders for (_, labels), valid in loader]
    assert sorted(torch.cat(seen).tolist()) == GOOD


def test_each_bad_file_is_logged_once_and_counted(damaged, caplog):
    loader = Loader(damaged, 6, True, on_error="replace", max_errors=4)
    with caplog.at_level(logging.WARNING, "feedline"):
        list(loader), list(loader)
    assert [sum(f"{index:03}/image.jpg" in message for message in caplog.messages) for index in BAD] == [1] * 4
    stats = loader.stats()
    assert stats["wait_seconds"] > 0
    assert stats.items() >= {"batches": 8, "samples": 48, "replaced": 8, "errors": 4}.items()


def test_one_bad_sample_past_the_cap_is_an_error(damaged):
    with pytest.raises(feedline.SampleError, match=r"021/image\.jpg.*bad sample 4 .* max_errors=3"):
        list(Loader(damaged, 6, on_error="replace", max_errors=3))


class InBulk(Calls):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("kind", [Calls, InBulk])
def test_a_seed_keeps_its_stand_ins_for_the_users_own_code(kind):
    (batch,) = Loader(kind(8, lambda index: index if index % 3 else {}[index]), 8, on_error="replace", num_workers=1)
    assert batch.tolist() == [5, 1, 2, 1, 4, 5, 4, 7]


def test_a_sample_of_weight_zero_never_stands_in():
    source = feedline.Weighted(Calls(50, lambda index: 1 // index * index or index), [1, 1] + [0] * 48)
    assert next(iter(Loader(source, 50, on_error="replace", num_workers=0))).tolist() == [1] * 50


def test_a_source_with_nothing_good_is_an_error():
    with pytest.raises(feedline.SampleError, match=r"division by zero.*stand-ins failed too"):
        list(Loader(Calls(9, lambda index: 1 / 0), 2, on_error="replace", num_workers=0))


@pytest.mark.parametrize("error", [ConnectionResetError, TimeoutError, MemoryError])
def test_a_passing_fault_is_not_replaced(error):
    def read(index):
        if index == 1:
            raise error
        return index

    with pytest.raises(error):
        list(Loader(Calls(9, read), 2, on_error="replace", num_workers=0))


@pytest.mark.parametrize(
    ("options", "message"), [({"on_error": "skip"}, "on_error='skip'"), ({"max_errors": 3}, "no effect")]
)
def test_a_bad_setting_is_refused(options, message):
    with pytest.raises(feedline.ConfigError, match=message):
        Loader(range(3), 1, **options)
