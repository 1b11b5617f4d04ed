"""Follows the tutorial block by block, as a reader would, and compares the output with what the page shows."""

import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
from support.common import TESTS, free_port, job_environment

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (TESTS.parent / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE)


def run_command(line):
    environment = job_environment() | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PET_MASTER_ADDR": "127.0.0.1",  # torchrun takes its options from PET_ variables too.
        "PET_MASTER_PORT": str(free_port()),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(shlex.split(line), env=environment, text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=280)
        finally:
            process.terminate()  # torchrun then stops its ranks.
    assert process.returncode == 0, output + errors
    assert "FeedlineWarning" not in errors
    return output


def follow(blocks, capsys):
    """Save, run or compare each block in turn, and return the output of those that ran."""
    outputs = []
    for language, text in blocks:
        if language == "text":
            assert text in outputs[-1]
        elif language == "sh":
            outputs.append(run_command(text))
        elif file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
        else:
            exec(text, {})
            outputs.append(capsys.readouterr().out)
    return outputs


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_steps_before_the_job_give_a_batch(capsys):
    outputs = follow(takewhile(lambda block: not block[1].startswith("torchrun"), BLOCKS), capsys)
    assert "torch.Size([16, 3, 32, 32])" in outputs[-1]


@pytest.mark.slow
@pytest.mark.timeout(900)  # It runs three jobs, one after another.
def test_the_job_stops_and_resumes_on_two_ranks(capsys):
    *_, stopped, resumed, unbroken, comparison = follow(BLOCKS, capsys)
    assert [len(output.splitlines()) for output in (stopped, resumed)] == [8, 10]
    assert stopped + resumed == unbroken
    assert comparison == "18 True\n"
