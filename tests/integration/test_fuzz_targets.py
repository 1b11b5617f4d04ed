"""A harness that refuses all of its own seeds would fuzz nothing."""

import importlib

import pytest
from support.common import TESTS

TARGETS = TESTS.parent / "fuzz" / "python"


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("name", sorted(path.stem for path in TARGETS.glob("*_target.py")))
def test_a_harness_reaches_the_end_of_its_parser(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TARGETS)
    target = importlib.import_module(name)
    assert [seed for seed in target.seeds() if target.check(seed, tmp_path)]
