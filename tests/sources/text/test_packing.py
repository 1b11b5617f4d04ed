"""The arithmetic that decides which documents share a row."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.sampling.keys import words
from feedline.sources.protocol import digest
from feedline.sources.text import packing
from feedline.sources.text.packing import pack


def sizes_of(pieces, lengths, length):
    parts, documents = np.divmod(pieces, len(lengths))
    return np.minimum(lengths[documents] - parts * length, length)


def best_fit_rows(sizes, length):
    rooms = []
    for size in sorted(sizes, reverse=True):
        room = min((each for each in rooms if each >= size), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((room or length) - size)
    return len(rooms)


@given(st.lists(st.integers(0, 60) | st.integers(5, 9), min_size=1, max_size=80), st.integers(1, 40), st.booleans())
def test_every_piece_is_placed_once_in_no_more_rows_than_best_fit_takes(lengths, length, split):
    lengths = np.array(lengths)
    starts, pieces = pack(lengths, length, split)
    wanted = [
        part * len(lengths) + document
        for document, size in enumerate(lengths)
        for part in range(-(-size // length) if split else min(size, 1))
    ]
    assert sorted(pieces) == sorted(wanted)
    sizes = sizes_of(pieces, lengths, length)
    assert all(0 < row.sum() <= length for row in np.split(sizes, starts[1:])[:-1])
    assert len(starts) - 1 <= best_fit_rows(sizes, length)


TYPICAL = {
    "web text": (lambda random: random.lognormal(6.2, 1.1, 20_000), 2048),
    "conversations": (lambda random: random.lognormal(6.5, 0.5, 20_000), 4096),
    "all much alike": (lambda random: random.normal(500, 100, 20_000), 2048),  # Best fit alone gives 97%.
    "long rows": (lambda random: random.lognormal(7, 1.2, 80_000), 131_072),
}


@pytest.mark.parametrize("kind", TYPICAL)
def test_typical_lengths_fill_the_rows(kind):
    draw, length = TYPICAL[kind]
    lengths = draw(np.random.default_rng(0)).astype(np.int64).clip(1)
    starts, pieces = pack(lengths, length, split=True)
    assert np.add.reduceat(sizes_of(pieces, lengths, length), starts[:-1]).max() <= length
    assert lengths.sum() / ((len(starts) - 1) * length) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("count", [1000, 4000])
@pytest.mark.parametrize("kind", TYPICAL)
def test_the_real_trl_takes_no_fewer_rows(kind, count):
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    draw, length = TYPICAL[kind]
    lengths = draw(np.random.default_rng(1))[:count].astype(np.int64).clip(1)
    tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.ones(lengths.sum(), np.uint8))
    theirs = pack_dataset(datasets.Dataset(pa.table({"input_ids": tokens})), length, "bfd_split")
    assert len(pack(lengths, length, split=True).starts) - 1 <= len(theirs)


def test_best_fit_places_what_exact_fit_has_no_time_for(monkeypatch):
    monkeypatch.setattr(packing, "_EXACT_FIT_STEPS", 20_000)
    lengths = np.random.default_rng(0).integers(300, 700, 3000)
    starts, pieces = pack(lengths, 2048, split=False)
    assert sorted(pieces) == list(range(3000))
    assert np.add.reduceat(lengths[pieces], starts[:-1]).max() <= 2048


def test_rows_mix_the_whole_source_and_come_in_no_order_of_length():
    lengths = np.repeat([10, 20, 40, 80], 5000)
    starts, pieces = pack(lengths, 160, split=False)
    assert np.median(np.maximum.reduceat(pieces, starts[:-1]) - np.minimum.reduceat(pieces, starts[:-1])) > 2000
    assert abs(np.corrcoef(np.diff(starts), np.arange(len(starts) - 1))[0, 1]) < 0.05


def test_the_packing_never_changes():
    starts, pieces = pack(np.array([5, 0, 12, 3, 3, 7, 1, 8, 2]), 8, split=True)
    assert [row.tolist() for row in np.split(pieces, starts[1:-1])] == [[11, 3, 6], [8], [2], [0, 4], [7], [5]]
    draws = words(1, np.arange(100_000)).astype(np.int64)
    assert digest(*pack(draws % 3000, 2048, split=True)) == "ae95439e9ba15b51"
    assert digest(*pack(draws % 300 + 350, 2048, split=False)) == "5829932e9ef6e3b7"  # Exact fit wins here.
    # Here it runs out of steps, so their number is pinned too.
    assert digest(*pack(draws[:3000] % 100_000 + 200_000, 1 << 20, split=False)) == "3dad419ffbe70760"
