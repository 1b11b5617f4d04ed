"""Workers that fail, stall or are interrupted, and machines with little to spare."""

import os
import sys
import threading
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from support.common import augment, eventually, listed, running, stalling_folder, write_folder
from support.user_code import Calls, at_five, die, stall
from torchvision import transforms as T

import feedline
from feedline import Loader
from feedline.image.decoding import Paths
from feedline.ranks import resources as cores
from feedline.sources.folder.listing import Listing


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.lock = threading.Lock()


def failing(error):
    def fail_deep_inside():
        raise error

    return Calls(10, partial(at_five, fail_deep_inside))


@pytest.fixture(autouse=True)
def nothing_left_running():
    before = running()
    yield
    assert eventually(lambda: running() <= before, 5)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError("lost"), OSError(5, "disk"), Unpicklable("this", "that")], ids=repr)
def test_an_exception_arrives_in_order_with_its_type_traceback_and_sample(error, workers):
    batches = iter(Loader(failing(error), 2, num_workers=workers))
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1], [2, 3]]
    with pytest.raises(type(error), match=f"{type(error).__name__} in sample 5") as caught:
        next(batches)
    assert isinstance(caught.value, feedline.SampleError)
    assert str(error) in str(caught.value)
    assert "fail_deep_inside" in str(caught.value) if workers else caught.value.__cause__ is error


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stop_iteration_in_the_users_code_does_not_end_the_epoch_in_silence(workers):
    with pytest.raises(feedline.SampleError, match="StopIteration in sample 5"):
        list(Loader(failing(StopIteration()), 2, num_workers=workers))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"collate_fn": lambda samples: 1 / 0}, "ZeroDivisionError in the collate of samples 0, 1"),
        ({"batch_transform": lambda batch: 1 / 0}, "ZeroDivisionError in the batch_transform of samples 0, 1"),
        ({"collate_fn": lambda samples: threading.Lock()}, "sending the batch of samples 0, 1.*pickle"),
        ({"worker_init_fn": lambda number: 1 / 0}, "ZeroDivisionError in the start of a worker"),
    ],
)
def test_a_failure_outside_a_sample_says_where_it_was(options, message):
    with pytest.raises(feedline.SampleError, match=message):
        list(Loader(range(4), 2, num_workers=1, **options))


def die_leaving_a_child():
    if os.fork() == 0:
        threading.Event().wait(4)
        os._exit(0)
    die()


@pytest.mark.parametrize(
    ("action", "how"),
    [(die, "killed by SIGKILL"), (die_leaving_a_child, "killed by SIGKILL"), (partial(sys.exit, 3), "status 3")],
)
def test_a_dead_worker_is_an_error_that_names_the_sample(action, how):
    with pytest.raises(feedline.WorkerError, match=f"{how} while working on sample 5"):
        list(Loader(Calls(99, partial(at_five, action)), 2, num_workers=2))


def test_a_persistent_worker_killed_between_epochs_is_an_error_and_then_replaced():
    before = running()
    with Loader(range(4), 2, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        (worker,) = (each for each in running() - before if isinstance(each, psutil.Process))
        worker.kill()
        with pytest.raises(feedline.WorkerError, match="SIGKILL"):
            list(loader)
        assert listed(loader) == [[0, 1], [2, 3]]


def test_a_stalled_worker_times_out_naming_the_sample():
    with pytest.raises(feedline.WorkerError, match="Timed out after 2 s waiting for sample 5"):
        list(Loader(Calls(10**6, partial(at_five, stall)), 50_000, num_workers=2, timeout=2))


def test_a_stalled_file_times_out_naming_its_path(tmp_path):
    loader = Loader(feedline.ImageFolder(stalling_folder(tmp_path), augment()), 8, timeout=2)
    with pytest.raises(feedline.WorkerError, match=r"Timed out .* sample 5 .*005/image\.jpg"):
        list(loader)
    (tmp_path / "005/image.jpg").write_bytes(b"")  # lets the read end


def test_a_timeout_without_workers_says_that_it_has_no_effect():
    with pytest.warns(feedline.FeedlineWarning, match="no effect"):
        list(Loader(range(4), 2, num_workers=0, timeout=1))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory accounts")
@pytest.mark.filterwarnings("ignore:.*which is slower")
def test_workers_do_not_copy_the_file_list(tmp_path):
    count, name = 2_000_000, b"000/image.jpg"
    source = feedline.ImageFolder(write_folder(tmp_path, 1, (8, 8)), T.ToTensor(), target_transform=abs)
    paths = Paths(os.fsencode(f"{tmp_path}/"), name * count, np.arange(count + 1) * len(name))
    source.samples = Listing(paths, np.arange(count))
    before = running()
    batches = iter(Loader(source, 250, True, num_workers=2, multiprocessing_context="fork"))

    def private_bytes_after(steps):
        for _ in range(steps):
            next(batches)
        return sum(each.memory_full_info().uss for each in running() - before if isinstance(each, psutil.Process))

    # A list of this many tuples would have a page copied for nearly every sample: 8 kB or more each.
    warm = private_bytes_after(10)
    assert private_bytes_after(40) - warm < 10_000 * 500


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(own, launcher=None, cgroup="", files=(), **environment):
        affinity = lambda pid: range(own if pid == 0 else launcher or own)  # noqa: E731
        monkeypatch.setattr(os, "sched_getaffinity", affinity, raising=False)
        for path, text in {"own": cgroup, **dict(files)}.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
        monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return set_up


V1_QUOTA = {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
V2_QUOTA = {"pod/cpu.max": "400000 100000\n", "pod/job/cpu.max": "max 100000\n"}


@pytest.mark.parametrize(
    ("setting", "workers"),
    [
        ({"own": 4}, 4),
        ({"own": 4, "LOCAL_WORLD_SIZE": "4"}, 1),
        ({"own": 2, "LOCAL_WORLD_SIZE": "8"}, 1),
        ({"own": 64, "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 16),
        ({"own": 8, "launcher": 64, "LOCAL_WORLD_SIZE": "8"}, 8),
        ({"own": 64, "cgroup": "0::/pod/job\n", "files": V2_QUOTA, "LOCAL_WORLD_SIZE": "4"}, 1),
        ({"own": 64, "cgroup": "3:memory:/x\n2:cpu,cpuacct:/docker/id\n", "files": V1_QUOTA}, 4),
    ],
)
def test_the_default_worker_count_is_a_fair_share_of_the_allowed_cores(machine, setting, workers):
    machine(**setting)
    assert Loader(range(4), 2).num_workers == workers


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's affinity")
def test_affinity_and_torchs_thread_count_are_left_alone(folder):
    look = lambda index=0: (sorted(os.sched_getaffinity(0)), torch.get_num_threads())  # noqa: E731
    before = look()
    with Loader(feedline.ImageFolder(folder, augment()), 8) as loader:
        list(loader)
    assert list(Loader(Calls(1, look), 1, collate_fn=list)) == [[(before[0], 1)]]
    assert look() == before
