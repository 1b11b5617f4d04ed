"""The `Trainer` reads Parquet files."""

import pytest
import torch
from support.parquet import jpeg, write_parquet
from torchvision import transforms as T

import feedline

pytest.importorskip("transformers")
from support.trainers import after, arguments, train


def test_a_resumed_run_gets_the_unbroken_runs_rows_without_the_unused_columns(tmp_path):
    columns = {"number": range(12), "draw": [n / 8 for n in range(12)], "unused": [[0] * n for n in range(12)]}
    source = feedline.Parquet(write_parquet(tmp_path / "a.parquet", columns, row_group_size=5))
    steps = train(source, tmp_path / "run", 2, 2)
    assert sorted(steps[0] + steps[1] + steps[2]) == [(n, n / 8) for n in range(12)]
    assert train(source, tmp_path / "again", 2, 2, resume=tmp_path / "run" / "checkpoint-4") == after(steps, 4)


class Classifier(torch.nn.Module):
    def forward(self, pixel_values, labels):
        return {"loss": pixel_values.mean(), "logits": pixel_values.mean((2, 3))}


def test_natively_filled_dicts_reach_the_model_by_its_own_names(tmp_path):
    columns = {"image": list(map(jpeg, range(5))), "label": range(5), "caption": ["a cat"] * 5}
    fields = {"pixel_values": "image", "label": "label", "caption": "caption"}
    source = feedline.Parquet(write_parquet(tmp_path / "a.parquet", columns), T.ToTensor(), fields=fields)
    trainer = feedline.transformers.Trainer(Classifier(), arguments(tmp_path, per_device_eval_batch_size=2))
    result = trainer.predict(source)
    assert result.label_ids.tolist() == list(range(5))
    expected = torch.stack([source[index]["pixel_values"].mean((1, 2)) for index in range(5)])
    torch.testing.assert_close(torch.from_numpy(result.predictions), expected)


def test_a_list_of_token_fields_is_refused_with_the_dict_to_write(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": [[1, 2]] * 2, "attention_mask": [[1, 1]] * 2})
    source = feedline.Parquet(path, fields=["input_ids", "attention_mask"])
    with pytest.raises(feedline.ConfigError, match="'input_ids': 'input_ids', 'attention_mask': 'attention_mask'"):
        feedline.transformers.Trainer(Classifier(), arguments(tmp_path)).predict(source)
