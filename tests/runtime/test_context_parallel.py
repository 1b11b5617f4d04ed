"""`split_context=True`, against what Megatron's own function gave, and against the loss of a real model."""

import json
from typing import NamedTuple

import pytest
import torch
from support.common import TESTS
from support.tokens import EOS

from feedline import ConfigError, FeedlineWarning, Loader, Packed, Tokens, Topology

GOLDEN = TESTS / "golden" / "tokens"
MEGATRON = json.loads((GOLDEN / "expected.json").read_text())["context shares"]
ROWS = [
    {"input_ids": torch.arange(8) + 10 * row, "labels": torch.tensor([-100, 1, 2, -100, 4, 5, 6, -100]), "row": row}
    for row in range(2)
]


def shares(source, ranks, **options):
    topologies = [Topology(rank, ranks, context_parallel=ranks) for rank in range(ranks)]
    options = {"split_context": True, "num_workers": 0, **options}
    return [next(iter(Loader(source, 2, topology=topology, **options))) for topology in topologies]


@pytest.mark.parametrize("expected", MEGATRON, ids=len)
def test_each_rank_gets_what_megatron_gives_it(expected):
    windows = Tokens(GOLDEN / "megatron", 12, eos=EOS, positions=True)
    assert [[each.tolist() for each in share] for share in shares(windows, len(expected), num_workers=1)] == [
        [share["tokens"], share["labels"], share["position_ids"]] for share in expected
    ]
    rows = [{key: torch.tensor(value[row]) for key, value in MEGATRON[0][0].items()} for row in range(2)]
    assert [{key: each.tolist() for key, each in share.items()} for share in shares(rows, len(expected))] == expected


def test_labels_are_shifted_and_positions_added_before_the_cut():
    first, second = ({key: value[1].tolist() for key, value in share.items()} for share in shares(ROWS, 2))
    assert first == {
        "input_ids": [10, 11, 16, 17],
        "labels": [-100, 1, 6, -100],
        "shift_labels": [1, 2, -100, -100],
        "position_ids": [0, 1, 6, 7],
        "row": 1,
    }
    assert second["shift_labels"] == [-100, 4, 5, 6]
    assert shares(ROWS, 1)[0].keys() == first.keys()
    given = [row | {"shift_labels": torch.arange(8), "position_ids": torch.arange(8) % 4} for row in ROWS]
    assert [shares(given, 2)[1][key][0].tolist() for key in ("shift_labels", "position_ids")] == [
        [2, 3, 4, 5],
        [2, 3, 0, 1],
    ]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_losses_of_the_shares_add_up_to_the_loss_of_the_whole(ranks):
    pytest.importorskip("transformers")
    from transformers.loss.loss_utils import ForCausalLMLoss

    whole = next(iter(Loader(ROWS, 2, num_workers=0)))
    table = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))  # This gives the logits of each input.

    def loss(batch):
        return ForCausalLMLoss(table[batch["input_ids"]], vocab_size=8, num_items_in_batch=10, **batch).item()

    assert sum(map(loss, shares(ROWS, ranks))) == pytest.approx(loss(whole))


@pytest.mark.parametrize(("data", "context"), [(1, 2), (2, 2), (3, 4)])
def test_a_state_from_one_rank_resumes_with_the_same_rows_on_any_mesh(data, context):
    rows = Packed(Tokens(GOLDEN / "megatron"), 8, overlong="split", shift_labels=True)
    options = {"global_batch_size": 6, "shuffle": True, "drop_last": True, "num_workers": 0}
    batches = iter(whole := Loader(rows, **options))
    next(batches)
    state, expected = whole.state_dict(), next(batches)
    for rank in range(data * context):
        topology = Topology(rank, data * context, context_parallel=context)
        loader = Loader(rows, topology=topology, split_context=True, **options)
        loader.load_state_dict(state)
        (first, chunk), share = divmod(rank, context), next(iter(loader))
        places = torch.arange(8).view(2 * context, -1)[[chunk, -1 - chunk]].flatten()
        torch.testing.assert_close(share, {key: value[first::data, places] for key, value in expected.items()})


class Pair(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor


def test_the_cut_follows_the_batch_transform_and_keeps_the_stages_the_mask_and_the_state():
    pairs = [Pair(torch.arange(8.0)[:, None].repeat(1, 3), torch.arange(8))] * 5
    options = {"batch_size": 2, "pad": "mask", "num_workers": 0, "batch_transform": lambda x, y: Pair(x, y.flip(1))}
    topology = Topology(14, 16, tensor_parallel=2, context_parallel=2, pipeline_parallel=2)
    loader, plain = (
        Loader(pairs, topology=topology, split_stages=True, split_context=splits, **options) for splits in (True, False)
    )
    (batch, valid), _ = next(iter(loader)), next(iter(plain))
    assert (batch.inputs, batch.targets[0].tolist(), valid.tolist()) == (None, [5, 4, 3, 2], [True, True])
    assert loader.state_dict() == plain.state_dict()
    assert shares(pairs, 2)[0].inputs[0, :, 0].tolist() == [0, 1, 6, 7]
    middle = Topology(2, 6, context_parallel=2, pipeline_parallel=3)
    assert list(Loader(pairs, 5, topology=middle, split_stages=True, split_context=True)) == [None]


def test_what_cannot_be_cut_is_refused_or_pointed_out():
    for source, ranks, words in (
        (ROWS, 3, "use a length such as 12"),
        (range(4), 2, "found no tensor"),
        ([row | {"cu_seq_lens_q": torch.arange(2)} for row in ROWS], 2, "flattened"),
        ([row | {"labels": torch.arange(4)} for row in ROWS], 2, r"labels of shape \(2, 4\)"),
    ):
        with pytest.raises(ConfigError, match=words):
            shares(source, ranks)
    with pytest.warns(FeedlineWarning, match="leaves a tensor whole"):
        assert shares([{"image": torch.zeros(3, 4, 4)} | row for row in ROWS], 2)[0]["image"].shape == (2, 3, 4, 4)
