"""Trains under Hugging Face accelerate, noting each batch, on however many ranks the process group has."""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from support.common import interleave, rows
from support.user_code import Calls, draws

import feedline

SAMPLES, GLOBAL_BATCH = 29, 8  # four steps an epoch, the last uneven


def sample(index):
    return draws(index), index


def source(count=SAMPLES):
    return Calls(count, sample)


def gathered(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def train(folder=None, resume=None):
    """Three epochs of two optimizer steps. With `folder`, saves after each, under the count of batches so far."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, step_scheduler_with_optimizer=False)
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    loader = feedline.Loader(
        source(), global_batch_size=GLOBAL_BATCH, shuffle=True, num_workers=0, device=accelerator.device
    )
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(loader)
    if resume is not None:
        accelerator.load_state(resume)
    seen = []
    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        for inputs, labels in loader:
            seen.append(rows([inputs, labels]))
            with accelerator.accumulate(model):
                errors = model(inputs)[:, 0] - labels
                accelerator.backward(errors.square().sum() * accelerator.num_processes / GLOBAL_BATCH)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                scheduler.step()
                if folder is not None:
                    accelerator.save_state(folder / str(len(seen)))
    accelerator.wait_for_everyone()
    seen = [interleave(step) for step in zip(*gathered(seen), strict=True)]
    return {"seen": seen, "weights": accelerator.unwrap_model(model).state_dict()}


def assert_resumes(whole, folder):
    assert len(whole["seen"]) == 12
    for done in (2, 4, 6, 8):
        rest = train(resume=folder / str(done))
        assert rest["seen"] == whole["seen"][done:]
        torch.testing.assert_close(rest["weights"], whole["weights"], rtol=1e-9, atol=1e-12)


def evaluated(count):
    accelerator, found = Accelerator(cpu=True), []
    for (_, labels), valid in accelerator.prepare(feedline.Loader(source(count), 2, num_workers=0, pad="mask")):
        labels, valid = accelerator.gather_for_metrics((labels, valid))
        found += labels[valid].tolist()
    return sorted(found)


def resume_on_two_ranks(folder):
    alone = torch.load(folder / "accelerate-one-rank")
    assert train(folder / "accelerate-two")["seen"] == alone["seen"]
    for saved_by in ("accelerate-one", "accelerate-two"):
        assert_resumes(alone, folder / saved_by)
    for count in (1, 9):
        assert evaluated(count) == list(range(count))
