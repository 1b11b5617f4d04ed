"""A real two-rank job on a stream that three writers are filling."""

import json
import multiprocessing
import os
import socket
import time

import torch
import torch.distributed as dist
from support.redis_servers import place, redis_server  # noqa: F401
from support.streams import epoch_of, meanwhile, numbered, numbers_in, reading, written
from torch.utils.data import Subset

import feedline

# ruff: noqa: F811


def run_rank(rank, attempt, place, folder):
    """The first attempt only takes a look. The store outlives it, as torchrun's does; gloo's own keys must not."""
    os.environ.update(GLOO_SOCKET_IFNAME=socket.if_indextoname(1), LOCAL_WORLD_SIZE="2")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt)
    torch.set_num_threads(1)
    side = place[0], f"{place[1]}-side"
    train, first, second = reading(place, 3, mode="once", shuffle=True, num_workers=2), reading(side), reading(side)
    plain, store = feedline.RedisStream(*side), dist.FileStore(str(folder / "store"))
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=2)
    dist.distributed_c10d._get_default_store = lambda: store

    def in_turn(turn, action):
        if rank == turn:
            action()
        dist.barrier()

    if attempt == 0:
        in_turn(0, lambda: (written(side, 8), len(first), len(plain), written(side, 0).put(**numbered(8, 16))))
        os._exit(0)

    # The ranks come to the two loaders in opposite orders, while the stream grows.
    in_turn(0, lambda: (len(first), len(plain), written(side, 0).put(**numbered(16, 24))))
    in_turn(1, lambda: (len(second), written(side, 0).put(**numbered(24, 32))))
    half = feedline.Loader(Subset(plain, range(len(plain) // 2)), 4, num_workers=0)
    sides, steps = [len(epoch_of(loader)) for loader in (first, second, half)], []
    train.check_ranks()
    while not train.finished:
        for batch in train:
            count = torch.tensor(len(batch[1]))
            dist.all_reduce(count)
            steps.append([numbers_in(batch), count.item(), train.finished, train.state_dict()])
    (folder / f"rank.{rank}").write_text(json.dumps([sides, steps]))
    train.close()
    dist.destroy_process_group()


def test_two_ranks_keep_step_on_three_uneven_writers_and_each_loader_and_attempt_has_its_own_cuts(place, tmp_path):
    def simulate(first, chunk, pause):
        with written(place, 0, writers=3, max_samples=48) as out:
            for start in range(first, first + 100, chunk):
                out.put(**numbered(start, min(start + chunk, first + 100)))
                time.sleep(pause)
            out.finish()

    for attempt, paces in enumerate([[], [(0, 1, 0.01), (100, 7, 0.05), (200, 19, 0)]]):
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, attempt, place, tmp_path)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        try:
            for writer in [meanwhile(simulate, *pace) for pace in paces]:
                writer.result()
            for rank in ranks:
                rank.join(120)
            assert [rank.exitcode for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
    (sides, steps), (other_sides, other_steps) = (json.loads((tmp_path / f"rank.{r}").read_text()) for r in (0, 1))
    assert sides == other_sides == [8, 12, 4]
    assert [step[1:] for step in steps] == [step[1:] for step in other_steps]
    assert {step[1] for step in steps} == {6}
    assert sorted(number for step in steps + other_steps for number in step[0]) == list(range(300))
    assert steps[-1][3]["epoch"] > 5
