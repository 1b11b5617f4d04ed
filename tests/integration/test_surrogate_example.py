"""examples/online_surrogate.py, with its Redis server, its solvers and its ranks."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.redis_servers import program, wait_until

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/online_surrogate.py"


def test_the_example_learns(tmp_path):
    program("redis-server")
    command = [sys.executable, EXAMPLE, "--chunks=20"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as example:
        try:
            output = example.communicate(timeout=280)[0]
        finally:
            example.terminate()
    assert example.returncode == 0
    first, *_, last = map(float, re.findall(r"held-out error ([\d.]+)", output))
    assert "the stream has ended" in output
    assert last < first / 10
    assert not list(tmp_path.iterdir())


def test_ctrl_c_stops_everything_that_the_example_started():
    program("redis-server")
    with subprocess.Popen([sys.executable, EXAMPLE], stderr=subprocess.PIPE) as example:
        try:
            launcher = psutil.Process(example.pid)
            wait_until(lambda: len(launcher.children()) == 5, "the server, the solvers and the ranks run")
            time.sleep(0.2)
            started = launcher.children(recursive=True)
            example.send_signal(signal.SIGINT)
            assert (example.communicate(timeout=60)[1], example.returncode) == (b"", 130)
        finally:
            example.terminate()
    assert not [process for process in started if process.is_running()]
