"""Has the real megatron-core and datatrove write tiny token files, and notes in expected.json what they hold.

This is how tests/golden/tokens was made:

    make token-tools
    PYTHONPATH=build/token-tools .venv/bin/python tests/support/jobs/real_token_files.py tests/golden/tokens
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger
from datatrove.utils.dataset import DatatroveFileDataset
from megatron.core import utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, _get_ltor_masks_and_position_ids
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from tokenizers import Tokenizer, models, pre_tokenizers

EOS, SEQ_LEN = 7, 12


def documents(count, vocabulary):
    return [[vocabulary - 1 - (31 * k + 977 * n) % 5000 for n in range(k * 7 % 11 + 1)] + [EOS] for k in range(count)]


def megatron_files(folder):
    def write(name, dtype, documents, sentences=lambda document: [len(document)], modes=False):
        builder = IndexedDatasetBuilder(f"{folder}/{name}.bin", dtype, multimodal=modes)
        for document in documents:
            builder.add_document(document, sentences(document), [1] if modes else None)
        builder.finalize(f"{folder}/{name}.idx")
        return documents

    def in_threes(document):
        return [len(document[start : start + 3]) for start in range(0, len(document), 3)]

    found = {
        "megatron.bin": write("megatron", np.uint16, documents(25, 65_000)),
        "megatron-wide.bin": write("megatron-wide", np.int32, documents(5, 150_000)),
        "megatron-sentences.bin": write("megatron-sentences", np.uint16, [[], *documents(5, 65_000), []], in_threes),
        "megatron-modes.bin": write("megatron-modes", np.uint16, documents(3, 65_000), modes=True),
    }
    merger = IndexedDatasetBuilder(f"{folder}/megatron-merged.bin", np.uint16)
    for name in "megatron-sentences", "megatron":
        merger.add_index(f"{folder}/{name}")
    merger.finalize(f"{folder}/megatron-merged.idx")
    return found | {"megatron-merged.bin": found["megatron-sentences.bin"] + found["megatron.bin"]}


def megatron_splits(prefix):
    """Return the numbers of the documents in each part, for several splits."""
    found = {}
    for split in "50,30,20", "1,1,1", "90,8,2", "2,1":
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=1,
            blend=([prefix], None),
            split=split,
            path_to_cache="indexes",
            tokenizer=SimpleNamespace(eod=EOS, vocab_size=65_000, unique_identifiers={}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        )
        parts = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()
        found[split] = [part.indices.tolist() for part in parts if part is not None]
    return found


def megatron_context_shares(prefix):
    """Return the first two windows with Megatron's positions and mask, as each rank of two and of three gets them."""
    dataset = IndexedDataset(prefix)  # Its arrays are valid only while it lives.
    tokens = torch.from_numpy(np.concatenate(dataset[:]).astype(np.int64))
    inputs, labels = (tokens[start : start + 2 * SEQ_LEN].view(2, -1) for start in (0, 1))
    masks, _, positions = zip(*(_get_ltor_masks_and_position_ids(row, EOS, *[True] * 4) for row in inputs), strict=True)
    whole = {
        "tokens": inputs,
        "labels": labels,
        "position_ids": torch.stack(positions),
        "attention_mask": torch.stack(masks).int(),
    }

    def share(rank, ranks):
        with mock.patch.multiple(utils, get_pg_size=lambda _: ranks, get_pg_rank=lambda _: rank):
            return {key: value.tolist() for key, value in utils.get_batch_on_this_cp_rank(dict(whole), "any").items()}

    return [[share(rank, ranks) for rank in range(ranks)] for ranks in (1, 2, 3)]


def datatrove_files(folder):
    """Return each file's documents as datatrove's own reader gives them, or the input where its order is kept."""

    def tokenize(name, vocabulary, place=folder, **options):
        tokenizer = Tokenizer(models.WordLevel({f"w{id}": id for id in range(vocabulary)}, "w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save("tokenizer.json")
        texts = [" ".join(f"w{id}" for id in each[:-1]) for each in documents(6, vocabulary)]
        step = DocumentTokenizer(str(place), "tokenizer.json", None, name, f"w{EOS}", seed=0, **options)
        step.run(Document(text, str(number)) for number, text in enumerate(texts))
        return documents(6, vocabulary)

    found = {
        "plain_00000_unshuffled.ds": tokenize("plain", 6000, shuffle_documents=False, save_loss_metadata=True),
        "wide_00000_unshuffled.ds": tokenize("wide", 70_000, shuffle_documents=False, save_final_metadata=False),
    }
    tokenize("shuffled", 6001, max_tokens_per_file=25)
    tokenize("chunks", 6002, shuffle_chunk_size=9)
    for name, vocabulary in ("a", 6003), ("b", 6004):
        tokenize(name, vocabulary, "parts")
    DocumentTokenizerMerger("parts", str(folder), "merged", seed=0).run()
    for path in sorted(folder.glob("*.ds")):
        if path.name not in found and (size := path.stat().st_size // 2):
            whole = DatatroveFileDataset(str(path), size - 1, return_positions=True)[0]
            starts = whole["positions"].eq(0).nonzero().flatten()[1:]
            found[path.name] = [each.tolist() for each in whole["input_ids"].tensor_split(starts)]
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        expected = {
            "documents": megatron_files(folder) | datatrove_files(folder),
            "splits": megatron_splits(f"{folder}/megatron"),
            "context shares": megatron_context_shares(f"{folder}/megatron"),
        }
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
