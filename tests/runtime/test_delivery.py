import gc
import sys

import pytest
import torch
from support.common import augment, eventually, rows
from torchvision import transforms as T

import feedline
from feedline.runtime import batching
from feedline.runtime.buffers import Buffers

BIG = (1 << 18,), torch.float32


def first(dataset, **options):
    return next(iter(feedline.Loader(dataset, 6, **options)))


@pytest.mark.filterwarnings("ignore:.*which is slower")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "route", [{}, {"collate_fn": lambda samples: torch.utils.data.default_collate(samples)}], ids=["native", "own code"]
)
def test_dtype_and_memory_format_equal_a_conversion_afterwards(folder, dtype, channels_last, route):
    source = feedline.ImageFolder(folder, augment())
    images, labels = first(source, dtype=dtype, channels_last=channels_last, **route)
    torch.testing.assert_close(images, first(source)[0].to(dtype), rtol=0, atol=0)
    assert images.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    assert labels.dtype == torch.int64


def test_dtype_casts_only_the_floating_tensors_of_the_inputs():
    inputs = {"x": torch.ones(2), "ids": torch.ones(2, dtype=torch.int32)}
    cast, target = first([(inputs, torch.ones(1))] * 6, dtype="bfloat16", num_workers=0)
    assert (cast["x"].dtype, cast["ids"].dtype, target.dtype) == (torch.bfloat16, torch.int32, torch.float32)
    assert first([inputs] * 6, dtype="float16", num_workers=0)["x"].dtype == torch.float16


def test_a_batch_transform_sees_full_precision_and_keeps_the_native_path(folder):
    def doubled(images, labels):
        assert images.dtype == torch.float32
        return images * 2, labels + torch.randint(10**6, ())

    source = feedline.ImageFolder(folder, augment())
    options = {"batch_transform": doubled, "dtype": torch.float16}
    images, labels = first(source, **options)
    assert torch.equal(images, (first(source)[0] * 2).half())
    assert torch.equal(labels, first(source, num_workers=0, **options)[1])
    assert not torch.equal(labels, first(source, seed=1, **options)[1])
    assert "thread(s)" in feedline.Loader(source, 6, **options).explain()


def test_every_tensor_goes_to_the_device():
    batch, valid = first([{"x": torch.ones(2), "name": "a"}], device="meta", pad="mask", num_workers=0)
    assert (batch["x"].is_meta, valid.is_meta, batch["name"]) == (True, True, ["a"] * 6)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_a_gpu_pinning_is_skipped_and_cuda_is_refused():
    assert first(range(6), pin_memory=True, num_workers=0).tolist() == list(range(6))
    with pytest.raises(feedline.ConfigError, match="no CUDA device"):
        first(range(6), device="cuda")


@pytest.mark.parametrize(
    "keep",
    [lambda t: t[3:9], torch.Tensor.detach, lambda t: t.numpy()[::2], torch.Tensor.untyped_storage, torch.to_dlpack],
    ids=["slice", "detach", "numpy", "storage", "dlpack"],
)
def test_memory_is_reused_only_once_nothing_can_reach_it(keep):
    buffers = Buffers()
    tensor = buffers.empty(*BIG)
    address, kept = tensor.data_ptr(), keep(tensor)
    del tensor
    gc.collect()
    other = buffers.empty(*BIG)
    assert other.data_ptr() != address
    del kept
    assert buffers.empty(*BIG).data_ptr() == address


def test_a_long_run_uses_only_a_few_buffers(folder):
    loader = feedline.Loader(feedline.ImageFolder(folder, augment(128)), 8, num_workers=1)
    assert len({images.data_ptr() for _ in range(10) for images, _ in loader}) <= 6


@pytest.fixture
def started(monkeypatch):
    """The (epoch, position) of every native batch that was begun."""
    begun, begin = [], batching.NativeBatch.__init__

    def noting(self, work, buffers, step):
        begun.append((step.epoch, step.begin))
        begin(self, work, buffers, step)

    monkeypatch.setattr(batching.NativeBatch, "__init__", noting)
    return begun


def test_the_next_epoch_is_started_before_it_is_asked_for_and_not_again(started):
    with feedline.Loader(feedline.Fake(29, (3, 512, 512)), 10, True, num_workers=1) as loader:
        list(loader)
        assert eventually(lambda: (1, 10) in started)
        assert loader.state_dict()["epoch"] == 0
        loader.set_epoch(1)
        list(loader)
    assert started.count((1, 0)) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: setattr(loader.dataset.transform.transforms[0], "size", (9, 9)),
        lambda loader: setattr(loader.dataset.transform.transforms[3], "mean", (0, 0, 0)),
        lambda loader: setattr(loader.dataset, "transform", T.Compose([T.CenterCrop(5), T.ToTensor()])),
        lambda loader: loader.set_epoch(7),
    ],
    ids=["size", "mean", "transform", "epoch"],
)
def test_a_change_between_epochs_applies_from_the_first_batch(folder, change):
    used, unused = (feedline.Loader(feedline.ImageFolder(folder, augment()), 10, True) for _ in range(2))
    list(used)
    unused.set_epoch(1)
    change(used), change(unused)
    assert [rows(batch) for batch in used] == [rows(batch) for batch in unused]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"channels_last": True}], ids=str)
def test_a_batch_is_no_view_so_it_can_be_detached_in_place(folder, options):
    assert first(feedline.ImageFolder(folder, augment(128)), **options)[0].detach_().shape == (6, 3, 128, 128)


def test_freeing_a_batch_runs_no_python_code_that_could_swallow_a_ctrl_c():
    buffers, calls = Buffers(), []
    batch = buffers.empty((1 << 20,), torch.uint8)
    address = batch.data_ptr()
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    del batch
    sys.setprofile(None)
    assert calls == []
    assert len(buffers._idle) == 1
    assert buffers.empty((1 << 20,), torch.uint8).data_ptr() == address
