"""Atomic writes, and locks between real processes."""

import contextlib
import math
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from feedline.util import files
from feedline.util.files import atomic_write, building, draft_pattern, locked, remove


@contextlib.contextmanager
def other_process(statement, path, descriptor=0):
    """Run a process that stays inside `with statement` until it is killed, at the latest when the block ends."""
    code = (
        "import os, sys; from feedline.util.files import *; path, descriptor = sys.argv[1], int(sys.argv[2])\n"
        f"with {statement}: print(flush=True); sys.stdin.read()"
    )
    command, pipe = [sys.executable, "-c", code, str(path), str(descriptor)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, pass_fds=[descriptor] if descriptor else []) as process:
        try:
            assert process.stdout.readline() == b"\n"
            yield process
        finally:
            process.kill()


def is_free(path):
    with open(path, "rb") as file, locked(file.fileno(), 0) as is_held:
        return is_held


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


@pytest.fixture
def waiting(monkeypatch):
    """A function that returns once this many threads have found a builder at work."""
    arrivals, silence_of = threading.Semaphore(0), files._silence_of

    def watched(descriptor):
        is_silent, first = silence_of(descriptor), iter([True])
        return lambda: (next(first, False) and arrivals.release()) or is_silent()

    monkeypatch.setattr(files, "_silence_of", watched)
    return lambda count: all(arrivals.acquire(timeout=60) for _ in range(count))


def test_a_file_is_replaced_only_when_it_is_whole(path):
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"new", ["file"])


def test_an_interrupted_write_leaves_the_old_file_and_no_draft(path):
    with pytest.raises(KeyboardInterrupt), atomic_write(path):
        raise KeyboardInterrupt
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", ["file"])


def test_a_file_that_cannot_be_put_in_place_leaves_no_draft(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError), atomic_write(tmp_path / "folder"):
        pass
    assert os.listdir(tmp_path) == ["folder"]


def test_a_killed_writer_leaves_the_old_file_and_a_draft_that_can_be_recognised(path):
    with other_process("atomic_write(path)", path):
        pass
    (draft,) = set(os.listdir(path.parent)) - {"file"}
    assert re.fullmatch(draft_pattern("other|file"), draft)
    assert not re.fullmatch(draft_pattern("other"), draft)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("name", ["a", "a" * 199, "a" * 255, "😀" * 63], ids=len)
def test_any_name_that_fits_can_be_written_with_the_usual_mode(path, name, monkeypatch):
    monkeypatch.chdir(path.parent)
    with atomic_write(name) as file:
        file.write(b"new")
    assert path.with_name(name).read_bytes() == b"new"
    assert os.stat(name).st_mode == path.stat().st_mode


def test_sync_sends_all_bytes_to_the_disk_before_the_file_is_replaced(path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((os.fstat(descriptor).st_size, path.read_bytes())))
    with atomic_write(path, sync=True) as file:
        file.write(b"longer")
    assert seen == [(6, b"old")]


def test_remove_tells_whether_the_file_is_gone(path):
    assert [remove(each) for each in (path / "below", path, path, path.parent)] == [True, True, True, False]
    assert not path.exists()


@pytest.mark.parametrize("inherited", [False, True])
def test_a_lock_keeps_others_out_until_its_holder_is_killed(path, inherited):
    statement = "locked(descriptor, 0, inherited=True)" if inherited else "locked(os.open(path, os.O_RDWR), 0)"
    with open(path, "r+b") as file, other_process(statement, path, file.fileno()) as holder:
        for seconds, give_up in (0, None), (0.01, None), (math.inf, iter([False, True]).__next__):
            with locked(file.fileno(), seconds, give_up=give_up, inherited=inherited) as is_held:
                assert not is_held
        holder.kill()
        with locked(file.fileno(), math.inf, inherited=inherited) as is_held:
            assert is_held


def test_a_lock_is_released_after_an_error_though_a_copy_of_its_descriptor_stays_open(path):
    with open(path, "rb") as file, open(os.dup(file.fileno()), "rb"):
        with contextlib.suppress(ZeroDivisionError), locked(file.fileno(), 0):
            assert not is_free(path)
            raise ZeroDivisionError
        assert is_free(path)


def test_those_who_waited_for_a_builder_enter_together_once_it_has_finished(tmp_path, waiting):
    lock, together, built = tmp_path / "new" / "lock", threading.Barrier(3, timeout=60), []

    def wait():
        with building(str(lock)):
            together.wait()
            return list(built)

    with ThreadPoolExecutor(3) as pool:
        with building(str(lock)):
            others = [pool.submit(wait) for _ in range(3)]
            assert waiting(3)
            built.append("index")
        assert [other.result() for other in others] == [["index"]] * 3
    assert not lock.exists()


def test_a_killed_builder_is_replaced(tmp_path, waiting):
    lock = tmp_path / "lock"

    def build():
        with building(str(lock)):
            return is_free(lock)

    with ThreadPoolExecutor(1) as pool:
        with other_process("building(path)", lock):
            second = pool.submit(build)
            assert waiting(1)
        assert second.result() is False
    assert not lock.exists()


def test_a_silent_builder_is_not_waited_for_and_keeps_its_lock(path, monkeypatch):
    monkeypatch.setattr(files, "_SILENCE_SECONDS", 0.01)
    with open(path, "rb") as file, locked(file.fileno(), 0):
        with building(str(path)):
            pass
        assert not is_free(path)


def test_a_builder_keeps_touching_its_file_and_each_touch_ends_the_silence(path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(files, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with open(path, "rb") as file:
        os.utime(path, (1, 1))
        is_silent = files._silence_of(file.fileno())
        for now[0], expected in (0, False), (19, False), (20, True):
            assert is_silent() is expected
        monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 0.001)
        with building(str(path)):
            while path.stat().st_mtime == 1:
                os.sched_yield()
            assert not is_silent()


def test_the_block_runs_where_no_lock_can_be_had_and_a_link_is_not_followed(path):
    link = path.with_name("link")
    link.symlink_to(path)
    for lock in path / "lock", link:
        with building(str(lock)):
            assert is_free(path)
    assert link.read_bytes() == b"old"


def test_a_builders_own_error_reaches_its_caller_and_frees_the_lock(tmp_path):
    with pytest.raises(OSError, match="full"), building(str(tmp_path / "lock")):
        raise OSError("full")
    assert os.listdir(tmp_path) == []
