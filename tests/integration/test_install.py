"""Feedline installed the ways that users install it, and run away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.redis_servers import place, redis_server  # noqa: F401

pytestmark = pytest.mark.slow


ROOT = Path(__file__).parents[2]
JUNK = ["src/feedline/_native.stale.so", "src/feedline/__pycache__/x.pyc", "build/x.o", "dist/x.whl", ".venv/x.py"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
# A third of the time, since headers are parsed once. `make install` compiles file by file, as users do.
IN_FEW_UNITS = ["-Ccmake.define.CMAKE_UNITY_BUILD=ON", "-Ccmake.define.CMAKE_UNITY_BUILD_BATCH_SIZE=0"]
SYSTEM_RUNTIME = re.compile(r"(libc|libm|libdl|libpthread|librt|libstdc\+\+|libgcc_s|ld-linux.*)\.so")

JOB = """
import hashlib, json, sys, warnings
import feedline
from torchvision import transforms as T

warnings.simplefilter("always", feedline.FeedlineWarning)  # so that Python does not hide a repeat
pixels = hashlib.sha256()
for workers in 0, 2:
    images = feedline.ImageFolder(sys.argv[1], T.Compose([T.RandomResizedCrop(24), T.ToTensor()]))
    with feedline.Loader(images, 8, shuffle=True, num_workers=workers) as loader:
        for epoch in range(2):
            for batch, _ in loader:
                pixels.update(batch.numpy().tobytes())
print(json.dumps({"file": feedline.__file__, "pixels": pixels.hexdigest(), "explain": loader.explain()}))
"""

STREAM = """
import numpy as np
with feedline.StreamWriter(*sys.argv[2:]) as out:
    out.put(samples=np.zeros((5, 2)), targets=np.arange(5))
with feedline.Loader(feedline.RedisStream(*sys.argv[2:]), 5) as loader:
    assert next(iter(loader))[1].tolist() == [0, 1, 2, 3, 4]
"""


def run(*command, cwd=None, **variables):
    tools = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"  # cmake and ninja
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "FEEDLINE_NATIVE"))}
    environment = {**inherited, "PATH": tools, **variables}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def install(target, *what, **variables):
    run(*PIP, "install", *OFFLINE, "--target", target, *what, **variables)
    return target


def python_in(target, *arguments):
    """Run with this environment's torch, but with -S, which keeps its editable Feedline out."""
    path = os.pathsep.join([str(target), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
    cache = str(target / "cache")
    return run(sys.executable, "-S", *arguments, cwd=target.parent, PYTHONPATH=path, FEEDLINE_CACHE=cache)


def job_in(target, *arguments, script=JOB):
    result = python_in(target, "-c", script, *arguments)
    report = json.loads(result.stdout)
    assert Path(report["file"]).is_relative_to(target)
    return {**report, "warnings": result.stderr.count("FeedlineWarning"), "stderr": result.stderr}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree as a repository of its own, with the litter that working in one leaves."""
    copy = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "build", ".*_cache"), dirs_exist_ok=True)
    for name in JUNK:
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text("junk")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for step in ["init"], ["add", "."], ["commit", "--no-verify", "--message", "Everything"]:
        run(*git, *step, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def sdist(checkout, tmp_path_factory):
    out = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", out, checkout)
    return next(out.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Installing an sdist is building this wheel from it and installing that, so one compilation covers both."""
    out = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, *IN_FEW_UNITS, "--wheel-dir", out, sdist)
    return next(out.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed"), wheel)


@pytest.fixture(scope="module")
def native_job(installed, folder):
    return job_in(installed, folder)


def test_a_wheel_built_from_the_sdist_runs_natively_and_silently(native_job):
    assert "Native: RandomResizedCrop" in native_job["explain"]
    assert native_job["warnings"] == 0, native_job["stderr"]


@pytest.mark.parametrize("imports", ["cv2, torchvision, feedline._native", "feedline._native, cv2, torchvision"])
def test_the_wheel_works_beside_other_jpeg_libraries_and_on_stock_redis(installed, native_job, folder, place, imports):  # noqa: F811
    job = job_in(installed, folder, *place, script=f"import {imports}\n{JOB}{STREAM}")
    assert "Native: RandomResizedCrop" in job["explain"]
    assert job["pixels"] == native_job["pixels"]


def test_a_git_url_installs_with_the_extension(checkout, native_job, folder, tmp_path):
    unoptimised = "--config-settings=cmake.build-type=Plain"  # compiles in a fraction of the time
    job = job_in(install(tmp_path, unoptimised, *IN_FEW_UNITS, f"git+{checkout.as_uri()}"), folder)
    assert "Native: RandomResizedCrop" in job["explain"]
    assert job["pixels"] == native_job["pixels"]


def test_without_a_compiler_the_pixels_are_the_same_and_it_says_so_once(sdist, native_job, folder, tmp_path):
    job = job_in(install(tmp_path, sdist, CXX=str(tmp_path / "no-such-compiler")), folder)
    assert not list(tmp_path.rglob("*.so"))
    assert "Through Pillow: RandomResizedCrop" in job["explain"]
    assert job["pixels"] == native_job["pixels"]
    assert job["warnings"] == 1, job["stderr"]
    assert "C++17 compiler" in job["stderr"]


def test_the_command_is_installed(installed, wheel):
    version = wheel.name.split("-")[1]
    assert python_in(installed, installed / "bin" / "feedline", "--version").stdout == f"feedline {version}\n"


def test_the_wheel_holds_the_package_its_types_and_one_extension(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    sources = [*(ROOT / "src").rglob("*.py"), *(ROOT / "src").rglob("*.lua")]
    modules = {path.relative_to(ROOT / "src").as_posix() for path in sources}
    extension = f"feedline/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    assert names == {*modules, extension, "feedline/py.typed", "feedline/_native.pyi"}


def test_the_sdist_holds_no_junk(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"pyproject.toml", "CMakeLists.txt", "README.md", "src/feedline/py.typed"} <= names
    junk = re.compile(r"^(\.|build/|dist/)|__pycache__|\.(so|o|pyc)$")
    assert [name for name in names if junk.search(name)] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF headers")
def test_the_extension_links_only_the_c_and_cpp_runtime(installed):
    (extension,) = installed.glob("feedline/_native*.so")
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", run("readelf", "--dynamic", extension).stdout)
    assert needed
    assert [library for library in needed if not SYSTEM_RUNTIME.match(library)] == []
