"""Batches in shared buffers: they equal what torch would deliver, never change while held, and cost bounded memory."""

import gc
import io
import multiprocessing
import os
import pickle
import resource
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support.forked import Forked
from support.user_code import Calls
from torch.multiprocessing.reductions import shared_cache
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors

from feedline import Loader, WorkerError
from feedline.runtime import shared_buffers, shared_memory
from feedline.runtime.parcels import BatchPacker
from feedline.runtime.shared_buffers import SharedBuffers
from feedline.util.torch_internals import default_collate_fn_map

pytestmark = pytest.mark.skipif(not shared_memory.is_supported(), reason="needs memfd_create")

COUNT = 1 << 16
BYTES = 4 * COUNT


class Link:
    """Both ends of the transport in one process, which the kernel's locks allow."""

    def __init__(self):
        self.shared = SharedBuffers(2)
        self.packer = BatchPacker(self.shared)

    def send(self, batch):
        return ForkingPickler.dumps(self.packer.pack(batch))

    def carry(self, batch):
        return pickle.loads(self.send(batch))

    def filled(self, value, count=COUNT):
        return self.carry(self.packer.empty((count,), torch.float32).fill_(value))

    def bytes_used(self):
        return os.fstat(self.shared.file.descriptor).st_blocks * 512


@pytest.fixture(autouse=True)
def own_file(monkeypatch):
    monkeypatch.setattr(shared_buffers, "_files", type(shared_buffers._files)())
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, default_collate_fn_map[torch.Tensor])
    gc.disable()  # Buffers must come back by reference counting alone.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads hang in a forked process.
    yield
    torch.set_num_threads(threads)
    gc.enable()


@pytest.fixture
def link():
    return Link()


def numbered(index):
    return torch.full((COUNT,), float(index))


def test_a_stacked_batch_is_not_copied_and_its_buffer_is_used_again(link):
    addresses = set()
    for value in range(20):
        stacked = default_collate([numbered(value)] * 2)
        batch = link.carry(stacked)
        assert batch.data_ptr() == stacked.data_ptr()
        assert (batch == value).all()
        addresses.add(batch.data_ptr())
    assert len(addresses) == 2


def after_a_queue(tensor):
    array = tensor.numpy()
    assert torch.equal(pickle.loads(ForkingPickler.dumps(tensor)), tensor)
    return array


@pytest.mark.parametrize("keep", [lambda x: x[5:], torch.Tensor.detach, torch.Tensor.numpy, after_a_queue])
def test_whatever_outlives_a_batch_keeps_its_memory(link, keep):
    kept = keep(link.filled(1))
    for _ in range(3):
        link.filled(2)
    assert (kept == 1).all()
    del kept
    shared_cache.free_dead_references()  # On torch 2.4, this cache holds on to what went through a queue.
    assert not link.shared.file.is_leased(0)


def test_what_the_worker_keeps_is_not_overwritten_and_does_not_use_up_the_slots(link):
    kept = []
    for value in range(20):
        kept.append(default_collate([numbered(value)]))
        assert (link.carry(kept[-1]) == value).all()
    assert [each.unique().tolist() for each in kept] == [[value] for value in range(20)]
    assert link.bytes_used() < 6 * BYTES


def test_a_forked_process_keeps_a_batch_that_the_trainer_has_dropped(link):
    held, (asked, ask) = [link.filled(1)], multiprocessing.Pipe(duplex=False)
    child = Forked(lambda: asked.recv() and np.unique(held[0].numpy()).tolist())
    held.clear()
    for _ in range(3):
        link.filled(2)
    ask.send(True)
    assert child.result() == [1]
    assert not link.shared.file.is_leased(0)


def test_a_forked_process_cannot_release_the_trainers_batch(link):
    held = [link.filled(1)]
    Forked(held.clear).result()
    link.filled(2)
    assert (held[0] == 1).all()


def test_held_batches_take_no_descriptors_and_bounded_shared_memory(link):
    before = len(os.listdir("/proc/self/fd"))
    held = [link.filled(value) for value in range(60)]
    assert len(os.listdir("/proc/self/fd")) == before
    assert link.bytes_used() < 12 * BYTES
    assert [each.unique().tolist() for each in held] == [[value] for value in range(60)]


def test_memory_that_a_peak_needed_goes_back(link):
    held = [link.filled(1, 8 * COUNT) for _ in range(6)]
    del held
    for step in range(40):
        link.filled(1, COUNT + step * 999 % 5000)
    assert link.bytes_used() < 2 * BYTES


def test_a_tensor_that_is_replaced_again_and_again_does_not_stretch_the_slot(link):
    for count in range(1, 41):
        tensor = link.packer.empty((count, COUNT), torch.float32)
    assert link.carry(tensor.fill_(3)).unique().tolist() == [3]
    assert link.bytes_used() <= 5 * 40 * BYTES  # All of them together have 820 times BYTES.


def test_one_held_batch_outlives_everything_and_keeps_only_its_own_pages():
    link = Link()
    held, *others = (link.filled(value) for value in range(5))
    with open(f"/proc/self/fd/{link.shared.file.descriptor}", "rb") as file:
        link.packer = default_collate_fn_map[torch.Tensor] = None
        del others, link
        assert os.fstat(file.fileno()).st_blocks * 512 < 2 * BYTES
    assert (held == 0).all()


