"""Keys the global generators, so that the user's code draws the same numbers wherever it runs."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_globals(key: int) -> None:
    # All three are Mersenne Twisters, and would repeat each other's numbers if given the same seed.
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)  # torch.manual_seed costs 100 times more, and seeds the GPUs
    np.random.seed(key >> 32)
    random.seed(key)


def global_states() -> tuple[Any, Any, Any]:
    of_numpy: Any = np.random.get_state(legacy=False)
    if of_numpy["bit_generator"] == "MT19937":
        of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()  # set_state reads a list far more quickly
    return torch.default_generator.get_state(), of_numpy, random.getstate()


def were_drawn_from(before: tuple[Any, Any, Any]) -> bool:
    """Whether any generator has moved since `global_states` gave `before`."""
    now = global_states()
    return not torch.equal(before[0], now[0]) or repr(before[1]) != repr(now[1]) or before[2] != now[2]


@contextmanager
def globals_kept() -> Iterator[None]:
    """Give the trainer its generators back as they were."""
    of_torch, of_numpy, of_python = global_states()
    try:
        yield
    finally:
        torch.default_generator.set_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
