"""What a newcomer tries first with Parquet files gets a message that says what to write instead."""

import pytest
from support.parquet import write_parquet

from feedline import ConfigError, Loader, Packed, Parquet, SampleError, Tokens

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
