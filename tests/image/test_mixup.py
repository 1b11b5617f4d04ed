import numpy as np
import pytest
import timm.data
import torch
from scipy import stats
from support.common import augment, global_batches, ids, listed, on_ranks, rows
from timm.data.distributed_sampler import RepeatAugSampler
from torchvision.transforms import v2

import feedline
from feedline import Loader, Mixup

MODES = ["batch", "pair", "elem"]
BOTH = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0}


def flat_images(count, dtype=torch.float32, size=(12, 20)):
    """Image i is 1 in channel i and 0 elsewhere, so a mixed image shows where each of its pixels came from."""
    return torch.eye(count)[:, :, None, None].expand(count, count, *size).to(dtype).contiguous(), torch.arange(count)


@pytest.mark.filterwarnings("ignore:.*which is slower")
@pytest.mark.parametrize("mode", MODES)
def test_global_batches_are_the_same_at_any_world_size_on_any_engine(folder, mode):
    source = feedline.ImageFolder(folder, augment())
    options = {"global_batch_size": 24, "shuffle": True, "drop_last": True}
    options["batch_transform"] = Mixup(**BOTH, mode=mode, num_classes=29)
    reference = global_batches(on_ranks(source, 1, num_workers=0, **options), epochs=4)
    collate = lambda samples: torch.utils.data.default_collate(samples)  # noqa: E731
    for ranks, route in (2, {}), (3, {"channels_last": True}), (4, {"collate_fn": collate, "num_workers": 0}):
        assert global_batches(on_ranks(source, ranks, **options, **route), epochs=4) == reference


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [1, 2, 5, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_targets_say_how_much_of_each_image_is_there(mode, count, dtype):
    mixup = Mixup(**BOTH, mode=mode, num_classes=count, label_smoothing=0.2)
    loader = Loader(feedline.Arrays(*flat_images(count, dtype)), count, batch_transform=mixup)
    batches = [batch for _ in range(10) for batch in loader]
    partners = torch.eye(count) + torch.eye(count)[[*np.roll(range(count // 2 * 2), count // 2), *[0] * (count % 2)]]
    for images, targets in batches:
        shown = images.float().mean((2, 3))
        torch.testing.assert_close(
            targets, shown * 0.8 + 0.2 / count, atol=1e-6 if dtype.itemsize == 4 else 0.01, rtol=0
        )
        assert not shown[partners == 0].any()
    assert count == 1 or (torch.stack([targets.max(1).values for _, targets in batches]) < 0.7).any(0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mixup_alpha": 0.2},
        {"mixup_alpha": 4.0, "prob": 0.6},
        {"mixup_alpha": 0, "cutmix_alpha": 1.0, "correct_lam": False},
        {"cutmix_minmax": (0.2, 0.8), "switch_prob": 0.8},
        {**BOTH, "mode": "pair"},
        {**BOTH, "mode": "elem"},
    ],
    ids=str,
)
def test_mixes_follow_timms_distributions(options):
    def features(mixup):
        torch.manual_seed(0), np.random.seed(0)
        mixed = [mixup(*flat_images(2)) for _ in range(1000)]
        own = torch.stack([images[0, 0] for images, _ in mixed])
        shares = torch.stack([targets.diagonal() for _, targets in mixed])
        found = [shares[:, 0], shares[:, 0] - shares[:, 1], own.mean((1, 2)), own[:, 0].mean(1), own[:, :, -1].mean(1)]
        return [feature.round(decimals=4) for feature in found]

    options = {**options, "num_classes": 2}
    for ours, theirs in zip(features(Mixup(**options)), features(timm.data.Mixup(**options)), strict=True):
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("multi_label", [False, True])
def test_turned_off_it_gives_timms_smoothed_targets_from_the_next_batch(folder, multi_label):
    ours, theirs = (kind(num_classes=29, multi_label=multi_label) for kind in (Mixup, timm.data.Mixup))
    source = feedline.ImageFolder(folder, augment())
    if multi_label:
        source = feedline.Arrays(torch.rand(29, 3, 4, 4), torch.rand(29, 29).round().long())
    loader, plain = Loader(source, 8, batch_transform=ours), Loader(source, 8)
    list(loader), list(plain)
    ours.mixup_enabled = theirs.mixup_enabled = False
    torch.testing.assert_close(next(iter(loader)), list(theirs(*next(iter(plain)))))


def test_uint8_images_are_blended_and_rounded():
    images, labels = flat_images(4)
    batches = [
        next(iter(Loader(feedline.Arrays(each, labels), 4, batch_transform=Mixup(num_classes=4))))[0]
        for each in (images * 255, (images * 255).byte())
    ]
    assert torch.equal(batches[0].round().byte(), batches[1])


def test_the_users_own_tensors_are_never_mixed_in_place():
    images, labels = flat_images(4)
    mixup = Mixup(num_classes=4)
    list(Loader(range(4), 4, collate_fn=lambda _: (images, labels), batch_transform=mixup, num_workers=0))
    mixup(images, labels)
    assert torch.equal(images, flat_images(4)[0])


def test_a_seed_keeps_its_mixes():
    found = []
    for mode in MODES:
        loader = Loader(feedline.Arrays(*flat_images(4)), 4, batch_transform=Mixup(**BOTH, mode=mode, num_classes=4))
        found += [round(float(images[1, 1].mean()), 4) for _ in range(3) for images, _ in loader]
    assert found == [0.2712, 0.5673, 0.0997, 0.8926, 0.0376, 0.62, 0.8926, 0.0376, 0.62]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "half"}, "mode='half'"),
        ({"prob": 2}, "prob=2.*0 to 1"),
        ({"mixup_alpha": -1}, "mixup_alpha=-1"),
        ({"mixup_alpha": 0}, "nothing to mix"),
        ({"cutmix_minmax": (0.8, 0.2)}, r"cutmix_minmax\[0\]=0.8"),
        ({"num_classes": 28}, "label 28, but num_classes=28"),
        ({"multi_label": True}, r"labels of shape \(29,\)"),
    ],
)
def test_a_bad_setting_is_refused(folder, options, message):
    with pytest.raises(feedline.ConfigError, match=message):
        list(Loader(feedline.ImageFolder(folder, augment()), 29, batch_transform=Mixup(**options)))


