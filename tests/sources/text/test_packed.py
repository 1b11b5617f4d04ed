"""What the rows of a `Packed` hold, and what a real model makes of them."""

import json
import pickle

import numpy as np
import pytest
import torch
from support.documents import numbered_documents, sequences_in
from support.storage_servers import loopback_only, server  # noqa: F401
from support.tokens import write_datatrove, write_megatron
from torch.utils.data import ConcatDataset, Subset

import feedline
from feedline import ConfigError, FeedlineWarning, Packed, SampleError, StateError

LENGTHS = [5, 0, 12, 3, 3, 7, 1, 8, 2]
DOCUMENTS = numbered_documents(LENGTHS)
WHOLE = [each for each in DOCUMENTS if each]


@pytest.mark.parametrize(
    "form", [list, torch.tensor, bytes, lambda ids: np.array(ids, np.uint16), lambda ids: {"input_ids": ids, "id": "x"}]
)
def test_every_token_comes_once_and_is_a_target_unless_it_begins_a_document(form):
    packed = Packed([form(each) for each in DOCUMENTS], 16)
    assert sequences_in(packed) == WHOLE
    assert sequences_in(packed, "labels") == [[-100, *each[1:]] for each in WHOLE]
    for row in packed:
        assert {name: (each.shape, each.dtype) for name, each in row.items()} == dict.fromkeys(
            ["input_ids", "labels", "position_ids"], ((16,), torch.int64)
        )
        assert (row["labels"][row["input_ids"] == 0] == -100).all()


def test_a_row_in_full():
    packed = Packed([[7, 8], {"input_ids": [4, 5, 6], "labels": [-100, -100, 6]}], 8, pad_id=9, shift_labels=True)
    assert {name: values.tolist() for name, values in packed[-1].items()} == {
        "input_ids": [4, 5, 6, 7, 8, 9, 9, 9],
        "labels": [-100, -100, 6, -100, 8, -100, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 0, 1, 2],
        "shift_labels": [-100, 6, -100, 8, -100, -100, -100, -100],
    }


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "label_mask"])
def test_the_masks_of_trl_of_olmo_and_of_chat_templates_are_kept_in_every_part(mask):
    sample = {"input_ids": np.arange(1, 8, dtype=np.uint16), mask: [0, 0, 1, 1, 1, 0, 1], "attention_mask": [1] * 7}
    assert sequences_in(Packed([sample], 4, overlong="split"), "labels") == [[-100, -100, 3, 4], [-100, -100, 7]]


def test_an_overlong_document_is_an_error_unless_it_may_be_cut():
    with pytest.raises(ConfigError, match=r'too short for 2 of 9 documents: sample 2 has 12 tokens.*overlong="split"'):
        Packed(DOCUMENTS, 7)
    split, truncated = (Packed(DOCUMENTS, 7, overlong=choice) for choice in ("split", "truncate"))
    assert sequences_in(split) == [each[start : start + 7] for each in WHOLE for start in range(0, len(each), 7)]
    assert sequences_in(truncated) == [each[:7] for each in WHOLE]
    common = {"length": 7, "documents": 9, "empty_documents": 1, "split_documents": 0, "truncated_documents": 0}
    assert split.stats() == common | {
        "rows": 6,
        "tokens": 41,
        "fill": 41 / 42,
        "split_documents": 2,
        "truncated_tokens": 0,
    }
    assert truncated.stats() == common | {
        "rows": 5,
        "tokens": 35,
        "fill": 1,
        "truncated_documents": 2,
        "truncated_tokens": 6,
    }
    assert "41 tokens of 9 documents in 6 rows of 7, 97.62% full" in split.explain()
    assert "2 document(s) truncated, which cut 6 tokens" in feedline.Loader(truncated, 2).explain()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("train.bin", {}, "open it first, with feedline.Tokens"),
        ({"train": DOCUMENTS}, {}, r"keys \['train'\]; pass one dataset"),
        ([[], []], {}, "no tokens to pack"),
        ([], {}, "no tokens to pack"),
        (feedline.Mix([DOCUMENTS]), {}, r"write Mix\(Packed"),
        (DOCUMENTS, {"overlong": "drop"}, "overlong='drop' is unknown"),
        (DOCUMENTS, {"pad_id": None}, "pad_id=None"),
        (DOCUMENTS, {"lengths": [1, 2]}, "2 numbers for 9 samples"),
        (DOCUMENTS, {"lengths": "length"}, "not a list of numbers"),
        ([[1], [2]], {"lengths": [1, -1]}, r"lengths\[1\]=-1"),
        ([[1], [2]], {"lengths": [1.5, 1]}, r"lengths\[0\]=1.5"),
    ],
)
def test_bad_arguments_are_named(source, options, message):
    with pytest.raises(ConfigError, match=message):
        Packed(source, 16, **options)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("some text", "The sample is a str"),
        ({"text": "some"}, "no input_ids; tokenize"),
        ({"input_ids": torch.ones(1, 3).long()}, r"shape \(1, 3\)"),
        ([0.5, 1.0], "float64"),
        (([1, 2], [3]), "is a tuple"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids and 1 labels"),
        ({"input_ids": [1, 2], "labels": 1}, "labels is a int"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "is padded"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1]}, "has loss_mask, which"),
        ({"input_ids": [1, 2], "shift_labels": [-100, -100]}, "has shift_labels, which"),
        ({"input_ids": [1, 2], "seq_lengths": [1, 1]}, "is packed already"),
        ({"input_ids": [1, 2], "position_ids": [0, 0]}, "is packed already"),
    ],
)
def test_a_bad_sample_is_named(sample, message):
    with pytest.raises(SampleError, match=f"sample 1: .*{message}"):
        list(Packed([[1], sample], 16))


