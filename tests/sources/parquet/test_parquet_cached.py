"""`Cached` over `Parquet`."""

import pytest
import torch
from support.common import augment
from support.parquet import image_files

from feedline import Cached, FeedlineError, Loader, Parquet


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_cached_gives_the_same_batches(tmp_path, compression):
    source = Parquet(image_files(tmp_path, compression), augment())
    with Loader(source, 8, num_workers=0) as plain, Loader(Cached(source), 8, num_workers=2) as cached:
        for _ in range(2):
            torch.testing.assert_close(list(cached), list(plain), rtol=0, atol=0)
        assert "Cached: 29 images" in cached.explain()


def test_a_file_that_has_changed_is_not_served_from_memory(tmp_path):
    with Loader(Cached(Parquet(image_files(tmp_path, "none"), augment())), 8, num_workers=0) as loader:
        list(loader)
        image_files(tmp_path, "none", (11, 0, 17))
        with pytest.raises(FeedlineError, match=r"0\.parquet"):
            list(loader)
