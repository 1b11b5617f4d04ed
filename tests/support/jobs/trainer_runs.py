"""Runs Hugging Face's Trainer on two ranks, in the folder in the first argument, and saves what each rank saw."""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.common import TESTS
from support.docs import examples
from support.trainers import Draws, arguments, predict, table, train

import feedline
from feedline.transformers import Trainer

EVALUATED = (1, 7, 10, 12)  # These leave a rank without a batch, with a short one, and with a whole one.


class TensorParallel(Trainer):
    def get_tp_size(self):
        return 2


class StockOverLoader(transformers.Trainer):
    def get_test_dataloader(self, dataset):
        return feedline.Loader(dataset, 3, collate_fn=self.data_collator, num_workers=0)


class TwoOutputs(torch.nn.Linear):
    def forward(self, number):
        return {"once": number, "twice": 2 * number}


def two_outputs(folder):
    trainer = Trainer(TwoOutputs(1, 1), arguments(folder, per_device_eval_batch_size=3, eval_use_gather_object=True))
    return [output.tolist() for output in trainer.predict([{"number": number} for number in range(7)]).predictions]


def rates_in_the_guide(folder):
    """Run the guide's loop with accelerate, which checks that its rate stays above zero. Return the first and last."""
    data, trainer, loop = examples(TESTS.parent / "docs/guides/hugging-face.md")
    os.chdir(folder)
    names = {}
    exec(data + trainer.partition("arguments =")[0] + loop, names)
    assert names["accelerator"].num_processes == 2
    return names["scheduler"].scheduler.base_lrs[0], names["scheduler"].get_last_lr()[0]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    seen = {
        "fresh": train(Draws(22), folder / "two", 2, 2, dataloader_num_workers=1),
        "resumed": train(Draws(22), folder / "scratch", 4, 1, folder / "one/checkpoint-4"),
        "grouped": train(table(40), folder / "grouped", 2, 2, train_sampling_strategy="group_by_length"),
        "peers": train(Draws(22), folder / "scratch", 4, 2, kind=TensorParallel, save_strategy="no"),
        "predicted": {count: predict(count, folder / "scratch") for count in EVALUATED},
        "as objects": {count: predict(count, folder / "scratch", eval_use_gather_object=True) for count in EVALUATED},
        "outputs": two_outputs(folder / "scratch"),
        "predicted by peers": predict(7, folder / "scratch", TensorParallel),
    }
    with pytest.raises(feedline.ConfigError, match=r"wrong order; use feedline\.transformers\.Trainer"):
        predict(12, folder / "scratch", StockOverLoader)
    seen["rates"] = rates_in_the_guide(folder)
    torch.save(seen, folder / f"seen.{os.environ['RANK']}")
    torch.distributed.barrier()
