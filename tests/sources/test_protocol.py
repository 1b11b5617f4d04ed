"""A source that follows the protocol, as docs/architecture.md describes it, gets all that the loader offers."""

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import feedline
from feedline.sources.protocol import Field, Filler, Layout, Reader, Source


class Epochs(Source):
    """Each sample is 100 times the epoch, plus its index."""

    def __init__(self, fills):
        self.fills = fills

    def __len__(self):
        return 4

    def _reader(self, dtype):
        return (FillingReader if self.fills else EpochReader)(self)


class EpochReader(Reader):
    def begin_epoch(self, epoch):
        self.epoch = epoch

    def sample(self, index, key):
        return 100 * self.epoch + index


class FillingReader(EpochReader):
    sample = None

    def filler(self):
        return Filler(Layout((Field((), torch.int64),), bare=True), self.fill)

    def fill(self, run):
        run.columns[0][run.rows] = 100 * self.epoch + run.indices


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("fills", [False, True])
def test_a_reader_learns_the_epoch_through_wrappers_and_after_a_resume(fills, options):
    dataset = ConcatDataset([Subset(Epochs(fills), [3, 1]), Epochs(fills)])
    with feedline.Loader(dataset, 3, **options) as loader, feedline.Loader(dataset, 3, **options) as resumed:
        for hundreds in 0, 100:
            assert (torch.cat(list(loader)) - hundreds).tolist() == [3, 1, 0, 1, 2, 3]
        loader.skip(1)
        resumed.load_state_dict(loader.state_dict())
        assert torch.cat(list(resumed)).tolist() == [201, 202, 203]
