"""A 2 x 2 x 2 job in which only each tensor-parallel group's first rank reads. Every rank checks what it gets."""

import functools
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.common import rows
from support.user_code import Calls, Record, ScalingStyle, TokenBatch, at_five
from torch.distributed.device_mesh import init_device_mesh

import feedline
from feedline import Loader, Topology, broadcast, broadcast_batches


def typed_batches_reach_the_peers(topology):
    make = functools.partial(Loader, ScalingStyle(23), 4, True, topology=topology, split_stages=True, num_workers=0)
    loader, expected = make() if topology.tensor_rank == 0 else None, make()
    for _ in range(2):
        for batch, own in zip(broadcast_batches(loader, topology), expected, strict=True):
            assert type(batch) is TokenBatch
            assert rows(batch) == rows(own)
            if topology.pipeline_rank == 0:
                assert (batch.inputs.dtype, batch.targets) == (torch.float16, None)
            else:
                assert (batch.inputs, (batch.targets % 2**40).unique().tolist()) == (None, [2049])


def any_nesting_is_carried_exactly_in_two_messages(topology):
    torch.manual_seed(topology.data_rank)
    dtypes = torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.float64, torch.complex64
    value = {
        "dtypes": [(torch.rand(3, 5) * 99).to(dtype) for dtype in dtypes],
        "odd": (torch.tensor(2**62 + 1), torch.empty(0, 3), torch.rand(4, 6).T[::2], torch.tensor([float("nan")])),
        "record": Record(torch.arange(3), 0.25, "text"),
    }
    with mock.patch.object(dist, "isend", wraps=dist.isend) as counted:
        received = broadcast(dict(value) if topology.tensor_rank == 0 else None, topology)
    assert counted.call_count == (0 if topology.tensor_rank else 2)
    torch.save(received, io.BytesIO())  # refuses tensors of several dtypes that share memory
    record = received.pop("record")
    assert (record.tokens.tolist(), record.weight, record.note) == ([0, 1, 2], 0.25, "text")
    del value["record"]
    torch.testing.assert_close(received, value, rtol=0, atol=0, equal_nan=True)
    assert broadcast(None, topology) is None


def the_readers_errors_reach_the_peers(topology):
    loader = Loader(Calls(9, functools.partial(at_five, lambda: {}["lost"])), 2, topology=Topology(), num_workers=0)
    batches = broadcast_batches(None if topology.tensor_rank else loader, topology)
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1], [2, 3]]
    with pytest.raises(KeyError, match="sample 5"):
        next(batches)
    with pytest.raises(Exception, match=r"pickle|local object"):
        broadcast(lambda: None, topology)
    with pytest.raises(feedline.ConfigError, match="passed None"):
        list(broadcast_batches(None, topology))


def check_ranks_names_the_rank_that_differs(topology):
    def check(odd_one, **changes):
        usual = {"dataset": Calls(20, float), "batch_size": 2, "topology": topology}
        Loader(**usual | (changes if topology.rank == odd_one else {})).check_ranks()

    check(None)
    for rank, changes, message in [
        (5, {"dataset": Calls(21, float)}, "length is 21 on rank 5 but 20 on rank 0"),
        (0, {"seed": 1}, "seed is 1 on rank 0 but 0 on rank 1"),
        (3, {"dataset": Calls(20, lambda index: index + 0.5)}, "first batch is '[0-9a-f]+' on rank 3 but"),
        (6, {"dataset": Calls(20, lambda index: 1 / 0)}, "rank 6 failed with .*division by zero"),
        (2, {"topology": Topology(0, 2)}, "share 0 of the data is read by .*rank 2"),
    ]:
        with pytest.raises(feedline.ConfigError, match=message):
            check(rank, **changes)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    plain = Topology(dist.get_rank(), 8, tensor_parallel=2, pipeline_parallel=2)
    if plain.pipeline_rank == 0:  # the other stage need not take part
        any_nesting_is_carried_exactly_in_two_messages(plain)
    dist.barrier(dist.new_group())
    typed_batches_reach_the_peers(plain)
    the_readers_errors_reach_the_peers(plain)
    check_ranks_names_the_rank_that_differs(plain)

    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("tp", "dp", "pp"))
    turned = Topology.from_mesh(mesh)
    assert [turned.tensor_rank, turned.data_rank, turned.pipeline_rank] == list(mesh.get_coordinate())
    assert Topology.from_mesh(mesh["dp"]).data_rank == turned.data_rank
    with pytest.raises(feedline.ConfigError, match="whole mesh"):
        Topology.from_mesh(mesh["tp"])
    typed_batches_reach_the_peers(turned)
    dist.barrier()
    print("rank passed", flush=True)
    dist.destroy_process_group()
