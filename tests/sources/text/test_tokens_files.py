"""Which files `Tokens` finds, what the real tools wrote, and the errors for files that cannot be right."""

import gzip
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
from support import tokens as files
from support.common import TESTS
from support.redis_servers import missing
from support.storage_servers import loopback_only, server  # noqa: F401
from support.tokens import EOS, documents, joined, write_bare, write_megatron

import feedline
from feedline import ConfigError, FeedlineWarning, Tokens

GOLDEN = TESTS / "golden" / "tokens"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
DOCUMENTS = documents(12)
LISTS = [each.tolist() for each in DOCUMENTS]
WRITERS = [
    files.write_megatron,
    files.write_llmc,
    files.write_numpy,
    files.write_datatrove,
    files.write_olmo,
    files.write_scaling,
]


def lists(source):
    return [each.tolist() for each in source]


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(("name", "expected"), EXPECTED["documents"].items())
def test_what_megatron_and_datatrove_wrote_reads_back(name, expected):
    assert lists(Tokens(GOLDEN / name)) == expected
    tokens = joined(expected).tolist()
    assert lists(Tokens(GOLDEN / name, len(tokens) - 1)[0]) == [tokens[:-1], tokens[1:]]


def test_the_tests_own_writers_agree_with_the_real_ones(tmp_path):
    for name, writer, ending in (
        ("megatron.bin", write_megatron, ".idx"),
        ("plain_00000_unshuffled.ds", files.write_datatrove, ".ds.index"),
    ):
        own = writer(tmp_path / "own", EXPECTED["documents"][name])
        for suffix in own.suffix, ending:
            assert own.with_suffix(suffix).read_bytes() == (GOLDEN / name).with_suffix(suffix).read_bytes()


@pytest.mark.parametrize(("split", "parts"), EXPECTED["splits"].items())
def test_a_split_has_megatrons_documents(split, parts):
    whole = EXPECTED["documents"]["megatron.bin"]
    found = Tokens(GOLDEN / "megatron").split(*map(int, split.split(",")))
    assert list(map(lists, found)) == [[whole[number] for number in part] for part in parts]


@pytest.mark.slow
def test_the_real_tools_still_write_the_golden_files(tmp_path):
    if not (tools := TESTS.parent / "build" / "token-tools").is_dir():
        missing("no megatron-core and datatrove; install them with make token-tools")
    command = [sys.executable, TESTS / "support" / "jobs" / "real_token_files.py", tmp_path]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tools), "HF_HUB_OFFLINE": "1"}, check=True)
    written, golden = ({path.name: path.read_bytes() for path in folder.iterdir()} for folder in (tmp_path, GOLDEN))
    assert written == golden


