"""Scripts that would behave otherwise under torch's loader get one warning, and ordinary ones get none."""

import pytest
import torch
from support.common import augment, count_shown, ids, listed
from support.user_code import Calls, draws
from torch.utils import data
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler
from torchvision import transforms as T

import feedline
from feedline import Loader, Topology


def warns_once(match, script):
    with pytest.warns(feedline.FeedlineWarning, match=match) as said:
        script()
    assert count_shown(said) == 1


def test_loaders_that_run_in_step():
    def side_by_side(first, second):
        return [list(zip(first, second, strict=False)) for _ in range(2)]

    warns_once("run in step.*own seed=", lambda: side_by_side(ids(8, 2, True), ids(8, 2, True)))
    side_by_side(ids(8, 2, True), ids(8, 2, True, seed=1))
    side_by_side(ids(8, 2), ids(8, 2))
    side_by_side(*(ids(8, 2, True, topology=Topology(rank, 2)) for rank in range(2)))
    assert listed(ids(8, 2, True)) == listed(ids(8, 2, True))


def test_a_loader_that_is_rebuilt_for_each_epoch():
    def rebuilt(shuffle=True, passes=1, prepare=lambda loader, epoch: None, seeds=(0,) * 5):
        for epoch, seed in enumerate(seeds):
            loader = ids(8, 2, shuffle, seed=seed)
            prepare(loader, epoch)
            for _ in range(passes):
                list(loader)

    warns_once("built 3 times.*set_epoch", rebuilt)
    rebuilt(shuffle=False)
    rebuilt(passes=2)
    rebuilt(seeds=range(5))
    rebuilt(prepare=Loader.set_epoch)
    rebuilt(prepare=lambda loader, epoch: loader.set_epoch(0))


def test_unshuffled_epochs_that_are_cut_short(folder):
    def cut_short(dataset, workers=0, **options):
        with Loader(dataset, 2, num_workers=workers, **options) as loader:
            for _ in range(4):
                next(iter(loader))

    for dataset in Calls(8, draws), feedline.ImageFolder(folder, augment()), feedline.Weighted(range(8), [1] * 8):
        warns_once("started again.*set_epoch", lambda dataset=dataset: cut_short(dataset))
    warns_once("started again", lambda: cut_short(Calls(8, draws), workers=1))
    warns_once("started again", lambda: cut_short(range(8), collate_fn=draws))
    cut_short(Calls(8, abs), collate_fn=sum)
    cut_short(feedline.ImageFolder(folder, T.Compose([T.CenterCrop(8), T.ToTensor()])))


def test_a_datasets_own_state():
    class WithState(Calls):
        def state_dict(self):
            return {}

    loader = Loader(feedline.Mix([data.Subset(WithState(4, abs), [0, 1])]), 2, num_workers=0)
    list(loader)
    warns_once(r"WithState.state_dict\(\) is not part.*yourself", lambda: loader.load_state_dict(loader.state_dict()))


def test_a_sampler_whose_order_is_not_that_of_the_batches():
    def distributed(shuffle=True):
        return ids(8, 2, sampler=data.DistributedSampler(range(8), 1, 0, shuffle))

    loader = distributed()
    loader.sampler.set_epoch(1)
    assert (len(loader.sampler), isinstance(loader.sampler, data.DistributedSampler)) == (8, True)
    assert list(loader.batch_sampler) == listed(loader)
    warns_once("not that of the batches.*batch_sampler", lambda: (list(loader.sampler), list(loader.sampler)))
    loader = distributed()
    warns_once("not that of the batches", lambda: [-index for index in loader.sampler])
    loader = distributed(shuffle=False)
    assert list(loader.sampler) == list(range(8))

    loader = ids(8, 8, True)
    assert [list(loader.sampler)] == listed(loader)
    warns_once("epoch 0, which is over.*set_epoch", lambda: (list(loader.sampler), list(loader.batch_sampler)))


