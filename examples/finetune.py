"""Fine-tunes a small pretrained language model on packed text with Hugging Face's Trainer, and resumes by itself.

    python examples/finetune.py                                  # stop it at any time, and run it again
    torchrun --nproc-per-node 2 examples/finetune.py             # the same batches, also after a resume

It needs `datasets` and Feedline's `transformers` extra, and downloads the model. The text is the standard library's
Python code, unless `--parquet` names files with a column `text`.
"""

import argparse
import os
import sysconfig
from pathlib import Path

import datasets
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import feedline
from feedline.transformers import Trainer  # instead of: from transformers import Trainer


def standard_library(count: int) -> datasets.Dataset:
    """Each paragraph of code is a document."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [part for path in paths for part in path.read_text("utf-8").split("\n\n")]
    return datasets.Dataset.from_dict({"text": texts[:count]})


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--parquet", help="a pattern of Parquet files")
    parser.add_argument("--documents", type=int, default=1000, help="how many to take from the standard library")
    parser.add_argument("--length", type=int, default=128, help="the tokens in a row")
    parser.add_argument("--global-batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save-steps", type=int, default=10)
    parser.add_argument("--output", default="build/finetune", help="the folder for checkpoints")
    options = parser.parse_args()
    options.ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if options.global_batch_size % options.ranks:
        parser.error(f"--global-batch-size {options.global_batch_size} must divide over {options.ranks} ranks")
    return options


def main() -> None:
    options = parse()
    arguments = TrainingArguments(
        options.output,
        per_device_train_batch_size=options.global_batch_size // options.ranks,
        max_steps=options.steps,
        save_steps=options.save_steps,
        save_total_limit=2,
        logging_steps=5,
        # Without a GPU, the processes of a torchrun job find each other only if this is set.
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        use_cache=False,  # With a cache, the documents of a packed row would see each other.
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = datasets.Dataset.from_parquet(options.parquet) if options.parquet else standard_library(options.documents)
    documents = texts.map(
        lambda rows: tokenizer([text + tokenizer.eos_token for text in rows["text"]], verbose=False),
        batched=True,
        remove_columns=texts.column_names,
    ).train_test_split(8, seed=0)
    train, held_out = (feedline.Packed(documents[name], options.length, overlong="split") for name in ("train", "test"))
    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=held_out, processing_class=tokenizer)
    checkpoint = get_last_checkpoint(options.output) if os.path.isdir(options.output) else None
    if trainer.is_world_process_zero():
        print(train.explain(), f"Resuming from {checkpoint}." if checkpoint else "Starting afresh.", sep="\n")
    before = trainer.evaluate()["eval_loss"] if checkpoint is None else None
    trainer.train(resume_from_checkpoint=checkpoint)
    after = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"Held-out loss: {after:.4f}" + ("." if before is None else f", from {before:.4f}."))


if __name__ == "__main__":
    main()
