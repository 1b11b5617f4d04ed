"""Each test fails if torch changes a private part that Feedline leans on."""

import os
from unittest import mock

import torch
from support.common import job_environment
from support.forked import Forked
from torch.utils.data import default_collate, get_worker_info

from feedline.util import torch_internals


def test_posing_as_a_worker_reaches_torchs_public_functions():
    def seen():
        torch_internals.pose_as_worker(1, 3, 7, "data", lambda tensors, collate_fn_map: len(tensors))
        info = get_worker_info()
        return info.id, info.num_workers, info.seed, info.dataset, default_collate([{"x": torch.ones(1)}] * 2)

    assert Forked(seen).result() == (1, 3, 7, "data", {"x": 2})


def test_collate_follows_the_rules_that_it_is_given_into_containers():
    rules = {**torch_internals.default_collate_fn_map, str: lambda texts, collate_fn_map: "".join(texts)}
    numbers, text = torch_internals.collate([(1, "a"), (2, "b")], collate_fn_map=rules)
    assert (numbers.tolist(), text) == ([1, 2], "ab")


def test_the_storage_in_a_tensors_pickle_leads_to_its_memory():
    tensor = torch.ones(5)
    in_pickle = tensor.__reduce_ex__(5)[1][0]
    assert torch_internals.storage_of(in_pickle).data_ptr() == torch_internals.storage_of(tensor).data_ptr()
    assert torch_internals.storage_of([1]) is None


def test_the_default_store_is_the_process_groups():
    def seen():
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        return [torch_internals.default_store().compare_set("key", "", name) for name in ("first", "second")]

    with mock.patch.dict(os.environ, job_environment()):
        assert Forked(seen).result() == [b"first", b"first"]


def test_default_collate_stacks_in_the_storage_that_it_is_given():
    def seen():
        storage = torch.UntypedStorage(24)
        torch_internals.stack_in_workers_with({24: storage}.get)
        batch = default_collate([torch.ones(3)] * 2)
        return batch.tolist(), batch.data_ptr() == storage.data_ptr()

    assert Forked(seen).result() == ([[1, 1, 1]] * 2, True)


def test_the_innermost_function_mode_is_the_one_entered_last():
    with torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode() as inner:
        assert torch_internals.innermost_function_mode() is inner
    assert torch_internals.innermost_function_mode() is None
