"""Exports the release from the history, and builds its native extension from its own sources."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from filelock import FileLock

from . import COMMIT

ROOT = Path(__file__).resolve().parents[2]


def built_release():
    """The release's `src` directory, which is kept between runs."""
    _skip_without_history()
    tree = ROOT / "build" / "release" / COMMIT
    finished = tree / f".finished-{sysconfig.get_config_var('SOABI')}"
    tree.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{tree}.lock"):
        if not finished.exists():
            shutil.rmtree(tree, ignore_errors=True)
            tree.mkdir()
            _run("git", "-C", ROOT, "archive", "--output", tree / "release.tar", COMMIT)
            _run("tar", "-xf", tree / "release.tar", "-C", tree)
            _build_extension(tree)
            finished.touch()
    return tree / "src"


def _skip_without_history():
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        pytest.skip("the release is built from the history, which needs git and a clone")
    found = subprocess.run(["git", "-C", ROOT, "cat-file", "-t", COMMIT], capture_output=True, text=True)
    if found.returncode:
        pytest.skip(f"this clone lacks the release {COMMIT[:7]}; try `git fetch --unshallow` ({found.stderr.strip()})")


def _build_extension(tree):
    options = ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0", f"-DPython_EXECUTABLE={sys.executable}"]
    _run("cmake", "-S", tree, "-B", tree / "build", "-G", "Ninja", *options)
    _run("cmake", "--build", tree / "build")
    _run("cmake", "--install", tree / "build", "--prefix", tree / "src")
    # Without a compiler, CMake succeeds and builds nothing.
    assert list(tree.glob("src/feedline/_native*.so")), "the release's extension was not built; install a C++ compiler"


def _run(*command):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(command, check=True, env=os.environ | {"PATH": path})
