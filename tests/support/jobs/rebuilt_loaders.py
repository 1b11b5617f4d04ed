"""On each of two ranks, Lightning, Fabric and accelerate rebuild both classes of loader, and get the same batches."""

import sys

import accelerate
import lightning
import torch
from support.dropin import Photos, PhotoStream, Stock, all_fast, frozen, generator_states, same_as_torch, seed_all
from torch.utils.data import DistributedSampler

import feedline

folder = sys.argv[1]


def build(kind):
    return kind(Photos(folder), batch_size=4, shuffle=True, num_workers=1)


class Model(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer, self.seen = kind, torch.nn.Linear(16, 1), []

    def train_dataloader(self):
        return build(self.kind)

    def training_step(self, batch):
        self.seen.append(batch)
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(kind, from_hook):
    lightning.seed_everything(0, workers=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    model = Model(kind)
    trainer.fit(model, None if from_hook else build(kind))
    assert type(trainer.train_dataloader) is kind
    assert isinstance(trainer.train_dataloader.sampler, DistributedSampler)
    assert trainer.train_dataloader.worker_init_fn is not None
    return trainer.train_dataloader, (frozen([model.seen, model.layer.weight.data]), generator_states())


for from_hook in False, True:
    loader, seen = fit(feedline.DataLoader, from_hook)
    assert seen == fit(Stock, from_hook)[1]
    assert loader.stats() == all_fast(12)

fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()


def through_fabric(loader):
    rebuilt = fabric.setup_dataloaders(loader)
    assert isinstance(rebuilt.sampler, DistributedSampler)
    return list(rebuilt), list(rebuilt)


assert same_as_torch(build, through_fabric) == all_fast(12)


def through_accelerate(loader):
    seed_all()
    rebuilt = accelerator.prepare(loader)
    return list(rebuilt), list(rebuilt), list(accelerator.skip_first_batches(rebuilt, 1))


for stateful in False, True:
    settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful, dispatch_batches=False)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    assert accelerator.num_processes == 2
    # Each rank reads three of the six batches, and then skips one of them.
    assert same_as_torch(lambda kind: kind(Photos(folder), 2, True, num_workers=1), through_accelerate) == all_fast(16)
    # Each rank reads the whole of a stream, and keeps its share.
    assert same_as_torch(lambda kind: kind(PhotoStream(folder, 12), 2), through_accelerate) == all_fast(36)

torch.distributed.destroy_process_group()
print("rank passed", flush=True)
