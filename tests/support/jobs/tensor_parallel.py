"""On four ranks with tensor parallelism, a loader that is told nothing reads as the trainer's own would."""

import os

import accelerate
import lightning
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy

import feedline

rank = int(os.environ["RANK"])


def make_loader():
    return feedline.Loader(range(8), 2, num_workers=0)


def samples(loader):
    return torch.cat(list(loader)).tolist()


class OwnStrategy(ModelParallelStrategy):
    pass


early = make_loader()
assert len(early) == 1  # Only the environment is known yet.
strategy = OwnStrategy(lambda model, mesh: model, data_parallel_size=2, tensor_parallel_size=2)
fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
fabric.launch()
own = fabric.setup_dataloaders(torch.utils.data.DataLoader(range(8), 2))
assert samples(early) == samples(make_loader()) == samples(own) == list(range(rank // 2, 8, 2))
early.check_ranks()

del fabric, strategy, own
assert samples(make_loader()) == [rank, rank + 4]

accelerate.ParallelismConfig._validate_accelerator = lambda *arguments: None  # It would refuse CPU ranks.
accelerator = accelerate.Accelerator(cpu=True, parallelism_config=accelerate.ParallelismConfig(tp_size=4))
assert samples(accelerator.prepare(make_loader())) == list(range(8))

dist.destroy_process_group()
print("rank passed", flush=True)
