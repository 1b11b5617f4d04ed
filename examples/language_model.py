"""Trains a small language model on the bytes of Python's standard library. It downloads nothing.

python examples/language_model.py
torchrun --nproc-per-node=2 examples/language_model.py

Kill it at any moment and run it again, on any number of ranks: it goes on with the same global batches.
"""

import argparse
import os
import sysconfig
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import feedline

LENGTH, WIDTH, HEADS = 128, 64, 4


def read_documents() -> list[bytes]:
    """Each byte is a token, and two blank lines end a document, so most documents are a function or a class."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [document for file in files for document in file.read_bytes().split(b"\n\n\n")]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        # A token at position p sees itself and the p tokens before it, and so nothing of another document.
        # A transformers model does this itself, but only when called as model(**batch, use_cache=False).
        distances = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        hidden = (distances < 0) | (distances > position_ids[:, :, None])
        inputs = self.tokens(input_ids) + self.positions(position_ids)
        return self.head(self.layers(inputs, hidden.repeat_interleave(HEADS, 0), is_causal=False))


def total(value: torch.Tensor) -> torch.Tensor:
    """Add up a value over the ranks."""
    value = value.detach().clone()
    dist.all_reduce(value)
    return value


def save(parts: dict[str, Any], step: int, path: Path) -> None:
    """The loader's state is the same on all ranks, so one of them writes everything."""
    if dist.get_rank() == 0:
        partial = path.with_name(path.name + ".partial")
        torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(path)  # A kill then never leaves half a checkpoint.


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(steps: int, checkpoint: Path, save_every: int) -> None:
    rows = feedline.Packed(read_documents(), LENGTH, overlong="split", shift_labels=True)
    loader = feedline.Loader(rows, global_batch_size=12, shuffle=True, drop_last=True, num_workers=0)
    report(rows.explain())

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        step = saved.pop("step")
        for name, state in saved.items():
            parts[name].load_state_dict(state)
        report(f"resumed after step {step}")
    replicas = DistributedDataParallel(model)

    while step < steps:
        for batch in loader:
            logits, targets = replicas(batch["input_ids"], batch["position_ids"]), batch["shift_labels"]
            # Ranks hold different numbers of targets, so a mean of their means would depend on the number of ranks.
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            loss = loss / total((targets != -100).sum())
            optimizer.zero_grad()
            (loss * dist.get_world_size()).backward()  # This undoes DDP's division by the number of ranks.
            optimizer.step()
            step += 1
            checksum = total(torch.tensor(sum(zlib.crc32(row) for row in batch["input_ids"].numpy())))
            report(f"step {step}: loss {total(loss):.5f}, global batch {checksum:09x}")
            if step % save_every == 0 or step == steps:
                save(parts, step, checkpoint)
            if step == steps:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, default=Path("language_model.pt"), help="resumed from, if it exists")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args()
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("gloo", **alone)
    train(options.steps, options.checkpoint, options.save_every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