@pytest.mark.parametrize("wrong", [11, 13])
def test_a_wrong_length_is_an_error_even_where_bad_samples_are_replaced(wrong):
    packed = Packed(DOCUMENTS, 8, lengths=[5, 0, wrong, *LENGTHS[3:]], overlong="truncate")
    with pytest.raises(ConfigError, match=f"sample 2 was packed as {wrong} tokens and has 12.*correct lengths="):
        list(feedline.Loader(packed, 2, num_workers=0, on_error="replace"))


def test_a_state_is_refused_for_another_packing_of_as_many_rows():
    state = feedline.Loader(Packed(DOCUMENTS, 16), 2).state_dict()
    feedline.Loader(pickle.loads(pickle.dumps(Packed(DOCUMENTS, 16, lengths=LENGTHS))), 1).load_state_dict(state)
    for other in Packed(DOCUMENTS, 17), Packed(DOCUMENTS[::-1], 16):
        with pytest.raises(StateError, match="another loader: source was"):
            feedline.Loader(other, 2).load_state_dict(state)


def test_subsets_and_mixtures():
    joined = ConcatDataset([Subset(DOCUMENTS, [7, 0]), DOCUMENTS[2:4]])
    assert sequences_in(Packed(joined, 16)) == [DOCUMENTS[index] for index in (0, 2, 3, 7)]
    mix = feedline.Mix([Packed(DOCUMENTS[:4], 16), Packed(DOCUMENTS[4:], 16)])
    batches = feedline.Loader(mix, 1, shuffle=True, num_workers=0)
    assert sequences_in({name: rows[0] for name, rows in batch.items()} for batch in batches) == WHOLE


