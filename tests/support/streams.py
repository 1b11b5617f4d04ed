"""Streams whose samples name themselves, and a relay that loses part of what passes. Nothing here imports torch."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import feedline
from support.redis_servers import HOST


def numbered(start, stop, width=3):
    numbers = np.arange(start, stop)
    return {"samples": (numbers[:, None] + np.arange(width) / width).astype(np.float32), "targets": numbers}


def written(place, count, chunk=7, finish=False, width=3, **settings):
    """A writer that has put samples 0 to `count`."""
    writer = feedline.StreamWriter(*place, **{"timeout": 60, **settings})
    for start in range(0, count, chunk):
        writer.put(**numbered(start, min(start + chunk, count), width))
    if finish:
        writer.finish()
    return writer


def numbers_in(batch):
    """The samples' numbers, once each row is known to go with its own."""
    samples, targets = (each.numpy() for each in batch)
    width = samples.shape[1]
    assert (samples == (targets[:, None] + np.arange(width) / width).astype(np.float32)).all()
    return targets.tolist()


def epoch_of(loader):
    return [number for batch in loader for number in numbers_in(batch)]


def reading(place, batch_size=4, *, fields=None, mode="all", window=None, reader=None, timeout=60, **options):
    stream = feedline.RedisStream(*place, fields=fields, mode=mode, window=window, reader=reader, timeout=timeout)
    return feedline.Loader(stream, batch_size, **{"num_workers": 0, **options})


def meanwhile(function, *arguments, **options):
    """The future of a call on a thread of its own."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **options)
    pool.shutdown(wait=False)
    return future


def blocked_clients(server):
    return server.client.info("clients")["blocked_clients"]


class Relay:
    """Stands between clients and a test's server.

    With `lose_reply` set, it hangs up in place of the next reply. With `room`, it passes on only so many more bytes.
    """

    def __init__(self, server):
        self.lose_reply, self.room, self.is_choked = False, None, threading.Event()
        self._target, self._listener, self._ends = (HOST, server.port), socket.create_server((HOST, 0)), []
        self.url = f"redis://{HOST}:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        for end in self._listener, *self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                self._ends += client, server
                for ends in (client, server, False), (server, client, True):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if is_reply and self.lose_reply:
                    self.lose_reply = False
                    break
                if not is_reply and self.room is not None:
                    data = data[: self.room]
                    self.room -= len(data)
                    if not self.room:
                        self.is_choked.set()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
