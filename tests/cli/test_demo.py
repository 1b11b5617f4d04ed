"""`feedline demo`, run as a user runs it."""

import os
import re
import subprocess
import sys

import pytest
from support.common import picture, write_folder

import feedline
from feedline.cli.demo_images import MOST_IMAGES, split_folder

LOADER_THAT_FORGETS_ITS_PLACE = """
import feedline, feedline.cli
feedline.Loader.load_state_dict = lambda self, state: None
feedline.cli.main()
"""
DROP_IN_THAT_TAKES_A_DRAW = """
import torch, feedline, feedline.cli
feedline.DataLoader.__iter__ = lambda self: (torch.rand(1), torch.utils.data.DataLoader.__iter__(self))[1]
feedline.cli.main()
"""


def run(*arguments, python=("-m", "feedline"), **variables):
    command = [sys.executable, *python, *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


def digests(result):
    return re.findall(r"digest (\w+)", result.stdout)


def contents(root):
    return {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}


@pytest.mark.slow
def test_it_learns_resumes_exactly_compares_rates_and_leaves_nothing_behind(cache, tmp_path):
    result = run("demo", TMPDIR=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    accuracy, chance = map(int, re.search(r"accuracy (\d+)%, chance (\d+)%: well above", result.stdout).groups())
    assert accuracy > 2 * chance
    assert 70 < int(re.search(r"about (\d+) kB an image", result.stdout)[1]) < 150  # ImageNet's mean is about 110.
    resumed, uninterrupted, stock, drop_in = digests(result)
    assert resumed == uninterrupted != stock == drop_in
    timed = re.findall(r"^(.*?) +[\d,]+ images/s", result.stdout, re.MULTILINE)
    assert timed == ["torch's DataLoader", "feedline.DataLoader", "feedline.Loader"]
    assert "\x1b" not in result.stdout
    assert not list(cache.iterdir())
    assert not list(tmp_path.glob("feedline*"))


@pytest.mark.slow
def test_a_handful_of_images_works_untouched_and_claims_no_accuracy(tmp_path):
    root = write_folder(tmp_path / "[bold] images", 3)
    before = contents(root)
    result = run("demo", root)
    assert result.returncode == 0, result.stderr
    assert str(root) in result.stdout
    assert "Accuracy is not measured" in result.stdout
    assert "global batches were identical" in result.stdout
    assert contents(root) == before


def test_it_fails_when_the_resumed_batches_differ(folder):
    result = run("demo", folder, python=("-c", LOADER_THAT_FORGETS_ITS_PLACE))
    assert result.returncode == 1
    assert re.fullmatch(r"Error: 9 of 16 global batches differ .* first at step 8\..*\n", result.stderr)
    assert len(set(digests(result))) == 2


@pytest.mark.slow
def test_it_fails_when_the_drop_ins_batches_differ_from_torchs(folder):
    result = run("demo", folder, python=("-c", DROP_IN_THAT_TAKES_A_DRAW))
    assert result.returncode == 1
    assert re.fullmatch(r"Error: 8 of 8 batches differ from torch's, first at step 1\..*\n", result.stderr)
    assert len(set(digests(result))) == 3


def test_an_unreadable_image_is_one_line_that_names_it(tmp_path):
    broken = write_folder(tmp_path, 3) / "001" / "image.jpg"
    broken.write_text("not an image")
    result = run("demo", tmp_path)
    assert result.returncode == 1
    assert re.fullmatch(rf"Error: .*{re.escape(str(broken))}.*\n", result.stderr)


@pytest.mark.parametrize("arguments", [["--help"], ["demo", "--help"]])
def test_help_does_not_import_torch(arguments):
    result = run(*arguments, python=("-X", "importtime", "-m", "feedline"))
    assert result.returncode == 0
    assert "Usage" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


@pytest.mark.parametrize(("file_bytes", "images"), [(1000, MOST_IMAGES), (5 * 10**6, 30)])
def test_a_large_folder_is_cut_down_to_a_few_well_filled_classes(tmp_path, file_bytes, images):
    path = tmp_path / "class" / "image.jpg"
    path.parent.mkdir()
    picture(0, 8, 8).save(path)
    os.truncate(path, file_bytes)
    large = feedline.ImageFolder(tmp_path)
    large.samples = [(str(path), number % 100) for number in range(30_000)]
    split = split_folder(large)
    chosen = split.training + split.held_out
    assert len(chosen) == len(set(chosen)) == images
    assert len(split.labels) == 8
    assert {large.targets[index] for index in chosen} == set(split.labels)
