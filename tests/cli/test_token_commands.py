"""`feedline check`, `preview` and `bench` on token files."""

import os

import numpy as np
import pytest
from PIL import Image
from support import tokens as files
from support.commands import config, target
from support.tokens import EOS, documents, joined

pytest_plugins = ["support.commands"]

DOCUMENTS = documents(400)
TOKENS = joined(DOCUMENTS)


def test_check_counts_what_the_files_hold(run, tmp_path):
    files.write_megatron(tmp_path / "a", DOCUMENTS[:100])
    files.write_datatrove(tmp_path / "b", DOCUMENTS[100:], np.uint32)
    report = run("check", tmp_path, "--eos", EOS, "--seq-len", 8, "--json").json
    assert (report["ok"], report["samples"]) == (True, (len(TOKENS) - 1) // 8)
    lengths = sorted(map(len, DOCUMENTS))
    assert report["tokens"] == {
        "count": len(TOKENS),
        "formats": {"Megatron uint16": 1, "datatrove uint32": 1},
        "ids": {"min": EOS, "max": TOKENS.max()},
        "documents": {"count": 400, "length": {"min": 1, "median": lengths[199], "max": 20}},
        "separators": {"eos=7": 400},
    }
    assert "100 documents in indexes" in run("check", tmp_path / "a").out
    assert run("check", tmp_path / "a.idx", "--eos", 3).status == 1


def test_check_names_every_bad_file(run, tmp_path):
    files.write_llmc(tmp_path / "sound", DOCUMENTS)
    files.write_llmc(tmp_path / "unfinished", [*DOCUMENTS, np.zeros(2000)])
    os.truncate(files.write_llmc(tmp_path / "short", DOCUMENTS), 2000)
    files.write_numpy(tmp_path / "signed", DOCUMENTS, np.int16)
    damaged = files.write_megatron(tmp_path / "damaged", DOCUMENTS)
    with open(tmp_path / "damaged.idx", "r+b") as index:
        index.seek(34)
        index.write(b"\xff")
    result = run("check", tmp_path / "*", "--json")
    causes = {os.path.basename(each["file"]): each["cause"] for each in result.json["bad"]}
    assert (result.status, set(causes)) == (1, {"short.bin", "signed.npy", "damaged.bin"})
    assert causes["short.bin"].startswith("cut short")
    assert result.json["odd"][0]["examples"] == [str(tmp_path / "unfinished.bin")]
    result = run("check", config(tmp_path / "c.json", target("feedline.Tokens", pattern=str(damaged), seq_len=8)))
    assert (result.status, "damaged.idx is damaged" in result.out) == (1, True)


@pytest.mark.parametrize("command", ["check", "preview", "bench"])
def test_bare_tokens_need_their_dtype_and_other_data_takes_none(run, tmp_path, command):
    result = run(command, files.write_bare(tmp_path / "a", DOCUMENTS))
    assert (result.status, "pass --dtype" in result.err) == (2, True)
    result = run(command, "a.tar", "--dtype", "uint16")
    assert (result.status, "--dtype is for token files" in result.err) == (2, True)


def test_preview_shows_windows_as_ids_or_as_text(run, tmp_path):
    from tokenizers import Tokenizer, models

    path = files.write_bare(tmp_path / "a", [[1, 2, 0, 2, 1, 1, 0]])
    report = run("preview", path, "--dtype", "uint16", "--eos", 0, "--json").json
    assert report["captions"] == [["2 sequences, 100% targets", "1 2 0", "2 1 1"]]
    Tokenizer(models.WordLevel({"<eos>": 0, "red": 1, "\x1b[2J": 2}, "<eos>")).save("tokenizer.json")
    assert (
        r"'red \x1b[2J <eos>'"
        in run("preview", path, "--dtype", "uint16", "--eos", 0, "--tokenizer", "tokenizer.json").out
    )
    assert "'red " in run("preview", path, "--dtype", "uint16", "--tokenizer", ".").out
    missing = run("preview", path, "--dtype", "uint16", "--tokenizer", "none.json")
    assert (missing.status, "pip install" in missing.err) == (2, False)


def test_a_preview_shows_the_loss_mask_of_windows(run, tmp_path):
    path = files.write_datatrove(tmp_path / "a", [[1, 2, 3, 4, 5]])
    (tmp_path / "a.ds.loss").write_bytes(bytes([1, 0, 1, 1, 1]))
    assert run("preview", path, "--json").json["captions"] == [["1 sequence, 75% targets", "1 2 3 4"]]


def test_packed_rows_are_previewed_and_checked(run, tmp_path):
    path = files.write_megatron(tmp_path / "a", [[5, 6, 7], [8, 9, 10, 11]])
    packed = config(
        tmp_path / "c.json", target("feedline.Packed", source=target("feedline.Tokens", pattern=str(path)), length=9)
    )
    ((summary, *sequences),) = run("preview", packed, "--json").json["captions"]
    assert (summary, sorted(sequences)) == ("3 sequences, 56% targets", ["0 0", "5 6 7", "8 9 10 11"])
    with Image.open("preview.png") as sheet:
        assert {(102, 170, 238), (34, 56, 79), (238, 170, 85)} <= {colour for _, colour in sheet.getcolors(10**6)}
    report = run("check", packed, "--json").json
    assert (report["ok"], report["samples"], report["tokens"]["documents"]["count"]) == (True, 1, 2)


def test_check_says_how_full_the_rows_are_and_names_a_document_that_cannot_be_packed(run, tmp_path):
    samples = [[1] * 7, {"input_ids": [2, 3], "labels": [2]}, [4]]
    packed = config(tmp_path / "c.json", target("feedline.Packed", source=samples, length=5, overlong="truncate"))
    status, out, _ = run("check", packed)
    assert status == 1
    assert "8 tokens of 3 documents in 2 rows of 5, 80.00% full" in out
    assert "1 document(s) truncated, which cut 2 tokens" in out
    assert "Cannot pack sample 1: The sample has 2 input_ids and 1 labels" in out
    assert [each["fill"] for each in run("check", packed, "--json").json["packing"]] == [0.8]


@pytest.mark.slow
def test_bench_times_windows(run, tmp_path):
    report = run(
        "bench", files.write_megatron(tmp_path / "a", DOCUMENTS), "--seq-len", 16, "--seconds", 0.1, "--json"
    ).json
    assert (report["source"], report["samples"]) == ("Tokens", (len(TOKENS) - 1) // 16)
    assert report["later_epochs"]["rate"] > 0
