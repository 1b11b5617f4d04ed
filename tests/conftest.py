import gc
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support.commands")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Many tests hand lambdas and patched modules to workers, which only a fork carries. Those of other methods name them.
if multiprocessing.get_all_start_methods()[0] == "forkserver":
    multiprocessing.set_start_method("fork", force=True)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each later collection walks through all that torch, timm and Lightning hold


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache directory for each test, so that none touches the user's."""
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEEDLINE_CACHE", str(path))
    return path


@pytest.fixture(autouse=True)
def forget_earlier_loaders():
    """Equal loaders of different tests are not one loader that a script builds again and again."""
    if repetition := sys.modules.get("feedline.loading.repetition"):
        repetition._builds.clear()


@pytest.fixture(scope="session")
def real_data():
    """Other people's image files, which are not part of the repository."""
    path = Path(os.environ.get("FEEDLINE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not path.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no real test files at {path}; set FEEDLINE_TEST_DATA")
    return path


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """29 JPEGs of several sizes. Shared, so never to be changed."""
    from support.common import write_folder  # imports torch, which the native tests do without

    return write_folder(tmp_path_factory.mktemp("folder"), 29)
