"""`download=True`, against a mirror on loopback."""

import gzip
import hashlib
import multiprocessing
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torchvision
from array_data import NAMES, mnist_files

import feedline
from feedline.sources import download

FILES = {f"{name}.gz": gzip.compress(data, mtime=0) for name, data in mnist_files().items()}
FIRST = next(iter(FILES))
PIXELS = mnist_files()[NAMES[0]][16:]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror, name = self.server, self.path[1:]
        mirror.asked.append(name)
        fault = mirror.faults.pop(0) if mirror.faults else None
        if fault == "busy" or name not in FILES:
            self.send_error(503 if fault else 404)
            return
        body = FILES[name][::-1] if fault == "wrong" else FILES[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:20])
        if fault in ("stall", "hold"):
            mirror.stalled.set()
            mirror.released.wait(60)
        if fault not in ("cut", "stall"):
            self.wfile.write(body[20:])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.faults = [], []
        server.stalled, server.released = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(feedline.MNIST, "mirrors", [server.url])
        monkeypatch.setattr(feedline.MNIST, "resources", [(n, hashlib.md5(b).hexdigest()) for n, b in FILES.items()])
        monkeypatch.setattr(download, "_PAUSES", (0, 0, 0, 0))
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.released.set()
        server.shutdown()
        thread.join()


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
    monkeypatch.setattr(download, "_SILENCE_SECONDS", 1 if fault == "stall" else 30)
    mirror.faults = [fault]
    fetch(tmp_path)
    assert mirror.asked.count(FIRST) >= 2
    assert files_in(tmp_path) == {*FILES, *NAMES}


@pytest.mark.parametrize(
    ("fault", "message"), [("busy", "503"), ("cut", "20 bytes"), ("wrong", "MD5"), ("stall", "timed")]
)
def test_a_lasting_fault_is_an_error_and_leaves_no_file(mirror, tmp_path, monkeypatch, fault, message):
    monkeypatch.setattr(download, "_SILENCE_SECONDS", 0.2 if fault == "stall" else 30)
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
    processes[0].join(0.5)  # a chance for the others to go wrong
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