def test_token_files_are_packed_and_each_part_of_a_long_document_is_fetched_once(tmp_path, server):  # noqa: F811
    samples = numbered_documents([*LENGTHS, 3000])
    local = feedline.Tokens(write_megatron(tmp_path / "text", samples))
    expected = sequences_in(Packed(samples, 100, overlong="split"))
    assert sequences_in(Packed(Subset(local, range(10)), 100, overlong="split")) == expected
    with pytest.raises(ConfigError, match="leave seq_len out"):
        Packed(feedline.Tokens(tmp_path / "text.bin", 8), 16)
    server.files |= {f"bucket/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    packed = Packed(feedline.Tokens("s3://bucket/text.bin", storage_options=server.options()), 100, overlong="split")
    server.seen.clear()
    with feedline.Loader(packed, 4, collate_fn=list, num_workers=1) as loader:
        assert sequences_in(row for batch in loader for row in batch) == expected
    assert server.bytes_sent(".bin") < 3 * len(server.files["bucket/text.bin"])
    assert len(server.seen) < 10


@pytest.mark.parametrize("remote", [False, True])
def test_datatroves_loss_masks_reach_the_labels_and_the_targets(remote, tmp_path, server):  # noqa: F811
    write_datatrove(tmp_path / "a", DOCUMENTS[:4])
    write_datatrove(tmp_path / "b", DOCUMENTS[4:])
    (tmp_path / "a.ds.loss").write_bytes(bytes(token % 3 > 0 for token in range(1, 21)))
    labels = {token: -100 if token <= 20 and token % 3 == 0 else token for token in range(1, 42)}
    server.files |= {f"bucket/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}

    def tokens(seq_len=None):
        return feedline.Tokens("s3://bucket/*.ds" if remote else tmp_path, seq_len, storage_options=server.options())

    def read(source):
        with feedline.Loader(source, 10, num_workers=1) as loader:
            server.seen.clear()
            (batch,) = loader
        assert sum(request.path.endswith(".loss") for request in server.seen) == remote
        return batch

    batch = read(Packed(tokens(), 7, overlong="split"))
    assert sequences_in(
        (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)), "labels"
    ) == [[-100, *map(labels.get, each[start + 1 : start + 7])] for each in WHOLE for start in range(0, len(each), 7)]
    inputs, targets = read(tokens(8))
    assert (inputs.flatten().tolist(), targets.flatten().tolist()) == ([*range(1, 41)], [*labels.values()][1:])
    assert tokens()[4].tolist() == DOCUMENTS[4]
    with pytest.warns(FeedlineWarning, match="loss mask"):
        assert tokens()[0].tolist() == DOCUMENTS[0]


def test_a_loss_mask_must_fit_its_tokens_and_be_there_on_resuming(tmp_path):
    path, mask = write_datatrove(tmp_path / "a", DOCUMENTS), tmp_path / "a.ds.loss"
    mask.write_bytes(bytes(40))
    with pytest.raises(ConfigError, match=r"a\.ds\.loss has 40 bytes.* 41 tokens"):
        feedline.Tokens(path)
    mask.write_bytes(bytes(41))
    state = feedline.Loader(feedline.Tokens(path, 4), 2).state_dict()
    mask.unlink()
    with pytest.raises(StateError, match="source was"):
        feedline.Loader(feedline.Tokens(path, 4), 2).load_state_dict(state)


def test_a_config_packs_flattens_and_groups(tmp_path):
    config = {
        "dataset": {"_target_": "feedline.Packed", "source": DOCUMENTS, "length": 8, "overlong": "split"},
        "batch_transform": {"_target_": "feedline.Packed.flatten", "_partial_": True},
        "group_by": [3, 1, 3, 1, 1, 3],
        "batch_size": 3,
        "num_workers": 0,
    }
    (tmp_path / "loader.json").write_text(json.dumps(config))
    loader = feedline.from_config(tmp_path / "loader.json")
    assert [sorted(batch) for batch in loader.batch_sampler] == [[0, 2, 5], [1, 3, 4]]
    assert [batch["input_ids"].shape for batch in loader] == [(1, 24)] * 2


def test_the_flattened_form_is_that_of_transformers_own_collator():
    pytest.importorskip("transformers")
    from transformers import DataCollatorWithFlattening

    packed = Packed(numbered_documents([4, 3, 2, 1, 5]), 5)
    (ours,) = feedline.Loader(packed, 3, batch_transform=Packed.flatten, num_workers=0)
    parts = ours["input_ids"][0].tensor_split(ours["cu_seq_lens_q"][1:-1].tolist())
    assert sorted(part.tolist() for part in parts) == numbered_documents([4, 3, 2, 1, 5])
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": each.tolist()} for each in parts])
    assert ours.pop("use_cache") is False
    torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_real_model_has_the_same_loss_over_the_rows_as_over_the_documents_one_by_one(attention):
    pytest.importorskip("transformers")
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, initializer_range=0.5, attn_implementation=attention, **sizes)
    model = LlamaForCausalLM(config).requires_grad_(False)
    samples = [{"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]} for ids in WHOLE]

    def total_loss(batches, **options):
        return sum(model(**batch, **options, num_items_in_batch=1).loss.item() for batch in batches)

    def loader(shift_labels=False, **options):
        return feedline.Loader(Packed(samples, 16, shift_labels=shift_labels), 2, num_workers=0, **options)

    expected = pytest.approx(total_loss({k: torch.tensor([v]) for k, v in each.items()} for each in samples), rel=1e-5)
    assert total_loss(loader(), use_cache=False) == expected
    assert total_loss(loader(shift_labels=True), use_cache=False) == expected
    assert total_loss(loader(batch_transform=Packed.flatten)) == expected
    assert total_loss(loader()) != expected  # With a cache the documents see each other, as the manual warns.
