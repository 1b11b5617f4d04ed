"""`download=True`, against a mirror on loopback."""

import errno
import multiprocessing

import pytest
import torchvision
from support.arrays import NAMES, mnist_files
from support.folders import touch
from support.mnist_mirror import FILES
from support.mnist_mirror import mirror as mirror

import feedline
from feedline.sources.arrays import mnist
from feedline.util import files

FIRST = next(iter(FILES))
PIXELS = mnist_files()[NAMES[0]][16:]


def fetch(root, barrier=None):
    if barrier:
        barrier.wait(60)
    assert feedline.MNIST(root, download=True).data.numpy().tobytes() == PIXELS


def in_process(*arguments):
    process = multiprocessing.get_context("fork").Process(target=fetch, args=arguments, daemon=True)
    process.start()
    return process


def files_in(root):
    return {path.name for path in (root / "MNIST/raw").iterdir()} - {".feedline-lock"}


def test_files_are_fetched_once_and_torchvision_can_read_them(mirror, tmp_path):
    fetch(tmp_path)
    fetch(tmp_path)
    assert mirror.asked == list(FILES)
    assert torchvision.datasets.MNIST(tmp_path).data.numpy().tobytes() == PIXELS


@pytest.mark.parametrize("fault", ["busy", "cut", "wrong", "stall"])
def test_a_passing_fault_is_retried(mirror, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(mnist, "_SILENCE_SECONDS", 1 if fault == "stall" else 30)
    mirror.faults = [fault]
    fetch(tmp_path)
    assert mirror.asked.count(FIRST) >= 2
    assert files_in(tmp_path) == {*FILES, *NAMES}


@pytest.mark.parametrize(
    ("fault", "message"), [("busy", "503"), ("cut", "20 bytes"), ("wrong", "MD5"), ("stall", "timed")]
)
def test_a_lasting_fault_is_an_error_and_leaves_no_file(mirror, tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(mnist, "_SILENCE_SECONDS", 0.2 if fault == "stall" else 30)
    mirror.faults = [fault] * 9
    with pytest.raises(feedline.FeedlineError, match=f"{mirror.url}{FIRST}: .*{message}"):
        fetch(tmp_path)
    assert not files_in(tmp_path)


def test_the_next_mirror_is_tried_and_a_cut_file_of_another_program_is_replaced(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(feedline.MNIST, "mirrors", [mirror.url + "gone/", mirror.url])
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for name, body in FILES.items():
        (tmp_path / "MNIST/raw" / name).write_bytes(body[:99] if name == FIRST else body)
    fetch(tmp_path)
    assert mirror.asked == [f"gone/{FIRST}", FIRST]


def test_of_four_processes_that_start_at_once_one_fetches(mirror, tmp_path):
    barrier = multiprocessing.get_context("fork").Barrier(4)
    mirror.faults = ["hold"]
    processes = [in_process(tmp_path, barrier) for _ in range(4)]
    assert mirror.stalled.wait(60)
    processes[0].join(0.5)  # This gives the others a chance to go wrong.
    mirror.released.set()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    assert mirror.asked == list(FILES)


def test_a_killed_download_blocks_nobody_and_leaves_nothing_behind(mirror, tmp_path):
    mirror.faults = ["stall"]
    process = in_process(tmp_path)
    assert mirror.stalled.wait(60)
    process.kill()
    process.join()
    assert FIRST not in files_in(tmp_path)
    fetch(tmp_path)
    assert files_in(tmp_path) == {*FILES, *NAMES}


def test_an_earlier_releases_draft_is_deleted_and_the_users_files_stay(mirror, tmp_path):
    users = {".notes", f".notes.{'0' * 32}", f".{FIRST}.bak"}
    touch(tmp_path / "MNIST/raw", f".{'0' * 32}.feedline-partial", *users)
    fetch(tmp_path)
    assert files_in(tmp_path) == {*FILES, *NAMES, *users}


def test_without_locks_the_files_are_fetched_and_another_process_keeps_its_draft(mirror, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    draft = f".{FIRST}.{'0' * 32}"
    touch(tmp_path / "MNIST/raw", draft)
    monkeypatch.setattr(files.fcntl, "flock", flock)
    fetch(tmp_path)
    assert files_in(tmp_path) == {*FILES, *NAMES, draft}


def test_a_lock_that_is_never_released_is_an_error(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(mnist, "_LOCK_SECONDS", 0.05)
    lock = touch(tmp_path / "MNIST/raw", ".feedline-lock") / ".feedline-lock"
    refusal = pytest.raises(feedline.FeedlineError, match="Another process has held")
    with open(lock, "r+b") as file, files.locked(file.fileno(), 0), refusal:
        fetch(tmp_path)
    assert not mirror.asked
