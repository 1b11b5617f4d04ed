"""The quicker random crop and flip draw what torchvision's draw."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.common import picture
from torchvision import transforms as T

from feedline.image.lazy import random_steps


def ranges(low, high):
    return st.lists(st.floats(low, high) | st.just(1), min_size=2, max_size=2).map(sorted)


STEPS = st.builds(T.RandomResizedCrop, st.just(9), ranges(0.01, 1.5), ranges(0.2, 5)) | st.builds(
    T.RandomHorizontalFlip, st.floats(0, 1)
)


@settings(max_examples=400)
@given(STEPS, st.integers(3, 90), st.integers(3, 90), st.integers(0, 2**32))
def test_the_pixels_and_the_generator_are_torchvisions(step, width, height, seed):
    image = picture(0, width, height)
    torch.manual_seed(seed)
    expected, state = step(image), torch.get_rng_state()
    torch.manual_seed(seed)
    assert random_steps.run_step(random_steps.ScalarDraws(), step, image) == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_a_probability_that_rounds_to_the_draw_does_not_flip():
    image = picture(0, 8, 8)
    torch.manual_seed(0)
    step = T.RandomHorizontalFlip(torch.rand(1).item() + 1e-12)
    for apply in step, lambda image: random_steps.run_step(random_steps.ScalarDraws(), step, image):
        torch.manual_seed(0)
        assert apply(image) is image


@pytest.mark.parametrize("change", ["class", "instance", "hook", "scale"])
def test_a_changed_step_is_left_to_torchvision_before_any_draw(change, monkeypatch):
    step = T.RandomResizedCrop(4)
    if change == "hook":
        step.register_forward_hook(lambda *arguments: None)
    elif change == "scale":
        step.scale = torch.tensor([0.1, 1.0])
    else:
        monkeypatch.setattr(type(step) if change == "class" else step, "get_params", lambda *arguments: (0, 0, 2, 2))
    state = torch.get_rng_state()
    assert random_steps.run_step(random_steps.ScalarDraws(), step, picture(0, 8, 8)) is None
    assert torch.equal(torch.get_rng_state(), state)


def test_the_trial_passes_without_a_global_draw_and_fails_for_other_draws(monkeypatch):
    kind, trial, state = T.RandomResizedCrop, random_steps._passes.__wrapped__, torch.get_rng_state()
    assert trial(kind, kind.forward)
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.setattr(random_steps, "_ATTEMPTS", 9)
    assert not trial(kind, kind.forward)
