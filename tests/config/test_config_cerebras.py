"""The Cerebras Model Zoo's params.yaml."""

import pytest
import torch
import torchvision
from support.arrays import write_mnist
from support.mnist_mirror import mirror as mirror
from torchvision import transforms as T

import feedline

pytestmark = [pytest.mark.usefixtures("mirror"), pytest.mark.filterwarnings("ignore:.*there is no GPU")]

FLAT = """\
train_input: {{data_dir: "{root}", batch_size: 4, drop_last_batch: True, to_float16: True, shuffle: True}}
eval_input: {{data_dir: "{root}", batch_size: 4, shuffle: True}}
model: {{name: "fc_mnist", mixed_precision: True, to_float16: False}}
optimizer: {{learning_rate: 1e-3}}
runconfig: {{max_steps: 10, seed: 7}}
"""
TRAINER = """\
trainer:
  init: {{seed: 7, precision: {{enabled: true, fp16_type: bfloat16}}}}
  fit:
    train_dataloader: {{data_processor: MNISTDataProcessor, data_dir: "{root}", batch_size: 4, split: train}}
    val_dataloader:
    - &val {{data_processor: MNISTDataProcessor, data_dir: "{root}", batch_size: 4, split: val}}
  validate_all: {{val_dataloaders: *val}}
"""


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def fake(section="train_input", others=None, **keys):
    return feedline.from_config(
        {section: {"batch_size": 100, "use_fake_data": True, **keys}, **(others or {})}, section
    )


@pytest.mark.parametrize("layout", [FLAT, TRAINER], ids=["flat", "trainer"])
@pytest.mark.parametrize("section", ["train_input", "eval_input"])
def test_batches_are_torchvisions_split_over_the_ranks(layout, section, tmp_path, monkeypatch):
    path, is_training = tmp_path / "params.yaml", section == "train_input"
    path.write_text(layout.format(root=write_mnist(tmp_path)))
    theirs = torchvision.datasets.MNIST(tmp_path, is_training, T.Compose([T.ToTensor(), T.Normalize(0.1307, 0.3081)]))
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        with pytest.warns(feedline.FeedlineWarning, match="float32"):
            loader = feedline.from_config(path, section)
        order = feedline.Loader(range(29), 2, is_training, seed=7, drop_last=True, num_workers=0)
        assert len(loader) == 7
        for _ in range(2):
            for batch, indices in zip(loader, list(order), strict=True):
                expected = torch.utils.data.default_collate([theirs[index] for index in indices])
                torch.testing.assert_close(list(batch), expected, rtol=0, atol=0)
    with pytest.raises(feedline.ConfigError, match="pass section='train_input' or 'eval_input'"):
        feedline.from_config(path)


def test_missing_files_are_downloaded(tmp_path, mirror):
    assert len(fake(use_fake_data=False, data_dir=tmp_path, batch_size=4, drop_last_batch=False)) == 8
    assert len(mirror.asked) == 4


def test_fake_data_needs_no_files(mirror):
    assert (len(fake()), len(fake("eval_input")), len(fake(split="val"))) == (600, 100, 100)
    images, labels = next(iter(fake()))
    assert (images.shape, images.dtype, labels.dtype) == ((100, 1, 28, 28), torch.float32, torch.int64)
    assert not images.any()
    assert not labels.any()
    images, labels = next(iter(fake(fake_data_seed=0)))
    assert images.any()
    assert set(labels.tolist()) == set(range(10))
    assert not mirror.asked


def test_with_a_gpu_images_are_half_precision(monkeypatch):
    def under_trainer(**init):
        fit = {"train_dataloader": {"batch_size": 4, "use_fake_data": True, "to_float16": True}}
        return feedline.from_config({"trainer": {"init": init, "fit": fit}}, "trainer.fit.train_dataloader")

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        cases = [
            (fake(), torch.float16),
            (fake(to_float16=False), torch.float32),
            (fake(others={"model": {"use_bfloat16": True}}), torch.bfloat16),
            (fake(others={"model": {"fp16_type": "bfloat16"}}), torch.bfloat16),
            (under_trainer(), torch.float32),
            (under_trainer(precision={"enabled": False}), torch.float32),
            (under_trainer(precision={"enabled": True}), torch.float16),
            (under_trainer(precision={"fp16_type": "cbfloat16"}), torch.bfloat16),
        ]
    assert [next(iter(loader))[0].dtype for loader, _ in cases] == [dtype for _, dtype in cases]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"drop_last": True}, "at train_input.drop_last: .*mean 'drop_last_batch'"),
        ({"batch_size": 0}, "at train_input.batch_size: batch_size=0"),
        ({"split": "valid"}, "at train_input.split: .*mean 'val'"),
        ({"data_processor": "GptHDF5MapDataProcessor"}, "is not 'MNISTDataProcessor'"),
        ({"others": {"runconfig": {"seed": "one"}}}, "at runconfig.seed"),
    ],
)
def test_wrong_keys_are_named(keys, message):
    with pytest.raises(feedline.ConfigError, match=message):
        fake(**keys)
