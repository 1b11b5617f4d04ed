"""Reads a stream on two ranks that all-reduce at every step. Arguments: URL, name, output.

The first attempt takes a look and fails, so that torchrun restarts it.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from stream_data import epoch_of, numbered, numbers_in, reading, written

if __name__ == "__main__":
    *place, output = sys.argv[1:]
    rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    side = place[0], f"{place[1]}-side"
    train, first, second = reading(place, 3, mode="once", shuffle=True, num_workers=2), reading(side), reading(side)
    # The agent's store outlives an attempt, as Feedline's names must reckon with; gloo's own keys must not.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=2)
    dist.distributed_c10d._get_default_store = lambda: store

    def in_turn(turn, action):
        if rank == turn:
            action()
        dist.barrier()

    if attempt == "0":
        in_turn(0, lambda: (written(side, 8), len(first), written(side, 0).put(**numbered(8, 16))))
        sys.exit(1)

    # The ranks come to the two loaders in opposite orders, while the stream grows.
    in_turn(0, lambda: (len(first), written(side, 0).put(**numbered(16, 24))))
    in_turn(1, lambda: (len(second), written(side, 0).put(**numbered(24, 32))))
    sides, steps = [len(epoch_of(loader)) for loader in (first, second)], []
    train.check_ranks()
    while not train.finished:
        for batch in train:
            count = torch.tensor(len(batch[1]))
            dist.all_reduce(count)
            steps.append([numbers_in(batch), count.item(), train.finished, train.state_dict()])
    Path(f"{output}.{rank}").write_text(json.dumps([sides, steps]))
    train.close()
    dist.destroy_process_group()
