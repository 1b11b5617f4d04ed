"""What a newcomer tries first with Parquet files gets a message that says what to write instead."""

import pytest
from support.parquet import write_parquet

from feedline import ConfigError, FeedlineWarning, Loader, Packed, Parquet, SampleError, Tokens
from feedline.cli.parquet import open_sound_files

TOKENS = {"input_ids": [[1, 2, 3], [4, 5]], "labels": [[-100, 2, 3], [-100, 5]]}


@pytest.mark.parametrize("fields", [["input_ids"], ["input_ids", "labels"]])
def test_packing_a_list_of_fields_asks_for_a_dict(tmp_path, fields):
    path = write_parquet(tmp_path / "a.parquet", TOKENS)
    with pytest.raises(SampleError, match=r"tuple, whose parts have no names.*fields=\{'input_ids'"):
        Packed(Parquet(path, fields=fields), 8)
    assert Packed(Parquet(path, fields={name: name for name in fields}), 5)[0]["input_ids"].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("taker", [Loader, Packed, Tokens])
def test_a_path_in_the_wrong_place_points_to_parquet(tmp_path, taker):
    with pytest.raises(ConfigError, match=r"feedline\.Parquet"):
        taker(write_parquet(tmp_path / "a.parquet", TOKENS), 2)


@pytest.mark.parametrize("layout", ["{}-0000{}-of-00002.parquet", "{}/000{}.parquet"])
def test_joining_the_splits_of_a_download_warns_except_in_a_check(tmp_path, layout):
    folder = tmp_path / "train-and-test"
    for split, number in [("train", 0), ("train", 1), ("test", 0)]:
        write_parquet(folder / layout.format(split, number), TOKENS)
    with pytest.warns(FeedlineWarning, match=r"^train.*parquet and test.*parquet are read as one"):
        assert len(Parquet(folder / "**" / "*.parquet")) == 6
    assert len(Parquet(folder / layout.format("train", "*"))) == 4
    assert len(open_sound_files(f"{folder}/**/*.parquet")[0]) == 6
