"""Real jobs that are interrupted, killed, or short of shared memory and file descriptors."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from support.common import TESTS, augment, eventually, job_environment, stalling_folder, workers_of

import feedline
from feedline import Loader


@contextlib.contextmanager
def stuck_job(way, folder):
    command = [sys.executable, TESTS / "support/jobs/stuck.py", way, folder]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=job_environment(), start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "stuck\n"
            threading.Event().wait(0.5)
            yield job, psutil.Process(job.pid).children(recursive=True)
        finally:
            job.kill()


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    "way", ["own code", *(pytest.param(way, marks=pytest.mark.slow) for way in ("scan", "decode", "stalled file"))]
)
def test_ctrl_c_ends_the_job_with_one_traceback_and_no_children(folder, tmp_path, way):
    with stuck_job(way, stalling_folder(tmp_path) if way == "stalled file" else folder) as (job, children):
        workers = workers_of(job.pid)
        os.killpg(job.pid, signal.SIGINT)
        errors = job.communicate(timeout=60)[1]
    assert (job.returncode, errors.count("Traceback")) == (-signal.SIGINT, 1), errors
    assert errors.endswith("KeyboardInterrupt\n")
    assert all(map(is_gone, workers))
    assert eventually(lambda: all(map(is_gone, children)))  # Python's fork server ends only after its parent.


@pytest.mark.slow
def test_workers_follow_a_killed_job_and_the_next_run_needs_no_clean_up(folder):
    with stuck_job("own code", folder) as (job, children):
        job.kill()
    assert len(children) >= 2
    assert eventually(lambda: all(map(is_gone, children)))
    with stuck_job("decode", folder):
        pass
    with stuck_job("decode", folder) as (other_job, _):
        assert len(list(Loader(feedline.ImageFolder(folder, augment()), 8))) == 4
        assert other_job.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_tiny_dev_shm_and_a_low_file_limit_are_enough(method):
    with_own_shm = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*with_own_shm, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a private /dev/shm")
    command = [*with_own_shm, sys.executable, TESTS / "support/jobs/cramped.py", method]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{200 * (2**18 + 2)}\n"
