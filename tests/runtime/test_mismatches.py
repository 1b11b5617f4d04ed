"""Samples that cannot be put in one batch: the error names the field, the rows and a way out."""

import uuid
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
import torch

from feedline import FeedlineError, FeedlineWarning, Loader


@dataclass
class Pair:
    image: torch.Tensor
    label: int


def batch_of(samples):
    return next(iter(Loader(samples, len(samples), num_workers=0)))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([(1, 2), None], "sample is a sequence of 2 in row 0 of the batch and None in row 1"),
        ([None, (1, 2)], "sample is None in row 0"),
        ([{"a": 1, "b": 2}, {"a": 1}], r"sample\['b'\] is in row 0 of the batch and missing from row 1"),
        (
            [{"json": {"score": s}} for s in (0.3, 0.1, None)],
            r"\['json'\]\['score'\] is a number .* None in row 2.*fields=",
        ),
        ([{"json": {"score": s}} for s in (None, 0.3)], r"\['json'\]\['score'\] is None .*fields="),
        ([("a", [1]), ("b", [1, 2])], r"sample\[1\] is a sequence of 1 .* a sequence of 2"),
        ([Pair(torch.zeros(n), 0) for n in (1, 2)], r"sample\.image is an array of shape \(1,\) .*\(2,\).*one size"),
        ([(1, np.array(["a"]))] * 2, r"sample\[1\] is an array of <U1, which cannot be batched"),
        ([scipy.sparse.identity(2, format="csr")[0]] * 2, "a csr_matrix, which cannot be batched"),
        ([uuid.UUID(int=1)] * 2, "a UUID, which cannot be batched"),
        ([{"hash": 1}, {"hash": 2**63}], r"\['hash'\] in row 1 .* does not fit in int64"),
        ([(0, np.zeros(2)[::-1])] * 2, r"sample\[1\] in row 0 .* flipped"),
        ([np.zeros(2, ">f4")] * 2, "byte order; return array.astype"),
        ([torch.zeros(2), np.zeros(2)], "row 1 of the batch is a NumPy array, and a tensor in row 0"),
        ([{"day": np.datetime64("2020")}] * 2, r"\['day'\] in row 0 of the batch is a datetime64"),
        ([Fraction(1, 2)] * 2, "a Fraction, which cannot be batched"),
    ],
)
def test_the_field_that_differs_is_named(samples, message):
    with pytest.raises(FeedlineError, match=message) as refusal:
        batch_of(samples)
    assert "collate_fn" in str(refusal.value)


@pytest.mark.parametrize("texts", [[None, "a"], ["a", None]])
def test_text_may_be_missing_in_any_row(texts):
    assert batch_of([{"caption": text} for text in texts]) == {"caption": texts}


def test_a_key_that_the_first_sample_lacks_is_not_dropped_in_silence():
    with pytest.warns(FeedlineWarning, match="key 'b'.*collate_fn"):
        assert list(batch_of([(0, {"a": 1}), (0, {"a": 1, "b": 2})])[1]) == ["a"]
    with pytest.warns(FeedlineWarning, match="key 'c'"):
        assert list(batch_of([{"boxes": [{"a": 1}]}, {"boxes": [{"a": 1, "c": 2}]}])["boxes"][0]) == ["a"]