@pytest.mark.parametrize("remote", [False, True])
def test_a_folder_a_prefix_or_an_index_names_the_tokens(remote, tmp_path, server):  # noqa: F811
    write_megatron(tmp_path / "a", DOCUMENTS[:4])
    files.write_datatrove(tmp_path / "b", DOCUMENTS[4:8])
    write_megatron(tmp_path / "c.v2", DOCUMENTS[8:])
    (tmp_path / "README.md").write_text("These are the tokens of twelve documents.")
    (tmp_path / "all.ds.metadata").write_text("gpt2|2\n1000\n1 kT")
    server.files |= {f"bucket/data/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    root, options = "s3://bucket/data" if remote else tmp_path, {"storage_options": server.options()}
    for names in [""], ["a", "b.ds", "c.v2"], ["a.idx", "b.ds.index", "c.v2.bin"], ["[abc]*"]:
        assert lists(Tokens([f"{root}/{name}" for name in names], **options)) == LISTS
    with pytest.raises(ConfigError, match=r"README\.md is text"):
        Tokens(f"{root}/*", 4, dtype="uint16", **options)
    with pytest.raises(ConfigError, match=r"Nothing was found at \S*/d;"):
        Tokens([f"{root}/a", f"{root}/d"], **options)


def test_a_signed_url_takes_its_index_from_the_list(tmp_path, server):  # noqa: F811
    write_megatron(tmp_path / "a", DOCUMENTS)
    server.files |= {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    server.fault = lambda request: None if request.query == f"sig=secret{request.path[-3:]}" else 403
    source = Tokens([f"{server.url}/a.{end}?sig=secret{end}" for end in ("bin", "idx")])
    assert lists(source) == LISTS
    assert "secret" not in repr(source) + feedline.Loader(source, 1).explain()


def test_the_format_is_found_by_content(tmp_path):
    for writer, name in (files.write_numpy, "a.bin"), (files.write_llmc, "b.npy"), (files.write_llmc, "c"):
        assert lists(Tokens(writer(tmp_path / "new", DOCUMENTS).rename(tmp_path / name), eos=EOS)) == LISTS
    for dtype in np.uint16, np.uint32:
        path = files.write_datatrove(tmp_path / "d", DOCUMENTS, dtype)
        (tmp_path / "d.ds.metadata").write_bytes(f"\ufeffgpt2\r\n{len(joined(DOCUMENTS))}\r\n".encode())
        assert lists(Tokens(path)) == LISTS
        (tmp_path / "d.ds.index").unlink()
        assert lists(Tokens(path, eos=EOS)) == LISTS


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".ds", ""])
def test_the_width_of_bare_tokens_is_never_guessed(suffix, tmp_path):
    path = write_bare(tmp_path / "a", DOCUMENTS, np.uint32, suffix)
    with pytest.raises(ConfigError, match="pass dtype="):
        Tokens(path, 4)
    with pytest.warns(FeedlineWarning, match="check that it is uint16, not uint32"):
        Tokens(path, 4, dtype="uint16")


@pytest.mark.parametrize("writer", WRITERS)
def test_any_file_that_is_cut_short_or_too_long_is_named(writer, tmp_path):
    good = writer(tmp_path / "a", DOCUMENTS)
    bad = writer(tmp_path / "bad", DOCUMENTS)
    arguments = {"dtype": "uint16"} if writer is files.write_olmo else {}
    for path in tmp_path.glob("bad.*"):
        whole = path.read_bytes()
        lengths = {0, 3, 8, 20, len(whole) // 8 * 4, len(whole) - 4, len(whole) - 1}
        if path.suffix == ".metadata":
            lengths = {0, 3, 8}  # Its last line is only for people.
        for data in [whole[:length] for length in lengths] + [whole + b"\1" * 8] * (path.suffix != ".metadata"):
            path.write_bytes(data)
            with pytest.raises(ConfigError, match=path.name.replace(".", r"\.")):
                Tokens([good, bad], 4, **arguments)
        path.write_bytes(whole)


def test_wide_tokens_that_are_cut_in_half_are_not_taken_for_narrow_ones(tmp_path):
    path = files.write_datatrove(tmp_path / "a", DOCUMENTS, np.uint32)
    (tmp_path / "a.ds.metadata").unlink()
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ConfigError, match="cut short"):
        Tokens(path)


@pytest.mark.parametrize(
    ("writer", "name", "offset"),
    [
        (write_megatron, "a.idx", 34 + 4 * 100),
        (write_megatron, "a.idx", 34 + 4 * 1000 + 8 * 100),
        (write_megatron, "a.idx", 34 + 12 * 1000 + 8 * 100),
        (files.write_scaling, "a.idx", 16 * 100),
        (files.write_datatrove, "a.ds.index", 8 * 100),
    ],
)
def test_damage_within_a_long_index_is_an_error_when_it_is_read(writer, name, offset, tmp_path):
    path = writer(tmp_path / "a", documents(1000))
    patch(tmp_path / name, offset, b"\xff\x7f")
    for source in Tokens(path), Tokens(path, 8, positions=True):
        with pytest.raises(ConfigError, match=f"{name} is damaged"):
            next(iter(feedline.Loader(source, 1, num_workers=0, on_error="replace")))