def test_a_batch_left_unread_frees_its_slot_for_the_next_worker_and_cannot_be_read_later():
    shared = SharedBuffers(2)

    def send(value):
        return bytes(ForkingPickler.dumps(BatchPacker(shared).pack(numbered(value))))

    unread, fresh = Forked(send, 1).result(), Forked(send, 2).result()
    assert shared.file.slots_with_pages() == [0]
    with pytest.raises(WorkerError, match="ended before"):
        pickle.loads(unread)
    assert (pickle.loads(fresh) == 2).all()


@pytest.mark.parametrize("limit", [resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE], ids=["files", "file size"])
@pytest.mark.parametrize("at_first", [True, False])
def test_batches_arrive_whole_when_shared_memory_cannot_be_had(limit, at_first):
    def carried():
        link = None if at_first else Link()
        resource.setrlimit(limit, (0, 0))
        link = link or Link()
        return [each.unique().tolist() for each in [link.filled(value) for value in range(3)]]

    assert Forked(carried).result() == [[0], [1], [2]]


def test_a_delivered_tensor_is_an_ordinary_one(link):
    batch, file = link.filled(1).add_(1), io.BytesIO()
    torch.save(batch, file)
    assert len(file.getvalue()) < BYTES + 4096
    file.seek(0)
    for each in batch.detach_(), torch.load(file, weights_only=True), pickle.loads(pickle.dumps(batch)):
        assert torch.equal(each, numbered(2))


def test_rows_of_a_large_tensor_travel_without_the_rest_and_still_overlap(link):
    table = torch.arange(100.0 * COUNT).view(100, COUNT)
    views = [table[3], table[90, 1::2], table[3, 7:]]
    carried = link.carry(views)
    assert all(torch.equal(a, b) and a.stride() == b.stride() for a, b in zip(carried, views, strict=True))
    assert link.bytes_used() < 3 * BYTES
    carried[0][7] = -1
    assert carried[2][0] == -1


def test_a_column_that_is_sent_again_and_again_is_shared_once(link):
    table = torch.arange(8.0 * COUNT).view(-1, 64)
    for column in range(3):
        assert torch.equal(link.carry(table[:, column]), table[:, column])
    assert table.is_shared()


class Marked(torch.Tensor):
    pass


def varied(index):
    image = torch.rand(3, 100, 100, generator=torch.Generator().manual_seed(index))
    return {
        "image": image,
        "turned": image.permute(1, 2, 0),
        "subclass": image.as_subclass(Marked),
        "mask": tv_tensors.Mask(image[0] > 0.5),
        "array": image.numpy().astype("f8"),
        "half": image.bfloat16(),
        "nothing": torch.empty(0, 4),
        "label": index,
        "promoted": image if index % 2 else image.half(),
    }


def with_views(samples):
    batch = default_collate(samples)
    image, small = batch["image"], torch.arange(6)
    extras = {
        "same": image,
        "row": image[1],
        "as bits": image.view(torch.int32),
        "expanded": small.expand(3, 6),
        "small": small[2:],
        "leaf": torch.ones(3, requires_grad=True),
        "parameter": torch.nn.Parameter(torch.ones(COUNT)),
        "boxes": tv_tensors.BoundingBoxes(torch.ones(2, 4), format="XYXY", canvas_size=(5, 5)),
    }
    return batch | extras | {f"many {row}": torch.full((3000,), row) for row in range(30)}


def description(batch):
    first_name_of = {}
    return {
        name: (
            (type(each), each.dtype, each.shape, each.stride(), each.storage_offset(), each.requires_grad, vars(each)),
            first_name_of.setdefault(each.untyped_storage().data_ptr(), name),
            each.detach().double().numpy().tobytes(),
        )
        for name, each in batch.items()
    }


class Packing:
    def __init__(self):
        self.shared, self.packer = SharedBuffers(2), None

    def __call__(self, samples):
        self.packer = self.packer or BatchPacker(self.shared)
        return self.packer.pack(with_views(samples))


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(each, marks=pytest.mark.slow) for each in ("forkserver", "spawn"))]
)
def test_batches_through_torchs_workers_equal_torchs_own(method):
    packing, options = Packing(), {"dataset": Calls(8, varied), "batch_size": 2, "num_workers": 1}
    ours = list(DataLoader(**options, collate_fn=packing, multiprocessing_context=method))
    assert packing.shared.file.is_leased(0)
    theirs = DataLoader(**options, collate_fn=with_views, multiprocessing_context="fork")
    assert list(map(description, ours)) == list(map(description, theirs))


def test_a_loaders_next_workers_use_the_same_pages_and_held_batches_outlive_it():
    with Loader(Calls(12, numbered), 1, num_workers=2, multiprocessing_context="fork") as loader:
        held = list(loader)
        (file,) = shared_buffers._files.values()
        for _ in range(4):
            assert [int(batch.max()) for batch in loader] == list(range(12))
        assert 0 < len(file.slots_with_pages()) <= 12 + 6
    del file, loader
    assert [batch.unique().tolist() for batch in held] == [[value] for value in range(12)]


def test_the_trainers_edits_do_not_reach_a_batch_that_a_loaders_collate_fn_has_kept():
    kept, edited = [], multiprocessing.get_context("fork").Event()

    def collate_fn(samples):
        if kept:
            edited.wait(60)
        kept.append(default_collate(samples))
        return kept[-1], float(kept[0].max())

    batches = iter(Loader(Calls(2, numbered), 1, num_workers=1, collate_fn=collate_fn, multiprocessing_context="fork"))
    next(batches)[0].fill_(9)
    edited.set()
    assert next(batches)[1] == 0
