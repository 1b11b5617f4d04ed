"""Feeds a model that is split over two pipeline stages, with the first stage's layer split over tensor-parallel peers.

    torchrun --standalone --nproc-per-node=4 examples/model_parallel.py     # or 8, for two replicas

Only the first rank of each tensor-parallel group reads. The first stage gets the inputs and the last the targets; they
belong together without any message between the stages, since both compute the same order.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import feedline

FEATURES, HIDDEN, CLASSES, EPOCHS = 16, 64, 4, 3
STAGES = PEERS = 2


class Points(torch.utils.data.Dataset):
    """Noisy points, each near the centre of its class."""

    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return 2048

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % CLASSES
        return self.centres[label] + torch.randn(FEATURES), label


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh(
        "cpu", (STAGES, dist.get_world_size() // (STAGES * PEERS), PEERS), mesh_dim_names=("pp", "dp", "tp")
    )
    topology = feedline.Topology.from_mesh(mesh)
    loader = feedline.Loader(Points(), global_batch_size=64, shuffle=True, topology=topology, split_stages=True)
    loader.check_ranks()

    # Each peer holds a slice of the hidden units: their inputs on the first stage, their outputs on the last.
    is_first, width = topology.pipeline_rank == 0, HIDDEN // PEERS
    torch.manual_seed(topology.tensor_rank)
    layer = torch.nn.Linear(FEATURES, width) if is_first else torch.nn.Linear(width, CLASSES)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    other_stage = mesh["pp"].mesh[1 - topology.pipeline_rank].item()

    for epoch in range(EPOCHS):
        losses = []
        for inputs, targets in feedline.broadcast_batches(loader if topology.tensor_rank == 0 else None, topology):
            optimizer.zero_grad()
            if is_first:
                hidden = layer(inputs).relu()
                dist.send(hidden.detach(), other_stage)
                gradient = torch.empty_like(hidden)
                dist.recv(gradient, other_stage)
                hidden.backward(gradient)
            else:
                hidden = torch.empty(len(targets), width)
                dist.recv(hidden, other_stage)
                own_logits = layer(hidden.requires_grad_())
                logits = own_logits.detach().clone()
                dist.all_reduce(logits, group=mesh.get_group("tp"))
                loss = torch.nn.functional.cross_entropy(logits.requires_grad_(), targets)
                own_logits.backward(torch.autograd.grad(loss, logits))
                dist.send(hidden.grad, other_stage)
                losses.append(loss.item())
            for parameter in layer.parameters():
                dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))
                parameter.grad /= topology.data_parallel
            optimizer.step()
        if dist.get_rank() == dist.get_world_size() - 1:
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
