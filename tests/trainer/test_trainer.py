import importlib
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from support.common import TESTS, augment
from support.redis_servers import place, redis_server  # noqa: F401
from support.shards import write_shards
from support.tokens import documents, write_datatrove, write_megatron

import feedline

transformers = pytest.importorskip("transformers")
from support.trainers import (  # noqa: E402
    Draws,
    Witness,
    after,
    arguments,
    language_model,
    padded,
    predict,
    sentences,
    table,
    train,
)

from feedline.transformers import Trainer, TrainerMixin  # noqa: E402


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A folder of checkpoints, and the samples of six steps: three in each epoch, of which the last is short."""
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, train(Draws(22), folder, 4, 2)


def numbers(steps):
    return [number for samples in steps.values() for number, _ in samples]


def test_each_epoch_has_every_sample_once_in_an_order_from_the_seed(unbroken, tmp_path):
    order = numbers(unbroken[1])
    assert sorted(order[:22]) == sorted(order[22:]) == list(range(22))
    assert order[:22] != order[22:]
    once = {"num_train_epochs": 1, "save_strategy": "no"}
    assert numbers(train(Draws(22), tmp_path, 4, 2, seed=1, data_seed=42, **once)) == order[:22]
    assert numbers(train(Draws(22), tmp_path, 4, 2, seed=1, **once)) != order[:22]
    assert numbers(train(Draws(22), tmp_path, 4, 2, train_sampling_strategy="sequential", **once)) == list(range(22))


@pytest.mark.parametrize(("step", "batch", "accumulation"), [(1, 4, 2), (3, 4, 2), (4, 8, 1), (5, 1, 8), (6, 4, 2)])
def test_a_resume_reads_only_what_the_unbroken_run_had_left(unbroken, tmp_path, step, batch, accumulation):
    folder, steps = unbroken
    dataset = Draws(22)
    assert train(dataset, tmp_path, batch, accumulation, folder / f"checkpoint-{step}") == after(steps, step)
    assert sorted(dataset.read) == sorted(numbers(after(steps, step)))


def test_a_resume_with_workers_and_from_the_stored_sample(unbroken, tmp_path):
    folder, steps = unbroken
    checkpoint = shutil.copytree(folder / "checkpoint-4", tmp_path / "old")
    golden = TESTS / "golden/trainer_feedline_state.json"
    assert json.loads(golden.read_text()) == json.loads((checkpoint / "feedline_state.json").read_text())
    assert train(Draws(22), tmp_path, 4, 2, checkpoint, dataloader_num_workers=2) == after(steps, 4)


@pytest.mark.parametrize(("batch", "accumulation"), [(2, 1), (3, 4), (16, 1)])
def test_a_resume_at_another_global_batch_finishes_the_epoch_exactly(unbroken, tmp_path, batch, accumulation):
    folder, steps = unbroken
    seen = numbers(train(Draws(22), tmp_path, batch, accumulation, folder / "checkpoint-1", num_train_epochs=3))
    assert sorted(seen[:14]) == sorted(numbers(steps)[8:22])


def test_checkpoints_that_cannot_give_the_same_batches(unbroken, tmp_path):
    folder, steps = unbroken
    checkpoint = shutil.copytree(folder / "checkpoint-4", tmp_path / "old")
    with pytest.raises(feedline.StateError, match=r"length was 22 and is now 23.*set ignore_data_skip=True"):
        train(Draws(23), tmp_path, 4, 2, checkpoint)
    assert len(train(Draws(23), tmp_path, 4, 2, checkpoint, ignore_data_skip=True)) == 2
    (checkpoint / "feedline_state.json").write_text('{"version"')
    with pytest.raises(feedline.StateError, match=r"feedline_state\.json is damaged"):
        train(Draws(22), tmp_path, 4, 2, checkpoint)
    (checkpoint / "feedline_state.json").unlink()
    with pytest.warns(feedline.FeedlineWarning, match="written with another order"):
        assert train(Draws(22), tmp_path, 4, 2, checkpoint) == after(steps, 4)


@pytest.mark.parametrize("step", [2, 3])
def test_a_checkpoint_on_sigterm_keeps_the_batches_of_the_unfinished_step(unbroken, tmp_path, step):
    class Preempted(Trainer):
        def training_step(self, *arguments):
            for callback in self.callback_handler.callbacks:
                if hasattr(callback, "jit_manager"):
                    callback.jit_manager.is_checkpoint_requested = self.state.global_step == step
            return super().training_step(*arguments)

    train(Draws(22), tmp_path, 4, 2, kind=Preempted, enable_jit_checkpoint=True, save_strategy="no")
    resumed = train(Draws(22), tmp_path, 4, 2, tmp_path / f"checkpoint-{step}", save_strategy="no")
    assert resumed == after(unbroken[1], step)


def test_sounds_are_grouped_by_the_processors_input_and_parquet_by_its_length_column(tmp_path):
    class Listener(torch.nn.Module):
        def forward(self, input_values):
            raise NotImplementedError

    def lengths(dataset, **options):
        settings = arguments(tmp_path, train_sampling_strategy="group_by_length", per_device_train_batch_size=4)
        trainer = Trainer(Listener(), settings, list, train_dataset=dataset, **options)
        return [sorted({len(row["input_values"]) for row in batch}) for batch in trainer.get_train_dataloader()]

    sizes = [1, 9] * 8
    sounds = type(table(1)).from_dict({"input_values": [[0.5] * size for size in sizes]})
    sounds.add_column("length", sizes).to_parquet(tmp_path / "a.parquet")
    expected = [[1], [1], [9], [9]]
    assert sorted(lengths(sounds, processing_class=transformers.Wav2Vec2FeatureExtractor())) == expected
    assert sorted(lengths(feedline.Parquet(tmp_path / "a.parquet"))) == expected


def test_a_table_is_grouped_by_its_unused_length_column(tmp_path):
    options = {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True}
    steps = train(table(42), tmp_path, 2, 2, **options)
    assert np.mean([np.ptp([number * 7 % 11 for number, _ in samples]) for samples in steps.values()]) < 3
    assert train(table(42), tmp_path / "again", 2, 2, tmp_path / "checkpoint-3", **options) == after(steps, 3)


def overriding(base):
    class OwnLoader(base):
        def get_train_dataloader(self):
            return feedline.Loader(self.train_dataset, 4, True, seed=42, num_workers=0, batch_transform=used)

    def used(batch):
        return {"number": batch["number"], "draw": batch["draw"].float()}

    return OwnLoader


def test_a_subclass_with_its_own_loader_resumes_and_the_stock_trainer_is_refused(unbroken, tmp_path):
    folder, steps = unbroken
    assert train(Draws(22), tmp_path, 4, 2, folder / "checkpoint-4", overriding(Trainer)) == after(steps, 4)
    assert train(Draws(22), tmp_path, 4, 2, folder / "checkpoint-3", overriding(transformers.Trainer)) == after(
        steps, 3
    )
    with pytest.raises(feedline.ConfigError, match=r"wrong batches; use feedline\.transformers\.Trainer"):
        train(Draws(22), tmp_path, 4, 2, folder / "checkpoint-4", overriding(transformers.Trainer))


def test_skipping_through_accelerate_warns():
    import accelerate

    with pytest.warns(feedline.FeedlineWarning, match=r"call loader\.skip"):
        accelerate.skip_first_batches(feedline.Loader(range(8), 2), 1)


def test_what_a_loader_cannot_do_goes_through_the_stock_one_with_a_warning(tmp_path):
    class Backwards(Trainer):
        def _get_train_sampler(self, dataset=None):
            return range(7, -1, -1)

    with pytest.warns(feedline.FeedlineWarning, match="Backwards has a sampler of its own"):
        assert numbers(train(Draws(8), tmp_path, 1, 1, kind=Backwards, max_steps=3)) == [7, 6, 5]
    with pytest.warns(feedline.FeedlineWarning, match=r"read its files with feedline\.Parquet"):
        assert numbers(train(table(8).to_iterable_dataset(), tmp_path, 1, 1, max_steps=3)) == [0, 1, 2]


@pytest.mark.parametrize("count", [1, 7, 9])
def test_predictions_equal_the_stock_trainers_and_no_sample_is_dropped(tmp_path, count):
    options = {"dataloader_drop_last": True, "train_sampling_strategy": "group_by_length"}
    np.testing.assert_equal(predict(count, tmp_path, **options), predict(count, tmp_path, transformers.Trainer))


def test_metrics_by_batch_learn_which_is_the_last(tmp_path):
    calls = []

    def compute_metrics(results, compute_result):
        calls.append((results.label_ids[:, 0].tolist(), compute_result))
        return {"calls": len(calls)}

    options = {"batch_eval_metrics": True, "dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    settings = arguments(tmp_path, per_device_eval_batch_size=3, **options)
    trainer = Trainer(language_model(), settings, padded, eval_dataset=sentences(4), compute_metrics=compute_metrics)
    assert [trainer.evaluate()["eval_calls"] for _ in range(2)] == [2, 4]
    assert calls == 2 * [([0, 1, 2], False), ([3], True)]
    assert trainer.get_eval_dataloader() is trainer.get_eval_dataloader()
    assert trainer.evaluate(sentences(2))["eval_calls"] == 5
    assert calls[-1] == ([0, 1], True)


def test_lists_of_labels_are_refused_where_the_ranks_would_wait_for_each_other(tmp_path, monkeypatch):
    class Detector(torch.nn.Linear):
        def forward(self, pixels, labels):
            return {"loss": pixels.mean(), "logits": pixels}

    def collate(samples):
        return {"pixels": torch.ones(len(samples), 1), "labels": [{"boxes": torch.ones(1, 4)} for _ in samples]}

    def evaluate(count, **options):
        settings = arguments(tmp_path, per_device_eval_batch_size=2, eval_do_concat_batches=False, **options)
        return Trainer(Detector(1, 1), settings, collate, compute_metrics=lambda _: {}).evaluate(sentences(count))

    assert evaluate(7)["eval_loss"] == 1
    monkeypatch.setattr("feedline.transformers.trainer.Topology", lambda *_, **peers: feedline.Topology(0, 2, **peers))
    with pytest.raises(feedline.ConfigError, match=r"7 samples do not fill global batches of 4.*prediction_loss_only"):
        evaluate(7)
    assert evaluate(8)["eval_loss"] == evaluate(7, prediction_loss_only=True)["eval_loss"] == 1


def first_batch(model, dataset, tmp_path, **options):
    trainer = Trainer(model, arguments(tmp_path, max_steps=1), train_dataset=dataset, **options)
    batch = next(iter(trainer.get_train_dataloader()))
    assert np.isfinite(trainer.train().training_loss)
    return batch


@pytest.mark.parametrize("wrap", [lambda images: images, list], ids=["native", "own code"])
def test_images_and_labels_get_the_models_names(folder, tmp_path, wrap):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=29)
    images = wrap(feedline.ImageFolder(folder, augment()))
    batch = first_batch(transformers.ResNetForImageClassification(config), images, tmp_path)
    assert {name: tuple(value.shape) for name, value in batch.items()} == {
        "pixel_values": (8, 3, 16, 16),
        "labels": (8,),
    }


@pytest.mark.parametrize("removes", [True, False])
def test_dicts_from_shards_lose_what_the_default_collator_drops(tmp_path, removes):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=29)
    fields = {"key": "__key__", "pixel_values": "jpg", "label": "cls", "unused": "cls"}
    shards = feedline.Tars(write_shards(tmp_path / "shards"), augment(), fields=fields)
    settings = arguments(tmp_path, remove_unused_columns=removes)
    trainer = Trainer(transformers.ResNetForImageClassification(config), settings, train_dataset=shards)
    batch = next(iter(trainer.get_train_dataloader()))
    assert set(batch) == {"pixel_values", "labels"} | (set() if removes else {"unused"})


def test_every_target_of_a_window_counts_once(tmp_path):
    path, model = write_megatron(tmp_path / "text", documents(30, vocabulary=50)), language_model()
    windows = feedline.Tokens(path, 8)
    assert list(first_batch(model, windows, tmp_path)) == ["input_ids", "labels", "shift_labels"]
    tokens, targets = torch.utils.data.default_collate(list(windows))
    expected = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), targets.flatten())
    assert Trainer(model, arguments(tmp_path)).evaluate(windows)["eval_loss"] == pytest.approx(
        expected.item(), rel=1e-5
    )
    with pytest.raises(feedline.ConfigError, match=r"wrap it in feedline\.Packed"):
        first_batch(model, feedline.Tokens(path), tmp_path)


@pytest.fixture(scope="module")
def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(50)}, "2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def test_the_documents_of_packed_rows_never_see_each_other(tmp_path, tokenizer):
    model, rows = language_model(), feedline.Packed(sentences(9), 128)
    trainer = Trainer(model, arguments(tmp_path), processing_class=tokenizer)
    alone = Trainer(model, arguments(tmp_path, per_device_eval_batch_size=9), padded).evaluate(sentences(9))
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-6)
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with pytest.raises(feedline.ConfigError, match="adds an attention_mask"):
        Trainer(model, arguments(tmp_path), masking).evaluate(rows)
    with pytest.raises(feedline.ConfigError, match="use_cache=True"):
        Trainer(model, arguments(tmp_path, use_cache=True)).evaluate(rows)
    with pytest.raises(feedline.ConfigError, match="has no position_ids"):
        Trainer(Witness(), arguments(tmp_path)).evaluate(rows)


def test_packed_documents_stay_apart_in_a_multimodal_model_and_a_recurrent_one_is_warned_of(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(text_config=language_model().config, vision_config=vision)
    model, rows = transformers.LlavaForConditionalGeneration(config), feedline.Packed(sentences(9), 128)
    alone = Trainer(model, arguments(tmp_path, per_device_eval_batch_size=9), padded).evaluate(sentences(9))
    packed = Trainer(model, arguments(tmp_path)).evaluate(rows)
    assert packed["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-6)
    config = transformers.Lfm2Config(vocab_size=50, num_key_value_heads=2, layer_types=["conv"], **sizes)
    with pytest.warns(feedline.FeedlineWarning, match="recurrent or convolution layers"):
        Trainer(transformers.Lfm2ForCausalLM(config), arguments(tmp_path)).get_test_dataloader(rows)


def test_flash_attention_gets_one_packed_row_at_a_time(tmp_path):
    model, rows = language_model(), feedline.Packed(sentences(9), 16)
    model.config._attn_implementation = "flash_attention_2"

    def first(size):
        trainer = Trainer(model, arguments(tmp_path, per_device_train_batch_size=size), train_dataset=rows)
        return next(iter(trainer.get_train_dataloader()))

    assert first(1)["position_ids"].shape == (1, 16)
    with pytest.raises(feedline.ConfigError, match="only in a batch of one row, and this one has 2"):
        first(2)


def test_the_labels_of_a_window_keep_its_loss_mask(tmp_path):
    path = write_datatrove(tmp_path / "text", [[1, 2, 3, 4, 5]])
    (tmp_path / "text.ds.loss").write_bytes(bytes([1, 0, 1, 1, 0]))
    batch = first_batch(language_model(), feedline.Tokens(path, 4), tmp_path)
    assert [each[0].tolist() for each in batch.values()] == [[1, 2, 3, 4], [1, -100, 3, 4], [-100, 3, 4, -100]]


def test_a_stream_is_read_once_across_a_resume(place, tmp_path):  # noqa: F811
    with feedline.StreamWriter(*place) as out:
        out.put(number=np.arange(24), draw=np.zeros(24, np.float32))
        out.finish()

    def stream():
        return feedline.RedisStream(*place, mode="once")

    steps = train(stream(), tmp_path, 2, 2, max_steps=8)
    assert sorted(numbers(steps)) == list(range(24))
    assert train(stream(), tmp_path / "again", 2, 2, tmp_path / "checkpoint-2", max_steps=8) == after(steps, 2)


@pytest.mark.slow
def test_the_mixin_resumes_trls_trainer(tmp_path, tokenizer):
    trl = pytest.importorskip("trl")
    import datasets

    class SFTTrainer(TrainerMixin, trl.SFTTrainer):
        pass

    def run(folder, resume=None):
        texts = [" ".join(map(str, sentence["input_ids"])) for sentence in sentences(20)]
        options = {"use_cpu": True, "bf16": False, "report_to": [], "save_steps": 3, "per_device_train_batch_size": 4}
        trainer = SFTTrainer(
            language_model(),
            trl.SFTConfig(str(folder), num_train_epochs=1, **options),
            train_dataset=datasets.Dataset.from_dict({"text": texts}),
            processing_class=tokenizer,
        )
        trainer.train(resume)
        assert isinstance(trainer.get_train_dataloader(), feedline.Loader)
        return trainer.model.lm_head.weight

    assert torch.equal(run(tmp_path), run(tmp_path / "again", str(tmp_path / "checkpoint-3")))


def test_mistakes_in_the_set_up_are_named(tmp_path):
    with pytest.raises(feedline.ConfigError, match="after the trainer"):
        type("Wrong", (transformers.Trainer, TrainerMixin), {})
    with pytest.raises(feedline.ConfigError, match="loader_options has batch_size, shufle,"):
        Trainer(Witness(), arguments(tmp_path), loader_options={"shufle": True, "batch_size": 2})
    trainer = Trainer(Witness(), arguments(tmp_path), train_dataset=Draws(9), loader_options={"shuffle": "blocks"})
    assert "blocks" in trainer.get_train_dataloader().state_dict()["order"]


@pytest.mark.parametrize(
    ("name", "old", "oldest"), [("transformers", "5.9.0", "5.10.1"), ("accelerate", "1.2.1", "1.3")]
)
def test_a_version_below_the_declared_one_is_refused(monkeypatch, name, old, oldest):
    assert f'"{name}>={oldest}"' in (TESTS.parent / "pyproject.toml").read_text()
    monkeypatch.setattr(sys.modules[name], "__version__", old)
    with pytest.raises(ImportError, match=f"{name} {old} is too old.*{name}>={oldest}"):
        importlib.reload(feedline.transformers)
