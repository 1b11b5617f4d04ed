"""A user's collate_fn gives the same tensors with the pool as without it, and so does `default_collate`."""

import pytest
import torch
from torch.utils.data import default_collate
from torchvision import tv_tensors

from feedline.runtime.buffers import Buffers, SampleBuffers
from feedline.runtime.collation import pooled_collate
from feedline.runtime.own_collate import PooledCollateFn

SHAPE = (4, 3, 300, 300)
POOLED = {
    "stack": lambda x: torch.stack(x),
    "stack with an axis": lambda x: torch.stack(tuple(x), dim=0),
    "cat": lambda x: torch.cat([x[0], x[1][:2], x[2]], 0),
    "zeros": lambda x: torch.zeros(*SHAPE),
    "zeros as in DETR": lambda x: torch.zeros(list(SHAPE), dtype=torch.uint8, device=x[0].device),
    "ones": lambda x: torch.ones(SHAPE, dtype=torch.bool),
    "full": lambda x: torch.full(SHAPE, -0.0),
    "new_zeros": lambda x: x[0].half().new_zeros(SHAPE),
    "new_full": lambda x: x[0].long().new_full(SHAPE, 2.5),
}
LEFT_ALONE = {
    "another axis": lambda x: torch.stack(x, 1),
    "mixed dtypes": lambda x: torch.stack([x[0], x[1].double()]),
    "channels last": lambda x: torch.stack([each.permute(1, 2, 0).contiguous().permute(2, 0, 1) for each in x]),
    "gradients": lambda x: torch.stack([x[0], x[1].clone().requires_grad_()]),
    "a subclass": lambda x: torch.stack([each.as_subclass(Marked) for each in x]),
    "full of integers": lambda x: torch.full(SHAPE, 3),
    "zeros with gradients": lambda x: torch.zeros(SHAPE, requires_grad=True),
    "small": lambda x: torch.zeros(3),
}


class Marked(torch.Tensor):
    pass


class DirtyPool:
    def __init__(self):
        self.given = []

    def __call__(self, shape, dtype):
        self.given.append(torch.full(shape, 7).to(dtype))
        return self.given[-1]


@pytest.fixture(scope="module")
def samples():
    return list(torch.rand(SHAPE, generator=torch.Generator().manual_seed(0)))


def assert_same(ours, theirs):
    traits = [(type(each), each.dtype, each.stride(), each.requires_grad) for each in (ours, theirs)]
    assert traits[0] == traits[1]
    assert ours.detach().numpy().tobytes() == theirs.detach().numpy().tobytes()


@pytest.mark.parametrize("name", POOLED | LEFT_ALONE)
def test_the_result_is_torchs_and_comes_from_the_pool_where_that_is_safe(samples, name):
    pool, collate_fn = DirtyPool(), (POOLED | LEFT_ALONE)[name]
    ours = PooledCollateFn(collate_fn, pool)(samples)
    assert_same(ours, collate_fn(samples))
    assert [each.data_ptr() for each in pool.given] == ([ours.data_ptr()] if name in POOLED else [])


@pytest.mark.parametrize(
    "collate_fn",
    [
        lambda x: torch.stack([x[0], x[1][:2]]),
        lambda x: torch.cat([x[0], x[1][:, :2]]),
        lambda x: torch.stack([]),
        lambda x: torch.zeros(-4, -(2**20)),
        lambda x: torch.full(SHAPE, 1e10, dtype=torch.uint8),
    ],
)
def test_an_error_is_torchs_and_leaves_no_mode_behind(samples, collate_fn):
    with pytest.raises(RuntimeError) as theirs:
        collate_fn(samples)
    with pytest.raises(RuntimeError) as ours:
        PooledCollateFn(collate_fn, DirtyPool())(samples)
    assert str(ours.value) == str(theirs.value)
    assert not torch.overrides.has_torch_function(samples)


def test_a_collate_fn_with_nothing_large_is_soon_left_alone(samples):
    collate_fn = PooledCollateFn(torch.overrides.has_torch_function, DirtyPool())
    assert [collate_fn(samples) for _ in range(3)] == [True, False, False]


def test_attention_in_a_collate_fn_keeps_its_fused_kernel():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 32, batch_first=True).eval().requires_grad_(False)
    tokens = torch.rand(4, 50, 32)
    assert torch.equal(PooledCollateFn(layer, DirtyPool())(tokens), layer(tokens))


@pytest.mark.parametrize(
    "change",
    [
        lambda each, row: each,
        lambda each, row: each.double() if row else each,
        lambda each, row: each.permute(1, 2, 0).contiguous().permute(2, 0, 1),
        lambda each, row: each[0, :, :, None].permute(2, 0, 1),
        lambda each, row: each.as_subclass(Marked),
        lambda each, row: tv_tensors.Image(each),
        lambda each, row: each.numpy(),
    ],
)
def test_pooled_collate_equals_default_collate(samples, change):
    changed = [change(each, row) for row, each in enumerate(samples)]
    assert_same(pooled_collate(Buffers())(changed), default_collate(changed))


def test_a_whole_batch_of_samples_is_used_again_but_not_one_that_is_still_reachable():
    pool = SampleBuffers()
    batch = [pool.empty((3, 50, 50 + row % 3), torch.float32) for row in range(1024)]
    addresses, kept = {each.data_ptr() for each in batch}, batch[5].fill_(5)[1].numpy()
    assert len(addresses) == 1024
    del batch
    batch = [pool.empty((3, 50, 50 + row % 3), torch.float32).zero_() for row in range(1023)]
    assert {each.data_ptr() for each in batch} < addresses
    assert (kept == 5).all()
