"""A device is touched only when it is asked for."""

import contextlib

import pytest
import torch
from support.common import augment
from support.simulated_gpu import SimulatedGpu

import feedline


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"device": "meta"}], ids=str)
def test_a_loader_that_was_not_asked_for_cuda_leaves_it_alone(folder, monkeypatch, options):
    for name in "is_available", "current_device", "device_count", "_lazy_init":
        monkeypatch.setattr(torch.cuda, name, lambda name=name: pytest.fail(f"torch.cuda.{name} was called"))
    for dataset, workers in (feedline.ImageFolder(folder, augment()), None), (range(29), 0):
        with feedline.Loader(dataset, 16, num_workers=workers, **options) as loader:
            assert len(list(loader)) == 2


def test_a_copy_to_another_kind_of_device_ends_before_its_buffer_is_used_again(monkeypatch):
    copies = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking=False: copies.append(non_blocking))
    list(feedline.Loader(range(4), 2, num_workers=0, device="mps"))
    assert copies == [False, False]


def test_pinning_and_switching_streams_happen_on_the_chosen_gpu(monkeypatch):
    """Both would open a context on the current GPU."""
    gpu, current, seen = SimulatedGpu(monkeypatch), [None], []

    @contextlib.contextmanager
    def on(device):
        current.append(device)
        yield
        current.pop()

    switch = torch.cuda.stream
    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: pytest.fail("the current GPU was asked for"))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: seen.append(current[-1]) or switch(stream))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: seen.append(current[-1]) or tensor)
    (batch,) = feedline.Loader(range(2), 2, num_workers=0, device="cuda:0")
    assert gpu.holds(batch)
    assert seen == [torch.device("cuda:0")] * 2
