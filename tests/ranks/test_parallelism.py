"""Model parallelism, with one process playing every rank."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from support.common import rows
from support.user_code import Calls, ScalingStyle, draws

import feedline
from feedline import Loader, Topology


def mesh(rank, **sizes):
    """What Feedline reads of a DeviceMesh; the real one is used in the torchrun tests."""
    ranks = torch.arange(torch.Size(sizes.values()).numel()).view(*sizes.values())
    return SimpleNamespace(mesh=ranks, mesh_dim_names=tuple(sizes), get_rank=lambda: rank)


def coordinates(topology):
    return topology.pipeline_rank, topology.data_rank, topology.context_rank, topology.tensor_rank


def epoch(topology, dataset=None, **options):
    dataset = dataset or Calls(10, lambda index: (draws(index), index))
    return list(Loader(dataset, 2, True, topology=topology, num_workers=0, **options))


def test_ranks_count_through_tensor_then_context_then_data_then_pipeline():
    found = [coordinates(Topology(rank, 120, 2, 5, 3)) for rank in range(120)]
    assert found == list(itertools.product(range(5), range(4), range(3), range(2)))


@pytest.mark.parametrize("axes", list(itertools.permutations(["dp", "tp", "pp"])), ids="-".join)
def test_peers_get_identical_batches_and_replicas_disjoint_ones_in_any_axis_order(axes):
    noise = {"batch_transform": lambda values, labels: (values + torch.rand(()), labels)}
    replicas = [[rows(batch) for batch in epoch(Topology(rank, 2), **noise)] for rank in range(2)]
    assert not {row[1] for batch in replicas[0] for row in batch} & {row[1] for batch in replicas[1] for row in batch}
    for rank, place in enumerate(itertools.product(range(2), repeat=3)):
        topology, at = Topology.from_mesh(mesh(rank, **dict.fromkeys(axes, 2))), dict(zip(axes, place, strict=True))
        assert (topology.rank, coordinates(topology)) == (rank, (at["pp"], at["dp"], 0, at["tp"]))
        assert [rows(batch) for batch in epoch(topology, **noise)] == replicas[at["dp"]]


def test_replicate_and_shard_axes_together_are_the_data_axis():
    topologies = [Topology.from_mesh(mesh(rank, dp_replicate=2, dp_shard=3, cp=2, ep=1)) for rank in range(12)]
    assert topologies == [Topology(rank, 12, context_parallel=2) for rank in range(12)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Topology(0, 6, 2, 2), "world_size=6 does not divide.*multiple of 4"),
        (lambda: Topology(0, 4, tensor_parallel=0), "tensor_parallel=0"),
        (lambda: Topology.from_mesh(mesh(0, fsdp=2, tp=2)), "'fsdp' may mix ranks.*dp_shard"),
        (lambda: Topology.from_mesh(mesh(0, rows=2, tp=2)), "'rows' is unknown"),
        (lambda: Topology.from_mesh(mesh(5, dp=2)), "Rank 5 is not in the mesh"),
        (lambda: Topology.from_mesh(SimpleNamespace(mesh=torch.ones(2, 2), mesh_dim_names=None)), "no axis names"),
        (lambda: Topology.from_mesh((2, 2)), "not a DeviceMesh"),
        (lambda: feedline.broadcast(1, Topology(0, 2, 2)), "init_process_group"),
        (lambda: list(feedline.broadcast_batches(None, Topology())), "passed None"),
        (lambda: Loader(range(4), 1, topology=Topology(0, 2)).check_ranks(), "init_process_group"),
        (lambda: epoch(Topology(0, 2, 1, 2), [{"x": 1}], split_stages=True), "cannot tell inputs from targets"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(make, message):
    with pytest.raises(feedline.ConfigError, match=message):
        make()


def test_split_stages_give_inputs_first_targets_last_and_nothing_between():
    whole = epoch(Topology())
    first, last = (epoch(Topology(rank, 3, pipeline_parallel=3), split_stages=True) for rank in (0, 2))
    assert [(inputs.tolist(), targets) for inputs, targets in first] == [(x.tolist(), None) for x, _ in whole]
    assert [(inputs, targets.tolist()) for inputs, targets in last] == [(None, y.tolist()) for _, y in whole]
    assert [rows(batch) for batch in epoch(Topology(), split_stages=True)] == [rows(batch) for batch in whole]


def test_a_middle_stage_keeps_step_and_state_without_reading():
    options = {"topology": Topology(1, 3, pipeline_parallel=3), "split_stages": True, "batch_transform": abs}
    loader = Loader(Calls(10, lambda index: 1 / 0), 4, **options)
    assert list(loader) == [None] * 3
    assert loader.state_dict()["position"] == 10


def test_a_batch_that_can_split_itself_does():
    first, last = (epoch(Topology(rank, 2, 1, 2), ScalingStyle(), split_stages=True)[0] for rank in range(2))
    assert (first.inputs.shape, first.targets) == ((2, 3), None)
    assert (last.inputs, last.targets.shape, last.weights.shape) == (None, (2,), (2,))


def test_without_tensor_parallelism_broadcasting_passes_batches_through():
    assert feedline.broadcast("batch", Topology(1, 2)) == "batch"
    assert list(feedline.broadcast_batches([1, 2], Topology())) == [1, 2]
