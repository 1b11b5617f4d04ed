"""Small runs of Hugging Face's Trainer, in which the model notes what it is given."""

import datasets
import numpy as np
import torch
import transformers

import feedline.transformers


class Witness(torch.nn.Module):
    """`steps` holds, for each optimiser step, the ids and the draws of its samples."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.steps = {}
        self.state = None

    def forward(self, number, draw):
        self.steps.setdefault(self.state().global_step, []).extend(zip(number.tolist(), draw.tolist(), strict=True))
        return {"loss": (self.weight * draw).mean()}


class Draws(torch.utils.data.Dataset):
    """Random samples, with a field that the model does not take."""

    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return {"number": index, "draw": torch.rand(()).item(), "unused": 0}


def table(count):
    columns = {"number": range(count), "draw": [0.5] * count, "length": [index * 7 % 11 for index in range(count)]}
    return datasets.Dataset.from_dict(columns | {name: [0] * count for name in "abcdef"})


def arguments(folder, **options):
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_strategy": "no", "save_strategy": "no"}
    return transformers.TrainingArguments(str(folder), **quiet | options)


def train(dataset, folder, batch, accumulation, resume=None, kind=feedline.transformers.Trainer, **options):
    """Train for two epochs with a checkpoint after every step, and return each step's samples."""
    model = Witness()
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    settings = sizes | {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1} | options
    trainer = kind(model, arguments(folder, **settings), train_dataset=dataset)
    model.state = lambda: trainer.state
    trainer.train(resume and str(resume))
    return {step: sorted(samples) for step, samples in model.steps.items()}


def after(steps, first):
    return {step: samples for step, samples in steps.items() if step >= first}


def language_model(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"vocab_size": 50} | sizes | options))


def sentences(count):
    """Each begins with its own number."""
    rng = np.random.default_rng(0)
    rows = [[index, *rng.integers(1, 50, rng.integers(2, 12)).tolist()] for index in range(count)]
    return [{"input_ids": row, "labels": row} for row in rows]


def padded(samples):
    def column(name, filler):
        rows = [torch.tensor(sample[name]) for sample in samples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)

    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}


def predict(count, folder, kind=feedline.transformers.Trainer, **options):
    """Return the loss, the number of targets, the logits and the labels of some sentences."""
    trainer = kind(
        language_model(),
        arguments(folder, per_device_eval_batch_size=3, **options),
        data_collator=padded,
        compute_metrics=lambda results: {"targets": int((results.label_ids != -100).sum())},
    )
    logits, labels, metrics = trainer.predict(sentences(count))
    return metrics["test_loss"], metrics["test_targets"], logits, labels