def test_what_holds_no_tokens_says_what_it_is(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros((3, 4), int))
    np.save(tmp_path / "floats.npy", np.zeros(9))
    np.savez(tmp_path / "several.npz", np.zeros(9, int))
    (tmp_path / "packed.bin").write_bytes(gzip.compress(bytes(99)))
    (tmp_path / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    write_megatron(tmp_path / "real", DOCUMENTS, np.float32)
    write_megatron(tmp_path / "lost", DOCUMENTS).unlink()
    patch(write_megatron(tmp_path / "newer", DOCUMENTS).with_suffix(".idx"), 9, b"\2")
    patch(files.write_llmc(tmp_path / "shard", DOCUMENTS), 4, struct.pack("<i", 2))
    for name, words in {
        "rows.npy": "feedline.Arrays",
        "floats.npy": "float64",
        "several.npz": "zip archive",
        "packed.bin": "gzip",
        "pointer.bin": "git lfs pull",
        "real": "not whole numbers",
        "lost.idx": "lost.bin, are missing",
        "newer": "version 2",
        "shard.bin": "version 2",
    }.items():
        with pytest.raises(ConfigError, match=words):
            Tokens(tmp_path / name, 2, dtype="uint16")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"seq_len": 0}, "seq_len=0 is too small"),
        ({"seq_len": 10**6}, "use a shorter one"),
        ({"seq_len": 4, "dtype": "float32"}, "not a type of whole numbers"),
        ({"seq_len": 4, "dtype": np.uint32}, "holds uint16 tokens"),
        ({"seq_len": 4, "positions": True}, "positions=True needs to know where documents end"),
        ({}, "pass eos="),
        ({"eos": EOS, "positions": True}, "is for windows"),
        ({"eos": 3}, "eos=3 is not among"),
        ({"eos": 128_001}, "cannot be among the uint16 tokens"),
        ({"eos": "<eos>"}, "pass a whole number"),
        ({"eos": 1, "bos": 2}, "pass one"),
    ],
)
def test_wrong_arguments_say_what_to_change(arguments, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        Tokens(files.write_llmc(tmp_path / "a", DOCUMENTS), **arguments)


def test_joining_training_with_validation_or_an_empty_file_warns(tmp_path):
    write_bare(tmp_path / "train", DOCUMENTS)
    write_bare(tmp_path / "val", [])
    with (
        pytest.warns(FeedlineWarning, match="are read as one"),
        pytest.warns(FeedlineWarning, match="val.bin is empty"),
    ):
        Tokens(tmp_path, 4, dtype="uint16")


def test_a_config_builds_a_blend(tmp_path):
    path = write_megatron(tmp_path / "a", DOCUMENTS)
    bare = write_bare(tmp_path / "b", DOCUMENTS)
    (tmp_path / "train.yaml").write_text(
        f"""
        batch_size: 2
        dataset:
          _target_: feedline.Mix
          sources:
            - {{_target_: feedline.Tokens, pattern: {path}, seq_len: 8, positions: true, cache_bytes: 1e9}}
            - {{_target_: feedline.Tokens, pattern: [{bare}], seq_len: 8, positions: true, dtype: uint16, eos: {EOS}}}
        """
    )
    loaded = [row for inputs, _, _ in feedline.from_config(tmp_path / "train.yaml") for row in inputs.tolist()]
    assert sorted(loaded) == sorted([window[0].tolist() for window in Tokens(path, 8)] * 2)


def test_the_references_config_takes_a_part_of_a_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_megatron("web", documents(1000))
    text = (TESTS.parent / "docs" / "reference" / "tokens.md").read_text()
    (tmp_path / "val.yaml").write_text(text.partition("```yaml")[2].partition("```")[0])
    assert lists(feedline.from_config("val.yaml").dataset[0]) == lists(Tokens("web", 128).split(90, 10)[1][0])
