"""Compares the working tree with the release. FEEDLINE_TEST_SRC names another `src` to compare in its place."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from . import BATCHES, INTERFACE, STORED, STORED_ONE_WAY, data, servers
from .build import ROOT, built_release

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OTHER = {"release": "tree", "tree": "release"}
HAS_REDIS = shutil.which("redis-server") is not None


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    sources = {"release": built_release(), "tree": Path(os.environ.get("FEEDLINE_TEST_SRC", ROOT / "src")).resolve()}
    work = tmp_path_factory.mktemp("release")
    data.write_all(work / "data")
    # With all of tests/ on the probe's path, folders such as tests/lightning would hide the real packages.
    shutil.copytree(Path(__file__).parent, work / "program" / "release")
    with contextlib.ExitStack() as stack:
        web = stack.enter_context(servers.web_server(work / "data" / "shards"))
        addresses = {name: _start_servers(stack, work / name) | {"web": f"{web.url}/{name}"} for name in sources}
        written = _run_round("write", work, sources, addresses)
        first_fetches, web.fetched = web.fetched, []
        read = _run_round("read", work, sources, addresses)
    return SimpleNamespace(sources=sources, written=written, read=read, fetches=(first_fetches, web.fetched))


def _start_servers(stack, folder):
    folder.mkdir()
    if not HAS_REDIS:
        return {"redis": None}
    port = stack.enter_context(servers.redis_server(folder))
    return {
        "redis": f"redis://{servers.HOST}:{port}",
        "redisai": stack.enter_context(servers.smartredis_database(port)),
    }


def _run_round(round, work, sources, addresses):
    """Runs the probe under both copies at once. Each writes to its own folder and servers, and reads the other's."""
    processes = {}
    with contextlib.ExitStack() as stack:
        for name, source in sources.items():
            owner = name if round == "write" else OTHER[name]
            job = {"round": round, "servers": addresses[owner], "stored": str(work / owner / "stored")}
            job["report"] = str(work / name / f"{round}.json")
            processes[name] = subprocess.Popen(
                [sys.executable, "-m", "release.probe", json.dumps(job)],
                cwd=work / "data",
                env=_environment([source, work / "program"], work / name / f"{round}-cache"),
            )
            stack.enter_context(processes[name])
            stack.callback(processes[name].kill)
        for name, process in processes.items():
            assert process.wait() == 0, f"the probe failed under the {name}; see its output"
    return {name: json.loads((work / name / f"{round}.json").read_text()) for name in sources}


def _environment(path, cache):
    # Nothing of the caller's may choose ranks, switch the extension off, or colour the help.
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH") if name in os.environ}
    fixed = {"PYTHONUTF8": "1", "COLUMNS": "400", "OMP_NUM_THREADS": "1"}
    return kept | fixed | {"PYTHONPATH": os.pathsep.join(map(str, path)), "FEEDLINE_CACHE": str(cache)}


def cases_of(reports, name, group):
    if group.endswith("streams") and not HAS_REDIS:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
    found = reports[name][group]
    if found["error"]:
        pytest.fail(f"Under the {name}, after {list(found['cases'])[-1:]}:\n{found['error']}", pytrace=False)
    assert found["cases"]
    return found["cases"]


def differences(expected, found, path=""):
    if isinstance(expected, dict) and isinstance(found, dict) and expected.keys() == found.keys():
        for key in expected:
            yield from differences(expected[key], found[key], f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, pair in enumerate(zip(expected, found, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif type(expected) is not type(found) or expected != found:
        yield f"{path}\n    expected {str(expected)[:400]}\n    found    {str(found)[:400]}"


def assert_kept(expected, found):
    """Every expected case is among those found, and is the same. The message has each case's first difference."""
    firsts = [next(differences(value, found.get(name, "nothing"), name), None) for name, value in expected.items()]
    if changed := [first for first in firsts if first]:
        pytest.fail("\n".join([f"{len(changed)} of {len(expected)} cases differ:", *changed]), pytrace=False)


@pytest.mark.parametrize("name", OTHER)
def test_each_probe_imports_only_its_own_copy(probed, name):
    assert probed.sources[name] != probed.sources[OTHER[name]]
    for reports in probed.written, probed.read:
        modules = reports[name]["modules"]
        assert "feedline._native" in modules
        assert [path for path in modules.values() if not Path(path).is_relative_to(probed.sources[name])] == []


@pytest.mark.parametrize("group", BATCHES)
def test_batches_and_states_are_the_releases(probed, group):
    release, tree = (cases_of(probed.written, name, f"batches.{group}") for name in ("release", "tree"))
    assert_kept(release, tree)


@pytest.mark.parametrize("group", INTERFACE)
def test_the_releases_interface_is_kept(probed, group):
    release, tree = (cases_of(probed.written, name, f"interface.{group}") for name in ("release", "tree"))
    assert_kept(release, tree)


@pytest.mark.parametrize("writer", OTHER, ids=lambda name: f"{name} to {OTHER[name]}")
@pytest.mark.parametrize("group", STORED)
def test_what_one_stores_the_other_opens(probed, group, writer):
    group = f"stored.{group}"
    written = {name: value for name, value in cases_of(probed.written, writer, group).items() if name != "inodes"}
    assert_kept(written, cases_of(probed.read, OTHER[writer], group))


@pytest.mark.parametrize(
    ("group", "writer", "rewritten"),
    [
        # Every publication writes the manifest anew, and scans again the three shards that have an index of version 1.
        ("published_index", "tree", {".manifest": 1}),
        ("published_index", "release", {".manifest": 1, ".shard": 3, ".pages": 3, ".points": 3}),
        # The cache scans again only the one shard whose samples differ in their extensions, here and on the server.
        ("cache", "tree", {}),
        ("cache", "release", {".manifest": 2, ".shard": 2, ".pages": 2}),
    ],
)
def test_only_what_needs_a_migration_is_written_anew(probed, group, writer, rewritten):
    before = cases_of(probed.written, writer, f"stored.{group}")["inodes"]
    after = cases_of(probed.read, OTHER[writer], f"stored.{group}")["inodes"]
    assert Counter(Path(name).suffix for name in before if before[name] != after[name]) == rewritten


@pytest.mark.parametrize("group", STORED_ONE_WAY)
def test_what_the_release_stores_the_working_tree_opens(probed, group):
    group = f"stored.{group}"
    assert_kept(cases_of(probed.written, "release", group), cases_of(probed.read, "tree", group))


@pytest.mark.parametrize("writer", OTHER, ids=lambda name: f"{name} to {OTHER[name]}")
def test_shards_in_the_others_disk_cache_are_not_fetched_again(probed, writer):
    first, second = ([path for path in paths if path.startswith(f"/{writer}/cached/")] for paths in probed.fetches)
    assert first
    assert second == []
