import dataclasses

import pytest
import torch
from support.common import MEAN, STD, augment, eventually, rows, tensors_in
from support.simulated_gpu import SimulatedGpu
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T

import feedline
from feedline import ImageFolder, Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PLAIN = T.Compose([T.Resize((16, 16)), T.ToTensor()])
ERASING = T.Compose([augment(), T.RandomErasing(1, value="random")])
GREY = torch.arange(29 * 30, dtype=torch.int64).to(torch.uint8).view(29, 5, 6).numpy()


@pytest.fixture
def simulated(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the real device is tested instead")
    return SimulatedGpu(monkeypatch)


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_gpu)])
def gpu(request):
    return request.getfixturevalue("simulated") if request.param == "simulated" else None


def contents(batch):
    return [(each.dtype, each.stride(), rows(each.cpu())) for each in tensors_in(batch)]


def photos(folder):
    return ImageFolder(folder, augment())


def doubled(images, labels):
    return images * 2, labels


def grey(folder):
    return feedline.Arrays(GREY, transform=T.Compose([T.ToTensor(), T.Normalize(MEAN[:1], STD[:1])]))


# The source, the loader's options, and the type in which the images travel.
CASES = {
    "plain": (photos, {}, torch.uint8),
    "inline": (photos, {"num_workers": 0}, torch.uint8),
    "converted": (photos, {"dtype": "bfloat16", "channels_last": True}, torch.uint8),
    "masked": (photos, {"pad": "mask"}, torch.uint8),
    "bare and grey": (grey, {"channels_last": True}, torch.uint8),
    "cached": (lambda folder: feedline.Cached(photos(folder)), {}, torch.uint8),
    "joined": (lambda folder: feedline.Mix([photos(folder), Subset(photos(folder), [1, 2])]), {}, torch.uint8),
    "two scales": (lambda folder: ConcatDataset([photos(folder), ImageFolder(folder, PLAIN)]), {}, torch.float32),
    "erased": (lambda folder: ImageFolder(folder, ERASING), {"dtype": "float16"}, torch.float16),
    "mixup": (photos, {"batch_transform": feedline.Mixup(num_classes=29)}, torch.float32),
    "batch transform": (photos, {"batch_transform": doubled}, torch.float32),
    "own code": (lambda folder: ImageFolder(folder, T.Compose([augment(), abs])), {"num_workers": 1}, torch.float32),
}


@pytest.mark.parametrize(("make", "options", "travels_as"), CASES.values(), ids=CASES)
def test_batches_on_the_gpu_have_the_same_bits(folder, gpu, make, options, travels_as):
    loader = Loader(make(folder), 8, True, device="cuda", **options)
    assert ("as uint8" in loader.explain()) == (travels_as == torch.uint8)
    batches = list(loader)
    assert list(map(contents, batches)) == list(map(contents, Loader(make(folder), 8, True, **options)))
    if gpu is None:
        assert all(each.is_cuda for each in tensors_in(batches))
    else:
        assert {each.dtype for each in gpu.uploaded if each.ndim == 4} == {travels_as}
        assert list(map(id, gpu.guarded)) == list(map(id, gpu.uploaded))


def one_ahead(loader, gpu):
    """An iterator that has handed over its second batch, and has begun to copy the third."""
    batches = iter(loader)
    next(batches)
    assert eventually(lambda: batches._queue._under_way[1][1].if_ready() and batches._queue.if_ready())
    next(batches)
    assert (len(gpu.uploaded), len(gpu.guarded)) == (6, 4)
    return batches


def test_the_next_batch_is_copied_during_the_step_and_does_not_count_yet(folder, simulated):
    loader = Loader(photos(folder), 4, device="cuda")
    batches = one_ahead(loader, simulated)
    assert loader.state_dict()["position"] == 8
    assert next(batches)[1] is simulated.uploaded[5]


def test_an_early_copy_is_dropped_after_a_jump(folder, simulated):
    loader = Loader(photos(folder), 4, device="cuda")
    batches = one_ahead(loader, simulated)
    loader.skip(2)
    assert contents(next(batches)) == contents(list(Loader(photos(folder), 4))[4])


@pytest.mark.parametrize(("rank", "sent"), [(0, [torch.uint8]), (1, []), (2, [torch.int64])])
def test_a_pipeline_stage_copies_only_its_part(folder, simulated, rank, sent):
    options = {"split_stages": True, "topology": feedline.Topology(rank, 3, pipeline_parallel=3)}
    (batch,), (expected,) = (Loader(photos(folder), 29, device=device, **options) for device in ("cuda", None))
    assert contents(batch) == contents(expected)
    assert [each.dtype for each in simulated.uploaded] == sent


@dataclasses.dataclass
class SelfMoving:
    values: torch.Tensor

    def to(self, device):
        return SelfMoving(self.values.to(device))


def test_an_object_that_moves_itself_does_so_on_the_main_stream(simulated):
    def collate(samples):
        return SelfMoving(torch.tensor(samples))

    (batch,) = Loader(range(3), 3, collate_fn=collate, device="cuda", num_workers=0)
    assert (batch.values.tolist(), simulated.holds(batch.values), simulated.uploaded) == ([0, 1, 2], True, [])


@needs_gpu
@pytest.mark.parametrize("transform", [augment(224), T.Compose([augment(224), abs])], ids=["native", "own code"])
def test_memory_is_not_reused_while_a_slow_step_or_a_copy_still_needs_it(folder, transform):
    source = ImageFolder(folder, transform)
    assert next(iter(Loader(source, 2, pin_memory=True)))[0].is_pinned()
    seen = []
    for images, _ in Loader(source, 2, device="cuda"):
        torch.cuda._sleep(10**8)
        seen.append(images.clone())
    assert list(map(contents, seen)) == [contents(images) for images, _ in Loader(source, 2)]
