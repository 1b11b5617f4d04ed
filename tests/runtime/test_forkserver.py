"""Workers from a fork server, which is Python's default from 3.14 on."""

import os
import subprocess
import sys

import pytest
from support.common import job_environment
from support.user_code import Calls

import feedline


def surroundings(index):
    return os.environ["FEEDLINE_CACHE"], os.environ.get("FEEDLINE_TEST_MARK")


@pytest.mark.parametrize("kind", [feedline.Loader, feedline.DataLoader])
def test_a_worker_sees_the_settings_of_now_and_not_those_of_the_servers_start(kind, monkeypatch, tmp_path):
    loader = kind(Calls(1, surroundings), 1, num_workers=1, collate_fn=list, multiprocessing_context="forkserver")
    monkeypatch.setenv("FEEDLINE_TEST_MARK", "set")
    assert list(loader) == [[(os.environ["FEEDLINE_CACHE"], "set")]]
    monkeypatch.delenv("FEEDLINE_TEST_MARK")
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    assert list(loader) == [[(str(tmp_path), None)]]


SCRIPT = """
import multiprocessing, os, pathlib

def server_has_torch(samples):
    return "libtorch" in pathlib.Path(f"/proc/{os.getppid()}/maps").read_text()

def main():
    import feedline
    multiprocessing.set_start_method("forkserver", force=True)
    print(list(feedline.Loader(range(1), 1, collate_fn=server_has_torch)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("ending", "printed"),
    [('if __name__ == "__main__": main()', "[True]"), ("main()", "WorkerError: Worker 0")],
    ids=["guarded", "unguarded"],
)
def test_the_server_imports_torch_for_all_workers_and_a_script_needs_a_guard(tmp_path, ending, printed):
    (tmp_path / "train.py").write_text(SCRIPT + ending)
    command = [sys.executable, tmp_path / "train.py"]
    job = subprocess.run(command, env=job_environment(), capture_output=True, text=True, timeout=250)
    last_line = (job.stdout or job.stderr).splitlines()[-1]
    assert printed in last_line
    assert job.returncode == 0 or '__name__ == "__main__"' in last_line