@pytest.mark.parametrize(
    ("transform", "partner_of_first"),
    [
        (timm.data.Mixup(8.0, num_classes=6, label_smoothing=0), 5),
        (v2.MixUp(alpha=8.0, num_classes=6), 5),
        (v2.RandomChoice([v2.CutMix(num_classes=6), v2.MixUp(num_classes=6)]), 5),
        (Mixup(8.0, num_classes=6, label_smoothing=0), 3),
    ],
    ids=["timm", "torchvision", "choice", "feedline"],
)
def test_other_mixups_keep_their_own_pairing_and_repeat_on_a_resume(transform, partner_of_first):
    runs = [next(iter(Loader(feedline.Arrays(*flat_images(6)), 6, batch_transform=transform))) for _ in range(2)]
    assert runs[0][1][0].nonzero().flatten().tolist() == [0, partner_of_first]
    assert rows(runs[0]) == rows(runs[1])


@pytest.mark.parametrize("repeats", [3, 1.5])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_repeats_are_dealt_out_as_by_timms_sampler(repeats, ranks):
    for rank in range(ranks):
        theirs = RepeatAugSampler(range(24), ranks, rank, shuffle=False, num_repeats=repeats, selected_round=0)
        assert listed(ids(24, 24, repeats=repeats, topology=feedline.Topology(rank, ranks))) == [list(theirs)]


def test_repeated_copies_are_augmented_differently_and_the_epoch_keeps_its_length(folder):
    ((images, labels),) = Loader(feedline.ImageFolder(folder, augment()), 29, True, repeats=3)
    assert sorted(labels.unique(return_counts=True)[1].tolist()) == [2] + [3] * 9
    assert len(set(rows(images))) == 29
