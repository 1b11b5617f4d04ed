"""`Arrays` and `TensorDataset`, against a stock DataLoader and torchvision's own transforms."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from support.arrays import assert_native_and_equal, contents, pixels
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset
from torchvision import transforms as T
from torchvision.transforms import v2

import feedline
from feedline import Arrays, ConfigError, Loader
from feedline.sources.adapters import reader_for

NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.3, 0.7, 0.11])
SCALE = v2.ToDtype(torch.float32, scale=True)
LABELS = np.arange(19)


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(1).normal(0, 3, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "i2", "u2", "i4", "i8", "f2", "f4", "f8", "c8", ">i4", ">f8"])
@pytest.mark.parametrize("shape", [(), (3,), (2, 600)])
def test_numpy_dtypes_arrive_unchanged(dtype, shape):
    array = (pixels(19, *shape) % 100).astype(dtype)
    assert_native_and_equal(Arrays(array, LABELS))
    assert np.array_equal(next(iter(Loader(Arrays(array), 19))).numpy(), array)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.int64, torch.complex64])
def test_tensors_arrive_as_from_a_tensor_dataset(dtype):
    tensors = torch.from_numpy(floats(19, 600)).to(dtype), torch.arange(19)
    assert_native_and_equal(Arrays(*tensors), TensorDataset(*tensors))
    assert_native_and_equal(TensorDataset(*tensors))
    assert_native_and_equal(TensorDataset(tensors[0][:, ::2]))


@pytest.mark.parametrize(
    "view",
    [np.asfortranarray, lambda a: a[::-1, ::-2], lambda a: a.swapaxes(1, 2), lambda a: np.broadcast_to(a[0], a.shape)],
)
def test_any_order_in_memory_is_read_right(view):
    array = view(floats(19, 20, 30))
    assert_native_and_equal(Arrays(array, LABELS), TensorDataset(torch.tensor(array.copy()), torch.tensor(LABELS)))


def test_large_rows_of_joined_arrays_land_in_their_own_places():
    array = floats(19, 600)
    joined = ConcatDataset([Arrays(array[:9], LABELS[:9]), Arrays(array[9:], LABELS[9:])])
    for values, labels in Loader(joined, 8, shuffle=True):
        assert np.array_equal(values.numpy(), array[labels.numpy()])


CASES = {
    "grey": (pixels(19, 9, 7), np.asarray, [T.ToTensor(), T.Normalize([0.1], [0.3])]),
    "colour": (pixels(19, 9, 7, 3), np.asarray, [T.ToTensor(), NORMALIZE]),
    "strided": (pixels(19, 9, 14, 3)[:, :, ::2], np.asarray, [v2.ToImage(), SCALE]),
    "through PIL": (pixels(19, 9, 7, 3), np.asarray, [T.ToPILImage(), T.Resize(5), T.ToTensor()]),
    "made PIL": (pixels(19, 9, 7, 3), Image.fromarray, [T.CenterCrop(5), T.ToTensor()]),
    "uint8 tensors": (torch.from_numpy(pixels(19, 3, 9, 7)), torch.clone, [SCALE, NORMALIZE]),
    "uint8 tensors, cropped": (torch.from_numpy(pixels(19, 1, 9, 7)), torch.clone, [v2.CenterCrop(4), SCALE]),
    "uint8 vectors": (pixels(19, 300), torch.tensor, [SCALE]),
    "float tensors": (torch.from_numpy(floats(19, 3, 9, 7)), torch.clone, [NORMALIZE]),
    "halves": (floats(19, 3, 9, 7, dtype="f2"), torch.tensor, [v2.Normalize([0.1], [0.3]), SCALE]),
    "doubles": (floats(19, 3, 9, 7, dtype="f8"), torch.tensor, [SCALE, NORMALIZE]),
    "float images": (floats(19, 9, 7, 3), np.copy, [T.ToTensor(), NORMALIZE]),
    "in place": (torch.from_numpy(floats(19, 1, 9, 7)), torch.clone, [T.Normalize([0.1], [0.3], inplace=True)]),
}


@pytest.mark.parametrize("case", CASES)
def test_known_transforms_run_natively_and_equal_torchvision_to_the_bit(case):
    array, form, steps = CASES[case]
    transform = T.Compose(steps)
    expected = [(transform(form(row)), label) for row, label in zip(array, LABELS, strict=True)]
    dataset = Arrays(array, LABELS, transform=transform)
    assert_native_and_equal(dataset, expected)
    assert_native_and_equal(Arrays(array, transform=transform), [image for image, _ in expected])
    assert contents(DataLoader(dataset, 8)) == contents(DataLoader(expected, 8))
    collated = Loader(dataset, 8, num_workers=0, collate_fn=lambda samples: torch.utils.data.default_collate(samples))
    with pytest.warns(feedline.FeedlineWarning, match="collate_fn"):
        assert contents(collated) == contents(DataLoader(expected, 8))


@pytest.mark.parametrize("case", ["colour", "float tensors", "float images"])
def test_dtype_and_channels_last_apply_to_the_inputs_alone(case):
    array, _, steps = CASES[case]
    dataset = Arrays(array, floats(19), transform=T.Compose(steps))
    images, targets = next(iter(Loader(dataset, 8, dtype=torch.bfloat16, channels_last=True)))
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert (images.dtype, targets.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(images, next(iter(DataLoader(dataset, 8)))[0].bfloat16())


@pytest.mark.parametrize("array", [floats(19, 4), torch.ones(19, 4)])
def test_own_code_gets_a_copy_of_the_arrays_own_kind(array):
    def double(row):
        assert type(row) is type(array)
        row *= 2
        return row

    expected = torch.as_tensor(array) * 2
    with pytest.warns(feedline.FeedlineWarning, match="slower"):
        assert torch.equal(torch.cat(list(Loader(Arrays(array, transform=double), 8, num_workers=0))), expected)
    assert torch.equal(torch.as_tensor(array) * 2, expected)


def test_strings_are_collated_as_by_a_dataloader():
    with pytest.warns(feedline.FeedlineWarning, match="array 1 is not"):
        [(_, names)] = Loader(Arrays(LABELS[:2], np.array(["a", "b"], object)), 2, num_workers=0)
    assert list(names) == ["a", "b"]


def test_an_edit_between_epochs_shows_from_the_first_batch():
    array = np.zeros((64, 1 << 16), np.float32)
    with Loader(Arrays(array), 32, num_workers=2) as loader:
        for value in range(3):
            array[:] = value
            assert all((batch == value).all() for batch in loader)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[100:, 7:], lambda a: np.asarray(a)[::-3].T])
def test_a_memmap_is_pickled_by_reference(tmp_path, view):
    np.save(tmp_path / "a.npy", floats(300, 400))
    dataset = Arrays(view(np.load(tmp_path / "a.npy", mmap_mode="r")))
    copy = pickle.loads(pickle.dumps(dataset))
    assert len(pickle.dumps(copy)) < 1000
    assert not reader_for(copy).filler().in_memory
    assert_native_and_equal(copy, torch.tensor(view(floats(300, 400)).copy()), 100)


def test_a_mapped_file_that_was_replaced_is_refused_and_private_edits_survive(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(9))
    private = np.load(tmp_path / "a.npy", mmap_mode="c")
    private[4] = 7
    assert pickle.loads(pickle.dumps(Arrays(private)))[4] == 7
    pickled = pickle.dumps(Arrays(np.load(tmp_path / "a.npy", mmap_mode="r")))
    np.save(tmp_path / "a.npy", np.ones(9))
    with pytest.raises(ConfigError, match="has changed"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((), "no arrays"),
        ((LABELS, LABELS[1:]), r"lengths \[19, 18\]"),
        ((LABELS, T.ToTensor()), "transform="),
        ((np.array(3),), "single value"),
        (([[1], [1, 2]],), "several shapes"),
        ((np.ma.array([1, 2], mask=[0, 1]),), "masked"),
        ((torch.empty(3, device="meta"),), "is on meta"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    with pytest.raises(ConfigError, match=message):
        Arrays(*arrays)


def test_the_fingerprint_is_pinned_and_names_the_values_whatever_holds_them():
    array = np.arange(100 * 2000, dtype=np.int32).reshape(100, 40, 50)
    tensor = torch.from_numpy(array)
    same = Arrays(array), Arrays(np.asfortranarray(array)), Arrays(array.astype(">i4")), TensorDataset(tensor)
    assert {reader_for(dataset).fingerprint() for dataset in same} == {"arrays:7316e99f724fad4c"}
    state = Loader(Arrays(array), 8).state_dict()
    for other in array[::-1], array.view(np.float32), array.reshape(100, 50, 40):
        with pytest.raises(feedline.StateError):
            Loader(Arrays(other), 8).load_state_dict(state)


def test_a_memmap_whose_file_was_replaced_is_pickled_with_the_values_it_maps(tmp_path):
    values = np.zeros((1000, 4), np.float32)
    np.save(tmp_path / "x.npy", values)
    source = feedline.Arrays(np.load(tmp_path / "x.npy", mmap_mode="r"))
    values[1] = 9
    np.save(tmp_path / "y.npy", values)
    (tmp_path / "y.npy").replace(tmp_path / "x.npy")
    assert not pickle.loads(pickle.dumps(source))[1].any()


def test_a_transform_that_works_in_place_leaves_an_object_array_alone():
    lists = np.array([[1], [2, 3]], object)
    feedline.Arrays(lists, transform=lambda row: row.append(0))[0]
    assert lists[0] == [1]


def test_a_timm_recipe_takes_numpy_images_natively():
    import timm.data

    source = Arrays(np.zeros((4, 20, 20, 3), np.uint8), transform=timm.data.create_transform(16, is_training=True))
    assert next(iter(Loader(source, 4))).shape == (4, *source[0].shape) == (4, 3, 16, 16)
