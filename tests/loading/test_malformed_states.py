"""Whatever stands in a state, loading it either works or raises a StateError."""

import numpy as np
import pytest
import torch

from feedline import Arrays, ConfigError, Loader, Mix, StateError, Weighted
from feedline.lightning.resuming import ModuleState

NUMBERS = Arrays(torch.arange(20))
MALFORMED = [torch.tensor([1, 2]), np.zeros(2), torch.empty(0), 10**5000, [10**5000], None, {}, b"1", float("nan")]


@pytest.mark.parametrize("value", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_value_is_a_state_error(value):
    loader, module = Loader(NUMBERS, 4), ModuleState().as_dict()
    for key in (state := loader.state_dict()):
        with pytest.raises(StateError):
            loader.load_state_dict(state | {key: value})
    for key in module.keys() - {"loader"}:
        with pytest.raises(StateError):
            ModuleState.from_dict(module | {key: value})


@pytest.mark.parametrize(
    ("source", "shuffle"), [(Weighted(NUMBERS, [1] * 20), False), (Mix([NUMBERS] * 2), True), (NUMBERS, "blocks")]
)
def test_an_epoch_past_the_last_is_refused(source, shuffle):
    loader = Loader(source, 4, shuffle)
    with pytest.raises(StateError, match="the last is"):
        loader.load_state_dict(loader.state_dict() | {"epoch": 2**62})
    loader.load_state_dict(loader.state_dict() | {"epoch": 2**62 // len(source)})
    assert len(list(loader)) == len(source) // 4
    loader.set_epoch(2**62)
    with pytest.raises(ConfigError, match="too far on"):
        list(loader)


@pytest.mark.parametrize("value", [10**5000, -(10**5000), torch.tensor(1.5), np.arange(2)], ids=range(4))
def test_an_argument_that_is_no_usable_number_is_a_config_error(value):
    loader = Loader(NUMBERS, 4, True)
    for call in loader.set_epoch, loader.skip, lambda seed: Loader(NUMBERS, 4, seed=seed):
        with pytest.raises(ConfigError, match=r"bits|whole number"):
            call(value)