def test_a_mix_with_repeats():
    mix = feedline.Mix([range(4), range(4)])
    warns_once("Mix skips.*ConcatDataset", lambda: list(Loader(mix, 4, True, repeats=2, num_workers=0)))
    list(Loader(data.ConcatDataset([range(4), range(4)]), 4, True, repeats=2, num_workers=0))


def test_settings_that_torch_would_follow_are_not_ignored_in_silence():
    loader = ids(8, 4)
    for view, name in (loader.batch_sampler, "batch_size"), (loader.sampler, "epoch"):
        with pytest.raises(feedline.ConfigError, match=f"Setting {name}.*feedline.DataLoader"):
            setattr(view, name, 2)
    for name, value in ("batch_size", 2), ("drop_last", True), ("sampler", [0]), ("shuffle", False), ("seed", 3):
        batches = data.BatchSampler(data.DistributedSampler(range(8), 1, 0), 4, False)
        loader = ids(8, batch_sampler=batches)
        setattr(batches if hasattr(batches, name) else batches.sampler, name, value)
        with pytest.raises(feedline.ConfigError, match=f"sampler.{name} was .*feedline.DataLoader"):
            list(loader)
    loader = ids(8, 4, True, generator=torch.Generator().manual_seed(1))
    loader.generator.manual_seed(2)
    warns_once("seeded again.*set_epoch", lambda: (list(loader), list(loader)))


@pytest.mark.parametrize("kind", [list, tuple, torch.tensor, data.SubsetRandomSampler])
def test_listed_indices_are_read_as_their_subset(kind):
    indices, options = [9, 2, 2, -1, 5, 0, 7], {"topology": Topology(1, 2), "num_workers": 0, "seed": 3}
    dataset = Calls(12, lambda index: index % 12 + torch.rand(()))
    loader = Loader(dataset, 2, sampler=kind(indices), **options)
    subset = Loader(data.Subset(dataset, indices), 2, kind is data.SubsetRandomSampler, **options)
    shown, first = list(loader.sampler), listed(loader)
    assert [first, listed(loader)] == [listed(subset), listed(subset)]
    assert shown == [int(value) for batch in first for value in batch]
    with pytest.raises(feedline.StateError, match="order was"):
        Loader(dataset, 2, sampler=kind(indices[::-1]), **options).load_state_dict(loader.state_dict())


def test_a_refused_sampler_with_a_known_name_is_called_by_its_module():
    with pytest.raises(feedline.ConfigError, match=r"sampler=torchdata\S+RandomSampler cannot.*feedline.DataLoader"):
        ids(8, 2, sampler=RandomSampler(range(8)))


def test_a_batch_sampler_and_torchdatas_sampler_are_read():
    batches = data.BatchSampler([4, 3, 2, 1, 0], 2, True)
    assert listed(ids(9, batch_sampler=batches)) == listed(data.DataLoader(range(9), batch_sampler=batches))
    sampler = StatefulDistributedSampler(range(9), 2, 1, seed=5)
    loader = ids(9, batch_sampler=data.BatchSampler(sampler, 2, False))
    same = ids(9, 2, True, seed=5, topology=Topology(1, 2))
    loader.batch_sampler.sampler.set_epoch(3)
    same.set_epoch(3)
    assert listed(loader) == listed(same)
    sampler.load_state_dict({"yielded": 2})
    warns_once("loaded into the sampler is ignored", lambda: list(loader))


def test_a_data_module_takes_a_batch_sampler_for_training_only():
    from feedline.lightning import DataModule

    module = DataModule(range(9), range(3), batch_sampler=data.BatchSampler([4, 3, 2], 2, True), num_workers=0)
    assert (listed(module.train_dataloader()), listed(module.val_dataloader())) == ([[4, 3]], [[0, 1], [2]])


def test_indices_that_the_script_has_divided_over_the_ranks_already():
    def read(indices, topology):
        return list(Loader(range(16), 2, sampler=indices, topology=topology, num_workers=0))

    warns_once("divides them again.*topology=", lambda: read(range(1, 16, 2), Topology(1, 2)))
    read(range(1, 16, 2), Topology())
    read(range(8), Topology(0, 2))
